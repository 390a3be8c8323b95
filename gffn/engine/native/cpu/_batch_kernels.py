"""The sweeps of `on_batch`, as loops over the tables of `compiler/native/batch_tables.py`.

A normalising unit needs all examples of its source. So here a unit takes the whole batch
before the next starts, and the threads share out the atoms of a level.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import batched

import numpy as np

from ....compiler.native.batch_tables import Errand, Task
from ....neurons import NORM_STARTS
from .._code import Variable
from .._local import Unit, field_name
from .._values import Value, at_most
from ._batch_walk import Part, Settings, Walk
from ._compile import Job
from ._kernels import Edges
from ._tile import prefetch

_REBUILT = "values", "arguments"
"""What back-propagation works out again for a normalising unit, in scratch memory."""


class _Forward(Walk):
    """Definition 7."""

    def enter(self, task: Task) -> None:
        idle = self.buffers["idle"]
        with self.parts(task) as part:
            self.move("take", "inputs", part.tile, part.values)
            for name, first in ("values", self.header.n_inputs), ("arguments", 0):
                if name in self.buffers:
                    with self.code.loop(first, idle[0]) as i:
                        part.local.rows[name][idle[i + 1]] = self.zero

    def groups(self, task: Task) -> None:
        with self.code.loop(task.first, task.stop) as group:
            self.by_body(group, self._group)

    def _group(self, body: int, first: Value, stop: Value) -> None:
        if body in self.settings.norms:
            with self.code.loop(first, stop) as number:
                return self._normalise(body, *self.unit(number, body))
        self.in_blocks(body, first, stop, partial(self._block, body))

    def _block(self, body: int, first: Value, count: int) -> None:
        """Units that read the same rows, with all their totals in registers."""
        code, size, (unit, edges) = self.code, self.settings.tile, self.unit(first)
        width = min(
            size, self.settings.lanes * (8 if count == 1 else 4 if count < 4 else 2)
        )
        with self.parts() as part, code.loop(0, size, width) as piece:
            values = self.with_normalised(part.values).piece(piece, width)
            totals = [Variable(self.zero[0].spread(width)) for _ in range(count)]
            with code.loop(0, unit.fan_in) as i:
                x = values[source := edges.sources[i]]
                prefetch(values.at(source), 2 * width, width)
                for own, total in enumerate(totals):
                    place = edges.first_place.astype(
                        np.int64
                    ) + own * unit.fan_in.astype(np.int64)
                    total.value += part.local.term(
                        body, place + i.astype(np.int64), x
                    ).spread(width)
            for own, total in enumerate(totals):
                part.scratch.piece(piece, width)[code.value(own)] = total.value
        with code.loop(0, count) as own:
            unit, _ = self.unit(first + own, body)
            with self.parts() as part:
                part.local.finish_forward(unit, part.scratch[own])

    def _normalise(self, body: int, unit: Unit, edges: Edges) -> None:
        params, source = self.norm_params(body, edges), edges.sources[0]
        self.record("found", body, edges.first_place, NORM_STARTS, params)
        with self.parts(in_scratch=["arguments"]) as part:
            (total,) = self.bodies[body].term(part.values[source], *params)
            part.local.rows = {
                **part.local.rows,
                "values": self.with_normalised(part.values),
            }
            part.local.finish_forward(unit, total)

    def leave(self, task: Task) -> None:
        with self.parts(task) as part:
            self.move("give", "results", part.tile, part.values)


class _Backprop(Walk):
    """Theorems 2 to 5. Each row pulls its cotangent from its successors, equation (24), so
    no two threads write to one place. An edge's cotangent is added up by its target, or by
    its source if that is normalised, since no one else then has that row.
    """

    def enter(self, task: Task) -> None:
        with self.parts(task) as part:
            self.move("take", "seeds", part.tile, part.bars)

    def _readers(self, row: Value) -> Iterator[tuple[int, Value, Value]]:
        """For each family, a loop that gives a reader's slot and the place of its edge."""
        starts = self.buffers["starts"] + row.astype(np.int64) * len(self.bodies)
        for body in range(len(self.bodies)):
            if body not in self.settings.norms:
                with self.code.loop(starts[body], starts[body + 1]) as edge:
                    entry = self.buffers["pulls"] + edge.astype(np.int64) * 2
                    yield body, entry[0], entry[1]

    def _pull(self, part: Part, row: Value) -> Value:
        buffers, total = self.buffers, Variable(self.zero)
        with self.code.when(buffers["is_seeded"][row] > 0):
            total.value = part.bars[buffers["slot_of"][row]]
        for body, slot, place in self._readers(row):
            x = part.local.rows["values"][row]
            total.value += part.bars[slot] * part.local.term_partials(body, place, x)[0]
        return total.value

    def groups(self, task: Task) -> None:
        with self.code.loop(task.first, task.stop) as i:
            self.by_body(task.first + task.stop - 1 - i, self._group)

    def _is_wanted(self, body: int) -> bool:
        fields = self.bodies[body].edge_fields
        return any(field_name("bar", body, field) in self.buffers for field in fields)

    def _group(self, body: int, first: Value, stop: Value) -> None:
        with self.code.loop(first, stop) as number:
            unit, edges = self.unit(number, body)
            if body in self.settings.norms:
                return self._normalisation(body, unit, edges, stop - first)
            self._unit(body, unit)
        if self._is_wanted(body):
            self.in_blocks(body, first, stop, partial(self._block, body))

    def _unit(self, body: int, unit: Unit, in_scratch: Sequence[str] = ()) -> None:
        """Leaves the cotangent of the unit's total in its slot, with 0 for repeats."""
        fields, slot = self.bodies[body].unit_fields, self.buffers["slot_of"][unit.row]

        def terms(part: Part) -> list[Value]:
            z_bar = self._pull(part, unit.row) * part.local.slope(unit)
            partials = part.local.combine_partials(body, unit)
            part.bars[slot], *own = (part.tile.new_only(z_bar * by) for by in partials)
            return own

        bars = self.sums(terms, len(fields), in_scratch)
        self.record("bar", body, unit.place, fields, bars)

    def _block(self, body: int, first: Value, count: int) -> None:
        unit, edges = self.unit(first)
        with self.code.loop(0, unit.fan_in) as i:
            source, place = edges.sources[i], edges.first_place + i
            with self.code.when(self.buffers["normalises"][source].equals(0)):
                readers = [
                    (unit.row + own, place + own * unit.fan_in) for own in range(count)
                ]
                upcoming = edges.sources[at_most(i + 1, unit.fan_in - 1)]
                self._edges(body, source, readers, upcoming)

    def _edges(
        self,
        body: int,
        source: Value,
        readers: list[tuple[Value, Value]],
        upcoming: Value | None = None,
        in_scratch: Sequence[str] = (),
    ) -> None:
        """The cotangents of edges from one source, given by their slots and places."""
        fields = self.bodies[body].edge_fields

        def terms(part: Part) -> list[Value]:
            if upcoming is not None:
                prefetch(part.values.at(upcoming), 0, part.tile.size)
            x = part.local.rows["values"][source]
            return [
                part.bars[slot] * by
                for slot, place in readers
                for by in part.local.term_partials(body, place, x)[1:]
            ]

        bars = self.sums(terms, len(readers) * len(fields), in_scratch)
        for (_, place), own in zip(
            readers, batched(bars, len(fields), strict=True), strict=True
        ):
            self.record("bar", body, place, fields, own)

    def _normalisation(self, body: int, unit: Unit, edges: Edges, size: Value) -> None:
        """Through the term and both statistics; `engine/xla/_batch_norm.py` derives it."""
        rules, source = self.bodies[body], edges.sources[0]
        params = self.norm_params(body, edges)
        with self.parts(in_scratch=_REBUILT) as part:
            for rows in part.values, part.bars:  # those of the next atom, most likely
                prefetch(
                    rows.at(source), -size.astype(np.int64) * rows.stride, rows.lanes
                )
            part.local.finish_forward(unit, *rules.term(part.values[source], *params))
        self._unit(body, unit, in_scratch=_REBUILT)
        for other, slot, place in self._readers(unit.row):
            if self._is_wanted(other):
                self._edges(other, unit.row, [(slot, place)], in_scratch=_REBUILT)

        def products(part: Part) -> list[Value]:
            partials = rules.term_partials(part.values[source], *params)
            return [part.bars[source] * by for by in partials]

        bars = self.sums(lambda part: products(part)[1:], len(NORM_STARTS))
        self.record("bar", body, edges.first_place, NORM_STARTS, bars)
        (*_, mean, _), (*_, mean_bar, variance_bar) = params, bars
        by_mean, by_variance = mean_bar / self.count, 2 * variance_bar / self.count
        with self.parts() as part:
            centred = part.values[source] - mean
            part.bars[source] = products(part)[0] + by_mean + by_variance * centred

    def inputs(self, task: Task) -> None:
        with self.code.loop(task.first, task.stop) as row, self.parts() as part:
            part.bars[row] = self._pull(part, row)

    def leave(self, task: Task) -> None:
        with self.parts(task) as part:
            self.move("give", "results", part.tile, part.bars)


def forward(
    job: Job, number: Value, scratch: Value, shared: Value, settings: Settings
) -> None:
    walk = _Forward(job, scratch, shared, settings)
    errands = {Errand.ENTER: walk.enter, Errand.GROUPS: walk.groups}
    walk.run(number, errands | {Errand.LEAVE: walk.leave})


def backprop(
    job: Job, number: Value, scratch: Value, shared: Value, settings: Settings
) -> None:
    walk = _Backprop(job, scratch, shared, settings)
    errands = {Errand.ENTER: walk.enter, Errand.GROUPS: walk.groups}
    if "results" in job.buffers:
        errands |= {Errand.INPUTS: walk.inputs, Errand.LEAVE: walk.leave}
    walk.run(number, errands)
