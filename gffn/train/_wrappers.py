"""What Optax asks of a training loop on behalf of some of its wrappers."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array
from optax.contrib import ReduceLROnPlateauState, SAMState, ScheduleFreeState

from ._protocol import Protocol, stand_in_loss, states_in
from ._trainer import select


def has_own_point(protocol: Protocol) -> bool:
    """Whether it trains at another point than the one that is to be used."""
    return (
        protocol.has(optax.LookaheadState)
        or protocol.has(ScheduleFreeState)
        or any(own.cache is not None for own in states_in(protocol.state, SAMState))
    )


def to_use(point: Any, state: Any) -> Any:
    """Lookahead's slow parameters, SAM's last real ones, or the schedule-free average."""
    params = point.slow if isinstance(point, optax.LookaheadParams) else point
    for sam in states_in(state, SAMState):
        if sam.cache is not None:
            cache = _unmasked(sam.cache, params)
            params = select(sam.steps_since_sync == 0, params, cache)
    for own in states_in(state, ScheduleFreeState):
        whole: Any = own._replace(z=_unmasked(own.z, params))
        params = optax.contrib.schedule_free_eval_params(whole, params)
    return params


def _unmasked(some: Any, params: Any) -> Any:
    """Fills in the parameters that `optax.masked` hid from an optimiser."""

    def is_hidden(part: Any) -> bool:
        return isinstance(part, optax.MaskedNode)

    try:
        return jax.tree.map(
            lambda own, given: given if is_hidden(own) else own.reshape(given.shape),
            some,
            params,
            is_leaf=is_hidden,
        )
    except AttributeError as error:
        raise ValueError(
            "`fit` cannot find the parameters to return in this optimiser's state. Put "
            "`schedule_free` or `sam` outside any wrapper that rearranges them."
        ) from error


def skips_nan(protocol: Protocol) -> bool:
    """Whether it is meant to outlive a step whose gradient is not finite."""
    return (
        protocol.has(optax.ApplyIfFiniteState)
        or protocol.has(optax.ZeroNansState)
        or any(
            own.skip_state for own in states_in(protocol.state, optax.MultiStepsState)
        )
    )


def _map_plateaus(function: Callable, state: Any, *others: Any) -> Any:
    def is_plateau(part: Any) -> bool:
        return isinstance(part, ReduceLROnPlateauState)

    def one(part: Any, *others: Any) -> Any:
        return function(part, *others) if is_plateau(part) else part

    return jax.tree.map(one, state, *others, is_leaf=is_plateau)


class Plateaus:
    """Shows `reduce_on_plateau` one loss for each epoch, and not that of each batch.

    One that averages several values itself was set up for batches, and is left alone.
    """

    def __init__(self, protocol: Protocol, point: Any):
        self.protocol, self.point = protocol, point
        self.tried = self._shown(protocol.optimizer.init(point), jnp.zeros(()))

    def _shown(self, state: Any, loss: Array) -> Any:
        params = getattr(self.point, "fast", self.point)
        grad = optax.tree.zeros_like(params)
        if self.protocol.is_per_example:
            grad = jax.tree.map(lambda array: array[None], grad)
        loss = loss.astype(optax.tree.dtype(params, "highest"))
        return self.protocol.update(grad, state, self.point, loss, stand_in_loss)[1]

    def taken_from(self, source: Any, state: Any) -> Any:
        """`state`, with the plateaus of `source` where they judge each value alone."""

        def one(own: Any, other: Any, tried: Any) -> Any:
            return select(tried.best_value == 0, other, own)

        return _map_plateaus(one, state, source, self.tried)

    def asleep(self, state: Any) -> Any:
        """From so low a count, no epoch reaches the number of values that it waits for."""
        lowest = jnp.int32(jnp.iinfo(jnp.int32).min)
        held = _map_plateaus(lambda own: own._replace(count=lowest), state)
        return self.taken_from(held, state)

    def after(self, state: Any, loss: Array) -> Any:
        return self.taken_from(self._shown(state, loss), state)
