"""Describes a network and its plan in words and tables."""

from collections import Counter
from typing import TYPE_CHECKING

import jax
import numpy as np

from ..compiler import (
    DEVICES,
    Block,
    Finish,
    Mapped,
    Sparse,
    Stage,
    Task,
    plan_of,
)
from ..engine import planning_for, route
from ._parameters import weight_entries
from ._structure import Expanded, Structure

if TYPE_CHECKING:
    import pandas as pd


class Text(str):
    """A string that a notebook or prompt shows without quotes."""

    def __repr__(self) -> str:
        return str(self)


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def headline(structure: Structure) -> str:
    blueprint, graph = structure.blueprint, structure.blueprint.graph
    n_params = (
        blueprint.n_params() if structure.is_plain else len(structure.flat_positions)
    )
    counts = {
        "input": graph.n_inputs,
        "node": len(graph.nodes),
        "output": len(graph.outputs),
        "edge": len(graph.sources.values),
        "layer": int(graph.layer_of.max()),
        "parameter": n_params,
    }
    return ", ".join(_count(number, noun) for noun, number in counts.items())


def edge_table(net: Expanded) -> "pd.DataFrame":
    import pandas as pd

    graph = net.structure.blueprint.graph
    sources, names = graph.sources, pd.Series(graph.names).array
    positions, edge = weight_entries(net.structure.blueprint)
    values, count = np.asarray(net.values)[positions].astype(float), len(sources.values)
    uses = np.bincount(edge, minlength=count)
    total, square = (
        np.bincount(edge, values, count),
        np.bincount(edge, values**2, count),
    )
    weight = np.select([uses == 1, uses > 1], [total, np.sqrt(square)], np.nan)
    ends = {"source": names.take(sources.values), "target": names.take(sources.owners)}
    return pd.DataFrame({**ends, "weight": weight})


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
    return what + f" ({_count(task.n_steps, 'step')})" * (task.n_steps > 1)


def _row(stage: Stage) -> str:
    first, last = stage.levels.start + 1, stage.levels.stop
    levels = f"level {first}" if first == last else f"levels {first}-{last}"
    form = "in line" if stage.forward.mode == "unrolled" else "loop"
    work = [text for text in map(_describe, stage.forward.tasks) if text]
    shown = work[:6] + [f"and {len(work) - 6} more"] * (len(work) > 6)
    return f"  {levels:<16}{form:<9}{'; '.join(shown) or 'constants'}"


def summary(structure: Structure, platform: str | None) -> Text:
    blueprint, platform = structure.blueprint, platform or jax.default_backend()
    if platform not in DEVICES:
        raise ValueError(
            f"`platform` must be 'cpu', 'gpu' or 'tpu', but got {platform!r}."
        )
    kinds: Counter[str] = Counter()
    for kind, uses in zip(blueprint.kinds, np.bincount(blueprint.kind_of), strict=True):
        kinds[kind.name] += int(uses)
    needed = route(blueprint).needed
    plan = plan_of(blueprint, needed, planning_for.value or DEVICES[platform])
    lines = [
        f"Network: {headline(structure)}",
        "Neurons: "
        + ", ".join(f"{count:,} {name}" for name, count in kinds.most_common()),
        f"Plan for {platform}:",
        *map(_row, plan),
    ]
    if not needed.all():
        lines.append(
            f"Skipped, as they reach no output: {_count((~needed).sum(), 'neuron')}"
        )
    return Text("\n".join(lines))
