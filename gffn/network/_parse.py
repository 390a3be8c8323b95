"""Reads the dicts with which users declare a network."""

from collections.abc import Iterable, Mapping
from typing import Any

import equinox as eqx
import numpy as np

from ..drafts import Declaration, Neuron, blaming
from ..graph import Graph, Name, Ragged, as_name, check_ordered, listing
from ..neurons import AbstractNeuron, AutodiffNeuron, Shape
from ..parameters import Expanded
from ._packed import AbstractPacked


def as_neuron(name: Name, neuron: object) -> Neuron:
    if isinstance(neuron, AbstractPacked):
        structure, values = neuron.expanded()
        if neuron.inference:
            blueprint = structure.blueprint.for_inference()
            structure = structure.with_blueprint(blueprint)
        return Expanded(structure, values)
    if isinstance(neuron, AbstractNeuron):
        return neuron
    if isinstance(neuron, eqx.Module) and callable(neuron):
        with blaming(name):
            return AutodiffNeuron(neuron)
    raise TypeError(
        f"Node {name!r} needs a neuron, such as `gffn.Perceptron(4)`, but got "
        f"{neuron!r}. Wrap a function in `gffn.AutodiffNeuron`."
    )


def as_shape(name: Name, size: Any) -> Shape:
    shape = size if isinstance(size, tuple | list) else (size,)
    for length in shape:
        is_integer = isinstance(length, int | np.integer) and type(length) is not bool
        if not is_integer or length < 1:
            raise ValueError(
                f"Input {name!r} needs a positive size or a shape, but got {size!r}."
            )
    return tuple(map(int, shape)) or (1,)


def as_neighbours(node: Name, names: object) -> list[Name]:
    """A node's predecessors or successors."""
    if isinstance(names, str | bytes) or not isinstance(names, Iterable):
        raise TypeError(f"Node {node!r} needs a list of names, but got {names!r}.")
    check_ordered(f"the edges of {node!r}", names)
    return [*map(as_name, names)]


def parse(
    inputs: object, nodes: object, outputs: Name | Iterable[Name] | None
) -> Declaration:
    if not isinstance(inputs, Mapping) or not isinstance(nodes, Mapping):
        raise TypeError(
            "`inputs` and `nodes` must be dicts, as in "
            '`Network({"x": 2}, {"y": (Perceptron(1), ["x"])}, key=key)`.'
        )
    names = tuple(map(as_name, [*inputs, *nodes]))
    number = {name: vertex for vertex, name in enumerate(names)}
    # The list keeps every neuron alive, so that no two of them have the same `id`.
    entries, neurons, place = [*nodes.items()], [], {}
    neuron_of, lengths, sources = [], [0] * len(inputs), []
    for name, entry in entries:
        if not isinstance(entry, tuple | list) or len(entry) != 2:
            raise TypeError(
                f"Node {name!r} must be a pair (neuron, predecessors), but got {entry!r}."
            )
        neuron, predecessors = entry[0], as_neighbours(name, entry[1])
        if id(neuron) not in place:
            place[id(neuron)] = len(neurons)
            neurons.append(as_neuron(name, neuron))
        if unknown := [source for source in predecessors if source not in number]:
            raise ValueError(
                f"Node {name!r} reads {listing(unknown)}, but no input or node has "
                "such a name."
            )
        neuron_of.append(place[id(neuron)])
        lengths.append(len(predecessors))
        sources += map(number.__getitem__, predecessors)
    return Declaration(
        Graph.of(names, len(inputs), Ragged.of_lengths(lengths, sources), outputs),
        tuple(as_shape(name, size) for name, size in inputs.items()),
        neurons,
        np.array(neuron_of, int),
    )
