"""Which parameter of an edited network is which of the one before."""

import numpy as np

from ..compiler import Blueprint, General, Kind
from ..graph import Indices, Ragged, offsets, ranges
from ..neurons import AbstractGeneralNeuron, follow
from ..parameters import Entries, family_of, join
from ._lineage import Lineage


def correspondence(
    old: Blueprint, new: Blueprint, origin: Indices, stands_for: Indices | None = None
) -> Indices:
    """For each entry of the new full vector, its place in the old one, or -1.

    A node keeps parameters if it has the kind of its origin. `origin` and `stands_for`
    are as for `Lineage`.
    """
    was, now = Entries(old), Entries(new)
    lineage = Lineage(old, new.graph, origin, stands_for)
    sources = new.graph.sources.values
    old_edge = old.graph.find_edges(lineage.stands_for[sources], origin[now.target])
    # A missing edge is -1, and so finds the value that is appended.
    width = np.minimum(now.width, np.append(was.width, 0)[old_edge])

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

    # A general neuron's kind depends on its inputs, and it alone knows where they go.
    general = {}
    for vertex in lineage.in_order(nodes[now.by_vertex(lambda _: 0, 1)[nodes] > 0]):
        kind, before = new.kind_at(vertex), old.kind_at(origin[vertex])
        if isinstance(kind, Kind) and isinstance(before, Kind):
            shapes = tuple(map(new.shape_at, new.graph.sources[vertex].tolist()))
            if (inputs := lineage.inputs(vertex, shapes)) is not None:
                lineage.follow(vertex, inputs, kind)
                general[vertex] = inputs
            elif not same[vertex]:
                general[vertex] = np.arange(new.fan_in[vertex])

    source, kept = np.full(new.n_params(), -1), np.flatnonzero(same)
    source[now.of_units(kept)] = was.of_units(origin[kept])
    n_fields = (now.n_edge_fields * same)[now.target]
    is_shifted = np.isin(sources, [*lineage.moved])
    for field in range(n_fields.max(initial=0)):
        carried = (field < n_fields) & (width > 0)
        edges = np.flatnonzero(carried & ~is_shifted)
        before = was.of_edges(old_edge[edges], field, width[edges])
        source[now.of_edges(edges, field, width[edges]).values] = before.values
        for edge in np.flatnonzero(carried & is_shifted)[:, None]:
            before = was.of_edges(old_edge[edge], field).values
            size, width_before = new.sizes[now.target[edge]], was.width[old_edge[edge]]
            before = before.reshape(size.item(), width_before.item(), -1)
            moved = follow(before.mT, lineage.moved[sources[edge].item()]).mT
            source[now.of_edges(edge, field).values] = moved.ravel()
    # Whatever is not in a unit's row has a fixed length, and lies at the neuron's end.
    rest = new.neuron_params[kept] - new.sizes[kept] * now.row_length[kept]
    ends, old_ends = (own.param_starts[:-1] + own.neuron_params for own in (new, old))
    source[ranges(ends[kept] - rest, rest)] = ranges(
        old_ends[origin[kept]] - rest, rest
    )
    for vertex, inputs in general.items():
        _follow_inputs(source, old, new, int(origin[vertex]), vertex, inputs)
    entries, before = norm_correspondence(old, new, origin, lineage.moved)
    source[entries] = before
    return source


def norm_correspondence(
    old: Blueprint, new: Blueprint, origin: Indices, moved: dict[int, Indices]
) -> tuple[Indices, Indices]:
    """The new and the old entries of the units that stay normalised in the same position.

    `moved` is as in `Lineage`.
    """
    stays = [
        vertex
        for vertex, norm in new.norms.items()
        if (was := old.norms.get(origin[vertex])) and was.position == norm.position
    ]
    vertices = np.array(stays, int)
    sizes, old_sizes = new.sizes[vertices], old.sizes[origin[vertices]]
    units = Ragged.of_lengths(sizes, ranges(0, sizes))
    for place in np.flatnonzero(np.isin(vertices, [*moved])):
        units[place][:] = moved[stays[place]]
    is_old = (units.values >= 0) & (units.values < old_sizes[units.owners])
    before = (offsets(old_sizes)[units.owners] + units.values)[is_old]
    return (
        new.norm_entries(vertices)[is_old].ravel(),
        old.norm_entries(origin[vertices])[before].ravel(),
    )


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
    labels, fan_in = old.neuron_entries(np.array([before])), int(old.fan_in[before])
    neuron = was.neuron(labels, fan_in)
    if not isinstance(neuron, AbstractGeneralNeuron) or not isinstance(
        now.body, General
    ):
        return
    body, transfer = was.split(labels, fan_in)
    body |= neuron.reindex(inputs) or {}
    slots = now.body.skeleton.slots
    if {name: a.shape for name, a in body.items()} == dict(slots):
        arrays = [*(body[slot.name] for slot in slots), *transfer]
        own = new.neuron_entries(np.array([vertex]))
        source[own] = join(arrays, np.int64)
