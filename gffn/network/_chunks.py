"""Inputs too large to convert at once, such as genotypes, taken some rows at a time."""

import math
from dataclasses import dataclass
from typing import Any, Self

import jax
import jax.numpy as jnp
import jax.random as jr
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from ..compiler import Blueprint
from ..graph import Indices
from ..intake import as_numbers, is_bulky, is_sparse
from ..parameters import Structure
from ._data import as_inputs
from ._evaluate import values_at
from ._packed import AbstractPacked

_CHUNK_VALUES = 2**22
"""About how many values of inputs and nodes a chunk has."""
_LEAST_ROWS = 32
"""With fewer examples, reading the parameters would cost more than using them."""


@dataclass(frozen=True, eq=False)
class Chunks:
    x: Any
    blueprint: Blueprint
    shape: tuple[int, ...]
    """That of all the inputs, as `[*batch, inputs]`."""
    size: int
    """How many rows to take at a time."""

    @classmethod
    def of(cls, structure: Structure, x: Any) -> Self | None:
        """`None` unless `x` is a batch that conversion would make much larger."""
        blueprint = structure.blueprint
        if not is_bulky(x) or blueprint.input_shapes == (x.shape,):
            return None
        shape = as_inputs(blueprint, np.broadcast_to(False, x.shape)).shape
        per_row = math.prod(shape[1:-1]) * structure.circuit.n_rows
        most = max(_CHUNK_VALUES // per_row, _LEAST_ROWS)
        size = math.ceil(shape[0] / math.ceil(shape[0] / most))
        return cls(x.tocsr() if is_sparse(x) else x, blueprint, shape, size)

    def __getitem__(self, rows: slice | Indices) -> np.ndarray:
        return as_inputs(self.blueprint, as_numbers(self.x[rows], "The input"))


def outputs_at(net: AbstractPacked, x: Any, key: PRNGKeyArray | None) -> Array:
    """The outputs for data in any form."""
    if not is_bulky(x):
        x = as_inputs(net.structure.blueprint, x)  # a table may give a bulky array
    if (chunks := Chunks.of(net.structure, x)) is None:
        return values_at(net, x, key, "outputs")
    count, size, parts = chunks.shape[0], chunks.size, []
    for number, start in enumerate(range(0, count, size)):
        # The last chunk reaches back into the one before, to have the same shape.
        first = min(start, count - size)
        own = chunks[first : first + size]
        jax.block_until_ready(parts[-1:])  # or the chunks would pile up, waiting
        own_key = None if key is None else jr.fold_in(key, number)
        outputs = values_at(net, own, own_key, "outputs")
        parts.append(outputs[start - first :] if start > first else outputs)
    return jnp.concatenate(parts)
