"""Moves parameters from one graph to another, by name."""

from collections.abc import Mapping, Sequence

import numpy as np

from ..compiler import Blueprint, Family, Kind
from ..graph import Graph, Indices, Name, offsets, ranges
from ..neurons import REDUCTIONS, Shape
from ._arrays import host
from ._declare import Declaration, Draft, Neuron, declare
from ._parameters import edge_entries, find_edges, weight_field
from ._structure import Expanded


def origins(old: Graph, names: Sequence[Name]) -> Indices:
    """For each name its vertex in the old graph, and -1 if it is new."""
    if names is old.names:
        return np.arange(len(names))
    return np.fromiter((old.index(n) if n in old else -1 for n in names), np.int64)


def correspondence(
    old: Blueprint, new: Blueprint, origin: Indices, stands_for: Indices | None = None
) -> Indices:
    """For each entry of the new full vector, its place in the old one, or -1.

    A node keeps parameters if it has the kind of its `origin`. `stands_for` gives the
    old vertex that each new one replaces as a source, if that is not its origin.
    """
    stands_for = origin if stands_for is None else stands_for
    sources = new.graph.sources
    old_target = origin[sources.owners]
    old_edge = find_edges(old.graph, stands_for[sources.values], old_target)
    old_widths = np.append(old.sizes[old.graph.sources.values], 0)
    old_slot = offsets(old_widths)
    old_number = {_layout(kind): number for number, kind in enumerate(old.kinds)}
    numbers = np.array([old_number[_layout(kind)] for kind in old.kinds])
    old_kind = np.concatenate(
        [np.full(old.graph.n_inputs, -1), numbers[old.kind_of], [-1]]
    )

    source = np.full(new.n_params(), -1)
    for kind, vertices in new.by_kind():
        vertices = vertices[
            old_kind[origin[vertices]] == old_number.get(_layout(kind), -2)
        ]
        before = origin[vertices]
        # All but an edge-wise body has a fixed length, and lies at the node's end.
        edgewise = isinstance(kind, Kind) and isinstance(kind.body, Family)
        fixed = kind.transfer.n_params if edgewise else kind.n_params(0)  # pyright: ignore
        back = np.arange(-fixed, 0)
        source[new.param_starts[vertices + 1, None] + back] = (
            old.param_starts[before + 1, None] + back
        )
        if not (isinstance(kind, Kind) and isinstance(kind.body, Family)):
            continue
        family = kind.body
        source[_unit_entries(new, kind, vertices)] = _unit_entries(old, kind, before)
        for entries in edge_entries(new, kind, vertices):
            edge, node = old_edge[entries.edge], old_target[entries.edge]
            fan_in = old.fan_in[node]
            slot = (
                old_slot[edge]
                - old_slot[old.graph.sources.starts[node]]
                + entries.within
            )
            start = old.param_starts[node] + entries.unit * family.params_per_unit(
                fan_in
            )
            survives = entries.within < old_widths[edge]
            source[entries.position] = np.where(
                survives, start + entries.field * fan_in + slot, -1
            )
    return source


def _layout(kind: Kind | Blueprint) -> object:
    """Equal for kinds whose parameters mean the same, whatever their predecessors."""
    if isinstance(kind, Blueprint) or isinstance(kind.body, Family):
        return kind
    return kind.name, kind.body.skeleton.slots, kind.transfer


def _unit_entries(blueprint: Blueprint, kind: Kind, vertices: Indices) -> Indices:
    assert isinstance(kind.body, Family)
    stride = kind.body.params_per_unit(blueprint.fan_in[vertices])[:, None]
    ends = blueprint.param_starts[vertices, None] + stride * np.arange(1, kind.size + 1)
    return (ends[..., None] + np.arange(-len(kind.body.unit_fields), 0)).ravel()


def rewire(
    net: Expanded,
    graph: Graph,
    *,
    neurons: Mapping[Name, Neuron] = {},
    shapes: Mapping[Name, Shape] = {},
    origin: Indices | None = None,
    stands_for: Indices | None = None,
) -> Draft:
    """A draft for `graph` with all that survives of `net`: values, ties and shelves.

    `neurons` and `shapes` describe the nodes and inputs that are new or replaced.
    """
    old = net.structure.blueprint
    origin = origins(old.graph, graph.names) if origin is None else origin
    input_shapes = tuple(
        shapes[name] if name in shapes else old.shape_at(vertex)
        for name, vertex in zip(graph.inputs, origin.tolist(), strict=False)
    )
    declared: list[Neuron] = [_hollow(kind) for kind in old.kinds]
    neuron_of = old.kind_of[
        np.maximum(origin[graph.n_inputs :] - old.graph.n_inputs, 0)
    ]
    for name, neuron in neurons.items():
        neuron_of[graph.index(name) - graph.n_inputs] = len(declared)
        declared.append(neuron)
    dropout = np.append(old.dropout, 0)[origin]
    fresh = declare(Declaration(graph, input_shapes, declared, neuron_of, dropout))

    new = fresh.blueprint
    source = correspondence(old, new, origin, stands_for)
    replaced = graph.indices([*neurons])
    is_replaced = np.zeros(len(source), bool)
    is_replaced[ranges(new.param_starts[replaced], new.node_params[replaced])] = True
    draft, kept = Draft(new), np.flatnonzero((source >= 0) & ~is_replaced)
    neutral = _neutral_weights(new, (source < 0) & ~is_replaced)
    draft.give(neutral, np.zeros(len(neutral)))
    draft.give(kept, host(net.values)[source[kept]])
    for positions, values in zip(fresh.positions, fresh.values, strict=True):
        if is_replaced[positions].all():
            draft.give(positions, values)
    draft.sharing += fresh.sharing
    if not net.structure.is_plain:
        shared = np.flatnonzero(source >= 0)
        labels, shelves = net.structure.owners(), net.structure.shelves()
        draft.sharing.append((shared, labels[source[shared]], shelves[source[shared]]))
    return draft


def _hollow(kind: Kind | Blueprint) -> Neuron:
    """A declaration of the kind, which is classified again if its shape may change."""
    if isinstance(kind, Blueprint) or isinstance(kind.body, Family):
        return kind
    return kind.neuron(np.zeros(kind.n_params(0)), 0)


def _neutral_weights(blueprint: Blueprint, is_new: np.ndarray) -> Indices:
    """The weights of new edges into sums, where 0 leaves the function as it was."""
    found = [np.zeros(0, int)]
    for kind, vertices in blueprint.by_kind() if is_new.any() else []:
        if (field := weight_field(kind)) is None:
            continue
        assert isinstance(kind, Kind) and isinstance(kind.body, Family)
        if REDUCTIONS[kind.body.neuron.reduction].partials is None:
            entries = [*edge_entries(blueprint, kind, vertices)]
            positions = entries[kind.body.edge_fields.index(field)].position
            found.append(positions[is_new[positions]])
    return np.concatenate(found)
