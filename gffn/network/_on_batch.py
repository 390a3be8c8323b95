"""A training call, in which the examples share their statistics."""

import math
from typing import Any

import jax
from jaxtyping import Array, PRNGKeyArray

from ..engine import evaluate_on_batch, route
from ..neurons import STATISTICS, evolve
from ..parameters import jit_per_structure
from ._chunks import outputs_at
from ._data import as_inputs
from ._evaluate import point_of
from ._packed import AbstractPacked


def looks_at_batch(net: AbstractPacked) -> bool:
    return bool(net.structure.circuit.batch_norms) and not net.inference


def statistics_of(net: AbstractPacked) -> dict[str, Array]:
    """The frozen leaves that `on_batch` moves. Never tied, each is a whole column."""
    circuit = net.structure.circuit
    names = (circuit.columns[column].name for column in circuit.statistics)
    return {name: net.frozen[name] for name in names}


def on_batch[Net: AbstractPacked](
    net: Net, xs: Any, key: PRNGKeyArray | None
) -> tuple[Array, Net]:
    if not looks_at_batch(net):
        return outputs_at(net, xs, key), net
    xs = as_inputs(net.structure.blueprint, xs)
    if jax.export.is_symbolic_dim(count := math.prod(xs.shape[:-1])):
        raise ValueError("`on_batch` can be exported only for a batch of a fixed size.")
    if count < 2:
        raise ValueError(
            "A batch's variance needs two or more examples, but the input has shape "
            f"{xs.shape}. Pass `on_batch` the whole batch, without `jax.vmap`; `net(x)` "
            "takes one example."
        )
    ys, moved = _on_batch(net, xs, key)
    return ys, evolve(net, frozen=net.frozen | moved)


@jit_per_structure
@jax.named_scope("gffn.Network.on_batch")
def _on_batch(
    net: AbstractPacked, xs: Array, key: PRNGKeyArray | None
) -> tuple[Array, dict[str, Array]]:
    """The outputs, and the frozen leaves that change."""
    (point, dtype), circuit = point_of(net, xs, key), net.structure.circuit
    ys, found = evaluate_on_batch(route(net.structure.blueprint), point)
    count, moved = len(point.x), {}
    for number, neuron in circuit.batch_norms.items():
        assert neuron.momentum is not None
        for field, correction in zip(STATISTICS, (1, count / (count - 1)), strict=True):
            column = circuit.body_columns[number][field]
            old, name = point.columns[column], circuit.columns[column].name
            new = (1 - neuron.momentum) * old + neuron.momentum * correction * found[
                column
            ]
            moved[name] = new.astype(net.frozen[name].dtype)
    return ys.reshape(*xs.shape[:-1], ys.shape[-1]).astype(dtype), moved
