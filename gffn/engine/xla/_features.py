"""Terms `sum of w_i f_i(x)`, such as a polynomial's or a spline's: a product per field.

The features f_i are the partial derivatives by the fields. They are worked out once for
each source, as `[blocks, slots, batch, *shape]`, whatever the number of units.
"""

import math
from collections.abc import Mapping

import jax
import jax.numpy as jnp
from jaxtyping import Array

from ...compiler import Family
from ...compiler.xla import Block, Tables
from ...neurons import AbstractEdgewiseNeuron, Band, Shape, slope_of
from .._frame import Frame
from ..native.cpu import Banded
from ._fields import holding
from ._products import FORWARD, TO_SOURCES, TO_WEIGHTS, product


def _neuron(
    family: Family, constants: Mapping[str, Array], x: Array, chosen: str | None = None
) -> AbstractEdgewiseNeuron:
    """One whose parameters are 0, but for a 1 in the chosen field."""
    params = {
        name: jnp.full((1, 1, *family.shapes[name]), name == chosen, x.dtype)
        for name in family.edge_fields
    }
    own = {name: jnp.asarray(a, x.dtype)[:, None] for name, a in constants.items()}
    return holding(family, params | own, 2)


def features_of(
    family: Family, constants: Mapping[str, Array], x: Array
) -> dict[str, Array | Band]:
    def spread(name: str, feature: Array | Band) -> Array | Band:
        if isinstance(feature, Band):
            return jax.tree.map(lambda part: jnp.broadcast_to(part, x.shape), feature)
        shape = *x.shape, *family.shapes[name]
        return jnp.broadcast_to(jnp.asarray(feature, x.dtype), shape)

    found = _neuron(family, constants, x).term_partials(x)[1]
    return {name: spread(name, found[name]) for name in family.edge_fields}  # pyright: ignore


def as_rows(feature: Array | Band, shape: Shape) -> Array:
    """As `[blocks, slots, entries, batch]`."""
    if isinstance(feature, Band):
        return feature.dense(*shape, axis=2)
    return feature.reshape(*feature.shape[:3], math.prod(shape)).mT


def applied(weight: Array, rows: Array) -> Array:
    return product(FORWARD, jax.lax.collapse(weight, 2), jax.lax.collapse(rows, 1, 3))


class Features:
    def __init__(self, op: Block, tables: Tables, frame: Frame, x: Array):
        self.family, self.constants, self.x = op.family, tables.constants, x
        self.weights = frame.read_params(tables, op.columns, op.family.edge_fields)
        self.features = features_of(op.family, tables.constants, x)
        self.cpu = frame.cpu

    def _slopes(self) -> dict[str, Array | Band]:
        family, x = self.family, self.x
        if not any(family.shapes[name] for name in self.features):
            return {
                name: jnp.broadcast_to(
                    _neuron(family, self.constants, x, name).term_partials(x)[0],  # pyright: ignore
                    x.shape,
                )
                for name in self.features
            }
        # Setting each entry to 1 in turn would cost in proportion to their number.
        return slope_of(lambda x: features_of(family, self.constants, x), x)

    def _form(self, name: str, feature: Array | Band) -> Banded | _Dense:
        shape = self.family.shapes[name]
        if isinstance(feature, Band) and self.cpu is not None:
            return Banded(self.cpu, feature, *shape)
        return _Dense(as_rows(feature, shape), shape)

    def total(self) -> Array:
        first, *others = self.jvp(None, self.weights)
        return sum(others, first)

    def jvp(self, x_dot: Array | None, dots: dict[str, Array]) -> list[Array]:
        terms = [self._form(n, self.features[n]).times(dot) for n, dot in dots.items()]
        if x_dot is not None:
            for name, slope in self._slopes().items():
                terms.append(self._form(name, slope).times(self.weights[name], x_dot))
        return terms

    def vjp(self, total_bar: Array) -> tuple[dict[str, Array], Array]:
        bars = {
            name: self._form(name, feature).to_weights(total_bar)
            for name, feature in self.features.items()
        }
        first, *others = (
            self._form(name, slope).to_sources(self.weights[name], total_bar)
            for name, slope in self._slopes().items()
        )
        return bars, sum(others, first)


class _Dense:
    """The form `sum of bar * weight * feature * scale`, and its derivatives by three."""

    def __init__(self, rows: Array, shape: Shape):
        self.rows, self.shape = rows, shape

    def times(self, weight: Array, scale: Array | None = None) -> Array:
        return applied(
            weight, self.rows if scale is None else self.rows * scale[:, :, None]
        )

    def to_weights(self, bar: Array) -> Array:
        bars = product(TO_WEIGHTS, bar, jax.lax.collapse(self.rows, 1, 3))
        return bars.reshape(*bar.shape[:2], self.rows.shape[1], *self.shape)

    def to_sources(self, weight: Array, bar: Array) -> Array:
        owed = product(TO_SOURCES, jax.lax.collapse(weight, 2), bar)
        return (self.rows * owed.reshape(self.rows.shape)).sum(2)
