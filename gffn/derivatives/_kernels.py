"""J J' between examples, and its diagonal, without ever holding the whole Jacobian.

For a dense perceptron layer the sum over its weights is (delta . delta') (x . x').
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from ..intake import as_numbers, paired
from ..network import Network, read_outputs, require_network
from ._examples import as_examples, factor_chunk, jacobian_chunk
from ._memory import check_fits, map_chunks
from ._problem import Problem, compiled


def ntk(
    net: Network, xs: Any, other_xs: Any = None, weights: Any = None
) -> Float[Array, "examples outputs other_examples outputs"]:
    """The empirical neural tangent kernel J(xs) J(other_xs)'; by default of `xs` twice.

    `weights`, one for each parameter, gives J diag(weights) J' and takes longer.
    """
    require_network(net)
    other_xs = None if other_xs is None else as_examples(net, other_xs).array
    weights = None if weights is None else as_numbers(weights, "`weights`")
    return _ntk(net, as_examples(net, xs).array, other_xs, weights)


@compiled
def _ntk(net: Network, xs: Array, other_xs: Array | None, weights: Any) -> Array:
    problem, others = Problem(net), xs if other_xs is None else other_xs
    shape = len(xs), net.out_size, len(others), net.out_size
    alternative = "Pass fewer examples, or with few parameters use `gffn.gauss_newton`."
    check_fits(f"A kernel of shape {shape}", math.prod(shape), net.dtype, alternative)
    if weights is not None and weights.shape != (problem.width,):
        raise ValueError(
            f"`weights` must have shape {(problem.width,)}, but has {weights.shape}."
        )

    if problem.factoring.layers is not None and weights is None:
        left = problem.layer_factors(xs)
        right = left if other_xs is None else problem.layer_factors(others)
        return sum(
            jnp.tensordot(p.delta, q.delta, (2, 2)) * (p.x @ q.x.T)[:, None, :, None]
            for p, q in zip(left, right, strict=True)
        )  # pyright: ignore

    def rows(own: Array) -> Array:
        left = problem.jacobian(own)
        scaled = (
            left if weights is None else left * weights[None, None].astype(left.dtype)
        )
        if other_xs is None and len(own) == len(xs):
            return jnp.tensordot(scaled, left, (2, 2))

        def columns(others: Array) -> Array:
            return jnp.tensordot(problem.jacobian(others), scaled, (2, 2))

        return map_chunks(
            columns, jacobian_chunk(problem, len(others), 256), others
        ).transpose(2, 3, 0, 1)

    return map_chunks(rows, jacobian_chunk(problem, len(xs), 256), xs)


def _squared_error(y: Array, target: Array) -> Array:
    return (y - target.reshape(y.shape)) ** 2


def gradient_norms(
    net: Network,
    xs: Any,
    ys: Any = None,
    loss: Callable[[Array, Array], Array] = _squared_error,
) -> Float[Array, " examples"]:
    """For each example, the Euclidean norm of its gradient in the parameters.

    The gradient is that of `sum(loss(net(x), y))`, by default of the squared errors.
    Without `ys`, the result is the Frobenius norm of the example's Jacobian.
    """
    require_network(net)
    xs, rows = as_examples(net, xs)
    if ys is not None:
        (ys,) = paired(rows, "xs", ys=read_outputs(net.structure.blueprint, ys, "`ys`"))
    if ys is not None and ys.shape[:1] != xs.shape[:1]:
        raise ValueError(f"Got {len(xs):,} examples, but `ys` has shape {ys.shape}.")
    return _norms(net, xs, ys, loss)


@compiled
def _norms(net: Network, xs: Array, ys: Array | None, loss: Callable) -> Array:
    problem = Problem(net, output_dim=None if ys is None else 1)

    def total(y: Array, target: Array) -> Array:
        is_column = target.ndim == 0 and jnp.issubdtype(target.dtype, jnp.floating)
        return jnp.sum(loss(y, target[None] if is_column else target))

    def squares(xs: Array, ys: Array | None) -> Array:
        seed = (
            None if ys is None else lambda y: jax.vmap(jax.grad(total))(y, ys)[:, None]
        )
        if problem.factoring.layers is None:
            return (problem.jacobian(xs, seed) ** 2).sum((1, 2))
        factors = problem.layer_factors(xs, seed)
        return sum((delta**2).sum((1, 2)) * (x**2).sum(1) for delta, x in factors)  # pyright: ignore

    chunk = jacobian_chunk if problem.factoring.layers is None else factor_chunk
    return jnp.sqrt(map_chunks(squares, chunk(problem, len(xs)), xs, ys))
