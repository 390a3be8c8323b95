"""Chooses the strongest nodes of each layer, and follows their shares to the outputs."""

from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float
lazy from scipy import sparse

from ..graph import Graph, Indices, Ragged

_MOST_COLUMNS, _MOST_IN_COLUMN = 16, 40
_LEAST_PART = 0.04
"""Of a node's share, that is worth a link."""


class Flow(NamedTuple):
    """The items that are shown, and the links between them."""

    vertices: Indices
    column: Indices
    source: Indices
    target: Indices
    amount: Float[np.ndarray, " links"]
    is_edge: Bool[np.ndarray, " links"]
    """False if the link only passes through nodes that are left out."""


def flow_of(graph: Graph, strength: np.ndarray, weights: np.ndarray, top: int) -> Flow:
    """`strength` has a magnitude for each vertex, and `weights` one for each edge."""
    if not isinstance(top, Integral) or not 1 <= int(top) <= _MOST_IN_COLUMN:
        raise ValueError(
            f"`top` must be an integer from 1 to {_MOST_IN_COLUMN}, but got {top!r}."
        )
    strength = np.where(np.isfinite(strength), strength, 0.0)
    if not strength.any():
        raise ValueError("All `values` are 0 or missing, so there is no flow to draw.")
    vertices = _strongest(graph.layer_of, strength, top)
    parts = _arrivals(_splits(graph, strength, weights), vertices)
    source, target = np.nonzero(parts >= np.minimum(_LEAST_PART, _largest(parts)))
    return Flow(
        vertices,
        np.unique(graph.layer_of[vertices], return_inverse=True)[1],
        source,
        target,
        strength[vertices[source]] * parts[source, target],
        graph.find_edges(vertices[source], vertices[target]) >= 0,
    )


def _largest(parts: np.ndarray) -> np.ndarray:
    """Each row's largest entry, or infinity if it has none."""
    largest = parts.max(1, keepdims=True)
    return np.where(largest > 0, largest, np.inf)


def _strongest(layer: Indices, strength: np.ndarray, top: int) -> Indices:
    """Of too many layers, the first, the last and those with the strongest nodes stay."""
    order = np.argsort(-strength, stable=True)[: np.count_nonzero(strength)]
    ranked = Ragged.grouped(layer[order], order, 0)
    layers = np.flatnonzero(ranked.lengths)
    best = strength[ranked.values[ranked.starts[layers]]]
    best[[0, -1]] = np.inf
    ranked = ranked.take(
        np.sort(layers[np.argsort(-best, stable=True)[:_MOST_COLUMNS]])
    )
    return ranked.values[ranked.positions < top]


def _normalised(values: np.ndarray, groups: Indices) -> np.ndarray:
    """Each value's part of its group's total, and an equal part if that is 0."""
    values = np.where(np.bincount(groups, values)[groups] > 0, values, 1)
    return values / np.bincount(groups, values)[groups]


def _splits(
    graph: Graph, strength: np.ndarray, weights: np.ndarray
) -> sparse.csr_array:
    """The part of each vertex's share that goes to each successor.

    Attributions belong to nodes, so this is an estimate unless there is one successor.
    """
    source, target = graph.sources.values, graph.sources.owners
    pull = _normalised(np.where(np.isfinite(weights), weights, 0), target)
    parts = _normalised(strength[target] * pull, source)
    return sparse.csr_array((parts, (source, target)), (len(strength),) * 2)


def _arrivals(splits: Any, shown: Indices) -> Float[np.ndarray, "n n"]:
    """The part of each shown vertex's share that reaches each other one first."""
    moving, arrived = splits[shown], np.zeros((len(shown), len(shown)))
    while moving.nnz:
        arrived += moving[:, shown].toarray()
        moving.data[np.isin(moving.indices, shown)] = 0
        moving.eliminate_zeros()
        moving = moving @ splits
    return arrived
