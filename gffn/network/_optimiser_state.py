"""Carries an optimiser's state across an edit."""

from typing import TYPE_CHECKING, TypeVar, cast

import jax
import numpy as np

from ..graph import Indices
from ..neurons import evolve
from ._correspondence import correspondence
from ._network import Network
from ._structure import FROZEN, Leaf

if TYPE_CHECKING:
    import optax

State = TypeVar("State")


def carry_state(
    state: State, net: Network, optimizer: "optax.GradientTransformation"
) -> State:
    """An Optax state for the edited `net`, from its `state` before the edits.

    Parameters that survived, by the names of their nodes and edges, keep their moments.
    New ones start as `optimizer.init` has them, and step counts carry on.

    The result has no frozen leaves unless `state` has some, as suits `fit` and a loop
    that partitions by `net.mask()`. If the loop trains a smaller part, pass that part.
    """
    if not isinstance(net, Network):
        raise TypeError("The arguments are `carry_state(state, net, optimizer)`.")
    parts, treedef = jax.tree.flatten(state, _is_network)
    before = next(filter(_is_network, parts), None)
    if before is not None and not jax.tree.leaves(before.frozen):
        net = evolve(net, frozen=dict.fromkeys(net.frozen))
    start = optimizer.init(cast("optax.Params", net))
    fresh, fresh_treedef = jax.tree.flatten(start, _is_network)
    if fresh_treedef != treedef or [*map(_is_network, parts)] != [
        *map(_is_network, fresh)
    ]:
        raise ValueError("`state` does not come from this `optimizer` on a network.")
    if before is None:  # plain SGD, say
        return state
    old, new = before.structure.blueprint, net.structure.blueprint
    source = correspondence(old, new, old.graph.find(new.graph.names))
    moved = (
        _move(part, blank, source) if _is_network(part) else part
        for part, blank in zip(parts, fresh, strict=True)
    )
    return jax.tree.unflatten(treedef, moved)


def _is_network(part: object) -> bool:
    return isinstance(part, Network)


def _entrywise(moment: Network, leaf: Leaf) -> np.ndarray | None:
    """A leaf's moment, if it has one for each entry. L-BFGS stacks several."""
    array = None if leaf.shelf == FROZEN else moment.params[leaf.name]
    fits = getattr(array, "shape", ())[-1:] == (leaf.size,)
    return np.asarray(array) if fits else None


def _move(moment: Network, fresh: Network, source: Indices) -> Network:
    params = dict(fresh.params)
    for leaf in fresh.structure.leaves:
        if (values := _entrywise(fresh, leaf)) is None:
            continue
        values, before = values.copy(), source[fresh.structure.positions_of(leaf)]
        kept = np.flatnonzero(before >= 0)
        for old_leaf, which, entries in moment.structure.locate(before[kept]):
            if (old_values := _entrywise(moment, old_leaf)) is not None:
                values[..., kept[which]] = old_values[..., entries]
        params[leaf.name] = jax.device_put(values)
    return evolve(fresh, params=params)
