"""A rule's fields, whose own axes follow the batch's, and its partial derivatives."""

from collections.abc import Mapping

import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array

from ...compiler import Family
from ...neurons import AbstractEdgewiseNeuron, Band, Shape, evolve, is_band, written_out


def holding(
    family: Family, fields: Mapping[str, Array], axis: int
) -> AbstractEdgewiseNeuron:
    """The neuron with these fields, each given an axis for the batch."""
    return evolve(
        family.neuron, **{k: jnp.expand_dims(v, axis) for k, v in fields.items()}
    )


def along(dot: Array, partial: ArrayLike | Band, shape: Shape) -> Array:
    """The tangent that a field's tangent causes."""
    dot = jnp.expand_dims(dot, -1 - len(shape))
    if is_band(partial, shape):
        return partial.dot(dot)
    return (dot * partial).sum(tuple(range(-len(shape), 0)))


def owed(bar: Array, partial: ArrayLike | Band, shape: Shape) -> Array:
    """A field's cotangent, summed over the batch."""
    shares = bar.reshape(*bar.shape, *[1] * len(shape)) * written_out(partial, shape)
    return jnp.broadcast_to(shares, (*shares.shape[: bar.ndim], *shape)).sum(
        bar.ndim - 1
    )
