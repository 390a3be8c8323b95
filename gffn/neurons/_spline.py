"""Edges that are B-splines: the units of Kolmogorov-Arnold networks (Liu et al. 2024)."""

import math
from collections.abc import Sequence
from functools import cache
from typing import Any, Self

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float
lazy from scipy.interpolate import BSpline, make_lsq_spline

from ._band import Band
from ._base import (
    AbstractEdgewiseNeuron,
    Parameter,
    Partials,
    PerEdge,
    PerUnit,
    is_size,
)
from ._module import evolve
from ._samples import Samples, standardising_weights
from ._transfers import TRANSFERS

_SILU = TRANSFERS["silu"]
_HIGHEST_DEGREE = 15
# Of the data's range, on either side. Later examples reach a little further.
_MARGIN = 0.05


@cache
def _pieces(degree: int) -> tuple[np.polynomial.Polynomial, ...]:
    """The B-splines that are not zero on an interval, in terms of the place f in it.

    This is the recurrence of Cox and de Boor, for knots one apart.
    """
    f = np.polynomial.Polynomial([0.0, 1.0])
    if not degree:
        return (f**0,)
    lower = [0 * f, *_pieces(degree - 1), 0 * f]
    return tuple(
        ((f + degree - i) * lower[i] + (i + 1 - f) * lower[i + 1]) / degree
        for i in range(degree + 1)
    )


def _horner(polynomial: np.polynomial.Polynomial, f: Array) -> Array:
    """`polynomial(f)`, in the type of `f`."""
    *others, highest = polynomial.coef.tolist()
    value = jnp.full_like(f, highest)
    for coefficient in reversed(others):
        value = value * f + coefficient
    return value


def _as_span(span: Sequence[float]) -> tuple[float, float]:
    try:
        low, high = map(float, span)
    except TypeError, ValueError:
        low = high = math.nan
    if not 0 < high - low < math.inf:
        raise ValueError(
            f"`span` must be two finite numbers, the lower first, but got {span!r}."
        )
    return low, high


