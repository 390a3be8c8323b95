"""Moves a network's neurons and parameters to another graph."""

from collections.abc import Mapping

import numpy as np
from jaxtyping import Bool

from ..compiler import Blueprint, Kind
from ..graph import Graph, Indices, Name
from ..neurons import AbstractGeneralNeuron, Shape, evolve
from ._arrays import take
from ._correspondence import correspondence
from ._declare import Declaration, Draft, Neuron, declare
from ._parameters import Layout, family_of, node_entries, summed_weights
from ._structure import Expanded


def rewire(
    net: Expanded,
    graph: Graph,
    origin: Indices,
    *,
    neurons: Mapping[Name, Neuron] = {},
    shapes: Mapping[Name, Shape] = {},
    stands_for: Indices | None = None,
) -> Draft:
    """A draft for `graph` with all that survives of `net`: values, ties and shelves.

    `origin` and `stands_for` are as for `correspondence`. `neurons` and `shapes`
    describe the nodes and inputs that are new or replaced.
    """
    old = net.structure.blueprint
    input_shapes = tuple(
        shapes[name] if name in shapes else old.shape_at(vertex)
        for name, vertex in zip(graph.inputs, origin[: graph.n_inputs], strict=True)
    )
    replaced = graph.indices([*neurons])
    neuron_of = old.kind_of[np.maximum(origin - old.graph.n_inputs, 0)]
    neuron_of[replaced] = len(old.kinds) + np.arange(len(replaced))
    declared = [*map(_hollow, old.kinds), *neurons.values()]
    dropout = np.append(old.dropout, 0)[origin]
    fresh = declare(
        Declaration(graph, input_shapes, declared, neuron_of[graph.n_inputs :], dropout)
    )

    new = fresh.blueprint
    source = correspondence(old, new, origin, stands_for)
    is_replaced = np.zeros(len(source), bool)
    is_replaced[node_entries(new, replaced)] = True
    draft = Draft(new, sharing=fresh.sharing)
    neutral = _neutral_weights(new, (source < 0) & ~is_replaced)
    draft.give(neutral, np.zeros(len(neutral)))
    kept = np.flatnonzero((source >= 0) & ~is_replaced)
    draft.give(kept, take(net.values, source[kept]))
    for positions, values in zip(fresh.positions, fresh.values, strict=True):
        if is_replaced[positions].all():
            draft.give(positions, values)
    if not net.structure.is_plain:
        shared = np.flatnonzero(source >= 0)
        labels, shelves = net.structure.owners(), net.structure.shelves()
        draft.sharing.append((shared, labels[source[shared]], shelves[source[shared]]))
    return draft


def _hollow(kind: Kind | Blueprint) -> Neuron:
    """A declaration of the kind, which is classified again if its shape may change."""
    if isinstance(kind, Blueprint) or family_of(kind):
        return kind
    neuron = kind.neuron(np.zeros(kind.n_params(0)), 0)
    if isinstance(neuron, AbstractGeneralNeuron):
        return evolve(neuron, **dict.fromkeys(neuron.reindex(np.zeros(0, int))))
    return neuron


def _neutral_weights(
    blueprint: Blueprint, is_new: Bool[np.ndarray, " full"]
) -> Indices:
    """The weights of new edges into sums and means, which 0 keeps out of the total."""
    if not is_new.any():
        return np.zeros(0, int)
    positions, _ = Layout(blueprint).weights(summed_weights)
    return positions[is_new[positions]]
