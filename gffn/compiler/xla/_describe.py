"""A stage in words, for summaries."""

from ._stage import Stage
from ._steps import Block, Mapped, Sparse, Step


def _describe(step: Step) -> str | None:
    op, (rows, sources, *_) = step
    if isinstance(op, Sparse):
        shapes = ", ".join("{1} x {2}".format(*table.shape) for table in sources)
        return f"{'route' if op.weights is None else 'gather'} {shapes}"
    if isinstance(op, Mapped):
        name = type(op.body.skeleton.build()).__name__
        return f"mapped {name} of fan-in {op.body.fan_in}"
    if not isinstance(op, Block):
        return None
    shape = f"{rows.shape[-1]} x {sources.shape[-1]}"
    if op.family.linear_field is None:
        return f"{type(op.family.neuron).__name__} terms {shape}"
    return f"{'masked' if op.masked else 'dense'} product {shape}"


def describe(stage: Stage) -> str:
    count = stage.turns.count
    form = "in line" if count == 1 else f"in a loop of {count:,} turns"
    work = [text for text in map(_describe, stage.steps) if text]
    shown = work[:6] + [f"and {len(work) - 6} more"] * (len(work) > 6)
    return f"{form}: {'; '.join(shown) or 'constants'}"
