"""Checks users' data against a model and a loss."""

from dataclasses import replace
from typing import Any, NamedTuple

import equinox as eqx
import jax.numpy as jnp
import numpy as np

from ..intake import is_traced
from ..network import Network
from ._examples import Examples, read_examples, working_dtype
from ._losses import Loss, as_loss, check_own_loss, is_built_in, repeated
from ._objective import predict
from ._programs import for_tracing
from ._targets import Heads, check_one_reading, filled, shaped_for
from ._weights import example_weights, normalised, weights_by_output, with_class_weights


class Task(NamedTuple):
    examples: Examples
    loss: Loss
    output_weights: np.ndarray | None

    def least_squares(self, width: int) -> Examples:
        """All the inputs at once, with a target for each output and all weights in one."""
        own = self.examples.in_memory()
        ys, weights = repeated(own.ys, width), repeated(own.weights, width)
        ys = (jnp if is_traced(ys) else np).broadcast_to(ys, (own.count, width))
        if self.output_weights is not None:
            weights = weights * self.output_weights[None]
        return replace(own, ys=ys, weights=weights)


def task_of(
    model: Any,
    xs: Any,
    ys: Any,
    weights: Any = None,
    *,
    loss: str | Loss = "squared_error",
    class_weights: Any = None,
    output_weights: Any = None,
    is_held_out: bool = False,
) -> Task:
    xs, given, weights = read_examples(model, xs, ys, weights)
    dtype, heads = working_dtype(model), _heads(model, xs)
    if not is_held_out and not is_traced(given):
        check_one_reading(loss, given, heads)
    loss = as_loss(loss, heads.n_classes)
    n_terms = heads.n_terms(loss)
    widths = {n_terms, heads.size} if n_terms == heads.width else {n_terms}
    weights = example_weights(weights, len(xs), widths, dtype)
    ys = shaped_for(loss, filled(given, weights, dtype), heads, dtype)
    if class_weights is not None:
        weights = with_class_weights(weights, class_weights, loss, ys, heads)
    if by_output := output_weights is not None:
        output_weights = weights_by_output(output_weights, heads, n_terms).astype(dtype)
    weights = normalised(weights, output_weights).astype(dtype)
    examples = Examples(xs, ys, weights, len(xs))
    if not is_built_in(loss):
        check_own_loss(loss, examples, heads.width, ys.ndim > given.ndim, by_output)
    return Task(examples, loss, output_weights)


def examples_of(net: Network, xs: Any, ys: Any, weights: Any) -> Examples:
    """Those of a least-squares problem."""
    return task_of(net, xs, ys, weights).least_squares(net.out_size)


def _heads(model: Any, xs: Any) -> Heads:
    if isinstance(model, Network):
        return Heads.of(model)
    with for_tracing(eqx.nn.inference_mode(model)) as still:
        outputs = eqx.filter_eval_shape(predict, still, xs[:1], None)
    return Heads((), np.array(outputs.shape[1:]))
