"""A network from a NetworkX graph and its attributes."""

from itertools import compress
from typing import Any

import numpy as np
from jax.typing import DTypeLike
from jaxtyping import PRNGKeyArray
lazy import networkx as nx
lazy import pandas as pd

from ..drafts import Declaration, Draft, declare
from ..graph import Graph, Name, Ragged, as_name, listing
from ..intake import as_floats
from ..network import Network
from ..neurons import NORM_STARTS, Norm, Perceptron
from ._decode import Decoder, as_shape, rebuilding
from ._files import parse_json, reading
from ._to_networkx import Attributes, holders_of, scalar_family
from ._vocabulary import Custom, as_custom

_BOOLEANS = {"true": True, "false": False}


def from_networkx(
    graph: nx.DiGraph,
    custom: Custom = None,
    dtype: DTypeLike | None = None,
    *,
    key: PRNGKeyArray | None = None,
) -> Network:
    """Builds a network from a `DiGraph` with the attributes that `to_networkx` writes.

    All are optional. A node without a `kind` is an input if no edge leads to it, and
    else a perceptron: linear for an output, tanh otherwise. GraphML's defaults count.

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
        own = {
            label: _attributes(node, graph.graph.get("node_default", {}), label)
            for label, node in graph.nodes.items()
        }
        is_input = {
            label: str(
                node.get("kind", "" if graph.in_degree(label) else "input")
            ).lower()
            == "input"
            for label, node in own.items()
        }
        labels = sorted(own, key=lambda label: not is_input[label])
        nodes, reads = [own[v] for v in labels], [_reads(graph, v) for v in labels]
        number = {label: vertex for vertex, label in enumerate(labels)}
        sources = [number[source] for edges in reads for source, _ in edges]
        names = tuple(map(_name, labels, nodes, strict=True))
        is_sink = [not (is_input[v] or graph.out_degree(v)) for v in labels]
        named = Graph.of(
            names,
            sum(is_input.values()),
            Ragged.of_lengths([*map(len, reads)], sources),
            _outputs(names, nodes, is_sink),
        )
        with rebuilding():
            draft = declare(_declaration(named, nodes, decoder))
            _give_parameters(
                draft, nodes, [[link for _, link in edges] for edges in reads]
            )
    return Network.of_draft(draft, dtype or graph.graph.get("dtype"), key)


def _attributes(own: Attributes, defaults: Attributes, name: object) -> Attributes:
    """Python's own types, whatever NumPy, pandas or a file has made of them.

    NetworkX keeps GraphML's defaults apart. A table's empty cell is no attribute.
    """
    found = {
        title: value.item() if isinstance(value, np.generic) else value
        for title, value in [*defaults.items(), *own.items()]
        if pd.isna(value) is not True
    }
    for title in found.keys() & {
        "output",
        "integer_name",
        "size",
        "position",
        "dropout",
    }:
        if type(found[title]) in (int, bool):
            continue
        value = _BOOLEANS.get(str(found[title]).strip().lower())
        value = _number(found[title], title, name) if value is None else value
        found[title] = int(value) if title == "size" and value % 1 == 0 else value
    return found


def _reads(graph: Any, label: object) -> list[tuple[object, Attributes]]:
    """A node's predecessors, in order, with the attributes of their edges."""
    defaults = graph.graph.get("edge_default", {})
    edges = [
        (source, _attributes(link, defaults, label))
        for source, _, link in graph.in_edges(label, data=True)
    ]
    # GraphML lists edges by their source, which loses the order at the target.
    return sorted(edges, key=lambda edge: edge[1].get("position", np.inf))


def _outputs(
    names: tuple[Name, ...], nodes: list[Attributes], is_sink: list[bool]
) -> list[Name] | None:
    """The attribute `output` is a boolean, or a place among the outputs."""
    marks = {n: node.get("output") for n, node in zip(names, nodes, strict=True)}
    places = {
        n: mark for n, mark in marks.items() if mark is not None and mark is not False
    }
    first = [name for name, place in places.items() if place <= 0]
    if len(first) > 1 or min(places.values(), default=0) < 0:
        raise ValueError(
            f"A number in `output` is a place among the outputs, from 0, so {listing(first)} "
            "cannot have theirs. To say that a node is no output, write `False`."
        )
    if places:
        return sorted(places, key=places.__getitem__)
    sinks = [*compress(names, is_sink)]
    if sinks and all(marks[name] is False for name in sinks):
        raise ValueError(
            "It has no output. Give some node the attribute `output=True`."
        )
    return [name for name in sinks if marks[name] is None] or None


