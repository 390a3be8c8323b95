"""Stages for levels of any shape: cuts them into turns, and the turns into loops."""

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from ...graph import Indices, Ragged, offsets
from .._blocks import SMALLEST_BLOCK, find_blocks
from .._circuit import Circuit
from .._kinds import Family, General, Routing
from ._padding import Turns
from ._sparse import Edges, routed_edges, sparse_step, weighted_edges
from ._stage import Stage
from ._steps import Step
from ._tuning import Tuning
from ._units import UnitSteps

# Beside other work, a matrix product pays for its code from this many edges.
LEAST_SHARED_WORK = 1024
# Each further loop is more code, so it must save this share of the time.
_MOST_LOOPS, _LEAST_GAIN = 5, 0.15


class _Work(NamedTuple):
    in_product: Bool[np.ndarray, " atoms"]
    head: Indices
    """For each row, the first of those that must be computed together with it."""
    slots: Indices
    """For each head, how many rows are gathered and written on its account."""


def groups(keys: Indices, atoms: Indices) -> list[tuple[int, Indices]]:
    distinct, place = np.unique(keys, return_inverse=True)
    members = Ragged.grouped(place, atoms, 0)
    return [(key, members[i]) for i, key in enumerate(distinct.tolist())]


def finishes(make: UnitSteps, atoms: Indices) -> list[Step]:
    circuit = make.circuit
    edgewise = np.array([isinstance(body, Family) for body in circuit.bodies])
    body_of = circuit.body_of[atoms]
    return [
        make.finish(transfer, None if number < 0 else number, alike)
        for number, own in groups(np.where(edgewise[body_of], body_of, -1), atoms)
        for transfer, alike in groups(circuit.transfer_of[own], own)
    ]


def ragged_stages(circuit: Circuit, atoms: Indices, tuning: Tuning) -> list[Stage]:
    """The atoms come in the order of their rows.

    Every turn of a loop costs as much as the busiest, so runs of levels that differ
    much in size or in kind get different loops.
    """
    work = _work(circuit, atoms)
    _, level = np.unique(circuit.level[atoms], return_inverse=True)
    _, body = np.unique(circuit.body_of[atoms], return_inverse=True)
    load = np.zeros((level[-1] + 1, body.max() + 1))
    np.add.at(load, (level, body), np.add.reduceat(work.slots, circuit.row[atoms]))
    counts = np.ceil(load.sum(1) / tuning.turn_work)
    load = load / counts[:, None] + tuning.overhead * (load > 0)
    bounds = np.searchsorted(level, _loop_bounds(load, counts))
    return [_stage(circuit, atoms[a:b], work, tuning) for a, b in pairwise(bounds)]


def _in_product(circuit: Circuit, atoms: Indices) -> Bool[np.ndarray, " atoms"]:
    """The linear atoms whose blocks go as matrix products, and not edge by edge."""
    chosen = np.zeros(len(circuit.size), bool)
    for number, own in groups(circuit.body_of[atoms], atoms):
        if (family := circuit.family(number)) and family.linear_field is not None:
            blocks = find_blocks(circuit, own)
            work = blocks.size * circuit.fan_in[blocks.leaders]
            large = np.flatnonzero(blocks.size >= SMALLEST_BLOCK)
            pays = work[large].sum() >= max(LEAST_SHARED_WORK, work.sum() / 10)
            chosen[blocks.atoms.take(large).values] = pays
    return chosen


def _work(circuit: Circuit, atoms: Indices) -> _Work:
    in_product = _in_product(circuit, atoms)
    head, slots = np.arange(circuit.n_rows), np.zeros(circuit.n_rows, np.int64)
    for number, own in groups(circuit.body_of[atoms], atoms):
        body, units = circuit.bodies[number], circuit.units_of(own)
        if isinstance(body, General):
            head[units.row] = circuit.row[units.atom]
            slots[circuit.row[own]] = circuit.size[own] + circuit.fan_in[own]
            slots[circuit.row[own]] += body.skeleton.n_params // SMALLEST_BLOCK
        elif isinstance(body, Routing):
            slots[units.row] = 1 + np.tile(body.routes.lengths, len(own))
        else:
            slots[units.row] = 1 + circuit.fan_in[units.atom]
            if in_product[own].any():
                blocks = find_blocks(circuit, own[in_product[own]])
                members = circuit.rows_of(blocks.atoms.values)
                heads = circuit.row[blocks.leaders]
                head[members], slots[members] = np.repeat(heads, blocks.size), 0
                slots[heads] = blocks.size + circuit.fan_in[blocks.leaders]
    return _Work(in_product, head, slots)


