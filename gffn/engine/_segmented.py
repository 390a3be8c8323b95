"""An array that a sweep reads and updates by index tables, while JAX traces it."""

import bisect
import math
from collections.abc import Iterator
from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array

from ..compiler.xla import PAD, Index, Window
from ..graph import Indices, Ragged

# A constant table with more runs than this is cheaper as a gather.
_MOST_RUNS = 8
# One with this many slots for each real entry, as a masked matrix has, lists those only.
_FEW_REAL = 4


def _runs(index: Index) -> list[tuple[int, int]] | None:
    """The ranges that a constant table consists of, if it has few and no padding."""
    if not isinstance(index, np.ndarray) or index.max(initial=0) >= PAD:
        return None
    flat = index.ravel()
    starts = np.flatnonzero(np.diff(flat, prepend=-2) != 1)
    if len(starts) > _MOST_RUNS:
        return None
    lengths = np.diff(starts, append=len(flat))
    return [*zip(flat[starts].tolist(), (flat[starts] + lengths).tolist(), strict=True)]


def _few_real(index: Index) -> Indices | None:
    """Where a constant table has real entries, if it is nearly all padding."""
    if not isinstance(index, np.ndarray):
        return None
    real = np.flatnonzero(index < PAD)
    return real if len(real) * _FEW_REAL < index.size else None


