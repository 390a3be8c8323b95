"""Which parameter of an edited network is which of the one before."""

import numpy as np

from ..compiler import Blueprint, General, Kind
from ..graph import Indices, ranges
from ..neurons import AbstractGeneralNeuron
from ._parameters import Layout, family_of, node_entries


def correspondence(
    old: Blueprint, new: Blueprint, origin: Indices, stands_for: Indices | None = None
) -> Indices:
    """For each entry of the new full vector, its place in the old one, or -1.

    A node keeps parameters if it has the kind of its `origin`, which is -1 for a new
    vertex. `stands_for` gives the old vertex that each new one replaces as a source,
    if that is not its origin.
    """
    was, now = Layout(old), Layout(new)
    old_source = (origin if stands_for is None else stands_for)[
        new.graph.sources.values
    ]
    old_edge = old.graph.find_edges(old_source, origin[now.target])
    # A missing edge is -1, and so finds the value that is appended.
    width = np.minimum(now.width, np.append(was.width, 0)[old_edge])
    slot = np.append(was.slot, -1)[old_edge]

    numbers = {kind: number for number, kind in enumerate(old.kinds)}
    nodes = new.graph.n_inputs + np.flatnonzero(
        origin[new.graph.n_inputs :] >= old.graph.n_inputs
    )
    number = np.array([numbers.get(kind, -1) for kind in new.kinds])
    same = np.zeros(len(origin), bool)
    same[nodes] = (
        number[new.kind_of[nodes - new.graph.n_inputs]]
        == old.kind_of[origin[nodes] - old.graph.n_inputs]
    )

    source, kept = np.full(new.n_params(), -1), np.flatnonzero(same)
    source[now.of_units(kept)] = was.of_units(origin[kept])
    n_fields = (now.n_edge_fields * same)[now.target]
    for field in range(n_fields.max(initial=0)):
        edges = np.flatnonzero((field < n_fields) & (width > 0))
        before = was.of_edges(old_edge[edges], field, width[edges])
        source[now.of_edges(edges, field, width[edges]).values] = before.values
    # Whatever is not in a unit's row has a fixed length, and lies at the node's end.
    rest = new.node_params[kept] - new.sizes[kept] * now.row_length[kept]
    source[ranges(new.param_starts[kept + 1] - rest, rest)] = ranges(
        old.param_starts[origin[kept] + 1] - rest, rest
    )

    # A general neuron's kind depends on its inputs, and it alone knows where they go.
    changed = ~same
    changed[now.target[(width != now.width) | (slot != now.slot)]] = True
    is_other = now.by_vertex(lambda _: 0, 1) * new.node_params > 0
    for vertex in nodes[(changed & is_other)[nodes]].tolist():
        edges = slice(*new.graph.sources.starts[vertex : vertex + 2])
        inputs = np.full(new.fan_in[vertex], -1)
        inputs[ranges(now.slot[edges], width[edges])] = ranges(
            slot[edges], width[edges]
        )
        _follow_inputs(source, old, new, int(origin[vertex]), vertex, inputs)
    return source


def _follow_inputs(
    source: Indices,
    old: Blueprint,
    new: Blueprint,
    before: int,
    vertex: int,
    inputs: Indices,
) -> None:
    """Fills in a general node's entries, unless it has been replaced by another kind."""
    was, now = old.kind_at(before), new.kind_at(vertex)
    if not (isinstance(was, Kind) and isinstance(now, Kind)) or family_of(was):
        return
    if (was.name, was.transfer) != (now.name, now.transfer):
        return
    labels, fan_in = node_entries(old, np.array([before])), int(old.fan_in[before])
    neuron = was.neuron(labels, fan_in)
    if not isinstance(neuron, AbstractGeneralNeuron) or not isinstance(
        now.body, General
    ):
        return
    body, transfer = was.split(labels, fan_in)
    body |= neuron.reindex(inputs)
    slots = now.body.skeleton.slots
    if {name: a.shape for name, a in body.items()} == dict(slots):
        arrays = [*(body[slot.name] for slot in slots), *transfer]
        own = node_entries(new, np.array([vertex]))
        source[own] = np.concatenate([array.ravel() for array in arrays])
