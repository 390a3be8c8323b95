"""A block whose features include a `Band`, with the rules of XLA's other blocks."""

import math
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from ....compiler import Family
from ....compiler.native import Cpu
from .._rules import feature_rule
from . import _banded_kernels as kernels
from ._compile import Kernel, Target, host, launch
from ._threads import Needs, lines

type Totals = Float[Array, "blocks units batch"]
type Sources = Float[Array, "blocks slots batch"]
type Fields = Mapping[str, Float[Array, "blocks units slots ..."]]

_EDGES_PER_TERM = 4
"""What one of these terms costs, in the linear edges by which work is counted."""


@dataclass
class Banded:
    """`x` is not empty."""

    cpu: Cpu
    family: Family
    weights: Fields
    constants: Mapping[str, Any]
    x: Sources

    def __post_init__(self) -> None:
        cpu, dtype = self.cpu, np.dtype(self.x.dtype)
        self.target = Target(*cpu.target) if cpu.target else host()
        lanes = (cpu.vector_bytes or self.target.vector_bytes) // dtype.itemsize
        self.units, self.batch = (
            next(iter(self.weights.values())).shape[1],
            self.x.shape[2],
        )
        tile = min(cpu.row_registers * lanes, 1 << (self.units - 1).bit_length())
        rule = feature_rule(self.family, dtype)
        self.settings = kernels.Settings(self.family, rule, dtype, tile, lanes)
        # The added examples have no cotangent, and repeat one that the rule can take.
        self.padding = (0, 0), (0, 0), (0, -self.batch % lanes)
        self.x = jnp.pad(self.x, self.padding, "edge")

    def total(self) -> Totals:
        return self._times(self.weights)

    def jvp(self, x_dot: Sources | None, dots: Fields) -> list[Totals]:
        terms = [self._times(dots)] if dots else []
        if x_dot is not None:
            terms.append(self._times(self.weights, scale=jnp.pad(x_dot, self.padding)))
        return terms

    def vjp(self, total_bar: Totals) -> tuple[dict[str, Array], Sources]:
        shapes = {f"bar {name}": own.shape[1:] for name, own in self.weights.items()}
        shapes["x_bar"], totals = self.x.shape[1:], jnp.pad(total_bar, self.padding)
        found = self._run(kernels.backprop, self.weights, {"totals": totals}, shapes)
        bars = {name: found[f"bar {name}"] for name in self.weights}
        return bars, found["x_bar"][..., : self.batch]

    def _times(self, weights: Fields, **scale: Sources) -> Totals:
        shapes = {"totals": (self.units, self.x.shape[2])}
        found = self._run(kernels.forward, weights, scale, shapes)
        return found["totals"][..., : self.batch]

    def _run(
        self,
        write: Callable[..., None],
        weights: Fields,
        operands: dict[str, Array],
        shapes: Mapping[str, tuple[int, ...]],
    ) -> dict[str, Array]:
        *_, dtype, tile, lanes = settings = self.settings
        (_, slots, batch), is_forward = self.x.shape, write is kernels.forward
        n_totals = math.ceil(self.units / tile) * tile * batch
        lengths = settings.n_scratch(batch, n_totals), n_totals * is_forward
        scratch, sums = (lines(n, dtype) for n in lengths)
        needs = Needs(
            # Each part of the way back transposes all totals anew.
            min(slots, os.process_cpu_count() or 1),
            self.cpu.work(0, _EDGES_PER_TERM * max(self.units, lanes) * slots, batch),
            scratch,
            sums,
        )
        collect = kernels.collect if is_forward else None
        kernel = Kernel(write, collect, settings, kernels.library(dtype, lanes))
        sizes = {"sizes": np.array([self.units, slots, batch, n_totals], np.int32)}
        results = {
            name: jax.ShapeDtypeStruct(own, dtype) for name, own in shapes.items()
        }
        operands = operands | {f"param {name}": own for name, own in weights.items()}
        for name, own in self.constants.items():
            operands[f"constant {name}"] = jnp.asarray(own, dtype)
        return jax.vmap(
            lambda own: launch(kernel, self.target, needs, own | sizes, results)
        )(operands | {"x": self.x})
