"""Finds parameters in the full vector: by node, by field and by edge."""

from collections.abc import Callable, Iterable

import numpy as np
from jaxtyping import Bool

from ..compiler import Blueprint, Family, Kind, Layout, circuit_of, in_each_row
from ..graph import (
    Graph,
    Indices,
    Name,
    Ragged,
    distinct,
    listing,
    offsets,
    ranges,
    several,
)
from ..intake import as_edge_list
from ..neurons import REDUCTIONS


def family_of(kind: Kind | Blueprint) -> Family | None:
    """`None` unless the kind is edge-wise."""
    body = kind.body if isinstance(kind, Kind) else None
    return body if isinstance(body, Family) else None


def weight_field(family: Family) -> str | None:
    """The field that users mean by an edge's weight."""
    name = family.neuron.linear_field() or "weight"
    return name if name in family.edge_fields and not family.shapes[name] else None


def summed_weights(family: Family) -> str | None:
    """The weights' field, if the terms are added up."""
    adds = REDUCTIONS[family.neuron.reduction].partials is None
    return weight_field(family) if adds else None


class Entries:
    """Where the parameters of edge-wise nodes lie, by edge and by unit.

    Edges are places in `graph.sources.values`, and fields places in `Family.fields`.
    """

    def __init__(self, blueprint: Blueprint):
        self.blueprint, sources = blueprint, blueprint.graph.sources
        self.target, self.width = sources.owners, blueprint.sizes[sources.values]
        before = offsets(self.width)
        # For each edge, the place of its source's first unit among its target's inputs.
        self.slot = before[:-1] - before[sources.starts[self.target]]

        self.families, place = distinct([None, *map(family_of, blueprint.kinds)])
        inputs = np.zeros(blueprint.graph.n_inputs, int)
        self.family_at = np.append(inputs, place[1:][blueprint.kind_of])
        self.n_edge_fields = self.by_vertex(lambda family: len(family.edge_fields))
        most = max(len(family.fields) if family else 0 for family in self.families)
        # By field and vertex. A field beyond a node's last starts where its row ends.
        self._starts, self._n_numbers = np.zeros(
            (2, most + 1, len(self.family_at)), int
        )
        members = Ragged.grouped(self.family_at, np.arange(len(self.family_at)), 0)
        for number, family in enumerate(self.families):
            if family is not None:
                own = members[number]
                layout = Layout(family.fields, 1, blueprint.fan_in[own])
                self._starts[:, own] = layout.row_length
                for i, field in enumerate(family.fields):
                    self._starts[i, own] = layout.starts[i]
                    self._n_numbers[i, own] = field.n_numbers
        self.row_length = self._starts[-1]

    def by_vertex(self, measure: Callable[[Family], int], other: int = 0) -> Indices:
        """`measure` of each vertex's family, and `other` for those without one."""
        by_family = [other if f is None else measure(f) for f in self.families]
        return np.array(by_family, int)[self.family_at]

    def _in_each_row(self, vertices: Indices, start: Indices, count: Indices) -> Ragged:
        size = self.blueprint.sizes[vertices]
        first = self.blueprint.param_starts[vertices] + start
        entries = in_each_row(first, count, size, self.row_length[vertices])
        return Ragged.of_lengths(size * count, entries)

    def of_edges(
        self, edges: Indices, field: Indices | int, width: Indices | None = None
    ) -> Ragged:
        """Each edge's entries in a field, for the first `width` units of its source."""
        target = self.target[edges]
        each = self._n_numbers[field, target]
        start = self._starts[field, target] + self.slot[edges] * each
        width = self.width[edges] if width is None else width
        return self._in_each_row(target, start, width * each)

    def of_units(self, vertices: Indices, field: int | None = None) -> Indices:
        """The vertices' entries in a unit field, or in all of them."""
        first, stop = (
            (self.n_edge_fields[vertices], -1) if field is None else (field, field + 1)
        )
        start, end = self._starts[first, vertices], self._starts[stop, vertices]
        return self._in_each_row(vertices, start, end - start).values

    def of_all_fields(self, edges: Indices) -> Indices:
        """The entries of the edges, each of which must have some."""
        counts = self.n_edge_fields[self.target[edges]]
        if len(bare := self.target[edges[counts == 0]]):
            raise ValueError(
                f"The parameters of {self.blueprint.graph.names[bare[0]]!r} do not "
                "belong to single edges, so name the node in place of its edges."
            )
        return self.of_edges(np.repeat(edges, counts), ranges(0, counts)).values

    def weights(
        self, name_in: Callable[[Family], str | None] = weight_field
    ) -> tuple[Indices, Indices]:
        """The positions of the edges' weights, and their edges."""

        def place(family: Family) -> int:
            name = name_in(family)
            return -1 if name is None else family.edge_fields.index(name)

        field = self.by_vertex(place, -1)[self.target]
        edges = np.flatnonzero(field >= 0)
        entries = self.of_edges(edges, field[edges])
        return entries.values, np.repeat(edges, entries.lengths)


def weight_entries(blueprint: Blueprint) -> tuple[Indices, Indices]:
    """The positions of all edge weights, and their places in `graph.sources.values`."""
    return Entries(blueprint).weights()


def node_entries(blueprint: Blueprint, vertices: Indices) -> Indices:
    return ranges(blueprint.param_starts[vertices], blueprint.node_params[vertices])


def named_edges(graph: Graph, edges: object) -> Indices:
    """The places of edges that a user names, which must exist."""
    given = as_edge_list(edges)
    if not len(given.source):
        return np.zeros(0, int)
    vertices = graph.indices(given.names)
    source, target = vertices[given.source], vertices[given.target]
    found = graph.find_edges(source, target)
    if (missing := found < 0).any():
        ends = graph.named(source[missing]), graph.named(target[missing])
        raise ValueError(
            f"The network has no such edges: {listing([*zip(*ends, strict=True)])}."
        )
    return found


def node_vertices(graph: Graph, names: Name | Iterable[Name]) -> Indices:
    vertices = graph.indices(names)
    if len(inputs := graph.named(vertices[vertices < graph.n_inputs])):
        raise ValueError(f"Expected nodes, but these are inputs: {listing(inputs)}.")
    return vertices


def node_vertex(graph: Graph, name: Name) -> int:
    return int(node_vertices(graph, [name])[0])


def select(
    blueprint: Blueprint,
    nodes: Name | Iterable[Name] | None,
    edges: object,
    fields: str | Iterable[str] | None,
) -> Bool[np.ndarray, " full"]:
    """The parameters of the nodes and edges, or of all, that lie in the fields."""
    graph = blueprint.graph
    chosen = np.full(blueprint.n_params(), nodes is None and edges is None)
    if nodes is not None:
        chosen[node_entries(blueprint, node_vertices(graph, nodes))] = True
    if edges is not None:
        chosen[Entries(blueprint).of_all_fields(named_edges(graph, edges))] = True
    if fields is not None:
        names, circuit = several(fields), circuit_of(blueprint)
        known = [*dict.fromkeys(column.field for column in circuit.columns)]
        if unknown := [name for name in names if name not in known]:
            raise ValueError(
                f"No neuron has the field {listing(unknown)}; there are {listing(known)}."
            )
        for column, positions in zip(circuit.columns, circuit.positions, strict=True):
            chosen[positions] &= column.field in names
    return chosen
