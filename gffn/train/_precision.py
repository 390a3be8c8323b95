"""Half precision is for storage: training adds up its steps in float32."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from ..network import at_least_float32


def widened(tree: Any, least: DTypeLike | None = None) -> Any:
    """Casts real floating-point arrays up to float32, or to `least`."""

    def one(leaf: Any) -> Any:
        if not (eqx.is_array(leaf) and jnp.issubdtype(leaf.dtype, jnp.floating)):
            return leaf
        dtype = least or at_least_float32(leaf.dtype)
        return leaf if leaf.dtype == dtype else leaf.astype(dtype)

    return jax.tree.map(one, tree)


def dtypes_of(tree: Any) -> tuple[Any, ...]:
    return tuple(leaf.dtype for leaf in jax.tree.leaves(tree))


def cast(dtypes: tuple[Any, ...], tree: Any) -> Any:
    leaves, structure = jax.tree.flatten(tree)
    return structure.unflatten(map(jnp.asarray, leaves, dtypes))


def cast_like(model: Any, tree: Any) -> Any:
    return cast(dtypes_of(model), tree)
