"""What the kernels of `on_batch` share: a task's memory, and loops over the whole batch."""

import mmap
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from ....compiler.native.batch_tables import Errand, Header, Task
from ....neurons import NORM_STARTS, STATISTICS
from .._code import Buffer, Variable
from .._local import Local, Rows, Unit, field_name
from .._rules import Rules
from .._values import Number, Value, at_most, fold, lane_sum, where
from ._compile import Job
from ._kernels import Edges
from ._ports import Passage, Way, move
from ._threads import call_named
from ._tile import Indirect, Tile

_HUGE_PAGE = 2**21


class Settings(NamedTuple):
    rules: Rules
    norms: tuple[int, ...]
    """The places of the normalising bodies."""
    together: tuple[int, ...]
    """For each body, how many units share each load of a source."""
    dtype: np.dtype
    tile: int
    lanes: int


@dataclass(frozen=True)
class Share:
    """A tile's share of an array of rows. With a stride of 0, all rows are one."""

    buffer: Buffer
    stride: Value
    lanes: int
    split: tuple[Value, Value] | None = None
    """From this row on, they lie so many entries further."""

    def at(self, row: Value) -> Buffer:
        offset = row.astype(np.int64) * self.stride
        if self.split is not None:
            offset += where(row < self.split[0], 0, self.split[1])
        return self.buffer + offset

    def piece(self, first: Value, lanes: int) -> Share:
        return replace(self, buffer=self.buffer + first, lanes=lanes)

    def __getitem__(self, row: Value) -> Value:
        return self.at(row).load(self.lanes)

    def __setitem__(self, row: Value, value: Value) -> None:
        self.at(row).store(value.spread(self.lanes))


class Part(NamedTuple):
    """A tile, with its share of the arrays. Only in `values` do two tiles overlap."""

    tile: Tile
    values: Share
    bars: Share
    scratch: Share
    local: Local


