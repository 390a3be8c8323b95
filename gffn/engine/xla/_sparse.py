"""Linear edges in chunks: `rows` has shape `[chunks]` and `sources` `[chunks, slots]`."""

from typing import Any

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from ...compiler.xla import Pull, Sparse, Step
from .._frame import Frame
from .._segmented import SegmentedArray
from ._batch import sum_of_slices


def _weighted_sum(
    weights: Array | None, rows: SegmentedArray, sources: Any
) -> Float[Array, "chunks batch"]:
    # With a gather for each slot XLA fuses the whole sum into one pass. With a single
    # gather it writes the gathered rows out first, which takes twice as long.
    slots = [rows.read(sources[:, k]) for k in range(sources.shape[1])]
    if weights is not None:
        slots = [weights[:, k, None] * x for k, x in enumerate(slots)]
    return sum(slots[1:], slots[0])


def _multiply(
    op: Sparse | Pull, step: Step, frame: Frame, rows: SegmentedArray
) -> Array:
    column = op.weights
    weights = (
        None if column is None else frame.weights[column].read(step.params[column])
    )
    return _weighted_sum(weights, rows, step.sources)


def forward(op: Sparse, step: Step, frame: Frame) -> None:
    frame.values.add(step.rows, _multiply(op, step, frame, frame.values))


def direct(op: Sparse, step: Step, frame: Frame) -> None:
    # Equations (7) to (9): the weights on the tangents, and theirs on the values.
    terms = [] if frame.local else [_multiply(op, step, frame, frame.d_values)]
    if op.weights is not None and op.weights in frame.weight_dots:
        dots = frame.weight_dots[op.weights].read(step.params[op.weights])
        terms.append(_weighted_sum(dots, frame.values, step.sources))
    if terms:
        frame.d_values.add(step.rows, sum(terms[1:], terms[0]))


def pull(op: Pull, step: Step, frame: Frame) -> None:
    if not frame.local:
        frame.d_values.add(step.rows, _multiply(op, step, frame, frame.d_values))


def backprop(op: Sparse, step: Step, frame: Frame) -> None:
    """The weights' cotangents (Theorem 2). The rows' are left to `pull`."""
    if op.weights is None or op.weights not in frame.d_params:
        return
    total_bar, values = frame.d_values.read(step.rows), frame.values.array()
    # XLA would fold a constant table into a separate one for each slice.
    sources = lax.optimization_barrier(step.sources)

    def products(start: int, width: int) -> Array:
        # One gather of `values[sources, start : start + width]`, which XLA can fuse.
        corners = jnp.stack([sources, jnp.full_like(sources, start)], -1)
        axes = lax.GatherDimensionNumbers((2,), (0,), (0, 1))
        x = lax.gather(values, corners, axes, (1, width), mode="clip")
        return total_bar[:, None, start : start + width] * x

    # The products of a small batch are not vectorised, so narrow slices lose nothing.
    batch = values.shape[1]
    bars = sum_of_slices(products, batch, 4 if batch < 64 else 8)
    frame.d_params[op.weights].add(step.params[op.weights], bars)
