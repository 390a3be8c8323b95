"""The tables for a walk that takes the whole batch through one atom after another.

A *group* is an atom's units, or the units that normalise them, which follow at once while
those rows are in cache. A *task* is some groups of one level, or all of some small levels,
or one tile on its way in or out. Tasks start in order, each once all that it needs has ended.

Rows are numbered anew. First come those that are *kept* for back-propagation, and then the
normalised ones, which it can work out again from their sources.
"""

from enum import IntEnum
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from ...graph import Indices, Ragged, offsets
from .._circuit import Circuit
from ._cpu import EDGES_PER_UNIT
from ._walk import Walk
from .tables import checked, forward_tables

type Ranges = list[tuple[int, int]]

_MOST_TOGETHER = 6
"""With two registers of sums for each, these leave four of AVX2's sixteen."""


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


class Header(NamedTuple):
    batch: Any
    n_inputs: Any
    n_kept: Any
    n_shared: Any
    """The rows of the threads' shared memory: those that are not kept, or cotangents."""


class BatchWalk:
    def __init__(self, circuit: Circuit, atoms: Indices, exits: Indices):
        is_norm = np.isin(circuit.body_of, [*circuit.batch_norms])
        norms = np.flatnonzero(is_norm)
        raw, owner = circuit.sources.take(norms).values, np.arange(len(is_norm))
        owner[norms] = circuit.atom_of_row[raw]
        atoms = atoms[np.lexsort((is_norm[atoms], circuit.row[owner[atoms]]))]
        self.circuit, self.walk = circuit, Walk(circuit, atoms)

        firsts = np.flatnonzero(np.diff(2 * owner[atoms] + is_norm[atoms], prepend=-1))
        self._groups = offsets(circuit.size[atoms])[np.append(firsts, len(atoms))]
        self._owner = owner[atoms[firsts]]

        normalises = np.zeros(circuit.n_rows, bool)
        normalises[circuit.row[norms]] = True
        is_kept = ~normalises
        is_kept[exits] = True
        self.order = np.argsort(~is_kept, kind="stable")
        """The circuit's number for each row."""
        self._new = new = np.argsort(self.order).astype(np.int32)
        self.n_kept, self.exits, self._raw = int(is_kept.sum()), new[exits], new[raw]
        self._normalises = normalises[self.order]
        checked("rows to normalise", self._raw, self.n_kept, circuit.n_input_rows)
        self.slot_of = np.arange(circuit.n_rows)
        """Each row's among the cotangents. A normalised row's turns into its source's."""
        self.slot_of[new[circuit.row[norms]]] = self._raw

    def phases(self, share: int) -> list[tuple[Errand, Ranges]]:
        """Cuts each level into ranges of groups with about `share` edges."""
        work = offsets(self.walk.units.sources.lengths + EDGES_PER_UNIT)[self._groups]
        bounds = _runs(self._owner)
        found: list[Ranges] = []
        for first, stop in pairwise(
            _runs(self.circuit.level[self._owner[bounds[:-1]]])
        ):
            own = bounds[first : stop + 1]
            cuts = own[_runs((work[own[:-1]] - work[own[0]]) // share)].tolist()
            if len(cuts) == 2 and found and len(found[-1]) == 1:
                found[-1] = [(found[-1][0][0], cuts[1])]  # neither has work to share
            else:
                found.append([*pairwise(cuts)])
        return [(Errand.GROUPS, ranges) for ranges in found]

    def together(self) -> tuple[int, ...]:
        """For each body, how many units of an atom to take at once, for the fewest loads."""
        circuit, atoms, found = self.circuit, self.walk.atoms, []
        counts = np.arange(1, _MOST_TOGETHER + 1)
        for number, family in zip(self.walk.bodies, self.walk.families, strict=True):
            own = atoms[circuit.body_of[atoms] == number]
            loads = circuit.fan_in[own] @ np.add(
                *divmod(circuit.size[own, None], counts)
            )
            found.append(
                int(counts[loads.argmin()]) if family and family.linear_field else 1
            )
        return (*found,)

    def tables(self) -> dict[str, np.ndarray]:
        """`groups` has where each starts among the units, and then where the last ends."""
        found = forward_tables(self.walk)
        found["units"][:, 0] = self._new[found["units"][:, 0]]
        found["sources"] = self._new[found["sources"]]
        return found | {"groups": self._groups.astype(np.int32)}

    def idle(self) -> np.ndarray:
        """How many kept rows the walk does not compute, and which: first the inputs."""
        rows = np.flatnonzero(~self.walk.computes[self.order[: self.n_kept]])
        return np.append(len(rows), rows).astype(np.int32)

    def backward_tables(self, to_inputs: bool) -> dict[str, np.ndarray]:
        """`pulls` has, by row and family, each reader's slot and the place of its edge."""
        circuit, units, n_bodies = self.circuit, self.walk.units, len(self.walk.bodies)
        source, owner = self._new[units.sources.values], units.sources.owners
        reader, is_wanted = self._new[units.row][owner], self.walk.computes[self.order]
        is_wanted[: circuit.n_input_rows] = to_inputs
        edges = np.flatnonzero(is_wanted[source] & ~self._normalises[reader])
        group = source[edges] * np.int64(n_bodies) + units.body[owner[edges]]
        lists = Ragged.grouped(group, edges, circuit.n_rows * n_bodies)
        slots = checked("slots", self.slot_of, self.n_kept)
        pulls = slots[reader[lists.values]], units.edge_places[lists.values]
        is_seeded = np.zeros(circuit.n_rows, np.int32)
        is_seeded[np.append(self.exits, self._raw)] = True
        return {
            "slot_of": slots,
            "is_seeded": is_seeded,
            "normalises": self._normalises.astype(np.int32),
            "starts": checked("edges", lists.starts, len(edges) + 1),
            "pulls": np.stack(pulls, 1).astype(np.int32),
        }


def _runs(numbers: Indices) -> Indices:
    """Where each run of equal counts starts, and then where the last one ends."""
    return np.flatnonzero(np.diff(numbers, prepend=-1, append=-1))
