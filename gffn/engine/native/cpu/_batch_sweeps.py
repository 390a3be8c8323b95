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
from ....compiler.native.batch_tables import BatchWalk, Errand, Ranges, task_table
from ....graph import Indices
from .._local import field_name
from .._rules import rules_of
from . import _batch_kernels as kernels
from . import _ports
from ._compile import Kernel, Target, host, launch
from ._threads import Needs


def _cut(count: int, size: int) -> Ranges:
    return [*pairwise([*range(0, count, size), count])]


@dataclass
class BatchWalker:
    """Arrays of rows have the shape `[rows, batch]`."""

    plan: BatchWalk
    cpu: Cpu
    columns: Sequence[Array]
    x: Array
    scale: Array | None

    def __post_init__(self) -> None:
        self.walk, self.circuit = self.plan.walk, self.plan.circuit
        self.dtype, self.batch = np.dtype(self.x.dtype), self.x.shape[1]
        self.target = Target(*self.cpu.target) if self.cpu.target else host()
        lanes = (
            self.cpu.vector_bytes or self.target.vector_bytes
        ) // self.dtype.itemsize
        self.tile = self.cpu.tile(1, 0, self.batch, self.dtype.itemsize, lanes, 1)
        self.lanes, self.tiles = (
            min(lanes, self.tile),
            _cut(-(-self.batch // self.tile), 1),
        )
        self.share = max(self.cpu.shared_work // max(self.batch, lanes), 1)
        """The edges of one task."""

    def _shape(self, *shape: int) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(shape, self.dtype)

    def _port(self, rows: Indices) -> np.ndarray:
        return tables.port_table(self.walk, rows, by_example=True)

    def forward(
        self, exits: Indices, has_arguments: bool
    ) -> tuple[dict[int, Array], Array, Array, Array]:
        """The batch's statistics by column, the exits, the values and the arguments."""
        n_rows, inputs = self.circuit.n_rows + 1, np.arange(len(self.x))
        operands = {"inputs": self.x.T, "inputs rows": self._port(inputs)}
        operands["results rows"] = self._port(exits)
        results = {"results": self._shape(self.batch, len(exits))}
        idle = np.flatnonzero(~np.append(self.walk.computes, False))
        for name, cleared in [("values", idle[len(inputs) :]), ("arguments", idle)][
            : 1 + has_arguments
        ]:
            results[name] = self._shape(n_rows, self.batch)
            operands[f"cleared {name}"] = np.append(len(cleared), cleared).astype(
                np.int32
            )
        phases = [*self.plan.phases(self.share), (Errand.LEAVE, self.tiles)]
        wanted = "found", self.circuit.statistics
        found, columns = self._run(
            kernels.forward, phases, n_rows, operands, results, *wanted
        )
        arguments = found.get("arguments", self.x[:0])
        return columns, found["results"].T, found["values"], arguments

    def backprop(
        self,
        residuals: Mapping[str, Array],
        exits: Indices,
        seeds: Array,
        wanted: tuple[int, ...],
        to_inputs: bool,
    ) -> tuple[dict[int, Array], Array]:
        """The cotangents of those wanted columns that the walk reads, and of the inputs."""
        plan, inputs = self.plan, np.arange(len(self.x))
        operands = {**residuals, **plan.backward_tables(exits, to_inputs)}
        operands |= {"seeds": seeds.T, "seeds rows": self._port(plan.slot_of[exits])}
        results = {"bars": self._shape(plan.n_slots, len(self.tiles) * self.tile)}
        phases = plan.phases(self.share)[::-1]
        if to_inputs:
            operands["results rows"] = self._port(inputs)
            results["results"] = self._shape(self.batch, len(inputs))
            phases += [
                (Errand.INPUTS, _cut(len(inputs), 64)),
                (Errand.LEAVE, self.tiles),
            ]
        found, columns = self._run(
            kernels.backprop, phases, plan.n_slots, operands, results, "bar", wanted
        )
        is_visited = np.isin(np.arange(len(self.circuit.size)), self.walk.atoms)
        for number, bar in columns.items():
            column = self.circuit.columns[number]
            if not (own := is_visited[column.atoms]).all():  # these were never written
                columns[number] = jnp.where(np.repeat(own, column.lengths), bar, 0)
        return columns, found["results"].T if to_inputs else self.x[:0]

    def _run(
        self,
        write: Callable,
        phases: list[tuple[Errand, Ranges]],
        n_written_rows: int,
        operands: dict[str, Any],
        results: dict[str, jax.ShapeDtypeStruct],
        prefix: str,
        wanted: tuple[int, ...],
    ) -> tuple[dict[str, Array], dict[int, Array]]:
        walk, dtype, names = self.walk, self.dtype, {}
        for body, field, column in walk.columns:
            operands[field_name("param", body, field)] = self.columns[column]
            if column in wanted:
                names[column] = field_name(prefix, body, field)
                results[names[column]] = self._shape(self.circuit.columns[column].size)
        if self.scale is not None:
            operands["scale"] = jnp.pad(self.scale, ((0, 1), (0, 0)), constant_values=1)
            operands["scale_of"] = self.circuit.scale_places.astype(np.int32)
        tasks = task_table([(Errand.ENTER, self.tiles), *phases])
        header = tables.checked("counts", [self.batch, n_written_rows], np.inf)
        operands |= {"header": header, "tasks": tasks, **tables.forward_tables(walk)}
        operands["groups"] = self.plan.groups.astype(np.int32)

        norms = (
            i for i, body in enumerate(walk.bodies) if body in self.circuit.batch_norms
        )
        shape = dtype, self.tile, self.lanes
        settings = kernels.Settings(rules_of(walk, dtype), (*norms,), *shape)
        is_shared = any(
            len(ranges) > 1 for errand, ranges in phases if errand == Errand.GROUPS
        )
        sources = walk.units.sources
        work = self.cpu.work(len(sources), len(sources.values), self.batch) * is_shared
        needs = Needs(len(tasks), work, 0, 0, is_ordered=True)
        kernel = Kernel(write, None, settings, _ports.source(*shape))
        found = launch(kernel, self.target, needs, operands, results)
        return found, {column: found[name] for column, name in names.items()}
