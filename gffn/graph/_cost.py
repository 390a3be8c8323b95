"""The exact operation counts of Theorems 6 to 8 and Corollary 1."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Int

from ._graph import Graph
from ._ragged import Indices, Ragged
from ._walks import reachable

# Sums over ancestors take time in proportion to nodes times edges.
_MOST_NODES, _ANCESTORS_AT_ONCE = 50_000, 1024


class Counts(NamedTuple):
    direct: int
    backprop: int


def _over_ancestors(
    graph: Graph, weights: Int[np.ndarray, "vertices sums"]
) -> Int[np.ndarray, "vertices sums"]:
    """For each vertex k, the sum of the weights over P*(k)."""
    count = len(graph.names)
    layers = Ragged.grouped(graph.depth, np.arange(count), 0)
    reads = [graph.sources.take(layers[layer]) for layer in range(1, len(layers))]
    totals, weighted = np.zeros_like(weights), np.flatnonzero(weights.any(1))
    for start in range(0, len(weighted), _ANCESTORS_AT_ONCE):
        own = weighted[start : start + _ANCESTORS_AT_ONCE]
        reaches = np.zeros((count, -(-len(own) // 8)), np.uint8)
        reaches[own] = np.packbits(np.eye(len(own), dtype=bool), 1)
        for layer, read in enumerate(reads, 1):
            inherited = np.bitwise_or.reduceat(reaches[read.values], read.starts[:-1])
            reaches[layers[layer]] |= inherited
        totals += np.unpackbits(reaches, 1, len(own)) @ weights[own]
    return totals


def count_operations(
    graph: Graph,
    sizes: Indices,
    n_params: Indices,
    sparse: Bool[np.ndarray, " vertices"] | None,
    output_dim: int | None,
) -> Counts:
    """Counts with |O| = `sizes` and |W| = `n_params`, over nodes that reach an output.

    `sparse` marks the nodes whose dN_w has one entry in each column, and asks for the
    structured products of section 10.2 and of equation (33').
    """
    if len(graph.nodes) > _MOST_NODES:
        raise ValueError(
            f"Exact counts are limited to {_MOST_NODES:,} nodes, but the network has "
            f"{len(graph.nodes):,}. `gffn.jacobian_method` estimates times at any size."
        )
    live = reachable(graph.sources, graph.output_indices)
    live[: graph.n_inputs] = False
    o, w = sizes * live, n_params * live

    def over_sources(values: Indices) -> np.ndarray:
        return graph.sources.sum(values[graph.sources.values]).astype(object)

    # What one row costs when it multiplies dN_w, and how much of that structure saves.
    saved = np.zeros_like(w) if sparse is None else w * (2 * o - 2) * sparse
    by_dn_w = w * (2 * o - 1) - saved
    fan_in = over_sources(o).astype(np.int64)
    # Equation (34) for one row: each ancestor's dN_w, and its products with dN_i for all
    # its predecessors. Each node adds up one block fewer than it has successors.
    per_ancestor = by_dn_w + o * (2 * fan_in - 1)
    w_star, sweep = _over_ancestors(graph, np.stack([w, per_ancestor], 1)).T

    # Equation (32) with its sums exchanged: predecessor k carries all of P*(k).
    carried = 2 * over_sources(o * w_star) - (w_star - w) - over_sources(saved)
    direct = int((o.astype(object) * carried).sum())
    outputs = graph.output_indices
    if output_dim is None:
        rows = (sweep - per_ancestor + fan_in)[outputs]
        return Counts(direct, int((o[outputs].astype(object) * rows).sum()))

    if sparse is None:
        by_df = int(w.sum()) * (2 * int(sizes[outputs].sum()) - 1)  # equation (33)
    else:
        by_df = int((2 * o * w_star - saved)[outputs].sum() - w.sum())
    # Equation (36). An output's first block is dF itself, which is free.
    backprop = int(per_ancestor.sum() + o[outputs].sum())
    return Counts(direct + output_dim * by_df, output_dim * backprop)
