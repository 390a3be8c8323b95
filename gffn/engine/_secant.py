"""The Rescale rule of DeepLIFT (Shrikumar et al. 2017): a secant in place of a slope."""

import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array

_ROUNDINGS = 4


def secant(x: Array, x0: Array, y: Array, y0: Array, slope: ArrayLike) -> Array:
    """(y - y0) / (x - x0), or the slope at `x` if that accounts for the rise.

    For points that nearly coincide, the quotient is all rounding error. A fixed bound on
    their distance would depend on the data's units, and could miss a kink between them.
    """
    run, rise = x - x0, y - y0
    rounding = _ROUNDINGS * float(jnp.finfo(x.dtype).eps)
    blur = rounding * (abs(x) + abs(x0))
    is_close = (abs(run) <= blur) | (
        abs(rise - slope * run) < rounding * (abs(y) + abs(y0)) + jnp.abs(slope) * blur
    )
    return jnp.where(is_close, slope, rise / jnp.where(is_close, 1, run))
