"""The sweeps of `on_batch`, as loops over the tables of `compiler/native/batch_tables.py`.

A normalising unit needs all examples of its source. So here a unit takes the whole batch
before the next starts, and the threads share out the atoms of a level.
"""

import mmap
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ....compiler.native.batch_tables import Errand, Task
from ....neurons import NORM_STARTS, STATISTICS
from .._code import Buffer, Variable
from .._local import Local, Rows, Unit, field_name
from .._rules import Rules
from .._values import Number, Value, at_most, fold
from ._compile import Job
from ._kernels import Edges
from ._ports import Passage, Way, move
from ._reductions import joined
from ._threads import call_named, wait_for
from ._tile import Indirect, Tile

_HUGE_PAGE = 2**21


class Settings(NamedTuple):
    rules: Rules
    norms: tuple[int, ...]
    """The places of the normalising bodies."""
    dtype: np.dtype
    tile: int
    lanes: int


@dataclass(frozen=True)
class _Share:
    """A tile's share of an array with a row for each unit."""

    buffer: Buffer
    stride: Value
    lanes: int

    def __getitem__(self, row: Value) -> Value:
        return (self.buffer + row.astype(np.int64) * self.stride).load(self.lanes)

    def __setitem__(self, row: Value, value: Value) -> None:
        (self.buffer + row.astype(np.int64) * self.stride).store(
            value.spread(self.lanes)
        )


class _Part(NamedTuple):
    """A tile, with its share of the arrays."""

    tile: Tile
    values: _Share
    bars: _Share
    local: Local


class _Walk:
    def __init__(self, job: Job, settings: Settings):
        self.code, self.buffers = job.code, job.buffers
        self.settings, self.bodies = settings, settings.rules.bodies
        self.batch = job.buffers["header"][0].astype(np.int64)
        self.n_tiles = (self.batch + (settings.tile - 1)) // settings.tile
        self.zero = job.code.value(0, settings.dtype).spread(settings.tile)

    def run(
        self,
        number: Value,
        ended: Value,
        fresh: str,
        errands: Mapping[Errand, Callable[[Task], None]],
    ) -> None:
        code, width = self.code, len(Task._fields)
        task = Task(*(self.buffers["tasks"][number * width + i] for i in range(width)))
        with code.when(task.awaits.equals(0)):
            self._ask_for_huge_pages(self.buffers[fresh])
        wait_for(ended, task.awaits.astype(np.int64))
        for errand, emit in errands.items():
            with code.when(task.errand.equals(errand)):
                emit(task)

    def _ask_for_huge_pages(self, array: Buffer) -> None:
        """A large temporary comes fresh from the system at each call, and its small pages
        would take longer to fault in than the sweep to run. NumPy asks likewise.
        """
        if hasattr(mmap, "MADV_HUGEPAGE"):
            n_rows = self.buffers["header"][1].astype(np.int64)
            first = (array.address + (_HUGE_PAGE - 1)) & -_HUGE_PAGE
            stop = (array + n_rows * self.batch).address & -_HUGE_PAGE
            with self.code.when(stop > first):
                advice = first.full(mmap.MADV_HUGEPAGE)
                call_named(self.code, "madvise", first, stop - first, advice)

    @contextmanager
    def parts(self, task: Task | None = None) -> Iterator[_Part]:
        """A loop over the task's tiles, or over all."""
        code, size, buffers = self.code, self.settings.tile, self.buffers
        with code.loop(
            *((task.first, task.stop) if task else (0, self.n_tiles))
        ) as number:
            place = number.astype(np.int64) * size
            start = at_most(place, self.batch - size)
            tile = Tile(
                code, self.batch, start, place - start, size, self.settings.lanes
            )
            shares = {
                name: _Share(buffers[name] + start, self.batch, size)
                for name in ("values", "arguments", "scale")
                if name in buffers
            }
            rows: dict[str, Rows] = {**shares}
            if "scale" in rows:
                rows["scale"] = Indirect(rows["scale"], buffers["scale_of"])
            # Cotangents change in place, so no two tiles of them overlap.
            bars = buffers.get("bars", buffers["values"]) + place
            local = Local(code, self.settings.rules, buffers, rows, self.zero)
            yield _Part(
                tile, shares["values"], _Share(bars, self.n_tiles * size, size), local
            )

    def move(self, way: Way, port: str, tile: Tile, rows: _Share) -> None:
        table, adds = self.buffers[f"{port} rows"], self.code.value(False)
        own = table + 2, table[0], table[1], adds, rows.stride
        move(way, tile, Passage(self.buffers[port], rows.buffer, *own))

    def unit(self, number: Value) -> tuple[Unit, Edges]:
        width = len(Unit._fields) + len(Edges._fields)
        entry = self.buffers["units"] + number.astype(np.int64) * width
        *own, first_source, first_place = (entry[i] for i in range(width))
        return Unit(*own), Edges(self.buffers["sources"] + first_source, first_place)

    def _of(self, body: int, unit: Unit) -> Unit:
        """With its family as a constant, which leaves no choice among them in the code."""
        return unit._replace(body=self.code.value(body))

    def by_body(self, group: Value, emit: Callable[[int, Value, Value], None]) -> None:
        """Writes code for each family, which gets the range of the group's units."""
        first, stop = (self.buffers["groups"][group + i] for i in range(2))
        self.code.choose(
            self.unit(first)[0].body,
            range(len(self.bodies)),
            lambda body: emit(body, first, stop) or [],
            1,
        )

    def sums(self, terms: Callable[[_Part], list[Value]], count: int) -> list[Value]:
        """Over the batch. A few registers each keep the additions from waiting."""
        settings = self.settings
        width = min(settings.tile, settings.lanes * (4 if count == 1 else 2))
        totals = [Variable(self.zero[0].spread(width)) for _ in range(count)]
        with self.parts() as part:
            for total, term in zip(totals, terms(part), strict=True):
                total.value += fold(term.spread(settings.tile), width)
        return [_halved(total.value) for total in totals]

    def norm_params(self, body: int, edges: Edges) -> list[Value]:
        """A normalising unit's fields, with the batch's statistics among them."""
        source, count = edges.sources[0], self.batch.astype(self.zero.dtype)

        def mean_of(term: Callable[[Value], Value]) -> Value:
            return (
                self.sums(lambda p: [p.tile.new_only(term(p.values[source]))], 1)[0]
                / count
            )

        mean = mean_of(lambda x: x)
        variance = mean_of(lambda x: (x - mean) * (x - mean))
        own = (field_name("param", body, f) for f in NORM_STARTS if f not in STATISTICS)
        return [
            *(self.buffers[name][edges.first_place] for name in own),
            mean,
            variance,
        ]

    def record(
        self, prefix: str, body: int, place: Number, values: Mapping[str, Value]
    ) -> None:
        for field, value in values.items():
            if array := self.buffers.get(field_name(prefix, body, field)):
                array[place] = value


