"""The rows of the tile of examples that a thread has in hand, and their way in and out."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
from llvmlite import ir

from .._code import Buffer, Code
from .._local import Rows
from .._values import Number, Value, at_most, call, transposed

# Columns are transposed in runs this long, whose rows stay in the first-level cache.
_RUN = 128
# Rows of a whole batch lie too far apart for the processor to guess the next.
_ROWS_AHEAD = 8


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
        code, batch = self.buffer.code, self.batch.astype(np.int64)
        own, size = (
            self.buffer + (row - self.first_row).astype(np.int64) * batch,
            self.buffer.dtype.itemsize,
        )
        ahead = own.address + batch * (self.direction * _ROWS_AHEAD * size)
        for offset in range(0, self.lanes * size, 64):
            hints = (
                code.value(n).ir for n in (0, 3, 1)
            )  # data to read, for all caches
            call(
                code,
                "llvm.prefetch.p0",
                ir.VoidType(),
                code.at(ahead + offset, own.dtype).pointer,
                *hints,
            )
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

    def _line(self, array: Buffer, width: Value, example: Value) -> Buffer:
        return array + (self.start + example).astype(np.int64) * width.astype(np.int64)

    def _blocks(self, width: Value, visit: Callable[[Value, Value, int], None]) -> None:
        """Covers the tile's share of an array `[batch, width]` with squares."""
        code, whole = self.code, width & -self.lanes
        if self.lanes > 1:
            with (
                code.loop(0, whole, _RUN) as run,
                code.loop(0, self.size, self.lanes) as example,
                code.loop(run, at_most(run + _RUN, whole), self.lanes) as column,
            ):
                visit(example, column, self.lanes)
        with (
            code.loop(whole if self.lanes > 1 else 0, width) as column,
            code.loop(0, self.size) as example,
        ):
            visit(example, column, 1)

    def take(
        self,
        array: Buffer,
        width: Value,
        by_example: bool,
        rows: Packed,
        row_of: Callable[[Value], Value],
        adds: bool = False,
    ) -> None:
        """Copies or adds an array's columns, or else its rows, to the tile's rows."""

        def put(place: Buffer, value: Value) -> None:
            place.store(place.load(value.lanes) + value if adds else value)

        def square(example: Value, column: Value, side: int) -> None:
            lines = [
                (self._line(array, width, example + i) + column).load(side)
                for i in range(side)
            ]
            for i, own in enumerate(transposed(lines)):
                put(rows.at(row_of(column + i)) + example, own)

        if by_example:
            return self._blocks(width, square)
        with self.code.loop(0, width) as i:
            put(rows.at(row_of(i)), self.share(array)[i])

    def give(
        self,
        array: Buffer,
        width: Value,
        by_example: bool,
        rows: Packed,
        row_of: Callable[[Value], Value],
    ) -> None:
        code = self.code

        def square(example: Value, column: Value, side: int) -> None:
            own = [
                (rows.at(row_of(column + i)) + example).load(side) for i in range(side)
            ]
            for i, line in enumerate(transposed(own)):
                with code.when(example + i >= self.repeats):
                    (self._line(array, width, example + i) + column).store(line)

        if by_example:
            return self._blocks(width, square)
        with code.loop(0, width) as i, code.either(self.repeats > 0) as (some, every):
            with some:
                target, own = self.share(array).at(i), rows.at(row_of(i))
                with code.loop(self.repeats, self.size) as example:
                    target[example] = own[example]
            with every:
                self.share(array)[i] = rows[row_of(i)]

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
