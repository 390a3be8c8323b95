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
from ..intake import (
    Labelled,
    as_numbers,
    as_pandas,
    has_labels,
    is_bulky,
    is_pandas,
    is_series,
    is_table,
    is_traced,
    rows_of,
    shared_rows,
)
from ..neurons import Shape


def has_columns(data: object) -> bool:
    """Whether it is a dict or a table."""
    return isinstance(data, Mapping) or is_table(data)


def unit_labels(name: Name, size: int) -> list[Name]:
    """The columns of a table that hold one input or node."""
    return [name] if size == 1 else [f"{name}[{unit}]" for unit in range(size)]


def as_inputs(blueprint: Blueprint, x: Any) -> Any:
    """An array of shape `[..., inputs]`."""
    if isinstance(x, jax.Array):
        return _by_position(blueprint, x)
    if isinstance(x, np.ndarray):
        return _by_position(blueprint, as_numbers(x, "The input"))
    return read_inputs(blueprint, x).array


def read_inputs(blueprint: Blueprint, x: Any, what: str = "The input") -> Labelled:
    """`as_inputs`, with the labels of the examples."""
    if isinstance(x, jax.Array):
        return Labelled(_by_position(blueprint, x))
    data = x._asdict() if hasattr(x, "_asdict") else as_pandas(x, what)
    inputs = np.arange(blueprint.graph.n_inputs)
    if (
        is_series(data)
        and blueprint.input_size == 1
        and data.name in blueprint.graph.inputs
    ):
        if is_pandas(x) and data.name in data.index and len(data) > 1:
            raise ValueError(
                f"The Series may be a row or the column {data.name!r}. Pass a DataFrame."
            )
        data = (
            data.to_frame()
        )  # the column of the only input; any other Series is a row
    if has_columns(data) or is_pandas(x):
        return _by_name(blueprint, inputs, data, "input", what)
    return Labelled(_by_position(blueprint, as_numbers(data, what)))


def read_outputs(blueprint: Blueprint, y: Any, what: str) -> Labelled:
    """A dict or table as `[..., outputs]`. Anything else, a Series too, keeps its shape."""
    if not has_columns(y):
        return read_rows(y, what)
    outputs = blueprint.graph.output_indices
    return _by_name(blueprint, outputs, as_pandas(y, what), "output", what)


def read_weights(blueprint: Blueprint | None, weights: Any) -> Labelled:
    """One for each example, or for each of its outputs, which columns then name."""
    what = "`weights`"
    weights = as_pandas(weights, what)
    names_outputs = isinstance(weights, Mapping) or (
        is_table(weights) and weights.shape[1] > 1 and has_labels(weights.columns)
    )
    if blueprint is not None and names_outputs:
        return read_outputs(blueprint, weights, what)
    return read_rows(weights, what)


def read_rows(values: Any, what: str) -> Labelled:
    """Data whose columns have no names to match."""
    values = as_pandas(values, what)
    return Labelled(as_numbers(values, what), rows_of(values))


def _by_position(blueprint: Blueprint, x: Any) -> Any:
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


def _flattened(array: Any, shape: Shape) -> Any:
    if len(shape) > 1 and array.shape[-len(shape) :] == shape:
        return array.reshape(*array.shape[: -len(shape)], math.prod(shape))
    return array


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


def _by_name(
    blueprint: Blueprint, vertices: Indices, data: Any, role: str, what: str
) -> Labelled:
    names, sizes = blueprint.graph.named(vertices), blueprint.sizes[vertices].tolist()
    if not isinstance(data, Mapping):
        return _from_table(data, names, sizes, role, what)
    keys = [*data]
    keys = [keys[place] for place in _match([*names], keys, role)]
    parts = [
        _entry(data[key], name, blueprint.shape_at(vertex), role)
        for key, name, vertex in zip(keys, names, vertices.tolist(), strict=True)
    ]
    rows = shared_rows(
        {f"`data[{key!r}]`": part.rows for key, part in zip(keys, parts, strict=True)}
    )
    array = _side_by_side([part.array for part in parts], names, sizes)
    # The results of one network, by node, may be the inputs of the next.
    return Labelled(as_numbers(array, what), getattr(data, "examples", rows))


def _entry(values: Any, name: Name, shape: Shape, role: str) -> Labelled:
    """A dict's value for one input or output."""
    what, size = repr(name), math.prod(shape)
    values = as_pandas(values, what)
    if size > 1 and is_pandas(values):
        if not set(unit_labels(name, size)).isdisjoint(values.keys()):
            return _from_table(values, [name], [size], role, what)
        if is_series(values):  # one example
            return Labelled(as_numbers(values, what))
    array, rows = read_rows(values, what)
    return Labelled(
        array[:, None] if is_series(values) else _flattened(array, shape), rows
    )


def _from_table(
    table: Any, names: Sequence[Name], sizes: list[int], role: str, what: str
) -> Labelled:
    labels = [*chain.from_iterable(map(unit_labels, names, sizes, strict=True))]
    if len(set(labels)) < len(labels):
        twice = [label for label, count in Counter(labels).items() if count > 1]
        raise ValueError(
            f"The columns {listing(twice)} would each stand for two {role}s. Pass a dict."
        )
    chosen = table.take(_match(labels, [*table.keys()], role), axis=table.ndim - 1)
    array = as_numbers(chosen, what)
    if array.dtype.kind != "f" and not is_bulky(array):
        array = array.astype(jax.dtypes.canonicalize_dtype(float))
    return Labelled(array, None if is_series(table) else rows_of(table))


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
