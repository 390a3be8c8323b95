"""The wavelet units of Zhang and Benveniste, with and without a rotation."""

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
from ._reductions import product_of_others
from ._reindex import OldPlaces, follow, follow_triangle
from ._samples import Samples, reach, scatter, spread
from ._saturation import GAUSSIAN_REACH, bounded, bounded_exp


def _check_mother(mother: str) -> None:
    if mother not in ("product", "mexican_hat"):
        raise ValueError(
            f"`mother` must be 'product' or 'mexican_hat', but got {mother!r}."
        )


def _factor(u: Array) -> tuple[Array, Array]:
    """-u exp(-u^2 / 2), and its derivative."""
    bump = jnp.exp(-u * u / 2)
    return -u * bump, (u * u - 1) * bump


def _hat(q: Array, fan_in: Array | int) -> tuple[Array, Array]:
    """(n - q) exp(-q / 2) at the squared norm q, and its derivative in q."""
    bump = jnp.exp(-q / 2)
    return (fan_in - q) * bump, (q - fan_in - 2) / 2 * bump


def _log_dilation(mother: str, fan_in: Array | int) -> Any:
    # The product's factors peak at |u| = 1 each, and the hat fades beyond |u| = 1.
    return -np.log(fan_in) / 2 * (mother == "mexican_hat")


def _cover(
    size: int, mother: str, x: Samples, rng: np.random.Generator
) -> dict[str, np.ndarray]:
    fan_in = x.shape[1]
    # A wavelet has mean 0, so it takes a wider one to make up a smooth function.
    width = spread(x) * reach(size, fan_in, overlap=6)
    if mother == "product":
        width = width / fan_in**0.5
    return {"translation": scatter(x, size, rng), "log_dilation": -np.log(width)}


class Wavelet(AbstractEdgewiseNeuron):
    """`psi(u)` with `u = exp(log_dilation) * (x - translation)`, for `size` units.

    With `mother="product"`, psi is the product over inputs of -u exp(-u^2 / 2). With
    `"mexican_hat"` it is (fan_in - |u|^2) exp(-|u|^2 / 2). Both parameters have shape
    `[size, fan_in]`; in the flat vector each unit has its translations and then its
    log-dilations. See also `RotatedWavelet`.
    """

    size: int = eqx.field(static=True)
    mother: str = eqx.field(static=True)
    reduction: str = eqx.field(static=True, repr=False)
    translation: Parameter
    log_dilation: Parameter

    def __init__(
        self,
        size: int = 1,
        mother: str = "product",
        *,
        translation: Parameter = None,
        log_dilation: Parameter = None,
    ):
        _check_mother(mother)
        self.size = size
        self.mother = mother
        self.reduction = "product" if mother == "product" else "sum"
        self.translation = translation
        self.log_dilation = log_dilation

    def _coordinates(self, x: Array) -> tuple[Array, Array]:
        """The dilation, and u."""
        dilation = bounded_exp(self.log_dilation)
        return dilation, bounded(dilation * (x - self.translation), GAUSSIAN_REACH)

    def term(self, x: Array) -> Array:
        _, u = self._coordinates(x)
        return _factor(u)[0] if self.mother == "product" else u * u

    def term_partials(self, x: Array) -> Partials:
        dilation, u = self._coordinates(x)
        by_u = _factor(u)[1] if self.mother == "product" else 2 * u
        by_x = by_u * dilation
        return by_x, {"translation": -by_x, "log_dilation": by_u * u}

    def combine(self, total: Array, fan_in: Array) -> Array:
        return total if self.mother == "product" else _hat(total, fan_in)[0]

    def combine_partials(self, total: Array, fan_in: Array) -> Partials:
        return 1.0 if self.mother == "product" else _hat(total, fan_in)[1], {}

    def parameters(self) -> dict[str, PerEdge | PerUnit]:
        return {
            "translation": PerEdge(lambda draw: draw.rest + draw.noise),
            "log_dilation": PerEdge(lambda d: _log_dilation(self.mother, d.fan_in)),
        }

    def adapt(self, x: Samples, rng: np.random.Generator) -> dict[str, np.ndarray]:
        return _cover(self.size, self.mother, x, rng)


