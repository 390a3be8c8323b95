"""The sweeps as loops over a walk's tables, which `compiler/native/tables.py` describes.

A tile of examples goes through all units before the next starts, on rows that stay in
the thread's cache.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from ....compiler.native.tables import STAGED, Header, Room, Sweep
from ....neurons import Band
from .._arrays import Stored
from .._code import Buffer, Variable
from .._local import Local, Rows, Unit, field_name
from .._rules import Rules
from .._values import Value, fold, row_sums
from ._compile import Job
from ._ports import Passage, Way, move
from ._reductions import Slots, joined
from ._tile import Indirect, Mirrored, Packed, Tile, tiles


class Settings(NamedTuple):
    """All that a kernel's code depends on, besides the names of its buffers."""

    rules: Rules
    sweep: Sweep
    dtype: np.dtype
    tile: int
    lanes: int
    """Of one register."""


class Edges(NamedTuple):
    """Those into one unit."""

    sources: Buffer
    first_place: Value


def _fields[Fields: (Header, Room)](kind: type[Fields], buffer: Buffer) -> Fields:
    return kind(*(buffer[i] for i in range(len(kind._fields))))  # pyright: ignore


class _Walk:
    """The code for one tile."""

    def __init__(self, job: Job, tile: Tile, scratch: Buffer, settings: Settings):
        self.code, self.buffers = job.code, job.buffers
        self.tile, self.settings = tile, settings
        self.header, self.sweep = _fields(Header, job.buffers["header"]), settings.sweep
        self.zero = job.code.value(0, settings.dtype).spread(tile.size)
        whole = Packed(scratch, tile.size)
        starts = _fields(Room, job.buffers["room"])
        self.room = Room(*(Packed(whole.at(start), tile.size) for start in starts))
        jets = settings.rules.jets
        self.slots = Slots(self.room.terms, self.room.partials, self.zero, jets)
        self.rows: dict[str, Rows] = {"values": self.room.values}
        if "scale" in self.buffers:
            self.move("take", "scale", self.room.scale)
            self.room.scale[self.buffers["scale rows"][0]] = self.zero.full(1)
            self.rows["scale"] = Indirect(self.room.scale, self.buffers["scale_of"])
        self.move("take", "inputs", self.room.values)
        self.move("take", "earlier", self.room.values)

    def move(
        self,
        way: Way,
        port: str,
        rows: Packed,
        adds: bool = False,
        array: Buffer | None = None,
    ) -> None:
        """`array` takes the place of the port's own."""
        if port in self.buffers:
            table, flag = self.buffers[f"{port} rows"], self.code.value(adds)
            own = (
                rows.buffer,
                table + 2,
                table[0],
                table[1],
                flag,
                self.code.value(rows.lanes),
            )
            move(way, self.tile, Passage(array or self.buffers[port], *own))

    def local(self, **rows: Rows) -> Local:
        return Local(
            self.code, self.settings.rules, self.buffers, self.rows | rows, self.zero
        )

    def stored(self, name: str, direction: int = 1) -> Rows:
        """The walk's own rows of a residual."""
        return self.tile.share(self.buffers[name], self.header.first_row, direction)

    def unit(self, number: Value) -> tuple[Unit, Edges]:
        width = len(Unit._fields) + len(Edges._fields)
        entry = self.buffers["units"] + number.astype(np.int64) * width
        *own, first_source, first_place = (entry[i] for i in range(width))
        return Unit(*own), Edges(self.buffers["sources"] + first_source, first_place)

    @contextmanager
    def units(self) -> Iterator[tuple[Unit, Edges]]:
        with self.code.loop(self.header.first_unit, self.header.stop_unit) as number:
            yield self.unit(number)

    def by_body(self, unit: Unit, emit: Callable[[int], list[Value]]) -> list[Value]:
        bodies = range(len(self.settings.rules.bodies))
        return self.code.choose(unit.body, bodies, emit, self.tile.size)

    def terms(self, local: Local, body: int, edges: Edges) -> Callable[[Value], Value]:
        values = self.room.values
        return lambda i: local.term(
            body, edges.first_place + i, values[edges.sources[i]]
        )

    def evaluate(self, local: Local) -> None:
        """Definition 7."""
        with self.units() as (unit, edges):
            self.evaluate_unit(local, unit, edges)

    def evaluate_unit(self, local: Local, unit: Unit, edges: Edges) -> None:
        def total(body: int) -> Value:
            name = local.rules.bodies[body].reduction
            return self.slots.reduce(name, self.terms(local, body, edges), unit.fan_in)

        local.finish_forward(unit, *self.by_body(unit, lambda body: [total(body)]))

    def recall(self, direction: int, reads_sources: bool) -> None:
        """Makes the residuals available to a derivative sweep."""
        if self.sweep.recomputes:
            if self.sweep.has_arguments:
                self.rows["arguments"] = self.room.arguments
            return self.evaluate(self.local())
        if self.sweep.has_arguments:
            self.rows["arguments"] = self.stored("arguments", direction)
        if reads_sources:
            stored = self.stored("values")
            with self.code.loop(self.header.first_row, self.header.stop_row) as row:
                self.room.values[row] = stored[row]
        else:
            self.rows["values"] = self.stored("values", direction)

    def seed(self) -> Rows:
        """Gives what enters at each row. Rows at which nothing can are never touched."""
        with self.code.loop(0, self.header.n_cleared) as i:
            self.room.derivatives[self.buffers["cleared"][i]] = self.zero
        self.move("take", "seeds", self.room.derivatives, adds=True)
        return Indirect(self.room.derivatives, self.buffers["seed_of"])


