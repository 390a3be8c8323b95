"""The three sweeps over a plan. Arrays here have the examples on their last axis."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Array, Float

from ..compiler import Device, Plan, plan_of
from ..compiler.native import Walk
from . import native, xla
from ._frame import Frame
from ._residuals import n_argument_rows
from ._route import Route
from ._segmented import SegmentedArray

Rows = Float[Array, "rows batch"]


class Point(NamedTuple):
    """Where a network is evaluated, and what the forward sweep left there."""

    columns: Sequence[Array]
    x: Float[Array, "inputs batch"]
    scale: Rows | None
    values: Rows | None = None
    arguments: Rows | None = None


def residual_rows(route: Route, point: Point) -> tuple[int, int]:
    """The lengths of `values` and `arguments`."""
    circuit = route.circuit
    return circuit.n_rows + 1, n_argument_rows(circuit, point.scale is not None)


def _frame(route: Route, point: Point) -> Frame:
    values, arguments = (
        SegmentedArray((length, point.x.shape[1]), point.x.dtype)
        if known is None
        else SegmentedArray.of(known)
        for length, known in zip(
            residual_rows(route, point), (point.values, point.arguments), strict=True
        )
    )
    scale = None if point.scale is None else SegmentedArray.of(point.scale)
    params = [SegmentedArray.of(column) for column in point.columns]
    weights = [SegmentedArray.with_zero(column) for column in point.columns]
    return Frame(point.x, params, values, arguments, scale, weights=weights)


def plan_for(route: Route, visit: np.ndarray, device: Device) -> Plan:
    walkable = native.walkable(route.circuit, device) if device.native else None
    return plan_of(route.blueprint, visit, device, walkable)


def tile_shape(route: Route, device: Device, batch: int) -> tuple[int, int]:
    """How many tiles a batch takes, and of how many examples, padding included."""
    if (count := device.xla.n_tiles(route.circuit.n_rows, batch)) == 1:
        return 1, batch
    plan = plan_for(route, route.needed, device)
    is_tiled = any(not isinstance(s, Walk) and xla.needs_tiles(s) for s in plan)
    return (count, -(-batch // (16 * count)) * 16) if is_tiled else (1, batch)


def forward(route: Route, device: Device, point: Point) -> tuple[Rows, Point]:
    """Definition 7: the values at the exits, and the point with all rows filled in."""
    frame = _frame(route, point)
    frame.values.set(np.arange(len(point.x)), point.x)
    for stage in plan_for(route, route.needed, device):
        if isinstance(stage, Walk):
            native.forward(stage, frame, device)
        else:
            xla.forward(stage, frame)
    y = frame.values.read(route.exits)
    return y, point._replace(
        values=frame.values.array(), arguments=frame.arguments.array()
    )


def _derivative_frame(
    route: Route, device: Device, point: Point
) -> tuple[Frame, np.ndarray]:
    if point.values is None:
        _, point = forward(route, device, point)
    frame = _frame(route, point)
    frame.local, is_input = route.local, route.entries < len(point.x)
    if not is_input.all():
        frame.d_entries = SegmentedArray(frame.values.shape, frame.values.dtype)
    return frame, is_input


def direct(
    route: Route, device: Device, point: Point, dots: Sequence[Array], entry_dots: Rows
) -> Rows:
    """Theorem 1."""
    frame, is_input = _derivative_frame(route, device, point)
    frame.d_params = dict(zip(route.columns, map(SegmentedArray.of, dots), strict=True))
    frame.weight_dots = dict(
        zip(route.columns, map(SegmentedArray.with_zero, dots), strict=True)
    )
    given = SegmentedArray.of(entry_dots)
    frame.d_values.add(route.entries[is_input], given.read(np.flatnonzero(is_input)))
    if frame.d_entries:
        frame.d_entries.add(
            route.entries[~is_input], given.read(np.flatnonzero(~is_input))
        )
    for stage in plan_for(route, route.visited, device):
        if isinstance(stage, Walk):
            native.direct(stage, frame, device)
        else:
            xla.direct(stage, frame)
    return frame.d_values.read(route.exits)


def backprop(
    route: Route, device: Device, point: Point, exit_bars: Rows
) -> tuple[list[Array], Rows]:
    """Theorems 2 to 5."""
    frame, is_input = _derivative_frame(route, device, point)
    frame.d_params = {
        c: SegmentedArray(point.columns[c].shape, point.x.dtype) for c in route.columns
    }
    frame.d_values.add(route.exits, exit_bars)
    for stage in reversed(plan_for(route, route.visited, device)):
        if isinstance(stage, Walk):
            native.backprop(stage, frame, device, bool(is_input.any()))
        else:
            xla.backprop(stage, frame, bool(is_input.any()))
    bars = [tape.array() for tape in frame.d_params.values()]
    if frame.d_entries is None:
        return bars, frame.d_values.read(route.entries)
    inputs = route.entries[is_input]
    frame.d_entries.set(inputs, frame.d_values.read(inputs))
    return bars, frame.d_entries.read(route.entries)
