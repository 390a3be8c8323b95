"""Values by node, over one packed array."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain

import jax
import numpy as np
from jaxtyping import Array
lazy import pandas as pd

from ..compiler import Blueprint
from ..graph import Indices, Name, offsets
from ..intake import RowLabels, at_least_float32
from ..parameters import Structure
from ._data import unit_labels


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, repr=False)
class NodeValues(Mapping[Name, Array]):
    """A read-only mapping from the names of inputs and nodes to their part of `array`.

    The last axis of `array` runs over the units of the inputs and then of the nodes.
    """

    array: Array
    blueprint: Blueprint = field(metadata={"static": True})
    row_labels: tuple[Name, ...] | None = field(default=None, metadata={"static": True})
    """What the axis before the last runs over, if not examples."""
    parameters: Structure | None = field(default=None, metadata={"static": True})
    """If given, the last axis runs over this structure's flat vector instead."""
    examples: RowLabels | None = field(default=None, metadata={"static": True})
    """The index of the table that the examples came from."""

    @cached_property
    def _widths(self) -> Indices:
        if self.parameters is None:
            return self.blueprint.sizes
        flat = self.parameters.flat_positions
        return np.diff(np.searchsorted(flat, self.blueprint.param_starts))

    @cached_property
    def _starts(self) -> Indices:
        return offsets(self._widths)

    def __getitem__(self, name: Name) -> Array:
        vertex = self.blueprint.graph.index(name)
        part = self.array[..., self._starts[vertex] : self._starts[vertex + 1]]
        if self.parameters is not None:
            return part
        return part.reshape(*part.shape[:-1], *self.blueprint.shape_at(vertex))

    def __contains__(self, name: object) -> bool:
        return name in self.blueprint.graph

    def __iter__(self) -> Iterator[Name]:
        return iter(self.blueprint.graph.names)

    def __len__(self) -> int:
        return len(self.blueprint.graph.names)

    def __repr__(self) -> str:
        return f"NodeValues({len(self):,} names, array of shape {self.array.shape})"

    def to_frame(self) -> pd.DataFrame:
        """A table with a column for each unit, `name` or `name[unit]`.

        Its rows are the examples, under the index that they came with, and for
        derivatives the examples and outputs.
        """
        labels = chain.from_iterable(
            map(unit_labels, self, self._widths.tolist(), strict=True)
        )
        columns = pd.Index([*labels], dtype=object)
        array = np.asarray(self.array, at_least_float32(self.array.dtype))
        index = self._index()
        return pd.DataFrame(array.reshape(len(index), len(columns)), index, columns)

    def _index(self) -> pd.Index:
        batch = self.array.shape[: -1 - (self.row_labels is not None)]
        axes: list[pd.Index]
        # Under `jax.tree.map`, the array may have lost some of the examples.
        if self.examples is not None and batch == self.examples.index.shape:
            axes = [self.examples.index]
        elif len(batch) == 1:
            axes = [pd.RangeIndex(batch[0], name="example")]
        else:
            axes = [pd.RangeIndex(n, name=f"axis {i}") for i, n in enumerate(batch)]
        if self.row_labels is not None:
            axes.append(pd.Index(self.row_labels, name="output"))
        if len(axes) < 2:
            return axes[0] if axes else pd.RangeIndex(1)
        # Unlike `MultiIndex.from_product`, this lets an axis have several levels.
        places = np.indices([*map(len, axes)]).reshape(len(axes), -1)
        levels = [
            axis.get_level_values(level)[own]
            for axis, own in zip(axes, places, strict=True)
            for level in range(axis.nlevels)
        ]
        if axes[0].names == [None]:
            levels[0] = levels[0].rename("example")
        return pd.MultiIndex.from_arrays(levels)
