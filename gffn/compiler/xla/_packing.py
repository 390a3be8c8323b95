"""Fitting ragged work into equal steps with little padding."""

import numpy as np
from jaxtyping import Int

from ...graph import Indices, Ragged
from ._plan import PAD
from ._tuning import Tuning

# XLA runs small steps on one core, and spreads a wide step over all. Waking them and
# moving rows between their caches takes as long as five of the largest small steps.
# With two cores, the work itself then takes this share of the time.
_WAKING, _SHARE = 5, 0.55
# XLA turns a scatter of one row into an update that copies the whole array.
LEAST_ROWS = 2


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


def cheapest_width(
    counts: Indices, work: int, device: Tuning, least: int = 1
) -> tuple[int, float]:
    """How many items a step should take, if the rounds have `counts` items that each
    cost `work`; and what all steps then cost.
    """
    counts, repeats = np.unique(counts, return_counts=True)

    def cheapest(limit: int, overhead: int, share: float) -> tuple[float, int]:
        most = max(least, min(int(counts[-1]), limit // max(work, 1)))
        # The widths that divide the largest round evenly, and a spread of others.
        even = -(-counts[-1] // (-(-counts[-1] // most) + np.arange(8)))
        widths = np.append(np.geomspace(least, most, 24).round().astype(int), even)
        widths = np.unique(widths.clip(least))
        n_steps = -(-counts // widths[:, None]) @ repeats
        costs = n_steps * (overhead + share * widths * work)
        return costs.min(), int(widths[costs.argmin()])

    found = [cheapest(device.step_work, device.step_overhead, 1)]
    if device.wide_steps:
        limit, overhead = (device.step_work * n for n in (device.wide_steps, _WAKING))
        found.append(cheapest(limit, overhead, _SHARE))
    cost, width = min(found)
    return width, cost


def pack(
    rounds: Indices, n_rounds: int, work: int, device: Tuning, least: int = 1
) -> tuple[Int[np.ndarray, "steps width"], Indices]:
    """Deals items, each costing `work`, into steps of the cheapest width.

    **Returns:** each step's items, padded with -1, and the bounds of the rounds.
    """
    by_round = Ragged.grouped(rounds, np.arange(len(rounds)), n_rounds)
    width, _ = cheapest_width(by_round.lengths, work, device, least)
    steps, owners = by_round.split(width)
    return steps.padded(width, -1), np.searchsorted(owners, np.arange(n_rounds + 1))


def lookup(values: np.ndarray, items: np.ndarray, fill: int = PAD) -> np.ndarray:
    """`values[items]` as 32-bit indices, with `fill` where an item is -1."""
    padding = np.full((1, *values.shape[1:]), fill, np.int32)
    return np.concatenate([values, padding], dtype=np.int32)[items]
