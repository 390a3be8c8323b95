"""The sweeps as GPU kernels. `compiler/_warps.py` describes their tables."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ....compiler.native import warps
from .._code import Buffer, Variable
from .._local import Local, Unit, field_name
from .._rules import Rules
from .._values import Value, at_most, fold, where
from ._ptx import Thread

_ROWS = "values", "arguments", "scale", "d_values", "d_entries", "total_bars"


@dataclass(frozen=True)
class _Rows:
    """Of an array `[rows, batch]`, from the thread's first example on."""

    buffer: Buffer
    batch: Value
    lanes: int

    def __getitem__(self, row: Value) -> Value:
        return (self.buffer + row.astype(np.int64) * self.batch).load(self.lanes)

    def __setitem__(self, row: Value, value: Value) -> None:
        (self.buffer + row.astype(np.int64) * self.batch).store(
            value.spread(self.lanes)
        )


def _local(thread: Thread, rules: Rules, lanes: int, batch: Value, at: Value) -> Local:
    code, buffers = thread.code, thread.buffers
    rows = {
        name: _Rows(buffers[name] + at, batch.astype(np.int64), lanes)
        for name in _ROWS
        if name in buffers
    }
    zero = code.value(0, buffers["values"].dtype).spread(lanes)
    return Local(code, rules, buffers, rows, zero)


def _unit(thread: Thread, row: Value, first_row: Value) -> Unit:
    return Unit(row, *(thread.buffers["units"] + 4 * (row - first_row)).load(4))


def _edge(thread: Thread, edge: Value) -> tuple[Value, Value, Value]:
    """The row at its other end, its family, and the place of its parameters."""
    row, place = (thread.buffers["edges"] + 2 * edge).load(2)
    bodies = thread.buffers.get("bodies")
    return row, bodies[edge] if bodies else row.full(0), place


class _Walk:
    """The loops of a launch, around the work for an edge and for a row."""

    def __init__(self, thread: Thread, rules: Rules, lanes: int):
        self.thread, self.code, header = thread, thread.code, thread.buffers["header"]
        batch, self.slot_threads, parts, self.n_rounds = header.load(4)
        self.first_row = header[4]
        per_block = thread.block_size // self.slot_threads
        self.first_slot = (
            thread.block % parts * per_block + thread.index // self.slot_threads
        )
        self.slot_stride = parts * per_block
        vector = (
            thread.block // parts * self.slot_threads + thread.index % self.slot_threads
        )
        # Threads past the batch's end repeat the last one's work, and store nothing.
        self.has_examples = vector * lanes < batch
        at = at_most(vector * lanes, batch - lanes)
        self.local = _local(thread, rules, lanes, batch, at)

    def unit(self, row: Value) -> Unit:
        return _unit(self.thread, row, self.first_row)

    def run(
        self,
        term: Callable[[Value, Value, Value, Value], Value] | None,
        finish: Callable[[Value, Value], None],
    ) -> None:
        """`term` gets the row and its edge, and `finish` the row and the terms' sum."""
        code, buffers = self.code, self.thread.buffers
        start = Variable(code.value(0))
        with code.loop(0, self.n_rounds) as round:
            stop, most = (buffers["rounds"] + 2 * round).load(2)
            with code.loop(
                start.value + self.first_slot, stop, self.slot_stride
            ) as slot:
                first, end, stride, marked = (buffers["slots"] + 4 * slot).load(4)
                is_leader = marked >= 0
                row, total = (
                    where(is_leader, marked, ~marked),
                    Variable(self.local.zero),
                )
                if term is not None:
                    with code.loop(first, end, warps.UNROLL * stride) as base:
                        for edge in (base + k * stride for k in range(warps.UNROLL)):
                            # With no branch, all loads are under way at once.
                            own = term(row, *_edge(self.thread, at_most(edge, end - 1)))
                            total.value = where(
                                edge < end, total.value + own, total.value
                            )
                    self._add_slots(total, stride, most)
                with code.when(is_leader & self.has_examples):
                    finish(row, total.value)
            start.value = stop
            self.thread.barrier()

    def _add_slots(self, total: Variable, count: Value, most: Value) -> None:
        distance = Variable(self.code.value(1))
        with self.code.repeat(lambda: distance.value < most):
            other = self.thread.exchange(
                total.value, distance.value * self.slot_threads
            )
            total.value = where(
                distance.value < count, total.value + other, total.value
            )
            distance.value *= 2

    def by_body(self, body: Value, emit: Callable[[int], Value]) -> Value:
        bodies, lanes = self.local.bodies, self.local.zero.lanes
        return self.code.choose(body, bodies, lambda own: [emit(own)], lanes)[0]


