"""What gffn's own code sees of a network: a structure, and the leaves that it lays out."""

from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, PRNGKeyArray

from ..compiler import Blueprint
from ..graph import Indices
from ..neurons import AbstractCopyable, evolve
from ._arrays import as_dtype, join, on_device, put, take
from ._declare import Draft
from ._structure import FROZEN, Expanded, Leaf, Structure


class AbstractPacked(AbstractCopyable):
    """Converts between a network's leaves and the other forms of its parameters."""

    params: eqx.AbstractVar[dict[str, Array]]
    frozen: eqx.AbstractVar[dict[str, Array]]
    structure: eqx.AbstractVar[Structure]

    @classmethod
    def _of_columns(cls, structure: Structure, columns: list[Any]) -> Self:
        params, frozen = structure.store(columns)
        net = object.__new__(cls)
        vars(net).update(params=params, frozen=frozen, structure=structure)
        return net

    @classmethod
    def of_draft(
        cls, draft: Draft, dtype: DTypeLike | None, key: PRNGKeyArray | None
    ) -> Self:
        return cls._of_columns(*draft.complete(dtype, key))

    @classmethod
    def of_expanded(cls, net: Expanded) -> Self:
        return cls._of_columns(net.structure, net.structure.to_columns(net.values))

    @property
    def dtype(self) -> np.dtype:
        """That of the parameters."""
        leaves = jax.tree.leaves((self.params, self.frozen))
        return np.dtype(jnp.result_type(*leaves)) if leaves else as_dtype(None)

    def _array(self, leaf: Leaf) -> Any:
        array = (self.frozen if leaf.shelf == FROZEN else self.params)[leaf.name]
        if getattr(array, "shape", None) != (leaf.size,):
            raise ValueError(
                f"The leaf {leaf.name!r} must have shape {(leaf.size,)}, but is "
                f"{eqx.tree_pformat(array)}. Rejoin a partitioned network with "
                "`eqx.combine`, and use an ensemble under `jax.vmap`."
            )
        return array

    def _columns(self) -> list[Any]:
        return self.structure.columns(self._array)

    def expanded(self) -> Expanded:
        structure = self.structure
        return Expanded(structure, structure.to_full(self._columns(), self.dtype))

    def _read(self, positions: Indices) -> Any:
        return self.structure.read(self._array, positions, self.dtype)

    def _written(self, draft: Draft) -> Self:
        """The same structure, with the values that a draft of it gives."""
        positions, values = join(draft.positions, int), join(draft.values, self.dtype)
        params, frozen = dict(self.params), dict(self.frozen)
        for leaf, which, entries in self.structure.locate(positions):
            array = put(self._array(leaf), entries, take(values, which))
            (frozen if leaf.shelf == FROZEN else params)[leaf.name] = on_device(array)
        return evolve(self, params=params, frozen=frozen)

    def _neuron(self, vertex: int, values: Any) -> Any:
        """The neuron of a vertex, carrying `values`, its part of the full vector."""
        blueprint = self.structure.blueprint
        kind = blueprint.kind_at(vertex)
        if not isinstance(kind, Blueprint):
            return kind.neuron(values, int(blueprint.fan_in[vertex]), on_device)
        return self.of_expanded(Expanded(self.structure.nested(vertex, kind), values))
