"""Chooses, level by level, between matrix products, gathers and loops."""

from dataclasses import replace
from itertools import takewhile

import numpy as np

from ...graph import Indices, Ragged
from .._cells import SMALLEST_CELL, find_cells
from .._circuit import Circuit
from .._kinds import Family, General, Routing
from ._blocks import Rounds
from ._plan import Stage, Task
from ._sparse import Edges, routed_edges, weighted_edges
from ._stages import edge_stages, stage
from ._tuning import Tuning

# An unrolled level is more code, so it has few products, and beside a loop large ones.
_MOST_PRODUCTS, _MOST_AT_EACH_END, _LEAST_WORK_BESIDE_LOOP = 6, 3, 1024
_MOST_MASKED_ENTRIES = 2**24
# Terms that are written out leave the cache beyond this many, and go in a loop.
_MOST_TERMS = 4096


def is_product(circuit: Circuit, atoms: Indices, device: Tuning) -> bool:
    """Whether the atoms of a level are a few matrix products."""
    for number, own in _groups(circuit.body_of[atoms], atoms):
        family = circuit.family(number)
        if family is None or not family.is_linear_in_parameters:
            return False
        if len(
            find_cells(circuit, own, smallest=0).size
        ) > _MOST_PRODUCTS // 2 and not (
            family.linear_field is not None
            and circuit.fan_in[own] @ circuit.size[own] >= device.least_product
            and _is_dense(circuit, own, device)
        ):
            return False
    return True


def stages_of(circuit: Circuit, atoms: Indices, device: Tuning) -> list[Stage]:
    """A shallow graph gets a stage for each level. Any other has one loop, between a
    few dense levels at its ends, so that its program does not grow with its depth.
    """
    by_level = Ragged.grouped(circuit.level[atoms], atoms, 0)
    levels = np.flatnonzero(by_level.lengths).tolist()

    def dense(level: int, least_work: int = 0) -> Stage | None:
        own = by_level[level]
        if (circuit.size[own] * circuit.fan_in[own]).sum() < least_work:
            return None
        return _dense_stage(circuit, level, own, device)

    def ragged(levels: list[int]) -> list[Stage]:
        own = by_level.take(np.array(levels)).values
        return _ragged_stages(circuit, range(levels[0], levels[-1] + 1), own, device)

    def dense_run(levels: list[int], least_work: int) -> list:
        return [*takewhile(bool, (dense(level, least_work) for level in levels))]

    if len(levels) <= device.unrolled_levels:
        if device.unrolls_sparse:
            # A single level has no stage ahead of it.
            return [dense(level) or ragged([level])[0] for level in levels]
        if len(stages := dense_run(levels, 0)) == len(levels):
            return stages
    head = dense_run(levels[:_MOST_AT_EACH_END], _LEAST_WORK_BESIDE_LOOP)
    levels = levels[len(head) :]
    tail = dense_run(levels[::-1][:_MOST_AT_EACH_END], _LEAST_WORK_BESIDE_LOOP)
    levels = levels[: len(levels) - len(tail)]
    return [*head, *(ragged(levels) if levels else []), *tail[::-1]]


def _groups(keys: Indices, atoms: Indices) -> list[tuple[int, Indices]]:
    distinct, place = np.unique(keys, return_inverse=True)
    members = Ragged.grouped(place, atoms, 0)
    return [(key, members[i]) for i, key in enumerate(distinct.tolist())]


def _dense_stage(
    circuit: Circuit, level: int, atoms: Indices, device: Tuning
) -> Stage | None:
    """The level as a few whole products, if it can be had so."""
    whole = replace(device, step_work=2**30, step_rows=2**30, step_overhead=2**30)
    rounds = Rounds(circuit, range(level, level + 1), whole)
    tasks: list[Task] = []
    for number, own in _groups(circuit.body_of[atoms], atoms):
        body, own = circuit.bodies[number], own[np.argsort(circuit.row[own])]
        if isinstance(body, General) and (
            len(own) <= _MOST_PRODUCTS or len(own) * body.fan_in <= device.step_work
        ):
            tasks.append(rounds.mapped(number, own))
        elif isinstance(body, Family) and (
            body.is_linear_in_parameters
            or (circuit.size[own] * circuit.fan_in[own]).sum() <= _MOST_TERMS
        ):
            cells = find_cells(circuit, own, smallest=0)
            if len(cells.size) <= _MOST_PRODUCTS // 2:
                for cell, leader in enumerate(cells.leaders):
                    shape = int(cells.size[cell]), max(int(circuit.fan_in[leader]), 1)
                    tasks.append(
                        rounds.block(number, cells.take(np.array([cell])), *shape)
                    )
            elif body.linear_field is not None and _is_dense(circuit, own, device):
                tasks.append(rounds.masked_block(number, own))
            else:
                return None
        else:
            return None
    if len(tasks) > _MOST_PRODUCTS:
        return None
    return stage(rounds, [], tasks, _finishes(rounds, atoms))


def _is_dense(circuit: Circuit, atoms: Indices, device: Tuning) -> bool:
    reads = circuit.sources.take(atoms)
    entries = int(circuit.size[atoms].sum()) * len(np.unique(reads.values))
    edges = int((circuit.size[atoms] * reads.lengths).sum())
    if not 0 < entries * device.dense_above <= edges:
        return False
    # Through a nested network a unit can read one row twice; a matrix has one entry.
    distinct = len(np.unique(reads.owners * circuit.n_rows + reads.values))
    return distinct == len(reads.values) and entries <= max(
        _MOST_MASKED_ENTRIES, 4 * edges
    )


def _ragged_stages(
    circuit: Circuit, levels: range, atoms: Indices, device: Tuning
) -> list[Stage]:
    rounds = Rounds(circuit, levels, device)
    edges: list[Edges] = []
    tasks: list[Task] = []
    routed = []
    for number, own in _groups(circuit.body_of[atoms], atoms):
        body = circuit.bodies[number]
        if isinstance(body, Routing):
            routed.append((body, own))
        elif isinstance(body, General):
            tasks.append(rounds.mapped(number, own))
        elif body.linear_field is None:
            tasks += rounds.blocks(number, find_cells(circuit, own))
        else:
            cells = find_cells(circuit, own)
            work = cells.size * circuit.fan_in[cells.leaders]
            shared = cells.size >= SMALLEST_CELL
            # Products pay for their code only if they have a fair part of the work.
            shared &= work[shared].sum() >= max(
                _LEAST_WORK_BESIDE_LOOP, work.sum() / 10
            )
            if shared.any():
                tasks += rounds.blocks(number, cells.take(np.flatnonzero(shared)))
            single = cells.take(np.flatnonzero(~shared)).atoms.values
            column = circuit.body_columns[number][body.linear_field]
            edges.append(weighted_edges(circuit, single, column))
    if routed:
        edges.append(routed_edges(circuit, routed))
    return edge_stages(rounds, edges, tasks, _finishes(rounds, atoms))


def _finishes(rounds: Rounds, atoms: Indices) -> list[Task]:
    circuit = rounds.circuit
    edgewise = np.array([isinstance(body, Family) for body in circuit.bodies])
    body_of = circuit.body_of[atoms]
    return [
        rounds.finish(transfer, None if number < 0 else number, alike)
        for number, own in _groups(np.where(edgewise[body_of], body_of, -1), atoms)
        for transfer, alike in _groups(circuit.transfer_of[own], own)
    ]
