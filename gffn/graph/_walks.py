"""Walks over a graph, a whole frontier at a time."""

import numpy as np
from jaxtyping import Bool

from ._ragged import Indices, Ragged

_MOST_BYTES = 2**26


def depths(successors: Ragged) -> Indices:
    """The length of the longest path to each node; -1 on and after a cycle."""
    waiting = np.bincount(successors.values, minlength=len(successors))
    depth = np.full(len(successors), -1)
    frontier, level = np.flatnonzero(waiting == 0), 0
    while len(frontier):
        depth[frontier] = level
        reached = successors.take(frontier).values
        np.subtract.at(waiting, reached, 1)
        ready = reached[np.flatnonzero(waiting[reached] == 0)]
        # A node that several edges reach keeps one of their numbers.
        depth[ready] = numbers = np.arange(len(ready))
        frontier, level = ready[np.flatnonzero(depth[ready] == numbers)], level + 1
    return depth


def reachable(neighbours: Ragged, seeds: Indices) -> Bool[np.ndarray, " nodes"]:
    """The seeds, and all nodes that a path from one of them leads to."""
    seen = np.zeros(len(neighbours), bool)
    frontier = seeds
    while len(frontier):
        frontier = np.unique(frontier)
        seen[frontier] = True
        frontier = neighbours.take(frontier).values
        frontier = frontier[~seen[frontier]]
    return seen


def joined_by_paths(
    predecessors: Ragged, depth: Indices, starts: Indices, ends: Indices
) -> Bool[np.ndarray, " pairs"]:
    """Whether each end is its start or descends from it. A node gets a bit for each start."""
    joined, open_pairs = starts == ends, np.flatnonzero(depth[starts] < depth[ends])
    seeds, seed_of = np.unique(starts[open_pairs], return_inverse=True)
    by_depth = Ragged.grouped(depth, np.arange(len(depth)), 0)
    step = 8 * max(_MOST_BYTES // (len(depth) + len(predecessors.values)), 1)
    for first in range(0, len(seeds), step):
        own = np.arange(min(step, len(seeds) - first))
        bits = np.zeros((len(depth), own[-1] // 8 + 1), np.uint8)
        bits[seeds[first + own], own // 8] = 1 << own % 8
        for nodes in map(by_depth.__getitem__, range(1, len(by_depth))):
            read = predecessors.take(nodes)
            bits[nodes] |= np.bitwise_or.reduceat(bits[read.values], read.starts[:-1])
        is_own = seed_of // step == first // step
        pairs, bit = open_pairs[is_own], seed_of[is_own] - first
        joined[pairs] = bits[ends[pairs], bit // 8] >> bit % 8 & 1
    return joined


def components(count: int, first: Indices, second: Indices) -> Indices:
    """For each of `count` items, the least one that a chain of the pairs joins it to."""
    root = np.arange(count)
    while (apart := root[first] != root[second]).any():
        first, second = root[first[apart]], root[second[apart]]
        np.minimum.at(root, np.maximum(first, second), np.minimum(first, second))
        while (root[root] != root).any():
            root = root[root]
    return root


def find_cycle(predecessors: Ragged, stuck: Bool[np.ndarray, " nodes"]) -> list[int]:
    """One cycle, in the direction of its edges, among the nodes that have no depth."""
    # Each such node has a predecessor of its sort, so a walk back must meet itself.
    steps: dict[int, int] = {}
    node = int(np.argmax(stuck))
    while node not in steps:
        steps[node] = len(steps)
        before = predecessors[node]
        node = int(before[np.argmax(stuck[before])])
    return [node, *reversed(list(steps)[steps[node] :])]