@contextmanager
def walks(job: Job, part: Value, scratch: Value, settings: Settings) -> Iterator[_Walk]:
    batch = _fields(Header, job.buffers["header"]).batch
    with tiles(batch, part, job.parts, settings.tile, settings.lanes) as tile:
        yield _Walk(job, tile, job.code.at(scratch, settings.dtype), settings)


def forward(
    job: Job, part: Value, scratch: Value, sums: Value, settings: Settings
) -> None:
    with walks(job, part, scratch, settings) as walk:
        kept = {
            name: walk.stored(name)
            for name in ("values", "arguments")
            if name in job.buffers
        }
        for rows in kept.values():
            with job.code.loop(0, walk.header.n_cleared) as i:
                rows[job.buffers["cleared"][i]] = walk.zero
        if "values" in kept:
            kept["values"] = Mirrored(walk.room.values, kept["values"])
        walk.evaluate(walk.local(**kept))
        walk.move("give", "results", walk.room.values)


def direct(
    job: Job, part: Value, scratch: Value, sums: Value, settings: Settings
) -> None:
    """Theorem 1."""
    with walks(job, part, scratch, settings) as walk:
        walk.recall(1, reads_sources=True)
        room = walk.room
        local = walk.local(d_values=room.derivatives, d_entries=walk.seed())
        with walk.units() as (unit, edges):

            def total_dot(body: int) -> Value:
                rules = settings.rules.bodies[body]

                def term_dot(i: Value) -> Value:
                    source = edges.sources[i]
                    x_dot = room.derivatives[source] if walk.sweep.passes else None
                    own = local.term_dot(
                        body, edges.first_place + i, room.values[source], x_dot
                    )
                    return own if rules.is_sum else local.times(own, room.partials[i])

                if not rules.is_sum:
                    walk.slots.differentiate(
                        rules.reduction, walk.terms(local, body, edges), unit.fan_in
                    )
                return joined("sum", term_dot, unit.fan_in, walk.zero)

            local.finish_direct(
                unit, *walk.by_body(unit, lambda body: [total_dot(body)])
            )
        walk.move("give", "results", room.derivatives)