def _loop_bounds(
    load: Float[np.ndarray, "levels bodies"], turns: np.ndarray
) -> list[int]:
    """Splits the levels in two, again and again, where that saves most."""

    def costs(levels: np.ndarray) -> np.ndarray:
        """Of a loop over the first level, over the first two, and so on."""
        return np.maximum.accumulate(load[levels]).sum(1) * turns[levels].cumsum()

    bounds = [0, len(load)]
    while len(bounds) <= _MOST_LOOPS:
        gains, total = np.zeros(len(load)), 0.0
        for start, stop in pairwise(bounds):
            levels = np.arange(start, stop)
            ahead, behind = costs(levels), costs(levels[::-1])
            gains[levels[1:]] = ahead[-1] - ahead[:-1] - behind[-2::-1]
            total += ahead[-1]
        if gains.max() < _LEAST_GAIN * total:
            break
        bounds = sorted([*bounds, int(gains.argmax())])
    return bounds


def _turn_counts(totals: np.ndarray, whole: int, tuning: Tuning) -> Indices:
    """For each level. Where most are narrow, a wide one is cut down to their size.

    `whole` is the largest work that cannot be cut.
    """
    most = min(int(totals.max()), tuning.turn_work)
    limits = np.geomspace(most, min(whole, most), 12)
    counts = np.ceil(totals / limits[:, None]).astype(np.int64)
    return counts[(counts.sum(1) * (tuning.overhead + limits)).argmin()]


def _stage(circuit: Circuit, atoms: Indices, work: _Work, tuning: Tuning) -> Stage:
    """Lays the slots of each level end to end, and cuts them into equal turns."""
    edges, rows = _edges(circuit, atoms, work), circuit.rows_of(atoms)
    level, start = np.zeros((2, circuit.n_rows), np.int64)
    _, level[rows] = np.unique(
        circuit.level[circuit.atom_of_row[rows]], return_inverse=True
    )
    totals = np.bincount(level[rows], work.slots[rows]).astype(np.int64)
    start[rows] = offsets(work.slots[rows])[:-1] - offsets(totals)[level[rows]]
    whole = work.slots.copy()
    for own in edges:
        whole[own.target] = 1
    counts = _turn_counts(totals, whole[rows].max(), tuning)

    def place(row: Indices, slot: Indices) -> Indices:
        own = level[row]
        return offsets(counts)[own] + (start[row] + slot) * counts[own] // totals[own]

    # A row is finished in the turn of its last slot. Only linear edges can go earlier.
    heads = work.head[rows]
    places = [place(heads, work.slots[heads] - 1)]
    places += [place(own.target, own.slot + 1) for own in edges]
    used = np.unique(np.concatenate(places))
    turn_of_row = np.zeros(circuit.n_rows, np.int64)
    turn_of_row[rows], *edge_turns = (np.searchsorted(used, own) for own in places)

    turns = Turns(len(used), tuning.overhead)
    make = UnitSteps(circuit, turns, turn_of_row)
    steps = [sparse_step(*pair, turns) for pair in zip(edges, edge_turns, strict=True)]
    steps += [*_whole_units(make, atoms, work), *finishes(make, atoms)]
    levels = range(circuit.level[atoms[0]], circuit.level[atoms[-1]] + 1)
    return Stage(levels, steps, turns, circuit.n_input_rows)


def _edges(circuit: Circuit, atoms: Indices, work: _Work) -> list[Edges]:
    """Those that go one by one: of each linear family, and of all routing neurons."""
    edges, routed = [], []
    lone = atoms[~work.in_product[atoms]]
    for number, own in groups(circuit.body_of[lone], lone):
        body = circuit.bodies[number]
        if isinstance(body, Routing):
            routed.append((body, own))
        elif isinstance(body, Family) and body.linear_field is not None:
            column = circuit.body_columns[number][body.linear_field]
            edges.append(weighted_edges(circuit, own, column))
    edges += [routed_edges(circuit, routed)] if routed else []
    return [own for own in edges if len(own.target)]


def _whole_units(make: UnitSteps, atoms: Indices, work: _Work) -> Iterator[Step]:
    circuit = make.circuit
    for number, own in groups(circuit.body_of[atoms], atoms):
        body = circuit.bodies[number]
        if isinstance(body, General):
            yield make.mapped(number, own)
        elif isinstance(body, Family):
            own = own if body.linear_field is None else own[work.in_product[own]]
            if len(own):
                yield from make.blocks(number, find_blocks(circuit, own))
