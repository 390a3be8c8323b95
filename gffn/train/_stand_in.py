"""Trains a network's padded form in its place, where that changes no result.

The programs then depend on no graph, so `fit` compiles nothing after most edits.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from ..drafts import RUN_ONCE
from ..engine import is_replayable, roomy, route
from ..intake import at_least_float32
from ..network import (
    Network,
    Padded,
    Padding,
    is_by_node,
    is_padded,
    networks_of,
    sketch_by_node,
)
from ..neurons import evolve
from ._loop import Data
from ._losses import is_built_in
from ._objective import normalises, partition
from ._precision import cast_like, widened
from ._programs import remembered
from ._protocol import Protocol, formulas_of, protocol_of
from ._scores import Watch
from ._task import Task

_SHORT, _LONG = 5, 8
"""The lengths of the leaves on which an optimiser is tried."""


class _Verdict(NamedTuple):
    ignores_padding: bool
    adds_up: bool = False
    """Whether it takes sums over the entries, whose rounding depends on their number."""


@dataclass(frozen=True)
class StandIn:
    padding: Padding
    start: tuple[Protocol, Padded, Padded, Any]
    """The optimiser, the trainable arrays, the rest, and the state."""

    @staticmethod
    def of(
        net: Any, optimizer: Any, state: Any, task: Task, data: Data, watch: Watch
    ) -> StandIn | None:
        training, batches, validation = data
        if (
            not isinstance(net, Network)
            or normalises(net)
            or any(own is not None and own.is_stored for own in (training, validation))
            or not is_replayable(route(net.structure.blueprint))
            or not _is_entrywise(state, net)
        ):
            return None
        try:
            protocol = protocol_of(optimizer, _outline(net, _SHORT), False)
        except ValueError:  # it wants a network
            return None
        # Whether an optimiser treats all entries alike may depend on the nodes' arrays.
        sketch = sketch_by_node(net).params.values()
        arrays = [(len(own.arrays), min(own.arrays[0].shape or (1,))) for own in sketch]
        key = _verdict, protocol, *net.params, *arrays
        verdict = remembered(None, key, lambda: _verdict(protocol, net))
        if not verdict.ignores_padding:
            return None
        sizes = batches.sizes[: 1 if is_built_in(task.loss) else 2]
        scored = validation or (training if watch.metrics else None)
        # The same call must give the same bits, whatever was trained before.
        lengths = [roomy(len(own)) for own in net.params.values() if verdict.adds_up]
        padding = Padding.of(net, sizes, [scored.count] if scored else [], (*lengths,))
        model = padding.model
        params = Padded(model.params, dict.fromkeys(model.frozen))
        rest = evolve(model, params=dict.fromkeys(model.params))
        state = jax.device_put(padding.pad(state))
        return StandIn(padding, (protocol, params, rest, state))

    def finish(self, params: Padded, state: Any) -> tuple[Network, Any]:
        net = self.padding.net
        own = next(iter(net.params.values()))
        place = own.sharding if getattr(own, "committed", False) else None
        params, state = jax.device_put(self.padding.trim((params, state)), place)
        return evolve(net, params=params.params), state


def _is_entrywise(state: Any, net: Network) -> bool:
    """Whether the state's networks are this one, with numbers for each entry."""
    return not is_by_node(state) and all(
        own.structure == net.structure
        and np.shape(array)[-1:] == np.shape(net.params[name])
        for own in networks_of(state)
        for name, leaf in own.params.items()
        for array in jax.tree.leaves(leaf)
    )


def _outline(net: Network, length: int) -> Padded:
    params = {
        name: jax.ShapeDtypeStruct((length,), at_least_float32(own.dtype))
        for name, own in net.params.items()
    }
    return Padded(params, dict.fromkeys(net.frozen))


def _verdict(protocol: Protocol, net: Network) -> _Verdict:
    if protocol.calls_loss or protocol.is_per_example:
        return _Verdict(False)
    optimizer = protocol.optimizer
    short, long = _outline(net, _SHORT), _outline(net, _LONG)
    own = protocol_of(optimizer, widened(partition(net)[0]), False)
    if own.is_by_node or not _is_entrywise(own.state, net):
        return _Verdict(False)
    try:
        if _others(optimizer, short) != _others(optimizer, long):
            return _Verdict(False)
        if formulas_of(optimizer, short) == formulas_of(optimizer, long):
            return _Verdict(True)
    except TypeError, ValueError:  # it holds arrays of its own
        return _Verdict(False)
    return _Verdict(_ignores_zeros(protocol, short), adds_up=True)


def _others(optimizer: Any, outline: Padded) -> list[tuple[int, ...]]:
    """The shapes in the state that lie outside its networks, and so cannot be trimmed."""
    parts = jax.tree.leaves(protocol_of(optimizer, outline, False).state, is_padded)
    return [part.shape for part in parts if not is_padded(part)]


def _ignores_zeros(protocol: Protocol, outline: Padded) -> bool:
    """Tries some steps with and without padding, which a norm ignores and a mean does not."""
    random, scales = np.random.default_rng(0), np.array([[1], [1], [1e3], [1e-3], [1]])
    drawn = jax.tree.map(
        lambda own: (scales * random.normal(size=(len(scales), _SHORT))).astype(
            own.dtype
        ),
        outline,
    )

    def steps(drawn: Any) -> Any:
        point = protocol.point(jax.tree.map(lambda own: own[0], drawn))
        loss = jnp.ones((), optax.tree.dtype(drawn, "highest"))

        def step(state: Any, grad: Any) -> tuple[Any, Any]:
            updates, after = protocol.update(grad, state, point, loss, None)
            return cast_like(state, after), updates

        grads = jax.tree.map(lambda own: own[1:], drawn)
        state, updates = jax.lax.scan(step, protocol.optimizer.init(point), grads)
        return updates, [p for p in jax.tree.leaves(state, is_padded) if is_padded(p)]

    def pad(tree: Any) -> Any:
        def one(own: Any) -> np.ndarray:
            return np.pad(own, [(0, 0)] * (own.ndim - 1) + [(0, _LONG - _SHORT)])

        return jax.tree.map(one, tree)

    both = jax.jit(lambda *own: [*map(steps, own)], compiler_options=RUN_ONCE)
    with jax.debug_nans(False), jax.debug_infs(False):
        plain, padded = both(drawn, pad(drawn))
    # The state's padding must be 0 too, since a resumed run starts with that.
    pairs = zip(*map(jax.tree.leaves, (pad(plain), padded)), strict=True)
    return all(np.allclose(a, b, 1e-4, 1e-12) for a, b in pairs)
