"""Moves rows between a tile and the arrays that XLA holds.

These two functions are compiled once for all kernels with tiles of one shape.
"""

from collections.abc import Callable
from functools import cache
from typing import Literal, NamedTuple

import numpy as np
from llvmlite import ir

from .._code import Buffer
from .._values import Value, at_most, transposed
from ._threads import call_named, define, finish
from ._tile import Tile

# Columns are transposed in runs this long, whose rows stay in the first-level cache.
_RUN = 128


type Way = Literal["take", "give"]


class Passage(NamedTuple):
    """Between the tile's `rows` and an array of shape `[width, batch]`."""

    array: Buffer
    rows: Buffer
    row_of: Buffer
    width: Value
    by_example: Value
    """Whether the array lies transposed."""
    adds: Value
    stride: Value
    """The entries from one of the tile's rows to the next."""


def move(way: Way, tile: Tile, passage: Passage) -> None:
    numbers = *passage[3:], tile.batch, tile.start, tile.repeats
    arguments = [b.address for b in passage[:3]] + [n.astype(np.int64) for n in numbers]
    name = f"{way}_{passage.array.dtype}_{tile.size}_{tile.lanes}"
    call_named(tile.code, name, *arguments)


class _Mover:
    def __init__(self, tile: Tile, passage: Passage):
        self.code, self.tile, self.passage = tile.code, tile, passage
        self.share = tile.share(passage.array)

    def _row(self, column: Value) -> Buffer:
        row = self.passage.row_of[column].astype(np.int64)
        return self.passage.rows + row * self.passage.stride

    def _line(self, example: Value) -> Buffer:
        return self.passage.array + (self.tile.start + example) * self.passage.width

    def _cover(
        self, square: Callable[[Value, Value, int], None], row: Callable[[Value], None]
    ) -> None:
        code, width, (size, lanes) = (
            self.code,
            self.passage.width,
            (self.tile.size, self.tile.lanes),
        )
        with code.either(self.passage.by_example > 0) as (by_example, by_row):
            with by_row, code.loop(0, width) as column:
                row(column)
            with by_example:
                whole = width & -lanes
                with (
                    code.loop(0, whole, _RUN) as run,
                    code.loop(0, width.full(size), lanes) as example,
                    code.loop(run, at_most(run + _RUN, whole), lanes) as column,
                ):
                    square(example, column, lanes)
                with (
                    code.loop(whole, width) as column,
                    code.loop(0, width.full(size)) as example,
                ):
                    square(example, column, 1)

    def take(self) -> None:
        def put(places: list[Buffer], values: list[Value]) -> None:
            with self.code.either(self.passage.adds > 0) as (adds, sets):
                with adds:
                    for place, value in zip(places, values, strict=True):
                        place.store(place.load(value.lanes) + value)
                with sets:
                    for place, value in zip(places, values, strict=True):
                        place.store(value)

        def square(example: Value, column: Value, side: int) -> None:
            lines = [(self._line(example + i) + column).load(side) for i in range(side)]
            put(
                [self._row(column + i) + example for i in range(side)],
                transposed(lines),
            )

        self._cover(
            square, lambda column: put([self._row(column)], [self.share[column]])
        )

    def give(self) -> None:
        code, repeats = self.code, self.tile.repeats

        def square(example: Value, column: Value, side: int) -> None:
            rows = [(self._row(column + i) + example).load(side) for i in range(side)]
            for i, line in enumerate(transposed(rows)):
                with code.when(example + i >= repeats):
                    (self._line(example + i) + column).store(line)

        def row(column: Value) -> None:
            own, target = self._row(column), self.share.at(column)
            with code.either(repeats > 0) as (some, every):
                with some, code.loop(repeats, self.tile.size) as example:
                    target[example] = own[example]
                with every:
                    target.store(own.load(self.tile.size))

        self._cover(square, row)


@cache
def source(dtype: np.dtype, size: int, lanes: int) -> str:
    module = ir.Module()
    for write in _Mover.take, _Mover.give:
        name = f"{write.__name__}_{dtype}_{size}_{lanes}"
        code, (array, rows, row_of, *numbers) = define(module, name, 10)
        buffers = code.at(array, dtype), code.at(rows, dtype), code.at(row_of, np.int32)
        batch, start, repeats = numbers[4:]
        tile = Tile(code, batch, start, repeats, size, lanes)
        write(_Mover(tile, Passage(*buffers, *numbers[:4])))
        finish(code)
    return str(module)
