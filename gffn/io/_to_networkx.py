"""A network as a NetworkX graph, with attributes so plain that GraphML can hold them."""

import json
from dataclasses import asdict
from typing import Any

import numpy as np
lazy import networkx as nx

from ..compiler import Blueprint, Family, Kind
from ..network import Network, require_network
from ..neurons import NORM_STARTS, TRANSFERS, Perceptron, Transfer
from ._encode import Encoder

Attributes = dict[str, Any]

_RESERVED = {
    *("kind", "size", "shape", "transfer", "reduction", "neuron", "parameters"),
    *("output", "dropout", "integer_name", "ties", "shelves", "position"),
    "batch_norm",
}


def scalar_family(blueprint: Blueprint, vertex: int) -> Family | None:
    """The node's family, if each of its parameters is one number on it or on an edge."""
    kind = blueprint.kind_at(vertex)
    if not (isinstance(kind, Kind) and isinstance(kind.body, Family)):
        return None
    is_scalar = kind.size == 1 and not (
        kind.transfer.slots or any(kind.body.shapes.values())
    )
    reads_scalars = blueprint.fan_in[vertex] == blueprint.graph.sources.lengths[vertex]
    clashes = _RESERVED.intersection(kind.body.shapes)
    return kind.body if is_scalar and reads_scalars and not clashes else None


def to_networkx(net: Network) -> nx.DiGraph:
    """The network as a `DiGraph`, which `from_networkx` turns back into it.

    Each node has a `kind` and a `size`. A scalar neuron's parameters, such as `bias` and
    `weight`, are attributes of the node and its edges. docs/files.md lists the rest.
    """
    require_network(net)
    try:
        result = nx.DiGraph()
    except ImportError:
        raise ImportError(
            "`to_networkx` needs NetworkX: `pip install 'gffn[networkx]'`."
        ) from None
    structure, graph = net.structure, net.graph
    blueprint, values = structure.blueprint, np.asarray(net.expanded().values, float)
    encoder = Encoder(lambda array: [array.dtype.name, array.tolist()])
    kinds = [
        _kind_attributes(encoder, blueprint, own[0]) for _, own in blueprint.by_kind()
    ]
    owners, leaf_groups = structure.owners(), structure.leaf_groups()
    is_tied = np.bincount(owners)[owners] > 1

    nodes: list[Attributes] = [
        {"kind": "input", "size": int(size)} | ({"shape": str([*s])} if s[1:] else {})
        for size, s in zip(blueprint.sizes, blueprint.input_shapes, strict=False)
    ]
    edges = []
    for vertex, name in enumerate(graph.nodes, graph.n_inputs):
        own = slice(*blueprint.param_starts[vertex : vertex + 2])
        neuron, of_norm = np.split(values[own], [blueprint.neuron_params[vertex]])
        node = dict(kinds[blueprint.kind_of[vertex - graph.n_inputs]])
        sources = graph.predecessors(name)
        links: list[Attributes] = [{"position": i} for i in range(len(sources))]
        if family := scalar_family(blueprint, vertex):
            holders = holders_of(family, node, links)
            for (holder, field), value in zip(holders, neuron.tolist(), strict=True):
                holder[field] = value
        elif len(neuron):
            node["parameters"] = json.dumps(neuron.tolist())
        if norm := blueprint.norms.get(vertex):
            by_field = of_norm.reshape(-1, len(NORM_STARTS)).T.tolist()
            numbers = dict(zip(NORM_STARTS, by_field, strict=True))
            node["batch_norm"] = json.dumps(asdict(norm) | numbers)
        if is_tied[own].any():
            node["ties"] = json.dumps(owners[own].tolist())
        if leaf_groups[own].any():
            node["shelves"] = json.dumps(leaf_groups[own].tolist())
        nodes.append(node)
        edges += [(s, name, link) for s, link in zip(sources, links, strict=True)]
    for name, node, rate in zip(graph.names, nodes, blueprint.dropout, strict=True):
        node |= {"dropout": float(rate)} if rate else {}
        node |= {"integer_name": True} if isinstance(name, int) else {}
    for place, vertex in enumerate(graph.output_indices.tolist()):
        nodes[vertex]["output"] = place

    result.graph["dtype"] = net.dtype.name
    result.add_nodes_from(zip(graph.names, nodes, strict=True))
    result.add_edges_from(edges)
    return result


def holders_of(
    family: Family, node: Attributes, links: list[Attributes]
) -> list[tuple[Attributes, str]]:
    """For each of a scalar node's parameters, in order, where it is an attribute."""
    return [
        (holder, field.name)
        for field in family.fields
        for holder in (links if field.scope == "edge" else [node])
    ]


def _kind_attributes(encoder: Encoder, blueprint: Blueprint, vertex: int) -> Attributes:
    kind = blueprint.kind_at(vertex)
    attributes: Attributes = {"kind": kind.name, "size": kind.size}
    if isinstance(kind, Kind) and isinstance(kind.body, Family):
        transfer = kind.transfer.build()
        name = transfer.name if isinstance(transfer, Transfer) else ""
        attributes["reduction"] = kind.body.neuron.reduction
        attributes |= {"transfer": name} if name else {}
        if type(kind.body.neuron) is Perceptron and TRANSFERS.get(name) == transfer:
            return attributes
    return attributes | {"neuron": json.dumps(encoder.kind(blueprint, vertex))}
