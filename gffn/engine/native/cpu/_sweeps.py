"""Runs a walk on a CPU: hands a point's arrays and the walk's tables to the kernels."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from ....compiler.native import Cpu, Walk, tables
from ....compiler.native.tables import Header, Sweep, checked
from ....graph import Indices
from ..._frame import Baseline
from ..._segmented import SegmentedArray
from .._local import field_name
from .._rules import rules_of
from . import _backprop, _ports
from . import _kernels as kernels
from ._compile import Kernel, Target, host, launch
from ._knockouts import knock_out
from ._threads import Needs, lines

_CURVED_EDGE = 4
"""What a term that is not linear costs, as linear ones."""


class Port(NamedTuple):
    """Rows that enter or leave a walk, as an array `[rows, batch]`."""

    rows: Indices
    by_example: bool
    """Whether the array lies transposed in memory, as users' arrays do."""


def _fitting(name: str, array: Array, shape: tuple[int, ...], dtype: np.dtype) -> Array:
    if (array.shape, array.dtype) != (shape, dtype):
        raise TypeError(
            f"A sweep needs {dtype}{list(shape)} for `{name}`, but got "
            f"{array.dtype}{list(array.shape)}."
        )
    return array


@dataclass
class Walker:
    """A walk at a point. The residuals hold the earlier stages' rows, and in a
    derivative sweep the walk's own too. If they lack these, each tile works them out again.
    """

    walk: Walk
    cpu: Cpu
    columns: Sequence[Array]
    x: Array
    scale: Array | None
    values: SegmentedArray
    arguments: SegmentedArray
    baseline: Baseline | None = None
    channels: int = 1
    launch: Callable[..., dict[str, Any]] = launch
    """What is done with each kernel's call. A `Launch` keeps it for later."""

    def __post_init__(self) -> None:
        self.dtype, self.batch = np.dtype(self.x.dtype), self.x.shape[1]
        self.first, self.stop = self.walk.units.row[[0, -1]] + [0, 1]
        self.span = np.arange(self.first, self.stop)
        n_arguments = self.arguments.shape[0]
        self.sweep = Sweep(
            n_arguments > 0, dropped_only=0 < n_arguments < self.values.shape[0]
        )
        self.units = self._kept("units", lambda: tables.forward_tables(self.walk))

    def _kept(self, key: object, make: Callable[[], Any]) -> Any:
        if key not in self.walk.tables:
            self.walk.tables[key] = make()
        return self.walk.tables[key]

    def _not_computed(self, rows: Indices) -> Indices:
        return rows[~self.walk.computes[rows]]

    def _residuals(self) -> dict[str, tuple[SegmentedArray, Indices]]:
        """With the rows of each that are the walk's."""
        found = {"values": (self.values, self.span)}
        if self.sweep.has_arguments:
            every = np.arange(self.arguments.shape[0])
            found["arguments"] = (
                self.arguments,
                every if self.sweep.dropped_only else self.span,
            )
        return found

    def _fields(self, prefix: str, columns: Mapping[int, Array]) -> dict[str, Array]:
        sizes = [(column.size,) for column in self.walk.circuit.columns]
        return {
            field_name(prefix, body, field): _fitting(
                field, columns[c], sizes[c], self.dtype
            )
            for body, field, c in self.walk.columns
            if c in columns
        }

    def forward(self, exits: Port, keeps: bool) -> Array:
        """With `keeps`, the walk's rows go to the residuals."""
        kept = self._residuals() if keeps else {}
        results = {
            name: jax.ShapeDtypeStruct((len(rows), self.batch), self.dtype)
            for name, (_, rows) in kept.items()
        }
        operands = {"cleared": self._not_computed(self.span).astype(np.int32)}
        found = self._run(kernels.forward, self.sweep, operands, results, exits)
        for name, (residual, rows) in kept.items():
            residual.set(rows, found[name])
        return found["results"]

    def direct(
        self,
        entries: Port,
        seeds: Array,
        dots: Mapping[int, Array],
        exits: Port,
        local: bool,
    ) -> Array:
        sweep, operands = self._derivative(entries, seeds, local)
        read = np.append(self.walk.outer_rows[: 0 if local else None], exits.rows)
        operands |= tables.seed_tables(
            self.walk, entries.rows, self._not_computed(read)
        )
        operands |= self._fields("dot", dots)
        return self._run(kernels.direct, sweep, operands, {}, exits)["results"]

    def backprop(
        self,
        exits: Port,
        seeds: Array,
        wanted: tuple[int, ...],
        entries: Port,
        local: bool,
        gives_shares: bool = False,
        at_totals: bool = False,
    ) -> tuple[dict[int, Array], Array]:
        """The last two are for a walk that is all there is; see `Route`."""
        walk, outer = self.walk, self._not_computed(entries.rows)
        sweep, operands = self._derivative(exits, seeds, local)
        sweep = sweep._replace(
            gives_own=len(outer) < len(entries.rows) and not at_totals,
            gives_outer=len(outer) > 0,
        )
        pulls = self._kept((wanted, sweep), lambda: tables.pulls(walk, wanted, sweep))
        operands |= tables.seed_tables(walk, np.append(exits.rows, pulls.pushed), outer)
        operands |= {"visits": pulls.visits, "stops": pulls.stops, "pulls": pulls.pulls}
        if gives_shares:  # any other entry has the cotangent 0, and no value
            rows = entries.rows[
                walk.computes[entries.rows] | (entries.rows < len(self.x))
            ]
            operands["share rows"] = tables.port_table(walk, rows, False)
        names, results = {}, {}
        for body, field, c in walk.columns:
            if c in wanted:
                operands[field_name("slots", body, field)] = pulls.slots[c]
                names[c] = field_name("bar", body, field)
                results[names[c]] = jax.ShapeDtypeStruct.like(self.columns[c])
        found = self._run(_backprop.backprop, sweep, operands, results, entries, pulls)
        return {c: found[name] for c, name in names.items()}, found["results"]

    def knock_out(self, exits: Indices) -> Array:
        """For each vertex, what the exits lose without it. The walk must be all there is."""
        shape = len(self.walk.circuit.ports), len(exits), self.batch
        results = {"knocked": jax.ShapeDtypeStruct(shape, self.dtype)}
        sweep, operands = Sweep(False, knocks_out=True), tables.knockouts(self.walk)
        found = self._run(knock_out, sweep, operands, results, Port(exits, False))
        return found["results"][None] - found["knocked"]

    def _port(self, name: str, port: Port, array: Array) -> dict[str, Any]:
        array = _fitting(name, array, (len(port.rows), self.batch), self.dtype)
        table = tables.port_table(self.walk, *port)
        own = {name: array.T if port.by_example else array, f"{name} rows": table}
        return own if len(port.rows) else {}

    def _derivative(
        self, port: Port, seeds: Array, local: bool
    ) -> tuple[Sweep, dict[str, Any]]:
        recomputes = self.values.is_zero(self.span[:1])
        residuals = {} if recomputes else self._residuals()
        operands = {name: own.read(rows) for name, (own, rows) in residuals.items()}
        sweep = self.sweep._replace(recomputes=recomputes, passes=not local)
        return sweep, operands | self._port("seeds", port, seeds)

    def _point(self, also_read: Indices) -> dict[str, Any]:
        """What every kernel reads."""
        walk, inputs, outer = self.walk, np.arange(len(self.x)), self.walk.outer_rows
        earlier = outer[outer >= len(inputs)]
        operands = self._port(
            "earlier", Port(earlier, False), self.values.read(earlier)
        )
        if (np.append(outer, also_read) < len(inputs)).any():
            operands |= self._port("inputs", Port(inputs, True), self.x)
        if self.scale is not None:
            places = np.arange(np.count_nonzero(walk.circuit.dropout))
            operands |= self._port("scale", Port(places, True), self.scale)
            operands["scale_of"] = walk.circuit.scale_places.astype(np.int32)
        for name, own in (self.baseline._asdict() if self.baseline else {}).items():
            shape = walk.circuit.n_rows + 1, 1
            operands[f"baseline {name}"] = _fitting(
                name, own.array(), shape, self.dtype
            )
        operands |= self._fields("param", dict(enumerate(self.columns)))
        for body, number in enumerate(walk.bodies):
            if number is not None:
                for name, own in walk.circuit.edge_constants(number).items():
                    operands[field_name("param", body, name)] = own.astype(self.dtype)
        return operands | self.units

    def _run(
        self,
        write: Callable,
        sweep: Sweep,
        operands: dict[str, Any],
        results: dict[str, jax.ShapeDtypeStruct],
        out: Port,
        pulls: tables.Pulls | None = None,
    ) -> dict[str, Array]:
        walk, cpu, batch, dtype = self.walk, self.cpu, self.batch, self.dtype
        shape = len(out.rows), batch
        if not batch or not (len(out.rows) or any(r.size for r in results.values())):
            empty = jax.tree.map(jnp.zeros_like, results)
            return empty | {"results": jnp.zeros(shape, dtype)}
        if len(out.rows):
            operands["results rows"] = tables.port_table(walk, *out)
            own = shape[::-1] if out.by_example else shape
            results["results"] = jax.ShapeDtypeStruct(own, dtype)

        target = Target(*cpu.target) if cpu.target else host()
        lanes = (cpu.vector_bytes or target.vector_bytes) // dtype.itemsize
        n_units, cores = len(walk.units.row), os.process_cpu_count() or 1
        rules = rules_of(walk, dtype, self.channels)
        cost = np.where([body.is_linear for body in rules.bodies], 1, _CURVED_EDGE)
        work = cpu.work(
            n_units, int(cost[walk.units.body] @ walk.units.sources.lengths), batch
        )
        tile = cpu.tile(walk.circuit.n_rows, work, batch, dtype.itemsize, lanes, cores)
        tile = max(tile, self.channels)
        lanes = min(lanes, tile)
        header = Header(
            batch, self.first, self.stop, 0, n_units, len(operands["cleared"])
        )
        if pulls:
            header = header._replace(
                first_outer_visit=n_units,
                stop_visit=len(pulls.visits),
                n_sums=pulls.n_sums,
            )
        is_forward, staged = write is kernels.forward, pulls.most_staged if pulls else 0
        room, n_rows = tables.room(
            walk, sweep, not is_forward, -(-staged * lanes // tile)
        )
        operands |= {"header": checked("counts", header, np.inf), "room": room}
        operands |= self._point(
            out.rows if is_forward or self.baseline else out.rows[:0]
        )

        settings = kernels.Settings(rules, sweep, dtype, tile, lanes)
        collect = _backprop.collect if pulls else None
        kernel = Kernel(write, collect, settings, _ports.source(dtype, tile, lanes))
        scratch, sums = (lines(n, dtype) for n in (n_rows * tile, header.n_sums))
        needs = Needs(-(-batch // tile), work, scratch, sums)
        found = self.launch(kernel, target, needs, operands, results)
        if not len(out.rows):
            return found | {"results": jnp.zeros(shape, dtype)}
        return found | ({"results": found["results"].T} if out.by_example else {})
