"""`combine`, the per-unit part of an edge-wise neuron, with its two rules.

Totals have shape `[cells, units, batch]`.
"""

import math

import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array

from ..compiler import Family, Step
from ..neurons import REDUCTIONS, evolve
from ._frame import Frame

LANES = 16


def sum_over_batch(values: Array) -> Array:
    # XLA's CPU back end does not vectorise a sum over the last axis. Adding slices to
    # each other is elementwise, and leaves it a sixteenth of the work.
    *shape, batch = values.shape
    if batch % LANES == 0 and 4 * LANES <= batch <= 64 * LANES:
        first, *others = jnp.split(values, math.gcd(batch // LANES, 16), -1)
        values = sum(others, first)
    rows = values.reshape(math.prod(shape), values.shape[-1])
    return (rows @ jnp.ones(rows.shape[1], rows.dtype)).reshape(shape)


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