class Walk:
    """The code for one task."""

    def __init__(self, job: Job, scratch: Value, shared: Value, settings: Settings):
        self.code, self.buffers = job.code, job.buffers
        self.settings, self.bodies = settings, settings.rules.bodies
        self.scratch, self.shared = (
            job.code.at(a, settings.dtype) for a in (scratch, shared)
        )
        self.header = Header(
            *(job.buffers["header"][i] for i in range(len(Header._fields)))
        )
        self.batch = self.header.batch.astype(np.int64)
        self.n_tiles = (self.batch + (settings.tile - 1)) // settings.tile
        self.zero = job.code.value(0, settings.dtype).spread(settings.tile)
        self.count = self.batch.astype(settings.dtype)

    def run(
        self, number: Value, errands: Mapping[Errand, Callable[[Task], None]]
    ) -> None:
        code, width = self.code, len(Task._fields)
        task = Task(*(self.buffers["tasks"][number * width + i] for i in range(width)))
        with code.when(number.equals(0)):
            self._ask_for_huge_pages(self.buffers["values"], self.header.n_kept)
            self._ask_for_huge_pages(self.shared, self.header.n_shared)
        for errand, emit in errands.items():
            with code.when(task.errand.equals(errand)):
                emit(task)

    def _ask_for_huge_pages(self, array: Buffer, n_rows: Value) -> None:
        """A large array comes fresh from the system at each call, and its small pages would
        take longer to fault in than the sweep to run. NumPy asks likewise.
        """
        if hasattr(mmap, "MADV_HUGEPAGE"):
            first = (array.address + (_HUGE_PAGE - 1)) & -_HUGE_PAGE
            stop = (array + n_rows.astype(np.int64) * self.batch).address & -_HUGE_PAGE
            with self.code.when(stop > first):
                advice = first.full(mmap.MADV_HUGEPAGE)
                call_named(self.code, "madvise", first, stop - first, advice)

    @contextmanager
    def parts(
        self, task: Task | None = None, in_scratch: Sequence[str] = ()
    ) -> Iterator[Part]:
        """A loop over the task's tiles, or over all.

        The rules find one unit's rows of the arrays `in_scratch` in the thread's own memory.
        """
        code, size, buffers = self.code, self.settings.tile, self.buffers
        first, stop = (task.first, task.stop) if task else (0, self.n_tiles)
        with code.loop(first, stop) as number:
            place, padded = number.astype(np.int64) * size, self.n_tiles * size
            start = at_most(place, self.batch - size)
            tile = Tile(
                code, self.batch, start, place - start, size, self.settings.lanes
            )
            shares = {
                name: Share(buffers[name] + start, self.batch, size)
                for name in ("values", "arguments", "scale")
                if name in buffers
            }
            bars, scratch = (
                Share(a + place, padded, size) for a in (self.shared, self.scratch)
            )
            values = shares["values"]
            rows: dict[str, Rows] = {**shares}
            for row, name in enumerate(in_scratch):
                if name in rows:
                    rows[name] = Share(
                        scratch.at(code.value(row)), padded.full(0), size
                    )
            if "scale" in rows:
                rows["scale"] = Indirect(rows["scale"], buffers["scale_of"])
            local = Local(code, self.settings.rules, buffers, rows, self.zero)
            yield Part(tile, values, bars, scratch, local)

    def with_normalised(self, values: Share) -> Share:
        """The rows that are not kept as well, which the forward sweep has in shared memory."""
        kept = self.buffers["values"] + self.header.n_kept.astype(np.int64) * self.batch
        gap = (
            self.shared.address - kept.address
        ) >> self.zero.dtype.itemsize.bit_length() - 1
        return replace(values, split=(self.header.n_kept, gap))

    def move(self, way: Way, port: str, tile: Tile, rows: Share) -> None:
        table, adds = self.buffers[f"{port} rows"], self.code.value(False)
        own = table + 2, table[0], table[1], adds, rows.stride
        move(way, tile, Passage(self.buffers[port], rows.buffer, *own))

    def unit(self, number: Value, body: int | None = None) -> tuple[Unit, Edges]:
        """A body that is known leaves no choice among the families in the code."""
        width = len(Unit._fields) + len(Edges._fields)
        entry = self.buffers["units"] + number.astype(np.int64) * width
        *own, first_source, first_place = (entry[i] for i in range(width))
        unit = (
            Unit(*own)
            if body is None
            else Unit(*own)._replace(body=self.code.value(body))
        )
        return unit, Edges(self.buffers["sources"] + first_source, first_place)

    def by_body(self, group: Value, emit: Callable[[int, Value, Value], None]) -> None:
        """Writes code for each family, which gets the range of the group's units."""
        first, stop = (self.buffers["groups"][group + i] for i in range(2))
        bodies, own = range(len(self.bodies)), self.unit(first)[0].body
        self.code.choose(own, bodies, lambda body: emit(body, first, stop) or [], 1)

    def in_blocks(
        self, body: int, first: Value, stop: Value, emit: Callable[[Value, int], None]
    ) -> None:
        """`emit(first, count)` for as many units together as suits, and the rest alone."""
        if (count := self.settings.together[body]) > 1:
            rest = stop - (stop - first) % count
            with self.code.loop(first, rest, count) as number:
                emit(number, count)
            first = rest
        with self.code.loop(first, stop) as number:
            emit(number, 1)

    def sums(
        self,
        terms: Callable[[Part], list[Value]],
        count: int,
        in_scratch: Sequence[str] = (),
    ) -> list[Value]:
        """Over the batch. Several registers keep the additions from waiting for each other."""
        settings = self.settings
        width = min(settings.tile, settings.lanes * (4 if count == 1 else 1))
        totals = [Variable(self.zero[0].spread(width)) for _ in range(count)]
        with self.parts(in_scratch=in_scratch) as part:
            for total, term in zip(totals, terms(part), strict=True):
                total.value += fold(term.spread(settings.tile), width)
        return [lane_sum(total.value) for total in totals]

    def norm_params(self, body: int, edges: Edges) -> list[Value]:
        """A normalising unit's fields, with the batch's statistics among them."""
        source = edges.sources[0]

        def mean_of(term: Callable[[Value], Value]) -> Value:
            (total,) = self.sums(lambda p: [p.tile.new_only(term(p.values[source]))], 1)
            return total / self.count

        mean = mean_of(lambda x: x)
        variance = mean_of(lambda x: (x - mean) * (x - mean))
        own = (field_name("param", body, f) for f in NORM_STARTS if f not in STATISTICS)
        return [
            *(self.buffers[name][edges.first_place] for name in own),
            mean,
            variance,
        ]

    def record(
        self,
        prefix: str,
        body: int,
        place: Number,
        fields: Iterable[str],
        values: Iterable[Value],
    ) -> None:
        """Writes those of the fields that are wanted."""
        for field, value in zip(fields, values, strict=True):
            if array := self.buffers.get(field_name(prefix, body, field)):
                array[place] = value
