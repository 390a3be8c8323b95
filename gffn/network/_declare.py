"""From a graph and its neurons to a structure and its columns."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import PRNGKeyArray

from ..compiler import Blueprint, Classified, Kind, check_shape, classify
from ..graph import Graph, Indices, Name, Ragged
from ..neurons import AbstractEdgewiseNeuron, AbstractNeuron, Shape, Transfer
from ._arrays import join
from ._draw import draw_columns
from ._structure import Expanded, Structure

Neuron = AbstractNeuron | Expanded | Kind | Blueprint
"""A `Kind` or `Blueprint` stands for a node whose parameters come from elsewhere."""


class Declaration(NamedTuple):
    graph: Graph
    input_shapes: tuple[Shape, ...]
    neurons: Sequence[Neuron]
    neuron_of: Indices
    """For each node, its place in `neurons`."""
    dropout: np.ndarray | None = None


@dataclass
class Draft:
    """A blueprint, and what is known so far of its parameters."""

    blueprint: Blueprint
    positions: list[Indices] = field(default_factory=list)
    values: list[Any] = field(default_factory=list)
    sharing: list[tuple[Indices, Indices, Indices]] = field(default_factory=list)
    """Positions, labels that are equal where these are tied, and their shelves."""

    def give(self, positions: Indices, values: Any) -> None:
        """Of two values for a parameter, or for tied ones, the later holds."""
        self.positions.append(positions.ravel())
        self.values.append(values)

    def _structure(self) -> Structure:
        if not self.sharing:
            return Structure(self.blueprint)
        count = self.blueprint.n_params()
        label, shelf = np.arange(count), np.zeros(count, int)
        for positions, labels, shelves in self.sharing:
            label[positions], shelf[positions] = count + labels, shelves
            count += labels.max(initial=0) + 1
        return Structure.of(self.blueprint, label, shelf)

    def complete(
        self, dtype: DTypeLike | None, key: PRNGKeyArray | None
    ) -> tuple[Structure, list[Any]]:
        structure, dtype = self._structure(), as_dtype(dtype)
        count, circuit = self.blueprint.n_params(), structure.circuit
        if self.positions:
            positions = structure.owners()[np.concatenate(self.positions)]
            source = np.full(count, -1)
            np.maximum.at(source, positions, np.arange(len(positions)))
            source = source[structure.owners()]
            given = structure.to_columns(
                join([*self.values, np.zeros(1)], dtype)[source]
            )
            known = structure.to_columns(source >= 0)
        else:
            given = [np.zeros(column.size, dtype) for column in circuit.columns]
            known = [np.zeros(column.size, bool) for column in circuit.columns]
        if all(mask.all() for mask in known):
            return structure, given
        if key is None:
            first = np.argmin(structure.to_full(known, bool))
            vertex = np.searchsorted(self.blueprint.param_starts, first, "right") - 1
            raise TypeError(
                f"Node {self.blueprint.graph.names[vertex]!r} has parameters to "
                "initialise, so pass a `key`, such as `key=jax.random.key(0)`."
            )
        return structure, draw_columns(circuit, given, known, dtype, key)


def as_dtype(dtype: DTypeLike | None) -> np.dtype:
    wanted = np.dtype(jax.dtypes.canonicalize_dtype(float) if dtype is None else dtype)
    if not jnp.issubdtype(wanted, jnp.floating):
        raise TypeError(f"`dtype` must be a floating-point type, but got {wanted}.")
    if jax.dtypes.canonicalize_dtype(wanted) != wanted:
        raise ValueError(
            f"{wanted} needs JAX's 64-bit mode. Start the program with "
            '`jax.config.update("jax_enable_x64", True)`.'
        )
    return wanted


def as_shape(name: Name, size: object) -> Shape:
    shape = tuple(size) if isinstance(size, tuple | list) else (size,)
    integers = all(
        isinstance(n, int | np.integer) and not isinstance(n, bool) for n in shape
    )
    if not integers or min(shape, default=1) < 1:  # pyright: ignore
        raise ValueError(
            f"Input {name!r} needs a positive size or a shape, but got {size!r}."
        )
    return tuple(map(int, shape)) or (1,)  # pyright: ignore


@contextmanager
def _blaming(graph: Graph, vertex: int) -> Iterator[None]:
    try:
        yield
    except (ValueError, TypeError) as error:
        kind = TypeError if isinstance(error, TypeError) else ValueError
        raise kind(f"Node {graph.names[vertex]!r} cannot be built. {error}") from error


def _kind_of(resolved: Classified | Expanded | Kind | Blueprint) -> Kind | Blueprint:
    if isinstance(resolved, Expanded):
        return resolved.structure.blueprint
    return resolved.kind if isinstance(resolved, Classified) else resolved


def _resolve(declaration: Declaration) -> tuple[list, Indices]:
    """Classifies the neurons. Python loops over nodes only where shapes must flow."""
    graph, input_shapes, neurons, neuron_of, _ = declaration
    used, first = np.unique(neuron_of, return_index=True)
    resolved, place = [], np.full(len(neurons), -1)
    for number, node in zip(used.tolist(), first.tolist(), strict=True):
        neuron = neurons[number]
        if isinstance(neuron, AbstractEdgewiseNeuron):
            with _blaming(graph, graph.n_inputs + node):
                neuron = classify(neuron, ())
        if not isinstance(neuron, AbstractNeuron):
            place[number] = len(resolved)
            resolved.append(neuron)
    resolved_of = place[neuron_of]

    def shape_at(vertex: int) -> Shape:
        if vertex < graph.n_inputs:
            return input_shapes[vertex]
        return _kind_of(resolved[resolved_of[vertex - graph.n_inputs]]).shape

    waiting, seen = graph.n_inputs + np.flatnonzero(resolved_of < 0), {}
    for vertex in waiting[np.argsort(graph.depth[waiting], kind="stable")].tolist():
        node = vertex - graph.n_inputs
        use = neuron_of[node], tuple(map(shape_at, graph.sources[vertex].tolist()))
        if use not in seen:
            seen[use] = len(resolved)
            with _blaming(graph, vertex):
                resolved.append(classify(neurons[use[0]], use[1]))  # pyright: ignore
        resolved_of[node] = seen[use]
    return resolved, resolved_of


def declare(declaration: Declaration) -> Draft:
    graph = declaration.graph
    if not graph.nodes:
        raise ValueError("A network needs at least one node.")
    resolved, resolved_of = _resolve(declaration)
    numbers: dict[Kind | Blueprint, int] = {}
    kind_of = np.zeros(len(resolved), np.int64)
    for item in np.argsort(np.unique(resolved_of, return_index=True)[1]).tolist():
        kind_of[item] = numbers.setdefault(_kind_of(resolved[item]), len(numbers))
    dropout = (
        np.zeros(len(graph.names))
        if declaration.dropout is None
        else declaration.dropout
    )
    shapes = declaration.input_shapes
    draft = Draft(Blueprint(graph, shapes, (*numbers,), kind_of[resolved_of], dropout))

    users = Ragged.grouped(resolved_of, graph.n_inputs + np.arange(len(resolved_of)), 0)
    for number, item in enumerate(resolved):
        if isinstance(item, Classified) and (item.body or item.transfer):
            for vertex in users[number].tolist():
                with _blaming(graph, vertex):
                    _carry(draft, item, vertex)
        elif isinstance(item, Expanded):
            for vertex in users[number].tolist():
                _nest(draft, item, vertex)
    for kind, vertices in draft.blueprint.by_kind():
        with _blaming(graph, vertices[0]):
            if isinstance(kind, Kind):
                _check_transfer(kind)
        if isinstance(kind, Blueprint):
            for vertex in vertices[draft.blueprint.fan_in[vertices] != kind.input_size]:
                raise ValueError(
                    f"Node {graph.names[vertex]!r} is a network with {kind.input_size} "
                    f"inputs, but its predecessors give {draft.blueprint.fan_in[vertex]}."
                )
    return draft


def _carry(draft: Draft, item: Classified, vertex: int) -> None:
    own = np.arange(*draft.blueprint.param_starts[vertex : vertex + 2])
    body, transfer = item.kind.split(own, int(draft.blueprint.fan_in[vertex]))
    for name, array in item.body.items():
        check_shape(name, array, body[name].shape)
        draft.give(body[name], array)
    for positions, array in zip(transfer, item.transfer, strict=True):
        draft.give(positions, array)


def _nest(draft: Draft, inner: Expanded, vertex: int) -> None:
    own = np.arange(*draft.blueprint.param_starts[vertex : vertex + 2])
    draft.give(own, inner.values)
    if not inner.structure.is_plain:
        draft.sharing.append((own, inner.structure.owners(), inner.structure.shelves()))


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
