"""The direct method and back-propagation, called by name."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

from ..compiler import Blueprint
from ..intake import Labelled, RowLabels, at_least_float32, is_series, is_traced, paired
from ..network import Network, read_inputs, read_outputs, require_network
from ..neurons import evolve
from ..parameters import jit_per_structure


def float_inputs(net: Network, x: Any, what: str = "The input") -> Labelled:
    """`x` as an array `[..., inputs]` that can be differentiated."""
    x, rows = read_inputs(net.structure.blueprint, x, what)
    x = x if isinstance(x, jax.Array) else jax.device_put(x)
    is_float = jnp.issubdtype(x.dtype, jnp.inexact)
    return Labelled(x if is_float else x.astype(at_least_float32(net.dtype)), rows)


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
    require_network(net)
    x, rows = float_inputs(net, x)
    if x_dot is not None:
        (x_dot,) = paired(rows, "x", x_dot=float_inputs(net, x_dot, "`x_dot`"))
        x_dot = jnp.broadcast_to(x_dot, x.shape).astype(x.dtype)
    if net_dot is not None and getattr(net_dot, "structure", None) != net.structure:
        raise ValueError(
            "`net_dot` must be a network of the same structure as `net`. For a flat "
            "vector `v`, pass `net.with_flat_params(v)`."
        )
    dots = {} if net_dot is None else net_dot.params
    return _jvp(net, x, {k: v for k, v in dots.items() if v is not None}, x_dot, key)


@jit_per_structure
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
    `y_bar` has the shape of `y`, or is a dict or table that names the outputs.
    """
    require_network(net)
    x, rows = float_inputs(net, x)
    if is_traced(x, *jax.tree.leaves(net)):
        y, pullback = _vjp(net, x, key)
    else:
        # Between two programs, handing over all rows takes longer than recomputing them.
        y, pullback = net(x, key=key), jax.tree_util.Partial(_from_inputs, net, x, key)
    return y, _Pullback(pullback, y, net.structure.blueprint, rows)


class _Pullback(eqx.Module):
    """A pytree, like that of `jax.vjp`, so that it can pass in and out of `jit`."""

    pullback: Callable
    y: Array
    blueprint: Blueprint = eqx.field(static=True)
    rows: RowLabels | None = eqx.field(static=True)

    def __call__(self, y_bar: Any) -> tuple[Network, Array]:
        is_row = is_series(y_bar) and self.y.ndim == 1
        array, rows = read_outputs(
            self.blueprint, y_bar.to_frame().T if is_row else y_bar, "`y_bar`"
        )
        if is_series(y_bar):  # the only example's row, or the only output's column
            array, rows = (array[0], None) if is_row else (array[:, None], rows)
        given = Labelled(array, rows)
        return _pull_back(self.pullback, self.y, *paired(self.rows, "x", y_bar=given))


def _vjp(net: Network, x: Array, key: Any) -> tuple[Array, Callable]:
    return jax.vjp(lambda net, x: net(x, key=key), net, x)


def _from_inputs(net: Network, *arguments: Any) -> tuple[Network, Array]:
    params, frozen, x_bar = _cotangents(net, *arguments)
    return evolve(net, params=params, frozen=frozen), x_bar


@jit_per_structure
def _cotangents(net: Network, x: Array, key: Any, y_bar: Array) -> tuple:
    net_bar, x_bar = _vjp(net, x, key)[1](y_bar)
    return net_bar.params, net_bar.frozen, x_bar


def _pull_back(pullback: Callable, y: Array, y_bar: Any) -> tuple[Network, Array]:
    y_bar = y_bar if y_bar.dtype == y.dtype else y_bar.astype(y.dtype)
    if y_bar.shape != y.shape:
        raise ValueError(f"`y_bar` must have shape {y.shape}, but has {y_bar.shape}.")
    return pullback(y_bar)
