"""Turns users' data into checked arrays of examples."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Shaped

from ..graph import Indices, listing
from ..intake import (
    Labelled,
    as_floats,
    as_pandas,
    is_bulky,
    is_table,
    is_traced,
    paired,
)
from ..network import (
    Chunks,
    Network,
    as_inputs,
    has_columns,
    read_inputs,
    read_outputs,
    read_rows,
    read_weights,
)
from ._mesh import divisible, on_host, place


@dataclass(frozen=True, eq=False)
class Stored:
    """Inputs that stay as the user keeps them, and are converted a chunk at a time."""

    chunks: Chunks
    dtype: np.dtype

    def __len__(self) -> int:
        return self.chunks.shape[0]

    def __getitem__(self, rows: Any) -> np.ndarray:
        """Small integers are left to the device, which converts them faster."""
        array = self.chunks[rows]
        is_small = array.dtype.kind in "iub" and self.chunks.x.dtype.itemsize < 4
        return array if is_small else as_floats(array, "`xs`", self.dtype)


class Examples(eqx.Module):
    xs: Any
    """An array `[examples, ...]`, or `Stored`."""
    ys: Shaped[Array | np.ndarray, "examples ..."]
    weights: Float[Array | np.ndarray, "examples ... width"]
    """Their mean over the real examples is 1."""
    count: int = eqx.field(static=True)
    """The number of real examples. Any further rows repeat some, with weight 0."""

    @property
    def is_stored(self) -> bool:
        return isinstance(self.xs, Stored)

    def take(self, rows: Indices) -> Self:
        return replace(jax.tree.map(lambda array: array[rows], self), count=len(rows))

    def in_memory(self) -> Self:
        return replace(self, xs=whole(self.xs))

    def without_inputs(self) -> Self:
        return replace(self, xs=None)

    def spread(self, mesh: Mesh | None) -> Self:
        """On the device, or shared among those of the mesh."""
        rows, own = np.arange(divisible(self.count, mesh)), self
        if len(rows) > self.count:
            own = self.take(rows % self.count)
            weights = own.weights * (rows < self.count)[:, None]
            own = replace(own, weights=weights, count=self.count)
        return place(own, mesh, split=True)

    def chunks(self, mesh: Mesh | None) -> Iterator[tuple[int, Self]]:
        """Stored examples in parts of one shape, each with its number of real ones."""
        size = divisible(self.xs.chunks.size, mesh)
        for start in range(0, self.count, size):
            count, places = min(size, self.count - start), np.arange(size)
            own = self.take(start + places % count)
            shares = ((places < count) * (size / count)).astype(own.weights.dtype)
            yield (
                count,
                replace(own, weights=own.weights * shares[:, None]).spread(mesh),
            )


def whole(xs: Any) -> Any:
    return as_floats(xs[:], "`xs`", xs.dtype) if isinstance(xs, Stored) else xs


def working_dtype(model: Any) -> np.dtype:
    leaves = filter(eqx.is_inexact_array, jax.tree.leaves(model))
    return np.dtype(jnp.result_type(jnp.float32, *leaves))


def _on_host(values: Any) -> Any:
    """A JAX array, which other processes may hold parts of, on this host."""
    is_concrete = isinstance(values, jax.Array) and not is_traced(values)
    return on_host(values) if is_concrete else values


def require(holds: Any, values: Any, rule: str, start: int | None = None) -> None:
    """Names the first example that breaks a rule. Traced values cannot be checked.

    If the values are only a chunk of the examples, `start` is its first row.
    """
    if is_traced(holds) or np.all(holds):
        return
    places = np.argwhere(~np.asarray(holds))
    first, count = tuple(places[0].tolist()), len(np.unique(places[:, 0]))
    column = f", column {first[1]}" if len(first) == 2 else ""
    others = f" ({count:,} of {len(holds):,} rows break this)" * (start is None)
    row = first[0] + (start or 0)
    raise ValueError(f"{rule}, but row {row}{column} has {values[first]:g}{others}.")


def finite(array: Any, name: str, dtype: DTypeLike, start: int | None = None) -> Any:
    array = as_floats(array, name, dtype)
    rule = f"{name} must be finite (drop or fill in any NaN)"
    require((jnp if is_traced(array) else np).isfinite(array), array, rule, start)
    return array


def _inputs(model: Any, xs: Any) -> Labelled:
    name, xs, rows, dtype = "`xs`", _on_host(xs), None, working_dtype(model)
    if not isinstance(model, Network):
        xs, rows = read_rows(xs, name)
        is_index = xs.dtype.kind in "iu"  # perhaps that of an embedding
        return Labelled(xs if is_index else finite(xs, name, dtype), rows)
    blueprint = model.structure.blueprint
    if has_columns(xs):
        xs, rows = read_inputs(blueprint, xs, name)
    elif not is_bulky(xs):
        # A Series is one column of examples: its index does not name inputs.
        xs, rows = read_rows(xs, name)
        xs = xs[:, None] if xs.ndim == 1 == model.in_size else xs
    chunks = Chunks.of(model.structure, xs)
    shape = (xs := as_inputs(blueprint, xs)).shape if chunks is None else chunks.shape
    if len(shape) != 2:
        raise ValueError(
            f"{name} must have shape [examples, {model.in_size}], but has {shape}."
        )
    if chunks is None:
        return Labelled(finite(xs, name, dtype), rows)
    if xs.dtype.kind not in "iub" or np.ma.isMaskedArray(xs):
        for start in range(0, shape[0], chunks.size):
            finite(chunks[start : start + chunks.size], name, dtype, start)
    return Labelled(Stored(chunks, dtype), rows)


def inputs(model: Any, xs: Any) -> Any:
    """The inputs, with the examples on the first axis."""
    return whole(_inputs(model, xs).array)


def read_examples(model: Any, xs: Any, ys: Any, weights: Any) -> tuple[Any, Any, Any]:
    """The inputs, targets and weights as arrays whose rows pair by position.

    The targets keep the shape that the user gave them, and integers stay integers.
    """
    blueprint = model.structure.blueprint if isinstance(model, Network) else None
    (xs, rows), name, ys = _inputs(model, xs), "`ys`", _on_host(ys)
    ys = read_rows(ys, name) if blueprint is None else read_outputs(blueprint, ys, name)
    given = weights is not None
    weights = read_weights(blueprint, _on_host(weights)) if given else Labelled(None)
    ys, weights = paired(rows, "xs", ys=ys, weights=weights)
    if ys.shape[:1] != (len(xs),) or not len(xs):
        raise ValueError(
            f"Training needs one or more examples, each with a target, but there are "
            f"{len(xs):,} rows of inputs and {name} has shape {ys.shape}."
        )
    return xs, ys, weights


def check_same_columns(model: Any, training: Iterable, validation: Iterable) -> None:
    """A model other than a network has no names, so its tables' columns pair by position."""
    for own, other in zip(training, validation, strict=False):
        if isinstance(model, Network) or not (is_table(own) and is_table(other)):
            continue
        wanted, found = ([*as_pandas(t, "The data").columns] for t in (own, other))
        if found != wanted:
            raise ValueError(
                f"`validation` has the columns {listing(found)}, but the training data "
                f"has {listing(wanted)}. Give both the same, in the same order."
            )
