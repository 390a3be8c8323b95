"""Neurons without parameters."""

import math
from collections.abc import Sequence
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from ..graph import check_limit
from ._base import AbstractGeneralNeuron, AbstractRoutingNeuron, Shape
from ._module import evolve
from ._reductions import product_of_others
from ._reindex import OldPlaces


def _fan_in(input_shapes: tuple[Shape, ...]) -> int:
    if not input_shapes:
        raise ValueError("It needs at least one predecessor.")
    return sum(map(math.prod, input_shapes))


def _broadcast(input_shapes: tuple[Shape, ...]) -> Shape:
    distinct = [*dict.fromkeys(input_shapes)]
    try:
        return jnp.broadcast_shapes(*distinct)
    except ValueError:
        shapes = ", ".join(map(str, distinct))
        raise ValueError(
            f"Its predecessors' shapes do not broadcast together: {shapes}."
        ) from None


def _aligned(input_shapes: tuple[Shape, ...]) -> np.ndarray:
    """For each unit of the broadcast result, its position in each predecessor."""
    shape = _broadcast(input_shapes)
    check_limit("units", math.prod(shape))
    check_limit("connections between units", math.prod(shape) * len(input_shapes))
    ends = np.cumsum([*map(math.prod, input_shapes)])
    pieces = np.split(np.arange(_fan_in(input_shapes)), ends[:-1])
    pieces = [p.reshape(own) for p, own in zip(pieces, input_shapes, strict=True)]
    return np.stack([np.broadcast_to(p, shape) for p in pieces], -1)


class Add(AbstractRoutingNeuron):
    """The elementwise sum of the predecessors' outputs, which must broadcast."""

    def routes(self, input_shapes: tuple[Shape, ...]) -> np.ndarray:
        return _aligned(input_shapes)


class Concatenate(AbstractRoutingNeuron):
    """The predecessors' outputs joined along their first axis.

    Outputs whose other axes differ are flattened first.
    """

    def routes(self, input_shapes: tuple[Shape, ...]) -> np.ndarray:
        positions = np.arange(_fan_in(input_shapes))
        others = {shape[1:] for shape in input_shapes}
        return positions.reshape(-1, *(others.pop() if len(others) == 1 else ()), 1)


class Select(AbstractRoutingNeuron):
    """`x[indices]`, where `x` is the predecessors' outputs flattened and joined.

    When an edit shifts these inputs, the indices follow them.
    """

    indices: tuple[int, ...] = eqx.field(static=True)
    shape: Shape = eqx.field(static=True, repr=False)

    def __init__(self, indices: int | Sequence[int] | np.ndarray):
        array = np.atleast_1d(indices)
        if not array.size or array.dtype.kind not in "iu":
            raise ValueError(f"`Select` takes a list of integers, but got {indices!r}.")
        self.indices, self.shape = tuple(array.ravel().tolist()), array.shape

    def routes(self, input_shapes: tuple[Shape, ...]) -> np.ndarray:
        fan_in, indices = _fan_in(input_shapes), np.array(self.indices)
        outside = indices[(indices < -fan_in) | (indices >= fan_in)]
        if len(outside):
            raise ValueError(f"It selects index {outside[0]} of only {fan_in} inputs.")
        return indices.reshape(*self.shape, 1) % fan_in

    def following(self, old: OldPlaces, old_fan_in: int) -> Self:
        new = np.full(old_fan_in, -1)
        new[old[old >= 0]] = np.flatnonzero(old >= 0)
        indices = new[[*self.indices]]
        if (indices < 0).any():
            raise ValueError(
                f"It selects index {self.indices[np.argmin(indices)]}, which this edit "
                "removes. First give it another `Select` with `with_neuron`."
            )
        return evolve(self, indices=tuple(indices.tolist()))


class Multiply(AbstractGeneralNeuron):
    """The elementwise product of the predecessors' outputs, which must broadcast."""

    input_shapes: tuple[Shape, ...] = eqx.field(static=True, default=(), repr=False)

    def connect(self, input_shapes: tuple[Shape, ...]) -> Self:
        return evolve(self, input_shapes=input_shapes)

    def reindex(self, old: OldPlaces) -> dict[str, np.ndarray]:
        return {}  # it holds no positions

    def _factors(self, x: Array) -> Array:
        """The inputs as `[*shape, predecessors, batch]`."""
        return x.T[_aligned(self.input_shapes)]

    def value(self, x: Array) -> Array:
        return jnp.moveaxis(self._factors(x).prod(-2), -1, 0)

    def jvp(self, x: Array, self_dot: Any, x_dot: Array) -> Array:
        y_dot = (product_of_others(self._factors(x)) * self._factors(x_dot)).sum(-2)
        return jnp.moveaxis(y_dot, -1, 0)

    def vjp(self, x: Array, y_bar: Array) -> tuple[dict[str, Array], Array]:
        y_bar = jnp.moveaxis(y_bar, 0, -1)[..., None, :]
        shares = product_of_others(self._factors(x)) * y_bar
        x_bar = jnp.zeros_like(x.T).at[_aligned(self.input_shapes)].add(shares)
        return {}, x_bar.T


class Softmax(AbstractGeneralNeuron):
    """`exp(x) / sum(exp(x))` over the predecessors' outputs, flattened and joined."""

    def reindex(self, old: OldPlaces) -> dict[str, np.ndarray]:
        return {}  # it holds no positions

    def value(self, x: Array) -> Array:
        return jax.nn.softmax(x, axis=1)

    def jvp(self, x: Array, self_dot: Any, x_dot: Array) -> Array:
        y = self.value(x)
        return y * (x_dot - (y * x_dot).sum(1, keepdims=True))

    def vjp(self, x: Array, y_bar: Array) -> tuple[dict[str, Array], Array]:
        # The Jacobian diag(y) - y y' is symmetric.
        return {}, self.jvp(x, self, y_bar)
