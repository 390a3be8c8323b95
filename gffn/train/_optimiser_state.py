"""Carries an optimiser's state across an edit."""

import math
from typing import Any, NamedTuple, cast

import jax
import numpy as np
import optax
from jax.extend.core import Literal

from ..drafts import correspondence
from ..graph import Indices, offsets
from ..network import (
    Network,
    NodeArrays,
    by_node,
    cut,
    is_by_node,
    is_network,
    map_networks,
    networks_of,
    shapes_in,
)
from ..neurons import evolve
from ..parameters import FROZEN, Leaf, host


class Offsets(NamedTuple):
    """How far the point where training goes on lies from the network that `fit` gave.

    Where the two can differ, this follows the optimiser's state as one more link.
    """

    params: Any


def with_offsets(state: Any, own: Offsets | None) -> Any:
    if own is None:
        return state
    is_chain = type(state) is tuple and len(state) > 1
    return (*state, own) if is_chain else (state, own)


def without_offsets(state: Any) -> tuple[Any, Offsets | None]:
    if type(state) is tuple and state and isinstance(state[-1], Offsets):
        return state[0] if len(state) == 2 else state[:-1], state[-1]
    return state, None


def carry_state[State](
    state: State, net: Network, optimizer: optax.GradientTransformation
) -> State:
    """An Optax state for the edited `net`, from its `state` before the edits.

    Parameters that survived, by the names of their nodes and edges, keep their moments.
    New ones start as `optimizer.init` has them, and step counts carry on.

    The result has no frozen leaves unless `state` has some, as suits `fit` and a loop
    that partitions by `net.mask()`. If the loop trains a smaller part, pass that part.
    """
    if not isinstance(net, Network):
        raise TypeError("The arguments are `carry_state(state, net, optimizer)`.")
    own, gaps = without_offsets(state)
    if (before := networks_of(state)) and not jax.tree.leaves(before[0].frozen):
        net = evolve(net, frozen=dict.fromkeys(net.frozen))
    params: Any = by_node(net) if is_by_node(own) else net
    if gaps is None:
        return carried(state, _fresh(optimizer, params))
    dtype = jax.tree.leaves(gaps)[0].dtype
    zeros = jax.tree.map(lambda array: np.zeros(array.shape, dtype), net)
    params = jax.tree.map(lambda array: host(array).astype(dtype), params)
    # Lookahead has two sets of parameters, and so two networks of offsets.
    fresh = _fresh(optimizer, map_networks(lambda _: params, gaps.params))
    return carried(state, with_offsets(fresh, map_networks(lambda _: zeros, gaps)))


def _fresh(optimizer: Any, params: Any) -> Any:
    """`optimizer.init`. Most only fill arrays, which JAX would compile for each size."""
    outlines = []

    def flat() -> list[Any]:  # JAX would keep the structure of a network that it saw
        leaves, outline = jax.tree.flatten(optimizer.init(params))
        outlines.append(outline)
        return leaves

    jaxpr = jax.make_jaxpr(flat)()
    known: dict[Any, Any] = dict(zip(jaxpr.constvars, jaxpr.consts, strict=True))

    def read(atom: Any) -> np.ndarray:
        value = atom.val if isinstance(atom, Literal) else known[atom]
        return np.asarray(value, cast(Any, atom).aval.dtype)

    for equation in jaxpr.eqns:
        if (
            equation.primitive.name != "broadcast_in_dim"
            or cast(Any, equation.invars[0].aval).shape
        ):
            return optimizer.init(params)
        known[equation.outvars[0]] = np.full(
            equation.params["shape"], read(equation.invars[0])
        )
    if not all(isinstance(cast(Any, own).dtype, np.dtype) for own in jaxpr.out_avals):
        return optimizer.init(params)  # it has a random key
    return outlines[0].unflatten(jax.device_put([*map(read, jaxpr.outvars)]))


def carried(state: Any, fresh: Any) -> Any:
    """`fresh`, with all that `state` knows. The networks in either may be cut by node."""
    parts, treedef = jax.tree.flatten(state, is_network)
    blanks, fresh_treedef = jax.tree.flatten(fresh, is_network)
    places = [*map(is_network, parts)]
    if fresh_treedef != treedef or places != [*map(is_network, blanks)]:
        raise ValueError("`state` does not come from this `optimizer` on a network.")
    if not any(places):  # plain SGD, say
        return state
    old, new = (own[places.index(True)].structure.blueprint for own in (parts, blanks))
    source = correspondence(old, new, old.graph.find(new.graph.names))
    moved = (
        _move(part, blank, source) if is_network(part) else part
        for part, blank in zip(parts, blanks, strict=True)
    )
    return jax.tree.unflatten(treedef, moved)


def _entrywise(moment: Network, leaf: Leaf) -> np.ndarray | None:
    """A leaf's moment, if it has one for each entry. L-BFGS stacks several."""
    own: Any = None if leaf.leaf_group == FROZEN else moment.params[leaf.name]
    if not isinstance(own, NodeArrays):
        fits = getattr(own, "shape", ())[-1:] == (leaf.size,)
        return np.asarray(own) if fits else None
    parts = []
    for array, shape in zip(own.arrays, shapes_in(moment.structure, leaf), strict=True):
        stacked = getattr(array, "ndim", -1) - len(shape)
        if stacked < 0 or array.shape[stacked:] != shape:
            return None
        parts.append(np.reshape(array, (*array.shape[:stacked], math.prod(shape))))
    is_even = len({part.shape[:-1] for part in parts}) == 1
    return np.concatenate(parts, -1) if is_even else None


def _first_positions(net: Network, leaf: Leaf) -> Indices:
    """Where each node's array starts in the full vector."""
    starts = offsets([*map(math.prod, shapes_in(net.structure, leaf))])[:-1]
    return net.structure.positions_of(leaf)[starts[: leaf.size]]


def _move_whole(moment: Network, fresh: Network, leaf: Leaf, source: Indices) -> Any:
    """Moves statistics of whole arrays, such as norms, where their shapes still fit."""
    known = {
        int(position): array
        for old in moment.structure.trainable
        if isinstance(own := moment.params[old.name], NodeArrays)
        for position, array in zip(
            _first_positions(moment, old), own.arrays, strict=False
        )
    }

    def outline(part: Any) -> Any:
        return jax.tree.structure(part), [*map(np.shape, jax.tree.leaves(part))]

    arrays = [*cast(NodeArrays, fresh.params[leaf.name]).arrays]
    for place, position in enumerate(source[_first_positions(fresh, leaf)].tolist()):
        if position in known and outline(known[position]) == outline(arrays[place]):
            arrays[place] = known[position]
    return NodeArrays(leaf.name, tuple(arrays))


def _move(moment: Network, fresh: Network, source: Indices) -> Network:
    params: dict[str, Any] = dict(fresh.params)
    for leaf in fresh.structure.trainable:
        is_cut = isinstance(params[leaf.name], NodeArrays)
        if (values := _entrywise(fresh, leaf)) is None:
            if is_cut:
                params[leaf.name] = _move_whole(moment, fresh, leaf, source)
            continue
        values, before = values.copy(), source[fresh.structure.positions_of(leaf)]
        kept = np.flatnonzero(before >= 0)
        for old_leaf, which, entries in moment.structure.locate(before[kept]):
            if (old_values := _entrywise(moment, old_leaf)) is not None:
                values[..., kept[which]] = old_values[..., entries]
        if is_cut:
            values = cut(leaf.name, values, shapes_in(fresh.structure, leaf))
        params[leaf.name] = jax.device_put(values)
    return evolve(fresh, params=params)
