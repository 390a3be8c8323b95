"""The three sweeps over a plan. Arrays here have the examples on their last axis."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from ..compiler import Device, Plan, plan_of
from ..compiler.native import Cpu, Walk
from . import xla
from ._frame import Baseline, Frame
from ._residuals import n_argument_rows
from ._route import Route
from ._segmented import SegmentedArray
from .native import CHANNELS, cpu, walkable
from .native.cpu import Port, Walker

Rows = Float[Array, "rows batch"]
# XLA is fastest with code for each direction of a jet, so their number needs a bound.
_MOST_DIRECTIONS = 16


class Point(NamedTuple):
    """Where a network is evaluated, and what the forward sweep left there."""

    columns: Sequence[Array]
    x: Float[Array, "inputs batch"]
    scale: Rows | None
    """Dropout's factors, for the rows that have a rate."""
    values: Rows | None = None
    arguments: Rows | None = None


def with_baseline(
    route: Route, point: Point, baseline: Float[Array, " inputs"]
) -> tuple[Route, Point]:
    """The examples share it as they do the parameters, so it travels with those."""
    columns = [*point.columns, baseline]
    return replace(route, has_baseline=True), Point(columns, point.x, point.scale)


def _keeps_arguments(route: Route, point: Point) -> bool:
    """Dropout overwrites the values that slopes may use, and secants and jets need both."""
    return point.scale is not None or route.has_baseline or route.channels > 1


def residual_rows(route: Route, point: Point) -> tuple[int, int]:
    """The lengths of `values` and `arguments`."""
    circuit = route.circuit
    return circuit.n_rows + 1, n_argument_rows(circuit, _keeps_arguments(route, point))


def _by_place(route: Route, number: int, column: Array) -> SegmentedArray:
    return SegmentedArray.of(column.reshape(route.circuit.columns[number].by_place))


def _frame(route: Route, device: Device, point: Point) -> Frame:
    values, arguments = (
        SegmentedArray((length, point.x.shape[1]), point.x.dtype)
        if known is None
        else SegmentedArray.of(known)
        for length, known in zip(
            residual_rows(route, point), (point.values, point.arguments), strict=True
        )
    )
    scale = None
    if point.scale is not None:
        padded = jnp.pad(point.scale, ((0, 1), (0, 0)), constant_values=1)
        scale = SegmentedArray.of(padded[route.circuit.scale_places])
    params = [
        _by_place(route, *column)
        for column in enumerate(point.columns[: len(route.circuit.columns)])
    ]
    own = (
        device.native if isinstance(device.native, Cpu) and cpu.is_available() else None
    )
    return Frame(
        point.x,
        params,
        values,
        arguments,
        scale,
        keeps_arguments=_keeps_arguments(route, point),
        channels=route.channels,
        cpu=own,
        on_batch=route.on_batch,
    )


def plan_for(route: Route, visit: np.ndarray, device: Device) -> Plan:
    # A walk takes each tile through all levels, and so never sees a whole batch.
    # Nor does it hand the cotangents of its totals on to other stages.
    is_for_xla = route.on_batch or route.at_totals
    if device.native is None or is_for_xla or not cpu.is_available():
        return plan_of(route.blueprint, visit, device)
    can_walk = walkable(route.circuit, device.native, route.channels)
    return plan_of(route.blueprint, visit, device, can_walk)


def device_for(route: Route, device: Device) -> Device:
    """Jets go without native code unless it walks some of them, as XLA alone then keeps
    each channel's examples together. A walk needs each jet's channels together.
    """
    if route.channels == 1:
        return device
    if isinstance(device.native, Cpu) and route.channels in CHANNELS:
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


def _is_one_walk(plan: Plan, device: Device) -> bool:
    """On a CPU, such a plan reads and writes the caller's arrays as they are."""
    return (
        isinstance(device.native, Cpu) and len(plan) == 1 and isinstance(plan[0], Walk)
    )


def _walker(walk: Any, device: Device, point: Point, frame: Frame) -> Walker:
    assert isinstance(device.native, Cpu)
    return Walker(
        walk,
        device.native,
        *point[:3],
        frame.values,
        frame.arguments,
        frame.baseline,
        frame.channels,
    )


def needs_residuals(route: Route, device: Device, x: Array) -> bool:
    """Whether derivatives gain from them. Tile by tile, it can pay to work them out again."""
    batch, device = x.shape[-2], device_for(route, device)
    if isinstance(device.native, Cpu) and _is_one_walk(
        plan_for(route, route.needed, device), device
    ):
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


def forward(
    route: Route, device: Device, point: Point, keeps: bool
) -> tuple[Rows, Point]:
    """Definition 7: the values at the exits, and with `keeps` the point's residuals."""
    frame = _frame(route, device, point)
    frame.values.set(np.arange(len(point.x)), point.x)
    if _is_one_walk(plan := plan_for(route, route.needed, device), device):
        y = _walker(plan[0], device, point, frame).forward(
            Port(route.exits, True), keeps
        )
    else:
        for stage in plan:
            if not isinstance(stage, Walk):
                xla.forward(stage, frame)
            else:
                _walker(stage, device, point, frame).forward(
                    Port(route.exits[:0], False), True
                )
        y = frame.values.read(route.exits)
    if not keeps:
        return y, point
    return y, point._replace(
        values=frame.values.array(), arguments=frame.arguments.array()
    )


