"""The direct method and back-propagation, called by name."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

from ..network import Network, as_inputs, is_traced
from ..neurons import evolve


def float_inputs(net: Network, x: Any) -> Array:
    """`x` as an array `[..., inputs]` that can be differentiated."""
    x = as_inputs(net.structure.blueprint, x)
    x = x if isinstance(x, jax.Array) else jnp.asarray(x)
    return x if jnp.issubdtype(x.dtype, jnp.inexact) else x.astype(net.dtype)


def jvp(
    net: Network,
    x: Any,
    net_dot: Network | None = None,
    x_dot: Any = None,
    *,
    key: PRNGKeyArray | None = None,
) -> tuple[Array, Array]:
    """The output and its directional derivative, by the direct method (Theorem 1).

    **Arguments:**

    - `net_dot`: the parameters' tangent, as a network of the same structure, such as
      `net.with_flat_params(v)`. `None` is zero, for it or for any of its leaves.
    - `x_dot`: the input's tangent, in any form that `x` may take. `None` is zero.
    - `key`: turns dropout on.

    **Returns:** `y` and `y_dot`, each of shape `[..., outputs]`.
    """
    x = float_inputs(net, x)
    if x_dot is not None:
        x_dot = jnp.broadcast_to(float_inputs(net, x_dot), x.shape).astype(x.dtype)
    if net_dot is not None and getattr(net_dot, "structure", None) != net.structure:
        raise ValueError(
            "`net_dot` must be a network of the same structure as `net`. For a flat "
            "vector `v`, pass `net.with_flat_params(v)`."
        )
    dots = {} if net_dot is None else net_dot.params
    return _jvp(net, x, {k: v for k, v in dots.items() if v is not None}, x_dot, key)


@jax.jit
def _jvp(net: Network, x: Array, dots: dict, x_dot: Array | None, key: Any) -> Any:
    def moved(params: dict, own_x: Array | None) -> Array:
        own = evolve(net, params=net.params | params)
        return own(x if own_x is None else own_x, key=key)

    primals = {name: net.params[name] for name in dots}, None if x_dot is None else x
    dots = {name: dot.astype(net.dtype) for name, dot in dots.items()}
    return jax.jvp(moved, primals, (dots, x_dot))


def vjp(
    net: Network, x: Any, *, key: PRNGKeyArray | None = None
) -> tuple[Array, Callable[[Any], tuple[Network, Array]]]:
    """The output, and a function that back-propagates from it (Theorems 2 to 5).

    Outside `jit`, each call of `pullback` repeats the forward sweep.

    **Returns:** `y` and `pullback`. `pullback(y_bar)` gives `net_bar`, a network of
    cotangents summed over the examples, and `x_bar` of shape `[..., inputs]`.
    """
    x = float_inputs(net, x)
    y, pullback = _vjp(net, x, key, is_traced(x, *jax.tree.leaves(net)))
    return y, jax.tree_util.Partial(_pull_back, pullback, y)


@partial(jax.jit, static_argnums=3)
def _vjp(net: Network, x: Array, key: Any, stores: bool) -> Any:
    def apply(net: Network, x: Array) -> Array:
        return net(x, key=key)

    # Between two programs, handing over all rows takes longer than computing them again.
    return jax.vjp(
        apply if stores else jax.checkpoint(apply, prevent_cse=False), net, x
    )


@jax.jit
def _pull_back(pullback: Callable, y: Array, y_bar: Any) -> tuple[Network, Array]:
    y_bar = jnp.asarray(y_bar, y.dtype)
    if y_bar.shape != y.shape:
        raise ValueError(f"`y_bar` must have shape {y.shape}, but has {y_bar.shape}.")
    return pullback(y_bar)
