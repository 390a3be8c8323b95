"""Bounds that keep bumps finite when an input is far away or a width collapses.

There the true value and derivatives vanish, but their factors overflow, and 0 times
infinity is NaN. So squared distances and precisions stop growing at `ceiling`.
"""

import math

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

# exp(-u^2 / 2) is exactly 0 from here on, in every floating-point type.
GAUSSIAN_REACH = 40.0


def ceiling(like: Array) -> float:
    """About 8e28 in float32 and 2e231 in float64, which leaves room for sums."""
    return float(jnp.finfo(jnp.result_type(like, float)).max) ** 0.75


def bounded(u: Array, bound: float | None = None) -> Array:
    """Clamps to plus or minus `bound`; by default so that the square can be taken."""
    u = jnp.asarray(u)
    limit = jnp.asarray(ceiling(u) ** 0.5 if bound is None else bound, u.dtype)
    # The derivative of `clamp` selects, where that of `clip` multiplies by 0.
    return lax.clamp(-limit, u, limit)


def bounded_exp(log_scale: Array) -> Array:
    """`exp(log_scale)`, so bounded that its square can be taken."""
    return jnp.exp(bounded(log_scale, math.log(ceiling(log_scale)) / 2))
