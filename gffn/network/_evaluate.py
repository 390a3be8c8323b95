"""Hands a network and its input to the engine."""

import math
from functools import partial
from typing import Any, Literal

import jax
import jax.numpy as jnp
import jax.random as jr
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from ..engine import Point, evaluate, route
from ..intake import at_least_float32
from ..neurons import Drawn, evolve
from ..parameters import jit_per_structure
from ._packed import AbstractPacked


def result_dtype(net: AbstractPacked, x: Array) -> np.dtype:
    if jnp.iscomplexobj(x):
        raise TypeError("The network takes real numbers, but got complex ones.")
    if jax.typeof(x).weak_type or not jnp.issubdtype(x.dtype, jnp.floating):
        return net.dtype
    has_params = bool(net.params or net.frozen)
    return jnp.promote_types(net.dtype, x.dtype) if has_params else x.dtype


def point_of(
    net: AbstractPacked, x: Array, key: PRNGKeyArray | None = None
) -> tuple[Point, np.dtype]:
    """The engine's operands for `x` of shape `[..., inputs]`, and the result's dtype."""
    dtype = result_dtype(net, x)
    # Half precision is for storage; sums and deep chains need float32.
    working = at_least_float32(dtype)
    net = evolve(net, frozen=jax.lax.stop_gradient(net.frozen))
    columns = [jnp.asarray(column).astype(working) for column in net._columns()]
    x = x.reshape(math.prod(x.shape[:-1]), x.shape[-1]).astype(working)
    circuit = net.structure.circuit
    dropped = np.flatnonzero(circuit.dropout)
    if isinstance(net.inference, Drawn):
        shape = len(x), len(dropped)
        scale = jnp.broadcast_to(net.inference.factors[dropped].astype(working), shape)
    elif key is not None and net.dropout_rates().any():
        scale = drawn_scale(key, (1 - circuit.dropout[dropped]).astype(working), len(x))
    else:
        return Point(columns, x, None), dtype
    if dropped[0] < circuit.n_input_rows:
        x = scaled_inputs(x, scale, circuit.scale_places[: circuit.n_input_rows])
    return Point(columns, x, scale), dtype


def drawn_scale(key: PRNGKeyArray, keep: Any, batch: int) -> Array:
    """Dropout's factors, for rows that are kept with these probabilities."""
    is_kept = jr.bernoulli(key, keep[None], (batch, len(keep)))
    return is_kept.astype(keep.dtype) / keep[None]


def scaled_inputs(x: Array, scale: Array, places: Any) -> Array:
    return x * jnp.pad(scale, ((0, 0), (0, 1)), constant_values=1)[:, places]


@partial(jit_per_structure, static_argnums=3)
@jax.named_scope("gffn.Network")
def values_at(
    net: AbstractPacked,
    x: Array,
    key: PRNGKeyArray | None,
    which: Literal["outputs", "nodes", "rows"],
) -> Array:
    """The units of the outputs, of all inputs and nodes, or of the inlined circuit."""
    circuit = net.structure.circuit
    exits = {
        "outputs": circuit.exits,
        "nodes": circuit.ports.values,
        "rows": np.arange(circuit.n_rows),
    }
    point, dtype = point_of(net, x, key)
    y = evaluate(route(net.structure.blueprint, exits[which]), point)
    return y.reshape(*x.shape[:-1], y.shape[-1]).astype(dtype)
