"""A model with its loss, as a function of the trainable parameters."""

import inspect
from functools import partial
from typing import Any

import equinox as eqx
import jax
import jax.random as jr
from jax.sharding import Mesh
from jax.tree_util import Partial
from jaxtyping import Array, Float, PRNGKeyArray

from ..engine import default_device, route, tile_shape
from ..network import Network
from ..neurons import evolve
from ._examples import (
    Examples,
    check_rows_align,
    example_weights,
    inputs,
    normalised,
    targets,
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
    return mean_loss(loss, outputs, batch)


class Objective(eqx.Module):
    rest: Any
    loss: Loss
    mesh: Mesh | None = eqx.field(static=True)

    def __call__(
        self, params: Any, batch: Examples, key: PRNGKeyArray | None
    ) -> Float[Array, ""]:
        at_once = Partial(partial(_loss_at, self.loss), self.rest)
        # A user's loss may relate examples to each other, and a mesh cuts up the batch.
        is_plain = self.loss in (squared_error, cross_entropy) and self.mesh is None
        if is_plain and isinstance(self.rest, Network):
            whole = route(self.rest.structure.blueprint)
            shape = tile_shape(whole, default_device(), batch.count)
            if shape[0] > 1:
                return mean_over_tiles(at_once, params, batch, key, shape)
        return at_once(params, batch, key)

    def held_out(self, params: Any, examples: Examples) -> Float[Array, ""]:
        """The loss without dropout."""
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
    check_rows_align(xs, ys)
    xs, dtype = inputs(model, xs), working_dtype(model)
    given = targets(model, ys, len(xs))
    if isinstance(model, Network):
        width = model.out_size
    else:
        still = eqx.nn.inference_mode(model)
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
