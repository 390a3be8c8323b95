"""A population's kernels. Each unpacks one member's tables into those of a walk, in the
thread's scratch memory, and then runs the walk's own kernel.

The tables may hold anything, and no one has checked them. So every number is clamped to
the capacity here, before it becomes part of an address.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from ...compiler.members import Capacity, words
from ...compiler.native.tables import Header
from ..native._code import Buffer, Variable
from ..native._local import Unit, field_name
from ..native._values import Value, at_least, at_most, where
from ..native.cpu import _backprop
from ..native.cpu import _kernels as kernels
from ..native.cpu._compile import Job


class Bounds(NamedTuple):
    """A kernel's operand of that name, so that its code serves every capacity."""

    batch: Any
    n_members: Any
    n_inputs: Any
    n_outputs: Any
    is_shared: Any
    units: Any
    edges: Any
    member_units: Any
    member_edges: Any
    fan_in: Any
    unpacked: Any
    """The 32-bit words of scratch memory before those that hold the unpacked tables."""


class Settings(NamedTuple):
    walk: kernels.Settings
    write: Callable[..., None]
    """The walk's kernel."""
    columns: tuple[tuple[tuple[str, int], ...], ...]
    """For each body, its fields with their columns."""
    edge_columns: frozenset[int]


_RECORD = len(Unit._fields) + len(kernels.Edges._fields)
_PORT = 2
"""The entries of a port's table that come before its rows."""


def n_unpacked(capacity: Capacity) -> int:
    sizes = capacity.sizes
    tables = _RECORD * sizes.member_units + sizes.member_edges + words.SPILL
    return len(Header._fields) + _PORT + capacity.n_outputs + tables


class _Member:
    def __init__(self, job: Job, settings: Settings):
        self.job, self.code, self.settings = job, job.code, settings
        bounds, starts = job.buffers["bounds"], job.buffers["sections"]
        self.bounds = Bounds(*(bounds[i] for i in range(len(Bounds._fields))))
        whole = job.code.at(job.buffers["words"].address, np.int32)
        self.tables = words.Sections(
            *(whole + starts[i] for i in range(len(words.Sections._fields)))
        )
        self.first_unit, self.first_edge = self.start(job.member)
        live = words.decoded(self.tables.live_units[job.member])
        room = at_most(self.bounds.units - self.first_unit, self.bounds.member_units)
        self.n_units = at_most(live, room)
        room = at_most(self.bounds.edges - self.first_edge, self.bounds.member_edges)
        self.n_edges = self._edges_before(self.n_units, room)

    def start(self, member: Value) -> tuple[Value, Value]:
        """Where its units and its edges begin."""
        unit = at_most(
            words.decoded(self.tables.first_units[member]), self.bounds.units
        )
        edge = words.decoded(self.tables.first_edges[unit])
        return unit, at_most(edge, self.bounds.edges)

    def _edges_before(self, unit: Value, most: Value) -> Value:
        own = words.decoded(self.tables.first_edges[self.first_unit + unit])
        return at_least(at_most(own - self.first_edge, most), 0)

    @contextmanager
    def units(self) -> Iterator[tuple[Value, Unit, Value]]:
        """A loop from the last unit to the first, with its number and its first edge's."""
        stop, rules = Variable(self.n_edges), self.settings.walk.rules
        with self.code.loop(0, self.n_units) as done:
            number = self.n_units - 1 - done
            start = self._edges_before(number, stop.value)
            start = at_least(start, stop.value - self.bounds.fan_in)
            place = self.first_unit + number
            body, transfer = words.halves(words.decoded(self.tables.kinds[place]))
            body = at_most(body, len(rules.bodies) - 1)
            row = number + self.bounds.n_inputs
            yield number, Unit(row, body, transfer, place, stop.value - start), start
            stop.value = start

    def wanted(self, body: int, on_edges: bool) -> list[Buffer]:
        """The cotangents of the body's fields, in the order in which it stages them."""
        own, buffers = self.settings.columns[body], self.job.buffers
        return [
            buffers[f"bar {column}"]
            for _, column in own
            if f"bar {column}" in buffers
            and (column in self.settings.edge_columns) == on_edges
        ]

    def n_sums(self) -> Value:
        bodies = range(len(self.settings.columns))
        by_unit, by_edge = (
            max(len(self.wanted(body, on_edges)) for body in bodies)
            for on_edges in (False, True)
        )
        return self.n_units * by_unit + self.n_edges * by_edge + words.SPILL

    def _row(self, word: Value) -> Value:
        last = self.n_units + (self.bounds.n_inputs - 1)
        return at_most(words.decoded(word), at_least(last, 0))

    def unpacked(self, scratch: Value) -> dict[str, Buffer]:
        code, bounds = self.code, self.bounds
        header = code.at(scratch, np.int32) + bounds.unpacked
        exits = header + len(Header._fields)
        units = exits + (bounds.n_outputs + _PORT)
        sources = units + self.n_units * _RECORD
        stop_row, most = self.n_units + bounds.n_inputs, bounds.member_units
        own = Header(bounds.batch, bounds.n_inputs, stop_row, 0, self.n_units, stop_row)
        own = own._replace(first_visit=most - self.n_units, n_sums=self.n_sums())
        for i, entry in enumerate(
            own._replace(first_outer_visit=most, stop_visit=most)
        ):
            header[i] = entry

        exits[0], exits[1] = bounds.n_outputs, at_most(bounds.n_outputs - 1, 1)
        given = self.tables.exits + self.job.member * bounds.n_outputs.astype(np.int64)
        with code.loop(0, bounds.n_outputs) as i:
            exits[i + _PORT] = self._row(given[i])
        with self.units() as (number, unit, start):
            for i, entry in enumerate([*unit, start, self.first_edge + start]):
                units[number * _RECORD + i] = entry
        with code.loop(0, self.n_edges, words.SPILL) as i:
            given = self.tables.sources + (self.first_edge + i)
            (sources + i).store(self._row(given.load(words.SPILL)))
        return {"header": header, "units": units, "sources": sources, "exits": exits}