class _Sums:
    """Adds up the parameters' cotangents over a tile, in the order in which they arise.

    Each is folded to one register and staged. A square of these then gives a register
    of sums, for a few shuffles each.
    """

    def __init__(self, walk: _Walk, sums: Buffer):
        self.walk, self.code, self.sums = walk, walk.code, sums
        self.stage = Packed(walk.room.stage.buffer, walk.tile.lanes)
        self.staged = Variable(self.code.value(0, np.int64))
        self.done = Variable(self.code.value(0, np.int64))

    def add(
        self,
        body: int,
        fields: tuple[str, ...],
        place: Value,
        bar: Value,
        partials: list,
    ) -> None:
        """`bar` is already 0 for repeated examples. Its factor might be infinite."""
        new_only = self.walk.tile.new_only
        for name, partial in zip(fields, partials, strict=True):
            if field_name("bar", body, name) not in self.walk.buffers:
                continue
            if isinstance(partial, Band):
                # A shaped field's sums lie in its own order, and are not staged.
                length = math.prod(self.walk.settings.rules.bodies[body].shapes[name])
                first = self.walk.buffers[field_name("slots", body, name)][1]
                own = self.sums + first + place.astype(np.int64) * length
                shares = [bar * new_only(value) for value in partial.values]
                Stored(own, length).add(partial.start, shares)
            else:
                own = bar * new_only(partial)
                self.stage[self.staged.value] = fold(own, self.stage.lanes)
                self.staged.value += 1

    def flush(self, count: Value) -> None:
        lanes = self.stage.lanes
        with self.code.loop(0, count, lanes) as first:
            own = self.sums + (self.done.value + first)
            own.store(
                own.load(lanes)
                + row_sums([self.stage[first + i] for i in range(lanes)])
            )
        self.done.value += count

    def flush_if_full(self) -> None:
        with self.code.when(self.staged.value >= STAGED):
            self.flush(whole := self.staged.value & -self.stage.lanes)
            self.staged.value -= whole
            with self.code.loop(0, self.staged.value) as i:
                self.stage[i] = self.stage[whole + i]


