"""Turns tasks into a pass: decides when each step runs."""

import jax
import numpy as np

from ...graph import offsets, ranges
from ._plan import PAD, Block, Pass, Task, Window
from ._tuning import Tuning


def arrange(phases: list[list[Task]], device: Tuning, reverse: bool = False) -> Pass:
    """In each round, every step of a phase comes before any step of the next phase."""
    phases = [phase for phase in phases if phase]
    tasks = [task for phase in phases for task in phase]
    spans = [np.stack([task.bounds[:-1], task.bounds[1:]], -1) for task in tasks]
    order = (
        np.stack(spans, 1)[:: -1 if reverse else 1] if tasks else np.zeros((0, 0, 2))
    )
    order = order[(order[..., 1] > order[..., 0]).any(1)].astype(np.int32)
    if len(order) <= 1 and all(task.n_steps == 1 for task in tasks):
        return Pass("unrolled", tasks, None)
    if device.lockstep:
        return Pass(
            "lockstep", [*map(_with_idle_step, tasks)], _lockstep(phases, order)
        )
    return Pass("nested", [*map(_with_windows, tasks)], order)


def _lockstep(phases: list[list[Task]], spans: np.ndarray) -> np.ndarray:
    """Spreads each round over as many turns as its busiest tasks need.

    Tasks run in order within a turn, so a phase may start in the last turn of the one
    before it.
    """
    counts = spans[..., 1] - spans[..., 0]
    edges = offsets([len(phase) for phase in phases])
    extra = np.maximum(np.maximum.reduceat(counts, edges[:-1], 1) - 1, 0)
    round_start = offsets(extra.sum(1) + 1)
    phase_start = round_start[:-1, None] + np.cumsum(extra, 1) - extra
    order = np.tile(spans[..., 1].max(0), (round_start[-1], 1))
    for task, phase in enumerate(np.repeat(np.arange(len(phases)), np.diff(edges))):
        turns = ranges(phase_start[:, phase], counts[:, task])
        order[turns, task] = ranges(spans[:, task, 0], counts[:, task])
    return order


def _with_idle_step(task: Task) -> Task:
    def extend(table: np.ndarray) -> np.ndarray:
        return np.concatenate([table, np.full_like(table[:1], PAD)])

    op = task.operation
    op = op._replace(padded=True) if isinstance(op, Block) else op
    return Task(op, jax.tree.map(extend, task.steps), task.bounds)


def _with_windows(task: Task) -> Task:
    # Only parameters get them. Rows are read and written in the same step, and around
    # a slice update XLA may then copy the whole array at every step.
    params = jax.tree.map(_window, task.steps.params)
    return task._replace(steps=task.steps._replace(params=params))


def _window(table: np.ndarray) -> np.ndarray | Window:
    """A slice in place of a gather, where every step allows it and it pays."""
    flat = table.reshape(len(table), -1)
    if flat.shape[1] < 16 or (np.diff(flat) != 1).any():
        return table
    return Window(flat[:, 0].copy(), table.shape[1:])
