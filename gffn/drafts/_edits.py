"""Changes to a network's graph. Each returns a draft that keeps what survives."""

from collections.abc import Iterable, Mapping

import numpy as np

from ..graph import Graph, Indices, Name, Ragged, check_ordered, listing, reachable
from ..intake import EdgeList
from ..neurons import Shape
from ..parameters import Expanded, named_edges, weight_entries
from ._declare import Draft, Neuron
from ._prune import weak_edges
from ._rewire import rewire


def add(
    net: Expanded,
    inputs: Mapping[Name, Shape],
    neurons: Mapping[Name, Neuron],
    edges: EdgeList,
    as_outputs: bool = False,
) -> Draft:
    """New inputs and nodes come last among theirs, and new edges last at their target."""
    old = net.structure.blueprint.graph
    if taken := [name for name in (*inputs, *neurons) if name in old]:
        raise ValueError(f"The network already has the names {listing(taken)}.")
    names = (*old.inputs, *inputs, *old.nodes, *neurons)
    moved = np.arange(len(old.names))
    moved[old.n_inputs :] += len(inputs)
    origin = np.full(len(names), -1)
    origin[moved] = np.arange(len(moved))
    added = dict(zip([*inputs, *neurons], np.flatnonzero(origin < 0), strict=True))
    vertices = np.fromiter(
        (added[n] if n in added else moved[old.index(n)] for n in edges.names), np.int64
    )
    source, target = vertices[edges.source], vertices[edges.target]
    sources = Ragged.grouped(
        np.append(moved[old.sources.owners], target),
        np.append(moved[old.sources.values], source),
        len(names),
    )
    new = np.array([added[name] for name in neurons if as_outputs], int)
    outputs = np.append(moved[old.output_indices], new)
    graph = Graph(names, old.n_inputs + len(inputs), sources, outputs)
    draft = rewire(net, graph, origin, neurons=neurons, shapes=inputs)
    if edges.weight is not None:
        give_weights(draft, graph.find_edges(source, target), edges.weight)
    return draft


def give_weights(draft: Draft, edges: Indices, weights: np.ndarray) -> None:
    """Sets all weights of each edge to one number, unless that is NaN."""
    graph = draft.blueprint.graph
    by_edge = np.full(len(graph.sources.values), np.nan)
    by_edge[edges] = weights
    positions, owners = weight_entries(draft.blueprint)
    given = ~np.isnan(by_edge[owners])
    draft.give(positions[given], by_edge[owners][given])
    by_edge[owners] = np.nan
    if len(unused := graph.sources.owners[~np.isnan(by_edge)]):
        raise ValueError(
            f"The edges into {graph.names[unused[0]]!r} come with weights, but its "
            "neuron has none. Leave the weights out, or make them NaN."
        )


def keep(
    net: Expanded,
    vertices: np.ndarray,
    edges: np.ndarray,
    outputs: Indices | None = None,
) -> Draft:
    """Keeps the vertices and edges that two boolean masks mark."""
    old = net.structure.blueprint.graph
    source, target = old.sources.values, old.sources.owners
    edges = edges & vertices[source] & vertices[target]
    origin, moved = np.flatnonzero(vertices), np.cumsum(vertices) - 1
    outputs = old.output_indices if outputs is None else outputs
    graph = Graph(
        old.names if vertices.all() else old.named(origin),
        int(vertices[: old.n_inputs].sum()),
        Ragged.grouped(moved[target[edges]], moved[source[edges]], len(origin)),
        moved[outputs[vertices[outputs]]],
    )
    return rewire(net, graph, origin)


def _everything(graph: Graph) -> tuple[np.ndarray, np.ndarray]:
    return np.ones(len(graph.names), bool), np.ones(len(graph.sources.values), bool)


def remove(net: Expanded, names: Name | Iterable[Name], edges: object) -> Draft:
    graph = net.structure.blueprint.graph
    kept_vertices, kept_edges = _everything(graph)
    kept_vertices[graph.indices(names)] = False
    kept_edges[named_edges(graph, edges)] = False
    return keep(net, kept_vertices, kept_edges)


def with_outputs(net: Expanded, names: Name | Iterable[Name], trim: bool) -> Draft:
    check_ordered("the outputs", names)
    graph = net.structure.blueprint.graph
    outputs, (vertices, edges) = graph.indices(names), _everything(graph)
    if trim:
        vertices[graph.n_inputs :] = reachable(graph.sources, outputs)[graph.n_inputs :]
    return keep(net, vertices, edges, outputs)


def prune(net: Expanded, below: float | None, fraction: float | None) -> Draft:
    vertices, _ = _everything(net.structure.blueprint.graph)
    return keep(net, vertices, ~weak_edges(net, below, fraction))
