"""Walks over a graph, a whole frontier at a time."""

import numpy as np
from jaxtyping import Bool

from ._ragged import Indices, Ragged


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
