"""The three sweeps over a plan. Arrays here have the examples on their last axis."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from ..compiler import PAD, Block, Device, Sparse, Stage, plan_of
from ._finish import n_argument_rows
from ._frame import Frame
from ._passes import run
from ._route import Route
from ._tape import Tape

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
        Tape((length, point.x.shape[1]), point.x.dtype)
        if known is None
        else Tape.of(known)
        for length, known in zip(
            residual_rows(route, point), (point.values, point.arguments), strict=True
        )
    )
    scale = None if point.scale is None else Tape.of(point.scale)
    params = [Tape.of(column) for column in point.columns]
    weights = [Tape.with_zero(column) for column in point.columns]
    return Frame(point.x, params, values, arguments, scale, weights=weights)


def has_loops(route: Route, device: Device) -> bool:
    plan = plan_of(route.blueprint, route.needed, device)
    return any(stage.forward.mode != "unrolled" for stage in plan)


def tile_shape(route: Route, device: Device, batch: int) -> tuple[int, int]:
    """How many tiles a batch takes, and of how many examples, padding included.

    Matrix products tile themselves. Anything else needs it for a large batch.
    """
    if (count := device.n_tiles(route.circuit.n_rows, batch)) == 1:
        return 1, batch
    plan = plan_of(route.blueprint, route.needed, device)
    operations = [task.operation for stage in plan for task in stage.forward.tasks]
    is_tiled = has_loops(route, device) or any(
        isinstance(op, Sparse)
        or (isinstance(op, Block) and not op.family.is_linear_in_parameters)
        for op in operations
    )
    return (count, -(-batch // (16 * count)) * 16) if is_tiled else (1, batch)


def forward(route: Route, device: Device, point: Point) -> tuple[Rows, Point]:
    """Definition 7: the values at the exits, and the point with all rows filled in."""
    frame = _frame(route, point)
    # `x` arrives transposed. Before a scatter XLA does that with its own routine; before
    # a slice update it does it in a fused loop that is ten times slower.
    frame.values.set(
        (jnp if has_loops(route, device) else np).arange(len(point.x)), point.x
    )
    for stage in plan_of(route.blueprint, route.needed, device):
        run(stage.forward, "forward", frame)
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
    if not is_input.any() and has_loops(route, device):
        # The inputs, often most of an ontology's rows, then need no derivatives.
        frame.d_values = Tape(frame.values.shape, frame.values.dtype, len(point.x))
    if not is_input.all():
        frame.d_entries = Tape(frame.values.shape, frame.values.dtype)
    return frame, is_input


def _reads_only_below(stage: Stage, row: int) -> bool:
    tables = jax.tree.leaves([task.steps.sources for task in stage.forward.tasks])
    return all(((table < row) | (table == PAD)).all() for table in tables)


def direct(
    route: Route, device: Device, point: Point, dots: Sequence[Array], entry_dots: Rows
) -> Rows:
    """Theorem 1."""
    frame, is_input = _derivative_frame(route, device, point)
    frame.d_params = dict(zip(route.columns, map(Tape.of, dots), strict=True))
    frame.weight_dots = dict(zip(route.columns, map(Tape.with_zero, dots), strict=True))
    given = Tape.of(entry_dots)
    frame.d_values.add(route.entries[is_input], given.read(np.flatnonzero(is_input)))
    if frame.d_entries:
        frame.d_entries.add(
            route.entries[~is_input], given.read(np.flatnonzero(~is_input))
        )
    for stage in plan_of(route.blueprint, route.visited, device):
        # An ontology's first stage reads only inputs, whose tangents may all be zero.
        frame.local = route.local or _reads_only_below(stage, frame.d_values.first)
        run(stage.forward, "direct", frame)
    return frame.d_values.read(route.exits)


def backprop(
    route: Route, device: Device, point: Point, exit_bars: Rows
) -> tuple[list[Array], Rows]:
    """Theorems 2 to 5."""
    frame, is_input = _derivative_frame(route, device, point)
    frame.d_params = {
        c: Tape(point.columns[c].shape, point.x.dtype) for c in route.columns
    }
    frame.d_values.add(route.exits, exit_bars)
    for stage in reversed(plan_of(route.blueprint, route.visited, device)):
        passes = stage.backward_to_inputs if is_input.any() else stage.backward_to_nodes
        for one in passes:
            run(one, "backprop", frame)
    bars = [tape.array() for tape in frame.d_params.values()]
    if frame.d_entries is None:
        return bars, frame.d_values.read(route.entries)
    inputs = route.entries[is_input]
    frame.d_entries.set(inputs, frame.d_values.read(inputs))
    return bars, frame.d_entries.read(route.entries)
