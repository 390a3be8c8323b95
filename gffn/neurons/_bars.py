"""Units that add up one Gaussian for each input."""

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from ._base import AbstractEdgewiseNeuron, Parameter, Partials, PerEdge, PerUnit
from ._samples import Samples, scatter, spread
from ._saturation import GAUSSIAN_REACH, bounded, bounded_exp


class GaussianBars(AbstractEdgewiseNeuron):
    """The sum over inputs of `weight * exp(-(x - centre)^2 / (2 s^2))`.

    The width is `s = exp(log_width)`. All three parameters have shape
    `[size, fan_in]`; in the flat vector each unit has them in this order.
    """

    size: int = eqx.field(static=True, default=1)
    weight: Parameter = eqx.field(default=None, kw_only=True)
    centre: Parameter = eqx.field(default=None, kw_only=True)
    log_width: Parameter = eqx.field(default=None, kw_only=True)
    reduction = "sum"

    def _scaled(self, x: Array) -> tuple[Array, Array]:
        """u = (x - centre) / s, and 1 / s."""
        sharpness = bounded_exp(-self.log_width)
        return bounded((x - self.centre) * sharpness, GAUSSIAN_REACH), sharpness

    def term(self, x: Array) -> Array:
        u, _ = self._scaled(x)
        return self.weight * jnp.exp(-u * u / 2)

    def term_partials(self, x: Array) -> Partials:
        u, sharpness = self._scaled(x)
        bump = jnp.exp(-u * u / 2)
        by_u = -self.weight * u * bump
        return by_u * sharpness, {
            "weight": bump,
            "centre": -by_u * sharpness,
            "log_width": -by_u * u,
        }

    def parameters(self) -> dict[str, PerEdge | PerUnit]:
        return {
            "weight": PerEdge(lambda draw: 2 * draw.noise / draw.fan_in**0.5),
            "centre": PerEdge(lambda draw: draw.rest + draw.noise),
            "log_width": PerEdge(lambda draw: 0.0),
        }

    def adapt(self, x: Samples, rng: np.random.Generator) -> dict[str, np.ndarray]:
        width = spread(x) / self.size**0.5
        return {"centre": scatter(x, self.size, rng), "log_width": np.log(width)}
