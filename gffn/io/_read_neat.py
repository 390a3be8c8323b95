"""Reads neat-python's JSON export."""

import sys
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.typing import DTypeLike

from ..drafts import Declaration
from ..graph import Graph, Ragged, listing
from ..network import Network
from ..neurons import (
    NEAT_TRANSFERS,
    REDUCTIONS,
    AbstractNeuron,
    AutodiffNeuron,
    CustomAggregation,
    NamedFunction,
    NeatNeuron,
)
from ..parameters import FROZEN
from ._assemble import assemble
from ._files import PathLike, entry, parse_json, read_text, reading


class Function(NamedTuple):
    name: str
    custom: bool = False


class Node(NamedTuple):
    activation: Function = Function("identity")
    aggregation: Function = Function("sum")
    bias: float = 0.0
    response: float = 1.0


def read_neat(
    path: PathLike | Mapping[str, Any],
    custom: Mapping[str, Callable] | None = None,
    dtype: DTypeLike | None = None,
    *,
    encoding: str = "utf-8-sig",
) -> Network:
    """Reads what `neat.export.export_network_json` writes.

    The names are neat-python's integer keys. Weights and biases train, and each
    `response` is frozen. Disabled links are dropped.

    **Arguments:**

    - `path`: the file, or the parsed export.
    - `custom`: a JAX function for each custom name. An activation works elementwise,
      and an aggregation maps the vector of weighted inputs to a number.
    """
    if not isinstance(custom, Mapping | None):
        raise TypeError("`custom` must be a dict from names to JAX functions.")
    if isinstance(path, Mapping):
        with reading("the export"):
            return _as_network(path, custom or {}, dtype)
    with reading(path):
        return _as_network(parse_json(read_text(path, encoding)), custom or {}, dtype)


def _number(record: object, key: str, where: str) -> float:
    value = entry(record, key, int | float, where)
    if not abs(value) <= sys.float_info.max:
        raise ValueError(f"The {key!r} of {where} is not a finite number.")
    return value


def _keys(export: object, key: str) -> list[int]:
    keys = entry(entry(export, "topology", Mapping), key, list | tuple, "'topology'")
    if set(map(type, keys)) - {int}:
        raise ValueError(f"Its {key!r} must be integers, but are {listing(keys)}.")
    return [*keys]


def _nodes(export: object, inputs: list[int]) -> dict[int, Node]:
    nodes, is_input = {}, set(inputs).__contains__
    for record in entry(export, "nodes", list):
        key = entry(record, "id", int, "a node")
        where = f"node {key}"
        if (entry(record, "type", str, where) == "input") != is_input(key):
            raise ValueError(f"The 'type' of {where} disagrees with 'input_keys'.")
        if key in nodes:
            raise ValueError(f"It lists {where} twice.")
        if is_input(key):
            continue
        activation, aggregation = (
            Function(
                entry(function, "name", str, where),
                entry({"custom": False, **function}, "custom", bool, where),
            )
            for role in ("activation", "aggregation")
            for function in [entry(record, role, Mapping, where)]
        )
        numbers = _number(record, "bias", where), _number(record, "response", where)
        nodes[key] = Node(activation, aggregation, *numbers)
    return nodes


def _links(export: object, known: set[int]) -> dict[int, list[tuple[int, float]]]:
    """For each key, the sources and weights of its enabled links."""
    links: dict[int, list[tuple[int, float]]] = {key: [] for key in known}
    for record in entry(export, "connections", list):
        ends = [entry(record, end, int, "a connection") for end in ("from", "to")]
        where = f"the connection {ends[0]} -> {ends[1]}"
        if entry(record, "enabled", bool, where):
            if not known.issuperset(ends):
                raise ValueError(f"An end of {where} is not among its nodes.")
            links[ends[1]].append((ends[0], _number(record, "weight", where)))
    return links


def _as_network(
    export: object, custom: Mapping[str, Callable], dtype: DTypeLike | None
) -> Network:
    if (version := entry(export, "format_version", str)).split(".")[0] != "1":
        raise ValueError(f"Its format is {version!r}, and gffn reads format 1.")
    if (kind := entry(export, "network_type", str)) != "feedforward":
        raise ValueError(f"It holds a {kind!r} network; only 'feedforward' is acyclic.")
    inputs, outputs = _keys(export, "input_keys"), _keys(export, "output_keys")
    listed = _nodes(export, inputs)
    nodes = listed | {key: Node() for key in outputs if key not in listed}
    names = (*inputs, *nodes)
    links, vertex = _links(export, set(names)), {n: i for i, n in enumerate(names)}
    sources = Ragged.of_lengths(
        [len(links[key]) for key in names],
        [vertex[source] for key in names for source, _ in links[key]],
    )
    graph = Graph.of(names, len(inputs), sources, outputs)

    places: dict[tuple[Function, Function, int], int] = {}
    neuron_of, values, leaf_groups = [], [], []
    for key, node in nodes.items():
        if key not in listed and links[key]:
            raise ValueError(
                f"Output {key} has connections, but is not among its nodes."
            )
        fan_in = len(links[key])
        use = node.activation, node.aggregation, fan_in * _is_custom(node.aggregation)
        neuron_of.append(places.setdefault(use, len(places)))
        values += [*(weight for _, weight in links[key]), node.bias, node.response]
        leaf_groups += [0] * fan_in + [0 if key in listed else FROZEN, FROZEN]
    neurons = [_neuron(*use, custom) for use in places]
    return assemble(
        Declaration(graph, ((1,),) * len(inputs), neurons, np.array(neuron_of)),
        np.array(values, float),
        dtype,
        (np.arange(len(values)), np.array(leaf_groups)),
    )


def _is_custom(function: Function, known: Mapping[str, object] = REDUCTIONS) -> bool:
    return function.custom or function.name not in known


def supplied(
    role: str, name: str, custom: Mapping[str, Callable], size: int
) -> NamedFunction:
    if name not in custom:
        raise ValueError(
            f"It uses the custom {role} {name!r}. Pass a JAX function for it, as in "
            f"`custom={{{name!r}: function}}`."
        )
    try:
        jax.eval_shape(custom[name], jax.ShapeDtypeStruct((size,), np.float32))
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"The custom {role} {name!r} must be written with `jax.numpy` and take a "
            f"vector of length {size}: {str(error).splitlines()[0]}"
        ) from None
    return NamedFunction(name, custom[name])


def _neuron(
    activation: Function,
    aggregation: Function,
    fan_in: int,
    custom: Mapping[str, Callable],
) -> AbstractNeuron:
    if _is_custom(activation, NEAT_TRANSFERS):
        transfer = supplied("activation", activation.name, custom, 1)
    else:
        transfer = NEAT_TRANSFERS[activation.name]
    if not _is_custom(aggregation):
        return NeatNeuron(transfer, aggregation.name)
    function = supplied("aggregation", aggregation.name, custom, fan_in)
    arrays = np.zeros(fan_in), np.zeros(()), np.zeros(())
    return AutodiffNeuron(CustomAggregation(*arrays, function, transfer))
