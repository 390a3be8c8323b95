"""Fitting ragged work into equal steps with little padding."""

import numpy as np
from jaxtyping import Int

from ..graph import Indices, Ragged
from ._devices import Device
from ._plan import PAD


def buckets(values: Indices, weights: Indices, least_gain: float) -> Indices:
    """Rounds each value up to one of a few, so that `sum(weights * values)` grows little.

    Each further bucket is more code to compile, so it must save a twentieth of the
    work, and at least `least_gain`.
    """
    tops, place = np.unique(values, return_inverse=True)
    below = np.append(0, np.cumsum(np.bincount(place, weights)))
    price = max(least_gain, float((values * weights).sum()) / 20)
    # best[j] is the least cost of covering the j smallest values.
    best, cut = np.zeros(len(tops) + 1), np.zeros(len(tops) + 1, int)
    for j, top in enumerate(tops, 1):
        costs = best[:j] + top * (below[j] - below[:j]) + price
        best[j], cut[j] = costs.min(), costs.argmin()
    rounded, j = tops.copy(), len(tops)
    while j:
        rounded[cut[j] : j] = tops[j - 1]
        j = cut[j]
    return rounded[place]


def pack(
    rounds: Indices, n_rounds: int, work: int, device: Device, least: int = 1
) -> tuple[Int[np.ndarray, "steps width"], Indices]:
    """Deals items, each costing `work`, into steps of the cheapest width.

    **Returns:** each step's items, padded with -1, and the bounds of the rounds.
    """
    by_round = Ragged.grouped(rounds, np.arange(len(rounds)), n_rounds)
    counts, repeats = np.unique(by_round.lengths, return_counts=True)
    most = max(least, min(int(counts[-1]), device.step_work // max(work, 1)))
    widths = np.unique(np.geomspace(least, most, 24).round().astype(int))
    n_steps = -(-counts // widths[:, None]) @ repeats
    width = widths[np.argmin(n_steps * (device.step_overhead + widths * work))]
    steps, owners = by_round.split(width)
    return steps.padded(width, -1), np.searchsorted(owners, np.arange(n_rounds + 1))


def lookup(values: np.ndarray, items: np.ndarray, fill: int = PAD) -> np.ndarray:
    """`values[items]` as 32-bit indices, with `fill` where an item is -1."""
    padding = np.full((1, *values.shape[1:]), fill, np.int32)
    return np.concatenate([values, padding], dtype=np.int32)[items]
