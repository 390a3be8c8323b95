"""Places boxes in columns, and leads the links between them (Sugiyama's method).

All links that leave one box and skip a column share one lane through it. A lane for
each link would make a cascade of n nodes n^2 / 4 lanes tall; this makes it n.
"""

from itertools import pairwise
from typing import NamedTuple

import numpy as np
from jaxtyping import Float
lazy from scipy.optimize import isotonic_regression

from ..graph import Indices, Ragged, offsets, ranges

_BOX_GAP, _LANE_GAP = 9.0, 7.0
_ORDERING_SWEEPS, _PLACING_SWEEPS = 6, 24
_LANE_STIFFNESS = 8.0


class Placement(NamedTuple):
    """Lengths are in points, from the top left."""

    centres: Float[np.ndarray, "boxes 2"]
    paths: Float[np.ndarray, "hops 6 2"]
    """From one column to the next: a line, a cubic Bezier curve and a line."""
    links: Ragged
    """For each hop, the links that take it."""


def lay_out(
    column: Indices,
    sizes: Float[np.ndarray, "boxes 2"],
    source: Indices,
    target: Indices,
    lane_width: float,
) -> Placement:
    """Every link must lead to a later column, and no column may be empty."""
    slot_column, left, right, links = _hops(column, source, target)
    is_lane = np.arange(len(slot_column)) >= len(column)
    lanes = np.tile([0.0, lane_width], (int(is_lane.sum()), 1))
    width, height = np.concatenate([sizes, lanes]).T

    slots = Ragged.grouped(slot_column, np.arange(len(slot_column)), 0)
    columns = [slots[i] for i in range(len(slots))]
    place = slots.positions[np.argsort(slots.values)]
    pull = np.where(is_lane[right], _LANE_STIFFNESS, 1.0)
    joins = [np.zeros((len(a), len(b))) for a, b in pairwise(columns)]
    for gap, join in enumerate(joins):
        own = slot_column[left] == gap
        join[place[left[own]], place[right[own]]] = pull[own]

    orders = _order([len(own) for own in columns], joins)
    columns = [own[order] for own, order in zip(columns, orders, strict=True)]
    room = height + np.where(is_lane, _LANE_GAP, _BOX_GAP)
    y = np.zeros(len(room))
    y[np.concatenate(columns)] = np.concatenate(
        _place([room[own] for own in columns], _reordered(joins, orders))
    )
    y -= (y - height / 2).min()

    # Steep hops need a wider gap to be told apart.
    widths, climb = np.zeros((2, len(columns)))
    np.maximum.at(widths, slot_column, width)
    np.maximum.at(climb, slot_column[left], np.abs(y[right] - y[left]))
    spans = widths + np.clip(0.45 * climb, 30, 110)
    start = (np.cumsum(spans) - spans)[slot_column]
    end = start + widths[slot_column]
    x = np.where(is_lane, end, (start + end) / 2)  # a lane forks where it ends

    middle = (end[left] + start[right]) / 2
    xs = np.stack([x[left], end[left], middle, middle, start[right], x[right]], 1)
    ys = y[np.stack([left, right], 1).repeat(3, 1)]
    centres = np.stack([x, y], 1)[: len(column)]
    return Placement(centres, np.stack([xs, ys], 2), links)


def _hops(
    column: Indices, source: Indices, target: Indices
) -> tuple[Indices, Indices, Indices, Ragged]:
    """Each slot's column, boxes before lanes; and each hop's two slots and its links."""
    length = column[target] - column[source]
    n_lanes = np.zeros(len(column), int)
    np.maximum.at(n_lanes, source, length - 1)
    slot_column = np.append(column, ranges(column + 1, n_lanes))

    link, step = np.repeat(np.arange(len(source)), length), ranges(0, length)
    lane = len(column) + offsets(n_lanes)[source[link]] + step
    left = np.where(step == 0, source[link], lane - 1)
    right = np.where(step == length[link] - 1, target[link], lane)
    codes, hop = np.unique(left * len(slot_column) + right, return_inverse=True)
    left, right = np.divmod(codes, len(slot_column))
    return slot_column, left, right, Ragged.grouped(hop, link, len(codes))


def _reordered(joins: list[np.ndarray], orders: list[Indices]) -> list[np.ndarray]:
    return [
        join[np.ix_(*ends)] for join, ends in zip(joins, pairwise(orders), strict=True)
    ]


def _crossings(join: np.ndarray) -> int:
    """A hop crosses those that start above it and end below it."""
    hops = join > 0
    above_and_below = hops[:, ::-1].cumsum(0).cumsum(1)[:, ::-1]
    return int((hops[1:, :-1] * above_and_below[:-1, 1:]).sum())


def _order(counts: list[int], joins: list[np.ndarray]) -> list[Indices]:
    """Sorts each column by its neighbours' mean rank, to and fro, and keeps the best."""
    orders = [np.arange(count) for count in counts]
    tried = [orders.copy()]
    rightwards = [(i + 1, i, join.T > 0) for i, join in enumerate(joins)]
    leftwards = [(i, i + 1, join > 0) for i, join in enumerate(joins)][::-1]
    for sweep in [rightwards, leftwards] * _ORDERING_SWEEPS:
        for own, fixed, hops in sweep:
            order, degree = orders[own].copy(), hops.sum(1)
            mean_rank = hops @ np.argsort(orders[fixed]) / np.maximum(degree, 1)
            # A slot without neighbours on that side stays where it is.
            moving = order[degree[order] > 0]
            order[degree[order] > 0] = moving[
                np.argsort(mean_rank[moving], stable=True)
            ]
            orders[own] = order
        tried.append(orders.copy())
    return min(tried, key=lambda own: sum(map(_crossings, _reordered(joins, own))))


def _place(rooms: list[np.ndarray], joins: list[np.ndarray]) -> list[np.ndarray]:
    """Heights that keep the order and make the hops level, by least squares."""
    packed = [np.cumsum(room) - room / 2 for room in rooms]
    ys = [own - own.mean() for own in packed]
    there_and_back = [*range(len(ys)), *reversed(range(len(ys)))]
    for i in there_and_back * _PLACING_SWEEPS:
        sides = [(joins[i - 1].T, ys[i - 1])] if i else []
        sides += [(joins[i], ys[i + 1])] if i < len(joins) else []
        # A weak pull to the middle holds a slot that has no neighbours.
        weight = np.full(len(ys[i]), 1e-3) + sum(join.sum(1) for join, _ in sides)
        wanted = sum(join @ y for join, y in sides) / weight
        ys[i] = packed[i] + isotonic_regression(wanted - packed[i], weights=weight).x
    return ys