class SegmentedArray:
    """It starts as zeros and is held in segments, each an array or `None` for zeros.

    A dense layer then passes its output straight to the next, as hand-written code
    does. The segments are joined only when a gather or a loop needs one array.
    """

    def __init__(self, shape: tuple[int, ...], dtype: DTypeLike):
        self.shape, self.dtype = shape, dtype
        self._bounds: list[int] = [0, self.shape[0]]
        self._segments: list[Array | None] = [None]

    @classmethod
    def of(cls, array: Array) -> Self:
        whole = cls(array.shape, array.dtype)
        whole.reset(array)
        return whole

    def reset(self, array: Array) -> None:
        self._bounds, self._segments = [0, self.shape[0]], [array]

    def _zeros(self, length: int) -> Array:
        return jnp.zeros((length, *self.shape[1:]), self.dtype)

    def array(self) -> Array:
        pieces = zip(self._bounds, self._segments, strict=False)
        filled = [(start, part) for start, part in pieces if part is not None]
        if len(filled) == len(self._segments) == 1:
            return filled[0][1]
        if 2 * sum(len(part) for _, part in filled) > self.shape[0]:
            whole = self._slice(0, self.shape[0])  # XLA cancels this against a slice
        else:
            whole = self._zeros(self.shape[0])
            for start, part in filled:
                whole = lax.dynamic_update_slice_in_dim(whole, part, start, 0)
        self.reset(whole)
        return whole

    def _overlaps(self, start: int, stop: int) -> Iterator[tuple[int, int, int]]:
        """The segments that meet a range, and the part of the range in each."""
        while start < stop:
            segment = bisect.bisect_right(self._bounds, start) - 1
            end = min(stop, self._bounds[segment + 1])
            yield segment, start, end
            start = end

    def _slice(self, start: int, stop: int) -> Array:
        parts = [self._zeros(0)] * (start == stop)
        for i, low, high in self._overlaps(start, stop):
            part, first = self._segments[i], self._bounds[i]
            own = slice(low - first, high - first)
            parts.append(self._zeros(high - low) if part is None else part[own])
        return jnp.concatenate(parts)

    def is_zero(self, index: Index) -> bool:
        """Whether the entries are known never to have been written."""
        if not isinstance(index, np.ndarray):
            return False
        met = np.unique(np.searchsorted(self._bounds, index[index < PAD], "right") - 1)
        return all(self._segments[i] is None for i in met)

    def read(self, index: Index, fill: float | None = None) -> Array:
        """Padded slots give `fill`, or by default the last entry, which must be 0."""
        shape = (*index.shape, *self.shape[1:])
        if not math.prod(shape) or not self.shape[0]:
            return jnp.full(shape, fill or 0, self.dtype)
        if isinstance(index, Window):
            return self._window(index).reshape(shape)
        if runs := _runs(index):
            return jnp.concatenate([self._slice(*run) for run in runs]).reshape(shape)
        if (real := _few_real(index)) is not None:
            flat = jnp.full(
                (math.prod(index.shape), *self.shape[1:]), fill or 0, self.dtype
            )
            spread = SegmentedArray.of(flat)
            spread.set(real, self.read(np.take(index, real)))
            return spread.array().reshape(shape)
        mode = "clip" if fill is None else "fill"
        entries = self.array().at[index]
        return entries.get(mode=mode, fill_value=fill, wrap_negative_indices=False)

    def _window(self, index: Window) -> Array:
        return lax.dynamic_slice_in_dim(
            self.array(),
            index.start,
            math.prod(index.shape),
            allow_negative_indices=False,
        )

    def add(self, index: Index, values: Array) -> None:
        """Here and in `set`, only a constant table may name an entry twice."""
        self._write(index, values, True)

    def set(self, index: Index, values: Array) -> None:
        self._write(index, values, False)

    def _write(self, index: Index, values: Array, adds: bool) -> None:
        shape = (*index.shape, *self.shape[1:])
        if not math.prod(shape) or not self.shape[0]:
            return
        values = jnp.broadcast_to(values, shape).astype(self.dtype)
        flat = values.reshape(-1, *self.shape[1:])
        if isinstance(index, Window):
            flat = flat + self._window(index) if adds else flat
            self.reset(
                lax.dynamic_update_slice_in_dim(
                    self.array(), flat, index.start, 0, allow_negative_indices=False
                )
            )
        elif runs := _runs(index):
            for start, stop in runs:
                for segment, low, high in self._overlaps(start, stop):
                    self._write_range(segment, low, flat[: high - low], adds)
                    flat = flat[high - low :]
        elif isinstance(index, np.ndarray):
            self._write_constant(index.ravel(), flat, adds)
        else:
            self._scatter(index.ravel(), flat, adds)

    def _write_constant(self, index: Indices, values: Array, adds: bool) -> None:
        real = np.flatnonzero(index < PAD)
        distinct, first, place = np.unique(index[real], True, True)
        if adds and len(distinct) < len(real):
            shares = Ragged.grouped(place, real, 0)
            table = shares.padded(int(shares.lengths.max()), PAD)
            self.add(distinct, SegmentedArray.of(values).read(table, 0).sum(1))
        elif len(distinct) < len(real) or _few_real(index) is not None:
            self._write(distinct, SegmentedArray.of(values).read(real[first]), adds)
        else:
            self._scatter(index, values, adds)

    def _scatter(self, index: Any, values: Array, adds: bool) -> None:
        """With no index twice, padding included, a GPU needs no atomic operations."""
        xp = np if isinstance(index, np.ndarray) else jnp
        apart = PAD + xp.arange(len(index), dtype=index.dtype)
        entries = self.array().at[xp.where(index < PAD, index, apart)]
        update = entries.add if adds else entries.set
        self.reset(
            update(
                values, mode="drop", unique_indices=True, wrap_negative_indices=False
            )
        )

    def _write_range(self, i: int, start: int, values: Array, adds: bool) -> None:
        segment, (low, high) = self._segments[i], self._bounds[i : i + 2]
        stop = start + len(values)
        if segment is not None:
            values = values + self._slice(start, stop) if adds else values
            if len(values) < len(segment):
                values = lax.dynamic_update_slice_in_dim(
                    segment, values, start - low, 0
                )
            self._segments[i] = values
            return
        before, after = start > low, stop < high
        self._segments[i : i + 1] = [None] * before + [values] + [None] * after
        self._bounds[i + 1 : i + 1] = [start] * before + [stop] * after