def _baseline(route: Route, device: Device, point: Point) -> Baseline:
    alone = Point(point.columns, point.columns[-1][:, None], None)
    frame = _frame(route, device, forward(route, device, alone, keeps=True)[1])
    return Baseline(frame.values, frame.arguments)


def knock_out(route: Route, device: Device, point: Point) -> Rows:
    """For each vertex, what the exits lose if it keeps its baseline value (Definition 8)."""
    circuit, baseline = route.circuit, _baseline(route, device, point)
    atoms = np.flatnonzero(route.needed)
    if (
        isinstance(device.native, Cpu)
        and any(isinstance(s, Walk) for s in plan_for(route, route.needed, device))
        and walkable(circuit, device.native)[atoms].all()
    ):
        # Even dense levels are walked, as little of them may be downstream.
        in_rows = atoms[np.argsort(circuit.row[atoms])]
        walk = Walk(circuit, range(circuit.level.max() + 1), in_rows)
        frame = replace(_frame(route, device, point), baseline=baseline)
        effects = _walker(walk, device, point, frame).knock_out(route.exits)
    else:
        frame = _frame(route, device, forward(route, device, point, keeps=True)[1])
        effects = xla.knock_out(route, device, replace(frame, baseline=baseline))
    return lax.collapse(effects, 0, 2)


def _derivative_frame(
    route: Route, device: Device, point: Point
) -> tuple[Plan, Frame, np.ndarray]:
    plan = plan_for(route, route.visited, device)
    can_recompute = _is_one_walk(plan, device) and (route.visited == route.needed).all()
    if point.values is None and not can_recompute:
        _, point = forward(route, device, point, keeps=True)
    frame = _frame(route, device, point)
    if route.has_baseline:
        frame.baseline = _baseline(route, device, point)
    frame.local, is_input = route.local, route.entries < len(point.x)
    if not (is_input.all() or route.at_totals):
        frame.d_entries = SegmentedArray(frame.values.shape, frame.values.dtype)
    return plan, frame, is_input


def direct(
    route: Route, device: Device, point: Point, dots: Sequence[Array], entry_dots: Rows
) -> Rows:
    """Theorem 1."""
    plan, frame, is_input = _derivative_frame(route, device, point)
    if _is_one_walk(plan, device):
        entries, exits = Port(route.entries, True), Port(route.exits, True)
        own = dict(zip(route.columns, dots, strict=True))
        return _walker(plan[0], device, point, frame).direct(
            entries, entry_dots, own, exits, route.local
        )
    frame.d_params = {
        c: _by_place(route, c, dot) for c, dot in zip(route.columns, dots, strict=True)
    }
    given = SegmentedArray.of(entry_dots)
    frame.d_values.add(route.entries[is_input], given.read(np.flatnonzero(is_input)))
    if frame.d_entries:
        frame.d_entries.add(
            route.entries[~is_input], given.read(np.flatnonzero(~is_input))
        )
    for stage in plan:
        if not isinstance(stage, Walk):
            xla.direct(stage, frame)
        else:
            cpu.direct(_walker(stage, device, point, frame), frame)
    return frame.d_values.read(route.exits)


def backprop(
    route: Route, device: Device, point: Point, exit_bars: Rows
) -> tuple[list[Array], Rows]:
    """Theorems 2 to 5."""
    plan, frame, is_input = _derivative_frame(route, device, point)
    if _is_one_walk(plan, device):
        entries, exits = Port(route.entries, True), Port(route.exits, True)
        walker = _walker(plan[0], device, point, frame)
        found, entry_bars = walker.backprop(
            exits, exit_bars, route.columns, entries, route.local, route.has_baseline
        )
        return [
            found.get(c, jnp.zeros_like(point.columns[c])) for c in route.columns
        ], entry_bars
    frame.d_params = {
        c: SegmentedArray(route.circuit.columns[c].by_place, point.x.dtype)
        for c in route.columns
    }
    frame.d_values.add(route.exits, exit_bars)
    to_inputs = bool(is_input.any())
    for stage in reversed(plan):
        if not isinstance(stage, Walk):
            xla.backprop(stage, frame, to_inputs)
        else:
            cpu.backprop(_walker(stage, device, point, frame), frame, to_inputs)
    bars = [column.array().ravel() for column in frame.d_params.values()]
    if frame.d_entries is not None:
        inputs = route.entries[is_input]
        frame.d_entries.set(inputs, frame.d_values.read(inputs))
    entry_bars = (frame.d_entries or frame.d_values).read(route.entries)
    if frame.baseline is not None:
        here, there = frame.values, frame.baseline.values
        entry_bars *= here.read(route.entries) - there.read(route.entries)
    return bars, entry_bars