class _Backprop:
    """Equation (24). A row pulls its share from each successor that sums its terms: one
    read gives both the row's cotangent and the edge's. Other reductions push theirs.
    """

    def __init__(self, walk: _Walk, sums: Buffer):
        self.walk, self.bodies, self.sums = (
            walk,
            walk.settings.rules.bodies,
            _Sums(walk, sums),
        )
        self.pulled = [
            body
            for body, own in enumerate(self.bodies)
            if own.is_sum and walk.sweep.pulls
        ]
        walk.recall(-1, reads_sources=len(self.pulled) < len(self.bodies))
        self.seeds, self.local = walk.seed(), walk.local()
        self.next_pull = Variable(walk.header.first_pull)

    def _pull(self, visit: Value, row: Value, x: Value, passes: bool) -> Value:
        walk, total, pulled = self.walk, Variable(self.seeds[row]), self.pulled
        for i, body in enumerate(pulled):
            stop = walk.buffers["stops"][visit.astype(np.int64) * len(pulled) + i]
            with walk.code.loop(self.next_pull.value, stop) as edge:
                entry = walk.buffers["pulls"] + edge.astype(np.int64) * 2
                bar = walk.room.total_bars[entry[0]]
                by_x, *by_field = self.local.term_partials(body, entry[1], x)
                if passes:
                    by_x = self.local.term_secant(body, entry[1], row, x, by_x)
                    total.value += self.local.owed(bar, by_x)
                self.sums.add(
                    body, self.bodies[body].edge_fields, entry[1], bar, by_field
                )
            self.next_pull.value = stop
        return total.value

    def _finish(
        self, body: int, unit: Unit, edges: Edges, y_bar: Value, slope: Value
    ) -> None:
        walk, rules, room = self.walk, self.bodies[body], self.walk.room
        by_total, *by_field = self.local.combine_partials(body, unit)
        owed, new_only = self.local.owed, walk.tile.new_only
        z_bar = owed(y_bar, slope)
        self.sums.add(body, rules.unit_fields, unit.place, new_only(z_bar), by_field)
        if body in self.pulled:
            total_bar = owed(z_bar, by_total)
            if self.local.has_baseline:
                total_bar = y_bar * self.local.unit_secant(unit, slope * by_total)
            room.total_bars[unit.row] = new_only(total_bar)
            return
        if not rules.is_sum:
            terms = walk.terms(self.local, body, edges)
            walk.slots.differentiate(rules.reduction, terms, unit.fan_in)
        with walk.code.loop(0, unit.fan_in) as i:
            source, bar = edges.sources[i], owed(z_bar, by_total)
            bar = new_only(bar if rules.is_sum else owed(bar, room.partials[i]))
            by_x, *by_field = self.local.term_partials(
                body, edges.first_place + i, room.values[source]
            )
            if walk.sweep.passes:
                room.derivatives[source] += owed(bar, by_x)
            self.sums.add(body, rules.edge_fields, edges.first_place + i, bar, by_field)

    def run(self) -> None:
        walk, header, room = self.walk, self.walk.header, self.walk.room
        visits = walk.buffers["visits"]
        with walk.code.loop(header.first_visit, header.first_outer_visit) as visit:
            unit, edges = walk.unit(visits[visit])
            x = self.local.rows["values"][unit.row]
            y_bar = self._pull(visit, unit.row, x, walk.sweep.passes)
            if walk.sweep.gives_own:
                room.derivatives[unit.row] = y_bar
            slope = self.local.slope(unit)
            walk.by_body(
                unit, lambda body: self._finish(body, unit, edges, y_bar, slope) or []
            )
            self.sums.flush_if_full()
        with walk.code.loop(header.first_outer_visit, header.stop_visit) as visit:
            row, passes = visits[visit], walk.sweep.passes and walk.sweep.gives_outer
            x_bar = self._pull(visit, row, room.values[row], passes)
            if passes:
                room.derivatives[row] = x_bar
            self.sums.flush_if_full()
        self.sums.flush(self.sums.staged.value)
        if table := walk.buffers.get("share rows"):
            with walk.code.loop(0, table[0]) as i:
                row, there = table[i + 2], walk.buffers["baseline values"]
                room.derivatives[row] *= room.values[row] - there[row]
        walk.move("give", "results", room.derivatives)


def backprop(
    job: Job, part: Value, scratch: Value, sums: Value, settings: Settings
) -> None:
    """Theorems 2 to 5."""
    own, zero = job.code.at(sums, settings.dtype), job.code.value(0, settings.dtype)
    with job.code.loop(
        0, _fields(Header, job.buffers["header"]).n_sums, settings.lanes
    ) as i:
        (own + i).store(zero.spread(settings.lanes))
    with walks(job, part, scratch, settings) as walk:
        _Backprop(walk, own).run()


def added_parts(
    job: Job, sums: Value, stride: Value, count: Value, settings: Settings
) -> Buffer:
    """Adds the parts' sums, in order, to the first's."""
    code, lanes, total = job.code, settings.lanes, job.code.at(sums, settings.dtype)
    with code.loop(1, job.parts) as part, code.loop(0, count, lanes) as i:
        own = code.at(sums + part * stride, settings.dtype) + i
        (total + i).store((total + i).load(lanes) + own.load(lanes))
    return total


def collect(job: Job, sums: Value, stride: Value, settings: Settings) -> None:
    """Gives each parameter its sum."""
    code, buffers = job.code, job.buffers
    count = _fields(Header, buffers["header"]).n_sums
    total = added_parts(job, sums, stride, count, settings)
    for body, rules in enumerate(settings.rules.bodies):
        for field in rules.edge_fields + rules.unit_fields:
            if slots := buffers.get(field_name("slots", body, field)):
                with code.loop(0, slots[0]) as i:
                    buffers[field_name("bar", body, field)][i] = total[slots[i + 1]]
