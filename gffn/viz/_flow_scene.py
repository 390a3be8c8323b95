"""A flow as bars and ribbons (a Sankey diagram), all on one scale."""

import numpy as np
from jaxtyping import Float

from ..graph import Graph, Indices, Ragged, ranges
from ._colours import Quantity, Scale, blend
from ._diagram import heading
from ._flow import Flow
from ._layout import lay_out
from ._legend import colour_bar, swatch, with_legend
from ._measures import Titles
from ._shapes import (
    FONT,
    GREY,
    INK,
    LINE,
    OPACITY,
    PAPER,
    SMALL_FONT,
    Box,
    Label,
    Ribbon,
    Scene,
    text_width,
)

_MARGIN, _HEADER, _LINE_HEIGHT = 10.0, 28.0, 9.5
_BAR_WIDTH, _LEAST_GAP, _THINNEST = 8.0, 46.0, 0.6
_TALLEST_BAR, _TALLEST_COLUMN = 120.0, 230.0
_EDGE, _PATH = "#5b93c7", LINE


def flow_scene(
    graph: Graph, flow: Flow, shares: Quantity, fills: Scale, titles: Titles
) -> Scene:
    strength, count = np.abs(shares.values[flow.vertices]), len(flow.vertices)
    points = min(
        _TALLEST_BAR / strength.max(),
        _TALLEST_COLUMN / np.bincount(flow.column, strength).max(),
    )
    column, left, right, amount, is_edge = _with_lanes(flow)
    leaving = np.maximum(points * amount, _THINNEST)
    bar = np.bincount(left, leaving, len(column))
    bar[:count] = np.maximum(points * strength, _THINNEST)

    texts = [titles.lines(vertex, 20) for vertex in flow.vertices]
    room, text_room = bar.copy(), np.zeros(column.max() + 1)
    room[:count] = np.maximum(bar[:count], [_LINE_HEIGHT * len(own) for own in texts])
    widths = [max(text_width(line, SMALL_FONT) for line in own) for own in texts]
    np.maximum.at(text_room, flow.column, np.add(widths, 4))
    sizes = np.stack([np.zeros(len(room)), room], 1)
    y = lay_out(column, sizes, left, right, 0).centres[:, 1] + _MARGIN + _HEADER
    # The first column has its labels on the left, and the others over what leaves them.
    gaps = np.append(_MARGIN + text_room[0], np.maximum(text_room[1:-1], _LEAST_GAP))
    gaps = np.insert(gaps, 1, 2 * _LEAST_GAP)[: len(text_room)]
    xs = np.cumsum(gaps + _BAR_WIDTH)
    x, half = xs[column], np.where(np.arange(len(column)) < count, _BAR_WIDTH / 2, 0)

    starts = _stacked(left, leaving, y, bar, y[right])
    stops = _stacked(right, leaving, y, bar, y[left])
    ribbons = [
        Ribbon(x[a] + half[a], x[b] - half[b], start, stop, _EDGE if own else _PATH)
        for a, b, start, stop, own in zip(
            left, right, starts, stops, is_edge, strict=True
        )
    ]
    boxes, labels = [], []
    for item, lines in enumerate(texts):
        fill = fills.colour(item, PAPER)
        boxes.append(Box(x[item], y[item], _BAR_WIDTH, bar[item], 0, fill, INK, 0.5))
        side, anchor = (1, "start") if column[item] else (-1, "end")
        first = y[item] - _LINE_HEIGHT * (len(lines) - 1) / 2
        labels += [
            Label(
                x[item] + 7 * side,
                first + i * _LINE_HEIGHT,
                line,
                SMALL_FONT,
                INK,
                anchor,
            )
            for i, line in enumerate(lines)
        ]
    for own, at in enumerate(xs):
        layer = graph.layer_of[flow.vertices[flow.column == own]]
        shown, total = len(layer), np.count_nonzero(graph.layer_of == layer[0])
        labels.append(Label(at, _MARGIN + 4, heading(layer[0], layer[0]), FONT, GREY))
        labels += [Label(at, _MARGIN + 15, f"{shown} of {total:,}")] * bool(
            shown < total
        )

    entries = [colour_bar(fills)]
    if not is_edge.all():
        kinds = {"along an edge": _EDGE, "through nodes that are left out": _PATH}
        entries += [
            swatch(title, blend((PAPER, own), OPACITY), PAPER, 0)
            for title, own in kinds.items()
        ]
    width = xs[-1] + max(text_room[-1], _LEAST_GAP / 2) + 2 * _MARGIN
    scene = Scene(width, (y + room / 2).max() + _MARGIN, [], boxes, labels, ribbons)
    return with_legend(scene, entries, _MARGIN)


def _with_lanes(flow: Flow) -> tuple[Indices, Indices, Indices, np.ndarray, np.ndarray]:
    """Each slot's column, items before lanes; and each hop's ends, amount and kind.

    Links that skip a column on their way to one item join in a lane, like streams.
    """
    count, n_columns = len(flow.column), flow.column.max() + 1
    first, last = flow.column[flow.source], flow.column[flow.target]
    link = np.repeat(np.arange(len(first)), last - first)
    at = ranges(first, last - first)
    lane = count + (2 * flow.target + flow.is_edge)[link] * n_columns + at
    left = np.where(at == first[link], flow.source[link], lane)
    right = np.where(at + 1 == last[link], flow.target[link], lane + 1)
    slots = np.union1d(np.arange(count), left)
    hops, one, hop = np.unique(
        np.searchsorted(slots, [left, right]), True, True, axis=1
    )
    column = np.append(flow.column, (slots[count:] - count) % n_columns)
    amount = np.bincount(hop, flow.amount[link])
    return column, hops[0], hops[1], amount, flow.is_edge[link[one]]


def _stacked(
    slot: Indices,
    width: np.ndarray,
    y: np.ndarray,
    bar: np.ndarray,
    towards: np.ndarray,
) -> Float[np.ndarray, "hops 2"]:
    """The top and bottom of each ribbon at one of its ends, in the order of the other.

    Shares of opposite sign cancel in a node, so ribbons may have to narrow to fit it.
    """
    total = np.bincount(slot, width, len(bar))[slot]
    fit = np.minimum(bar[slot] / total, 1)
    order = np.lexsort((towards, slot))
    by_slot = Ragged.grouped(slot[order], order, 0)
    ends = np.append(0, np.cumsum(width[order]))
    above = np.empty(len(slot))
    above[order] = ends[:-1] - ends[by_slot.starts[by_slot.owners]]
    top = y[slot] + fit * (above - total / 2)
    return np.stack([top, top + fit * width], 1)
