"""The built-in losses, and how any loss is weighted and averaged over a batch."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.extend.core import Jaxpr, jaxprs_in_params
from jaxtyping import Array, Float, Shaped

from ..intake import is_traced
from ._examples import Examples

type Outputs = Float[Array, "examples outputs"]
type Loss = Callable[..., Any]


def repeated(rows: Any, width: int) -> Any:
    """What was given for one head, for all. A single column is left to broadcast."""
    if rows.shape[1] in (1, width):
        return rows
    return (jnp if is_traced(rows) else np).tile(rows, (1, width // rows.shape[1]))


def squared_error(outputs: Outputs, ys: Float[Array, "examples _"]) -> Outputs:
    return (outputs - repeated(ys, outputs.shape[1])) ** 2


def binary_cross_entropy(logits: Outputs, ys: Float[Array, "examples _"]) -> Outputs:
    ys = jnp.broadcast_to(repeated(ys, logits.shape[1]), logits.shape)
    return optax.sigmoid_binary_cross_entropy(logits, ys)


@dataclass(frozen=True)
class CrossEntropy:
    """A softmax over each run of `n_classes` logits."""

    n_classes: int

    def __call__(
        self, logits: Outputs, ys: Shaped[Array, "examples ..."]
    ) -> Float[Array, "examples heads"]:
        logits = logits.reshape(len(logits), -1, self.n_classes)
        if ys.ndim == 1:
            labels = jnp.broadcast_to(ys[:, None], logits.shape[:2])
            return optax.softmax_cross_entropy_with_integer_labels(logits, labels)
        ys = jnp.broadcast_to(ys.reshape(len(ys), -1, self.n_classes), logits.shape)
        return optax.softmax_cross_entropy(logits, ys)


def is_built_in(loss: Loss) -> bool:
    """Only these are known to treat each example alone."""
    return loss in (squared_error, binary_cross_entropy) or type(loss) is CrossEntropy


def as_loss(loss: str | Loss, n_classes: int) -> Loss:
    if callable(loss):
        return loss
    is_binary = n_classes == 1
    named = {
        "squared_error": squared_error,
        "cross_entropy": binary_cross_entropy if is_binary else CrossEntropy(n_classes),
        "binary_cross_entropy": binary_cross_entropy,
    }
    if loss not in named:
        raise ValueError(
            f"`loss` must be {', '.join(map(repr, named))} or a function of the outputs "
            f"and the targets, but got {loss!r}."
        )
    return named[loss]


def _takes_weights(loss: Loss) -> bool:
    weights = inspect.signature(loss).parameters.get("weights")
    return weights is not None and weights.default is weights.empty


def _terms(loss: Loss, outputs: Outputs, batch: Examples) -> tuple[Array, Any]:
    """What the loss gives, and the weights that are still to be applied to it."""
    if _takes_weights(loss):
        return jnp.asarray(loss(outputs, batch.ys, weights=batch.weights)), None
    return jnp.asarray(loss(outputs, batch.ys)), batch.weights


def mean_loss(
    loss: Loss, outputs: Outputs, batch: Examples, output_weights: Array | None
) -> Float[Array, ""]:
    """The weighted mean over the real examples and over the outputs."""
    if not is_built_in(loss):  # it may relate examples, so weights hide no filling
        outputs, batch = jax.tree.map(lambda a: a[: batch.count], (outputs, batch))
    terms, weights = _terms(loss, outputs, batch)
    if terms.ndim == 0:
        return terms
    terms = terms.reshape(len(terms), -1)
    if output_weights is not None:
        terms *= output_weights[None]
    if weights is None:
        return terms.mean()
    terms *= repeated(weights, terms.shape[1])
    return terms.sum() / (batch.count * terms.shape[1])


def _has_pairs(jaxpr: Jaxpr, count: int) -> bool:
    """Whether some array in it has an entry for each pair of examples."""
    return any(
        any(getattr(var.aval, "shape", ()).count(count) > 1 for var in equation.outvars)
        or any(_has_pairs(own, count) for own in jaxprs_in_params(equation.params))
        for equation in jaxpr.eqns
    )


def check_own_loss(
    loss: Loss, examples: Examples, width: int, was_column: bool, by_output: bool
) -> None:
    """Refuses a user's loss whose result would be silently wrong."""
    ys, count, weights = examples.ys, examples.count, examples.weights

    def trace() -> Any:
        outputs = jax.ShapeDtypeStruct((count, width), weights.dtype)
        traced = jax.make_jaxpr(lambda *pair: _terms(loss, *pair), return_shape=True)
        return traced(outputs, examples.without_inputs())

    try:
        jaxpr, (terms, unused) = trace()
        # [examples] against [examples, 1] compares every example with every other. A
        # loss that means to do so has no need of rank promotion.
        if was_column and count > 1 and _has_pairs(jaxpr, count):
            with jax.numpy_rank_promotion("raise"):
                trace()
    except (ValueError, TypeError) as error:
        raise ValueError(
            f"`loss` fails on outputs of shape [batch, {width}] and targets of shape "
            f"[{', '.join(['batch', *map(str, ys.shape[1:])])}]: {error}"
        ) from error
    rows, *columns = terms.shape or (1,)
    is_weighted = unused is not None and bool((weights != weights[0, 0]).any())
    by_output |= unused is not None and weights.shape[1] > 1
    if rows not in (count, 1):
        need = "return a value for each example, one scalar, or a row `[1, outputs]`"
    elif is_weighted and rows != count:
        need = "return a value for each example, or take a third argument `weights`"
    elif np.prod(columns) != width and by_output:
        need = f"return a column for each of the {width:,} outputs, since they are weighted"
    else:
        return
    raise ValueError(
        f"`loss` must {need}, but for {count:,} examples it returns shape {terms.shape}."
    )
