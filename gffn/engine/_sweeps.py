"""The three sweeps over a plan. Arrays here have the examples on their last axis."""

from collections.abc import Sequence
from dataclasses import replace

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from ..compiler import Device, Plan
from ..compiler.native import Walk
from . import xla
from ._frame import Baseline, Frame
from ._planning import plan_for, sole_walk, usable_cpu
from ._point import Point, Rows, argument_rows, needs_arguments, residual_rows
from ._route import Route
from ._segmented import SegmentedArray
from .native import cpu, walkable
from .native.cpu import Port, Walker


def _by_place(route: Route, number: int, column: Array) -> SegmentedArray:
    return SegmentedArray.of(column.reshape(route.circuit.columns[number].by_place))


def _frame(route: Route, device: Device, point: Point, is_sole: bool = False) -> Frame:
    """Only a sole walk takes `arguments` as it is if that lacks some rows."""
    circuit, (n_rows, n_arguments) = route.circuit, residual_rows(route, point)
    known = point.arguments
    if 0 < n_arguments < n_rows and not is_sole:
        known, n_arguments = (
            None if known is None else known[circuit.scale_places],
            n_rows,
        )
    values, arguments = (
        SegmentedArray((length, point.x.shape[1]), point.x.dtype)
        if own is None
        else SegmentedArray.of(own)
        for length, own in ((n_rows, point.values), (n_arguments, known))
    )
    scale = None
    if point.scale is not None:
        padded = jnp.pad(point.scale, ((0, 1), (0, 0)), constant_values=1)
        scale = SegmentedArray.of(padded[circuit.scale_places])
    columns = enumerate(point.columns[: len(circuit.columns)])
    return Frame(
        point.x,
        [_by_place(route, *column) for column in columns],
        values,
        arguments,
        scale,
        keeps_arguments=needs_arguments(route, point),
        channels=route.channels,
        cpu=usable_cpu(device),
        on_batch=route.on_batch,
    )


def _walker(walk: Walk, point: Point, frame: Frame) -> Walker:
    assert frame.cpu is not None
    own = frame.values, frame.arguments, frame.baseline, frame.channels
    return Walker(walk, frame.cpu, *point[:3], *own)


def forward(
    route: Route, device: Device, point: Point, keeps: bool
) -> tuple[Rows, Point]:
    """Definition 7: the values at the exits, and with `keeps` the point's residuals."""
    walk = sole_walk(plan := plan_for(route, route.needed, device))
    frame = _frame(route, device, point, walk is not None)
    frame.values.set(np.arange(len(point.x)), point.x)
    if walk:
        y = _walker(walk, point, frame).forward(Port(route.exits, True), keeps)
    else:
        for stage in plan:
            if isinstance(stage, Walk):
                _walker(stage, point, frame).forward(Port(route.exits[:0], False), True)
            else:
                xla.forward(stage, frame)
        y = frame.values.read(route.exits)
    if not keeps:
        return y, point
    kept, arguments = argument_rows(route, point), frame.arguments
    is_cut = len(kept) < arguments.shape[0]
    return y, point._replace(
        values=frame.values.array(),
        arguments=arguments.read(kept) if is_cut else arguments.array(),
    )


def _baseline(route: Route, device: Device, point: Point) -> Baseline:
    alone = Point(point.columns, point.columns[-1][:, None], None)
    frame = _frame(route, device, forward(route, device, alone, keeps=True)[1])
    return Baseline(frame.values, frame.arguments)


def knock_out(route: Route, device: Device, point: Point) -> Rows:
    """For each vertex, what the exits lose if it keeps its baseline value (Definition 8)."""
    circuit, baseline = route.circuit, _baseline(route, device, point)
    atoms, plan = np.flatnonzero(route.needed), plan_for(route, route.needed, device)
    has_walk = any(isinstance(stage, Walk) for stage in plan)
    if device.native and has_walk and walkable(circuit, device.native)[atoms].all():
        # Even dense levels are walked, as little of them may be downstream.
        frame = replace(_frame(route, device, point), baseline=baseline)
        effects = _walker(Walk.of(circuit, atoms), point, frame).knock_out(route.exits)
    else:
        frame = _frame(route, device, forward(route, device, point, keeps=True)[1])
        effects = xla.knock_out(route, device, replace(frame, baseline=baseline))
    return lax.collapse(effects, 0, 2)


def _derivative_frame(
    route: Route, device: Device, point: Point
) -> tuple[Plan, Frame, np.ndarray]:
    plan = plan_for(route, route.visited, device)
    is_sole = sole_walk(plan) is not None
    can_recompute = is_sole and (route.visited == route.needed).all()
    if point.values is None and not can_recompute:
        _, point = forward(route, device, point, keeps=True)
    frame = _frame(route, device, point, is_sole)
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
    if walk := sole_walk(plan):
        entries, exits = Port(route.entries, True), Port(route.exits, True)
        own = dict(zip(route.columns, dots, strict=True))
        return _walker(walk, point, frame).direct(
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
            cpu.direct(_walker(stage, point, frame), frame)
    return frame.d_values.read(route.exits)


def backprop(
    route: Route, device: Device, point: Point, exit_bars: Rows
) -> tuple[list[Array], Rows]:
    """Theorems 2 to 5."""
    plan, frame, is_input = _derivative_frame(route, device, point)
    if walk := sole_walk(plan):
        entries, exits = Port(route.entries, True), Port(route.exits, True)
        walker = _walker(walk, point, frame)
        found, entry_bars = walker.backprop(
            exits, exit_bars, route.columns, entries, route.local, route.has_baseline
        )
        bars = [found.get(c, jnp.zeros_like(point.columns[c])) for c in route.columns]
        return bars, entry_bars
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
            cpu.backprop(_walker(stage, point, frame), frame, to_inputs)
    bars = [column.array().ravel() for column in frame.d_params.values()]
    if frame.d_entries is not None:
        inputs = route.entries[is_input]
        frame.d_entries.set(inputs, frame.d_values.read(inputs))
    entry_bars = (frame.d_entries or frame.d_values).read(route.entries)
    if frame.baseline is not None:
        here, there = frame.values, frame.baseline.values
        entry_bars *= here.read(route.entries) - there.read(route.entries)
    return bars, entry_bars
