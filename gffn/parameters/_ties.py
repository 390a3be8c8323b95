"""Changes to which parameters are tied, frozen or kept apart."""

from collections.abc import Iterable, Sequence

import numpy as np

from ..compiler import Blueprint, Kind
from ..graph import Indices, Name, Ragged, check_ordered, components, distinct
from ._arrays import join, take
from ._entries import Entries, family_of, named_edges, node_entries, node_vertices
from ._structure import FROZEN, Expanded, Structure


def regroup(net: Expanded, chosen: np.ndarray, leaf_group: int) -> Expanded:
    """Moves the chosen parameters, and all that are tied to them, to a leaf group."""
    old = net.structure
    owners, leaf_groups = old.owners(), old.leaf_groups()
    chosen = np.isin(owners, owners[chosen]) if old.owner is not None else chosen
    if leaf_group != FROZEN:  # only unfreezing thaws, and it moves nothing else
        chosen = chosen & ((leaf_groups == FROZEN) == (leaf_group == 0))
    leaf_groups = np.where(chosen, leaf_group, leaf_groups)
    return net._replace(structure=Structure.of(old.blueprint, owners, leaf_groups))


def leaf_mask(
    structure: Structure, chosen: np.ndarray, trainable: bool | None
) -> tuple[dict[str, bool], dict[str, bool]]:
    """For the trainable and for the frozen leaves, whether each is among the chosen."""
    owned = np.zeros_like(chosen)
    owned[structure.owners()[chosen]] = True
    params, frozen = {}, {}
    for leaf in structure.leaves:
        is_frozen = leaf.leaf_group == FROZEN
        own = owned[structure.positions_of(leaf)] & (trainable != is_frozen)
        if own.any() and not own.all():
            advice = (
                "Frozen leaves cannot be told apart by node."
                if is_frozen
                else "First give these nodes leaves of their own: "
                "`net = net.separate(nodes)`."
            )
            raise ValueError(
                f"The leaf {leaf.name!r} holds other nodes' parameters too. {advice}"
            )
        (frozen if is_frozen else params)[leaf.name] = bool(own.any())
    return params, frozen


def _tie(net: Expanded, leaders: Indices, followers: Indices) -> Expanded:
    """Ties each follower to its leader. What becomes one takes its first leader's value."""
    old, owners = net.structure, net.structure.owners()
    label = components(len(owners), owners[leaders], owners[followers])[owners]
    source, (joined, first) = (
        owners.copy(),
        np.unique(label[leaders], return_index=True),
    )
    source[joined] = leaders[first]
    structure = Structure.of(old.blueprint, label, old.leaf_groups())
    return Expanded(structure, take(net.values, source[label]))


def _led(groups: list[Indices]) -> tuple[Indices, Indices]:
    """For each member of each group the group's first member, and itself."""
    members = Ragged.of_lengths([*map(len, groups)], join(groups, np.int64))
    return members.values[members.starts[members.owners]], members.values


def _form(kind: Kind | Blueprint) -> object:
    """Equal for kinds whose parameters, at equal fan-in, match one for one."""
    if isinstance(kind, Blueprint):
        return kind
    family = family_of(kind)
    fields = family and (family.fields, kind.size)
    return kind.name, fields, kind.body.skeleton.slots, kind.transfer.slots


def tie_nodes(net: Expanded, groups: Sequence[Iterable[Name]]) -> Expanded:
    blueprint, graph = net.structure.blueprint, net.structure.blueprint.graph
    for group in groups:
        if isinstance(group, str) or not isinstance(group, Iterable):
            raise TypeError('`tie` takes lists of nodes, as in `net.tie(["a", "b"])`.')
        check_ordered("tied nodes", group)
    leader, follower = _led([node_vertices(graph, group) for group in groups])
    _, forms = distinct(map(_form, blueprint.kinds))
    form = np.append(np.zeros(graph.n_inputs), forms[blueprint.kind_of])
    counts = blueprint.node_params
    form[blueprint.normalised] += len(forms)
    differ = (form[leader] != form[follower]) | (counts[leader] != counts[follower])
    if differ.any():
        first, other = graph.named(np.array([leader, follower])[:, np.argmax(differ)])
        raise ValueError(
            f"Cannot tie {other!r} to {first!r}: tied nodes need the same kind of "
            "neuron, with parameters of the same shapes, and are all normalised or none."
        )
    return _tie(net, node_entries(blueprint, leader), node_entries(blueprint, follower))


def tie_edges(net: Expanded, groups: Sequence[object]) -> Expanded:
    blueprint, graph = net.structure.blueprint, net.structure.blueprint.graph
    for group in groups:
        check_ordered("tied edges", group)
    leader, follower = _led([named_edges(graph, group) for group in groups])
    entries = Entries(blueprint)
    followers = entries.of_all_fields(follower)
    _, fields = distinct(
        family and family.fields[: len(family.edge_fields)]
        for family in entries.families
    )
    fields = fields[entries.family_at]
    form = np.stack(
        [fields[entries.target], blueprint.sizes[entries.target], entries.width]
    )
    if (differ := (form[:, leader] != form[:, follower]).any(0)).any():
        first, other = (
            graph.named(np.array([graph.sources.values[edge], entries.target[edge]]))
            for edge in (leader[differ][0], follower[differ][0])
        )
        raise ValueError(
            f"Cannot tie the edge {other} to {first}: tied edges need the same fields, "
            "between nodes of the same sizes."
        )
    return _tie(net, entries.of_all_fields(leader), followers)
