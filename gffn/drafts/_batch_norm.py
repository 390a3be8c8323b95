"""Adds batch normalisation to nodes."""

from dataclasses import replace

import numpy as np

from ..graph import Names
from ..neurons import Norm
from ..parameters import Expanded, node_vertices, take
from ._correspondence import norm_correspondence
from ._declare import Draft


def with_batch_norm(net: Expanded, nodes: Names | None, norm: Norm) -> Draft:
    old, graph = net.structure.blueprint, net.structure.blueprint.graph
    if nodes is None:
        everything = np.arange(graph.n_inputs, len(graph.names))
        if not len(vertices := np.setdiff1d(everything, graph.output_indices)):
            raise ValueError(
                "The network has no hidden nodes. Name the `nodes` to normalise."
            )
    else:
        vertices = node_vertices(graph, nodes)
    norms = {**old.norms, **dict.fromkeys(vertices.tolist(), norm)}
    new = replace(old, norms=frozendict(sorted(norms.items())))
    everything = np.arange(len(graph.names))
    kept, source = norm_correspondence(old, new, everything, {})
    kept = np.append(new.neuron_entries(everything), kept)
    source = np.append(old.neuron_entries(everything), source)
    draft = Draft(new)
    draft.give(kept, take(net.values, source))
    if not (structure := net.structure).is_plain:
        sharing = structure.owners()[source], structure.leaf_groups()[source]
        draft.sharing.append((kept, *sharing))
    return draft
