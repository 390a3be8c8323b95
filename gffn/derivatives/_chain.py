"""Runs an order of the chain rule on a batch."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from ..engine import Point, Route, backprop, direct, varying_like
from ..graph import Indices
from ._memory import chunk_size, map_chunks
from ._orders import Backprop, Direct, Mixed, Order

Seeds = Float[Array, "batch seeds exits"] | None
"""The Jacobian of an output function; `None` stands for the identity."""


class Sensitivities(NamedTuple):
    array: Float[Array, "batch seeds rows"]
    rows: Indices

    def places(self, rows: Indices) -> Indices:
        order = np.argsort(self.rows)
        return order[np.searchsorted(self.rows[order], rows)]

    def at(self, rows: Indices) -> Float[Array, "batch seeds _"]:
        return take_last(self.array, self.places(rows))


def take_last(array: Array, places: Indices) -> Array:
    """`array[..., places]`, as a slice where it is one."""
    if len(places) and (np.diff(places) == 1).all():
        return array[..., places[0] : places[-1] + 1]
    # With an index for every entry, XLA keeps the gathered axis last in memory too.
    index = jnp.broadcast_to(places.astype(np.int32), (*array.shape[:-1], len(places)))
    return jnp.take_along_axis(
        array, index, -1, mode="promise_in_bounds", wrap_negative_indices=False
    )


def _unit_sweeps(
    sweep: Callable[[Array], Array], own: Route, count: int, x: Array
) -> Array:
    """`sweep` on each of `count` unit vectors, as `[count, batch, _]`."""

    def one(index: Array) -> Array:
        return sweep(
            jnp.broadcast_to(
                jax.nn.one_hot(index, count, dtype=x.dtype), (len(x), count)
            )
        )

    size = chunk_size(
        count, len(x) * own.circuit.n_rows, least=256 // max(len(x), 1) or 1
    )
    return map_chunks(jax.vmap(one), size, varying_like(jnp.arange(count), x))


def _direct(order: Direct, exits: Indices, point: Point, seeds: Seeds) -> Sensitivities:
    def block(own: Route) -> Array:
        sweeps = _unit_sweeps(
            lambda dots: direct(own, point, [], dots), own, len(own.entries), point.x
        )
        return sweeps.transpose(1, 2, 0)

    identity = jnp.asarray(exits[:, None] == order.identity, point.x.dtype)
    blocks = [
        *map(block, order.routes),
        jnp.broadcast_to(identity, (len(point.x), *identity.shape)),
    ]
    array = jnp.concatenate(blocks, 2)
    rows = np.concatenate([*(own.entries for own in order.routes), order.identity])
    return Sensitivities(array if seeds is None else seeds @ array, rows)


def _backprop(order: Backprop, point: Point, seeds: Seeds) -> Sensitivities:
    def block(own: Route) -> Array:
        def sweep(bars: Array) -> Array:
            return backprop(own, point, bars)[1]

        if seeds is not None:
            return jax.vmap(sweep, 1, 1)(seeds)
        return _unit_sweeps(sweep, own, len(own.exits), point.x).swapaxes(0, 1)

    return Sensitivities(
        jnp.concatenate([*map(block, order.routes)], 1), order.routes[0].entries
    )


def run(order: Order, exits: Indices, point: Point, seeds: Seeds) -> Sensitivities:
    """`point` must be linearised for `exits`."""
    if isinstance(order, Direct):
        return _direct(order, exits, point, seeds)
    if isinstance(order, Backprop):
        return _backprop(order, point, seeds)
    assert isinstance(order, Mixed)
    after, before = (
        run(order.after, exits, point, seeds),
        _backprop(order.before, point, None),
    )
    array = jnp.concatenate([after.at(order.cut) @ before.array, after.array], 2)
    return Sensitivities(array, np.append(before.rows, after.rows))
