"""The forward sweeps as loops over the tables of `compiler/native/tables.py`.

A tile of examples goes through all units before the next starts, on rows that stay in
the thread's cache.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from ....compiler.native.tables import Header, Room, Sweep
from .._code import Buffer
from .._local import Local, Rows, Unit
from .._rules import Rules
from .._values import Value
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


def record[Fields: (Header, Room)](kind: type[Fields], buffer: Buffer) -> Fields:
    return kind(*(buffer[i] for i in range(len(kind._fields))))  # pyright: ignore


class TileWalk:
    """The code for one tile."""

    def __init__(self, job: Job, tile: Tile, scratch: Buffer, settings: Settings):
        self.code, self.buffers = job.code, job.buffers
        self.tile, self.settings = tile, settings
        self.header, self.sweep = record(Header, job.buffers["header"]), settings.sweep
        self.zero = job.code.value(0, settings.dtype).spread(tile.size)
        whole = Packed(scratch, tile.size)
        starts = record(Room, job.buffers["room"])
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
        if name == "arguments" and self.sweep.dropped_only:
            return Indirect(
                self.tile.share(self.buffers[name]), self.buffers["scale_of"]
            )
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
def walks(
    job: Job, part: Value, scratch: Value, settings: Settings
) -> Iterator[TileWalk]:
    batch = record(Header, job.buffers["header"]).batch
    with tiles(batch, part, job.parts, settings.tile, settings.lanes) as tile:
        yield TileWalk(job, tile, job.code.at(scratch, settings.dtype), settings)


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
        if "arguments" in kept and walk.sweep.dropped_only:  # some may be no unit's
            with job.code.loop(0, job.buffers["scale rows"][0]) as i:
                walk.tile.share(job.buffers["arguments"])[i] = walk.zero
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
