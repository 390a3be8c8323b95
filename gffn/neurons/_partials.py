"""The partial derivatives of an elementwise rule whose author has left them to JAX."""

from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp
from jaxtyping import Array


def slope_of[Tree](function: Callable[[Array], Tree], x: Array) -> Tree:
    """The derivative of an elementwise function. Integers, such as a band's start, stay."""
    x = jnp.asarray(x)
    y, slope = jax.jvp(function, (x,), (jnp.ones_like(x),))
    return jax.tree.map(
        lambda y, slope: y if slope.dtype == jax.dtypes.float0 else slope, y, slope
    )


def partials_of(
    rule: Callable[..., Array],
    x: Array,
    fields: Mapping[str, Array],
    shapes: Mapping[str, tuple[int, ...]],
) -> tuple[Array, dict[str, Array]]:
    """The derivatives of `rule(x, **fields)`. `shapes` has the fields' own last axes.

    Each argument moves alone, so that no zero tangent meets an infinite slope. The
    compilers merge the repeated work.
    """

    def by_field(name: str) -> Array:
        def moved(field: Array) -> Array:
            return rule(x, **{**fields, name: field})

        if not shapes[name]:
            return slope_of(moved, fields[name])
        # With a copy of the field for each result, one reverse pass gives all entries.
        shape = jax.eval_shape(moved, fields[name]).shape
        y, pullback = jax.vjp(
            moved, jnp.broadcast_to(fields[name], shape + shapes[name])
        )
        return pullback(jnp.ones_like(y))[0]

    by_x = slope_of(lambda x: rule(x, **fields), x)
    return by_x, {name: by_field(name) for name in fields}
