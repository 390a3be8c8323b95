"""From a graph and its neurons to a structure and its columns."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Int, PRNGKeyArray

from ..compiler import Blueprint, Classified, Kind, check_shape, classify
from ..graph import Graph, Indices, Name, Ragged, check_limit, components, distinct
from ..intake import as_dtype
from ..neurons import (
    NORM_STARTS,
    AbstractEdgewiseNeuron,
    AbstractNeuron,
    Norm,
    Shape,
    Transfer,
    WrongRuleError,
    dropout_in,
)
from ..parameters import FROZEN, Expanded, Structure, join, take
from ._initialise import initial_columns
from ._probes import check_examples_stay_apart

Neuron = AbstractNeuron | Classified | Expanded | Kind | Blueprint
"""A `Kind` or `Blueprint` stands for a node whose parameters come from elsewhere."""


class Declaration(NamedTuple):
    graph: Graph
    input_shapes: tuple[Shape, ...]
    neurons: Sequence[Neuron]
    neuron_of: Indices
    """For each node, its place in `neurons`."""
    dropout: np.ndarray | None = None
    norms: frozendict[int, Norm] = frozendict()


@dataclass
class Draft:
    """A blueprint, and what is known so far of its parameters."""

    blueprint: Blueprint
    positions: list[Indices] = field(default_factory=list)
    values: list[Any] = field(default_factory=list)
    sharing: list[tuple[Indices, Indices, Indices]] = field(default_factory=list)
    """Positions, labels that are equal where these are tied, and their groups."""

    def give(self, positions: Int[np.ndarray, "..."], values: Any) -> None:
        """Of two values for a parameter, or for tied ones, the later holds."""
        self.positions.append(positions.ravel())
        self.values.append(values)

    def _structure(self) -> Structure:
        """What any part of `sharing` ties or freezes is tied or frozen."""
        if not self.sharing:
            return Structure(self.blueprint)
        leaf_group, leaders = np.zeros(self.blueprint.n_params(), int), []
        for positions, labels, leaf_groups in self.sharing:
            _, first, tie = np.unique(labels, return_index=True, return_inverse=True)
            leaders.append(positions[first[tie]])
            leaf_group[positions] = np.where(
                leaf_group[positions] == FROZEN, FROZEN, leaf_groups
            )
        followers = np.concatenate([positions for positions, _, _ in self.sharing])
        label = components(len(leaf_group), np.concatenate(leaders), followers)
        return Structure.of(self.blueprint, label, leaf_group)

    def _given(self, structure: Structure, dtype: np.dtype) -> tuple[list, list]:
        """The columns, and which of their entries have been given."""
        norms = self.blueprint.all_norm_entries
        if not self.positions and not len(norms):
            sizes = [column.size for column in structure.circuit.columns]
            return [np.zeros(n, dtype) for n in sizes], [
                np.zeros(n, bool) for n in sizes
            ]
        owners = structure.owners()
        positions = owners[np.concatenate([norms.ravel(), *self.positions])]
        source = np.zeros(len(owners), int)
        np.maximum.at(source, positions, 1 + np.arange(len(positions)))
        starts = np.tile([*NORM_STARTS.values()], len(norms))
        values = join([np.zeros(1), starts, *self.values], dtype)
        sources = structure.to_columns(source[owners])
        return [take(values, own) for own in sources], [own > 0 for own in sources]

    def complete(
        self, dtype: DTypeLike | None, key: PRNGKeyArray | None
    ) -> tuple[Structure, list[Any]]:
        """The structure and its columns, with what was not given drawn from `key`."""
        structure, dtype = self._structure(), as_dtype(dtype)
        given, known = self._given(structure, dtype)
        if all(mask.all() for mask in known):
            return structure, given
        if key is None or not hasattr(key, "dtype"):
            first = np.argmin(structure.to_full(known, bool))
            vertex = np.searchsorted(self.blueprint.param_starts, first, "right") - 1
            raise TypeError(
                f"Node {self.blueprint.graph.names[vertex]!r} has parameters to "
                "initialise, so pass a `key`, such as `key=jax.random.key(0)`."
            )
        return structure, initial_columns(structure.circuit, given, known, dtype, key)


@contextmanager
def blaming(name: Name) -> Iterator[None]:
    """Names the node in any error that its neuron raises."""
    try:
        yield
    except (ValueError, TypeError) as error:
        kinds = WrongRuleError, TypeError, ValueError
        kind = next(kind for kind in kinds if isinstance(error, kind))
        raise kind(f"Node {name!r} cannot be built. {error}") from error
    except Exception as error:
        error.add_note(f"This was raised by the neuron of node {name!r}.")
        raise


def classified(neuron: AbstractNeuron, input_shapes: tuple[Shape, ...]) -> Classified:
    check_limit("connections between units", sum(map(math.prod, input_shapes)))
    item = classify(neuron, input_shapes)
    if any(map(jnp.iscomplexobj, [*item.body.values(), *item.transfer])):
        raise TypeError("Its parameters must be real, but some are complex.")
    try:
        hash(item.kind)
    except TypeError as error:
        raise TypeError(
            f"All that is not an array in a neuron must be hashable: {error}."
        ) from error
    if len(dropout_in(neuron)) > len(item.kind.dropout):
        raise ValueError(
            "It holds a network with dropout, which can act only in a node or in the "
            "module of an `AutodiffNeuron`. Pass `eqx.nn.inference_mode(network)`."
        )
    check_examples_stay_apart(item.kind)
    return item


def kind_of_item(
    resolved: Classified | Expanded | Kind | Blueprint,
) -> Kind | Blueprint:
    if isinstance(resolved, Expanded):
        return resolved.structure.blueprint
    return resolved.kind if isinstance(resolved, Classified) else resolved


def _resolve(declaration: Declaration) -> tuple[list, Indices]:
    """Classifies the neurons. Python loops over nodes only where shapes must flow."""
    graph, input_shapes, neurons, neuron_of, *_ = declaration
    used, first = np.unique(neuron_of, return_index=True)
    resolved, pending, place = [], {}, np.full(len(neurons), -1)
    for number, node in zip(used.tolist(), first.tolist(), strict=True):
        neuron = neurons[number]
        if isinstance(neuron, AbstractEdgewiseNeuron):
            with blaming(graph.nodes[node]):
                neuron = classified(neuron, ())
        if isinstance(neuron, AbstractNeuron):
            pending[number] = neuron
        else:
            place[number] = len(resolved)
            resolved.append(neuron)
    resolved_of = place[neuron_of]

    def shape_at(vertex: int) -> Shape:
        if vertex < graph.n_inputs:
            return input_shapes[vertex]
        return kind_of_item(resolved[resolved_of[vertex - graph.n_inputs]]).shape

    waiting, seen = graph.n_inputs + np.flatnonzero(resolved_of < 0), {}
    for vertex in waiting[np.argsort(graph.depth[waiting], kind="stable")].tolist():
        node = vertex - graph.n_inputs
        shapes = tuple(map(shape_at, graph.sources[vertex].tolist()))
        use = neuron_of[node], shapes
        if use not in seen:
            seen[use] = len(resolved)
            with blaming(graph.nodes[node]):
                resolved.append(classified(pending[neuron_of[node]], shapes))
        resolved_of[node] = seen[use]
    return resolved, resolved_of


def declare(declaration: Declaration) -> Draft:
    graph = declaration.graph
    if not graph.nodes:
        raise ValueError("A network needs at least one node.")
    check_limit("units", sum(map(math.prod, declaration.input_shapes)))
    resolved, resolved_of = _resolve(declaration)
    by_first_use = np.argsort(np.unique(resolved_of, return_index=True)[1])
    kinds, place = distinct(kind_of_item(resolved[item]) for item in by_first_use)
    kind_of = place[np.argsort(by_first_use)]
    dropout = (
        np.zeros(len(graph.names))
        if declaration.dropout is None
        else declaration.dropout
    )
    shapes, kind_of = declaration.input_shapes, kind_of[resolved_of]
    draft = Draft(
        Blueprint(graph, shapes, (*kinds,), kind_of, dropout, declaration.norms)
    )

    users = Ragged.grouped(resolved_of, graph.n_inputs + np.arange(len(resolved_of)), 0)
    for number, item in enumerate(resolved):
        is_empty = isinstance(item, Classified) and not (item.body or item.transfer)
        if isinstance(item, Classified | Expanded) and not is_empty:
            for vertex in users[number].tolist():
                _carry(draft, item, vertex)
    for kind, vertices in draft.blueprint.by_kind():
        if isinstance(kind, Kind):
            with blaming(graph.names[vertices[0]]):
                _check_transfer(kind)
        else:
            _check_fan_in(draft.blueprint, kind, vertices)
    return draft


def refill(blueprint: Blueprint, vertex: int, neuron: Neuron) -> Draft | None:
    """A draft of just this node's values, if the neuron changes nothing but those."""
    draft, item = Draft(blueprint), neuron
    if isinstance(item, AbstractNeuron):
        sources = blueprint.graph.sources[vertex].tolist()
        with blaming(blueprint.graph.names[vertex]):
            item = classified(item, tuple(map(blueprint.shape_at, sources)))
    if isinstance(item, Kind | Blueprint) or kind_of_item(item) != blueprint.kind_at(
        vertex
    ):
        return None
    _carry(draft, item, vertex)
    is_whole = sum(map(len, draft.positions)) == blueprint.neuron_params[vertex]
    return draft if is_whole and not draft.sharing else None


