"""A kernel's call, with its tables as data in place of constants.

A kernel takes every count from its tables, and never from an array's length. So all
arrays may be padded, and one XLA program serves each walk that fits into them.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Array

from ....compiler.native import Cpu, Walk
from ....graph import Indices
from .._local import field_name
from ._compile import Kernel, Target, launch
from ._sweeps import Walker
from ._threads import Needs


@dataclass(frozen=True)
class _Blank:
    """Stands for an array or a residual that comes only with the call."""

    shape: tuple[int, ...]
    dtype: np.dtype
    is_kept: bool = False

    @property
    def T(self) -> _Blank:
        return _Blank(self.shape[::-1], self.dtype)

    def __len__(self) -> int:
        return self.shape[0]

    def read(self, rows: Indices) -> _Blank:
        return _Blank((len(rows), *self.shape[1:]), self.dtype)

    def set(self, rows: Indices, values: _Blank) -> None:
        pass

    def is_zero(self, rows: Indices) -> bool:
        return not self.is_kept


class Shapes(NamedTuple):
    """All that a launch knows of the point."""

    batch: int
    dtype: np.dtype
    n_arguments: int = 0
    has_residuals: bool = False
    has_dropout: bool = False


class Launch(eqx.Module):
    """Its operands and results are flat, and the last axis of each leaf may be padded."""

    tables: dict[str, Any]
    results: dict[str, Any]
    """Arrays without rows, as long as the results. A cotangent is as long as its column."""
    kernel: Kernel = eqx.field(static=True)
    target: Target = eqx.field(static=True)
    order: tuple[tuple[str, ...], tuple[str, ...]] = eqx.field(static=True)
    """That of the operands and of the results, so that the kernel is a walker's own."""
    fields: tuple[tuple[int, str, int], ...] = eqx.field(static=True)
    """`Walk.columns`."""

    @classmethod
    def of(
        cls,
        walk: Walk,
        cpu: Cpu,
        shapes: Shapes,
        sweep: Callable[[Walker, Callable[[int], Any]], object],
    ) -> Self:
        """What `sweep(walker, rows)` launches. `rows(n)` stands for its seeds."""
        circuit, found = walk.circuit, []

        def rows(count: int) -> Any:
            return _Blank((count, shapes.batch), shapes.dtype, shapes.has_residuals)

        def keep(
            kernel: Kernel, target: Target, needs: Needs, operands: Any, results: Any
        ) -> dict[str, Any]:
            tables = {
                name: own.ravel()
                for name, own in operands.items()
                if not isinstance(own, _Blank)
            }
            tables["needs"] = needs.table()
            bars = {field_name("bar", body, field) for body, field, _ in walk.columns}
            lengths = {
                name: np.empty((0, own.size), own.dtype)
                for name, own in results.items()
                if name not in bars
            }
            order = (*operands,), (*results,)
            found.append(cls(tables, lengths, kernel, target, order, (*walk.columns,)))
            return {k: _Blank(r.shape, r.dtype) for k, r in results.items()}

        columns: Any = [_Blank((own.size,), shapes.dtype) for own in circuit.columns]
        scale = rows(int(np.count_nonzero(circuit.dropout)))
        walker = Walker(
            walk,
            cpu,
            columns,
            rows(circuit.n_input_rows),
            scale if shapes.has_dropout else None,
            rows(circuit.n_rows + 1),
            rows(shapes.n_arguments),
            launch=keep,
        )
        sweep(walker, rows)
        return found[0]

    @jax.jit
    def __call__(
        self, columns: list[Array], arrays: Mapping[str, Any]
    ) -> tuple[dict[int, Array], dict[str, Array]]:
        """The columns' cotangents, if any, and the other results. No padding is written."""
        given = self.tables | {**arrays}
        given |= {field_name("param", b, f): columns[c] for b, f, c in self.fields}
        operands = {name: given[name] for name in self.order[0]}
        bars = {field_name("bar", b, f): c for b, f, c in self.fields}
        results = {
            name: jax.ShapeDtypeStruct(own.shape[-1:], own.dtype)
            for name in self.order[1]
            for own in [columns[bars[name]] if name in bars else self.results[name]]
        }
        found = launch(self.kernel, self.target, given["needs"], operands, results)
        return {c: found.pop(name) for name, c in bars.items() if name in found}, found
