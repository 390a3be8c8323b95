"""Radial basis functions, with a diagonal or a full metric."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import jax.random as jr
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, PRNGKeyArray

from ._base import (
    AbstractEdgewiseNeuron,
    AbstractGeneralNeuron,
    Parameter,
    Partials,
    PerEdge,
    PerUnit,
    check_size,
)
from ._reindex import OldPlaces, follow
from ._samples import Samples, reach, scatter, spread
from ._saturation import bounded, bounded_exp, ceiling
from ._transfers import Transfer

# Functions of the squared distance q = r^2, which unlike r is smooth at the centre.


def _gaussian(q: Array) -> Array:
    return jnp.exp(-q / 2)


def _gaussian_slope(q: Array, y: Array) -> Array:
    return -y / 2


def _multiquadric(q: Array) -> Array:
    return jnp.sqrt(1 + q)


def _multiquadric_slope(q: Array, y: Array) -> Array:
    return 0.5 / y


def _inverse(q: Array) -> Array:
    return 1 / jnp.sqrt(1 + q)


def _inverse_slope(q: Array, y: Array) -> Array:
    return -(y**3) / 2


def _log_or_zero(q: Array) -> Array:
    return jnp.log(jnp.where(q == 0, 1, q))


def _thin_plate(q: Array) -> Array:
    return q * _log_or_zero(q) / 2


def _thin_plate_slope(q: Array, y: Array) -> Array:
    # It is infinite at the centre, but there it multiplies x - centre = 0 and the true
    # derivative is 0, so any finite value is right.
    return (1 + _log_or_zero(q)) / 2


RADIAL = {
    name: Transfer(f"radial {name}", function, slope)
    for name, function, slope in [
        ("gaussian", _gaussian, _gaussian_slope),
        ("multiquadric", _multiquadric, _multiquadric_slope),
        ("inverse_multiquadric", _inverse, _inverse_slope),
        ("thin_plate", _thin_plate, _thin_plate_slope),
    ]
}


def _as_radial(function: str | Callable) -> Callable:
    if callable(function):
        return function
    name = str(function).lower().replace("-", "_").replace(" ", "_")
    if name not in RADIAL:
        raise ValueError(
            f"Unknown radial function {function!r}. Choose from {', '.join(RADIAL)}, "
            "or pass a JAX function of the squared distance."
        )
    return RADIAL[name]


class RBF(AbstractEdgewiseNeuron):
    """`function(r)` with `r = |(x - centre) / exp(log_width)|`, for `size` units.

    In the flat vector each unit has its centre and then its log-widths.

    **Arguments:**

    - `size`: the number of units.
    - `function`: `"gaussian"` for exp(-r^2 / 2), `"multiquadric"` for sqrt(1 + r^2),
      `"inverse_multiquadric"` for its reciprocal, `"thin_plate"` for r^2 log r, or any
      JAX function of r^2.
    - `width`: `"unit"` for one width per unit, or `"input"` for one per input.
    - `centre`, `log_width`: parameters to keep. `centre` has shape `[size, fan_in]`,
      and `log_width` `[size]` or `[size, fan_in]`.
    """

    size: int = eqx.field(static=True)
    transfer: Callable
    width: str = eqx.field(static=True)
    centre: Parameter
    log_width: Parameter
    reduction = "sum"

    def __init__(
        self,
        size: int = 1,
        function: str | Callable = "gaussian",
        *,
        width: str = "unit",
        centre: Parameter = None,
        log_width: Parameter = None,
    ):
        if width not in ("unit", "input"):
            raise ValueError(f"`width` must be 'unit' or 'input', but got {width!r}.")
        self.size = size
        self.transfer = _as_radial(function)
        self.width = width
        self.centre = centre
        self.log_width = log_width

    def _sharpness(self) -> Array:
        return bounded_exp(-self.log_width)

    def _offset(self, x: Array) -> Array:
        d = x - self.centre
        return bounded(d * self._sharpness() if self.width == "input" else d)

    def term(self, x: Array) -> Array:
        return self._offset(x) ** 2

    def term_partials(self, x: Array) -> Partials:
        u = self._offset(x)
        if self.width == "unit":
            return 2 * u, {"centre": -2 * u}
        by_x = 2 * u * self._sharpness()
        return by_x, {"centre": -by_x, "log_width": -2 * u * u}

    def combine(self, total: Array, fan_in: Array) -> Array:
        if self.width == "input":
            return total
        return bounded(total * self._sharpness() ** 2, ceiling(total))

    def combine_partials(self, total: Array, fan_in: Array) -> Partials:
        if self.width == "input":
            return 1.0, {}
        q = self.combine(total, fan_in)
        by_total = jnp.where(q >= ceiling(q), 0, self._sharpness() ** 2)
        return by_total, {"log_width": -2 * q}

    def parameters(self) -> dict[str, PerEdge | PerUnit]:
        # Squared distances grow with the fan-in, and so must the squared width.
        scope = PerUnit if self.width == "unit" else PerEdge
        return {
            "centre": PerEdge(lambda draw: draw.rest + draw.noise),
            "log_width": scope(lambda draw: np.log(draw.fan_in) / 2),
        }

    def adapt(self, x: Samples, rng: np.random.Generator) -> dict[str, Any]:
        width = spread(x) * reach(self.size, x.shape[1])
        if self.width == "unit":
            width = np.sqrt(np.mean(width**2))
        return {"centre": scatter(x, self.size, rng), "log_width": np.log(width)}


class HyperBF(AbstractGeneralNeuron):
    """`function(r)` with `r = |factor @ (x - centre)|`: an RBF with a full metric.

    Each unit's metric `factor.T @ factor` is positive semi-definite whatever the
    parameters. `centre` has shape `[size, fan_in]` and `factor`
    `[size, fan_in, fan_in]`; the flat vector has all centres and then all factors.
    `function` is as for `RBF`.
    """

    size: int = eqx.field(static=True)
    transfer: Callable
    centre: Parameter
    factor: Parameter

    def __init__(
        self,
        size: int = 1,
        function: str | Callable = "gaussian",
        *,
        centre: Parameter = None,
        factor: Parameter = None,
    ):
        check_size(size)
        self.size = size
        self.transfer = _as_radial(function)
        self.centre = centre
        self.factor = factor

    def init(
        self, fan_in: int, dtype: DTypeLike, key: PRNGKeyArray
    ) -> dict[str, Array]:
        factor = jnp.eye(fan_in, dtype=dtype) / max(fan_in, 1) ** 0.5
        return {
            "centre": jr.normal(key, (self.size, fan_in), dtype),
            "factor": jnp.tile(factor, (self.size, 1, 1)),
        }

    def reindex(self, old: OldPlaces) -> dict[str, np.ndarray]:
        return {
            "centre": follow(self.centre, old),
            "factor": follow(self.factor, old, 2),
        }

    def _offsets(self, x: Array) -> tuple[Array, Array]:
        """`d = x - centre` and `v = factor @ d`, each `[size, fan_in, batch]`."""
        d = bounded(x.T[None] - self.centre[..., None])
        return d, bounded(self.factor @ d)

    def value(self, x: Array) -> Array:
        _, v = self._offsets(x)
        return (v * v).sum(1).T

    def jvp(self, x: Array, self_dot: Any, x_dot: Array) -> Array:
        d, v = self._offsets(x)
        d_dot = x_dot.T[None] - self_dot.centre[..., None]
        return 2 * (v * (self_dot.factor @ d + self.factor @ d_dot)).sum(1).T

    def vjp(self, x: Array, y_bar: Array) -> tuple[dict[str, Array], Array]:
        d, v = self._offsets(x)
        v_bar = 2 * v * y_bar.T[:, None]
        d_bar = self.factor.mT @ v_bar
        return {"centre": -d_bar.sum(2), "factor": v_bar @ d.mT}, d_bar.sum(0).T

    def adapt(self, x: Samples, rng: np.random.Generator) -> dict[str, Any]:
        factor = np.diag(1 / (spread(x) * reach(self.size, x.shape[1])))
        return {"centre": scatter(x, self.size, rng), "factor": factor}
