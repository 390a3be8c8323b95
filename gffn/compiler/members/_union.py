"""All members as one circuit, in which they share only the inputs.

The passes for a network then serve for all members at once. What they sort by level is
sorted by member again here, so that a member's rows are few and its tables lie together.
"""

from collections.abc import Sequence
from functools import lru_cache
from itertools import pairwise

import jax
import numpy as np
from jaxtyping import Bool

from ...graph import Indices, Ragged, offsets, ranges, stable_order
from ...neurons import Transfer
from .._circuit import Circuit, TransferGroup
from .._kinds import General, Kind
from ..native import Walk, unit_transfers
from . import words
from ._capacity import Capacity
from ._tables import MemberTables


@lru_cache(maxsize=256)
def _for_one_unit(group: TransferGroup) -> TransferGroup:
    if group.skeleton.slots:
        raise ValueError("Its transfer function has parameters.")
    transfer = group.skeleton.build()
    if isinstance(transfer, Transfer) or group.width <= 1:
        return group
    z = np.random.default_rng(0).normal(0, 2, group.width).astype(np.float32)
    with jax.ensure_compile_time_eval():
        together, alone = transfer(z), jax.vmap(transfer)(z[:, None])
    if alone.size != len(z) or not np.allclose(
        together, alone.ravel(), 1e-4, 1e-6, equal_nan=True
    ):
        raise ValueError(
            "Its transfer function does not treat all units alike and apart."
        )
    return group._replace(width=1)


def _transfers(kind: Kind) -> list[TransferGroup]:
    width = 1 if isinstance(kind.transfer.build(), Transfer) else kind.size
    return [*map(_for_one_unit, unit_transfers(TransferGroup(kind.transfer, width)))]


class Union:
    """`circuit` has the members' atoms in turn, and their exits too."""

    @staticmethod
    def check(kind: Kind) -> None:
        """Raises an error, if no member can have a node of this kind."""
        if isinstance(kind.body, General):
            raise ValueError(
                f"A population's neurons are edge-wise, unlike {kind.name}."
            )
        _transfers(kind)

    @staticmethod
    def check_size(what: str, count: float) -> None:
        if count >= words.LIMIT:
            raise ValueError(
                f"The population would have {int(count):,} {what}; gffn's limit is "
                f"{words.LIMIT - 1:,}. Split it."
            )

    def __init__(self, circuit: Circuit, n_atoms: Indices, spare: Sequence[Kind] = ()):
        """There is room for the `spare` kinds too, which later generations may use."""
        self.check_size("inputs and units", circuit.n_rows)
        self.check_size("connections", (circuit.size * circuit.fan_in).sum(dtype=float))
        self.circuit, self.first_atoms = circuit, offsets(n_atoms)
        n_members, n_inputs = len(n_atoms), circuit.n_input_rows
        walk = Walk(circuit, stable_order(circuit.row))
        units, is_live = walk.units, _live(walk)
        member = np.repeat(np.arange(n_members), n_atoms)[
            circuit.atom_of_row[n_inputs:]
        ]
        groups = Ragged.grouped(
            2 * member + ~is_live, np.arange(len(member)), 2 * n_members
        )
        order, first_units = groups.values, groups.starts[::2]
        self._place = np.empty_like(order)
        self._place[order] = np.arange(len(order))
        rows = np.append(
            np.arange(n_inputs), n_inputs + self._place - first_units[member]
        )

        self.tables = MemberTables(
            first_units,
            groups.lengths[::2],
            rows[circuit.exits].reshape(n_members, -1),
            np.empty_like(order),
            units.level[order],
            units.sources.take(order).map(rows),
        )
        transfers = [*map(_for_one_unit, walk.transfers)]
        families = [kind.own_family for kind in circuit.atoms.kinds]
        self.capacity = capacity = Capacity.around(
            (n_members, n_inputs, self.tables.exits.shape[1]),
            [*families, *(k.own_family for k in spare if k.own_family)],
            [*transfers, *(own for kind in spare for own in _transfers(kind))],
            self.tables.sizes(),
        )
        if max(len(capacity.families), len(capacity.transfers)) > 1 << words.HALF:
            raise ValueError(
                f"A population can have {1 << words.HALF:,} kinds of neuron, and as many "
                "transfer functions."
            )
        body = np.array([*map(capacity.families.index, families)])
        body = body[circuit.atoms.kind_of[circuit.atom_of_row[n_inputs:]]]
        transfer = np.array([*map(capacity.transfers.index, transfers)])[units.transfer]
        self.tables.kinds[self._place] = body | transfer << words.HALF

    def entries(self, number: int) -> tuple[int, Indices]:
        """For a column of the circuit, that of the population and the entries in it."""
        circuit, column = self.circuit, self.circuit.columns[number]
        units = self._place[circuit.rows_of(column.atoms) - circuit.n_input_rows]
        own = self.capacity.fields.index(column[1:4])
        k, sources = self.capacity.fields[own].n_numbers, self.tables.sources
        if column.scope == "edge":
            return own, ranges(k * sources.starts[units], k * sources.lengths[units])
        return own, ranges(k * units, np.full(len(units), k))


def _live(walk: Walk) -> Bool[np.ndarray, " units"]:
    """The units on which some exit depends. A NaN in another must reach no gradient."""
    circuit, units = walk.circuit, walk.units
    is_live = np.zeros(circuit.n_rows, bool)
    is_live[circuit.exits] = True
    own, (starts, sources) = (
        is_live[circuit.n_input_rows :],
        (
            units.sources.starts,
            units.sources.values,
        ),
    )
    for stop, start in pairwise(offsets(np.bincount(units.level))[::-1].tolist()):
        is_read = np.repeat(own[start:stop], units.sources.lengths[start:stop])
        is_live[sources[starts[start] : starts[stop]][is_read]] = True
    return own
