"""Matches users' data to a network's inputs and outputs, by position or by name."""

import math
from collections import Counter
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np

from ..compiler import Blueprint
from ..graph import Indices, Name, listing
from ..neurons import Shape
from ._arrays import host, is_traced


def is_named(data: object) -> bool:
    """Whether it is a dict, a DataFrame or a Series."""
    return isinstance(data, Mapping) or hasattr(data, "iloc")


def unit_labels(name: Name, size: int) -> list[Name]:
    """The columns of a table that hold one input or node."""
    return [name] if size == 1 else [f"{name}[{unit}]" for unit in range(size)]


def as_inputs(blueprint: Blueprint, x: Any) -> Any:
    """An array of shape `[..., inputs]`."""
    if is_named(x):
        return _by_name(blueprint, np.arange(blueprint.graph.n_inputs), x, "input")
    x = x if hasattr(x, "shape") else _numbers(x, "The input")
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
    return _by_name(blueprint, blueprint.graph.output_indices, y, "output")


def _flattened(array: Any, shape: Shape) -> Any:
    if len(shape) > 1 and array.shape[-len(shape) :] == shape:
        return array.reshape(*array.shape[: -len(shape)], math.prod(shape))
    return array


def _numbers(values: Any, what: str) -> Any:
    if is_traced(values):
        return values
    if isinstance(values, list | tuple) and is_traced(*values):
        return jnp.asarray(values)
    try:
        array = np.asarray(values)
        return array.astype(float) if array.dtype.kind in "OUS" else array
    except (ValueError, TypeError) as error:
        raise ValueError(f"{what} must hold numbers only: {error}") from error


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
        labels = [
            label
            for pair in zip(names, sizes, strict=True)
            for label in unit_labels(*pair)
        ]
        chosen = data.take(_match(labels, [*data.keys()], role), axis=data.ndim - 1)
        try:
            return chosen.to_numpy(dtype=float, na_value=np.nan)
        except (ValueError, TypeError) as error:
            raise ValueError(
                f"The {role} columns must hold numbers only: {error}"
            ) from error

    keys = [*data]
    arrays = [
        _flattened(
            _numbers(data[keys[place]], f"{keys[place]!r}"), blueprint.shape_at(vertex)
        )
        for place, vertex in zip(
            _match([*names], keys, role), vertices.tolist(), strict=True
        )
    ]
    # A scalar may come with or without an axis of length 1; the others tell which.
    ranks = [
        array.ndim - (size > 1 or array.shape[-1:] == (1,))
        for array, size in zip(arrays, sizes, strict=True)
    ]
    rank = max(ranks, default=0)
    arrays = [
        host(array)[..., None] if size == 1 and array.ndim == rank else host(array)
        for array, size in zip(arrays, sizes, strict=True)
    ]
    for name, array, size in zip(names, arrays, sizes, strict=True):
        if array.shape != (*arrays[0].shape[:-1], size):
            raise ValueError(
                f"The data for {name!r} has shape {array.shape}, but its size and the "
                f"data for {names[0]!r} call for {(*arrays[0].shape[:-1], size)}."
            )
    return (jnp if is_traced(*arrays) else np).concatenate(arrays or [np.zeros(0)], -1)
