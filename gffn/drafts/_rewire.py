"""Moves a network's neurons and parameters to another graph."""

from collections.abc import Mapping
from typing import cast

import numpy as np
from jaxtyping import Bool

from ..compiler import Blueprint, General, Kind, Routing
from ..graph import Graph, Indices, Name
from ..neurons import (
    AbstractGeneralNeuron,
    AbstractNeuron,
    AbstractRoutingNeuron,
    AutodiffNeuron,
    Shape,
    evolve,
)
from ..parameters import (
    Entries,
    Expanded,
    family_of,
    summed_weights,
    take,
)
from ._correspondence import correspondence
from ._declare import (
    Declaration,
    Draft,
    Neuron,
    blaming,
    classified,
    declare,
    kind_of_item,
)
from ._lineage import Lineage, passes_on
from ._probes import ignores_order


def rewire(
    net: Expanded,
    graph: Graph,
    origin: Indices,
    *,
    neurons: Mapping[Name, Neuron] = frozendict(),
    shapes: Mapping[Name, Shape] = frozendict(),
    stands_for: Indices | None = None,
) -> Draft:
    """A draft for `graph` with all that survives of `net`: values, ties and groups.

    `origin` and `stands_for` are as for `Lineage`. `neurons` and `shapes`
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
    declared: list[Neuron] = [*old.kinds, *neurons.values()]
    lineage = Lineage(old, graph, origin, stands_for)
    _refit(lineage, input_shapes, declared, neuron_of)
    dropout = np.append(old.dropout, 0)[origin]
    vertices = np.flatnonzero(np.isin(origin, old.normalised)).tolist()
    norms = frozendict((vertex, old.norms[origin[vertex]]) for vertex in vertices)
    neuron_of = neuron_of[graph.n_inputs :]
    fresh = declare(
        Declaration(graph, input_shapes, declared, neuron_of, dropout, norms)
    )

    new = fresh.blueprint
    source = correspondence(old, new, origin, stands_for)
    is_replaced = np.zeros(len(source), bool)
    is_replaced[new.neuron_entries(replaced)] = True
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
        labels, leaf_groups = net.structure.owners(), net.structure.leaf_groups()
        draft.sharing.append(
            (shared, labels[source[shared]], leaf_groups[source[shared]])
        )
    return draft


def _refit(
    lineage: Lineage,
    input_shapes: tuple[Shape, ...],
    declared: list[Neuron],
    neuron_of: Indices,
) -> None:
    """Gives a new entry of `declared` to each node whose kind depends on changed inputs."""
    graph, n_old = lineage.graph, len(lineage.old.kinds)

    def shape_at(vertex: int) -> Shape:
        if vertex < graph.n_inputs:
            return input_shapes[vertex]
        return kind_of_item(cast(Kind, declared[neuron_of[vertex]])).shape

    is_fixed = [
        isinstance(k, Blueprint) or bool(family_of(k)) for k in lineage.old.kinds
    ]
    is_open = np.append(np.logical_not(is_fixed), np.ones(len(declared) - n_old, bool))
    nodes = graph.n_inputs + np.flatnonzero(is_open[neuron_of[graph.n_inputs :]])
    refitted: dict[tuple, int] = {}
    for vertex in lineage.in_order(nodes):
        item = declared[neuron_of[vertex]]
        shapes = tuple(map(shape_at, graph.sources[vertex].tolist()))
        if isinstance(item, AbstractNeuron):
            with blaming(graph.names[vertex]):
                declared[neuron_of[vertex]] = classified(item, shapes)
        if (
            not isinstance(item, Kind)
            or (inputs := lineage.inputs(vertex, shapes)) is None
        ):
            continue
        is_orderly = lineage.keeps_predecessors(vertex)
        case = neuron_of[vertex], shapes, inputs.tobytes(), is_orderly
        with blaming(graph.names[vertex]):
            if case not in refitted:
                refitted[case] = len(declared)
                declared.append(_refitted(item, shapes, inputs, is_orderly))
            neuron_of[vertex] = refitted[case]
            if not lineage.follow(vertex, inputs, cast(Kind, declared[refitted[case]])):
                raise _shift_error(item)


def _refitted(
    was: Kind, shapes: tuple[Shape, ...], inputs: Indices, keeps_predecessors: bool
) -> Kind:
    neuron = was.neuron(np.zeros(was.n_params(0)), 0)
    if isinstance(was.body, Routing):
        neuron = cast(AbstractRoutingNeuron, neuron).following(inputs, was.body.fan_in)
        return classified(neuron, shapes).kind
    fields = cast(AbstractGeneralNeuron, neuron).reindex(np.zeros(0, int))
    now = classified(evolve(neuron, **dict.fromkeys(fields or ())), shapes).kind
    # A module gets its predecessors apart, so the size of one shifts no other.
    is_unmoved = isinstance(neuron, AutodiffNeuron) and keeps_predecessors
    if fields is None and not is_unmoved and not _takes_shift(was, now, inputs):
        raise _shift_error(was)
    return now


def _shift_error(kind: Kind) -> ValueError:
    return ValueError(
        f"The edit shifts its inputs, and its {kind.name} would take one for another. "
        "First give it a neuron that ignores their order, with `with_neuron`, and "
        "after the edit one that suits the new inputs."
    )


def _takes_shift(was: Kind, now: Kind, inputs: Indices) -> bool:
    """Whether a general neuron computes the same from its inputs in their new places."""
    body = max(cast(General, was.body), cast(General, now.body), key=lambda b: b.fan_in)
    order = np.pad(inputs, (0, body.fan_in - len(inputs)), constant_values=-1)
    order[order < 0] = np.setdiff1d(np.arange(body.fan_in), inputs)
    is_still = (order == np.arange(body.fan_in)).all()
    return bool(is_still) or ignores_order(body, order, passes_on(was, now))


def _neutral_weights(
    blueprint: Blueprint, is_new: Bool[np.ndarray, " full"]
) -> Indices:
    """The weights of new edges into sums and means, which 0 keeps out of the total.

    Where a term is linear in its parameters, each of them is such a weight.
    """
    if not is_new.any():
        return np.zeros(0, int)
    entries = Entries(blueprint)
    is_linear = entries.by_vertex(
        lambda family: not family.linear_field and family.is_linear_in_parameters
    )
    positions = np.append(
        entries.weights(summed_weights)[0],
        entries.of_all_fields(np.flatnonzero(is_linear[entries.target])),
    )
    return positions[is_new[positions]]
