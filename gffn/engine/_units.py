"""`combine`, the per-unit part of an edge-wise neuron, with its two rules.

Totals have the shape of the step's rows, and then the batch.
"""

import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array

from ..compiler import Family, Step
from ..neurons import REDUCTIONS, evolve
from ._batch import sum_over_batch
from ._frame import Frame


class Combine:
    def __init__(
        self, family: Family, columns: dict[str, int], step: Step, frame: Frame
    ):
        self.fields, self.columns = family.unit_fields, columns
        self.step, self.frame = step, frame
        params = frame.read_params(step, columns, self.fields)
        self.neuron = evolve(
            family.neuron, **{k: v[..., None] for k, v in params.items()}
        )
        self.fan_in = jnp.asarray(step.fan_in, frame.values.dtype)[..., None]
        averages = REDUCTIONS[self.neuron.reduction].averages
        self.share = 1 / jnp.maximum(self.fan_in, 1) if averages else 1.0

    def value(self, total: Array) -> Array:
        return self.neuron.combine(total * self.share, self.fan_in)

    def _partials(self, total: Array) -> tuple[ArrayLike, dict[str, ArrayLike]]:
        by_total, by_field = self.neuron.combine_partials(
            total * self.share, self.fan_in
        )
        return by_total * self.share, {name: by_field[name] for name in self.fields}

    def jvp(self, total: Array, total_dot: Array) -> Array:
        by_total, by_field = self._partials(total)
        dots = self.frame.read_dots(self.step, self.columns, self.fields)
        terms = (dot[..., None] * by_field[name] for name, dot in dots.items())
        return sum(terms, total_dot * by_total)

    def vjp(self, total: Array, z_bar: Array) -> Array:
        """Records the parameters' cotangents, and returns the total's."""
        by_total, by_field = self._partials(total)
        bars = {name: sum_over_batch(z_bar * by) for name, by in by_field.items()}
        self.frame.add_bars(self.step, self.columns, bars)
        return z_bar * by_total
