"""A long vector of which only a few successive entries are not zero."""

from functools import partial
from typing import Any, NamedTuple, TypeIs

import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike
from jaxtyping import Array, Float


class Band(NamedTuple):
    """`values` at the places from `start` on, and zeros elsewhere.

    As the partial derivative by a `PerEdge` field with one axis, it lets an edge read
    and update only those entries. They must all lie within the field.
    """

    start: Any
    """Integers. They and each of the values are arrays that broadcast together."""
    values: tuple[Any, ...]

    def dot(self, field: Float[Array, "... length"]) -> Float[Array, "..."]:
        """The inner product with the field's last axis."""
        cut = partial(
            lax.dynamic_slice_in_dim,
            slice_size=len(self.values),
            allow_negative_indices=False,
        )
        near = jnp.vectorize(cut, signature="(k),()->(n)")(field, self.start)
        first, *others = (near[..., i] * value for i, value in enumerate(self.values))
        return sum(others, first)

    def dense(self, length: int, axis: int = -1) -> Array:
        """The vector written out, along a new axis."""
        start, *values = (
            jnp.expand_dims(array, axis)
            for array in jnp.broadcast_arrays(self.start, *self.values)
        )
        shape = [*start.shape]
        shape[axis] = length
        place = lax.broadcasted_iota(start.dtype, shape, axis % len(shape)) - start
        dense = jnp.zeros(shape, values[0].dtype)
        for i, value in enumerate(values):
            dense = lax.select(place == i, jnp.broadcast_to(value, shape), dense)
        return dense


def is_band(partial: object, shape: tuple[int, ...]) -> TypeIs[Band]:
    """Whether a partial derivative by a field of this shape is one. It must fit."""
    if not isinstance(partial, Band):
        return False
    if len(shape) != 1 or not 0 < len(partial.values) <= shape[0]:
        raise ValueError(
            f"A `Band` of {len(partial.values)} values needs a field with one axis that "
            f"is at least as long, but the field's `shape` is {shape}."
        )
    return True


def written_out(partial: ArrayLike | Band, shape: tuple[int, ...]) -> ArrayLike:
    """A partial derivative by a field of this shape, as an array."""
    return partial.dense(*shape) if is_band(partial, shape) else partial
