"""Fits ragged work into tables that have the same shape in every turn."""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Int

from ...graph import Indices, Ragged
from ._steps import PAD

# Lengths within this ratio of each other may share a bucket without being considered.
_FINEST_RATIO = 1.2


@dataclass(frozen=True)
class Turns:
    """The turns of a stage. An item is whatever takes one line of a table."""

    count: int
    overhead: int
    """The fixed cost of an operation, in slots."""

    def deal(self, turn: Indices, rows: int = 1) -> Int[np.ndarray, "turns width"]:
        """The items of each turn, padded with -1. Each item writes `rows` rows."""
        items = Ragged.grouped(turn, np.arange(len(turn)), self.count)
        # XLA turns a scatter of one row into an update that can copy the whole array.
        least = 2 if rows == 1 and self.count > 1 else 1
        return items.padded(max(int(items.lengths.max()), least), -1)

    def buckets(
        self, turn: Indices, lengths: Indices, weights: Indices | None = None
    ) -> list[tuple[int, Indices]]:
        """Sorts items by length into a few tables: each one's length, and its items.

        A table costs its length times the weight of its items in the busiest turn. A
        further one must save the overhead, and a tenth of the work.
        """
        weights = np.ones_like(lengths) if weights is None else weights
        grades = np.ceil(np.log(lengths) / np.log(_FINEST_RATIO))
        grades, grade = np.unique(grades, return_inverse=True)
        tops, n = np.zeros(len(grades), int), len(grades) + 1
        np.maximum.at(tops, grade, lengths)
        below = np.bincount(turn * n + grade + 1, weights, self.count * n)
        below = below.reshape(self.count, n).cumsum(1)
        price = max(self.overhead, lengths @ weights / self.count / 10)
        # best[j] is the least cost of covering the j lowest grades.
        best, cut = np.zeros(n), np.zeros(n, int)
        for j, top in enumerate(tops, 1):
            costs = best[:j] + top * (below[:, j, None] - below[:, :j]).max(0) + price
            best[j], cut[j] = costs.min(), costs.argmin()
        found, j = [], n - 1
        while j:
            items = np.flatnonzero((cut[j] <= grade) & (grade < j))
            found.append((int(tops[j - 1]), items))
            j = cut[j]
        return found


def lookup(values: np.ndarray, items: np.ndarray, fill: int = PAD) -> np.ndarray:
    """`values[items]` as 32-bit indices, with `fill` where an item is -1."""
    padding = np.full((1, *values.shape[1:]), fill, np.int32)
    return np.concatenate([values, padding], dtype=np.int32)[items]
