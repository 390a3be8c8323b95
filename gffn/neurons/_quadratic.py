"""Units whose argument is a quadratic form of their inputs."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import jax.random as jr
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Float, PRNGKeyArray

from ._base import (
    AbstractEdgewiseNeuron,
    AbstractGeneralNeuron,
    Parameter,
    Partials,
    PerEdge,
    PerUnit,
    check_size,
)
from ._perceptron import summed_weight
from ._reindex import OldPlaces, follow, follow_triangle
from ._samples import Samples, scatter, standardising_weights
from ._transfers import TransferLike, as_transfer, start_of


def _linear_start(
    weight: np.ndarray, x: Samples, rng: np.random.Generator
) -> dict[str, np.ndarray]:
    weight = standardising_weights(weight, x)
    bias = -(weight * scatter(x, len(weight), rng)).sum(1)
    return {"quadratic": np.zeros(()), "weight": weight, "bias": bias}


class DiagonalQuadratic(AbstractEdgewiseNeuron):
    """`transfer(quadratic . x^2 + weight . x + bias)`, for `size` units.

    `quadratic` and `weight` have shape `[size, fan_in]`, and `bias` `[size]`. In the
    flat vector each unit has them in this order. A new unit is a perceptron.
    """

    size: int = eqx.field(static=True)
    transfer: Callable
    quadratic: Parameter
    weight: Parameter
    bias: Parameter
    reduction = "sum"

    def __init__(
        self,
        size: int = 1,
        transfer: TransferLike = "tanh",
        *,
        quadratic: Parameter = None,
        weight: Parameter = None,
        bias: Parameter = None,
    ):
        self.size = size
        self.transfer = as_transfer(transfer)
        self.quadratic = quadratic
        self.weight = weight
        self.bias = bias

    def term(self, x: Array) -> Array:
        return (self.quadratic * x + self.weight) * x

    def term_partials(self, x: Array) -> Partials:
        return 2 * self.quadratic * x + self.weight, {"quadratic": x * x, "weight": x}

    def combine(self, total: Array, fan_in: Array) -> Array:
        return total + self.bias

    def combine_partials(self, total: Array, fan_in: Array) -> Partials:
        return 1.0, {"bias": 1.0}

    def parameters(self) -> dict[str, PerEdge | PerUnit]:
        return {
            "quadratic": PerEdge(lambda draw: 0.0),
            "weight": PerEdge(lambda draw: summed_weight(self.transfer, draw)),
            "bias": PerUnit(lambda d: start_of(self.transfer, d.deep).point - d.rest),
        }

    def resting_output(self, deep: bool) -> float:
        return start_of(self.transfer, deep).output

    def adapt(self, x: Samples, rng: np.random.Generator) -> dict[str, np.ndarray]:
        return _linear_start(self.weight, x, rng)


class Quadratic(AbstractGeneralNeuron):
    """`transfer(x' Q x + weight . x + bias)` with `Q` symmetric, for `size` units.

    `quadratic` holds the upper triangle of each `Q` row by row, in shape
    `[size, fan_in (fan_in + 1) / 2]`, and `matrix()` gives `Q` itself. `weight` has
    shape `[size, fan_in]` and `bias` `[size]`. The flat vector has the three arrays in
    this order. A new unit is a perceptron. See also `DiagonalQuadratic`.
    """

    size: int = eqx.field(static=True)
    transfer: Callable
    quadratic: Parameter
    weight: Parameter
    bias: Parameter

    def __init__(
        self,
        size: int = 1,
        transfer: TransferLike = "tanh",
        *,
        quadratic: Parameter = None,
        weight: Parameter = None,
        bias: Parameter = None,
    ):
        check_size(size)
        self.size = size
        self.transfer = as_transfer(transfer)
        self.quadratic = quadratic
        self.weight = weight
        self.bias = bias

    def init(
        self, fan_in: int, dtype: DTypeLike, key: PRNGKeyArray
    ) -> dict[str, Array]:
        weight = jr.normal(key, (self.size, fan_in), dtype) / max(fan_in, 1) ** 0.5
        return {
            "quadratic": jnp.zeros((self.size, fan_in * (fan_in + 1) // 2), dtype),
            "weight": weight,
            "bias": jnp.zeros(self.size, dtype),
        }

    def reindex(self, old: OldPlaces) -> dict[str, np.ndarray]:
        return {
            "quadratic": follow_triangle(self.quadratic, self.weight.shape[1], old, 0),
            "weight": follow(self.weight, old),
        }

    def matrix(self) -> Float[Array, "size fan_in fan_in"]:
        """The symmetric matrix `Q` of each unit."""
        fan_in = self.weight.shape[1]
        rows, columns = np.triu_indices(fan_in)
        entry = np.empty((fan_in, fan_in), np.int32)
        entry[rows, columns] = entry[columns, rows] = np.arange(len(rows))
        return self.quadratic[:, entry]

    def _times(self, x: Array) -> Float[Array, "size fan_in batch"]:
        return jnp.tensordot(self.matrix(), x.T, 1)

    def value(self, x: Array) -> Array:
        form = (self._times(x) * x.T[None]).sum(1)
        return (form + self.weight @ x.T + self.bias[:, None]).T

    def jvp(self, x: Array, self_dot: Any, x_dot: Array) -> Array:
        # The value is linear in the parameters, and its gradient in x is 2 Q x + w.
        by_x = 2 * self._times(x) + self.weight[..., None]
        return self_dot.value(x) + (by_x * x_dot.T[None]).sum(1).T

    def vjp(self, x: Array, y_bar: Array) -> tuple[dict[str, Array], Array]:
        weighted = y_bar.T[:, None] * x.T[None]
        rows, columns = np.triu_indices(x.shape[1])
        # An entry off the diagonal stands twice in Q.
        times = jnp.asarray(np.where(rows == columns, 1, 2)[None], x.dtype)
        bars = {
            "quadratic": jnp.tensordot(weighted, x, 1)[:, rows, columns] * times,
            "weight": y_bar.T @ x,
            "bias": y_bar.sum(0),
        }
        x_bar = 2 * (self._times(x) * y_bar.T[:, None]).sum(0).T
        return bars, x_bar + y_bar @ self.weight

    def adapt(self, x: Samples, rng: np.random.Generator) -> dict[str, np.ndarray]:
        return _linear_start(self.weight, x, rng)