class Spline(AbstractEdgewiseNeuron):
    """The sum over inputs of `weight * silu(x) + coefficients @ B(x)`, for `size` units.

    B holds the `intervals + degree` B-splines on uniform knots over `span`, which go on
    for `degree` knots on either side. Beyond those only the silu is left. In the flat
    vector each unit has its weights, and then its coefficients edge by edge.

    **Arguments:**

    - `size`: the number of units.
    - `intervals`: how many polynomial pieces lie within `span`.
    - `degree`: theirs, from 0 to 15.
    - `span`: the lowest and highest input expected; see `gffn.init_from_data`.
    - `weight`, `coefficients`: parameters to keep, of shapes `[size, fan_in]` and
      `[size, fan_in, intervals + degree]`.

    >>> tent = Spline(1, 2, 1, weight=np.zeros((1, 1)), coefficients=np.eye(3)[[[1]]])
    >>> tent(np.array([0.25])).tolist()
    [0.75]
    """

    size: int = eqx.field(static=True)
    intervals: int = eqx.field(static=True)
    degree: int = eqx.field(static=True)
    span: tuple[float, float] = eqx.field(static=True)
    weight: Parameter
    coefficients: Parameter
    reduction = "sum"

    def __init__(
        self,
        size: int = 1,
        intervals: int = 5,
        degree: int = 3,
        span: Sequence[float] = (-1, 1),
        *,
        weight: Parameter = None,
        coefficients: Parameter = None,
    ):
        if not is_size(intervals):
            raise ValueError(
                f"`intervals` must be a positive integer, but got {intervals!r}."
            )
        if isinstance(degree, bool) or degree not in range(_HIGHEST_DEGREE + 1):
            raise ValueError(
                f"`degree` must be an integer from 0 to {_HIGHEST_DEGREE}, but got "
                f"{degree!r}."
            )
        self.size = size
        self.intervals = int(intervals)
        self.degree = int(degree)
        self.span = _as_span(span)
        self.weight = weight
        self.coefficients = coefficients

    def _basis(self, x: Array, order: int = 0) -> Band:
        """B(x), or its derivative of that order. At a knot it is that on the right."""
        span = jnp.asarray(self.span, x.dtype)
        low, density = span[..., 0], self.intervals / (span[..., 1] - span[..., 0])
        ends = -self.degree - 1, self.intervals + self.degree
        first, last = (jnp.asarray(end, x.dtype) for end in ends)
        place = lax.clamp(first, (x - low) * density, last)
        interval = jnp.floor(place)
        within, scale = place - interval, density**order
        pieces = [_horner(own.deriv(order), within) for own in _pieces(self.degree)]
        # Piece i belongs to B[interval + i]. Outside the span there may be no such
        # B-spline, so there the band stays put and the pieces slide out of it.
        start = jnp.clip(interval, 0, self.intervals - 1)
        shifts = range(-self.degree, self.degree + 1)
        has_slid = {shift: interval - start == shift for shift in shifts}
        values = []
        for entry in range(len(pieces)):
            value = jnp.zeros_like(place)
            for i, piece in enumerate(pieces):
                value = lax.select(has_slid[entry - i], piece, value)
            values.append(value * scale)
        return Band(start.astype(jnp.int32), (*values,))

    def term(self, x: Array) -> Array:
        return self.weight * _SILU(x) + self._basis(x).dot(self.coefficients)

    def term_partials(self, x: Array) -> Partials:
        silu, by_x = _SILU(x), self._basis(x, 1).dot(self.coefficients)
        by_x += self.weight * _SILU.slope(x, silu)
        return by_x, {"weight": silu, "coefficients": self._basis(x)}

    def parameters(self) -> dict[str, PerEdge | PerUnit]:
        # Small coefficients start each edge as a smooth function, however fine its grid.
        count = self.intervals + self.degree
        return {
            "weight": PerEdge(lambda draw: draw.noise / draw.fan_in**0.5),
            "coefficients": PerEdge(
                lambda draw: draw.noise / (count * draw.fan_in**0.5), (count,)
            ),
        }

    def constants(self) -> dict[str, str]:
        return {"span": "coefficients"}

    def grid(self) -> Float[np.ndarray, " points ..."]:
        low, high = np.moveaxis(np.asarray(self.span), -1, 0)
        return np.linspace(low, high, 2 * (self.degree + 1) * self.intervals + 1)

    def adapt(self, x: Samples, rng: np.random.Generator) -> dict[str, Any]:
        weight = standardising_weights(self.weight, x)
        return {"span": covering(x.min(), x.max()), "weight": weight}

    def refined(self, intervals: int, span: Sequence[float] | None = None) -> Self:
        """The spline on another grid that is closest to this one, by least squares.

        Within the same span, a multiple of the intervals keeps the function exactly.
        """
        new = type(self)(
            self.size, intervals, self.degree, self.span if span is None else span
        )
        new = evolve(new, weight=self.weight)
        if self.coefficients is None:
            return new
        given = np.asarray(self.coefficients)
        dtype, count = jnp.result_type(given, float), new.intervals + new.degree
        if not given.size:
            return evolve(new, coefficients=np.zeros((*given.shape[:-1], count), dtype))
        # Gauss-Legendre between all the knots makes the sum of squares an exact integral.
        knots = np.append(self._knots(self.degree), new._knots(0))
        ends = np.unique(np.clip(knots, *new.span))
        nodes, weights = np.polynomial.legendre.leggauss(self.degree + 1)
        lengths = np.diff(ends)[:, None]
        x = (ends[:-1, None] + lengths * (nodes + 1) / 2).ravel()
        # SciPy evaluates only where all B-splines are present, so add some that are 0.
        padding = (self.degree, self.degree), (0, 0)
        table = np.pad(given.reshape(-1, given.shape[-1]).T.astype(float), padding)
        old = BSpline(self._knots(2 * self.degree), table, self.degree, False)
        reach = self._knots(self.degree)
        y = np.where(((reach[0] < x) & (x < reach[-1]))[:, None], old(x), 0)
        weights = np.sqrt(lengths * weights).ravel()
        fit = make_lsq_spline(x, y, new._knots(self.degree), self.degree, weights)
        coefficients = fit.c.T.reshape(*given.shape[:-1], count)
        return evolve(new, coefficients=coefficients.astype(dtype))

    def _knots(self, beyond: int) -> Float[np.ndarray, " knots"]:
        low, high = self.span
        places = np.arange(-beyond, self.intervals + beyond + 1) / self.intervals
        return low * (1 - places) + high * places


def covering(low: float, high: float) -> tuple[float, float]:
    """A span for values from `low` to `high`, which may be equal up to rounding."""
    if not (math.isfinite(low) and math.isfinite(high)):
        raise ValueError(
            "A spline receives NaN or infinite values for these examples, and no span "
            "covers those. Check the parameters of the nodes before it."
        )
    size = max(abs(low), abs(high))
    margin = _MARGIN * (high - low) if high - low > 1e-5 * size else max(size, 1)
    return float(low - margin), float(high + margin)
