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
from ....compiler.native.tables import Header, Room, Sweep, checked
from ....graph import Indices, offsets
from ..._segmented import SegmentedArray
from .._local import field_name
from .._rules import rules_of
from . import _kernels as kernels
from ._compile import Kernel, Target, host, launch
from ._threads import LINE, Needs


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

    def __post_init__(self) -> None:
        self.dtype, self.batch = np.dtype(self.x.dtype), self.x.shape[1]
        self.first, self.stop = self.walk.units.row[[0, -1]] + [0, 1]
        self.span = np.arange(self.first, self.stop)
        self.has_arguments = self.arguments.shape[0] > 0

    def _kept(self, key: object, make: Callable[[], Any]) -> Any:
        if key not in self.walk.tables:
            self.walk.tables[key] = make()
        return self.walk.tables[key]

    def _not_computed(self, rows: Indices) -> Indices:
        return rows[~self.walk.computes[rows]]

    def _residuals(self) -> dict[str, SegmentedArray]:
        both = {"values": self.values, "arguments": self.arguments}
        return {name: own for name, own in both.items() if own.shape[0]}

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
        shape = jax.ShapeDtypeStruct((len(self.span), self.batch), self.dtype)
        kept = self._residuals() if keeps else {}
        operands = {"cleared": self._not_computed(self.span).astype(np.int32)}
        found = self._run(
            kernels.forward,
            Sweep(self.has_arguments),
            operands,
            dict.fromkeys(kept, shape),
            exits,
        )
        for name, residual in kept.items():
            residual.set(self.span, found[name])
        return found["results"]

    def direct(
        self,
        entries: Port,
        seeds: Array,
        dots: Mapping[int, Array],
        exits: Port,
        local: bool,
    ) -> Array:
        unknown = np.append(
            self.walk.outer_rows[: 0 if local else None], self._not_computed(exits.rows)
        )
        operands = tables.seed_tables(self.walk, entries.rows, unknown) | self._fields(
            "dot", dots
        )
        sweep = Sweep(self.has_arguments, not local)
        return self._run(
            kernels.direct,
            sweep,
            operands | self._recalled(),
            {},
            exits,
            (entries, seeds),
        )["results"]

    def backprop(
        self,
        exits: Port,
        seeds: Array,
        wanted: tuple[int, ...],
        entries: Port,
        local: bool,
    ) -> tuple[dict[int, Array], Array]:
        walk, outer = self.walk, self._not_computed(entries.rows)
        sweep = Sweep(
            self.has_arguments,
            not local,
            len(outer) < len(entries.rows),
            len(outer) > 0,
        )
        pulls = self._kept((wanted, sweep), lambda: tables.pulls(walk, wanted, sweep))
        operands = tables.seed_tables(walk, np.append(exits.rows, pulls.pushed), outer)
        operands |= {"visits": pulls.visits, "stops": pulls.stops, "pulls": pulls.pulls}
        names, results = {}, {}
        for body, field, c in walk.columns:
            if c in wanted:
                operands[field_name("slots", body, field)] = pulls.slots[c]
                names[c] = field_name("bar", body, field)
                results[names[c]] = jax.ShapeDtypeStruct(
                    (len(pulls.slots[c]) - 1,), self.dtype
                )
        operands |= self._recalled()
        found = self._run(
            kernels.backprop, sweep, operands, results, entries, (exits, seeds), pulls
        )
        return {c: found[name] for c, name in names.items()}, found["results"]

    def _recalled(self) -> dict[str, Any]:
        residuals = {} if self.values.is_zero(self.span[:1]) else self._residuals()
        return {name: own.read(self.span) for name, own in residuals.items()}

    def _run(
        self,
        write: Callable,
        sweep: Sweep,
        operands: dict[str, Any],
        results: dict[str, jax.ShapeDtypeStruct],
        given_out: Port,
        seeds: tuple[Port, Array] | None = None,
        pulls: tables.Pulls | None = None,
    ) -> dict[str, Array]:
        walk, circuit, cpu, batch = self.walk, self.walk.circuit, self.cpu, self.batch
        shapes = results | {
            "results": jax.ShapeDtypeStruct((len(given_out.rows), batch), self.dtype)
        }
        if not batch or not any(shape.size for shape in shapes.values()):
            return {name: jnp.zeros_like(shape) for name, shape in shapes.items()}

        n_inputs, outer = circuit.n_input_rows, walk.outer_rows
        read = outer if seeds else np.append(outer, given_out.rows)
        earlier, dropped = outer[outer >= n_inputs], np.flatnonzero(circuit.dropout)
        ports: dict[str, tuple[Port, Any]] = {
            "earlier": (Port(earlier, False), self.values.read(earlier))
        }
        if (read < n_inputs).any():
            ports["inputs"] = Port(np.arange(n_inputs), True), self.x
        if self.scale is not None:
            ports["scale"] = Port(dropped, True), self.scale
            operands["scale_of"] = circuit.scale_places.astype(np.int32)
        ports |= {"seeds": seeds} if seeds else {}
        ports |= {"results": (given_out, None)}
        ports = {name: own for name, own in ports.items() if len(own[0].rows)}
        for name, (port, array) in ports.items():
            shape = len(port.rows), batch
            if name not in ("inputs", "scale"):
                operands[f"{name} rows"] = checked(name, port.rows, circuit.n_rows)
            if array is None:
                results[name] = jax.ShapeDtypeStruct(
                    shape[:: -1 if port.by_example else 1], self.dtype
                )
            else:
                array = _fitting(name, array, shape, self.dtype)
                operands[name] = array.T if port.by_example else array

        target = Target(*cpu.target) if cpu.target else host()
        lanes = (cpu.vector_bytes or target.vector_bytes) // self.dtype.itemsize
        tile = cpu.tile(
            walk, batch, self.dtype.itemsize, lanes, os.process_cpu_count() or 1
        )
        lanes, n_units, n_terms = (
            min(lanes, tile),
            len(walk.units.row),
            tables.most_terms(walk),
        )
        lengths = Room(
            values=circuit.n_rows,
            arguments=circuit.n_rows
            * (bool(seeds) and self.has_arguments and "arguments" not in operands),
            scale=len(dropped) + 1,
            terms=n_terms,
            partials=n_terms,
            stage=-(-pulls.most_staged * lanes // tile) if pulls else 0,
            derivatives=(circuit.n_rows + 1) * bool(seeds),
            total_bars=circuit.n_rows * sweep.gives_own,
        )
        *starts, n_scratch = offsets(lengths)
        room = Room(*starts)
        room = room if sweep.gives_own else room._replace(total_bars=room.derivatives)
        header = Header(
            batch,
            n_inputs,
            len(earlier),
            len(dropped),
            len(given_out.rows),
            self.first,
            self.stop,
            0,
            n_units,
            len(operands["cleared"]),
            len(seeds[0].rows) if seeds else 0,
        )
        if pulls:
            header = header._replace(
                first_outer_visit=n_units,
                stop_visit=len(pulls.visits),
                n_sums=pulls.n_sums,
            )
        operands |= {
            "header": checked("counts", header, np.inf),
            "room": checked("rows", room, np.inf),
        }
        operands |= self._kept("forward", lambda: tables.forward_tables(walk))
        operands |= self._fields("param", dict(enumerate(self.columns)))

        def lines(entries: int) -> int:
            return -(-entries * self.dtype.itemsize // LINE)

        needs = Needs(
            -(-batch // tile),
            cpu.work(walk, batch),
            lines(n_scratch * tile),
            lines(header.n_sums),
        )
        by_example = frozenset(
            name for name, (port, _) in ports.items() if port.by_example
        )
        settings = kernels.Settings(
            rules_of(walk, self.dtype), sweep, self.dtype, tile, lanes, by_example
        )
        kernel = Kernel(write, kernels.collect if pulls else None, settings)
        found = launch(kernel, target, needs, operands, results)
        found = {
            name: own.T if name in by_example else own for name, own in found.items()
        }
        return {
            name: found.get(name, jnp.zeros_like(shape))
            for name, shape in shapes.items()
        }
