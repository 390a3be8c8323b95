"""A stage in words, for summaries."""

from ._plan import Block, Finish, Mapped, Sparse, Stage, Task


def _describe(task: Task) -> str | None:
    op, steps = task.operation, task.steps
    if isinstance(op, Finish):
        return None
    # A window's shape leaves out the axis over the steps.
    slots = steps.sources.shape[-1]
    if isinstance(op, Sparse):
        what = f"{'gather' if op.weights is not None else 'route'} in chunks of {slots}"
    elif isinstance(op, Mapped):
        what = f"mapped {type(op.body.skeleton.build()).__name__} of fan-in {slots}"
    else:
        assert isinstance(op, Block)
        shape = f"{steps.rows.shape[-1]} x {slots}"
        if op.family.linear_field is None:
            what = f"{type(op.family.neuron).__name__} terms {shape}"
        else:
            what = f"{'masked' if op.masked else 'dense'} product {shape}"
    return what + f" ({task.n_steps:,} steps)" * (task.n_steps > 1)


def describe(stage: Stage) -> str:
    form = "in line" if stage.forward.mode == "unrolled" else "in a loop"
    work = [text for text in map(_describe, stage.forward.tasks) if text]
    shown = work[:6] + [f"and {len(work) - 6} more"] * (len(work) > 6)
    return f"{form}: {'; '.join(shown) or 'constants'}"
