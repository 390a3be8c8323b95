"""Finds the edges whose whole effect is small."""

from functools import partial
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float

from ..compiler import Family, Kind
from ..graph import Graph, Indices, Ragged, listing, offsets
from ..neurons import REDUCTIONS, evolve
from ..parameters import Entries, Expanded, in_bucket, jit_latest, weight_field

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
    entries, values = Entries(net.structure.blueprint), np.asarray(net.values)
    effects = np.full(len(entries.target), np.nan)
    for number, family in enumerate(entries.families):
        if family is None:
            continue
        edges = np.flatnonzero(entries.family_at[entries.target] == number)
        weight, reduction = weight_field(family), REDUCTIONS[family.neuron.reduction]
        if weight is None or not reduction.ignores_zeros or not len(edges):
            continue
        fields = {
            name: values[entries.of_edges(edges, place).values].reshape(
                -1, *family.shapes[name]
            )
            for place, name in enumerate(family.edge_fields)
        }
        # An edge has a run of weights, as long as its source, for each unit of its target.
        n_units = entries.blueprint.sizes[entries.target[edges]]
        runs = np.repeat(entries.width[edges], n_units)
        for name, *_ in family.constants:
            kinds = map(entries.blueprint.kind_at, entries.target[edges].tolist())
            own = np.array([cast(Kind, kind).constants[name] for kind in kinds])
            fields[name] = np.repeat(own, n_units * entries.width[edges], 0)
        neuron, sizes = (
            evolve(family.neuron, **fields),
            abs(fields[weight].astype(float)),
        )
        if (grid := neuron.grid()) is not None:
            grid = np.broadcast_to(grid.T, (len(sizes), len(grid)))
            sizes = in_bucket(partial(_largest_on, family), (fields, grid)).astype(
                float
            )
        elif neuron.linear_field() is None:
            sizes = np.maximum(
                sizes, in_bucket(partial(_largest_terms, family), fields)
            )
        gains, stays = _gains(entries, family, entries.target[edges], values)
        sizes = np.nan_to_num(sizes * np.repeat(gains, runs), nan=np.inf, posinf=np.inf)
        sizes[np.repeat(stays, runs)] = np.nan
        starts = offsets(n_units * entries.width[edges])[:-1]
        effects[edges] = np.maximum.reduceat(sizes, starts)
    return effects


@jit_latest
def _largest_on(family: Family, edges: tuple[dict[str, Any], Any]) -> Any:
    """Each edge has its fields, and a row of inputs to try."""
    neuron, grid = evolve(family.neuron, **edges[0]), edges[1].T
    return jax.lax.map(lambda x: abs(neuron.term(x)), grid).max(0)


@jit_latest
def _largest_terms(family: Family, fields: dict[str, Any]) -> Any:
    """Beyond inputs of size 1, a term counts relative to the input's square."""
    neuron, largest = evolve(family.neuron, **fields), 0.0
    for x in np.append(_INPUTS, -_INPUTS).tolist():
        # A NaN here only says that `x` lies outside the term's domain.
        largest = jnp.fmax(largest, abs(neuron.term(jnp.array([x]))) / max(1, x * x))
    return largest


def _gains(
    entries: Entries, family: Family, targets: Indices, values: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """For each unit of the targets, how much `combine` magnifies its total, at least 1,
    and whether it depends on the number of edges.
    """
    fan_in = np.repeat(
        entries.blueprint.fan_in[targets], entries.blueprint.sizes[targets]
    )
    fields = {
        name: values[entries.of_units(targets, place)].reshape(-1, *shape).astype(float)
        for place, (name, scope, shape) in enumerate(family.fields)
        if scope == "unit"
    }
    neuron = evolve(family.neuron, **fields)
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
