"""A network from a NetworkX graph and its attributes."""

from typing import TYPE_CHECKING, Any

import numpy as np
from jax.typing import DTypeLike
from jaxtyping import PRNGKeyArray

from ..graph import Graph, Name, Ragged, as_name
from ..network import Declaration, Draft, Network, declare
from ..neurons import Perceptron
from ._decode import Decoder, as_shape, rebuilding
from ._files import parse_json, reading
from ._to_networkx import Attributes, holders_of, scalar_family
from ._vocabulary import Custom, as_custom

if TYPE_CHECKING:
    import networkx as nx


def from_networkx(
    graph: "nx.DiGraph",
    custom: Custom = None,
    dtype: DTypeLike | None = None,
    *,
    key: PRNGKeyArray | None = None,
) -> Network:
    """Builds a network from a `DiGraph` with the attributes that `to_networkx` writes.

    All are optional. A node without a `kind` is an input if no edge leads to it, and
    else a perceptron: linear for an output, tanh otherwise.

    **Arguments:**

    - `custom`: as for `load`.
    - `dtype`: by default the graph's attribute `dtype`.
    - `key`: needed if some parameters are not given.
    """
    if not hasattr(graph, "is_directed") or not graph.is_directed():
        raise TypeError(
            f"Expected a NetworkX `DiGraph`, but got a {type(graph).__name__}."
        )
    decoder = Decoder(lambda stored: np.array(stored[1], stored[0]), as_custom(custom))
    with reading("the graph"):
        is_input = {
            label: node.get("kind", None if graph.in_degree(label) else "input")
            == "input"
            for label, node in graph.nodes.items()
        }
        labels = sorted(graph.nodes, key=lambda label: not is_input[label])
        nodes = [graph.nodes[label] for label in labels]
        # GraphML lists edges by their source, which loses the order at the target.
        reads = [
            sorted(
                graph.in_edges(label, data=True),
                key=lambda e: e[2].get("position", np.inf),
            )
            for label in labels
        ]
        number = {label: vertex for vertex, label in enumerate(labels)}
        sources = [number[edge[0]] for edges in reads for edge in edges]
        names = tuple(map(_name, labels, nodes))
        marked = sorted((n["output"], v) for v, n in enumerate(nodes) if _is_output(n))
        named = Graph.of(
            names,
            sum(is_input.values()),
            Ragged.of_lengths([*map(len, reads)], sources),
            [names[vertex] for _, vertex in marked] or None,
        )
        with rebuilding():
            draft = declare(_declaration(named, nodes, decoder))
            _give_parameters(
                draft, nodes, [[edge[2] for edge in edges] for edges in reads]
            )
    return Network.of_draft(draft, dtype or graph.graph.get("dtype"), key)


def _is_output(node: Attributes) -> bool:
    return node.get("output", False) is not False


def _name(label: object, node: Attributes) -> Name:
    """GraphML turns every name into text."""
    was_integer = node.get("integer_name") and str(label).removeprefix("-").isdecimal()
    return int(str(label)) if was_integer else as_name(label)


def _declaration(
    graph: Graph, nodes: list[Attributes], decoder: Decoder
) -> Declaration:
    shapes = tuple(
        as_shape(
            parse_json(node["shape"]) if "shape" in node else [int(node.get("size", 1))]
        )
        for node in nodes[: graph.n_inputs]
    )
    outputs, places, neurons, neuron_of = set(graph.outputs), {}, [], []
    for name, node in zip(graph.nodes, nodes[graph.n_inputs :], strict=True):
        transfer = node.get("transfer", "identity" if name in outputs else "tanh")
        size, reduction = node.get("size", 1), node.get("reduction", "sum")
        use = node.get("neuron") or (node.get("kind"), size, transfer, reduction)
        if use not in places:
            places[use] = len(neurons)
            if "neuron" in node:
                neurons.append(decoder.neuron(parse_json(node["neuron"])))
            elif str(node.get("kind", "perceptron")).lower() == "perceptron":
                neurons.append(Perceptron(size, transfer, reduction=reduction))
            else:
                raise ValueError(
                    f"Node {name!r} is of the kind {node['kind']!r}, but has no `neuron` "
                    "attribute. To choose neurons yourself, use `gffn.from_edges`."
                )
        neuron_of.append(places[use])
    dropout = np.array([node.get("dropout", 0) for node in nodes], float)
    if not ((dropout >= 0) & (dropout < 1)).all():
        raise ValueError("A dropout rate must be at least 0 and below 1.")
    return Declaration(graph, shapes, neurons, np.array(neuron_of), dropout)


def _give_parameters(
    draft: Draft, nodes: list[Attributes], links: list[list[Attributes]]
) -> None:
    blueprint, count = draft.blueprint, draft.blueprint.n_params()
    values, is_given = np.zeros(count), np.zeros(count, bool)
    label, shelf = np.arange(count), np.zeros(count, int)
    for vertex, name in enumerate(blueprint.graph.nodes, blueprint.graph.n_inputs):
        node, own = (
            nodes[vertex],
            np.arange(*blueprint.param_starts[vertex : vertex + 2]),
        )
        if family := scalar_family(blueprint, vertex):
            holders = holders_of(family, node, links[vertex])
            for place, (holder, field) in zip(own, holders, strict=True):
                if field in holder:
                    values[place] = _number(holder[field], field, name)
                    is_given[place] = True
        elif "bias" in node or any("weight" in link for link in links[vertex]):
            raise ValueError(
                f"Node {name!r} is no scalar neuron with scalar inputs, so it takes "
                "`parameters` in place of `weight` and `bias`."
            )
        for title, array in [
            ("parameters", values),
            ("ties", label),
            ("shelves", shelf),
        ]:
            if title in node:
                listed = np.array(parse_json(node[title]), array.dtype)
                if listed.shape != own.shape:
                    raise ValueError(
                        f"Node {name!r} has {len(own)} parameters, but its attribute "
                        f"`{title}` lists {listed.size}. Correct or delete it."
                    )
                array[own] = count + np.abs(listed) if title == "ties" else listed
        is_given[own] |= "parameters" in node
    draft.give(np.flatnonzero(is_given), values[is_given])
    if count:
        draft.sharing.append((np.arange(count), label, shelf))


def _number(value: Any, field: str, name: Name) -> float:
    try:
        return float(value)
    except (ValueError, TypeError):
        raise ValueError(
            f"A `{field}` of {name!r} is not a number: {value!r}."
        ) from None
