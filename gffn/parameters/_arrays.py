"""Index shuffling that stays in NumPy unless JAX is tracing.

Outside `jit`, JAX compiles each operation anew for each shape, which would cost more
than all the rest of building or editing a network.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from ..graph import Indices, offsets
from ..intake import as_floats, is_traced


def host(array: Any) -> Any:
    return array if is_traced(array) else np.asarray(array)


def join(arrays: Sequence[Any], dtype: DTypeLike) -> Any:
    """The arrays flattened and concatenated."""
    if jnp.issubdtype(dtype, jnp.floating):
        flat = [as_floats(array, "A parameter", dtype).ravel() for array in arrays]
    else:
        flat = [host(array).ravel().astype(dtype, copy=False) for array in arrays]
    return (jnp if is_traced(*flat) else np).concatenate([np.zeros(0, dtype), *flat])


def take(array: Any, places: Indices) -> Any:
    if not is_traced(array):
        return np.asarray(array)[places]
    # Without these promises XLA folds a check of every index while it compiles.
    return array.at[places.astype(np.int32, copy=False)].get(
        mode="promise_in_bounds", wrap_negative_indices=False
    )


def put(array: Any, places: Indices, values: Any) -> Any:
    if is_traced(array, values):
        return jnp.asarray(array).at[places].set(values)
    array = np.array(array)
    array[places] = values
    return array


def repeat(values: Any, lengths: Indices) -> Any:
    if is_traced(values):
        return take(values, np.repeat(np.arange(len(lengths)), lengths))
    return np.repeat(values, lengths)


def segment_sums(values: Any, lengths: Indices) -> Any:
    """The sums of consecutive pieces."""
    if is_traced(values):
        owners = np.repeat(np.arange(len(lengths)), lengths)
        return jax.ops.segment_sum(values, owners, len(lengths), True)
    sums, filled = np.zeros(len(lengths), values.dtype), lengths > 0
    sums[filled] = np.add.reduceat(values, offsets(lengths)[:-1][filled])
    return sums


def on_device(array: Any) -> jax.Array:
    return array if is_traced(array) else jax.device_put(array)


def in_bucket(function: Callable, arrays: Any) -> Any:
    """`function(arrays)`, which treats the items on their first axis apart. It gets a
    rounded number of them, so that it is not compiled again after each edit.
    """
    leaves = jax.tree.leaves(arrays)
    if is_traced(*leaves) or not (count := len(leaves[0])):
        return function(arrays)
    step = 1 << min(max(count.bit_length(), 8), max(count.bit_length() - 4, 16))
    items = np.minimum(np.arange(count + -count % step), count - 1)
    return host(function(jax.tree.map(lambda own: take(own, items), arrays)))[:count]
