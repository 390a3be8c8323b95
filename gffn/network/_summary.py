"""Describes a network and its plan in words and tables."""

from collections import Counter

import jax
import numpy as np
lazy import pandas as pd

from ..compiler import DEVICES
from ..compiler.native import Walk
from ..compiler.xla import Stage, describe
from ..engine import plan_for, planning_for, route
from ..graph import counted
from ..parameters import Expanded, Structure, weight_entries


class Text(str):
    """A string that a notebook or prompt shows without quotes."""

    def __repr__(self) -> str:
        return str(self)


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
    return ", ".join(counted(number, noun) for noun, number in counts.items())


def edge_table(net: Expanded) -> pd.DataFrame:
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


def _row(stage: Stage | Walk) -> str:
    first, last = stage.levels.start + 1, stage.levels.stop
    levels = f"level {first}" if first == last else f"levels {first}-{last}"
    if isinstance(stage, Stage):
        return f"  {levels:<16}{'XLA':<8}{describe(stage)}"
    units = stage.units
    work = counted(len(units.row), "unit"), counted(len(units.sources.values), "edge")
    return f"  {levels:<16}{'native':<8}{' with '.join(work)}"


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
    plan = plan_for(route(blueprint), needed, planning_for.value or DEVICES[platform])
    lines = [
        f"Network: {headline(structure)}",
        "Neurons: "
        + ", ".join(f"{count:,} {name}" for name, count in kinds.most_common()),
        f"Plan for {platform}:",
        *map(_row, plan),
    ]
    if not needed.all():
        lines.append(
            f"Skipped, as they reach no output: {counted((~needed).sum(), 'neuron')}"
        )
    return Text("\n".join(lines))
