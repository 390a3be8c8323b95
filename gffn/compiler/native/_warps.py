"""Deals a walk's edges out to the threads of a GPU.

A block of threads takes a tile of examples through consecutive levels, with a barrier
after each. A *slot* is a few adjacent threads that do the same work on different
examples. A unit with many edges gets several slots of one warp, which add up their sums
at the end. A level that is too wide for one block is a launch of its own, on many.
"""

from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from jaxtyping import Int

from ...graph import Indices, Ragged, offsets, ranges
from ...neurons import REDUCTIONS
from ._walk import Walk

WARP, MOST_THREADS = 32, 512
UNROLL = 4
"""How many edges a thread loads before it waits for the first."""
_MOST_WIDE_LEVELS = 24


@dataclass(frozen=True)
class Gpu:
    """Times are in microseconds, measured on an H100."""

    processors: int = 132
    launch: float = 2.0
    level: float = 0.5
    """A level's barrier, and the wait for its tables."""
    turn: float = 0.35
    """The wait for `UNROLL` edges and for the rows that they read."""
    access: float = 0.0011
    """What a slot's read of a row takes of one processor, for up to four threads."""
    slot_threads: tuple[int, ...] = (1, 2, 4, 8)
    """The sizes that a slot may have."""

    def most_fan_in(self, reduction: str) -> float:
        """Slots can share only a sum."""
        return np.inf if REDUCTIONS[reduction].partials is None else -1


class Sums(NamedTuple):
    """Rows in the order of their rounds, each of which adds up a term for some edges."""

    row: Indices
    round: Indices
    edges: Ragged
    """The row at each edge's other end."""
    place: Indices
    """Of each edge's parameters."""
    body: Indices


class Launch(NamedTuple):
    slot_threads: int
    threads: int
    """In each block."""
    parts: int
    """The blocks that share a tile."""
    rounds: Int[np.ndarray, "rounds 2"]
    """Where the round's slots end, and the most that one of its rows has."""
    slots: Int[np.ndarray, "slots 4"]
    """The first edge, the end of the row's edges, their stride, and the row. All but a
    row's first slot have its bits inverted."""


def forward_sums(walk: Walk) -> Sums:
    units = walk.units
    body = np.repeat(units.body, units.sources.lengths)
    return Sums(units.row, units.level, units.sources, units.edge_places, body)


def backward_sums(walk: Walk, first_wanted: int) -> Sums:
    """Each row with its successors. Those of earlier stages are in a last round."""
    ahead, n_rows = forward_sums(walk), walk.circuit.n_rows
    by_source = Ragged.grouped(ahead.edges.values, np.arange(len(ahead.place)), n_rows)
    earlier = first_wanted + np.flatnonzero(
        by_source.lengths[first_wanted : ahead.row[0]]
    )
    row = np.append(ahead.row[::-1], earlier)
    level = np.append(ahead.round[::-1], np.full(len(earlier), -1))
    edges = by_source.take(row)
    return Sums(
        row,
        level[0] - level,
        edges.map(ahead.row[ahead.edges.owners]),
        ahead.place[edges.values],
        ahead.body[edges.values],
    )


def _next_power_of_two(counts: np.ndarray) -> Indices:
    return 2 ** np.ceil(np.log2(np.maximum(counts, 1))).astype(np.int64)


class _Dealing(NamedTuple):
    """The rounds on blocks of one shape."""

    slot_threads: int
    slots: Indices
    """For each row."""
    threads: Indices
    """For each round."""
    latency: np.ndarray
    """For each round, if it had the processors to itself."""
    work: np.ndarray
    """For each round, if no processor ever waited."""


