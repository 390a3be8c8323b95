"""An epoch of any Optax optimiser."""

from dataclasses import replace
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.random as jr
import numpy as np
import optax
from jax import lax
from jaxtyping import Array, Float, Int, PRNGKeyArray

from ..network import by_node, packed
from ._examples import Examples
from ._loop import AbstractTrainer, Snapshot
from ._mesh import constrain, divisible, place
from ._objective import Objective
from ._precision import cast_like
from ._protocol import Protocol
from ._result import Stop
from ._wrappers import Plateaus, has_own_point, skips_nan, to_use

Scalar = Float[Array, ""]


def laid_out(protocol: Protocol, params: Any) -> Any:
    return by_node(params) if protocol.is_by_node else params


def params_to_use(protocol: Protocol, snapshot: Snapshot) -> Any:
    if not has_own_point(protocol):
        return snapshot.params
    return packed(to_use(laid_out(protocol, snapshot.params), snapshot.state))


class OptaxTrainer(AbstractTrainer):
    objective: Objective
    protocol: Protocol = eqx.field(static=True)
    examples: Examples
    sizes: tuple[int, int] = eqx.field(static=True)
    """Those of the first batch and of the last."""
    is_validated: bool = eqx.field(static=True)
    shares: Float[Array, "batches batch"]
    """The weight of each place in each batch; empty if a step sees all examples."""
    n_steps: Int[Array, ""]
    dropout_key: PRNGKeyArray | None

    def probe(self) -> Self | None:
        if self.shares.size and skips_nan(self.protocol):
            return None  # one batch says nothing
        return replace(self, n_steps=place(np.int32(1), self.objective.mesh))

    def params_of(self, snapshot: Snapshot) -> Any:
        return params_to_use(self.protocol, snapshot)

    def _plateaus(self, snapshot: Snapshot) -> Plateaus | None:
        """`None` also where the loss of a step is the one to watch."""
        has_other_loss = self.is_validated or self.shares.size
        if has_other_loss and self.protocol.has(optax.contrib.ReduceLROnPlateauState):
            return Plateaus(self.protocol, laid_out(self.protocol, snapshot.params))
        return None

    def observe(self, snapshot: Snapshot, loss: Scalar) -> Snapshot:
        if (plateaus := self._plateaus(snapshot)) is None:
            return snapshot
        return snapshot._replace(state=plateaus.after(snapshot.state, loss))

    def epoch(
        self, start: Snapshot, number: Int[Array, ""], order: Array
    ) -> tuple[Snapshot, Scalar, Int[Array, ""]]:
        plateaus, first = self._plateaus(start), start
        if plateaus is not None:
            first = start._replace(state=plateaus.asleep(start.state))
        if self.shares.size:
            end, loss = self._batches(first, number, order)
        else:
            end, loss = self._step(first, self.examples, number)
        if plateaus is not None:
            end = end._replace(state=plateaus.taken_from(start.state, end.state))
        goes_on = jnp.isfinite(loss) | skips_nan(self.protocol)
        return end, loss, jnp.where(goes_on, Stop.RUNNING, Stop.NOT_FINITE)

    def _batches(
        self, start: Snapshot, number: Int[Array, ""], order: Array
    ) -> tuple[Snapshot, Scalar]:
        mesh, (full, short), last = self.objective.mesh, self.sizes, len(order) - 1

        def step(index: Any, loop: Any, size: int = full) -> Any:
            before, total, count = loop
            places = divisible(size, mesh)
            rows = constrain(order[index, :places], mesh, split=True)
            chosen = jax.tree.map(
                lambda array: array.at[rows].get(mode="promise_in_bounds"),
                self.examples,
            )
            weights = chosen.weights * self.shares[index, :places, None] * (size / full)
            batch = Examples(chosen.xs, chosen.ys, weights, size)
            batch = constrain(batch, mesh, split=True)
            after, loss = self._step(before, batch, number * len(order) + index)
            loss = loss.astype(total.dtype)
            seen = jnp.where(index == last, short, full).astype(total.dtype)
            if skips_nan(self.protocol):
                loss, seen = jnp.where(jnp.isfinite(loss), jnp.stack([loss, seen]), 0)
            return after, total + loss * seen, count + seen

        # Weights of 0 hide the filling from a built-in loss, so one step serves for all.
        is_filled = self.objective.is_sum and not self.protocol.is_per_example
        has_tail = short < full and not is_filled
        zero, end = jnp.zeros((), self.shares.dtype), self.n_steps
        end = jnp.minimum(end, last) if has_tail else end
        loop = lax.fori_loop(jnp.int32(0), end, step, (start, zero, zero))
        if has_tail:
            loop = lax.cond(
                self.n_steps > last, lambda: step(last, loop, short), lambda: loop
            )
        return loop[0], loop[1] / loop[2]

    def _step(
        self, start: Snapshot, batch: Examples, number: Int[Array, ""]
    ) -> tuple[Snapshot, Scalar]:
        point, state = laid_out(self.protocol, start.params), start.state
        params = point.fast if isinstance(point, optax.LookaheadParams) else point
        key = None if self.dropout_key is None else jr.fold_in(self.dropout_key, number)

        def value_fn(params: Any) -> Scalar:
            return self.objective(packed(params), batch, key)

        def evaluate() -> tuple[Scalar, Any]:
            if self.protocol.is_per_example:
                return self._per_example(params, batch, key)
            return jax.value_and_grad(value_fn)(params)

        last = state[-1] if type(state) is tuple and state else None
        is_repeatable = key is None and not self.shares.size
        if is_repeatable and isinstance(last, optax.ScaleByZoomLinesearchState):
            # The line search ended here, unless the state comes from another run.
            fresh = jax.eval_shape(evaluate)
            loss, grad = lax.cond(
                number == 0, evaluate, lambda: cast_like(fresh, (last.value, last.grad))
            )
        else:
            loss, grad = evaluate()
        updates, state = self.protocol.update(grad, state, point, loss, value_fn)
        end = Snapshot(packed(optax.apply_updates(point, updates)), state)
        # Some optimisers widen a dtype in their first step, which a loop does not allow.
        return cast_like(start, end), loss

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
