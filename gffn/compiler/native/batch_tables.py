"""The tables for a walk that takes the whole batch through one atom after another.

A *group* is an atom's units, or the units that normalise them, which follow at once while
those rows are in cache. A *task* is some groups of one level, or all of some small levels,
or one tile on its way in or out. Tasks start in order, each once all that it needs has ended.
"""

from enum import IntEnum
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from ...graph import Indices, Ragged, offsets
from .._circuit import Circuit
from ._cpu import EDGES_PER_UNIT
from ._walk import Walk
from .tables import checked

type Ranges = list[tuple[int, int]]


class Errand(IntEnum):
    ENTER = 0
    GROUPS = 1
    INPUTS = 2
    """Back-propagation to these."""
    LEAVE = 3


class Task(NamedTuple):
    errand: Any
    first: Any
    stop: Any
    """The range of its tiles, groups or inputs."""
    awaits: Any
    """The number of tasks that must have ended."""


def task_table(phases: list[tuple[Errand, Ranges]]) -> np.ndarray:
    """The tasks of a phase may run side by side."""
    tasks: list[Task] = []
    for errand, ranges in phases:
        tasks += [Task(errand, *own, len(tasks)) for own in ranges]
    return checked("tasks", tasks, np.inf)


class BatchWalk:
    def __init__(self, circuit: Circuit, atoms: Indices):
        is_norm = np.isin(circuit.body_of, [*circuit.batch_norms])
        norms = np.flatnonzero(is_norm)
        raw, owner = circuit.sources.take(norms).values, np.arange(len(is_norm))
        owner[norms] = circuit.atom_of_row[raw]
        atoms = atoms[np.lexsort((is_norm[atoms], circuit.row[owner[atoms]]))]
        self.circuit, self.walk = circuit, Walk(circuit, range(0), atoms)

        firsts = np.flatnonzero(np.diff(2 * owner[atoms] + is_norm[atoms], prepend=-1))
        self.groups = offsets(circuit.size[atoms])[np.append(firsts, len(atoms))]
        """Where each starts among the units, and then where the last one ends."""
        self._owner, self._raw = owner[atoms[firsts]], raw

        self._normalises = np.zeros(circuit.n_rows, bool)
        self._normalises[circuit.row[norms]] = True
        self.n_slots = circuit.n_rows - len(norms)
        self.slot_of = np.cumsum(~self._normalises) - 1
        """Each row's among the cotangents. A normalising unit's turns into its source's."""
        self.slot_of[circuit.row[norms]] = self.slot_of[raw]

    def phases(self, share: int) -> list[tuple[Errand, Ranges]]:
        """Cuts each level into ranges of groups with about `share` edges."""
        work = offsets(self.walk.units.sources.lengths + EDGES_PER_UNIT)[self.groups]
        bounds = np.flatnonzero(np.diff(self._owner, prepend=-1, append=-1))
        level = self.circuit.level[self._owner[bounds[:-1]]]
        found: list[Ranges] = []
        for first, stop in pairwise(
            np.flatnonzero(np.diff(level, prepend=-1, append=-1))
        ):
            own = bounds[first : stop + 1]
            pieces = (work[own[:-1]] - work[own[0]]) // share
            cuts = own[np.flatnonzero(np.diff(pieces, prepend=-1, append=-1))].tolist()
            if len(cuts) == 2 and found and len(found[-1]) == 1:
                found[-1] = [(found[-1][0][0], cuts[1])]  # neither has work to share
            else:
                found.append([*pairwise(cuts)])
        return [(Errand.GROUPS, ranges) for ranges in found]

    def backward_tables(self, exits: Indices, to_inputs: bool) -> dict[str, np.ndarray]:
        """`pulls` has, by row and family, each reader's slot and the place of its edge."""
        circuit, units, n_bodies = self.circuit, self.walk.units, len(self.walk.bodies)
        source, owner = units.sources.values, units.sources.owners
        is_wanted = self.walk.computes.copy()
        is_wanted[: circuit.n_input_rows] = to_inputs
        edges = np.flatnonzero(is_wanted[source] & ~self._normalises[units.row[owner]])
        lists = Ragged.grouped(
            source[edges] * n_bodies + units.body[owner[edges]],
            edges,
            circuit.n_rows * n_bodies,
        )
        slots = checked("slots", self.slot_of, self.n_slots)
        readers, places = slots[units.row[owner[lists.values]]], units.edge_places
        is_seeded = np.zeros(circuit.n_rows, np.int32)
        is_seeded[np.append(exits, self._raw)] = True
        return {
            "slot_of": slots,
            "is_seeded": is_seeded,
            "starts": checked("edges", lists.starts, len(edges) + 1),
            "pulls": np.stack([readers, places[lists.values]], 1).astype(np.int32),
        }
