"""The small arrays in a rule with shaped fields, as flat lists of `Value`s.

A list of one value stands for that value in every entry.
"""

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np

from ._code import Buffer
from ._values import Value, at_least, at_most, lane_sum, shuffle, stack

MOST_ENTRIES = 64
"""Of an array whose entries each get their own code."""


@dataclass(frozen=True)
class Stored(Sequence[Value]):
    """One edge's or unit's entries of a field. Only those that are used get loaded."""

    buffer: Buffer
    length: int

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: Any) -> Any:
        return self.buffer[range(self.length)[index]]

    def clamped(self, start: Value, count: int) -> Value:
        return at_most(at_least(start, 0), self.length - count)

    def window(self, start: Value, count: int) -> list[Value]:
        """So many entries, from each lane's own start."""
        starts = self.clamped(start, count)
        if starts.lanes == 1:
            return [self.buffer[starts + i] for i in range(count)]
        # One load for each lane, and a transposition, beat a gather for each entry.
        rows = [(self.buffer + own).load(count) for own in starts]
        if count == 1:
            return [stack(rows)]
        while len(rows) > 1:
            pairs = zip(rows[::2], rows[1::2], strict=True)
            rows = [shuffle(a, b, [*range(2 * a.lanes)]) for a, b in pairs]
        (joined,) = rows
        return [
            shuffle(joined, joined, [*range(i, joined.lanes, count)])
            for i in range(count)
        ]

    def add(self, start: Value, shares: list[Value]) -> None:
        """Adds each lane's shares to the entries from its start on."""
        starts, code = self.clamped(start, len(shares)), start.builder
        if starts.lanes == 1:
            for i, share in enumerate(shares):
                self.buffer[starts + i] += lane_sum(share)
            return
        # Entry by entry: a processor cannot forward a store to a load that it overlaps.
        places, *parts = (code.spilled(own) for own in (starts, *shares))
        with code.loop(0, starts.lanes) as lane:
            own = self.buffer + places[lane]
            for i, part in enumerate(parts):
                own[i] += part[lane]


def _broadcast(a: np.ndarray, shape: Any, broadcast_dimensions: Any, **_: Any) -> Any:
    new = [axis for axis in range(len(shape)) if axis not in broadcast_dimensions]
    return np.broadcast_to(np.expand_dims(a, new), shape)


def _slice(a: np.ndarray, start_indices: Any, limit_indices: Any, strides: Any) -> Any:
    steps = strides or [1] * a.ndim
    return a[*map(slice, start_indices, limit_indices, steps, strict=True)]


def _pad(a: np.ndarray, fill: np.ndarray, padding_config: Any) -> np.ndarray:
    for axis, (low, high, between) in enumerate(padding_config):
        a = np.insert(a, np.repeat(np.arange(1, a.shape[axis]), between), fill, axis)
        kept = np.arange(-low, a.shape[axis] + high)
        inside = (kept >= 0) & (kept < a.shape[axis])
        a = np.insert(a, 0, fill, axis).take(np.where(inside, kept + 1, 0), axis)
    return a


MOVES: dict[str, Callable[..., Any]] = {
    "broadcast_in_dim": _broadcast,
    "slice": _slice,
    "pad": _pad,
    "concatenate": lambda *parts, dimension: np.concatenate(parts, dimension),
    "stack": lambda *parts, axis: np.stack(parts, axis),
    "unstack": lambda a, axis: [*np.unstack(a, axis=axis)],
    "split": lambda a, sizes, axis: np.split(a, np.cumsum(sizes)[:-1], axis),
    "transpose": lambda a, permutation: a.transpose(permutation),
    "rev": lambda a, dimensions: np.flip(a, dimensions),
}
"""The primitives that only move entries, as they move the entries' numbers."""


def moved(equation: Any, operands: Sequence[Sequence[Value]]) -> list[list[Value]]:
    entries, numbers = [], []
    for var, own in zip(equation.invars, operands, strict=True):
        numbers.append(len(entries) + _numbers(own, var.aval.shape))
        entries += own
    results = MOVES[equation.primitive.name](*numbers, **equation.params)
    results = results if equation.primitive.multiple_results else [results]
    if len(entries) == 1:
        return [entries for _ in results]
    return [[entries[i] for i in np.ravel(result)] for result in results]


def _numbers(values: Sequence[Value], shape: tuple[int, ...]) -> np.ndarray:
    return np.arange(math.prod(shape)).reshape(shape) % max(len(values), 1)


def entrywise(
    equation: Any, operands: Sequence[Sequence[Value]], emit: Callable[..., Value]
) -> list[Value]:
    if all(len(own) == 1 for own in operands):
        return [emit(*(own[0] for own in operands))]
    pairs = zip(equation.invars, operands, strict=True)
    numbers = np.broadcast(*(_numbers(own, var.aval.shape) for var, own in pairs))
    return [
        emit(*(own[i] for own, i in zip(operands, places, strict=True)))
        for places in numbers
    ]


def summed(equation: Any, values: Sequence[Value]) -> list[Value]:
    axes, numbers = (
        equation.params["axes"],
        _numbers(values, equation.invars[0].aval.shape),
    )
    groups = np.moveaxis(numbers, axes, range(-len(axes), 0))
    groups = groups.reshape(equation.outvars[0].aval.size, -1).tolist()
    return [reduce(operator.add, (values[i] for i in group)) for group in groups]