def _deal(
    sums: Sums, starts: Indices, vectors: int, gpu: Gpu, slot_threads: int, spread: bool
) -> _Dealing:
    tiles = -(-vectors // slot_threads)
    at_once = max(2 * MOST_THREADS * gpu.processors // tiles, WARP)
    available = at_once if spread else min(at_once, MOST_THREADS)
    turns = np.maximum(-(-sums.edges.lengths // UNROLL), 1)
    even = -(-np.add.reduceat(turns, starts[:-1]) * slot_threads // available)
    slots = _next_power_of_two(turns / np.repeat(even, np.diff(starts)))
    slots = np.minimum(slots, WARP // slot_threads)
    longest = np.maximum.reduceat(-(-turns // slots), starts[:-1])
    accesses = np.add.reduceat(sums.edges.lengths + 2, starts[:-1]) * tiles
    busy = gpu.processors if spread else min(tiles, gpu.processors)
    return _Dealing(
        slot_threads,
        slots,
        np.add.reduceat(slots, starts[:-1]) * slot_threads,
        gpu.level + gpu.turn * np.maximum(even, longest),
        accesses * gpu.access * max(slot_threads / 4, 1) / busy,
    )


def launches(sums: Sums, vectors: int, gpu: Gpu) -> list[Launch]:
    """`vectors` is the number of threads that it takes to read a whole row."""
    starts = np.flatnonzero(np.diff(sums.round, prepend=-1, append=-1))
    sizes = [n for n in gpu.slot_threads if n <= vectors] or [1]
    narrow, wide = (
        [_deal(sums, starts, vectors, gpu, n, spread) for n in sizes]
        for spread in (False, True)
    )
    narrow_time, wide_time = (
        np.array([own.latency + own.work for own in dealings])
        for dealings in (narrow, wide)
    )
    gain = narrow_time.min(0) - wide_time.min(0) - 2 * gpu.launch
    apart = np.argsort(-gain)[:_MOST_WIDE_LEVELS]
    apart = apart[gain[apart] > 0]
    cuts = np.unique([0, *apart, *apart + 1, len(gain)]).tolist()
    found = []
    for first, stop in pairwise(cuts):
        is_wide = stop - first == 1
        dealings, time = (wide, wide_time) if is_wide else (narrow, narrow_time)
        dealing = dealings[time[:, first:stop].sum(1).argmin()]
        needed = int(_next_power_of_two(dealing.threads[first:stop].max()))
        most = MOST_THREADS // 4 if is_wide else MOST_THREADS
        tiles = -(-vectors // dealing.slot_threads)
        if not is_wide:  # many tiles keep a processor busy with small blocks
            most = min(most, int(_next_power_of_two(2 * most * gpu.processors / tiles)))
        threads = max(min(needed, most), WARP)
        parts = -(-int(dealing.threads[first]) // threads) if is_wide else 1
        tables = _tables(sums, starts[first : stop + 1], dealing)
        found.append(Launch(dealing.slot_threads, threads, parts, *tables))
    return found


def _tables(
    sums: Sums, starts: Indices, dealing: _Dealing
) -> tuple[np.ndarray, np.ndarray]:
    # With the rows of most slots first, none straddles two warps.
    own = np.arange(starts[0], starts[-1])
    own = own[np.lexsort((-sums.edges.lengths[own], sums.round[own]))]
    count, starts = dealing.slots[own], starts - starts[0]
    per_round, per_warp = (
        np.add.reduceat(count, starts[:-1]),
        WARP // dealing.slot_threads,
    )
    bounds = offsets(-(-per_round // per_warp) * per_warp)
    rank, owner = ranges(0, count), np.repeat(own, count)
    slots = np.tile(np.array([0, 0, 1, -1], np.int32), (bounds[-1], 1))
    slots[ranges(bounds[:-1], per_round)] = np.stack(
        [
            sums.edges.starts[owner] + rank,
            sums.edges.starts[owner + 1],
            dealing.slots[owner],
            np.where(rank == 0, sums.row[owner], ~sums.row[owner]),
        ],
        1,
    )
    return np.stack([bounds[1:], count[starts[:-1]]], 1).astype(np.int32), slots
