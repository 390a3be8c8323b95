"""Lists of integer lists, held as two arrays so that nothing loops over them."""

import hashlib
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
from jaxtyping import Int
from numpy.typing import ArrayLike

Indices = Int[np.ndarray, " _"]


def offsets(lengths: ArrayLike) -> Indices:
    """Where each of consecutive pieces starts, and then where the last one ends."""
    return np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)])


def ranges(starts: Indices | int, lengths: Indices) -> Indices:
    """`arange(start, start + length)` for each pair, concatenated."""
    if (lengths == 1).all():  # as for the units of scalar nodes
        return starts + np.zeros(len(lengths), np.int64)
    ends = np.cumsum(lengths, dtype=np.int64)
    shifts = np.repeat(starts - (ends - lengths), lengths)
    shifts += np.arange(len(shifts))
    return shifts


def stable_order(*keys: Indices) -> Indices:
    """A stable `argsort` by the first key, then the second, and so on. None is negative.

    NumPy has vector code only for a plain sort, so the keys and the place become one number.
    """
    count = len(keys[0])
    widths = [int(key.max(initial=0)).bit_length() for key in keys]
    if sum(widths) + (shift := count.bit_length()) > 63:
        return np.lexsort(keys[::-1])
    packed = np.arange(count)
    for key, width in zip(keys[::-1], widths[::-1], strict=True):
        packed |= np.left_shift(key, shift, dtype=np.int64)
        shift += width
    if (packed[1:] < packed[:-1]).any():
        packed.sort()
    packed &= (1 << count.bit_length()) - 1
    return packed


def distinct[Item: Hashable](items: Iterable[Item]) -> tuple[list[Item], Indices]:
    """The different items in order of first use, and each item's place among them."""
    numbers: dict[Item, int] = {}
    places = [numbers.setdefault(item, len(numbers)) for item in items]
    return [*numbers], np.array(places, np.int64)


def digest(*parts: object) -> bytes:
    """A fingerprint of arrays and plain values, by which they compare in no time."""
    state = hashlib.sha256()
    for part in parts:
        if isinstance(part, np.ndarray):
            state.update(f"{part.dtype}{part.shape}".encode())
            state.update(np.ascontiguousarray(part).data)
        else:
            state.update(f"{part!r};".encode())
    return state.digest()


@dataclass(frozen=True, eq=False)
class Ragged:
    """List `i` is `values[starts[i]:starts[i + 1]]`."""

    starts: Indices
    values: Indices

    @classmethod
    def of_lengths(cls, lengths: ArrayLike, values: ArrayLike) -> Self:
        return cls(offsets(lengths), np.asarray(values, np.int64))

    @classmethod
    def grouped(cls, owners: Indices, values: Indices, count: int) -> Self:
        """List `i` holds the values whose owner is `i`, in their given order."""
        lengths = np.bincount(owners, minlength=count)
        return cls.of_lengths(lengths, values[stable_order(owners)])

    @classmethod
    def concatenate(cls, parts: Sequence[Ragged]) -> Self:
        lengths = np.concatenate([part.lengths for part in parts])
        return cls.of_lengths(lengths, np.concatenate([part.values for part in parts]))

    def __len__(self) -> int:
        return len(self.starts) - 1

    def __getitem__(self, index: int | np.integer) -> Indices:
        return self.values[self.starts[index] : self.starts[index + 1]]

    @cached_property
    def lengths(self) -> Indices:
        return np.diff(self.starts)

    @property
    def owners(self) -> Indices:
        """For each value, the list that it is in."""
        return np.repeat(np.arange(len(self)), self.lengths)

    @property
    def positions(self) -> Indices:
        """For each value, its place in its list."""
        return ranges(0, self.lengths)

    def take(self, indices: Indices) -> Ragged:
        lengths = self.lengths[indices]
        values = self.values[ranges(self.starts[indices], lengths)]
        return Ragged.of_lengths(lengths, values)

    def map(self, table: Indices) -> Ragged:
        """Replaces each value `v` by `table[v]`."""
        return Ragged(self.starts, table[self.values])

    def expand(self, table: Ragged) -> Ragged:
        """Replaces each value `v` by all of the list `table[v]`."""
        taken = table.take(self.values)
        return Ragged(taken.starts[self.starts], taken.values)

    def sum(self, values: np.ndarray) -> np.ndarray:
        """Adds up, list by list, one integer for each value."""
        running = np.concatenate([np.zeros(1, values.dtype), np.cumsum(values)])
        return np.diff(running[self.starts])

    def transpose(self, count: int) -> Ragged:
        """For each of `count` values, the lists that hold it."""
        return Ragged.grouped(self.values, self.owners, count)

    def padded(self, width: int, fill: int) -> Int[np.ndarray, "lists width"]:
        table = np.full((len(self), width), fill)
        table[np.arange(width) < self.lengths[:, None]] = self.values
        return table

    def split(self, width: int) -> tuple["Ragged", Indices]:
        """Cuts the lists into pieces of at most `width`, and says whose each is."""
        counts = -(-self.lengths // width)
        owners = np.repeat(np.arange(len(self)), counts)
        starts = self.starts[owners] + width * ranges(0, counts)
        return Ragged(np.append(starts, len(self.values)), self.values), owners