def _halved(x: Value) -> Value:
    """The sum of the lanes."""
    return x if x.lanes == 1 else _halved(fold(x, x.lanes // 2))


class _Forward(_Walk):
    """Definition 7."""

    def enter(self, task: Task) -> None:
        with self.parts(task) as part:
            for name in "values", "arguments":
                if name in self.buffers:
                    cleared = self.buffers[f"cleared {name}"]
                    with self.code.loop(0, cleared[0]) as i:
                        part.local.rows[name][cleared[i + 1]] = self.zero
            self.move("take", "inputs", part.tile, part.values)

    def groups(self, task: Task) -> None:
        with self.code.loop(task.first, task.stop) as group:
            self.by_body(group, self._group)

    def _group(self, body: int, first: Value, stop: Value) -> None:
        if body in self.settings.norms:
            return self._normalise(body, first, stop)
        # The atom's units read the same rows, of which one tile stays in cache.
        with self.parts() as part, self.code.loop(first, stop) as number:
            unit, (sources, place) = self.unit(number)

            def term(i: Value) -> Value:
                return part.local.term(body, place + i, part.values[sources[i]])

            total = joined("sum", term, unit.fan_in, self.zero)
            part.local.finish_forward(self._of(body, unit), total)

    def _normalise(self, body: int, first: Value, stop: Value) -> None:
        with self.code.loop(first, stop) as number:
            unit, edges = self.unit(number)
            params, source = self.norm_params(body, edges), edges.sources[0]
            fields = dict(zip(NORM_STARTS, params, strict=True))
            self.record("found", body, edges.first_place, fields)
            with self.parts() as part:
                (total,) = self.bodies[body].term(part.values[source], *params)
                part.local.finish_forward(self._of(body, unit), total)

    def leave(self, task: Task) -> None:
        with self.parts(task) as part:
            self.move("give", "results", part.tile, part.values)


class _Backprop(_Walk):
    """Theorems 2 to 5. Each row pulls its cotangent from its successors, equation (24),
    and each atom then adds up its own parameters'. So no two threads write to one place.
    """

    def enter(self, task: Task) -> None:
        with self.parts(task) as part:
            self.move("take", "seeds", part.tile, part.bars)

    def _pull(self, part: _Part, row: Value) -> Value:
        buffers, total = self.buffers, Variable(self.zero)
        with self.code.when(buffers["is_seeded"][row] > 0):
            total.value = part.bars[buffers["slot_of"][row]]
        starts = buffers["starts"] + row.astype(np.int64) * len(self.bodies)
        for body in range(len(self.bodies)):
            if body not in self.settings.norms:
                with self.code.loop(starts[body], starts[body + 1]) as edge:
                    entry = buffers["pulls"] + edge.astype(np.int64) * 2
                    by_x = part.local.term_partials(body, entry[1], part.values[row])[0]
                    total.value += part.bars[entry[0]] * by_x
        return total.value

    def groups(self, task: Task) -> None:
        with self.code.loop(task.first, task.stop) as i:
            self.by_body(task.first + task.stop - 1 - i, self._group)

    def _group(self, body: int, first: Value, stop: Value) -> None:
        with self.code.loop(first, stop) as number:
            unit, edges = self.unit(number)
            slot = self.buffers["slot_of"][unit.row]
            self._unit(body, self._of(body, unit), slot)
            if body in self.settings.norms:
                self._normalisation(body, edges, slot)
        fields = self.bodies[body].edge_fields
        is_wanted = any(field_name("bar", body, f) in self.buffers for f in fields)
        if is_wanted and body not in self.settings.norms:
            self._edges(body, first, stop)

    def _unit(self, body: int, unit: Unit, slot: Value) -> None:
        """Leaves the cotangent of the unit's total in its slot, with 0 for repeats."""
        fields = self.bodies[body].unit_fields

        def terms(part: _Part) -> list[Value]:
            z_bar = self._pull(part, unit.row) * part.local.slope(unit)
            partials = part.local.combine_partials(body, unit)
            part.bars[slot], *own = (part.tile.new_only(z_bar * by) for by in partials)
            return own

        bars = self.sums(terms, len(fields))
        self.record("bar", body, unit.place, dict(zip(fields, bars, strict=True)))

    def _edges(self, body: int, first: Value, stop: Value) -> None:
        """Each source's row stays in cache for all the atom's units."""
        (unit, edges), fields = self.unit(first), self.bodies[body].edge_fields
        slot = self.buffers["slot_of"][unit.row]
        with (
            self.code.loop(0, unit.fan_in) as i,
            self.code.loop(0, stop - first) as own,
        ):
            source, place = edges.sources[i], edges.first_place + own * unit.fan_in + i

            def terms(part: _Part) -> list[Value]:
                _, *partials = part.local.term_partials(
                    body, place, part.values[source]
                )
                return [part.bars[slot + own] * by for by in partials]

            bars = self.sums(terms, len(fields))
            self.record("bar", body, place, dict(zip(fields, bars, strict=True)))

    def _normalisation(self, body: int, edges: Edges, slot: Value) -> None:
        """Through the term and both statistics; `engine/xla/_batch_norm.py` derives it."""
        params, source = self.norm_params(body, edges), edges.sources[0]

        def products(part: _Part) -> list[Value]:
            partials = self.bodies[body].term_partials(part.values[source], *params)
            return [part.bars[slot] * by for by in partials]

        sums = self.sums(lambda part: products(part)[1:], len(NORM_STARTS))
        bars = dict(zip(NORM_STARTS, sums, strict=True))
        self.record("bar", body, edges.first_place, bars)
        count, mean = self.batch.astype(self.zero.dtype), params[-len(STATISTICS)]
        by_mean, by_variance = bars["mean"] / count, 2 * bars["variance"] / count
        with self.parts() as part:
            centred = part.values[source] - mean
            part.bars[slot] = products(part)[0] + by_mean + by_variance * centred

    def inputs(self, task: Task) -> None:
        with self.code.loop(task.first, task.stop) as row, self.parts() as part:
            part.bars[row] = self._pull(part, row)

    def leave(self, task: Task) -> None:
        with self.parts(task) as part:
            self.move("give", "results", part.tile, part.bars)


def forward(
    job: Job, number: Value, _: Value, ended: Value, settings: Settings
) -> None:
    walk = _Forward(job, settings)
    errands = {Errand.ENTER: walk.enter, Errand.GROUPS: walk.groups}
    walk.run(number, ended, "values", errands | {Errand.LEAVE: walk.leave})


def backprop(
    job: Job, number: Value, _: Value, ended: Value, settings: Settings
) -> None:
    walk = _Backprop(job, settings)
    errands = {Errand.ENTER: walk.enter, Errand.GROUPS: walk.groups}
    if "results" in job.buffers:
        errands |= {Errand.INPUTS: walk.inputs, Errand.LEAVE: walk.leave}
    walk.run(number, ended, "bars", errands)
