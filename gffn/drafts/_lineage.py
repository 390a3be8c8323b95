"""Where each unit of an edited network was before the edit.

Neurons read their inputs by position. An edit shifts those positions, and a node such as
`Concatenate` passes the shift on to its successors.
"""

import math

import numpy as np

from ..compiler import Blueprint, General, Kind, Routing
from ..graph import Graph, Indices, Ragged, check_limit, offsets
from ..neurons import Shape


class Lineage:
    """Is told of the nodes that are not edge-wise, each after its predecessors.

    `origin` has the old vertex of each new one, or -1. `stands_for` has the old vertex
    that each replaces as a source, if that is not its origin.
    """

    def __init__(
        self, old: Blueprint, graph: Graph, origin: Indices, stands_for: Indices | None
    ):
        self.old, self.graph, self.origin = old, graph, origin
        self.stands_for = origin if stands_for is None else stands_for
        self.moved: dict[int, Indices] = {}
        """Each unit's old place or -1, for the vertices whose units changed places."""

    def in_order(self, vertices: Indices) -> list[int]:
        return vertices[np.argsort(self.graph.depth[vertices], kind="stable")].tolist()

    def keeps_predecessors(self, vertex: int) -> bool:
        """Whether those that stay keep their places, and their units likewise."""
        sources = self.graph.sources[vertex]
        before = self.old.graph.sources[self.origin[vertex]].tolist()
        were = self.stands_for[sources].tolist()
        is_prefix = were[: len(before)] == before[: len(were)]
        return is_prefix and self.moved.keys().isdisjoint(sources.tolist())

    def inputs(self, vertex: int, shapes: tuple[Shape, ...]) -> Indices | None:
        """Each input's old place or -1, given the shapes of the predecessors now.

        It is `None` if the node reads just what it did.
        """
        before = self.old.graph.sources[self.origin[vertex]].tolist()
        same_shapes = shapes == tuple(map(self.old.shape_at, before))
        if same_shapes and self.keeps_predecessors(vertex):
            return None
        check_limit("connections between units", sum(map(math.prod, shapes)))
        starts = dict(zip(before, offsets(self.old.sizes[before]), strict=False))
        parts = [np.zeros(0, int)]
        for source, shape in zip(
            self.graph.sources[vertex].tolist(), shapes, strict=True
        ):
            was = int(self.stands_for[source])
            units = self.moved.get(source, np.arange(math.prod(shape)))
            is_old = (units >= 0) & (units < self.old.sizes[was]) & (was in starts)
            parts.append(np.where(is_old, starts.get(was, 0) + units, -1))
        return np.concatenate(parts)

    def follow(self, vertex: int, inputs: Indices, now: Kind) -> bool:
        """Records where a node's units were. False if some now read other inputs."""
        was = self.old.kind_at(self.origin[vertex])
        assert isinstance(was, Kind)
        units = np.zeros(0, int)
        if isinstance(was.body, Routing) and isinstance(now.body, Routing):
            units = _matched(was.body, now.body, inputs)
        elif passes_on(was, now):
            units = inputs
        elif was.size != now.size:  # an elementwise function of a source, say
            for source in self.moved.keys() & self.graph.sources[vertex].tolist():
                sizes = self.old.sizes[self.stands_for[source]], len(self.moved[source])
                units = self.moved[source] if sizes == (was.size, now.size) else units
        if units is not None and not _is_prefix(units, was.size):
            self.moved[vertex] = units
        return units is not None


def _is_prefix(units: Indices, old_size: int) -> bool:
    places = np.arange(len(units))
    return bool((units == np.where(places < old_size, places, -1)).all())


def passes_on(was: Kind, now: Kind) -> bool:
    """Whether a general node has a unit for each input, however many these are."""
    if not (isinstance(was.body, General) and isinstance(now.body, General)):
        return False
    return was.body.fan_in == was.size != now.size == now.body.fan_in


def _matched(was: Routing, now: Routing, inputs: Indices) -> Indices | None:
    """Pairs the units that add up the same surviving inputs, or gives `None`."""
    # Sums of random tags are equal only for the same inputs. Index -1 finds the last, 0.
    tags, kept = np.zeros(was.fan_in + 1, np.int64), inputs[inputs >= 0]
    tags[kept] = np.random.default_rng(0).integers(2**62, size=len(kept))
    before = was.routes.sum(tags[was.routes.values])
    after = now.routes.sum(tags[inputs[now.routes.values]])
    if len(np.setxor1d(before[before != 0], after[after != 0])):
        # A sum of all its inputs may broadcast them in another way.
        reads_all = len(np.unique(was.routes.values)) == was.fan_in
        return (
            np.arange(len(after)) if reads_all and len(before) == len(after) else None
        )
    # Of units with equal sums, the first pairs with the first, and so on.
    sums, group = np.unique(np.append(before, after), return_inverse=True)
    old, new = (
        Ragged.grouped(own, np.arange(len(own)), len(sums))
        for own in np.split(group, [len(before)])
    )
    rank = np.arange(len(after)) - new.starts[new.owners]
    paired = (rank < old.lengths[new.owners]) & (sums[new.owners] != 0)
    units = np.full(len(after), -1)
    units[new.values[paired]] = old.values[(old.starts[new.owners] + rank)[paired]]
    return units
