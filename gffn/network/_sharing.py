"""Changes to which parameters are tied, frozen or kept apart, and to dropout."""

from collections.abc import Iterable, Mapping
from dataclasses import replace

import numpy as np

from ..graph import Indices, Name, ranges
from ._parameters import node_vertices, select
from ._structure import FROZEN, Expanded, Structure


def reshelve(net: Expanded, chosen: np.ndarray, shelf: int) -> Expanded:
    """Moves the chosen parameters, and all that are tied to them, to a shelf."""
    old = net.structure
    owners, shelves = old.owners(), old.shelves()
    chosen = np.isin(owners, owners[chosen]) if old.owner is not None else chosen
    if shelf != FROZEN:  # only unfreezing thaws, and it moves nothing else
        chosen = chosen & ((shelves == FROZEN) == (shelf == 0))
    shelves = np.where(chosen, shelf, shelves)
    return net._replace(structure=Structure.of(old.blueprint, owners, shelves))


def tie(net: Expanded, pairs: tuple[Indices, Indices]) -> Expanded:
    """Ties each entry of the second array to its partner, whose value it takes."""
    old, (leaders, followers) = net.structure, pairs
    label = old.owners().copy()
    # Ties are transitive: pass the least label along until nothing changes.
    merged = np.arange(len(label))
    ends = label[leaders], label[followers]
    while (merged[ends[0]] != merged[ends[1]]).any():
        least = np.minimum(merged[ends[0]], merged[ends[1]])
        for end in ends:
            np.minimum.at(merged, merged[end], least)
        merged = merged[merged]
    while (merged[merged] != merged).any():
        merged = merged[merged]
    source = np.arange(len(label))
    source[merged[ends[0]][::-1]] = leaders[::-1]
    label = merged[label]
    return Expanded(
        Structure.of(old.blueprint, label, old.shelves()), net.values[source[label]]
    )


def tie_nodes(net: Expanded, groups: Iterable[Iterable[Name]]) -> Expanded:
    blueprint = net.structure.blueprint
    graph, members = (
        blueprint.graph,
        [node_vertices(blueprint.graph, g) for g in groups],
    )
    follower = np.concatenate([np.zeros(0, int), *members])
    leader = np.repeat(
        [m[0] for m in members if len(m)], [len(m) for m in members if len(m)]
    ).astype(int)
    kinds = blueprint.kind_of[np.stack([leader, follower]) - graph.n_inputs]
    differ = (kinds[0] != kinds[1]) | (
        blueprint.fan_in[leader] != blueprint.fan_in[follower]
    )
    for first, other in zip(leader[differ], follower[differ], strict=True):
        raise ValueError(
            f"Cannot tie {graph.names[other]!r} to {graph.names[first]!r}: tied nodes "
            "need the same kind of neuron, size, transfer function and fan-in."
        )
    starts, counts = blueprint.param_starts, blueprint.node_params[leader]
    return tie(net, (ranges(starts[leader], counts), ranges(starts[follower], counts)))


def tie_edges(net: Expanded, groups: Iterable[object]) -> Expanded:
    """In each group, each field gets one value for all the edges."""
    blueprint, leaders, followers = net.structure.blueprint, [], []
    for edges in groups:
        chosen = select(blueprint, None, edges, None)
        for positions in net.structure.circuit.positions:
            own = np.sort(positions[chosen[positions]])
            leaders.append(np.repeat(own[:1], len(own)))
            followers.append(own)
    nothing = np.zeros(0, int)
    return tie(
        net,
        (np.concatenate([nothing, *leaders]), np.concatenate([nothing, *followers])),
    )


def with_dropout(
    structure: Structure, rates: float | Mapping[Name, float]
) -> Structure:
    graph, dropout = structure.blueprint.graph, structure.blueprint.dropout.copy()
    if isinstance(rates, Mapping):
        dropout[graph.indices([*rates])] = given = np.array([*rates.values()], float)
    else:
        hidden = np.setdiff1d(
            np.arange(graph.n_inputs, len(dropout)), graph.output_indices
        )
        dropout[hidden] = given = np.array([rates], float)
    for rate in given[~((given >= 0) & (given < 1))]:
        raise ValueError(
            f"A dropout rate must be at least 0 and below 1, but got {rate}."
        )
    return replace(structure, blueprint=replace(structure.blueprint, dropout=dropout))
