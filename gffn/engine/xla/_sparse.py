"""Linear edges one by one. Each bucket is one gather and one contraction."""

from collections.abc import Iterator

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from ...compiler.xla import Sparse, Tables
from .._frame import Frame
from .._segmented import SegmentedArray


def _split(flat: Array, sizes: list[int]) -> list[Array]:
    return jnp.split(flat, np.cumsum(sizes)[:-1])


def _gathered(tables: Tables, rows: SegmentedArray) -> Iterator[Array]:
    return (rows.read(sources, 0) for sources in tables.sources)


def _sums(
    tables: Tables, weights: Array | None, rows: SegmentedArray
) -> Float[Array, "units batch"]:
    # XLA fuses a gather into a product and a sum, but not into a `dot`.
    terms = _gathered(tables, rows)
    if weights is not None:
        parts = _split(weights, [sources.size for sources in tables.sources])
        pairs = zip(parts, terms, strict=True)
        terms = (w.reshape(*x.shape[:2], 1) * x for w, x in pairs)
    return jnp.concatenate([term.sum(1) for term in terms])


def _weights(op: Sparse, tables: Tables, frame: Frame) -> Array | None:
    column = op.weights
    return (
        None if column is None else frame.params[column].read(tables.params[column], 0)
    )


def forward(op: Sparse, tables: Tables, frame: Frame) -> None:
    frame.values.add(
        tables.rows, _sums(tables, _weights(op, tables, frame), frame.values)
    )


def direct(op: Sparse, tables: Tables, frame: Frame) -> None:
    # Equations (7) to (9): the weights on the tangents, and theirs on the values.
    terms = []
    if not all(map(frame.are_still, tables.sources)):
        terms.append(_sums(tables, _weights(op, tables, frame), frame.d_values))
    if op.weights is not None and op.weights in frame.d_params:
        dots = frame.d_params[op.weights].read(tables.params[op.weights], 0)
        terms.append(_sums(tables, dots, frame.values))
    if terms:
        frame.d_values.add(tables.rows, sum(terms[1:], terms[0]))


def backprop(op: Sparse, tables: Tables, frame: Frame) -> Array:
    """Records the weights' cotangents (Theorem 2), and returns the totals'."""
    total_bar = frame.d_values.read(tables.rows)
    if op.weights is not None and op.weights in frame.d_params:
        parts = _split(total_bar, [*map(len, tables.sources)])
        pairs = zip(parts, _gathered(tables, frame.values), strict=True)
        bars = [(bar[:, None] * x).sum(-1).ravel() for bar, x in pairs]
        frame.d_params[op.weights].add(tables.params[op.weights], jnp.concatenate(bars))
    return total_bar


def pull(op: Sparse, tables: Tables, frame: Frame, bars: Array) -> None:
    """Adds rather than sets: each successor owes a row its share, equation (24)."""
    owed = SegmentedArray.of(lax.collapse(bars, 0, bars.ndim - 1))
    frame.d_values.add(tables.rows, _sums(tables, _weights(op, tables, frame), owed))
