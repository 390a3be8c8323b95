"""Writes a network in the format of neat-python's JSON export."""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from ..graph import Name, listing
from ..network import Network
from ..neurons import (
    NEAT_TRANSFERS,
    AutodiffNeuron,
    CustomAggregation,
    NamedFunction,
    NeatNeuron,
)
from ._files import PathLike, replacing
from ._read_neat import Function, Node


def write_neat(
    path: PathLike, net: Network, metadata: Mapping[str, Any] | None = None
) -> None:
    """Writes a network of NEAT neurons, such as a tuned one, in neat-python's format.

    **Arguments:**

    - `net`: its names must be integers, and its inputs scalars.
    - `metadata`: anything that JSON can hold, such as the fitness.
    """
    if not isinstance(net, Network):
        raise TypeError("`write_neat` takes the path first, and then a `Network`.")
    graph, blueprint = net.graph, net.structure.blueprint
    odd = zip(graph.names, blueprint.sizes.tolist(), strict=True)
    if odd := [name for name, size in odd if isinstance(name, str) or size != 1]:
        raise ValueError(
            f"NEAT's nodes are scalars named by integers, unlike {listing(odd)}."
        )
    if normalised := graph.named(blueprint.normalised):
        raise ValueError(
            f"NEAT has no batch normalisation, unlike {listing(normalised)}."
        )
    values = np.asarray(net.expanded().values, float)
    if not np.isfinite(values).all():
        raise ValueError("Some parameters are NaN or infinite, which JSON cannot hold.")
    functions = {
        kind: _functions(graph.names[vertices[0]], net.neuron(graph.names[vertices[0]]))
        for kind, vertices in blueprint.by_kind()
    }

    nodes, connections, outputs = [], [], set(net.outputs)
    # A reader may evaluate the nodes in the order of the file.
    for vertex in graph.n_inputs + np.argsort(
        graph.depth[graph.n_inputs :], stable=True
    ):
        key, (start, stop) = graph.names[vertex], blueprint.param_starts[vertex:][:2]
        *weights, bias, response = values[start:stop].tolist()
        node = Node(*functions[blueprint.kind_at(vertex)], bias, response)
        nodes.append(_record(key, "output" if key in outputs else "hidden", node))
        connections += [
            {"from": source, "to": key, "weight": weight, "enabled": True}
            for source, weight in zip(graph.predecessors(key), weights, strict=True)
        ]
    passive = Node(aggregation=Function("none"))
    export = {
        "format_version": "1.0",
        "network_type": "feedforward",
        "metadata": dict(metadata or {}),
        "topology": {
            "num_inputs": len(net.inputs),
            "num_outputs": len(net.outputs),
            "input_keys": net.inputs,
            "output_keys": net.outputs,
        },
        "nodes": nodes + [_record(key, "input", passive) for key in net.inputs],
        "connections": connections,
    }
    with replacing(path) as file:
        file.write(json.dumps(export, indent=2).encode())


def _record(key: Name, role: str, node: Node) -> dict[str, Any]:
    functions = {
        "activation": node.activation._asdict(),
        "aggregation": node.aggregation._asdict(),
    }
    return {"id": key, "type": role, **node._asdict(), **functions}


def _functions(name: Name, neuron: Any) -> tuple[Function, Function]:
    neuron = neuron.module if isinstance(neuron, AutodiffNeuron) else neuron
    if isinstance(neuron, NeatNeuron | CustomAggregation):
        if isinstance(neuron, NeatNeuron):
            aggregation = Function(neuron.reduction)
        else:
            aggregation = Function(neuron.aggregation.name, True)
        if isinstance(neuron.transfer, NamedFunction):
            return Function(neuron.transfer.name, True), aggregation
        for activation, transfer in NEAT_TRANSFERS.items():
            if transfer == neuron.transfer:
                return Function(activation), aggregation
    raise ValueError(
        f"Node {name!r} must be a `NeatNeuron` with one of neat-python's activations, "
        "or come from `read_neat`. Use `gffn.save` for other networks."
    )
