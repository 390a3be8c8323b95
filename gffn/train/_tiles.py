"""The loss of a large batch, differentiated a tile at a time.

Left to itself, the engine takes all tiles forward before the loss is known, and must
then repeat each one's forward sweep. A loss that is a sum over the examples needs no
such wait: each tile can go backward while its rows are still in the cache.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import jax.random as jr
import optax
from jax import lax
from jaxtyping import Array, Float, PRNGKeyArray

from ..network import at_least_float32
from ._examples import Examples


def mean_over_tiles(
    loss: Callable[[Any, Examples, PRNGKeyArray | None], Float[Array, ""]],
    params: Any,
    batch: Examples,
    key: PRNGKeyArray | None,
    shape: tuple[int, int],
) -> Float[Array, ""]:
    """`loss(params, batch, key)`, which must be a weighted mean over the examples."""
    count, size = shape
    zero = jnp.zeros((), batch.weights.dtype)

    def share(params: Any, index: Array) -> Float[Array, ""]:
        # Rows past the end repeat the last example, and get no weight.
        rows = index * size + jnp.arange(size)
        own = jax.tree.map(lambda array: jnp.take(array, rows, 0, mode="clip"), batch)
        weights = own.weights * (rows < batch.count)[:, None]
        tile = Examples(own.xs, own.ys, weights, size)
        own_key = None if key is None else jr.fold_in(key, index)
        return loss(params, tile, own_key) * (size / batch.count)

    def total(term: Callable, params: Any, like: Any) -> Any:
        def add(index: Array, so_far: Any) -> Any:
            return optax.tree.add(so_far, term(params, index))

        zeros = jax.tree.map(
            lambda array: jnp.zeros_like(array, at_least_float32(array.dtype)), like
        )
        return lax.fori_loop(0, count, add, zeros)

    # A rule of its own, because line searches differentiate the loss themselves.
    @jax.custom_jvp
    def mean(params: Any) -> Float[Array, ""]:
        return total(share, params, zero)

    @mean.defjvp
    def _(primals: tuple, tangents: tuple) -> tuple[Array, Any]:
        (params,), (params_dot,) = primals, tangents
        value, gradient = total(jax.value_and_grad(share), params, (zero, params))
        return value, jnp.asarray(optax.tree.vdot(gradient, params_dot), value.dtype)

    return mean(params)
