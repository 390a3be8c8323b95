"""An epoch of any Optax optimiser."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.random as jr
import numpy as np
import optax
from jax import lax
from jaxtyping import Array, Int, PRNGKeyArray

from ..network import by_node, packed
from ._examples import Examples, working_dtype
from ._mesh import constrain, divisible, place
from ._objective import Objective
from ._precision import cast_like
from ._protocol import Protocol
from ._result import Stop
from ._trainer import AbstractTrainer, Epoch, Scalar, Snapshot, all_finite, select
from ._wrappers import Plateaus, has_own_point, skips_nan, to_use


def laid_out(protocol: Protocol, params: Any) -> Any:
    return by_node(params) if protocol.is_by_node else params


def params_to_use(protocol: Protocol, snapshot: Snapshot) -> Any:
    if not has_own_point(protocol):
        return snapshot.params
    return packed(to_use(laid_out(protocol, snapshot.params), snapshot.state))


class Tally(NamedTuple):
    """An epoch in progress."""

    snapshot: Snapshot
    total: Scalar
    """The sum of the batches' losses, each times its number of examples."""
    seen: Scalar


class OptaxTrainer(AbstractTrainer):
    objective: Objective
    protocol: Protocol = eqx.field(static=True)
    examples: Examples | None
    """`None` if they are brought a chunk at a time."""
    sizes: tuple[int, int] = eqx.field(static=True)
    """Those of the first batch and of the last."""
    n_batches: int = eqx.field(static=True)
    is_validated: bool = eqx.field(static=True)
    n_steps: Int[Array, ""]
    dropout_key: PRNGKeyArray | None

    def probe(self) -> Self | None:
        if self.n_batches > 1 and skips_nan(self.protocol):
            return None  # one batch says nothing
        return replace(self, n_steps=place(np.int32(1), self.objective.mesh))

    def params_of(self, snapshot: Snapshot) -> Any:
        return params_to_use(self.protocol, snapshot)

    def _plateaus(self, snapshot: Snapshot) -> Plateaus | None:
        """`None` also where the loss of a step is the one to watch."""
        has_other_loss = self.is_validated or self.n_batches > 1
        if has_other_loss and self.protocol.has(optax.contrib.ReduceLROnPlateauState):
            return Plateaus(self.protocol, laid_out(self.protocol, snapshot.params))
        return None

    def observe(self, snapshot: Snapshot, loss: Scalar) -> Snapshot:
        if (plateaus := self._plateaus(snapshot)) is None:
            return snapshot
        return snapshot._replace(state=plateaus.after(snapshot.state, loss))

    def epoch(self, start: Snapshot, number: Int[Array, ""], order: Array) -> Epoch:
        assert self.examples is not None
        tally = self.opened(start)
        if self.n_batches > 1:
            tally = self.steps(tally, self.examples, number, order, jnp.int32(0))
            return self.closed(start, tally.snapshot, tally.total / tally.seen)
        return self.closed(start, *self._step(tally.snapshot, self.examples, number))

    def opened(self, start: Snapshot) -> Tally:
        if (plateaus := self._plateaus(start)) is not None:
            start = start._replace(state=plateaus.asleep(start.state))
        zero = jnp.zeros((), working_dtype(start.params))
        return Tally(start, zero, zero)

    def closed(self, start: Snapshot, end: Snapshot, loss: Scalar) -> Epoch:
        if (plateaus := self._plateaus(start)) is not None:
            end = end._replace(state=plateaus.taken_from(start.state, end.state))
        goes_on = jnp.isfinite(loss) | skips_nan(self.protocol)
        return Epoch(end, loss, jnp.where(goes_on, Stop.RUNNING, Stop.NOT_FINITE))

    def steps(
        self,
        tally: Tally,
        examples: Examples,
        number: Int[Array, ""],
        order: Int[Array, "batches batch"],
        first: Int[Array, ""],
    ) -> Tally:
        """Takes those of the epoch's steps that `order` lists, from the `first` on."""
        mesh, (full, short), last = self.objective.mesh, self.sizes, self.n_batches - 1

        def step(index: Any, tally: Tally, size: int = full) -> Tally:
            places, dtype = divisible(size, mesh), examples.weights.dtype
            rows = constrain(order[index - first, :places], mesh, split=True)
            chosen = jax.tree.map(
                lambda array: array.at[rows].get(mode="promise_in_bounds"), examples
            )
            # A short batch is a mean over its own examples, as a full one is.
            seen = jnp.where(index == last, short, full).astype(dtype)
            shares = jnp.where(jnp.arange(places, dtype=dtype) < seen, size / seen, 0)
            batch = Examples(
                chosen.xs, chosen.ys, chosen.weights * shares[:, None], size
            )
            batch = constrain(batch, mesh, split=True)
            after, loss = self._step(
                tally.snapshot, batch, number * self.n_batches + index
            )
            loss, seen = loss.astype(tally.total.dtype), seen.astype(tally.total.dtype)
            if skips_nan(self.protocol):
                loss, seen = jnp.where(jnp.isfinite(loss), jnp.stack([loss, seen]), 0)
            return Tally(after, tally.total + loss * seen, tally.seen + seen)

        end = jnp.minimum(self.n_steps, first + len(order))
        # Weights of 0 hide the filling from a sum, so one step serves for all batches.
        if short == full or (
            self.objective.can_split and not self.protocol.is_per_example
        ):
            return lax.fori_loop(first, end, step, tally)
        tally = lax.fori_loop(first, jnp.minimum(end, last), step, tally)
        return lax.cond(end > last, lambda: step(last, tally, short), lambda: tally)

    def key_of(self, number: Int[Array, ""]) -> PRNGKeyArray | None:
        return (
            None if self.dropout_key is None else jr.fold_in(self.dropout_key, number)
        )

    def variables(self, snapshot: Snapshot) -> Any:
        """Where the optimiser wants the gradient, in the layout in which it wants it."""
        point = laid_out(self.protocol, snapshot.params)
        return point.fast if isinstance(point, optax.LookaheadParams) else point

    def updated(
        self, start: Snapshot, loss: Scalar, grad: Any, value_fn: Callable | None
    ) -> Snapshot:
        point = laid_out(self.protocol, start.params)
        updates, state = self.protocol.update(grad, start.state, point, loss, value_fn)
        params = self.objective.cleared(packed(optax.apply_updates(point, updates)))
        end = start._replace(params=params, state=state)
        # Some optimisers widen a dtype in their first step, which a loop does not allow.
        return cast_like(start, end)

    def _step(
        self, start: Snapshot, batch: Examples, number: Int[Array, ""]
    ) -> tuple[Snapshot, Scalar]:
        params, state, key = self.variables(start), start.state, self.key_of(number)

        def value_fn(params: Any) -> Scalar:
            return self.objective(packed(params), batch, key)

        def evaluate() -> tuple[Scalar, Any]:
            if self.protocol.is_per_example:
                return self._per_example(params, batch, key)
            return jax.value_and_grad(value_fn)(params)

        if start.statistics is not None:
            objective = self.objective.at(start.statistics)
            (loss, moved), grad = jax.value_and_grad(
                lambda params: objective.and_statistics(packed(params), batch, key),
                has_aux=True,
            )(params)
            # An optimiser may skip a batch that overflows, and so must the statistics.
            moved = select(all_finite(moved), moved, start.statistics)
            start = start._replace(statistics=moved)
            return self.updated(start, loss, grad, value_fn), loss

        last = state[-1] if type(state) is tuple and state else None
        is_repeatable = key is None and self.n_batches == 1
        if is_repeatable and isinstance(last, optax.ScaleByZoomLinesearchState):
            # The line search ended here, unless the state comes from another run.
            fresh = jax.eval_shape(evaluate)
            loss, grad = lax.cond(
                number == 0, evaluate, lambda: cast_like(fresh, (last.value, last.grad))
            )
        else:
            loss, grad = evaluate()
        return self.updated(start, loss, grad, value_fn), loss

    def _per_example(
        self, params: Any, batch: Examples, key: PRNGKeyArray | None
    ) -> tuple[Scalar, Any]:
        """The batch's loss, and each example's gradient."""

        def one(params: Any, example: Examples, key: PRNGKeyArray | None) -> Scalar:
            return self.objective(packed(params), example, key)

        alone = replace(jax.tree.map(lambda a: a[: batch.count, None], batch), count=1)
        keys = None if key is None else jr.split(key, batch.count)
        losses, grad = jax.vmap(jax.value_and_grad(one), (None, 0, 0))(
            params, alone, keys
        )
        return losses.mean(), grad
