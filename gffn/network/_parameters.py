"""Finds parameters in the full vector: by node, by field and by edge."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool

from ..compiler import Blueprint, Family, Kind, circuit_of
from ..graph import Graph, Indices, Name, listing, offsets, ranges
from ._edge_lists import as_edge_list


class EdgeEntries(NamedTuple):
    """Parameters that belong to edges: one for each field, unit and unit of the source."""

    position: Indices
    edge: Indices
    """Places in `graph.sources.values`."""
    within: Indices
    """The unit of the source."""
    unit: Indices
    field: int


def weight_field(kind: Kind | Blueprint) -> str | None:
    """The field that users mean by an edge's weight."""
    if isinstance(kind, Blueprint) or not isinstance(kind.body, Family):
        return None
    named = "weight" if "weight" in kind.body.edge_fields else None
    return kind.body.neuron.linear_field() or named


def edge_entries(
    blueprint: Blueprint, kind: Kind, vertices: Indices
) -> Iterator[EdgeEntries]:
    """The entries of each edge field of some nodes of one edge-wise kind."""
    assert isinstance(kind.body, Family)
    sources = blueprint.graph.sources
    edges = ranges(sources.starts[vertices], sources.lengths[vertices])
    widths, fan_in = blueprint.sizes[sources.values[edges]], blueprint.fan_in[vertices]
    slot_edge, slot_within = np.repeat(edges, widths), ranges(0, widths)

    node = np.repeat(np.arange(len(vertices)), kind.size)
    unit, fan = np.tile(np.arange(kind.size), len(vertices)), fan_in[node]
    start = blueprint.param_starts[vertices[node]] + unit * kind.body.params_per_unit(
        fan
    )
    slots = ranges(offsets(fan_in)[node], fan)
    for field in range(len(kind.body.edge_fields)):
        position = ranges(start + field * fan, fan)
        yield EdgeEntries(
            position, slot_edge[slots], slot_within[slots], np.repeat(unit, fan), field
        )


def edgewise_kinds(blueprint: Blueprint) -> list[tuple[Kind, Indices]]:
    return [
        (kind, vertices)
        for kind, vertices in blueprint.by_kind()
        if isinstance(kind, Kind) and isinstance(kind.body, Family)
    ]


def weight_entries(blueprint: Blueprint) -> tuple[Indices, Indices]:
    """The positions of all edge weights, and their edges."""
    found = [(np.zeros(0, int), np.zeros(0, int))]
    for kind, vertices in edgewise_kinds(blueprint):
        for entries in edge_entries(blueprint, kind, vertices):
            if kind.body.edge_fields[entries.field] == weight_field(kind):  # pyright: ignore
                found.append((entries.position, entries.edge))
    positions, edges = map(np.concatenate, zip(*found, strict=True))
    return positions, edges


def find_edges(graph: Graph, sources: Indices, targets: Indices) -> Indices:
    """The places of edges in `graph.sources.values`, and -1 for those it lacks."""
    count = len(graph.names)
    codes = np.append(
        graph.sources.owners * count + graph.sources.values, count * count
    )
    order = np.argsort(codes, kind="stable")
    wanted = targets * count + sources
    found = order[np.searchsorted(codes[order], wanted)]
    return np.where(
        (codes[found] == wanted) & (sources >= 0) & (targets >= 0), found, -1
    )


def named_edges(graph: Graph, edges: object) -> Indices:
    """The places of edges that a user names, which must exist."""
    given = as_edge_list(edges)
    vertices = graph.indices(given.names)
    found = find_edges(graph, vertices[given.source], vertices[given.target])
    if len(missing := np.flatnonzero(found < 0)):
        pairs = [
            (given.names[given.source[i]], given.names[given.target[i]])
            for i in missing
        ]
        raise ValueError(f"The network has no such edges: {listing(pairs)}.")
    return found


def node_vertices(graph: Graph, names: Name | Iterable[Name]) -> Indices:
    vertices = graph.indices(names)
    if len(inputs := graph.named(vertices[vertices < graph.n_inputs])):
        raise ValueError(f"Expected nodes, but these are inputs: {listing(inputs)}.")
    return vertices


def select(
    blueprint: Blueprint,
    nodes: Name | Iterable[Name] | None,
    edges: object,
    fields: str | Iterable[str] | None,
) -> Bool[np.ndarray, " full"]:
    """The parameters of the nodes and edges, or of all, that lie in the fields."""
    chosen = np.full(blueprint.n_params(), nodes is None and edges is None)
    if nodes is not None:
        vertices = node_vertices(blueprint.graph, nodes)
        chosen[
            ranges(blueprint.param_starts[vertices], blueprint.node_params[vertices])
        ] = True
    if edges is not None:
        wanted = np.zeros(len(blueprint.graph.sources.values), bool)
        wanted[named_edges(blueprint.graph, edges)] = True
        lacking = wanted.copy()
        for kind, vertices in edgewise_kinds(blueprint):
            for entries in edge_entries(blueprint, kind, vertices):
                chosen[entries.position[wanted[entries.edge]]] = True
                lacking[entries.edge] = False
        if lacking.any():
            name = blueprint.graph.names[blueprint.graph.sources.owners[lacking][0]]
            raise ValueError(
                f"The parameters of {name!r} do not belong to single edges, so name the "
                "node in place of its edges."
            )
    if fields is not None:
        names = {fields} if isinstance(fields, str) else set(fields)
        circuit = circuit_of(blueprint)
        known = [*dict.fromkeys(column.field for column in circuit.columns)]
        if unknown := sorted(names - set(known)):
            raise ValueError(
                f"No neuron has the field {listing(unknown)}; there are {listing(known)}."
            )
        for column, positions in zip(circuit.columns, circuit.positions, strict=True):
            chosen[positions] &= column.field in names
    return chosen
