"""Code for dense layers whose features include a `Band`, at a cost that ignores its zeros.

The threads share out the sources. A source's features are worked out with the examples
in the lanes, and then the units lie in the lanes: a tile of them has its weights
transposed into scratch memory, where each example picks a few whole rows.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir

from ....compiler import Family
from ....neurons import Band
from .._arrays import Stored
from .._code import Buffer
from .._translate import Formula
from .._values import Number, Value, at_most, fold, lane_sum, transposed
from ._compile import Job
from ._threads import call_named, define, finish
from ._tile import Packed


class Settings(NamedTuple):
    family: Family
    rule: Formula
    dtype: np.dtype
    tile: int
    """In units."""
    lanes: int
    """Of one register. They divide the batch."""

    @property
    def lengths(self) -> dict[str, int]:
        """The rows that each field has among a tile's weights."""
        family = self.family
        return {name: math.prod(family.shapes[name]) for name in family.edge_fields}

    def n_scratch(self, batch: int, n_totals: int) -> int:
        """Two tiles of weights, a row for each result of the rule, and the totals."""
        results = self.rule.structure.num_leaves
        return 2 * sum(self.lengths.values()) * self.tile + results * batch + n_totals


class _Matrix(NamedTuple):
    first: Buffer
    stride: Number


@cache
def library(dtype: np.dtype, lanes: int) -> str:
    """Has a function that writes a matrix's transpose, in squares that may overlap."""
    module = ir.Module()
    code, (source, step, target, target_step, height, width) = define(
        module, f"transpose_{dtype}_{lanes}", 6
    )
    source, target = code.at(source, dtype), code.at(target, dtype)
    with code.either((height >= lanes) & (width >= lanes)) as branches:
        for branch, n in zip(branches, (lanes, 1), strict=True):
            with branch, code.loop(0, height, n) as i, code.loop(0, width, n) as j:
                i, j = at_most(i, height - n), at_most(j, width - n)
                rows = [(source + ((i + k) * step + j)).load(n) for k in range(n)]
                for k, column in enumerate(transposed(rows)):
                    (target + ((j + k) * target_step + i)).store(column)
    finish(code)
    return str(module)


class _Layer:
    """One block. A thread holds its totals as `[tiles, batch, tile]`."""

    def __init__(self, job: Job, settings: Settings):
        self.job, self.code, self.buffers = job, job.code, job.buffers
        self.settings, self.tile, self.lengths = (
            settings,
            settings.tile,
            settings.lengths,
        )
        self.units, self.slots, self.batch, self.n_totals = (
            job.buffers["sizes"][i].astype(np.int64) for i in range(4)
        )
        self.zero = job.code.value(0, settings.dtype).spread(settings.tile)

    def clear(self, entries: Buffer, count: Number) -> None:
        with self.code.loop(0, count, self.tile) as i:
            (entries + i).store(self.zero)

    @contextmanager
    def tiles(self) -> Iterator[tuple[Value, Value]]:
        """A loop that gives each one's first unit, and its number of units."""
        with self.code.loop(0, self.units, self.tile) as first:
            yield first, at_most(self.units - first, self.tile)

    def transpose(self, source: _Matrix, target: _Matrix, *shape: Number) -> None:
        ends = [n for own in (source, target) for n in (own.first.address, own.stride)]
        name = f"transpose_{self.settings.dtype}_{self.settings.lanes}"
        call_named(
            self.code, name, *(self.code.value(n, np.int64) for n in (*ends, *shape))
        )

    def totals(self, tiled: Buffer, first: Value) -> tuple[_Matrix, _Matrix]:
        """A tile's totals as XLA holds them, and as a thread does."""
        at = first * self.batch
        return _Matrix(self.buffers["totals"] + at, self.batch), _Matrix(
            tiled + at, self.tile
        )


