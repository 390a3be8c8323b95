"""Steps for linear edges taken one by one, and for cotangents on their way back."""

from typing import NamedTuple

import jax
import numpy as np

from ...graph import Indices, Ragged, ranges
from .._circuit import Circuit
from .._kinds import Routing
from ._padding import Turns, lookup
from ._steps import PAD, Sparse, Step, Tables


class Edges(NamedTuple):
    target: Indices
    source: Indices
    weight: Indices | None = None
    """Places in `column`."""
    column: int | None = None

    @property
    def slot(self) -> Indices:
        """Each one's place among those of its target, if these follow each other."""
        starts = np.flatnonzero(np.diff(self.target, prepend=-1, append=-1))
        return ranges(0, np.diff(starts))


def weighted_edges(circuit: Circuit, atoms: Indices, column: int) -> Edges:
    units = circuit.units_of(atoms)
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
    sources = circuit.sources.values[np.concatenate(places)]
    return Edges(np.concatenate(targets), sources)


def _flat(tables: list[np.ndarray]) -> np.ndarray:
    """Side by side, with one line for each turn."""
    return np.hstack([table.reshape(len(table), -1) for table in tables])


def sparse_step(edges: Edges, turn: Indices, turns: Turns) -> Step:
    """Each edge is added to its target in its `turn`."""
    key = turn * 2**32 + edges.target
    order = np.argsort(key, kind="stable")
    sums = Ragged(np.flatnonzero(np.diff(key[order], prepend=-1, append=-1)), order)
    first = order[sums.starts[:-1]]
    rows, members = [], []
    for slots, own in turns.buckets(turn[first], sums.lengths):
        items = turns.deal(turn[first[own]])
        rows.append(lookup(edges.target[first[own]], items))
        members.append(lookup(sums.take(own).padded(slots, -1), items, -1))
    params = {}
    if edges.weight is not None:
        params[edges.column] = lookup(edges.weight, _flat(members))
    sources = [lookup(edges.source, own) for own in members]
    return Step(Sparse(edges.column), Tables(_flat(rows), sources, params))


def pull_step(step: Step, first_row: int, turns: Turns) -> Step | None:
    """Equation (24) as a gather: each row that the step reads sums what it is owed.

    Its sources are places among the cotangents that the step hands back: those of its
    rows if it is `Sparse`, and else those of its slots. Rows before `first_row` get none.
    """
    op, tables = step
    if tables.sources is None:
        return None
    read = _flat(jax.tree.leaves(tables.sources))
    turn, slot = np.nonzero((first_row <= read) & (read < PAD))
    edges = Edges(read[turn, slot], slot)
    if isinstance(op, Sparse):
        slots = np.concatenate([np.full(*table.shape[1:]) for table in tables.sources])
        edges = edges._replace(source=np.repeat(np.arange(len(slots)), slots)[slot])
        if op.weights is not None:
            weight = tables.params[op.weights][turn, slot]
            edges = edges._replace(weight=weight, column=op.weights)
    return sparse_step(edges, turn, turns) if len(turn) else None
