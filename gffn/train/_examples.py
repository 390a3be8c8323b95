"""Turns users' data into checked arrays of examples."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer
from jax.sharding import Mesh
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Shaped

from ..graph import listing
from ..intake import Labelled, as_floats, as_pandas, is_table, paired
from ..network import (
    Network,
    as_inputs,
    has_columns,
    read_inputs,
    read_outputs,
    read_rows,
    read_weights,
)
from ._mesh import divisible, on_host


class Examples(eqx.Module):
    xs: Shaped[Array | np.ndarray, "examples ..."]
    ys: Shaped[Array | np.ndarray, "examples ..."]
    weights: Float[Array | np.ndarray, "examples width"]
    """Their mean over the real examples is 1."""
    count: int = eqx.field(static=True)
    """The number of real examples. Any further rows repeat some, with weight 0."""

    def padded(self, mesh: Mesh | None) -> Self:
        rows = np.arange(divisible(self.count, mesh))
        if len(rows) == self.count:
            return self
        own = jax.tree.map(lambda array: array[rows % self.count], self)
        return replace(own, weights=own.weights * (rows < self.count)[:, None])


def working_dtype(model: Any) -> np.dtype:
    leaves = filter(eqx.is_inexact_array, jax.tree.leaves(model))
    return np.dtype(jnp.result_type(jnp.float32, *leaves))


def _stored(values: Any) -> Any:
    """A JAX array, which other processes may hold parts of, on this host."""
    is_stored = isinstance(values, jax.Array) and not isinstance(values, Tracer)
    return on_host(values) if is_stored else values


def require(holds: Any, values: Any, rule: str) -> None:
    """Names the first example that breaks a rule. Traced values cannot be checked."""
    if isinstance(holds, Tracer) or np.all(holds):
        return
    places = np.argwhere(~np.asarray(holds))
    first, count = tuple(places[0].tolist()), len(np.unique(places[:, 0]))
    column = f", column {first[1]}" if len(first) == 2 else ""
    raise ValueError(
        f"{rule}, but row {first[0]}{column} has {values[first]:g} "
        f"({count:,} of {len(holds):,} rows break this)."
    )


def finite(array: Any, name: str, dtype: DTypeLike) -> Any:
    array = as_floats(array, name, dtype)
    rule = f"{name} must be finite (drop or fill in any NaN)"
    require(abs(array) < np.inf, array, rule)
    return array


def _inputs(model: Any, xs: Any) -> Labelled:
    name, xs = "`xs`", _stored(xs)
    if not isinstance(model, Network):
        xs, rows = read_rows(xs, name)
        if xs.dtype.kind in "iu":  # perhaps the indices of an embedding
            return Labelled(xs, rows)
    elif has_columns(xs):
        xs, rows = read_inputs(model.structure.blueprint, xs, name)
    else:  # a Series is one column of examples: its index does not name inputs
        xs, rows = read_rows(xs, name)
        xs = xs[:, None] if xs.ndim == 1 == model.in_size else xs
        xs = as_inputs(model.structure.blueprint, xs)
    if isinstance(model, Network) and xs.ndim != 2:
        raise ValueError(
            f"{name} must have shape [examples, {model.in_size}], but has {xs.shape}."
        )
    return Labelled(finite(xs, name, working_dtype(model)), rows)


def inputs(model: Any, xs: Any) -> Any:
    """The inputs, with the examples on the first axis."""
    return _inputs(model, xs).array


def read_examples(model: Any, xs: Any, ys: Any, weights: Any) -> tuple[Any, Any, Any]:
    """The inputs, targets and weights as arrays whose rows pair by position.

    The targets keep the shape that the user gave them, and integers stay integers.
    """
    blueprint = model.structure.blueprint if isinstance(model, Network) else None
    (xs, rows), name, ys = _inputs(model, xs), "`ys`", _stored(ys)
    ys = read_rows(ys, name) if blueprint is None else read_outputs(blueprint, ys, name)
    given = weights is not None
    weights = read_weights(blueprint, _stored(weights)) if given else Labelled(None)
    ys, weights = paired(rows, "xs", ys=ys, weights=weights)
    if ys.shape[:1] != (len(xs),) or not len(xs):
        raise ValueError(
            f"Training needs one or more examples, each with a target, but there are "
            f"{len(xs):,} rows of inputs and {name} has shape {ys.shape}."
        )
    ys = ys if ys.dtype.kind in "iub" else finite(ys, name, working_dtype(model))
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


def example_weights(weights: Any, count: int, width: int, dtype: DTypeLike) -> Any:
    """Shape `[examples, 1]`, or `[examples, width]` if each output has its own."""
    if weights is None:
        return np.ones((count, 1), dtype)
    weights = finite(weights, "`weights`", dtype)
    if weights.shape not in [(count,), (count, 1), (count, width)]:
        wide = f" or {(count, width)}" * (width > 1)
        raise ValueError(
            f"`weights` must have shape {(count,)}{wide}, but has {weights.shape}."
        )
    require(weights >= 0, weights, "`weights` must not be negative")
    return weights.reshape(count, -1)


def normalised(weights: Any) -> Any:
    if not isinstance(weights, Tracer) and not weights.any():
        raise ValueError("Every example has weight 0, so there is nothing to fit.")
    weights = weights / weights.max()  # or their sum might overflow
    return weights / weights.mean()