class _Source:
    """The edges from one source."""

    def __init__(self, layer: _Layer, scratch: Buffer, slot: Value):
        self.layer, self.code, self.slot = layer, layer.code, slot
        self.settings, self.buffers = layer.settings, layer.buffers
        self.rule = self.settings.rule
        self.rows: dict[tuple[str, str], Packed] = {}
        for prefix in "param", "bar":
            for name, length in layer.lengths.items():
                self.rows[prefix, name] = Packed(scratch, layer.tile)
                scratch += length * layer.tile
        self.results = scratch

    def _result(self, number: int, dtype: Any) -> Buffer:
        return self.code.at((self.results + self.layer.batch * number).address, dtype)

    def _places(self, order: int) -> dict[str, Any]:
        """For each field, the numbers of the rule's results for it."""
        structure, lengths = self.rule.structure, self.layer.lengths
        numbers = structure.unflatten(range(structure.num_leaves))
        return dict(zip(lengths, numbers[order * len(lengths) :], strict=False))

    def work_out(self, *orders: int) -> None:
        """Stores the features of all examples, or at order 1 their slopes."""
        family, lanes, layer = self.settings.family, self.settings.lanes, self.layer
        # No feature depends on a parameter, so any memory will do for those.
        given = [(self.results, family.shapes[name]) for name in family.edge_fields]
        given += [
            (self.buffers[f"constant {n}"], shape) for n, _, shape in family.constants
        ]
        fields = [Stored(own, math.prod(s)) if s else own[0] for own, s in given]
        with self.code.loop(0, layer.batch, lanes) as first:
            at = self.slot * layer.batch + first
            results = self.rule((self.buffers["x"] + at).load(lanes), *fields)
            results = self.rule.structure.flatten_up_to(results)

            def keep(number: int, value: Value) -> None:
                (self._result(number, value.dtype) + first).store(value.spread(lanes))

            for name, place in (own for n in orders for own in self._places(n).items()):
                if isinstance(place, Band):
                    field = Stored(self.results, layer.lengths[name])
                    keep(
                        place.start,
                        field.clamped(results[place.start], len(place.values)),
                    )
                for number in place.values if isinstance(place, Band) else [place]:
                    value = results[number]
                    if "scale" in self.buffers:
                        value *= (self.buffers["scale"] + at).load(lanes)
                    keep(number, value)

    def picks(
        self, prefix: str, order: int, example: Value
    ) -> Iterator[tuple[Packed, Value, Value]]:
        """The rows that an example uses, in the fields that are given, with their factors."""
        for name, place in self._places(order).items():
            if f"{prefix} {name}" in self.buffers:
                start, numbers = self.code.value(0), [place]
                if isinstance(place, Band):
                    start, numbers = (
                        self._result(place.start, np.int32)[example],
                        place.values,
                    )
                rows = self.rows[prefix, name]
                for i, number in enumerate(numbers):
                    factor = self._result(number, self.settings.dtype)[example]
                    yield rows, start.astype(np.int64) + i, factor

    def fields(
        self, prefix: str, first: Value
    ) -> Iterator[tuple[_Matrix, _Matrix, int]]:
        """Each one's entries for a tile as XLA holds them, their rows, and how many."""
        slots = self.layer.slots
        for name, length in self.layer.lengths.items():
            if column := self.buffers.get(f"{prefix} {name}"):
                held = _Matrix(
                    column + (first * slots + self.slot) * length, slots * length
                )
                yield (
                    held,
                    _Matrix(self.rows[prefix, name].buffer, self.layer.tile),
                    length,
                )

    def stage(self, first: Value, count: Value) -> None:
        for held, rows, length in self.fields("param", first):
            with self.code.when(count < self.layer.tile):
                self.layer.clear(rows.first, length * self.layer.tile)
            self.layer.transpose(held, rows, count, length)

    def weighted(self, order: int, example: Value) -> Value:
        first, *others = (
            rows[row] * factor
            for rows, row, factor in self.picks("param", order, example)
        )
        return sum(others, first)


@contextmanager
def _sources(layer: _Layer, part: Value, scratch: Buffer) -> Iterator[_Source]:
    first, stop = (layer.slots * own // layer.job.parts for own in (part, part + 1))
    with layer.code.loop(first, stop) as slot:
        yield _Source(layer, scratch, slot)


def forward(
    job: Job, part: Value, scratch: Value, sums: Value, settings: Settings
) -> None:
    """The weights on the features, or with a `scale` on the slopes times that."""
    layer, code, order = _Layer(job, settings), job.code, int("scale" in job.buffers)
    layer.clear(tiled := code.at(sums, settings.dtype), layer.n_totals)
    with _sources(layer, part, code.at(scratch, settings.dtype)) as source:
        source.work_out(order)
        with layer.tiles() as (first, count):
            source.stage(first, count)
            totals = Packed(tiled + first * layer.batch, settings.tile)
            with code.loop(0, layer.batch) as example:
                totals[example] += source.weighted(order, example)


def collect(job: Job, sums: Value, stride: Value, settings: Settings) -> None:
    """Adds the parts' totals in order."""
    layer, code, tile = _Layer(job, settings), job.code, settings.tile
    tiled = code.at(sums, settings.dtype)
    with code.loop(1, job.parts) as part, code.loop(0, layer.n_totals, tile) as i:
        own = code.at(sums + part * stride, settings.dtype) + i
        (tiled + i).store((tiled + i).load(tile) + own.load(tile))
    with layer.tiles() as (first, count):
        held, own = layer.totals(tiled, first)
        layer.transpose(own, held, layer.batch, count)


def backprop(
    job: Job, part: Value, scratch: Value, sums: Value, settings: Settings
) -> None:
    layer, code, tile = _Layer(job, settings), job.code, settings.tile
    layer.clear(tiled := code.at(scratch, settings.dtype), layer.n_totals)
    with layer.tiles() as (first, count):
        layer.transpose(*layer.totals(tiled, first), count, layer.batch)
    with _sources(layer, part, tiled + layer.n_totals) as source:
        source.work_out(0, 1)
        x_bar = job.buffers["x_bar"] + source.slot * layer.batch
        with code.loop(0, layer.batch, settings.lanes) as example:
            (x_bar + example).store(layer.zero[0].spread(settings.lanes))
        with layer.tiles() as (first, count):
            source.stage(first, count)
            for _, rows, length in source.fields("bar", first):
                layer.clear(rows.first, length * tile)
            total_bars = Packed(tiled + first * layer.batch, tile)
            with code.loop(0, layer.batch) as example:
                bar = total_bars[example]
                owed = bar * source.weighted(1, example)
                for rows, row, factor in [*source.picks("bar", 0, example)]:
                    rows[row] += bar * factor
                x_bar[example] += lane_sum(fold(owed, min(settings.lanes, tile)))
            for held, rows, length in source.fields("bar", first):
                layer.transpose(rows, held, length, count)
