"""Runs the steps of a pass: in line, or in loops whose size ignores the graph's."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from ...compiler.xla import Block, Finish, Mapped, Pass, Pull, Sparse, Stage, Task
from .._frame import Frame
from .._segmented import SegmentedArray
from .._varying import varying_like
from . import _block, _finish, _mapped, _sparse

Sweep = Literal["forward", "direct", "backprop"]
_RULES = {Sparse: _sparse, Block: _block, Mapped: _mapped, Finish: _finish}


def _rule(task: Task, sweep: Sweep) -> Callable[..., None]:
    if isinstance(task.operation, Pull):
        return partial(_sparse.pull, task.operation)
    return partial(getattr(_RULES[type(task.operation)], sweep), task.operation)


def _written(tasks: Sequence[Task], sweep: Sweep, frame: Frame) -> list[SegmentedArray]:
    """The tapes that a loop over the tasks must carry."""
    finishes = [task.operation for task in tasks if isinstance(task.operation, Finish)]
    if sweep == "forward":
        keeps = any(_finish.keeps_argument(op, frame) for op in finishes)
        return [frame.values, *[frame.arguments] * keeps]
    if sweep == "direct":
        return [frame.d_values]
    sums = [task for task in tasks if not isinstance(task.operation, Pull)]
    columns = sorted(
        {c for task in sums for c in task.steps.params if c in frame.d_params}
    )
    tapes = [frame.d_params[column] for column in columns]
    if not all(isinstance(task.operation, Sparse) for task in tasks):
        tapes.append(frame.d_values)
    return tapes + ([frame.d_entries] if finishes and frame.d_entries else [])


def _loop(
    frame: Frame,
    tapes: list[SegmentedArray],
    start: Any,
    stop: Any,
    body: Callable[[Array], None],
) -> None:
    def load(arrays: list[Array]) -> None:
        for tape, array in zip(tapes, arrays, strict=True):
            tape.reset(array)

    def turn(index: Array, arrays: list[Array]) -> list[Array]:
        load(arrays)
        body(index)
        arrays = [tape.array() for tape in tapes]
        load(initial)  # no tape keeps a tracer of the loop's body
        return arrays

    if tapes:
        initial = varying_like([tape.array() for tape in tapes], frame.x)
        load(lax.fori_loop(start, stop, turn, initial))


def _row(table: Any, index: Array) -> Array:
    return lax.dynamic_index_in_dim(
        table, index, 0, False, allow_negative_indices=False
    )


def run(plan: Pass, sweep: Sweep, frame: Frame) -> None:
    if plan.order is None:
        for task in plan.tasks:
            _rule(task, sweep)(jax.tree.map(lambda table: table[0], task.steps), frame)
        return

    # Joining a tape's segments inside the loop would repeat at every step.
    for tape in frame.tapes(sweep):
        tape.array()
    order, tables = jax.tree.map(
        jnp.asarray, (plan.order, [t.steps for t in plan.tasks])
    )

    def take_step(number: int, index: Array) -> None:
        step = jax.tree.map(lambda table: _row(table, index), tables[number])
        _rule(plan.tasks[number], sweep)(step, frame)

    def take_round(index: Array) -> None:
        for number, (task, own) in enumerate(
            zip(plan.tasks, _row(order, index), strict=True)
        ):
            if plan.mode == "lockstep":
                take_step(number, own)
            else:
                tapes = _written([task], sweep, frame)
                _loop(frame, tapes, own[0], own[1], partial(take_step, number))

    if plan.mode == "nested" and len(order) == 1:
        for number, task in enumerate(plan.tasks):
            _loop(
                frame,
                _written([task], sweep, frame),
                0,
                task.n_steps,
                partial(take_step, number),
            )
    else:
        _loop(frame, _written(plan.tasks, sweep, frame), 0, len(order), take_round)


def forward(stage: Stage, frame: Frame) -> None:
    run(stage.forward, "forward", frame)


def direct(stage: Stage, frame: Frame) -> None:
    run(stage.forward, "direct", frame)


def backprop(stage: Stage, frame: Frame, to_inputs: bool) -> None:
    for one in stage.backward_to_inputs if to_inputs else stage.backward_to_nodes:
        run(one, "backprop", frame)


def needs_tiles(stage: Stage) -> bool:
    """Matrix products tile themselves. Anything else needs it for a large batch."""
    operations = [task.operation for task in stage.forward.tasks]
    return stage.forward.mode != "unrolled" or any(
        isinstance(op, Sparse)
        or (isinstance(op, Block) and not op.family.is_linear_in_parameters)
        for op in operations
    )
