"""Sums over the batch, in the form that XLA's CPU back end vectorises.

It does not vectorise a sum over the last axis. Adding slices of that axis to each other
is elementwise, fuses with whatever computes the slices, and leaves little to sum.
"""

import math
from collections.abc import Callable

import jax.numpy as jnp
from jaxtyping import Array

_MOST_SLICES = 16


def sum_of_slices(
    part: Callable[[int, int], Array], batch: int, lanes: int = 16
) -> Array:
    """The sum over the last axis of an array whose slices are `part(start, width)`."""
    width = lanes * -(-(batch // lanes) // _MOST_SLICES)
    count = batch // width if batch >= 2 * lanes else 0
    totals = []
    if count:
        first, *others = (part(index * width, width) for index in range(count))
        totals.append(_by_product(sum(others, first)))
    if count * width < batch or not count:
        totals.append(_by_product(part(count * width, batch - count * width)))
    return sum(totals[1:], totals[0])


def sum_over_batch(values: Array) -> Array:
    return sum_of_slices(
        lambda at, width: values[..., at : at + width], values.shape[-1]
    )


def _by_product(values: Array) -> Array:
    *shape, width = values.shape
    rows = values.reshape(math.prod(shape), width)
    return (rows @ jnp.ones(width, rows.dtype)).reshape(shape)
