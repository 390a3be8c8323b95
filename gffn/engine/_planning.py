"""What a device makes of a route: its plan, and how it takes a batch."""

import math
from dataclasses import replace

import numpy as np
from jaxtyping import Array

from ..compiler import Device, Plan, plan_of
from ..compiler.native import Cpu, Walk
from . import xla
from ._route import Route
from .native import CHANNELS, cpu, walkable

# XLA is fastest with code for each direction of a jet, so their number needs a bound.
_MOST_DIRECTIONS = 16


def usable_cpu(device: Device) -> Cpu | None:
    return device.native if device.native and cpu.is_available() else None


def plan_for(route: Route, visit: np.ndarray, device: Device) -> Plan:
    # A walk takes each tile through all levels, and so never sees a whole batch.
    # Nor does it hand the cotangents of its totals on to other stages.
    is_for_xla = route.on_batch or route.at_totals
    if is_for_xla or not (native := usable_cpu(device)):
        return plan_of(route.blueprint, visit, device)
    can_walk = walkable(route.circuit, native, route.channels)
    return plan_of(route.blueprint, visit, device, can_walk)


def device_for(route: Route, device: Device) -> Device:
    """Jets go without native code unless it walks some of them, as XLA alone then keeps
    each channel's examples together. A walk needs each jet's channels together.
    """
    if route.channels == 1:
        return device
    if route.channels in CHANNELS:
        # XLA takes seconds to compile the jets of features, and runs them no faster.
        walking = replace(device, xla=replace(device.xla, multiplies_features=False))
        if any(isinstance(s, Walk) for s in plan_for(route, route.needed, walking)):
            return walking
    return replace(device, native=None)


def jet_channels(route: Route, device: Device) -> int:
    """The length of the jets that carry the inputs' directions fastest."""
    n_inputs = max(route.circuit.n_input_rows, 1)
    walked = min(CHANNELS, key=lambda own: -(-n_inputs // (own - 2)) * (own + 1))
    if device_for(replace(route, channels=walked), device).native is not None:
        return walked
    count = -(-n_inputs // _MOST_DIRECTIONS)
    return -(-n_inputs // count) + 2


def sole_walk(plan: Plan) -> Walk | None:
    """A walk that is all there is reads and writes the caller's arrays as they are."""
    return plan[0] if len(plan) == 1 and isinstance(plan[0], Walk) else None


def needs_residuals(route: Route, device: Device, x: Array) -> bool:
    """Whether derivatives gain from them. Tile by tile, it can pay to work them out again."""
    batch, device = x.shape[-2], device_for(route, device)
    if device.native and sole_walk(plan_for(route, route.needed, device)):
        size = math.prod(x.shape[:-1]) * route.circuit.n_rows * x.dtype.itemsize
        return size * route.channels <= device.native.most_kept_bytes
    return tile_shape(route, device, batch)[0] == 1


def tile_shape(route: Route, device: Device, batch: int) -> tuple[int, int]:
    """How many tiles a batch takes, and of how many examples, padding included."""
    if (count := device.xla.n_tiles(batch * route.channels)) == 1 or route.on_batch:
        return 1, batch
    plan = plan_for(route, route.needed, device)
    is_tiled = any(not isinstance(s, Walk) and xla.needs_tiles(s) for s in plan)
    size = -(-batch // (16 * count)) * 16
    return (-(-batch // size), size) if is_tiled else (1, batch)
