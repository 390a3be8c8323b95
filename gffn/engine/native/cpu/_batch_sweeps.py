"""Runs `on_batch` on a CPU: hands a point's arrays and the tables to the kernels."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from ....compiler.native import Cpu, tables
from ....compiler.native.batch_tables import BatchWalk, Errand, Header, Ranges, Task
from ....graph import Indices, offsets
from .._local import field_name
from .._rules import rules_of
from . import _batch_kernels as kernels
from . import _ports
from ._batch_walk import Settings
from ._compile import Kernel, Target, host, launch
from ._threads import LINE, Needs

_MOST_REGISTERS = 8
"""In a row of a tile."""
_INPUTS_PER_TASK = 64


def _cut(count: int, size: int) -> Ranges:
    return [*pairwise([*range(0, count, size), count])]


@dataclass
class BatchWalker:
    """Arrays of rows have the shape `[rows, batch]`. The residuals are the kept rows."""

    plan: BatchWalk
    cpu: Cpu
    columns: Sequence[Array]
    x: Array
    scale: Array | None

    def __post_init__(self) -> None:
        self.walk, self.circuit, batch = (
            self.plan.walk,
            self.plan.circuit,
            self.x.shape[1],
        )
        self.dtype, self.batch = np.dtype(self.x.dtype), batch
        self.target = Target(*self.cpu.target) if self.cpu.target else host()
        lanes = (
            self.cpu.vector_bytes or self.target.vector_bytes
        ) // self.dtype.itemsize
        sizes = 2 ** np.arange(min(_MOST_REGISTERS * lanes, batch).bit_length())
        self.tile = int(sizes[np.argmin(-(-batch // sizes) * (sizes + 2 * lanes))])
        self.lanes, self.tiles = min(lanes, self.tile), _cut(-(-batch // self.tile), 1)
        self.phases = self.plan.phases(
            max(self.cpu.shared_work // max(batch, lanes), 1)
        )
        self.inputs = np.arange(len(self.x))

    def _shape(self, *shape: int) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(shape, self.dtype)

    def _port(self, rows: Indices) -> np.ndarray:
        return tables.port_table(self.walk, rows, by_example=True)

    def forward(
        self, residuals: Sequence[str]
    ) -> tuple[dict[int, Array], Array, dict[str, Array]]:
        """The batch's statistics by column, the exits, and the residuals by name."""
        plan = self.plan
        operands = {"inputs": self.x.T, "inputs rows": self._port(self.inputs)}
        operands |= {"results rows": self._port(plan.exits), "idle": plan.idle()}
        results = dict.fromkeys(residuals, self._shape(plan.n_kept, self.batch))
        results["results"] = self._shape(self.batch, len(plan.exits))
        names = self._add_columns(results, "found", self.circuit.statistics)
        phases = [*self.phases, (Errand.LEAVE, self.tiles)]
        n_shared = self.circuit.n_rows - plan.n_kept
        found = self._run(kernels.forward, phases, n_shared, operands, results)
        columns = {column: found.pop(name) for column, name in names.items()}
        return columns, found.pop("results").T, found

    def backprop(
        self,
        residuals: Mapping[str, Array],
        seeds: Array,
        wanted: tuple[int, ...],
        to_inputs: bool,
    ) -> tuple[dict[int, Array], Array]:
        """The cotangents of those wanted columns that the walk reads, and of the inputs."""
        plan, results, phases = self.plan, {}, self.phases[::-1]
        operands = {name: own[: plan.n_kept] for name, own in residuals.items()}
        operands |= {
            "seeds": seeds.T,
            "seeds rows": self._port(plan.slot_of[plan.exits]),
        }
        operands |= plan.backward_tables(to_inputs)
        names = self._add_columns(results, "bar", wanted)
        if to_inputs:
            operands["results rows"] = self._port(self.inputs)
            results["results"] = self._shape(self.batch, len(self.x))
            phases.append((Errand.INPUTS, _cut(len(self.x), _INPUTS_PER_TASK)))
            phases.append((Errand.LEAVE, self.tiles))
        found = self._run(kernels.backprop, phases, plan.n_kept, operands, results)
        bars = {
            column: self._visited(column, found[name]) for column, name in names.items()
        }
        return bars, found["results"].T if to_inputs else self.x[:0]

    def _visited(self, number: int, bar: Array) -> Array:
        """With zeros for the atoms that the walk left out, whose entries are unwritten."""
        column = self.circuit.columns[number]
        own = np.isin(column.atoms, self.walk.atoms)
        return bar if own.all() else jnp.where(np.repeat(own, column.lengths), bar, 0)

    def _add_columns(
        self, results: dict[str, Any], prefix: str, wanted: tuple[int, ...]
    ) -> dict[int, str]:
        own = self.walk.columns
        names = {
            c: field_name(prefix, body, field) for body, field, c in own if c in wanted
        }
        for column, name in names.items():
            results[name] = self._shape(self.circuit.columns[column].size)
        return names

    def _run(
        self,
        write: Callable,
        phases: list[tuple[Errand, Ranges]],
        n_shared: int,
        operands: dict[str, Any],
        results: dict[str, jax.ShapeDtypeStruct],
    ) -> dict[str, Array]:
        """The tasks of a phase may run side by side."""
        plan, walk, circuit, dtype = self.plan, self.walk, self.circuit, self.dtype
        for body, field, column in walk.columns:
            operands[field_name("param", body, field)] = self.columns[column]
        if self.scale is not None:
            operands["scale"] = jnp.pad(self.scale, ((0, 1), (0, 0)), constant_values=1)
            operands["scale_of"] = circuit.scale_places[plan.order].astype(np.int32)
        phases = [(Errand.ENTER, self.tiles), *phases]
        tasks = [Task(errand, *own) for errand, ranges in phases for own in ranges]
        header = Header(self.batch, len(self.x), plan.n_kept, n_shared)
        for name, table in {"header": header, "tasks": tasks}.items():
            operands[name] = tables.checked(name, table, np.inf)

        norms = (i for i, body in enumerate(walk.bodies) if body in circuit.batch_norms)
        shape, together = (dtype, self.tile, self.lanes), plan.together()
        settings = Settings(rules_of(walk, dtype), (*norms,), together, *shape)
        sources, row = walk.units.sources, len(self.tiles) * self.tile * dtype.itemsize
        work = self.cpu.work(len(sources), len(sources.values), self.batch)
        is_shared = any(len(ranges) > 1 for _, ranges in self.phases)
        lines = (-(-n * row // LINE) for n in (max(2, *together), n_shared))
        counts = [len(ranges) for _, ranges in phases]
        awaits = np.repeat(offsets(counts)[:-1], counts).tolist()
        needs = Needs(len(tasks), work * is_shared, *lines, awaits=awaits)
        kernel = Kernel(write, None, settings, _ports.source(*shape))
        return launch(kernel, self.target, needs, operands | plan.tables(), results)
