"""The order of a node's parameters in the full vector. Nothing else works it out.

A node has the parameters of its body, and then those of its transfer function. Each of
these two parts is a table, stored row by row, in which the fields lie side by side. An
edge-wise body has a row for each unit, and any other part a single row.
"""

import math
from collections.abc import Sequence
from itertools import accumulate
from typing import Any, Literal, NamedTuple

import numpy as np

from ..graph import Indices, ranges
from ..neurons import Shape
from ._skeleton import Skeleton

type Scope = Literal["edge", "unit", "body", "transfer"]


class Field(NamedTuple):
    name: str
    scope: Scope
    shape: Shape
    """That of the numbers which one edge, unit, body or transfer function has."""

    @property
    def n_numbers(self) -> int:
        return math.prod(self.shape)

    def array_shape(self, size: int, fan_in: int) -> Shape:
        """That of the array which a neuron holds."""
        leading = {"edge": (size, fan_in), "unit": (size,)}.get(self.scope, ())
        return (*leading, *self.shape)


def fields_of(skeleton: Skeleton, scope: Scope) -> tuple[Field, ...]:
    return tuple(Field(slot.name, scope, slot.shape) for slot in skeleton.slots)


class Layout:
    """One part of a node, or of many like nodes if `size` and `fan_in` are arrays."""

    def __init__(self, fields: Sequence[Field], size: Any, fan_in: Any):
        self.fields, self.size, self.fan_in = fields, size, fan_in
        one = 0 * fan_in + 1
        self.lengths = [
            field.n_numbers * (fan_in if field.scope == "edge" else one)
            for field in fields
        ]
        """For each field, the entries that it takes up in a row."""
        *self.starts, self.row_length = accumulate(self.lengths, initial=0 * one)
        by_unit = any(field.scope in ("edge", "unit") for field in fields)
        self.n_rows = size if by_unit else one
        self.n_params = self.n_rows * self.row_length

    def cut(self, values: Any) -> dict[str, Any]:
        """The arrays of one node, by field, from its entries."""
        table = values.reshape(self.n_rows, self.row_length)
        return {
            field.name: table[:, start : start + length].reshape(
                field.array_shape(self.size, self.fan_in)
            )
            for field, start, length in zip(
                self.fields, self.starts, self.lengths, strict=True
            )
        }

    def positions(self, first: Indices) -> list[Indices]:
        """Each field's entries, node after node, given where the nodes' parts begin."""
        return [
            in_each_row(first + start, length, self.n_rows, self.row_length)
            for start, length in zip(self.starts, self.lengths, strict=True)
        ]


def in_each_row(
    first: Indices, length: Indices, n_rows: Indices, row_length: Indices
) -> Indices:
    """For each of several tables, `length` entries from `first` on, and those below."""
    if (n_rows != 1).any():
        below = ranges(0, n_rows) * np.repeat(row_length, n_rows)
        first, length = np.repeat(first, n_rows) + below, np.repeat(length, n_rows)
    return ranges(first, length)
