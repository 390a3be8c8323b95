"""Decides what a picture shows: which nodes, and which of them as one item."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np

from ..graph import Graph, Indices, Name, Ragged, depths

View = Literal["auto", "nodes", "layers", "flow"]


class _Room(NamedTuple):
    nodes: int
    edges: int
    layers: int
    tallest_layer: int


_LEGIBLE = _Room(nodes=160, edges=1200, layers=24, tallest_layer=32)
_DRAWABLE = _Room(nodes=500, edges=20_000, layers=150, tallest_layer=500)
_MOST_BANDS = 8
_MOST_NAMED_IN_COLUMN = 10


@dataclass(frozen=True, eq=False)
class Diagram:
    """Items in columns, joined by links. An item stands for one vertex or several."""

    graph: Graph
    members: Ragged
    """For each item, its vertices."""
    column: Indices
    centres: Indices
    """The vertices whose neighbourhood this is."""
    headings: tuple[str, ...]
    """For each column, if the items are layers."""

    @cached_property
    def edges(self) -> tuple[Indices, Indices, Ragged]:
        """Each link's source and target item, and its places among the graph's edges."""
        sources, count = self.graph.sources, len(self.members)
        item = np.full(len(self.graph.names), -1)
        item[self.members.values] = self.members.owners
        source, target = item[sources.values], item[sources.owners]
        # The edges inside a band of layers have no link.
        shown = (source >= 0) & (target >= 0)
        shown = np.flatnonzero(shown & (self.column[source] < self.column[target]))
        codes, link = np.unique((source * count + target)[shown], return_inverse=True)
        return codes // count, codes % count, Ragged.grouped(link, shown, len(codes))


def diagram_of(
    graph: Graph,
    kind: Indices,
    view: View,
    around: Name | Iterable[Name] | None,
    radius: int,
    importance: np.ndarray | None,
) -> Diagram:
    """Only vertices of one `kind` are merged, and those of most `importance` last."""
    if around is None:
        centres, vertices = np.zeros(0, int), np.arange(len(graph.names))
        column, n_edges = graph.layer_of, len(graph.sources.values)
    else:
        centres = graph.indices(around)
        vertices = _neighbourhood(graph, centres, radius)
        successors = _successors_among(graph, vertices)
        column, n_edges = depths(successors), len(successors.values)
    column = column - column.min()
    heights = np.bincount(column)
    needed = _Room(len(vertices), n_edges, len(heights), int(heights.max()))
    if view == "nodes" and np.greater(needed, _DRAWABLE).any():
        raise ValueError(
            f"{needed.nodes:,} nodes and {needed.edges:,} edges in {needed.layers:,} "
            f"layers are too many to draw one by one; the limits are {_DRAWABLE.nodes}, "
            f"{_DRAWABLE.edges:,} and {_DRAWABLE.layers}. Pass `view='layers'`, or name "
            "a few nodes with `around`."
        )

    is_output = np.isin(vertices, graph.output_indices)
    group, headings = 2 * kind[vertices] + is_output, ()
    if view == "auto" and around is not None and needed.layers <= _LEGIBLE.layers:
        if importance is None:
            importance = graph.sources.lengths + graph.targets.lengths
        # The kinds take turns, or a crowd of inputs would hide the few nodes among them.
        turn = _rank(column * (group.max() + 1) + group, -importance[vertices])
        rank = _rank(column, np.where(np.isin(vertices, centres), -1, turn))
        # Negative groups have one member each.
        group = np.where(rank < _MOST_NAMED_IN_COLUMN, rank - len(rank), group)
    elif view == "layers" or (view == "auto" and np.greater(needed, _LEGIBLE).any()):
        column, headings = _bands(graph.layer_of[vertices])
    else:
        group = vertices
    group = group - group.min()
    codes = column * (group.max() + 1) + group
    _, first, item = np.unique(codes, return_index=True, return_inverse=True)
    members = Ragged.grouped(item, vertices, len(first))
    return Diagram(graph, members, column[first], centres, headings)


def _neighbourhood(graph: Graph, centres: Indices, radius: int) -> Indices:
    """The centres, with their ancestors and descendants up to `radius` edges away."""
    if not len(centres):
        raise ValueError("`around` must name at least one node.")
    if not isinstance(radius, int | np.integer) or radius < 0:
        raise ValueError(
            f"`radius` must be an integer of at least 0, but got {radius!r}."
        )
    seen = np.zeros((2, len(graph.names)), bool)
    seen[:, centres] = True
    for own, neighbours in zip(seen, (graph.sources, graph.targets), strict=True):
        frontier, steps = centres, 0
        while len(frontier) and steps < radius:
            reached = np.unique(neighbours.take(frontier).values)
            frontier, steps = reached[~own[reached]], steps + 1
            own[frontier] = True
    return np.flatnonzero(seen.any(0))


def _successors_among(graph: Graph, vertices: Indices) -> Ragged:
    place = np.full(len(graph.names), -1)
    place[vertices] = np.arange(len(vertices))
    targets = graph.targets.take(vertices).map(place)
    inside = targets.values >= 0
    return Ragged.grouped(targets.owners[inside], targets.values[inside], len(vertices))


def _rank(group: Indices, keys: np.ndarray) -> Indices:
    """Each key's place in the rising order of its group."""
    order = np.argsort(keys, kind="stable")
    ranked = Ragged.grouped(group[order], order, 0)
    return ranked.positions[np.argsort(ranked.values)]


def _bands(layer: Indices) -> tuple[Indices, tuple[str, ...]]:
    """Joins consecutive layers into a few columns. The first and last stay apart."""
    layers, place = np.unique(layer, return_inverse=True)
    band = np.arange(len(layers))
    if len(layers) > _MOST_BANDS:
        band[1:] = 1 + band[:-1] * (_MOST_BANDS - 2) // (len(layers) - 2)
    spans = Ragged.grouped(band, layers, 0)
    headings = (heading(*spans[i][[0, -1]]) for i in range(len(spans)))
    return band[place], tuple(headings)


def heading(first: int, last: int) -> str:
    if first < last:
        return f"layers {first:,}-{last:,}"
    return f"layer {first:,}" if first else "inputs"
