"""Moves a general neuron's entries along with its inputs; see its `reindex`."""

import numpy as np
from jaxtyping import Int

OldPlaces = Int[np.ndarray, " fan_in"]


def follow(array: np.ndarray, old: OldPlaces, n_axes: int = 1) -> np.ndarray:
    """Picks `old` along the last `n_axes` axes, with -1 wherever it has -1."""
    widths = [(0, 0)] * (array.ndim - n_axes) + [(0, 1)] * n_axes
    return np.pad(array, widths, constant_values=-1)[..., *np.ix_(*[old] * n_axes)]


def follow_triangle(
    packed: np.ndarray, fan_in: int, old: OldPlaces, offset: int
) -> np.ndarray:
    """The same for upper triangles, packed row by row from the diagonal `offset` on."""
    rows, columns = np.triu_indices(fan_in, offset)
    square = np.full((len(packed), fan_in, fan_in), -1, packed.dtype)
    square[:, rows, columns] = square[:, columns, rows] = packed
    return follow(square, old, 2)[:, *np.triu_indices(len(old), offset)]