def forward(thread: Thread, rules: Rules, lanes: int) -> None:
    """Definition 7."""
    walk = _Walk(thread, rules, lanes)
    local = walk.local

    def term(row: Value, source: Value, body: Value, place: Value) -> Value:
        x = local.rows["values"][source]
        return walk.by_body(body, lambda body: local.term(body, place, x))

    walk.run(term, lambda row, total: local.finish_forward(walk.unit(row), total))


def direct(thread: Thread, rules: Rules, lanes: int, is_local: bool) -> None:
    """Theorem 1."""
    walk = _Walk(thread, rules, lanes)
    local = walk.local

    def term(row: Value, source: Value, body: Value, place: Value) -> Value:
        x = local.rows["values"][source]
        x_dot = None if is_local else local.rows["d_values"][source]
        return walk.by_body(body, lambda body: local.term_dot(body, place, x, x_dot))

    walk.run(term, lambda row, total: local.finish_direct(walk.unit(row), total))


def backprop(thread: Thread, rules: Rules, lanes: int, is_local: bool) -> None:
    """Equation (24): each row collects its successors' shares."""
    walk = _Walk(thread, rules, lanes)
    local, rows = walk.local, walk.local.rows

    def term(row: Value, target: Value, body: Value, place: Value) -> Value:
        x, bar = rows["values"][row], rows["total_bars"][target]
        return walk.by_body(
            body, lambda body: bar * local.term_partials(body, place, x)[0]
        )

    def finish(row: Value, total: Value) -> None:
        rows["d_values"][row] = y_bar = rows["d_values"][row] + total
        with walk.code.when(row >= walk.first_row):
            unit = walk.unit(row)
            rows["total_bars"][row] = local.total_bar(unit, local.slope(unit) * y_bar)

    walk.run(None if is_local else term, finish)


def parameter_bars(thread: Thread, rules: Rules, lanes: int) -> None:
    """Theorem 2, for all edges and units at once, and summed over a piece of the batch.

    The items are the edges and then the units, and each has a slot.
    """
    code, buffers = thread.code, thread.buffers
    batch, slot_threads, parts, piece_size = buffers["header"].load(4)
    first_row, n_edges, n_items, _ = (buffers["header"] + 4).load(4)
    piece, first = thread.block // parts, thread.index % slot_threads * lanes
    item = (thread.block % parts * thread.block_size + thread.index) // slot_threads
    is_leader, item = first.equals(0) & (item < n_items), at_most(item, n_items - 1)
    row, stop = buffers["targets"][item], at_most((piece + 1) * piece_size, batch)
    unit = _unit(thread, row, first_row)
    is_edge = item < n_edges
    source, place = Variable(row), Variable(unit.place)
    with code.when(is_edge):
        source.value, _, place.value = _edge(thread, item)

    def edge_bars(local: Local, body: int) -> list[Value]:
        x, bar = local.rows["values"][source.value], local.rows["total_bars"][row]
        return [bar * by for by in local.term_partials(body, place.value, x)[1:]]

    def unit_bars(local: Local, body: int) -> list[Value]:
        bar = local.slope(unit) * local.rows["d_values"][row]
        return [bar * by for by in local.combine_partials(body, unit)[1:]]

    cases = [
        (number, bars, [field_name("bar", number, name) for name in fields], applies)
        for number, body in enumerate(rules.bodies)
        for bars, fields, applies in [
            (edge_bars, body.edge_fields, is_edge & unit.body.equals(number)),
            (unit_bars, body.unit_fields, ~is_edge & unit.body.equals(number)),
        ]
        if any(field_name("bar", number, name) in buffers for name in fields)
    ]
    zero = code.value(0, buffers["values"].dtype)
    totals = [Variable(zero) for _ in range(max(len(case[2]) for case in cases))]
    for body, bars, _, applies in cases:
        start, step = piece * piece_size + first, slot_threads * lanes
        with code.when(applies), code.loop(start, stop, warps.UNROLL * step) as base:
            for at in (base + k * step for k in range(warps.UNROLL)):
                local = _local(thread, rules, lanes, batch, at_most(at, stop - lanes))
                for total, bar in zip(totals, bars(local, body), strict=False):
                    total.value += where(at < stop, fold(bar.spread(lanes)), 0)
    # A warp may hold items of several cases, and all of it must take part in a sum.
    distance = Variable(code.value(1))
    with code.repeat(lambda: distance.value < slot_threads):
        for total in totals:
            total.value += thread.exchange(total.value, distance.value)
        distance.value *= 2
    n_pieces = (batch + piece_size - 1) // piece_size
    at = place.value.astype(np.int64) * n_pieces.astype(np.int64) + piece.astype(
        np.int64
    )
    for _, _, names, applies in cases:
        with code.when(applies & is_leader):
            for name, total in zip(names, totals, strict=False):
                if name in buffers:
                    buffers[name][at] = total.value
