"""Rebuilds what `Encoder` describes. Nothing is imported, and no text is evaluated."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from enum import Enum
from typing import Any

import jax.numpy as jnp
import numpy as np

from ..compiler import Blueprint, General, Kind, Routing, classify
from ..drafts import Declaration, declare
from ..graph import Graph, Indices, Ragged, check_limit
from ..neurons import AbstractEdgewiseNeuron, AbstractNeuron, Norm, Shape
from ..parameters import FROZEN, Structure
from ._encode import COLLECTIONS, Json, parameter_names
from ._files import entry
from ._vocabulary import built_ins, require


@contextmanager
def rebuilding() -> Iterator[None]:
    """A wrong field can make a neuron's own code, or JAX's, fail in any way at all."""
    try:
        yield
    except ValueError:
        raise
    except Exception as error:
        raise ValueError(
            "Its neurons cannot be rebuilt: it is damaged, or an item of `custom` is "
            f"not the one that was saved ({type(error).__name__}: {error!s:.300})."
        ) from None


def as_shape(shape: Json, what: str = "units", least: int = 1) -> Shape:
    if not isinstance(shape, list) or any(
        type(n) is not int or n < least for n in shape
    ):
        raise ValueError(f"It has an impossible shape: {shape!r:.60}.")
    check_limit(what, math.prod(shape))
    return tuple(shape)


type Member = tuple[Blueprint, Callable[[], Structure]]
"""A structure takes memory for each parameter, so it waits until these are counted."""


class Decoder:
    """`fetch` undoes the encoder's `store`."""

    def __init__(self, fetch: Callable[[Json], np.ndarray], custom: Mapping[str, Any]):
        self.fetch, self.custom = fetch, custom

    def population(self, described: Json) -> tuple[list[Member], tuple[Any, ...]]:
        """The members and their labels."""
        labels, networks, neurons = (
            entry(described, key, list, "the population")
            for key in ("labels", "networks", "neurons")
        )
        if not labels:
            raise ValueError("Its population has no members.")
        kinds = dict(enumerate(map(self._kind, neurons)))
        members = [self.member(own, kinds.__getitem__) for own in networks]
        places = self._indices(described, "network_of", len(networks), len(labels))
        hash(labels := (*map(self.value, labels),))
        return [*map(members.__getitem__, places)], labels

    def member(self, described: Json, kind_of: Callable | None = None) -> Member:
        blueprint = self.blueprint(described, kind_of)
        return blueprint, functools.cache(lambda: self.structure(described, blueprint))

    def blueprint(self, described: Json, kind_of: Callable | None = None) -> Blueprint:
        inputs, nodes, shapes, neurons = (
            entry(described, key, list, "a network")
            for key in ("inputs", "nodes", "input_shapes", "neurons")
        )
        names = (*inputs, *nodes)
        if set(map(type, names)) - {str, int} or len(shapes) != len(inputs):
            raise ValueError(
                "Its names must be text or integers, each input with a shape."
            )
        sources = self._indices(described, "predecessors", len(names))
        counts = self._indices(described, "predecessor_counts", len(names), len(nodes))
        if counts.sum() != len(sources):
            raise ValueError(
                "Its 'predecessor_counts' do not match its 'predecessors'."
            )
        graph = Graph(
            names,
            len(inputs),
            Ragged.of_lengths(np.append(np.zeros(len(inputs), int), counts), sources),
            self._indices(described, "outputs", len(names)),
        )
        dropout = np.zeros(len(names))
        if "dropout" in described:
            dropout = self.fetch(described["dropout"]).astype(float)
        if dropout.shape != (len(names),) or not ((dropout >= 0) & (dropout < 1)).all():
            raise ValueError("Its 'dropout' must have one rate below 1 for each name.")
        kinds, shapes = (
            [*map(kind_of or self._kind, neurons)],
            tuple(map(as_shape, shapes)),
        )
        neuron_of = self._indices(described, "neuron_of", len(neurons), len(nodes))
        norms = self._norms(described.get("batch_norms", []), graph)
        blueprint = declare(
            Declaration(graph, shapes, kinds, neuron_of, dropout, norms)
        ).blueprint
        fan_in = np.array([*map(_fixed_fan_in, kinds)])[neuron_of]
        misfits = (fan_in >= 0) & (fan_in != blueprint.fan_in[len(inputs) :])
        for node in np.flatnonzero(misfits):
            raise ValueError(f"The neuron of {nodes[node]!r} does not fit its inputs.")
        return blueprint

    def _norms(self, groups: Json, graph: Graph) -> frozendict[int, Norm]:
        norms = {}
        for own in groups:
            vertices = self._indices(
                own, "vertices", len(graph.names), start=graph.n_inputs
            )
            norm = Norm(own["position"], own["momentum"], own["eps"])
            norms |= dict.fromkeys(vertices.tolist(), norm)
        return frozendict(sorted(norms.items()))

    def structure(self, described: Json, blueprint: Blueprint) -> Structure:
        if "owner" not in described and "shelf" not in described:
            return Structure(blueprint)
        count = blueprint.n_params()
        owner, leaf_group = np.arange(count), np.zeros(count, int)
        if "owner" in described:
            owner = self._indices(described, "owner", count, count)
        if "shelf" in described:
            leaf_group = self._indices(described, "shelf", 2**31, count, FROZEN)
        return Structure.of(blueprint, owner, leaf_group)

    def _indices(
        self,
        described: Json,
        key: str,
        stop: int,
        size: int | None = None,
        start: int = 0,
    ) -> Indices:
        array = self.fetch(entry(described, key, object, "a network"))
        if array.dtype.kind != "i" or array.shape != (
            array.size if size is None else size,
        ):
            raise ValueError(f"Its {key!r} has the wrong type or length.")
        if len(array) and not start <= array.min() <= array.max() < stop:
            raise ValueError(f"Its {key!r} has entries outside [{start}, {stop}).")
        return array.astype(np.int64)

    def neuron(self, described: Json) -> AbstractNeuron | Blueprint:
        """Its parameters are empty, or zeros that take no memory."""
        if "network" in described:
            return self.blueprint(described["network"])
        neuron = self.value(entry(described, "neuron", dict, "a neuron"))
        if not isinstance(neuron, AbstractNeuron):
            raise ValueError(f"It has a {type(neuron).__name__} in place of a neuron.")
        if isinstance(neuron, AbstractEdgewiseNeuron):
            AbstractEdgewiseNeuron.__check_init__(neuron)
        return neuron

    def _kind(self, described: Json) -> Kind | Blueprint:
        if isinstance(neuron := self.neuron(described), Blueprint):
            return neuron
        shapes = tuple(map(as_shape, described.get("input_shapes", [])))
        check_limit("units", sum(map(math.prod, shapes)))
        kind = classify(neuron, shapes).kind
        # Values are stored by position, so a class whose fields moved must not get them.
        if parameter_names(kind) != described["parameters"]:
            raise ValueError(
                f"Its {kind.name} was saved with the parameters "
                f"{described['parameters']}, but now has {parameter_names(kind)}."
            )
        return kind

    def value(self, described: Json) -> Any:
        if not isinstance(described, dict):
            return described
        match [*described.items()]:
            case [("builtin", str(name))] if name in built_ins():
                return built_ins()[name]
            case [("custom", str(name))]:
                require(self.custom, {name: None})
                return self.custom[name]
            case [("float", "inf" | "-inf" | "nan" as text)]:
                return float(text)
            case [(tag, list(items))] if tag in COLLECTIONS:
                return COLLECTIONS[tag](map(self.value, items))
            case [("dict", list(items))]:
                return {self.value(key): self.value(value) for key, value in items}
            case [("parameter", shape)]:
                return np.broadcast_to(np.float32(0), as_shape(shape, "parameters", 0))
            case [("structure", inner)]:
                return self.structure(inner, self.blueprint(inner))
            case [("dtype", str(name))]:
                return jnp.dtype(name)
            case [("array", stored)]:
                return self.fetch(stored)
            case [("object", [kind, dict(fields)])]:
                values = {name: self.value(field) for name, field in fields.items()}
                return _instance(self.value(kind), values)
        raise ValueError(
            f"It describes something that this gffn does not know: {described!r:.80}. "
            "It is damaged, or from a newer release."
        )


