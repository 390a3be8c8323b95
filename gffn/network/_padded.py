"""A network as arrays alone, so that its successors can use the programs made for it."""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, PRNGKeyArray

from ..engine import Point, Replay, padded, route
from ..graph import offsets
from ..intake import at_least_float32
from ..neurons import AbstractCopyable, evolve
from ..parameters import FROZEN, Structure
from ._evaluate import drawn_scale, scaled_inputs
from ._inference import InferenceField
from ._network import Network
from ._node_arrays import map_networks


@jax.tree_util.register_static
class _Sources(tuple[tuple[tuple[bool, str], ...], ...]):
    """For each column, the leaves that it draws on: whether they are frozen, and names."""


class Wiring(NamedTuple):
    sources: _Sources
    places: list[Any]
    """For each column that is not just one leaf, its places in its leaves, joined."""
    training: dict[int, Replay]
    scoring: dict[int, Replay]
    """Both by the size of the batch. These have no dropout and no derivative."""
    sizes: dict[str, Any]
    """Those of the trainable leaves, without the padding."""
    keep: Any
    """The probabilities with which dropout keeps the rows that have a rate, if any."""
    input_places: Any
    """Those of the inputs among these rows, if some are."""


class Padded(AbstractCopyable):
    """Its leaves are the network's with zeros after them, which get no gradient."""

    params: dict[str, Any]
    frozen: dict[str, Any]
    wiring: Any = None
    inference: Any = InferenceField()

    def __call__(
        self, xs: Array, *, key: PRNGKeyArray | None = None
    ) -> Float[Array, "batch outputs"]:
        wiring, scale = self.wiring, None
        dtype = at_least_float32(jnp.result_type(*self.params.values()))
        leaves = self.cleared(self).params, lax.stop_gradient(self.frozen)
        columns, xs = [], xs.astype(dtype)
        for sources, places in zip(wiring.sources, wiring.places, strict=True):
            parts = [
                leaves[is_frozen][name].astype(dtype) for is_frozen, name in sources
            ]
            column = jnp.concatenate(parts) if parts else jnp.zeros(0, dtype)
            if places is not None:
                column = column.at[places].get(mode="fill", fill_value=0)
            columns.append(column)
        if self.inference:
            return wiring.scoring[len(xs)](Point(columns, xs, None))
        if wiring.keep is not None:
            assert key is not None
            scale = drawn_scale(key, wiring.keep, len(xs))
            if wiring.input_places is not None:
                xs = scaled_inputs(xs, scale, wiring.input_places)
        return wiring.training[len(xs)](Point(columns, xs, scale))

    def cleared(self, tree: Any) -> Any:
        """With zeros in the padding of its like."""

        def one(own: Padded) -> Padded:
            params = {
                name: jnp.where(jnp.arange(len(leaf), dtype=size.dtype) < size, leaf, 0)
                for name, leaf in own.params.items()
                for size in [self.wiring.sizes[name]]
            }
            return evolve(own, params=params)

        return _map_padded(one, tree)


def is_padded(part: object) -> bool:
    return isinstance(part, Padded)


def _map_padded(function: Any, tree: Any) -> Any:
    return jax.tree.map(
        lambda p: function(p) if is_padded(p) else p, tree, is_leaf=is_padded
    )


@dataclass(frozen=True)
class Padding:
    """A network whose plan can be replayed, and the way to its padded form and back."""

    net: Network
    model: Padded

    @staticmethod
    def of(
        net: Network, training: Iterable[int], scoring: Iterable[int], key: Hashable
    ) -> Padding:
        """For batches of these sizes. The key is that of `engine.padded`."""
        structure, circuit = net.structure, net.structure.circuit
        dtype, rates = np.dtype(at_least_float32(net.dtype)), net.dropout_rates()
        plain = route(structure.blueprint)
        columns = tuple(dict.fromkeys(leaf.column for leaf in structure.trainable))
        trained, drops = replace(plain, columns=columns), bool(rates.any())
        for leaf in structure.leaves:
            net._array(leaf)  # checks its shape, which the kernels rely on
        (leaves, places), replays = padded(
            ([{**net.params}, {**net.frozen}], _places(structure)),
            (
                {n: Replay.of(trained, n, dtype, drops) for n in training},
                {n: Replay.of(plain, n, dtype, False) for n in scoring},
            ),
            key,
        )
        wiring = Wiring(
            _Sources(
                tuple((leaf.leaf_group == FROZEN, leaf.name) for leaf in held)
                for held, _ in structure.sources
            ),
            _moved(structure, leaves, places),
            *replays,
            {leaf.name: np.int32(leaf.size) for leaf in structure.trainable},
            (1 - rates[rates > 0]).astype(dtype) if drops else None,
            circuit.scale_places[: circuit.n_input_rows].astype(np.int32)
            if rates[: circuit.n_input_rows].any()
            else None,
        )
        return Padding(net, jax.device_put(Padded(leaves[0], leaves[1], wiring)))

    def pad(self, tree: Any) -> Any:
        """Pads the networks in an optimiser's state."""

        def one(name: str, array: Any) -> Any:
            missing = len(self.model.params[name]) - array.shape[-1]
            return np.pad(array, [(0, 0)] * (array.ndim - 1) + [(0, missing)])

        return map_networks(
            lambda own: Padded(_by_name(one, own.params), {**own.frozen}), tree
        )

    def trim(self, tree: Any) -> Any:
        """Undoes `pad`."""

        def one(name: str, array: Any) -> Any:
            return np.asarray(array)[..., : len(self.net.params[name])].copy()

        def network(own: Padded) -> Network:
            return evolve(self.net, params=_by_name(one, own.params), frozen=own.frozen)

        return _map_padded(network, tree)


def _by_name(function: Any, params: dict[str, Any]) -> dict[str, Any]:
    """A mask may have hidden some leaves."""
    return {
        name: jax.tree.map(lambda array, name=name: function(name, array), own)
        for name, own in params.items()
    }


def _places(structure: Structure) -> list[Any]:
    """Padding parts even those leaves that a column has one after the other."""
    return [
        np.arange(sum(leaf.size for leaf in held), dtype=np.int32)
        if places is None and len(held) > 1
        else places
        for held, places in structure.sources
    ]


def _moved(structure: Structure, leaves: list[dict], places: list[Any]) -> list[Any]:
    """Makes the places those in the padded leaves. Their own padding points beyond all."""
    for (held, _), before, own in zip(
        structure.sources, _places(structure), places, strict=True
    ):
        if before is not None:
            sizes = [leaf.size for leaf in held]
            room = offsets([len(leaves[x.leaf_group == FROZEN][x.name]) for x in held])
            own[: len(before)] += np.repeat((room - offsets(sizes))[:-1], sizes)[before]
            own[len(before) :] = room[-1]
    return places
