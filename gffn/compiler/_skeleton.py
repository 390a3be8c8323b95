"""A module with its parameters taken out, which can be hashed and compared."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import equinox as eqx
import jax
import numpy as np

from ..graph import Indices, digest, offsets, ranges
from ..neurons import networks_in, picklable


class Slot(NamedTuple):
    """Where a parameter array was."""

    name: str
    shape: tuple[int, ...]

    @property
    def size(self) -> int:
        return math.prod(self.shape)


@dataclass(frozen=True)
class Constant:
    """An integer or boolean array, which is structure and not a parameter."""

    fingerprint: bytes
    array: np.ndarray = field(compare=False)


def is_parameter(leaf: object) -> bool:
    return eqx.is_inexact_array(leaf) or isinstance(leaf, jax.ShapeDtypeStruct)


@dataclass(frozen=True)
class Skeleton:
    treedef: Any
    leaves: tuple[object, ...]

    @staticmethod
    def of(tree: object) -> tuple[Skeleton, list[Any]]:
        """The skeleton, and the parameters that were in it."""
        flat, treedef = jax.tree.flatten_with_path(tree)
        leaves, arrays = [], []
        for path, leaf in flat:
            if is_parameter(leaf):
                arrays.append(leaf)
                name = jax.tree_util.keystr(path, simple=True, separator=".")
                leaf = Slot(name, tuple(leaf.shape))
            elif eqx.is_array(leaf):
                leaf = Constant(digest(np.asarray(leaf)), np.array(leaf))
            leaves.append(leaf)
        return Skeleton(treedef, tuple(leaves)), arrays

    def __hash__(self) -> int:
        return self._hash

    def __reduce__(self) -> tuple:
        """Pickles the module: a treedef and a hash hold only within one process."""
        return _of_hollow, (picklable(jax.tree.unflatten(self.treedef, self.leaves)),)

    @cached_property
    def _hash(self) -> int:
        # A treedef's own hash leaves out the static fields.
        return hash((self.treedef.node_data(), self.leaves))

    @cached_property
    def slots(self) -> tuple[Slot, ...]:
        return tuple(leaf for leaf in self.leaves if isinstance(leaf, Slot))

    @cached_property
    def n_params(self) -> int:
        return sum(slot.size for slot in self.slots)

    @cached_property
    def frozen(self) -> Indices:
        """The places, among its parameters, of those frozen in the networks it holds."""
        sizes = np.array([slot.size for slot in self.slots], int)
        networks = networks_in(self.build(range(len(sizes))))
        slots = np.array(jax.tree.leaves([net.frozen for net in networks]), int)
        return ranges(offsets(sizes)[slots], sizes[slots])

    def build(self, arrays: Iterable[object] | None = None) -> Any:
        """The module again, with `None` for its parameters if none are given."""
        remaining = iter([None] * len(self.slots) if arrays is None else arrays)

        def restore(leaf: object) -> object:
            if isinstance(leaf, Slot):
                return next(remaining)
            return leaf.array if isinstance(leaf, Constant) else leaf

        return jax.tree.unflatten(self.treedef, map(restore, self.leaves))


def _of_hollow(module: object) -> Skeleton:
    leaves, treedef = jax.tree.flatten(module, lambda leaf: isinstance(leaf, Slot))
    return Skeleton(treedef, tuple(leaves))
