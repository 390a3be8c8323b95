"""Carries an optimiser's state across an edit."""

from typing import TypeVar

import jax
import numpy as np

from ..neurons import evolve
from ._network import Network
from ._rewire import correspondence, origins
from ._structure import FROZEN

State = TypeVar("State")


def carry_state(state: State, net: Network, optimizer: object) -> State:
    """An Optax state for the edited `net`, from its `state` before the edits.

    Parameters that survived, by the names of their nodes and edges, keep their moments.
    New ones start as `optimizer.init` has them, and step counts carry on.
    """
    leaves = jax.tree.leaves(state, _is_network)
    before = next(filter(_is_network, leaves), None)
    if before is None:  # plain SGD, say
        return state
    old, new = before.structure, net.structure
    source = correspondence(
        old.blueprint, new.blueprint, origins(old.blueprint.graph, net.graph.names)
    )
    # For each old entry its place in the old trainable leaves, joined; -1 if frozen.
    trainable = [leaf for leaf in old.leaves if leaf.shelf != FROZEN]
    stored = np.concatenate([np.zeros(0, int), *map(old.positions_of, trainable)])
    place = np.full(old.blueprint.n_params(), -1)
    place[stored] = np.arange(len(stored))
    place = np.append(place[old.owners()], -1)[source]

    def move(moment: object, fresh: object) -> object:
        if not (isinstance(moment, Network) and isinstance(fresh, Network)):
            return moment
        # A mask leaves out leaves, and L-BFGS stacks them on a leading axis.
        parts = [moment.params[leaf.name] for leaf in trainable]
        lead = next((part.shape[:-1] for part in parts if hasattr(part, "shape")), ())
        gaps = [
            np.full((*lead, len(old.positions_of(leaf))), np.nan) for leaf in trainable
        ]
        pairs = zip(parts, gaps, strict=True)
        joined = np.concatenate(
            [
                *(part if hasattr(part, "shape") else gap for part, gap in pairs),
                np.full((*lead, 1), np.nan),
            ],
            -1,
        )
        params = dict(fresh.params)
        for leaf in new.leaves:
            if leaf.shelf != FROZEN and hasattr(start := params[leaf.name], "shape"):
                kept = joined[..., place[new.positions_of(leaf)]]
                params[leaf.name] = jax.device_put(
                    np.where(np.isnan(kept), start, kept).astype(start.dtype)
                )
        return evolve(fresh, params=params)

    # `fit` and users who partition give the optimiser no frozen leaves.
    lacks_frozen = not jax.tree.leaves(before.frozen)
    params = evolve(net, frozen=dict.fromkeys(net.frozen)) if lacks_frozen else net
    fresh, treedef = jax.tree.flatten(optimizer.init(params), _is_network)  # pyright: ignore
    if len(fresh) != len(leaves):
        raise ValueError("`state` does not come from this `optimizer`.")
    return jax.tree.unflatten(treedef, map(move, leaves, fresh))


def _is_network(leaf: object) -> bool:
    return isinstance(leaf, Network)