class RotatedWavelet(AbstractGeneralNeuron):
    """`psi(D R (x - translation))`: a `Wavelet` whose axes turn.

    `D` is the diagonal matrix of `exp(log_dilation)`. `R = (I + K)^-1 (I - K)` is the
    Cayley transform of an antisymmetric `K`, so it is a rotation whatever the
    parameters; `rotation()` gives it. `skew` holds the entries of `K` above the
    diagonal, row by row, in shape `[size, fan_in (fan_in - 1) / 2]`. The flat vector
    has `translation`, `log_dilation` and `skew` in this order.
    """

    size: int = eqx.field(static=True, default=1)
    mother: str = eqx.field(static=True, default="product")
    translation: Parameter = eqx.field(default=None, kw_only=True)
    log_dilation: Parameter = eqx.field(default=None, kw_only=True)
    skew: Parameter = eqx.field(default=None, kw_only=True)

    def __check_init__(self) -> None:
        check_size(self.size)
        _check_mother(self.mother)

    def init(
        self, fan_in: int, dtype: DTypeLike, key: PRNGKeyArray
    ) -> dict[str, Array]:
        shape = self.size, fan_in
        log_dilation = _log_dilation(self.mother, max(fan_in, 1))
        return {
            "translation": jr.normal(key, shape, dtype),
            "log_dilation": jnp.full(shape, log_dilation, dtype),
            "skew": jnp.zeros((self.size, fan_in * (fan_in - 1) // 2), dtype),
        }

    def reindex(self, old: OldPlaces) -> dict[str, np.ndarray]:
        return {
            "translation": follow(self.translation, old),
            "log_dilation": follow(self.log_dilation, old),
            "skew": follow_triangle(self.skew, self.translation.shape[1], old, 1),
        }

    def _antisymmetric(self) -> Float[Array, "size fan_in fan_in"]:
        fan_in = self.translation.shape[1]
        upper = jnp.zeros((self.size, fan_in, fan_in), self.skew.dtype)
        upper = upper.at[:, *np.triu_indices(fan_in, 1)].set(self.skew)
        return upper - upper.mT

    def _cayley(self) -> tuple[Array, Array]:
        """M = (I + K)^-1 and R = 2 M - I. So dR = -2 M dK M."""
        identity = jnp.eye(self.translation.shape[1], dtype=self.skew.dtype)[None]
        inverse = jnp.linalg.inv(identity + self._antisymmetric())
        return inverse, 2 * inverse - identity

    def rotation(self) -> Float[Array, "size fan_in fan_in"]:
        """The matrix `R` of each unit."""
        return self._cayley()[1]

    def _coordinates(self, x: Array) -> tuple[Array, Array, Array]:
        """The dilations, `d = x - translation` and `u`, as `[size, fan_in, batch]`."""
        dilation = bounded_exp(self.log_dilation)[..., None]
        d = bounded(x.T[None] - self.translation[..., None])
        return dilation, d, bounded((dilation * self.rotation()) @ d, GAUSSIAN_REACH)

    def _psi(self, u: Array) -> tuple[Array, Array]:
        """psi(u) and its gradient."""
        if self.mother == "product":
            factors, slopes = _factor(u)
            return factors.prod(1), slopes * product_of_others(factors)
        value, slope = _hat((u * u).sum(1), u.shape[1])
        return value, 2 * u * slope[:, None]

    def value(self, x: Array) -> Array:
        return self._psi(self._coordinates(x)[2])[0].T

    def jvp(self, x: Array, self_dot: Any, x_dot: Array) -> Array:
        dilation, d, u = self._coordinates(x)
        inverse, rotation = self._cayley()
        rotation_dot = -2 * inverse @ self_dot._antisymmetric() @ inverse
        d_dot = x_dot.T[None] - self_dot.translation[..., None]
        u_dot = dilation * (rotation_dot @ d + rotation @ d_dot)
        u_dot = u_dot + u * self_dot.log_dilation[..., None]
        return (self._psi(u)[1] * u_dot).sum(1).T

    def vjp(self, x: Array, y_bar: Array) -> tuple[dict[str, Array], Array]:
        dilation, d, u = self._coordinates(x)
        inverse, rotation = self._cayley()
        u_bar = self._psi(u)[1] * y_bar.T[:, None]
        # With W = D R and u = W d: W_bar = u_bar d', and d_bar = W' u_bar.
        w, w_bar = dilation * rotation, u_bar @ d.mT
        d_bar = w.mT @ u_bar
        k_bar = -2 * inverse.mT @ (dilation * w_bar) @ inverse.mT
        bars = {
            "translation": -d_bar.sum(2),
            "log_dilation": (w * w_bar).sum(2),
            "skew": (k_bar - k_bar.mT)[:, *np.triu_indices(x.shape[1], 1)],
        }
        return bars, d_bar.sum(0).T

    def adapt(self, x: Samples, rng: np.random.Generator) -> dict[str, np.ndarray]:
        return _cover(self.size, self.mother, x, rng)
