"""`combine`, the per-unit part of an edge-wise neuron, with its two rules.

Totals have the shape of the step's rows, and then the batch.
"""

import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array

from ...compiler import Family
from ...compiler.xla import Tables
from ...neurons import Band
from .._combine import combine, combine_partials
from .._frame import Frame
from ._fields import along, holding, owed


class Combine:
    def __init__(
        self, family: Family, columns: dict[str, int], tables: Tables, frame: Frame
    ):
        self.fields, self.columns = family.unit_fields, columns
        self.tables, self.frame = tables, frame
        params = frame.read_params(tables, columns, self.fields)
        self.neuron, self.shapes = (
            holding(family, params, tables.rows.ndim),
            family.shapes,
        )
        self.fan_in = jnp.asarray(tables.fan_in, frame.values.dtype)[..., None]

    def value(self, total: Array) -> Array:
        return combine(self.neuron, total, self.fan_in)

    def _partials(self, total: Array) -> tuple[ArrayLike, dict[str, ArrayLike | Band]]:
        by_total, by_field = combine_partials(self.neuron, total, self.fan_in)
        return by_total, {name: by_field[name] for name in self.fields}

    def jvp(self, total: Array, total_dot: Array) -> Array:
        by_total, by_field = self._partials(total)
        dots = self.frame.read_dots(self.tables, self.columns, self.fields)
        terms = (
            along(dot, by_field[name], self.shapes[name]) for name, dot in dots.items()
        )
        return sum(terms, total_dot * by_total)

    def vjp(self, total: Array, z_bar: Array) -> Array:
        """Records the parameters' cotangents, and returns the total's."""
        by_total, by_field = self._partials(total)
        bars = {
            name: owed(z_bar, by, self.shapes[name]) for name, by in by_field.items()
        }
        self.frame.add_bars(self.tables, self.columns, bars)
        return z_bar * by_total
