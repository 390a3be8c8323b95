"""Tasks for linear edges taken one by one."""

from typing import NamedTuple

import numpy as np

from ...graph import Indices, Ragged, ranges
from .._circuit import Circuit
from .._kinds import Routing
from ._packing import LEAST_ROWS, cheapest_width, lookup, pack
from ._plan import Pull, Sparse, Step, Task
from ._tuning import Tuning

# A chunk's slots are unrolled in the program. Writing its sum costs about three slots.
_SLOTS, _CHUNK_WORK = (1, 2, 3, 4, 6, 8, 12, 16), 3


class Edges(NamedTuple):
    """Edges between rows, sorted by target."""

    target: Indices
    source: Indices
    weight: Indices
    """Places in the weights' column."""
    column: int | None

    def where(self, keep: np.ndarray) -> "Edges":
        return Edges(
            self.target[keep], self.source[keep], self.weight[keep], self.column
        )

    def reversed(self) -> "Edges":
        turned = self._replace(target=self.source, source=self.target)
        return turned.where(np.argsort(self.source, kind="stable"))


def weighted_edges(circuit: Circuit, atoms: Indices, column: int) -> Edges:
    units = circuit.units_of(atoms[np.argsort(circuit.row[atoms])])
    fan_in = circuit.fan_in[units.atom]
    source = circuit.sources.take(units.atom).values
    return Edges(
        np.repeat(units.row, fan_in), source, ranges(units.edge_start, fan_in), column
    )


def routed_edges(circuit: Circuit, groups: list[tuple[Routing, Indices]]) -> Edges:
    targets, places = [], []
    for body, atoms in groups:
        targets.append((circuit.row[atoms, None] + body.routes.owners).ravel())
        places.append(
            (circuit.sources.starts[atoms, None] + body.routes.values).ravel()
        )
    target, source = (
        np.concatenate(targets),
        circuit.sources.values[np.concatenate(places)],
    )
    return Edges(target, source, source, None).where(np.argsort(target, kind="stable"))


def sparse_task(
    operation: type[Sparse | Pull],
    edges: Edges,
    round_of_row: Indices,
    n_rounds: int,
    device: Tuning,
) -> Task:
    """Cuts each target's edges into chunks, and deals the chunks into steps."""
    starts = np.flatnonzero(np.diff(edges.target, prepend=-1, append=-1))
    by_target = Ragged(starts, np.arange(len(edges.target)))
    rounds = round_of_row[edges.target[starts[:-1]]]

    def cost(slots: int) -> float:
        counts = np.bincount(rounds, -(-by_target.lengths // slots)).astype(int)
        return cheapest_width(counts, slots + _CHUNK_WORK, device, LEAST_ROWS)[1]

    slots = min(_SLOTS, key=cost)
    chunks, owners = by_target.split(slots)
    rows, members = edges.target[starts[owners]], chunks.padded(slots, -1)
    items, bounds = pack(
        rounds[owners], n_rounds, slots + _CHUNK_WORK, device, LEAST_ROWS
    )
    members = lookup(members, items, -1)
    params = (
        {} if edges.column is None else {edges.column: lookup(edges.weight, members)}
    )
    steps = Step(lookup(rows, items), lookup(edges.source, members), params)
    return Task(operation(edges.column), steps, bounds)
