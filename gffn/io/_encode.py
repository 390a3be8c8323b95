"""Describes neurons and graphs in JSON, without their parameters' values."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from enum import Enum
from typing import Any

import jax
import numpy as np

from ..compiler import Blueprint, Family, Kind
from ..graph import Name, Ragged, distinct
from ..neurons import evolve
from ..parameters import Structure
from ._vocabulary import built_ins, has_fields, identity_of, name_of

Json = Any
COLLECTIONS = {"tuple": tuple, "list": list, "frozenset": frozenset}


def parameter_names(kind: Kind) -> list[str]:
    """The names of a node's parameters, in the order of its part of the full vector."""
    transfer = [f"transfer.{slot.name}" for slot in kind.transfer.slots]
    return [*(field.name for field in kind.body.fields), *transfer]


class Encoder:
    """`store` puts an array somewhere, and returns the JSON that finds it again."""

    def __init__(self, store: Callable[[np.ndarray], Json]):
        self.store = store
        self.custom: dict[str, Name] = {}
        """The user's own names so far, each with a node that needs it."""
        self._node: Name = ""
        self._references: dict[object, dict[str, str]] = {}
        self._alive: list[object] = []
        self._edgewise: dict[Kind, Json] = {}
        for name, value in built_ins().items():
            self._references.setdefault(identity_of(value), {"builtin": name})

    def structure(self, structure: Structure) -> Json:
        sharing = {"owner": structure.owner, "shelf": structure.leaf_group}
        return self.blueprint(structure.blueprint) | {
            name: self._indices(array)
            for name, array in sharing.items()
            if array is not None
        }

    def blueprint(self, blueprint: Blueprint) -> Json:
        graph, dropout = blueprint.graph, blueprint.dropout
        return {
            "inputs": graph.inputs,
            "input_shapes": blueprint.input_shapes,
            "nodes": graph.nodes,
            "outputs": self._indices(graph.output_indices),
            "predecessor_counts": self._indices(
                graph.sources.lengths[graph.n_inputs :]
            ),
            "predecessors": self._indices(graph.sources.values),
            "neurons": [self.kind(blueprint, own[0]) for _, own in blueprint.by_kind()],
            "neuron_of": self._indices(blueprint.kind_of),
            **({"dropout": self.store(dropout)} if dropout.any() else {}),
            **({"batch_norms": self._norms(blueprint)} if blueprint.norms else {}),
        }

    def _norms(self, blueprint: Blueprint) -> Json:
        norms, place = distinct(blueprint.norms.values())
        members = Ragged.grouped(place, blueprint.normalised, 0)
        return [
            dataclasses.asdict(norm) | {"vertices": self._indices(members[number])}
            for number, norm in enumerate(norms)
        ]

    def kind(self, blueprint: Blueprint, vertex: int) -> Json:
        """The neuron at a vertex."""
        kind, self._node = blueprint.kind_at(vertex), blueprint.graph.names[vertex]
        if isinstance(kind, Blueprint):
            return {"network": self.blueprint(kind)}
        if kind in self._edgewise:
            return self._edgewise[kind]
        nothing = np.broadcast_to(np.float32(0), kind.n_params(0))
        neuron = kind.neuron(
            nothing, 0, lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype)
        )
        described: dict[str, Json] = {"parameters": parameter_names(kind)}
        if isinstance(kind.body, Family):
            neuron = evolve(neuron, **dict.fromkeys(kind.body.shapes))
        else:
            sources = blueprint.graph.sources[vertex].tolist()
            described["input_shapes"] = [*map(blueprint.shape_at, sources)]
        described = {"neuron": self.value(neuron), **described}
        if isinstance(kind.body, Family):
            self._edgewise[kind] = described
        return described

    def population(self, structures: Sequence[Structure], labels: Sequence) -> Json:
        """Equal members are described once, and so is each neuron of them all."""
        structures, network_of = distinct(structures)
        networks, neurons = [*map(self.structure, structures)], {}
        for network in networks:
            network["neurons"] = [
                neurons.setdefault(id(own), (len(neurons), own))[0]
                for own in network["neurons"]
            ]
        return {
            "labels": [*map(self.value, labels)],
            "networks": networks,
            "network_of": self._indices(network_of),
            "neurons": [own for _, own in neurons.values()],
        }

    def _indices(self, array: np.ndarray) -> Json:
        return self.store(array.astype("<i4"))  # the limits keep them below 2^31

    def value(self, value: Any) -> Json:
        """Each JSON object has one key that says what it stands for."""
        kind = type(value)
        if identity_of(value) in self._references:
            return self._references[identity_of(value)]
        if issubclass(kind, np.bool_ | np.integer | np.floating | np.str_):
            return self.value(value.item())
        if kind is float and not math.isfinite(value):
            return {"float": repr(value)}
        if value is None or kind in (bool, int, float, str):
            return value
        if kind in COLLECTIONS.values():
            return {kind.__name__: [*map(self.value, value)]}
        if kind is dict:
            return {"dict": [[*map(self.value, item)] for item in value.items()]}
        if kind is jax.ShapeDtypeStruct:
            return {"parameter": value.shape}
        if kind is Structure:
            return {"structure": self.structure(value)}
        if isinstance(value, np.dtype):
            return {"dtype": value.name}
        if isinstance(value, np.ndarray | jax.Array) and value.dtype.kind in "biuf":
            return {"array": self.store(np.asarray(value))}
        if (fields := _fields(value)) is not None:
            encoded = {name: self.value(field) for name, field in fields.items()}
            return {"object": [self.value(kind), encoded]}
        return self._custom(value)

    def _custom(self, value: object) -> Json:
        if any(
            isinstance(leaf, jax.ShapeDtypeStruct) for leaf in jax.tree.leaves(value)
        ):
            raise TypeError(
                f"Node {self._node!r} keeps parameters in a {type(value).__name__}, "
                "which a file cannot describe. Make that class an `eqx.Module`."
            )
        # Lambdas share a name, and so do the closures that one function makes.
        name, count = name_of(value), 1
        while name in self.custom:
            count += 1
            name = f"{name_of(value)} ({count})"
        self.custom[name] = self._node
        self._alive.append(value)  # or a later object might get its `id`
        return self._references.setdefault(identity_of(value), {"custom": name})


def _fields(value: Any) -> dict[str, Any] | None:
    """What an object is made of, or `None` if it can only be named."""
    if type(value) in (functools.partial, jax.tree_util.Partial):
        return {"func": value.func, "args": value.args, "keywords": value.keywords}
    if issubclass(type(value), tuple) and hasattr(type(value), "_asdict"):
        return value._asdict()
    if isinstance(value, Enum):
        return {"value": value.value}
    if not has_fields(value):
        return None
    # A default that `__init__` does not take belongs to the class, not to the object.
    return {
        field.name: getattr(value, field.name)
        for field in dataclasses.fields(value)
        if field.init or field.name in getattr(value, "__dict__", {})
    }
