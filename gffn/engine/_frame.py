"""The arrays that the stages of a sweep share."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array

from ..compiler.native import Cpu
from ..compiler.xla import Index, Tables
from ._segmented import SegmentedArray


class Baseline(NamedTuple):
    """The forward sweep's residuals for a single example, which all others share."""

    values: SegmentedArray
    arguments: SegmentedArray


@dataclass
class Frame:
    """`d_` marks tangents in the direct sweep and cotangents in back-propagation.

    Arrays of rows have shape `[rows + 1, batch]`, and their last row stays zero. A
    column has its `Column.by_place` shape.
    """

    x: Array
    params: list[SegmentedArray]
    values: SegmentedArray
    arguments: SegmentedArray
    """Each row's reduced terms, or its general neuron's value, before the transfer."""
    scale: SegmentedArray | None
    """Dropout's factor for each row."""
    d_params: dict[int, SegmentedArray] = field(default_factory=dict)
    """Only for the columns that are differentiated."""
    d_values: SegmentedArray = field(init=False)
    d_entries: SegmentedArray | None = None
    """Derivatives that enter or leave at the nodes' own outputs (Definition 8)."""
    local: bool = False
    """Whether to pass no derivatives along edges; see `Route.local`."""
    keeps_arguments: bool = False
    """Whether to keep them even for slopes that follow from the values."""
    baseline: Baseline | None = None
    held: SegmentedArray | None = None
    """For each row, whether a knock-out keeps it at the baseline's value."""
    on_batch: bool = False
    channels: int = 1
    """So many entries of the batch make one jet; see `Route.channels`."""
    cpu: Cpu | None = None
    """Set if XLA's steps can call native code."""

    def __post_init__(self) -> None:
        self.d_values = SegmentedArray(self.values.shape, self.values.dtype)

    def holding(self, rows: Index, values: Array) -> Array:
        """The values of some rows, after any knock-out."""
        if self.held is None or self.baseline is None:
            return values
        return jnp.where(self.held.read(rows), self.baseline.values.read(rows), values)

    def read_params(
        self,
        tables: Tables,
        columns: dict[str, int],
        fields: Iterable[str],
        fill: float = 1,
    ) -> dict[str, Array]:
        """Padding reads as 1, at which formulas are safer than at 0."""
        own = ((name, columns[name]) for name in fields)
        return {name: self.params[c].read(tables.params[c], fill) for name, c in own}

    def read_dots(
        self, tables: Tables, columns: dict[str, int], fields: Iterable[str]
    ) -> dict[str, Array]:
        """The tangents of those fields that have one."""
        own = (
            (name, columns[name]) for name in fields if columns[name] in self.d_params
        )
        return {name: self.d_params[c].read(tables.params[c], 0) for name, c in own}

    def read_all_dots(self, tables: Tables, columns: dict[str, int]) -> list[Array]:
        dots = self.read_dots(tables, columns, columns)
        return [
            dots[name]
            if name in dots
            else jnp.zeros(tables.params[c].shape, self.values.dtype)
            for name, c in columns.items()
        ]

    def add_bars(
        self, tables: Tables, columns: dict[str, int], bars: dict[str, Array]
    ) -> None:
        for name, bar in bars.items():
            if (column := columns[name]) in self.d_params:
                self.d_params[column].add(tables.params[column], bar)

    def are_still(self, sources: Index) -> bool:
        """Whether the tangents of rows that a step reads are known to count as zero."""
        return self.local or self.d_values.is_zero(sources)

    def source_dots(self, sources: Index) -> Array | None:
        return None if self.are_still(sources) else self.d_values.read(sources)
