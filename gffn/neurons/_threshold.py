"""The perceptron with a threshold on every input."""

from collections.abc import Callable

import equinox as eqx
import numpy as np
from jaxtyping import Array

from ._base import (
    AbstractEdgewiseNeuron,
    Draw,
    Parameter,
    Partials,
    PerEdge,
    PerUnit,
)
from ._perceptron import summed_weight
from ._samples import Samples, scatter, standardising_weights
from ._transfers import TransferLike, as_transfer, start_of


class VectorThreshold(AbstractEdgewiseNeuron):
    """`transfer(weight . (x - threshold))`, for `size` units.

    `weight` and `threshold` have shape `[size, fan_in]`. In the flat vector each unit
    has its weights and then its thresholds.
    """

    size: int = eqx.field(static=True)
    transfer: Callable
    weight: Parameter
    threshold: Parameter
    reduction = "sum"

    def __init__(
        self,
        size: int = 1,
        transfer: TransferLike = "tanh",
        *,
        weight: Parameter = None,
        threshold: Parameter = None,
    ):
        self.size = size
        self.transfer = as_transfer(transfer)
        self.weight = weight
        self.threshold = threshold

    def term(self, x: Array) -> Array:
        return self.weight * (x - self.threshold)

    def term_partials(self, x: Array) -> Partials:
        return self.weight, {"weight": x - self.threshold, "threshold": -self.weight}

    def parameters(self) -> dict[str, PerEdge | PerUnit]:
        def weight(draw: Draw) -> Array:
            # Without a bias, a unit cannot move to where a deep network would want it.
            return summed_weight(self.transfer, draw._replace(deep=False))

        def threshold(draw: Draw) -> Array:
            return draw.rest + (0.0 if draw.deep else 0.5) * draw.noise

        return {"weight": PerEdge(weight), "threshold": PerEdge(threshold)}

    def resting_output(self, deep: bool) -> float:
        return start_of(self.transfer, False).output

    def adapt(self, x: Samples, rng: np.random.Generator) -> dict[str, np.ndarray]:
        return {
            "weight": standardising_weights(self.weight, x),
            "threshold": scatter(x, self.size, rng),
        }
