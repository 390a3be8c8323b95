"""The arrays that the steps of a sweep share."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array

from ..compiler.xla import Index, Step
from ._segmented import SegmentedArray


class Baseline(NamedTuple):
    """The forward sweep's residuals for a single example, which all others share."""

    values: SegmentedArray
    arguments: SegmentedArray


@dataclass
class Frame:
    """`d_` marks tangents in the direct sweep and cotangents in back-propagation.

    Tapes of rows have shape `[rows + 1, batch]`, and their last row stays zero.
    """

    x: Array
    params: list[SegmentedArray]
    values: SegmentedArray
    arguments: SegmentedArray
    """What each row held before its `Finish`."""
    scale: SegmentedArray | None
    """Dropout's factor for each row."""
    d_params: dict[int, SegmentedArray] = field(default_factory=dict)
    """Only for the columns that are differentiated."""
    d_values: SegmentedArray = field(init=False)
    d_entries: SegmentedArray | None = None
    """Derivatives that enter or leave at the nodes' own outputs (Definition 8)."""
    weights: list[SegmentedArray] = field(default_factory=list)
    """`params` with a zero at the end, for sparse sums. XLA drops the unused ones."""
    weight_dots: dict[int, SegmentedArray] = field(default_factory=dict)
    """Likewise their tangents."""
    local: bool = False
    """Whether to pass no derivatives along edges; see `Route.local`."""
    keeps_arguments: bool = False
    """Whether to keep them even for slopes that follow from the values."""
    baseline: Baseline | None = None
    held: SegmentedArray | None = None
    """For each row, whether a knock-out keeps it at the baseline's value."""

    def __post_init__(self) -> None:
        self.d_values = SegmentedArray(self.values.shape, self.values.dtype)

    def tapes(self, sweep: str) -> list[SegmentedArray]:
        """Those that steps of the sweep may read."""
        tapes = [self.values, *([] if sweep == "forward" else [self.d_values])]
        return tapes + (
            [self.d_entries] if sweep == "direct" and self.d_entries else []
        )

    def holding(self, rows: Index, values: Array) -> Array:
        """The values of some rows, after any knock-out."""
        if self.held is None or self.baseline is None:
            return values
        return jnp.where(self.held.read(rows), self.baseline.values.read(rows), values)

    def read_params(
        self,
        step: Step,
        columns: dict[str, int],
        fields: Iterable[str],
        fill: float = 1,
    ) -> dict[str, Array]:
        """Padding reads as 1, at which formulas are safer than at 0."""
        own = ((name, columns[name]) for name in fields)
        return {name: self.params[c].read(step.params[c], fill) for name, c in own}

    def read_dots(
        self, step: Step, columns: dict[str, int], fields: Iterable[str]
    ) -> dict[str, Array]:
        """The tangents of those fields that have one."""
        own = (
            (name, columns[name]) for name in fields if columns[name] in self.d_params
        )
        return {name: self.d_params[c].read(step.params[c], 0) for name, c in own}

    def read_all_dots(self, step: Step, columns: dict[str, int]) -> list[Array]:
        dots = self.read_dots(step, columns, columns)
        return [
            dots[name]
            if name in dots
            else jnp.zeros(step.params[c].shape, self.values.dtype)
            for name, c in columns.items()
        ]

    def add_bars(
        self, step: Step, columns: dict[str, int], bars: dict[str, Array]
    ) -> None:
        for name, bar in bars.items():
            if (column := columns[name]) in self.d_params:
                self.d_params[column].add(step.params[column], bar)

    def source_dots(self, sources: Index) -> Array | None:
        """The tangents of rows that a step reads, or `None` if they are zero."""
        still = self.local or self.d_values.is_zero(sources)
        return None if still else self.d_values.read(sources)

    def push(self, sources: Index, bars: Array) -> None:
        # Add rather than set: each successor owes a row its share, equation (24).
        if not self.local:
            self.d_values.add(sources, bars)
