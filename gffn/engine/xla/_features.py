"""Terms `sum of w_i f_i(x)`, such as a polynomial's or a spline's: a product per field.

The features f_i are the partial derivatives by the fields. They are worked out once for
each source, whatever the number of units.
"""

import math

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from ...compiler.xla import Block, Tables
from ...neurons import Band, Partials, is_band, slope_of
from .._frame import Frame
from ._fields import holding
from ._products import FORWARD, TO_SOURCES, TO_WEIGHTS, product

type Rows = dict[str, Float[Array, "blocks slots entries batch"]]


class Features:
    def __init__(self, op: Block, tables: Tables, frame: Frame, x: Array):
        self.family, self.constants, self.x = op.family, tables.constants, x
        self.weights = frame.read_params(tables, op.columns, op.family.edge_fields)

    def _partials(self, x: Array, chosen: str | None = None) -> Partials:
        """Those for parameters that are 0, but for a 1 in the chosen field."""
        fields = {
            name: jnp.full((1, 1, *self.family.shapes[name]), name == chosen, x.dtype)
            for name in self.weights
        }
        for name, values in self.constants.items():
            fields[name] = jnp.asarray(values, x.dtype)[:, None]
        return holding(self.family, fields, 2).term_partials(x)

    def _as_rows(self, name: str, feature: jax.typing.ArrayLike | Band) -> Array:
        shape = self.family.shapes[name]
        if is_band(feature, shape):
            start = jnp.broadcast_to(feature.start, self.x.shape)
            return feature._replace(start=start).dense(*shape, axis=2)
        whole = jnp.broadcast_to(
            jnp.asarray(feature, self.x.dtype), self.x.shape + shape
        )
        return whole.reshape(*self.x.shape, math.prod(shape)).mT

    def _features(self, x: Array) -> Rows:
        by_field = self._partials(x)[1]
        return {name: self._as_rows(name, by_field[name]) for name in self.weights}

    def _slopes(self) -> Rows:
        if any(self.family.shapes[name] for name in self.weights):
            # Setting each entry to 1 in turn would cost in proportion to their number.
            return slope_of(self._features, self.x)
        return {n: self._as_rows(n, self._partials(self.x, n)[0]) for n in self.weights}

    def total(self) -> Array:
        first, *others = self.jvp(None, self.weights)
        return sum(others, first)

    def jvp(self, x_dot: Array | None, dots: dict[str, Array]) -> list[Array]:
        features = self._features(self.x)
        pairs = [(dot, features[name]) for name, dot in dots.items()]
        if x_dot is not None:
            slopes = self._slopes()
            pairs += [
                (w, slopes[n] * x_dot[:, :, None]) for n, w in self.weights.items()
            ]
        return [
            product(FORWARD, lax.collapse(weight, 2), lax.collapse(rows, 1, 3))
            for weight, rows in pairs
        ]

    def vjp(self, total_bar: Array) -> tuple[dict[str, Array], Array]:
        features, slopes, bars, shares = self._features(self.x), self._slopes(), {}, []
        for name, weight in self.weights.items():
            bar = product(TO_WEIGHTS, total_bar, lax.collapse(features[name], 1, 3))
            owed = product(TO_SOURCES, lax.collapse(weight, 2), total_bar)
            bars[name] = bar.reshape(weight.shape)
            shares.append((slopes[name] * owed.reshape(slopes[name].shape)).sum(2))
        return bars, sum(shares[1:], shares[0])
