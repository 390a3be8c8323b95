"""Finds the edges whose whole effect is small."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float

from ..compiler import Family
from ..graph import Graph, Indices, Ragged, listing, offsets
from ..neurons import REDUCTIONS, AbstractEdgewiseNeuron, evolve
from ..parameters import Expanded, Layout, jit_latest, weight_field

_INPUTS = np.array([0, 0.25, 0.5, 0.75, 1, 1.5, 2, 3, 4, 8, 32, 1024], np.float32)


def weak_edges(
    net: Expanded, below: float | None, fraction: float | None
) -> Bool[np.ndarray, " edges"]:
    if (below is None) == (fraction is None):
        raise TypeError("Give either `below` or `fraction`.")
    if below is not None:
        if not below >= 0:
            raise ValueError(f"`below` is a magnitude, at least 0, but got {below}.")
        return _effects(net) < below
    if fraction is None or not 0 <= fraction <= 1:
        raise ValueError(f"`fraction` must lie between 0 and 1, but got {fraction}.")
    graph, effects = net.structure.blueprint.graph, _effects(net)
    order, can_go = np.argsort(effects, kind="stable"), ~np.isnan(effects)
    count = round(fraction * can_go.sum())
    spare = order[(can_go & ~_strongest_paths(graph, np.argsort(order)))[order]]
    if len(spare) < count:
        raise ValueError(
            f"Removing {count:,} of the {can_go.sum():,} edges that can be pruned would "
            f"cut an output off from the inputs; at most {len(spare):,} can go. An edge "
            "joins two whole nodes, however many units they have. The outputs are "
            f"{listing(graph.outputs)}."
        )
    return np.isin(np.arange(len(effects)), spare[:count])


def _effects(net: Expanded) -> Float[np.ndarray, " edges"]:
    """How much each edge can add to a unit's argument; NaN if it must stay."""
    layout, values = Layout(net.structure.blueprint), np.asarray(net.values)
    numbers: dict[Family, int] = {}
    family_at = layout.by_vertex(lambda f: numbers.setdefault(f, len(numbers)), -1)
    effects = np.full(len(layout.target), np.nan)
    for family, number in numbers.items():
        edges = np.flatnonzero(family_at[layout.target] == number)
        weight, reduction = weight_field(family), REDUCTIONS[family.neuron.reduction]
        if weight is None or not reduction.ignores_zeros or not len(edges):
            continue
        fields = {
            name: values[layout.of_edges(edges, place).values]
            for place, name in enumerate(family.edge_fields)
        }
        sizes = np.abs(fields[weight].astype(float))
        if family.neuron.linear_field() is None:
            sizes = np.maximum(sizes, _largest_terms(evolve(family.neuron, **fields)))
        # An edge has a run of entries, as long as its source, for each unit of its target.
        n_units = layout.blueprint.sizes[layout.target[edges]]
        runs = np.repeat(layout.width[edges], n_units)
        gains, stays = _gains(layout, family, layout.target[edges], values)
        sizes = np.nan_to_num(sizes * np.repeat(gains, runs), nan=np.inf, posinf=np.inf)
        sizes[np.repeat(stays, runs)] = np.nan
        starts = offsets(n_units * layout.width[edges])[:-1]
        effects[edges] = np.maximum.reduceat(sizes, starts)
    return effects


@jit_latest
def _largest_terms(neuron: AbstractEdgewiseNeuron) -> Any:
    """Beyond inputs of size 1, a term counts relative to the input's square."""
    largest = 0.0
    for x in np.append(_INPUTS, -_INPUTS).tolist():
        # A NaN here only says that `x` lies outside the term's domain.
        largest = jnp.fmax(largest, abs(neuron.term(jnp.array([x]))) / max(1, x * x))
    return largest


def _gains(
    layout: Layout, family: Family, targets: Indices, values: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """For each unit of the targets, how much `combine` magnifies its total, at least 1,
    and whether it depends on the number of edges.
    """
    fan_in = np.repeat(
        layout.blueprint.fan_in[targets], layout.blueprint.sizes[targets]
    )
    rows = values[layout.of_units(targets)].reshape(len(fan_in), -1).astype(float)
    neuron = evolve(family.neuron, **dict(zip(family.unit_fields, rows.T, strict=True)))
    gains, counts_edges = np.ones(len(fan_in)), np.zeros(len(fan_in), bool)
    with np.errstate(all="ignore"):
        for value in -1.0, 0.0, 1.0:
            total, n = np.full(len(fan_in), value), fan_in.astype(float)
            arguments: Any = total, n
            fewer: Any = total, n - 1
            gains = np.fmax(gains, np.abs(neuron.combine_partials(*arguments)[0]))
            change = neuron.combine(*arguments) - neuron.combine(*fewer)
            counts_edges |= np.abs(change) > 0
    return gains, counts_edges


def _strongest_paths(graph: Graph, strength: Indices) -> Bool[np.ndarray, " edges"]:
    """For each output, the path from an input whose weakest edge is the strongest."""
    sources, n_vertices = graph.sources, len(graph.names)
    width = np.where(np.arange(n_vertices) < graph.n_inputs, len(strength), -1)
    by_depth = Ragged.grouped(graph.depth[sources.owners], np.arange(len(strength)), 0)
    last_edge = np.full(n_vertices, -1)
    for depth in range(len(by_depth)):
        edges = by_depth[depth]
        through = np.minimum(width[sources.values[edges]], strength[edges])
        np.maximum.at(width, sources.owners[edges], through)
        best = edges[(through >= 0) & (through == width[sources.owners[edges]])]
        best = best[np.argsort(strength[best])]
        last_edge[sources.owners[best]] = best
    on_path, edges = np.zeros(len(strength), bool), last_edge[graph.output_indices]
    while len(edges := np.unique(edges[edges >= 0])):
        edges = edges[~on_path[edges]]
        on_path[edges] = True
        edges = last_edge[sources.values[edges]]
    return on_path
