"""The loss of a large batch, differentiated a tile at a time.

Left to itself, the engine takes all tiles forward before the loss is known, and must
then repeat each one's forward sweep. A loss that is a sum over the examples needs no
such wait: each tile can go backward while its rows are still in the cache.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import jax.random as jr
import optax
from jax import lax
from jax.tree_util import Partial
from jaxtyping import Array, Float, PRNGKeyArray

from ._examples import Examples


def mean_over_tiles(
    loss: Partial,
    params: Any,
    batch: Examples,
    key: PRNGKeyArray | None,
    shape: tuple[int, int],
) -> Float[Array, ""]:
    """`loss(params, batch, key)`, which must be a weighted mean over the examples.

    It has a derivative in `params` only.
    """
    count, size = shape
    return _sum(count, Partial(partial(_share, size), loss, batch, key), params)


def _share(
    size: int,
    loss: Callable,
    batch: Examples,
    key: PRNGKeyArray | None,
    params: Any,
    index: Any,
) -> Float[Array, ""]:
    # Rows past the end repeat the last example, and get no weight.
    rows = index * size + jnp.arange(size)
    own = jax.tree.map(lambda array: jnp.take(array, rows, 0, mode="clip"), batch)
    tile = Examples(own.xs, own.ys, own.weights * (rows < batch.count)[:, None], size)
    own_key = None if key is None else jr.fold_in(key, index)
    return loss(params, tile, own_key) * (size / batch.count)


def _total(count: int, term: Callable, params: Any) -> Any:
    term = jax.jit(term)  # traced once, for its shape and for the loop

    def add(index: Array, so_far: Any) -> Any:
        return optax.tree.add(so_far, term(params, index))

    zeros = optax.tree.zeros_like(term.eval_shape(params, 0))
    return lax.fori_loop(0, count, add, zeros)


# A rule and not a function that gives the gradient, because line searches differentiate
# the loss themselves. `term` is a pytree, so that the rule closes over no tracer.
_sum = jax.custom_jvp(_total, nondiff_argnums=(0,))


@_sum.defjvp
def _(count: int, primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    (term, params), (_, params_dot) = primals, tangents
    value, gradient = _total(count, jax.value_and_grad(term), params)
    return value, jnp.asarray(optax.tree.vdot(gradient, params_dot), value.dtype)