def _name(label: object, node: Attributes) -> Name:
    """GraphML turns every name into text."""
    was_integer = node.get("integer_name") and str(label).removeprefix("-").isdecimal()
    return int(str(label)) if was_integer else as_name(label)


def _declaration(
    graph: Graph, nodes: list[Attributes], decoder: Decoder
) -> Declaration:
    shapes = tuple(
        as_shape(
            parse_json(node["shape"]) if "shape" in node else [node.get("size", 1)]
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
    norms = frozendict(
        (vertex, _norm(graph.names[vertex], node, vertex < graph.n_inputs)[0])
        for vertex, node in enumerate(nodes)
        if "batch_norm" in node
    )
    return Declaration(graph, shapes, neurons, np.array(neuron_of), dropout, norms)


def _norm(name: Name, node: Attributes, is_input: bool = False) -> tuple[Norm, dict]:
    """A node's normalisation, and those of its numbers that are given."""
    given = parse_json(node["batch_norm"])
    settings = {"position": "after", "momentum": 0.1, "eps": 1e-5}
    if (
        is_input
        or not isinstance(given, dict)
        or given.keys() - {*settings, *NORM_STARTS}
    ):
        raise ValueError(
            f"The `batch_norm` of {name!r} must be on a node that is no input, and be a "
            f"JSON object with keys among {listing([*settings, *NORM_STARTS])}."
        )
    return Norm(*(given.pop(*setting) for setting in settings.items())), given


def _give_parameters(
    draft: Draft, nodes: list[Attributes], links: list[list[Attributes]]
) -> None:
    blueprint, count = draft.blueprint, draft.blueprint.n_params()
    values, is_given = np.zeros(count), np.zeros(count, bool)
    label, leaf_group = np.arange(count), np.zeros(count, int)
    for vertex, name in enumerate(blueprint.graph.nodes, blueprint.graph.n_inputs):
        node, own = (
            nodes[vertex],
            np.arange(*blueprint.param_starts[vertex : vertex + 2]),
        )
        neuron = own[: blueprint.neuron_params[vertex]]
        if family := scalar_family(blueprint, vertex):
            holders = holders_of(family, node, links[vertex])
            for place, (holder, field) in zip(neuron, holders, strict=True):
                if field in holder:
                    values[place] = _number(holder[field], field, name)
                    is_given[place] = True
        elif "bias" in node or any("weight" in link for link in links[vertex]):
            raise ValueError(
                f"Node {name!r} is no scalar neuron with scalar inputs, so it takes "
                "`parameters` in place of `weight` and `bias`."
            )
        for title, array, places in [
            ("parameters", values, neuron),
            ("ties", label, own),
            ("shelves", leaf_group, own),
        ]:
            if title in node:
                listed = _listed(parse_json(node[title]), len(places), title, name)
                array[places] = count + np.abs(listed) if title == "ties" else listed
        is_given[neuron] |= "parameters" in node
        if vertex in blueprint.norms:
            for field, numbers in _norm(name, node)[1].items():
                places = own[len(neuron) :][
                    [*NORM_STARTS].index(field) :: len(NORM_STARTS)
                ]
                values[places] = _listed(numbers, len(places), field, name)
                is_given[places] = True
    draft.give(np.flatnonzero(is_given), values[is_given])
    if count:
        draft.sharing.append((np.arange(count), label, leaf_group))


def _listed(numbers: Any, count: int, title: str, name: Name) -> np.ndarray:
    listed = as_floats(numbers, f"`{title}` of {name!r}")
    if listed.shape != (count,):
        raise ValueError(
            f"Node {name!r} has {count} parameters, but its attribute `{title}` lists "
            f"{listed.size}. Correct or delete it."
        )
    return listed


def _number(value: Any, field: str, name: object) -> float:
    try:
        return value if type(value) is float else as_floats(value, field).item()
    except ValueError, TypeError:
        raise ValueError(
            f"A `{field}` of {name!r} is not a number: {value!r}."
        ) from None
