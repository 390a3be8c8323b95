"""Blocks of edge-wise units that share their sources.

Rows have shape `[blocks, units, batch]`, what they read `[blocks, slots, batch]`, and the
edges' parameters `[blocks, units, slots]`. A dense layer is one block.
"""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from ...compiler.xla import Block, Tables
from ...neurons import REDUCTIONS, takes_batch
from .._frame import Frame
from .._secant import secant
from ..native import has_native_band
from ..native.cpu import Banded
from ._batch_norm import OnBatch
from ._features import Features
from ._fields import along, holding, owed
from ._products import Linear


class _Terms:
    """Any term under any reduction, written out as `[blocks, units, slots, batch]`."""

    def __init__(self, op: Block, tables: Tables, frame: Frame, x: Array):
        self.family, self.fields = op.family, op.family.edge_fields
        params = frame.read_params(tables, op.columns, self.fields)
        for name, values in tables.constants.items():
            params[name] = jnp.asarray(values, x.dtype)[:, None, None]
        self.neuron = holding(op.family, params, 3)
        self.reduction = REDUCTIONS[self.neuron.reduction]
        self.x = x[:, None]
        self.x0 = frame.baseline and frame.baseline.values.read(tables.sources)[:, None]
        self.shape = (*tables.rows.shape, *x.shape[1:])
        self.mask = None
        if op.padded:
            slots = np.arange(x.shape[1], dtype=np.int32)[None, None]
            self.mask = jnp.asarray(slots < tables.fan_in[..., None])[..., None]

    def _terms(self) -> Array:
        return jnp.broadcast_to(self.neuron.term(self.x), self.shape)

    def total(self) -> Array:
        return self.reduction.reduce(self._terms(), self.mask)

    def _masked(self, values: Array) -> Array:
        values = jnp.broadcast_to(values, self.shape)
        return values if self.mask is None else jnp.where(self.mask, values, 0)

    def _through_reduction(self, values: Array) -> Array:
        partials = self.reduction.partials
        return (
            values if partials is None else values * partials(self._terms(), self.mask)
        )

    def jvp(self, x_dot: Array | None, dots: dict[str, Array]) -> list[Array]:
        by_x, by_field = self.neuron.term_partials(self.x)
        terms = [
            along(dot, by_field[name], self.family.shapes[name])
            for name, dot in dots.items()
        ]
        terms += [] if x_dot is None else [x_dot[:, None] * by_x]
        if not terms:
            return []
        term_dot = self._through_reduction(sum(terms[1:], terms[0]))
        return [self._masked(term_dot).sum(2)]

    def vjp(self, total_bar: Array) -> tuple[dict[str, Array], Array]:
        by_x, by_field = self.neuron.term_partials(self.x)
        if self.x0 is not None:
            at_baseline = self.neuron.term(self.x0)
            by_x = secant(self.x, self.x0, self._terms(), at_baseline, by_x)
        term_bar = self._through_reduction(total_bar[:, :, None])
        bars = {
            name: owed(
                jnp.broadcast_to(term_bar, self.shape),
                by_field[name],
                self.family.shapes[name],
            )
            for name in self.fields
        }
        return bars, self._masked(term_bar * by_x).sum(1)


def _edges(
    op: Block, tables: Tables, frame: Frame
) -> Linear | Features | Banded | OnBatch | _Terms:
    if frame.on_batch and takes_batch(neuron := op.family.neuron):
        params = frame.read_params(tables, op.columns, op.family.edge_fields)
        return OnBatch(neuron, params, frame.values.read(tables.sources))
    form, x = _Terms, frame.values.read(tables.sources)
    if op.family.linear_field is not None:
        form = Linear
    elif frame.baseline is not None and frame.held is None:
        pass  # each term has its own secant
    elif (
        not op.padded
        and (tables.rows.shape[1] > 1 or len(tables.rows) == 1)
        and op.family.is_linear_in_parameters
    ):
        form = Features
        if frame.cpu and x.size and has_native_band(op.family):
            weights = frame.read_params(tables, op.columns, op.family.edge_fields)
            return Banded(frame.cpu, op.family, weights, tables.constants, x)
    return form(op, tables, frame, x)


def forward(op: Block, tables: Tables, frame: Frame) -> None:
    frame.values.set(tables.rows, _edges(op, tables, frame).total())


def direct(op: Block, tables: Tables, frame: Frame) -> None:
    dots = frame.read_dots(tables, op.columns, op.family.edge_fields)
    terms = _edges(op, tables, frame).jvp(frame.source_dots(tables.sources), dots)
    dot = sum(terms[1:], terms[0]) if terms else jnp.zeros((), frame.values.dtype)
    frame.d_values.set(tables.rows, dot)


def backprop(op: Block, tables: Tables, frame: Frame) -> Array:
    bars, x_bar = _edges(op, tables, frame).vjp(frame.d_values.read(tables.rows))
    frame.add_bars(tables, op.columns, bars)
    return x_bar
