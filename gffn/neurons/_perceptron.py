"""The weighted sum, and its variants with other reductions."""

import math
from collections.abc import Callable

import equinox as eqx
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array

from ._base import (
    AbstractEdgewiseNeuron,
    Draw,
    Parameter,
    Partials,
    PerEdge,
    PerUnit,
)
from ._samples import Samples, spread, standardising_weights
from ._transfers import TransferLike, as_transfer, start_of


def summed_weight(transfer: Callable, draw: Draw) -> Array:
    """Weights whose sum over a unit's inputs has the spread that `transfer` wants."""
    return start_of(transfer, draw.deep).gain * draw.noise / draw.fan_in**0.5


class Perceptron(AbstractEdgewiseNeuron):
    """`transfer(weight @ x + bias)`, for `size` units.

    In the flat vector each unit has its weights, in predecessor order, then its bias.

    **Arguments:**

    - `size`: the number of units.
    - `transfer`: a name, any JAX callable, or a list with one of these for each unit.
    - `reduction`: what takes the place of the sum over `weight * x`: `"sum"`,
      `"mean"`, `"product"`, `"max"`, `"min"`, `"maxabs"` or `"median"`.
    - `weight`, `bias`: parameters to keep, of shapes `[size, fan_in]` and `[size]`.

    >>> unit = Perceptron(1, "relu", weight=np.array([[1.0, 2.0]]), bias=np.ones(1))
    >>> unit(np.array([3.0, 4.0])).tolist()
    [12.0]
    """

    size: int = eqx.field(static=True)
    transfer: Callable
    reduction: str = eqx.field(static=True)
    weight: Parameter
    bias: Parameter

    def __init__(
        self,
        size: int = 1,
        transfer: TransferLike = "tanh",
        *,
        reduction: str = "sum",
        weight: Parameter = None,
        bias: Parameter = None,
    ):
        self.size = size
        self.transfer = as_transfer(transfer)
        self.reduction = reduction
        self.weight = weight
        self.bias = bias

    def term(self, x: Array) -> Array:
        return self.weight * x

    def term_partials(self, x: Array) -> Partials:
        return self.weight, {"weight": x}

    def combine(self, total: Array, fan_in: Array) -> Array:
        return total + self.bias

    def combine_partials(self, total: Array, fan_in: Array) -> Partials:
        return 1.0, {"bias": 1.0}

    def linear_field(self) -> str:
        return "weight"

    def parameters(self) -> dict[str, PerEdge | PerUnit]:
        return {"weight": PerEdge(self._new_weight), "bias": PerUnit(self._new_bias)}

    def _new_weight(self, draw: Draw) -> Array:
        if self.reduction == "product":  # one small factor would silence all the rest
            return (2 * (draw.noise > 0) - 1) * math.e ** (0.1 * draw.noise)
        # A mean divides by the fan-in, and the other reductions pick a single term.
        power = {"sum": 0.0, "mean": 1.0}.get(self.reduction, 0.5)
        weight = summed_weight(self.transfer, draw)
        return weight * draw.fan_in**power if power else weight

    def _new_bias(self, draw: Draw) -> ArrayLike:
        shift = {"sum": draw.rest, "mean": draw.rest / draw.fan_in}
        return start_of(self.transfer, draw.deep).point - shift.get(self.reduction, 0.0)

    def resting_output(self, deep: bool) -> float:
        return start_of(self.transfer, deep).output

    def adapt(self, x: Samples, rng: np.random.Generator) -> dict[str, np.ndarray]:
        if self.reduction not in ("sum", "mean"):
            return {"weight": self.weight / spread(x)}
        weight = standardising_weights(self.weight, x)
        # Each unit's hyperplane passes through an example.
        bias = -(weight * x[rng.integers(len(x), size=self.size)]).sum(1)
        scale = x.shape[1] if self.reduction == "mean" else 1
        return {"weight": weight * scale, "bias": bias}