def run(job: Job, part: Value, scratch: Value, sums: Value, settings: Settings) -> None:
    member, is_backprop = _Member(job, settings), settings.write is _backprop.backprop
    buffers, bounds = job.buffers | member.unpacked(scratch), member.bounds

    def own(array: str, width: Value) -> None:
        if array in buffers:
            first = job.member * width.astype(np.int64) * bounds.batch.astype(np.int64)
            buffers[array] += first

    inputs = where(bounds.is_shared > 0, 0, bounds.n_inputs)
    own("inputs", inputs)
    own("seeds", bounds.n_outputs if is_backprop else inputs)
    own("results", bounds.n_inputs if is_backprop else bounds.n_outputs)
    buffers["seeds rows" if is_backprop else "results rows"] = buffers["exits"]
    for body, fields in enumerate(settings.columns):
        for field, column in fields:
            for prefix in "param", "dot", "bar":
                if array := job.buffers.get(f"{prefix} {column}"):
                    buffers[field_name(prefix, body, field)] = array
    settings.write(job._replace(buffers=buffers), part, scratch, sums, settings.walk)


def collect(job: Job, sums: Value, stride: Value, settings: Settings) -> None:
    """Hands out the sums in the order of their staging, after zeros for the unused."""
    member, code = _Member(job, settings), job.code
    total = _backprop.added_parts(job, sums, stride, member.n_sums(), settings.walk)
    is_last = (job.member + 1).equals(member.bounds.n_members.astype(np.int64))
    ends = member.start(job.member + 1), (member.bounds.units, member.bounds.edges)
    for column in sorted({c for fields in settings.columns for _, c in fields}):
        if bars := job.buffers.get(f"bar {column}"):
            scope = column in settings.edge_columns
            start = (member.first_unit, member.first_edge)[scope]
            with code.loop(start, where(is_last, ends[1][scope], ends[0][scope])) as i:
                bars[i] = 0

    def hand_out(columns: list[Buffer], place: Value) -> None:
        for bars in columns:
            bars[place] = total[slot.value]
            slot.value += 1

    def of_unit(body: int) -> list[Value]:
        hand_out(member.wanted(body, False), unit.place)
        with code.loop(start, start + unit.fan_in) as edge:
            hand_out(member.wanted(body, True), member.first_edge + edge)
        return []

    slot = Variable(code.value(0, np.int64))
    with member.units() as (_, unit, start):
        code.choose(unit.body, range(len(settings.columns)), of_unit, 1)
