"""Batch normalisation (Ioffe and Szegedy 2015), as a neuron of one unit and one edge.

The compiler puts one after each normalised unit. With the running mean and variance it is
an affine map like any other. `on_batch` fills those two fields from the batch, and carries
the chain rule on through the partial derivatives by them.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from numbers import Real
from typing import Literal, TypeGuard

import equinox as eqx
from jax import lax
from jaxtyping import Array

from ._base import AbstractEdgewiseNeuron, Parameter, Partials, PerEdge, PerUnit

NORM_STARTS = frozendict(scale=1.0, shift=0.0, mean=0.0, variance=1.0)
"""The numbers that each normalised unit has, in order, with their first values."""
STATISTICS = "mean", "variance"


@dataclass(frozen=True)
class Norm:
    """How a node is normalised."""

    position: Literal["after", "before"]
    momentum: float | None
    """`None` in a nested network in inference mode, which never looks at the batch."""
    eps: float

    def __post_init__(self) -> None:
        if self.position not in ("after", "before"):
            raise ValueError(
                '`position` must be "after" or "before" the transfer function, but got '
                f"{self.position!r}."
            )
        if self.momentum is not None:
            self._keep("momentum", "from 0 to 1", lambda own: 0 <= own <= 1)
        self._keep("eps", "above 0", lambda own: 0 < own < math.inf)

    def _keep(self, name: str, rule: str, holds: Callable[[float], bool]) -> None:
        value = getattr(self, name)
        if not isinstance(value, Real) or not holds(float(value)):
            raise ValueError(f"`{name}` must be a number {rule}, but got {value!r}.")
        object.__setattr__(self, name, float(value))


class BatchNorm(AbstractEdgewiseNeuron):
    """`transfer(scale * (x - mean) / sqrt(variance + eps) + shift)`."""

    momentum: float | None = eqx.field(static=True)
    eps: float = eqx.field(static=True)
    transfer: Callable
    scale: Parameter = None
    shift: Parameter = None
    mean: Parameter = None
    variance: Parameter = None
    size: int = eqx.field(static=True, default=1)
    reduction: str = eqx.field(static=True, default="sum")

    def term(self, x: Array) -> Array:
        gain = self.scale * lax.rsqrt(self.variance + self.eps)
        return gain * (x - self.mean) + self.shift

    def term_partials(self, x: Array) -> Partials:
        root = lax.rsqrt(self.variance + self.eps)
        gain, centred = self.scale * root, x - self.mean
        return gain, {
            "scale": root * centred,
            "shift": 1.0,
            "mean": -gain,
            "variance": -0.5 * gain * root * root * centred,
        }

    def parameters(self) -> dict[str, PerEdge | PerUnit]:
        return {
            name: PerEdge(lambda draw, start=start: start)
            for name, start in NORM_STARTS.items()
        }


def takes_batch(neuron: object) -> TypeGuard[BatchNorm]:
    return isinstance(neuron, BatchNorm) and neuron.momentum is not None