def _fixed_fan_in(kind: Kind | Blueprint) -> int:
    """The number of inputs that the kind was made for, or -1 if any will do."""
    match kind.body if isinstance(kind, Kind) else None:
        case General(fan_in=fan_in):
            return fan_in
        case Routing(input_shapes=shapes):
            return sum(map(math.prod, shapes))
    return -1


def _instance(kind: Any, values: dict[str, Any]) -> Any:
    """Fills the fields without calling `__init__`, as JAX does when it unflattens."""
    if not isinstance(kind, type):
        raise ValueError(f"It needs a class where `custom` has {kind!r:.80}.")
    if issubclass(kind, functools.partial):
        return kind(values["func"], *values["args"], **values["keywords"])
    if issubclass(kind, tuple | Enum):
        return kind(**values)
    fields = [f for f in dataclasses.fields(kind) if f.init or f.name in values]
    for field in fields:
        if field.default is not dataclasses.MISSING:  # it may be newer than the file
            values.setdefault(field.name, field.default)
    if set(values) != {field.name for field in fields}:
        raise ValueError(
            f"Its {kind.__name__} was saved with the fields {[*values]}, but the class "
            f"has {[field.name for field in fields]}."
        )
    instance = object.__new__(kind)
    for name, value in values.items():
        object.__setattr__(instance, name, value)
    return instance
