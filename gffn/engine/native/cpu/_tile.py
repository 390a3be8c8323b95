"""The rows of the tile of examples that a thread has in hand."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
from llvmlite import ir

from .._code import Buffer, Code
from .._local import Rows
from .._values import Number, Value, at_most, call

# Rows of a whole batch lie too far apart for the processor to guess the next.
_ROWS_AHEAD = 8


def prefetch(buffer: Buffer, first: Number, count: int) -> None:
    """Asks for entries that will soon be read, which may lie outside the array."""
    code, size = buffer.code, buffer.dtype.itemsize
    hints = [code.value(n).ir for n in (0, 3, 1)]  # data to read, for all caches
    for offset in range(0, count * size, 64):
        own = code.at(buffer.address + first * size + offset, buffer.dtype)
        call(code, "llvm.prefetch.p0", ir.VoidType(), own.pointer, *hints)


@dataclass(frozen=True)
class Packed:
    """Rows that follow each other."""

    buffer: Buffer
    lanes: int

    def at(self, row: Value) -> Buffer:
        return self.buffer + row.astype(np.int64) * self.lanes

    def __getitem__(self, row: Value) -> Value:
        return self.at(row).load(self.lanes)

    def __setitem__(self, row: Value, value: Value) -> None:
        self.at(row).store(value.spread(self.lanes))


@dataclass(frozen=True)
class Strided:
    """The tile's share of an array `[rows, batch]`, to be visited in one direction."""

    buffer: Buffer
    first_row: Number
    batch: Value
    lanes: int
    direction: int = 1

    def at(self, row: Value) -> Buffer:
        batch = self.batch.astype(np.int64)
        own = self.buffer + (row - self.first_row).astype(np.int64) * batch
        prefetch(own, batch * (self.direction * _ROWS_AHEAD), self.lanes)
        return own

    def __getitem__(self, row: Value) -> Value:
        return self.at(row).load(self.lanes)

    def __setitem__(self, row: Value, value: Value) -> None:
        self.at(row).store(value.spread(self.lanes))


@dataclass(frozen=True)
class Mirrored:
    """Rows that are also written to a second place."""

    rows: Rows
    copy: Rows

    def __getitem__(self, row: Value) -> Value:
        return self.rows[row]

    def __setitem__(self, row: Value, value: Value) -> None:
        self.rows[row] = self.copy[row] = value


@dataclass(frozen=True)
class Indirect:
    """Rows of which most are one constant row."""

    rows: Rows
    places: Buffer

    def __getitem__(self, row: Value) -> Value:
        return self.rows[self.places[row]]

    def __setitem__(self, row: Value, value: Value) -> None:
        self.rows[self.places[row]] = value


@dataclass(frozen=True)
class Tile:
    """The last tile of a ragged batch moves back to end with it, and so repeats some
    examples. These take no part in sums over the batch, and are not given out again.
    """

    code: Code
    batch: Value
    start: Value
    repeats: Value
    size: int
    lanes: int
    """Of one register."""

    def share(
        self, array: Buffer, first_row: Number = 0, direction: int = 1
    ) -> Strided:
        return Strided(array + self.start, first_row, self.batch, self.size, direction)

    def new_only(self, value: Value) -> Value:
        """The value with 0 in the lanes that repeat."""
        bits = value.spread(self.size).view("i")
        masks = self.code.table(np.repeat(np.array([0, -1], bits.dtype), self.size))
        return (bits & (masks + (self.size - self.repeats)).load(self.size)).view("f")


@contextmanager
def tiles(
    batch: Value, part: Value, parts: Value, size: int, lanes: int
) -> Iterator[Tile]:
    """A loop over one part of the tiles."""
    code, count = batch.builder, ((batch + (size - 1)) // size).astype(np.int64)
    first, stop = ((count * own // parts).astype(np.int32) for own in (part, part + 1))
    with code.loop(first, stop) as number:
        start = at_most(number * size, batch - size)
        yield Tile(code, batch, start, number * size - start, size, lanes)
