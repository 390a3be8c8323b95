"""A graph with cycles as a network that runs it for some steps."""

from collections.abc import Mapping, Sequence
from itertools import cycle, islice
from typing import Any

import numpy as np
from jax.typing import DTypeLike
from jaxtyping import PRNGKeyArray

from ..graph import Indices, Name, Names, check_limit, digest, listing
from ..intake import EdgeList, Removed, as_edge_list, as_names, marked_names, removal
from ..network import Network
from ..neurons import AbstractNeuron, Perceptron
from ._from_edges import from_edges

_TANH = Perceptron(1, "tanh")


def unroll(
    edges: Any,
    steps: int,
    inputs: Names | Mapping[Any, int | Sequence[int]],
    outputs: Names,
    neuron: AbstractNeuron | Mapping[Any, AbstractNeuron] = _TANH,
    dtype: DTypeLike | None = None,
    *,
    key: PRNGKeyArray | None = None,
) -> tuple[Network, Removed]:
    """Runs a graph that may have cycles for some steps, as one network with tied weights.

    All nodes start at 0. In each step every node reads the inputs, which stay fixed,
    and the other nodes' values of the step before. Node `v` after step `t` is named
    `"v@t"`, and after the last step `v`. Edges into inputs are removed, and so is all
    that cannot reach an output in time.

    **Arguments:**

    - `inputs`: names, or names with sizes.
    - `neuron`: a neuron with a `size`, or a dict of these by name. A node that the
      dict leaves out is a tanh perceptron.

    >>> import jax
    >>> net, _ = unroll([("x", "h"), ("h", "h")], 3, ["x"], ["h"], key=jax.random.key(0))
    >>> sorted(net.nodes), len(net.flat_params())
    (['h', 'h@0', 'h@1', 'h@2'], 3)
    """
    if not isinstance(steps, int | np.integer) or steps < 1:
        raise ValueError(f"`steps` must be a positive integer, but got {steps!r}.")
    check_limit("nodes", steps)
    given, outputs = as_edge_list(edges), as_names(outputs)
    inputs = inputs if isinstance(inputs, Mapping) else as_names(inputs)
    is_input = marked_names(given, inputs, "inputs")
    is_output = marked_names(given, outputs, "outputs")
    if len(both := np.flatnonzero(is_input & is_output)):
        raise ValueError(f"{given.names[both[0]]!r} is both an input and an output.")
    row, step = _needed(given, is_input, is_output, steps)

    # A copy is numbered by its node and its step. An input's one copy is the last.
    source, target = given.source[row], given.target[row]
    source = source * (steps + 1) + np.where(is_input[source], steps, step - 1)
    ends = np.stack([source, target * (steps + 1) + step])
    copies, numbers = np.unique(ends, return_inverse=True)
    names, neurons, groups, starts = [], {}, {}, []
    for node, time in zip(
        *map(np.ndarray.tolist, divmod(copies, steps + 1)), strict=True
    ):
        name = given.names[node]
        names.append(name if time == steps else f"{name}@{time}")
        if not is_input[node]:
            own = neuron.get(name, _TANH) if isinstance(neuron, Mapping) else neuron
            neurons[names[-1]] = own if time else _zero(name, own)
            (groups.setdefault(node, []) if time else starts).append(names[-1])
    if lone := [name for name in outputs if name not in neurons]:
        raise ValueError(f"No edge leads to the outputs {listing(lone)}.")
    if len(set(names)) < len(names):
        raise ValueError("A name that ends in `@` and a number clashes with a copy's.")

    weight = None if given.weight is None else given.weight[row]
    source, target = numbers.reshape(2, -1)
    unrolled = EdgeList(tuple(names), source, target, weight)
    net = from_edges(unrolled, inputs, outputs, neuron=neurons, dtype=dtype, key=key)
    kept = np.bincount(row, minlength=len(given.source)) > 0
    net = net.tie(*groups.values()).freeze(starts)
    return net, removal(edges, given, kept, inputs)


def _needed(
    given: EdgeList, is_input: np.ndarray, is_output: np.ndarray, steps: int
) -> tuple[Indices, Indices]:
    """The rows of the edges that the outputs depend on, each with its step."""
    rows, seen, needed, count = [], {}, is_output, 0
    while len(rows) < steps and needed.any():
        if (start := seen.setdefault(digest(needed), len(rows))) < len(rows):
            # The steps repeat from here on, so their size is known before they are made.
            period, left = rows[start:], steps - len(rows)
            check_limit("edges", count + left // len(period) * sum(map(len, period)))
            rows += islice(cycle(period), left)
            break
        rows.append(np.flatnonzero(needed[given.target]))
        check_limit("edges", count := count + len(rows[-1]))
        is_read = np.bincount(given.source[rows[-1]], minlength=len(needed)) > 0
        needed = is_read & ~is_input
    step = np.repeat(steps - np.arange(len(rows)), [*map(len, rows)])
    return np.concatenate(rows), step


def _zero(name: Name, neuron: Any) -> Perceptron:
    if not isinstance(size := getattr(neuron, "size", None), int | np.integer):
        raise TypeError(
            f"Node {name!r} starts at 0, so its neuron needs a `size`, but got {neuron!r}."
        )
    return Perceptron(int(size), "identity", bias=np.zeros(size))
