"""Keeps derivatives within memory: refuses what cannot fit, and cuts the rest up."""

import os
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

from ..engine import varying_like


def _capacity() -> float:
    limit = (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit")
    if limit is None and hasattr(os, "sysconf"):
        limit = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return limit or np.inf


def check_fits(what: str, n_entries: int, dtype: DTypeLike, alternative: str) -> None:
    size = n_entries * np.dtype(dtype).itemsize
    if size > _capacity():
        raise MemoryError(
            f"{what} would take {size / 2**30:,.1f} GiB, but the device has "
            f"{_capacity() / 2**30:,.1f} GiB. {alternative}"
        )


def chunk_size(count: int, entries_each: int, least: int = 1) -> int:
    """How many items to take at once, in chunks that are nearly equal."""
    # On a CPU, temporary arrays beyond a few megabytes leave the cache and are paged
    # in afresh on every call. An accelerator wants far more work per launch.
    budget = 2**21 if jax.default_backend() == "cpu" else 2**26
    most = max(budget // max(entries_each, 1), least)
    return max(-(-count // max(-(-count // most), 1)), 1)


def in_chunks(arrays: Any, size: int) -> tuple[Any, Any]:
    """Cuts the leading axis into `[chunks, size]`, repeating the last item to fill up.

    Also says which items are real.
    """
    count = len(jax.tree.leaves(arrays)[0])
    items = np.arange(-(-count // size) * size).reshape(-1, size)

    def cut(array: Any) -> Any:
        extra = jnp.broadcast_to(array[-1:], (items.size - count, *array.shape[1:]))
        return jnp.concatenate([array, extra]).reshape(*items.shape, *array.shape[1:])

    return jax.tree.map(cut, arrays), items < count


def map_chunks(function: Callable[..., Any], size: int, *arrays: Any) -> Any:
    """`function(*arrays)`, for a function that treats leading items independently."""
    count = len(jax.tree.leaves(arrays)[0])
    if count <= size:
        return function(*arrays)

    def part(start: Any) -> Any:
        return function(
            *jax.tree.map(lambda a: lax.dynamic_slice_in_dim(a, start, size), arrays)
        )

    def write(result: Any, start: Any) -> tuple[Any, None]:
        return lax.dynamic_update_slice_in_dim(result, part(start), start, 0), None

    # The last chunk overlaps the one before it, so the result needs no trimming.
    starts = np.minimum(np.arange(0, count, size), count - size)
    shape = jax.eval_shape(part, starts[0])
    result = varying_like(lax.empty((count, *shape.shape[1:]), shape.dtype), arrays)
    return lax.scan(write, result, starts)[0]


def sum_chunks[Result](
    function: Callable[[Any, Any], Result], size: int, xs: Any, weights: Any
) -> Result:
    """Adds up `function(xs, weights)` over chunks. Filler examples get weight 0."""
    if len(jax.tree.leaves(xs)[0]) <= size:
        return function(xs, weights)
    (xs, weights), real = in_chunks((xs, weights), size)
    weights = jnp.where(real[..., None], weights, 0)

    def add(total: Result, chunk: tuple[Any, Any]) -> tuple[Result, None]:
        return jax.tree.map(jnp.add, total, function(*chunk)), None

    shapes = jax.eval_shape(function, *jax.tree.map(lambda a: a[0], (xs, weights)))
    zeros = jax.tree.map(lambda s: jnp.zeros(s.shape, s.dtype), shapes)
    return lax.scan(add, varying_like(zeros, xs), (xs, weights))[0]
