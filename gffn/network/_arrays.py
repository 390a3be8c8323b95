"""Index shuffling that stays in NumPy unless JAX is tracing.

Outside `jit`, JAX compiles each operation anew for each shape, which would cost more
than all the rest of building or editing a network.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer
from jax.typing import DTypeLike

from ..graph import Indices


def is_traced(*arrays: object) -> bool:
    return any(isinstance(array, Tracer) for array in arrays)


def host(array: Any) -> Any:
    return array if is_traced(array) else np.asarray(array)


def join(arrays: Sequence[Any], dtype: DTypeLike) -> Any:
    """The arrays flattened and concatenated."""
    flat = [host(array).ravel().astype(dtype) for array in arrays]
    return (jnp if is_traced(*flat) else np).concatenate([np.zeros(0, dtype), *flat])


def put(array: Any, places: Indices, values: Any) -> Any:
    if is_traced(array, values):
        return jnp.asarray(array).at[places].set(values)
    array = np.array(array)
    array[places] = values
    return array


def segment_sum(values: Any, owners: Indices, count: int) -> Any:
    if is_traced(values):
        return jax.ops.segment_sum(values, owners, count)
    return np.bincount(owners, values, count).astype(values.dtype)


def on_device(array: Any) -> jax.Array:
    return array if is_traced(array) else jax.device_put(array)
