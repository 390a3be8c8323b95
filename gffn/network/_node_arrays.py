"""A network's packed leaves, cut into the arrays that its nodes would have alone."""

import math
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from ..compiler import Circuit, Field
from ..graph import Indices, offsets
from ..neurons import Shape, evolve
from ..parameters import Leaf, Structure, host, join
from ._network import Network


@jax.tree_util.register_pytree_with_keys_class
@dataclass(frozen=True, eq=False)
class NodeArrays:
    """Stands in for one leaf, so that a mask for the network is still a prefix tree."""

    name: str
    arrays: tuple[Any, ...]

    def tree_flatten_with_keys(self) -> tuple[list, str]:
        # Each path ends in the leaf's name, by which a mask may tell weights from biases.
        key = jax.tree_util.DictKey(self.name)
        return [(key, array) for array in self.arrays], self.name

    @classmethod
    def tree_unflatten(cls, name: str, arrays: Any) -> NodeArrays:
        return cls(name, tuple(arrays))


def is_network(part: object) -> bool:
    return isinstance(part, Network)


def require_network(net: object) -> None:
    if not is_network(net):
        raise TypeError(
            f"Expected a `gffn.Network`, but got {type(net).__name__}. Of a fit's result, "
            "pass `result.net`; of a population, pass a member, `population[i]`."
        )


def networks_of(tree: Any) -> list[Network]:
    return [*filter(is_network, jax.tree.leaves(tree, is_network))]


def map_networks(function: Any, tree: Any) -> Any:
    def one(part: Any) -> Any:
        return function(part) if is_network(part) else part

    return jax.tree.map(one, tree, is_leaf=is_network)


def is_by_node(tree: Any) -> bool:
    parts = jax.tree.leaves(tree, lambda part: isinstance(part, NodeArrays))
    return any(isinstance(part, NodeArrays) for part in parts)


def _shape(circuit: Circuit, number: int, atom: int) -> Shape:
    column = circuit.columns[number]
    field = Field(column.field, column.scope, column.shape)
    return field.array_shape(int(circuit.size[atom]), int(circuit.fan_in[atom]))


def _shares(structure: Structure, leaf: Leaf) -> Indices:
    """For each atom of the leaf's column, how many of its entries the leaf holds."""
    lengths = structure.circuit.columns[leaf.column].lengths
    if isinstance(leaf.entries, slice):
        return lengths
    return np.diff(np.searchsorted(leaf.entries, offsets(lengths)))


def shapes_in(structure: Structure, leaf: Leaf) -> list[Shape]:
    """Those of the nodes' arrays in a leaf, in order."""
    column, shares = structure.circuit.columns[leaf.column], _shares(structure, leaf)
    if ((shares > 0) & (shares < column.lengths)).any():
        raise ValueError(
            f"Only a part of some node's `{column.field}` is frozen or tied, and the rest "
            "has no shape. Freeze or tie whole fields."
        )
    atoms = column.atoms[shares > 0].tolist()
    return [_shape(structure.circuit, leaf.column, atom) for atom in atoms] or [(0,)]


def cut(name: str, array: Any, shapes: list[Shape]) -> NodeArrays:
    """Cuts the last axis."""
    array, starts = host(array), offsets([*map(math.prod, shapes)]).tolist()
    parts = (
        array[..., start:stop].reshape(*array.shape[:-1], *shape)
        for start, stop, shape in zip(starts, starts[1:], shapes, strict=False)
    )
    return NodeArrays(name, tuple(parts))


def by_node(tree: Any) -> Any:
    """Cuts up the trainable leaves of each network in the tree."""

    def one(net: Network) -> Network:
        params = {
            leaf.name: cut(leaf.name, array, shapes_in(net.structure, leaf))
            for leaf in net.structure.trainable
            if (array := net.params[leaf.name]) is not None
        }
        return evolve(net, params=net.params | params)

    return map_networks(one, tree)


def packed(tree: Any) -> Any:
    """Undoes `by_node`."""

    def one(part: Any) -> Any:
        if isinstance(part, NodeArrays):
            return join(part.arrays, part.arrays[0].dtype)
        return part

    return jax.tree.map(one, tree, is_leaf=lambda part: isinstance(part, NodeArrays))


def count_node_arrays(tree: Any) -> int:
    return sum(
        int(np.count_nonzero(_shares(net.structure, leaf)))
        for net in networks_of(tree)
        for leaf in net.structure.trainable
    )


def sketch_by_node(tree: Any) -> Any:
    """The outline of `by_node` in brief: each leaf's largest array, and then the rest."""

    def one(net: Network) -> Network:
        circuit, params = net.structure.circuit, {}
        for leaf in net.structure.trainable:
            column, shares = circuit.columns[leaf.column], _shares(net.structure, leaf)
            largest = shares.argmax()
            size, dtype = int(shares[largest]), net.params[leaf.name].dtype
            shape = _shape(circuit, leaf.column, column.atoms[largest])
            if size < math.prod(shape):  # a part of an array, which only its rank marks
                shape = (*[1] * (len(shape) - 1), size)
            shapes = [shape, (leaf.size - size,)][: 1 + (size < leaf.size)]
            arrays = tuple(jax.ShapeDtypeStruct(shape, dtype) for shape in shapes)
            params[leaf.name] = NodeArrays(leaf.name, arrays)
        return evolve(net, params=params)

    return map_networks(one, tree)
