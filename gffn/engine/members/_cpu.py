"""A population's sweeps on a CPU: one call, whose threads take a member at a time.

A member's rows stay in the cache, so a derivative works them out again and keeps none.
"""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jaxtyping import Array

from ...compiler import Device
from ...compiler.members import words
from ...compiler.native import Cpu
from ...compiler.native.tables import STAGED, Room, Sweep, checked
from ...graph import offsets
from .._residuals import reads_argument
from ..native._rules import Rules, rules_of
from ..native._translate import Untranslatable
from ..native.cpu import _backprop, _ports, is_available
from ..native.cpu import _kernels as kernels
from ..native.cpu._compile import Kernel, Target, host, launch
from ..native.cpu._threads import LINE, Needs
from . import _unpack
from ._route import Columns, Members, Rows


@dataclass
class NativeSweeps:
    members: Members
    cpu: Cpu
    rules: Rules

    @staticmethod
    def of(members: Members, device: Device) -> NativeSweeps | None:
        """`None` unless there is native code for all of the population."""
        capacity, cpu = members.capacity, device.native
        if not (isinstance(cpu, Cpu) and members.x.size and is_available()):
            return None
        if any(field.shape for field in capacity.fields):
            return None
        try:
            rules = rules_of(capacity, np.dtype(members.x.dtype))
        except Untranslatable:
            return None
        most = min(cpu.most_fan_in(body.reduction) for body in rules.bodies)
        return (
            NativeSweeps(members, cpu, rules) if capacity.sizes.fan_in <= most else None
        )

    def forward(self) -> Rows:
        n_outputs = self.members.capacity.n_outputs
        return self._run(kernels.forward, {}, {"results": self._rows(n_outputs)})[
            "results"
        ]

    def direct(self, dots: Columns, x_dot: Rows | None) -> Rows:
        operands = {f"dot {column}": dot for column, dot in dots.items()}
        operands |= {} if x_dot is None else self._inputs("seeds", x_dot)
        results = {"results": self._rows(self.members.capacity.n_outputs)}
        return self._run(kernels.direct, operands, results)["results"]

    def backprop(
        self, y_bar: Rows, wanted: Sequence[int], to_inputs: bool
    ) -> tuple[Columns, Rows | None]:
        members, n_inputs = self.members, self.members.capacity.n_inputs
        if not wanted and not to_inputs:
            return {}, None
        operands: dict[str, Any] = {"seeds": y_bar}
        results = {
            f"bar {c}": jax.ShapeDtypeStruct.like(members.columns[c]) for c in wanted
        }
        if to_inputs:
            operands["results rows"] = _input_port(n_inputs, by_example=True)
            results["results"] = self._rows(n_inputs)
        found = self._run(_backprop.backprop, operands, results)
        x_bar = found.get("results")
        if x_bar is not None and members.x.ndim == 2:
            x_bar = x_bar.sum(0)
        return {c: found[f"bar {c}"] for c in wanted}, x_bar

    def _rows(self, width: int) -> jax.ShapeDtypeStruct:
        x, n_members = self.members.x, self.members.capacity.n_members
        return jax.ShapeDtypeStruct((n_members, x.shape[-2], width), x.dtype)

    def _inputs(self, name: str, x: Rows) -> dict[str, Any]:
        """Shared ones are transposed once, for all members."""
        by_example = x.ndim == 3
        port = _input_port(x.shape[-1], by_example)
        return {name: x if by_example else x.T, f"{name} rows": port}

    def _room(self, sweep: Sweep, stage: int) -> tuple[np.ndarray, int]:
        capacity = self.members.capacity
        n_rows = capacity.n_inputs + capacity.sizes.member_units
        n_terms = capacity.sizes.fan_in * (not all(b.is_sum for b in self.rules.bodies))
        lengths = Room(
            values=n_rows,
            arguments=n_rows * sweep.has_arguments,
            scale=0,
            terms=n_terms,
            partials=n_terms,
            stage=stage,
            derivatives=n_rows * sweep.recomputes,
            total_bars=0,
            marks=0,
        )
        *starts, total = offsets(lengths)
        return checked("rows", starts, np.inf), int(total)

    def _run(
        self,
        write: Callable[..., None],
        operands: dict[str, Any],
        results: dict[str, jax.ShapeDtypeStruct],
    ) -> dict[str, Array]:
        (capacity, tables, columns, x), cpu = self.members, self.cpu
        dtype, batch, sizes = np.dtype(x.dtype), x.shape[-2], capacity.sizes
        n_members, n_rows = capacity.n_members, capacity.n_inputs + sizes.member_units
        is_derivative, is_backprop = (
            write is not kernels.forward,
            write is _backprop.backprop,
        )
        has_arguments = is_derivative and any(
            reads_argument(group.skeleton, family)
            for group in capacity.transfers
            for family in capacity.families
        )
        sweep = Sweep(has_arguments, recomputes=is_derivative, pulls=False)

        target = Target(*cpu.target) if cpu.target else host()
        lanes = (cpu.vector_bytes or target.vector_bytes) // dtype.itemsize
        work = max(cpu.work(sizes.units, sizes.edges, batch) // (2 * n_members), 1)
        cores = -(-(os.process_cpu_count() or 1) // n_members)
        tile = cpu.tile(n_rows, work, batch, dtype.itemsize, lanes, cores)
        lanes, n_fields = min(lanes, tile), len(columns) * is_backprop
        staged = (STAGED + n_fields * (sizes.fan_in + 1) + words.SPILL) * is_backprop
        room, length = self._room(sweep, -(-staged * lanes // tile))
        unpacked = length * tile * dtype.itemsize // 4
        bounds = _unpack.Bounds(
            batch, *capacity.shape, x.ndim == 2, *sizes[:5], unpacked
        )

        rows = np.arange(n_rows, dtype=np.int32)
        operands |= self._inputs("inputs", x) | {
            "words": tables,
            "bounds": checked("counts", bounds, np.inf),
            "sections": checked("sections", words.starts(capacity), np.inf),
            "room": room,
        }
        operands |= {f"param {c}": column for c, column in enumerate(columns)}
        if is_derivative:
            visits = rows[: sizes.member_units][::-1]
            operands |= {"cleared": rows, "seed_of": rows, "visits": visits}
        settings = _unpack.Settings(
            kernels.Settings(self.rules, sweep, dtype, tile, lanes),
            write,
            tuple((*own.items(),) for own in capacity.body_columns),
            frozenset(
                c for c, own in enumerate(capacity.fields) if own.scope == "edge"
            ),
        )
        collect = _unpack.collect if is_backprop else None
        kernel = Kernel(
            _unpack.run, collect, settings, _ports.source(dtype, tile, lanes)
        )
        n_sums = n_fields * (sizes.member_units + sizes.member_edges) + 2 * words.SPILL
        needs = Needs(
            tiles=-(-batch // tile),
            work=work,
            scratch=-(-4 * (unpacked + _unpack.n_unpacked(capacity)) // LINE),
            sums=-(-n_sums * dtype.itemsize // LINE) * is_backprop,
            members=n_members,
        )
        return launch(kernel, target, needs, operands, results)


def _input_port(n_inputs: int, by_example: bool) -> np.ndarray:
    return np.array([n_inputs, by_example and n_inputs > 1, *range(n_inputs)], np.int32)
