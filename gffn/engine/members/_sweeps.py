"""Chooses a population's back end, and turns the primitive's operands into its own."""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from ...compiler import DEVICES, Device
from ...compiler.members import words
from .._point import Point
from ._cpu import NativeSweeps
from ._route import MemberRoute, Members
from ._xla import XlaSweeps

_FAINT = 2.0**-60
"""Too small to count in a gradient's norm."""


def sweep(
    route: MemberRoute,
    name: str,
    device: Device,
    point: Point,
    dots: Sequence[Array] = (),
    seeds: Float[Array, "batch entering"] | None = None,
) -> tuple[list[Array], Float[Array, "batch leaving"]]:
    """The cotangents of the route's columns, if any, and the rows that leave."""
    capacity, batch, (*columns, tables, stamp) = (
        route.capacity,
        len(point.x),
        point.columns,
    )
    own = [column for column in route.columns if column < len(columns)]

    def by_member(rows: Array, is_shared: bool) -> Array:
        if is_shared:
            return rows
        width = rows.shape[1] // capacity.n_members
        return rows.reshape(batch, capacity.n_members, width).swapaxes(0, 1)

    members = Members(capacity, tables, columns, by_member(point.x, route.is_shared))
    sweeps = NativeSweeps.of(members, device) or XlaSweeps(
        members, is_differentiable=device == DEVICES["portable"]
    )
    bars, has_entries = {}, len(route.entries) > 0
    if seeds is None:
        rows = sweeps.forward()
    elif name == "direct":
        x_dot = by_member(seeds, route.is_shared) if has_entries else None
        rows = sweeps.direct(dict(zip(own, dots, strict=False)), x_dot)
    else:
        bars, rows = sweeps.backprop(by_member(seeds, False), own, has_entries)
    if rows is None:
        rows = point.x[:, :0]
    elif rows.ndim == 3:
        rows = rows.swapaxes(0, 1).reshape(batch, rows.shape[0] * rows.shape[2])

    # A blend of two generations spares the canary, but not the stamp.
    canary = lax.bitcast_convert_type(tables[: len(words.CANARY)], jnp.int16)
    is_intact = (canary == words.CANARY.view(np.int16)).all()
    is_intact &= (abs(abs(stamp) - words.LOUD) < 8).all()
    *found, rows = (jnp.where(is_intact, a, jnp.nan) for a in (*bars.values(), rows))
    if name == "backprop" and len(own) < len(route.columns):
        # No derivative, but the way in which a gradient learns whose it is.
        found.append(jnp.sign(stamp) * _FAINT)
    return found, rows
