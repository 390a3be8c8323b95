"""Turns users' data into checked arrays of examples."""

from collections.abc import Mapping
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

from ..network import (
    Network,
    as_inputs,
    as_numbers,
    as_targets,
    check_not_a_table,
    is_named,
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


def numbers(values: Any, name: str) -> Any:
    """A real array on this host, unless JAX is tracing."""
    is_stored = isinstance(values, jax.Array) and not isinstance(values, Tracer)
    array = as_numbers(on_host(values) if is_stored else values, name)
    if array.dtype.kind == "c":
        raise ValueError(f"{name} must hold real numbers only, but some are complex.")
    return array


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
    with np.errstate(over="ignore"):
        array = array.astype(dtype)
    rule = f"{name} must be finite (drop or fill in any NaN)"
    require(abs(array) < np.inf, array, rule)
    return array


def _is_table(data: Any) -> bool:
    """A Series is one column of examples: its index does not name nodes."""
    return is_named(data) and (isinstance(data, Mapping) or data.ndim > 1)


def inputs(model: Any, xs: Any) -> Any:
    """The inputs, with the examples on the first axis."""
    name = "`xs`"
    if not isinstance(model, Network):
        xs = numbers(xs, name)
        if xs.dtype.kind in "iu":  # perhaps the indices of an embedding
            return xs
        return finite(xs, name, working_dtype(model))
    check_not_a_table(xs, name)
    if not _is_table(xs):
        xs = numbers(xs, name)
        xs = xs[:, None] if xs.ndim == 1 == model.in_size else xs
    xs = numbers(as_inputs(model.structure.blueprint, xs), name)
    if xs.ndim != 2:
        raise ValueError(
            f"{name} must have shape [examples, {model.in_size}], but has {xs.shape}."
        )
    return finite(xs, name, working_dtype(model))


def check_rows_align(xs: Any, ys: Any) -> None:
    """Rows pair by position. The same labels in another order are surely a mistake."""
    if not (hasattr(xs, "iloc") and hasattr(ys, "iloc")) or xs.index.equals(ys.index):
        return
    if len(xs) == len(ys) and xs.index.isin(ys.index).all():
        raise ValueError(
            "`xs` and `ys` have the same row labels in different orders. Pass "
            "`ys.loc[xs.index]` to pair them by label, or `ys.to_numpy()` by position."
        )


def targets(model: Any, ys: Any, count: int) -> Any:
    """The targets in the shape that the user gave them. Integers stay integers."""
    name = "`ys`"
    if isinstance(model, Network) and model.out_size > 1:
        check_not_a_table(ys, name)
    if isinstance(model, Network) and _is_table(ys):
        ys = as_targets(model.structure.blueprint, ys)
    ys = numbers(ys, name)
    if ys.shape[:1] != (count,) or not count:
        raise ValueError(
            f"Training needs one or more examples, each with a target, but there are "
            f"{count:,} rows of inputs and {name} has shape {ys.shape}."
        )
    return ys if ys.dtype.kind in "iub" else finite(ys, name, working_dtype(model))


def example_weights(weights: Any, count: int, width: int, dtype: DTypeLike) -> Any:
    """Shape `[examples, 1]`, or `[examples, width]` if each output has its own."""
    if weights is None:
        return np.ones((count, 1), dtype)
    weights = finite(numbers(weights, "`weights`"), "`weights`", dtype)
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
    return weights / weights.mean()
