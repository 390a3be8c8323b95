"""Back-propagation over a walk, and the sums that make the parameters' cotangents."""

import math

import numpy as np

from ....compiler.native.tables import STAGED, Header
from ....neurons import Band
from .._arrays import Stored
from .._code import Buffer, Variable
from .._local import Unit, field_name
from .._values import Value, fold, row_sums
from ._compile import Job
from ._kernels import Edges, Settings, TileWalk, record, walks
from ._tile import Packed


class _Sums:
    """Adds up the parameters' cotangents over a tile, in the order in which they arise.

    Each is folded to one register and staged. A square of these then gives a register
    of sums, for a few shuffles each.
    """

    def __init__(self, walk: TileWalk, sums: Buffer):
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

    def __init__(self, walk: TileWalk, sums: Buffer):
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
        0, record(Header, job.buffers["header"]).n_sums, settings.lanes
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
    count = record(Header, buffers["header"]).n_sums
    total = added_parts(job, sums, stride, count, settings)
    for body, rules in enumerate(settings.rules.bodies):
        for field in rules.edge_fields + rules.unit_fields:
            if slots := buffers.get(field_name("slots", body, field)):
                with code.loop(0, slots[0]) as i:
                    buffers[field_name("bar", body, field)][i] = total[slots[i + 1]]
