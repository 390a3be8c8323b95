"""A model with its loss, as a function of the trainable parameters."""

import inspect
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.random as jr
from jax.sharding import Mesh
from jax.tree_util import Partial
from jaxtyping import Array, Float, PRNGKeyArray

from ..engine import default_device, route, tile_shape
from ..network import Network
from ..neurons import evolve
from ._examples import (
    Examples,
    example_weights,
    normalised,
    read_examples,
    working_dtype,
)
from ._losses import (
    Loss,
    Outputs,
    check_own_loss,
    cross_entropy,
    mean_loss,
    shaped_for,
    squared_error,
    weights_by_class,
)
from ._mesh import divisible
from ._precision import cast, cast_like, dtypes_of, widened
from ._programs import Traced, fingerprint, for_tracing
from ._tiles import mean_over_tiles


def partition(model: Any) -> tuple[Any, Any]:
    """The trainable arrays and the rest. No optimiser sees a frozen value."""

    def mask(part: Any) -> Any:
        if not isinstance(part, Network):
            return eqx.is_inexact_array(part)
        params = dict.fromkeys(part.params, True)
        return evolve(part, params=params, frozen=dict.fromkeys(part.frozen, False))

    masks = jax.tree.map(mask, model, is_leaf=lambda part: isinstance(part, Network))
    return eqx.partition(model, masks)


def predict(model: Any, xs: Array, key: PRNGKeyArray | None) -> Outputs:
    """Any model but a network is called on one example, as is usual in Equinox."""
    if isinstance(model, Network):
        return model(xs, key=key)
    if key is None or "key" not in inspect.signature(model.__call__).parameters:
        outputs = jax.vmap(lambda x: model(x))(xs)
    else:
        outputs = jax.vmap(lambda x, key: model(x, key=key))(xs, jr.split(key, len(xs)))
    return outputs.reshape(len(xs), -1)


def _loss_at(
    loss: Loss, rest: Any, params: Any, batch: Examples, key: PRNGKeyArray | None
) -> Float[Array, ""]:
    outputs = predict(eqx.combine(params, rest), batch.xs, key)  # pyright: ignore
    if loss not in (
        squared_error,
        cross_entropy,
    ):  # it may relate examples to each other
        outputs, batch = jax.tree.map(lambda a: a[: batch.count], (outputs, batch))
    return mean_loss(loss, outputs, batch)


class Objective(eqx.Module):
    rest: Any
    loss: Traced[Loss] = eqx.field(static=True)
    dtypes: tuple[Any, ...] = eqx.field(static=True)
    """Those in which the user keeps the parameters."""
    mesh: Mesh | None = eqx.field(static=True)

    @classmethod
    def of(cls, params: Any, rest: Any, loss: Loss, mesh: Mesh | None) -> Self:
        rest = widened(rest) if isinstance(rest, Network) else rest
        return cls(rest, Traced(loss, loss), dtypes_of(params), mesh)

    @property
    def is_sum(self) -> bool:
        """Whether the loss is known to be a weighted sum over the examples."""
        return self.loss.value in (squared_error, cross_entropy)

    def traced(
        self,
        params: Any,
        examples: Examples,
        sizes: Iterable[int],
        key: PRNGKeyArray | None,
        validation: Examples | None,
    ) -> Self:
        """One that is known by what the user's loss and model do on batches of `sizes`."""
        if self.is_sum and isinstance(self.rest, Network):
            return self
        arrays, others = eqx.partition(for_tracing(self), eqx.is_array)

        def uses(arrays: Self, params: Any, examples: Any, key: Any, held: Any) -> Any:
            own, results = eqx.combine(arrays, others), []
            for size in sorted({*sizes}):
                rows = jnp.zeros(divisible(size, self.mesh), int)
                batch = jax.tree.map(lambda array, rows=rows: array[rows], examples)
                batch = replace(batch, count=size)
                results.append(jax.value_and_grad(own)(widened(params), batch, key))
            return results, held and own.held_out(widened(params), held)

        jaxpr = jax.make_jaxpr(uses)(
            arrays, for_tracing(params), examples, key, validation
        )
        trace = self.is_sum, fingerprint(jaxpr)
        return replace(self, loss=Traced(self.loss.value, trace))

    def __call__(
        self, params: Any, batch: Examples, key: PRNGKeyArray | None
    ) -> Float[Array, ""]:
        at_once = Partial(partial(_loss_at, self.loss.value), self.rest)
        if not isinstance(self.rest, Network):  # it may rely on its own dtypes
            params = cast(self.dtypes, params)
        elif self.is_sum and self.mesh is None:  # a mesh cuts up the batch itself
            whole = route(self.rest.structure.blueprint)
            shape = tile_shape(whole, default_device(), batch.count)
            if shape[0] > 1:
                return mean_over_tiles(at_once, params, batch, key, shape)
        return at_once(params, batch, key)

    def held_out(self, params: Any, examples: Examples) -> Float[Array, ""]:
        """The loss without dropout, of the parameters as they would be returned."""
        stored = jax.lax.optimization_barrier(cast(self.dtypes, params))
        params = cast_like(params, stored)
        return eqx.nn.inference_mode(self, True)(params, examples, None)


def examples_of(
    model: Any,
    xs: Any,
    ys: Any,
    weights: Any = None,
    *,
    loss: Loss = squared_error,
    class_weights: Any = None,
) -> Examples:
    """Checks the data against the model and the loss."""
    xs, given, weights = read_examples(model, xs, ys, weights)
    dtype = working_dtype(model)
    if isinstance(model, Network):
        width = model.out_size
    else:
        still = eqx.nn.inference_mode(for_tracing(model))
        width = eqx.filter_eval_shape(predict, still, xs[:1], None).shape[1]
    ys = shaped_for(loss, given, width, dtype)
    is_weighted = weights is not None or class_weights is not None
    weights = example_weights(
        weights, len(xs), width if loss is squared_error else 1, dtype
    )
    if class_weights is not None:
        weights = weights * weights_by_class(class_weights, ys, width)[:, None]
    examples = Examples(xs, ys, normalised(weights).astype(dtype), len(xs))
    if loss not in (squared_error, cross_entropy):
        check_own_loss(loss, examples, width, ys.ndim > given.ndim, is_weighted)
    return examples


def require_parameters(model: Any) -> None:
    if not any(leaf.size for leaf in jax.tree.leaves(partition(model)[0])):
        raise ValueError(
            "The network has no trainable parameters. Unfreeze some; and in a module, "
            "only floating-point arrays are parameters, as in `jnp.array(1.0)`."
        )
