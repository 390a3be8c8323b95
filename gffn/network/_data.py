"""Matches users' data to a network's inputs and outputs, by position or by name."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..compiler import Blueprint
from ..graph import Indices, Name, listing
from ..neurons import Shape
from ._arrays import is_traced


def is_named(data: object) -> bool:
    """Whether it is a dict, a DataFrame or a Series."""
    return isinstance(data, Mapping) or hasattr(data, "iloc")


def unit_labels(name: Name, size: int) -> list[Name]:
    """The columns of a table that hold one input or node."""
    return [name] if size == 1 else [f"{name}[{unit}]" for unit in range(size)]


def as_inputs(blueprint: Blueprint, x: Any) -> Any:
    """An array of shape `[..., inputs]`."""
    if _is_series(x) and blueprint.input_size == 1 and x.name in blueprint.graph.inputs:
        if x.name in x.index and len(x) > 1:
            raise ValueError(
                f"The Series may be a row or the column {x.name!r}. Pass a DataFrame."
            )
        x = x.to_frame()  # the column of the only input; any other Series is a row
    if is_named(x):
        return _by_name(blueprint, np.arange(blueprint.graph.n_inputs), x, "input")
    x = x if isinstance(x, jax.Array) else _unlabelled(x, "The input")
    if blueprint.graph.n_inputs == 1:
        x = _flattened(x, blueprint.input_shapes[0])
    if x.shape[-1:] != (blueprint.input_size,):
        hint = " For a batch of scalars, pass `x[:, None]`." * (
            blueprint.input_size == 1
        )
        raise ValueError(
            f"The network takes {blueprint.input_size:,} input values on the last axis, "
            f"for {listing(blueprint.graph.inputs, 5)}, but got shape {x.shape}.{hint}"
        )
    return x


def as_targets(blueprint: Blueprint, y: Any) -> Any:
    """An array of shape `[..., outputs]`, from data that names the outputs."""
    if _is_series(y) and blueprint.size == 1:
        y = y.to_frame(blueprint.graph.outputs[0])
    return _by_name(blueprint, blueprint.graph.output_indices, y, "output")


def check_not_a_table(values: Any, what: str) -> None:
    if hasattr(values, "columns") and not is_named(values):
        raise TypeError(
            f"{what} is a table, but not one of pandas. Pass a dict of its columns to "
            "match them by name, or an array to match them by position."
        )


def _is_series(data: Any) -> bool:
    return hasattr(data, "iloc") and data.ndim == 1


def _flattened(array: Any, shape: Shape) -> Any:
    if len(shape) > 1 and array.shape[-len(shape) :] == shape:
        return array.reshape(*array.shape[: -len(shape)], math.prod(shape))
    return array


def _unmasked(values: Any) -> Any:
    """A masked entry is missing, which `np.asarray` would hide."""
    return values.astype(float).filled(np.nan) if np.ma.is_masked(values) else values


def as_numbers(values: Any, what: str) -> Any:
    """A NumPy array, unless JAX is tracing."""
    if is_traced(values):
        return values
    try:
        array = np.asarray(_unmasked(values))
        if array.dtype.kind in "Mm" or array.dtype.names:
            raise TypeError(f"its type is {array.dtype}")
        return array.astype(float) if array.dtype.kind in "OUST" else array
    except jax.errors.TracerArrayConversionError:
        return jnp.asarray(values)
    except (ValueError, TypeError) as error:
        raise ValueError(f"{what} must hold real numbers only: {error}") from error


def _unlabelled(values: Any, what: str) -> Any:
    check_not_a_table(values, what)
    return as_numbers(values, what)


def _match(wanted: list[Name], present: list[Any], role: str) -> list[int]:
    """For each wanted label its place. A file's header spells an integer as text."""
    exact = {label: place for place, label in enumerate(present)}
    own = set(wanted)
    spelt = {str(label): place for label, place in exact.items() if label not in own}
    places = [exact.get(label, spelt.get(str(label), -1)) for label in wanted]
    if missing := [
        label for label, place in zip(wanted, places, strict=True) if place < 0
    ]:
        raise ValueError(
            f"The data has no column for {len(missing):,} of the network's {role}s: "
            f"{listing(missing, 20)}. It has {listing(present)}. To match by position, "
            "pass an array."
        )
    counts = Counter(present)
    if repeated := [present[place] for place in places if counts[present[place]] > 1]:
        raise ValueError(f"The data has more than one column for {listing(repeated)}.")
    return places


def _by_name(blueprint: Blueprint, vertices: Indices, data: Any, role: str) -> Any:
    names, sizes = blueprint.graph.named(vertices), blueprint.sizes[vertices].tolist()
    if not isinstance(data, Mapping):
        return _from_table(data, names, sizes, role)
    keys = [*data]
    keys = [keys[place] for place in _match([*names], keys, role)]
    arrays = [
        _flattened(_unlabelled(data[key], repr(key)), blueprint.shape_at(vertex))
        for key, vertex in zip(keys, vertices.tolist(), strict=True)
    ]
    return _side_by_side(arrays, names, sizes)


def _from_table(table: Any, names: Sequence[Name], sizes: list[int], role: str) -> Any:
    labels = [*chain.from_iterable(map(unit_labels, names, sizes))]
    if len(set(labels)) < len(labels):
        twice = [label for label, count in Counter(labels).items() if count > 1]
        raise ValueError(
            f"The columns {listing(twice)} would each stand for two {role}s. Pass a dict."
        )
    chosen = table.take(_match(labels, [*table.keys()], role), axis=table.ndim - 1)
    dtypes = set(chosen.dtypes) if chosen.ndim == 2 else {chosen.dtype}
    try:
        if times := [dtype for dtype in dtypes if dtype.kind in "Mm"]:
            raise TypeError(f"one has the type {times[0]}")
        dtype = np.float32 if dtypes == {np.dtype(np.float32)} else float
        return chosen.to_numpy(dtype=dtype, na_value=np.nan)
    except (ValueError, TypeError) as error:
        raise ValueError(
            f"The {role} columns must hold numbers only: {error}"
        ) from error


def _side_by_side(arrays: list[Any], names: Sequence[Name], sizes: list[int]) -> Any:
    # A scalar may come with or without an axis of length 1; the others tell which.
    ranks = [
        array.ndim - (size > 1 or array.shape[-1:] == (1,))
        for array, size in zip(arrays, sizes, strict=True)
    ]
    rank = max([0, *ranks])
    batch, parts = None, []
    for name, array, size in zip(names, arrays, sizes, strict=True):
        part = array[..., None] if size == 1 and array.ndim == rank else array
        batch = part.shape[:-1] if batch is None else batch
        if part.shape != (*batch, size):
            raise ValueError(
                f"The data for {name!r} has shape {array.shape}, but its size and the "
                f"data for {names[0]!r} call for {(*batch, size)}."
            )
        parts.append(part)
    return (jnp if is_traced(*parts) else np).concatenate(parts or [np.zeros(0)], -1)