def _carry(draft: Draft, item: Classified | Expanded, vertex: int) -> None:
    """Gives a node what its declaration carries."""
    blueprint = draft.blueprint
    own = blueprint.param_starts[vertex] + np.arange(blueprint.neuron_params[vertex])
    if isinstance(item, Expanded):
        draft.give(own, item.values)
        if not (inner := item.structure).is_plain:
            draft.sharing.append((own, inner.owners(), inner.leaf_groups()))
        return
    body, transfer = item.kind.split(own, int(blueprint.fan_in[vertex]))
    with blaming(blueprint.graph.names[vertex]):
        for name, array in item.body.items():
            check_shape(name, array, body[name].shape)
            draft.give(body[name], array)
    for positions, array in zip(transfer, item.transfer, strict=True):
        draft.give(positions, array)


def _check_fan_in(blueprint: Blueprint, inner: Blueprint, vertices: Indices) -> None:
    if len(misfits := vertices[blueprint.fan_in[vertices] != inner.input_size]):
        raise ValueError(
            f"Node {blueprint.graph.names[misfits[0]]!r} is a network with "
            f"{inner.input_size} inputs, but its predecessors give "
            f"{blueprint.fan_in[misfits[0]]}."
        )


def _check_transfer(kind: Kind) -> None:
    if isinstance(kind.transfer.build(), Transfer):
        return
    dtype = as_dtype(None)
    params = [jax.ShapeDtypeStruct(slot.shape, dtype) for slot in kind.transfer.slots]
    z = jax.ShapeDtypeStruct((kind.size,), dtype)
    y = jax.eval_shape(lambda p, z: jnp.asarray(kind.transfer.build(p)(z)), params, z)
    if y.shape != z.shape:
        raise ValueError(
            f"Its transfer function maps shape {z.shape} to {y.shape}; it must keep it."
        )
