"""Reads from a network what its picture shows: kinds, weights, values and titles."""

import textwrap
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
lazy import pandas as pd

from ..compiler import Blueprint, Kind
from ..graph import Graph, Indices, listing
from ..intake import as_dict, as_floats, as_pandas, is_table, is_traced
from ..network import Network, NodeValues
from ..neurons import Transfer
from ._colours import KIND_COLOURS, Quantity
from ._shapes import printable


def kinds_of(blueprint: Blueprint) -> tuple[list[str], Indices]:
    """At most one title for each colour, and each vertex's place among them."""
    titles, uses = [*map(_title, blueprint.kinds)], Counter[str]()
    for title, count in zip(titles, np.bincount(blueprint.kind_of), strict=True):
        uses[title] += int(count)
    shown, room = [*uses], len(KIND_COLOURS) - 1
    if len(shown) > room:
        shown = [title for title, _ in uses.most_common(room - 1)] + ["other kinds"]
    place = np.array([shown.index(t) + 1 if t in shown else room for t in titles])
    inputs = np.zeros(blueprint.graph.n_inputs, int)
    return ["input", *shown], np.append(inputs, place[blueprint.kind_of])


def _title(kind: Kind | Blueprint) -> str:
    if isinstance(kind, Blueprint):
        return kind.name
    transfer = kind.transfer.build()
    if isinstance(transfer, Transfer):
        name = transfer.name.removeprefix("radial ")
    else:
        name = getattr(transfer, "__name__", type(transfer).__name__)
    neuron = kind.body.skeleton.build()
    reduction = getattr(neuron, "reduction", "sum")
    details = [reduction] * (reduction != "sum") + [name] * hasattr(neuron, "transfer")
    return f"{kind.name} ({', '.join(details)})" if details else kind.name


def _check_concrete(tree: Any, what: str) -> None:
    if is_traced(*jax.tree.leaves(tree)):
        raise TypeError(
            f"The {what} have no numbers while JAX traces. Draw outside `jit`, `grad` "
            "and `vmap`."
        )


def edge_weights(net: Network) -> Quantity:
    _check_concrete(net, "weights")
    sizes, sources = net.structure.blueprint.sizes, net.graph.sources
    is_scalar = sizes[sources.values] * sizes[sources.owners] == 1
    return Quantity("weight", net.edges()["weight"].to_numpy(float), is_scalar)


def node_values(graph: Graph, values: Mapping[Any, Any]) -> Quantity:
    """Each named vertex's one number, or the root mean square of its several."""
    return _summarised(
        "value", graph, _by_name(values), lambda own: np.sqrt(own @ own / len(own))
    )


def node_shares(graph: Graph, values: Mapping[Any, Any]) -> Quantity:
    """The sum over each node's units, and of several such sums the mean magnitude."""
    values = _by_name(values)
    if isinstance(values, NodeValues):
        shape = *values.array.shape[:-1], -1
        values = {
            name: own.astype(float).reshape(shape).sum(-1)
            for name, own in values.items()
            if own.size
        }
    return _summarised("share", graph, values, lambda own: abs(own).mean())


def _by_name(values: Any) -> Mapping[Any, Any]:
    values = (as_pandas if is_table(values) else as_dict)(values, "`values`")
    if not hasattr(values, "items"):
        raise TypeError(
            "`values` must map names to numbers, as `net.node_outputs(x)` does, but got "
            f"{type(values).__name__}."
        )
    _check_concrete(values, "values")
    # On the device, each slice would be compiled.
    return jax.device_get(values) if isinstance(values, NodeValues) else values


def _summarised(
    title: str, graph: Graph, values: Mapping[Any, Any], magnitude: Callable
) -> Quantity:
    numbers = np.full(len(graph.names), np.nan)
    has_sign = np.ones(len(graph.names), bool)
    for name, value in values.items():
        vertex = graph.index(name)
        own = as_floats(value, f"The value of {name!r}", optional=True).ravel()
        if len(own) == 1:
            numbers[vertex] = own[0]
        elif len(own):
            numbers[vertex], has_sign[vertex] = magnitude(own), False
    return Quantity(title, numbers, has_sign)


class Titles:
    """What a picture calls the vertices."""

    def __init__(self, graph: Graph, labels: Mapping[Any, Any] | None):
        labels = {} if labels is None else as_dict(labels, "`labels`")
        if not isinstance(labels, Mapping):
            raise TypeError(
                f"`labels` must map names to text, but is a {type(labels).__name__}."
            )
        if labels and not any(name in labels for name in graph.names):
            raise ValueError(
                f"`labels` is for {listing([*labels], 3)}, and for none of the network's "
                f"names, which are {listing(graph.names, 3)}."
            )
        self.names, self.labels = graph.names, labels

    def lines(self, vertex: int, width: int) -> list[str]:
        """A label is wrapped, and a name shortened."""
        label = self.labels.get(self.names[vertex])
        if label is None or pd.isna(label) is True:
            return [printable(self.names[vertex], 26)]
        text = printable(" ".join(str(label).split()), 1000)
        return textwrap.wrap(text, width, max_lines=4, placeholder="…") or [""]
