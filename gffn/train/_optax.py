"""An epoch of any Optax optimiser."""

from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from types import FunctionType
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.random as jr
import numpy as np
import optax
from jax import lax
from jaxtyping import Array, Float, Int, PRNGKeyArray

from ._examples import Examples
from ._loop import AbstractTrainer, Snapshot
from ._mesh import constrain, place
from ._objective import Objective
from ._result import Stop


@dataclass(frozen=True)
class Recipe:
    """An optimiser that equals any other made by the same calls to Optax.

    Each `optax.adam(1e-2)` is a new closure, which `jit` would compile for again.
    """

    optimizer: Any = field(compare=False)
    ingredients: Hashable

    @classmethod
    def of(cls, optimizer: Any) -> Self:
        is_optax = isinstance(optimizer, tuple)
        return cls(optimizer, _ingredients(optimizer, 32) if is_optax else optimizer)


def _ingredients(value: Any, depth: int) -> Hashable:
    """Only Optax's own functions are opened: a user's may read globals that change."""
    if value is None or isinstance(value, bool | int | float | str):
        return type(value), value
    if isinstance(value, tuple) and depth:
        return type(value), *(_ingredients(item, depth - 1) for item in value)
    is_function = isinstance(value, FunctionType)
    if is_function and depth and value.__globals__["__name__"].startswith("optax."):
        cells = [cell.cell_contents for cell in value.__closure__ or ()]
        defaults = value.__defaults__, *(value.__kwdefaults__ or {}).items()
        return value.__code__, _ingredients((*cells, *defaults), depth - 1)
    return id(value)  # the recipe keeps it alive


class OptaxTrainer(AbstractTrainer):
    objective: Objective
    recipe: Recipe = eqx.field(static=True)
    examples: Examples
    batch_size: int = eqx.field(static=True)
    shares: Float[Array, "batches batch"]
    """The weight of each place in each batch; empty if a step sees all examples."""
    n_steps: Int[Array, ""]
    dropout_key: PRNGKeyArray | None

    def probe(self) -> Self:
        return replace(self, n_steps=place(np.int32(1), self.objective.mesh))

    def epoch(
        self, start: Snapshot, number: Int[Array, ""], order: Array
    ) -> tuple[Snapshot, Float[Array, ""], Stop]:
        if not self.shares.size:
            end, loss = self._step(start, self.examples, number)
            return end, loss, Stop.RUNNING

        def step(index: Array, loop: tuple[Snapshot, Array]) -> tuple[Snapshot, Array]:
            mesh, shares = self.objective.mesh, self.shares[index]
            rows = constrain(order[index], mesh, split=True)
            chosen = jax.tree.map(
                lambda array: array.at[rows].get(mode="promise_in_bounds"),
                self.examples,
            )
            weights = chosen.weights * shares[:, None]
            batch = Examples(chosen.xs, chosen.ys, weights, self.batch_size)
            batch = constrain(batch, mesh, split=True)
            end, loss = self._step(loop[0], batch, number * len(order) + index)
            size = jnp.minimum(batch.count, self.examples.count - index * batch.count)
            return end, loop[1] + (loss * size).astype(loop[1].dtype)

        zero = jnp.zeros((), self.shares.dtype)
        end, total = lax.fori_loop(jnp.int32(0), self.n_steps, step, (start, zero))
        return end, total / self.examples.count, Stop.RUNNING

    def _step(
        self, start: Snapshot, batch: Examples, number: Int[Array, ""]
    ) -> tuple[Snapshot, Float[Array, ""]]:
        params, state = start
        key = None if self.dropout_key is None else jr.fold_in(self.dropout_key, number)

        def value_fn(params: Any) -> Float[Array, ""]:
            return self.objective(params, batch, key)

        def evaluate() -> tuple[Array, Any]:
            return jax.value_and_grad(value_fn)(params)

        last = state[-1] if type(state) is tuple and state else None
        is_repeatable = key is None and not self.shares.size
        if is_repeatable and isinstance(last, optax.ScaleByZoomLinesearchState):
            # The line search ended here, unless the state comes from another run.
            fresh = jax.eval_shape(evaluate)
            loss, grad = lax.cond(
                number == 0, evaluate, lambda: _like(fresh, (last.value, last.grad))
            )
        else:
            loss, grad = evaluate()
        updates, state = optax.with_extra_args_support(self.recipe.optimizer).update(
            grad, state, params, value=loss, grad=grad, value_fn=value_fn
        )
        return _like(start, Snapshot(optax.apply_updates(params, updates), state)), loss


def _like(model: Any, tree: Any) -> Any:
    """Some optimisers widen a dtype in their first step, which a loop does not allow."""
    return jax.tree.map(lambda old, new: jnp.asarray(new, old.dtype), model, tree)
