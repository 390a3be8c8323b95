"""Levels that native code walks unit by unit, and the lists of their units and edges."""

from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool

from ...graph import Indices, Ragged, ranges
from ...neurons import UnitTransfers
from .._circuit import Circuit, TransferGroup, is_uniform
from .._kinds import Family, Routing
from .._skeleton import Skeleton


def unit_transfers(group: TransferGroup) -> list[TransferGroup]:
    """The transfer function of each of a node's units, or the one that they share."""
    transfer = group.skeleton.build()
    if group.skeleton.slots or not isinstance(transfer, UnitTransfers):
        return [group]
    skeletons = [Skeleton.of(part)[0] for part in transfer.transfers]
    return [TransferGroup(own, int(is_uniform(own))) for own in skeletons]


class WalkUnits(NamedTuple):
    """One entry for each unit, in the order of the rows."""

    row: Indices
    level: Indices
    body: Indices
    """A place in `Walk.bodies`."""
    transfer: Indices
    """A place in `Walk.transfers`."""
    place: Indices
    """In its family's unit columns."""
    edge_start: Indices
    """Where its edges start in its family's edge columns."""
    sources: Ragged

    @property
    def edge_places(self) -> Indices:
        return ranges(self.edge_start, self.sources.lengths)


@dataclass(eq=False)
class Walk:
    """A stage of edge-wise and routing atoms, in the order of their rows."""

    circuit: Circuit
    atoms: Indices
    tables: dict[object, Any] = field(default_factory=dict)
    """What the back ends have made of it so far."""

    @staticmethod
    def of(circuit: Circuit, atoms: Indices) -> Walk:
        return Walk(circuit, atoms[np.argsort(circuit.row[atoms])])

    @property
    def levels(self) -> range:
        first, last = self.circuit.level[self.atoms[[0, -1]]]
        return range(first, last + 1)

    @cached_property
    def _body_numbers(self) -> tuple[Indices, Indices]:
        is_routing = np.array([isinstance(b, Routing) for b in self.circuit.bodies])
        above = np.where(is_routing, 0, 1 + np.arange(len(is_routing)))
        numbers = above[self.circuit.body_of[self.atoms]]
        is_used = np.bincount(numbers) > 0
        return np.flatnonzero(is_used) - 1, (np.cumsum(is_used) - 1)[numbers]

    @property
    def bodies(self) -> list[int | None]:
        """The families by their number in the circuit. `None` is any routing neuron."""
        return [None if n < 0 else n for n in self._body_numbers[0].tolist()]

    @property
    def families(self) -> list[Family | None]:
        return [None if n is None else self.circuit.family(n) for n in self.bodies]

    @property
    def columns(self) -> list[tuple[int, str, int]]:
        """The place in `bodies`, the field and the number of each column that it reads."""
        return [
            (body, field, column)
            for body, number in enumerate(self.bodies)
            if number is not None
            for field, column in self.circuit.body_columns[number].items()
        ]

    @cached_property
    def computes(self) -> Bool[np.ndarray, " rows"]:
        return np.bincount(self.units.row, minlength=self.circuit.n_rows) > 0

    @cached_property
    def outer_rows(self) -> Indices:
        """Those that it reads and does not compute."""
        uses = np.bincount(self.units.sources.values, minlength=self.circuit.n_rows)
        return np.flatnonzero((uses > 0) & ~self.computes)

    @cached_property
    def _transfer_numbers(self) -> tuple[list[TransferGroup], Ragged]:
        numbers: dict[TransferGroup, int] = {}
        used = {
            *np.bincount(self.circuit.transfer_of[self.atoms]).nonzero()[0].tolist()
        }
        parts = [
            [numbers.setdefault(own, len(numbers)) for own in unit_transfers(group)]
            if number in used
            else []
            for number, group in enumerate(self.circuit.transfers)
        ]
        return [*numbers], Ragged.of_lengths([*map(len, parts)], [*chain(*parts)])

    @property
    def transfers(self) -> list[TransferGroup]:
        return self._transfer_numbers[0]

    @cached_property
    def units(self) -> WalkUnits:
        circuit, own = self.circuit, self.circuit.units_of(self.atoms)
        unit, group = own.row - circuit.row[own.atom], circuit.transfer_of[own.atom]
        parts = self._transfer_numbers[1]
        return WalkUnits(
            row=own.row,
            level=circuit.level[own.atom],
            body=np.repeat(self._body_numbers[1], circuit.size[self.atoms]),
            transfer=parts.values[parts.starts[group] + unit % parts.lengths[group]],
            place=own.place,
            edge_start=own.edge_start,
            sources=self._sources(own.atom, unit),
        )

    def _sources(self, atom: Indices, unit: Indices) -> Ragged:
        """An edge-wise unit reads all of its atom's sources, and a routing one some."""
        circuit = self.circuit
        none = Ragged.of_lengths([], [])
        by_body = [b.routes if isinstance(b, Routing) else none for b in circuit.bodies]
        counts = np.array([*map(len, by_body)])
        if not len(routed := np.flatnonzero(counts[circuit.body_of[atom]])):
            return circuit.sources.take(atom)
        first = (np.cumsum(counts) - counts)[circuit.body_of[atom[routed]]]
        routes = Ragged.concatenate(by_body).take(first + unit[routed])
        starts = circuit.sources.starts[atom[routed]][routes.owners]
        picked = Ragged(routes.starts, circuit.sources.values[starts + routes.values])
        which = atom.copy()
        which[routed] = len(circuit.sources) + np.arange(len(routed))
        return Ragged.concatenate([circuit.sources, picked]).take(which)
