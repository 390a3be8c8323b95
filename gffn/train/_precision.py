"""Half precision is for storage: training adds up its steps in float32."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from ..intake import at_least_float32, is_traced


def _as(array: Any, dtype: DTypeLike) -> Any:
    """Outside `jit` it casts in NumPy: JAX would compile, and keep, a cast for each shape."""
    if is_traced(array) or not isinstance(array, jax.Array) or array.dtype == dtype:
        return jnp.asarray(array, dtype)
    sharding = array.sharding if array.committed else None
    return jax.device_put(np.asarray(array).astype(dtype), sharding)


def _floats_as(choose: Callable[[Any], DTypeLike], tree: Any) -> Any:
    def one(leaf: Any) -> Any:
        is_real = eqx.is_array(leaf) and jnp.issubdtype(leaf.dtype, jnp.floating)
        if is_real and (dtype := choose(leaf.dtype)) != leaf.dtype:
            return _as(leaf, dtype)
        return leaf

    return jax.tree.map(one, tree)


def widened(tree: Any) -> Any:
    """In float32 at least."""
    return _floats_as(at_least_float32, tree)


def doubled(tree: Any) -> Any:
    """In float64, which takes `jax.enable_x64`."""
    return _floats_as(lambda _: jnp.float64, tree)


def dtypes_of(tree: Any) -> tuple[Any, ...]:
    return tuple(leaf.dtype for leaf in jax.tree.leaves(tree))


def cast(dtypes: tuple[Any, ...], tree: Any) -> Any:
    leaves, structure = jax.tree.flatten(tree)
    return structure.unflatten(map(_as, leaves, dtypes, strict=False))


def cast_like(model: Any, tree: Any) -> Any:
    return cast(dtypes_of(model), tree)
