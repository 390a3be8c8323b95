"""A network's squared error on given examples, and its linearisation.

With r the residuals and J their Jacobian, each scaled by the root of its weight's share,
the error is r'r. Half its gradient is J'r, and half its curvature about J'J.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.scipy.linalg import cho_solve
from jaxtyping import Array, Float

from ..derivatives import (
    chunk_size,
    gauss_newton,
    gauss_newton_diagonal,
    ntk,
    sum_chunks,
)
from ..network import Network
from ._examples import Examples

Vector = Float[Array, " w"]
Scalar = Float[Array, ""]


class Misfit(NamedTuple):
    error: Scalar
    """r'r: the weighted mean of the squared errors."""
    spread: Scalar
    """The square of how far `error` moves if each output changes by its own size."""
    gradient: Vector
    """J'r."""


def rescaled(examples: Examples) -> tuple[Examples, Scalar]:
    """Multiplies the weights by a factor that keeps squares of extreme targets in range.

    It is a power of two, which changes no digit, and 1 for targets of ordinary size.
    """
    dtype = examples.weights.dtype
    _, exponent = jnp.frexp(abs(examples.ys).max().astype(dtype))
    most = -jnp.finfo(dtype).minexp - 16
    exponent = jnp.where(abs(exponent) > 16, jnp.clip(-2 * exponent, -most, most), 0)
    factor = jnp.ldexp(jnp.ones((), dtype), exponent)
    return replace(examples, weights=examples.weights * factor), factor


class LeastSquares:
    """The examples are one device's, and `axes` names the mesh axes of the others."""

    def __init__(self, net: Network, examples: Examples, axes: tuple[str, ...]):
        self.net, self.xs, self.ys, self.axes = net, examples.xs, examples.ys, axes
        shares = examples.weights / (examples.count * net.out_size)
        self.shares = jnp.broadcast_to(shares, self.ys.shape)
        self.w = net.flat_params().astype(self.shares.dtype)

    def _total(self, part: Any) -> Any:
        return lax.psum(part, self.axes) if self.axes else part

    def outputs(self, w: Vector, xs: Any) -> Float[Array, "examples outputs"]:
        return self.net.with_flat_params(w)(xs)

    @cached_property
    def n_residuals(self) -> Scalar:
        return self._total(jnp.count_nonzero(self.shares)).astype(self.w.dtype)

    @cached_property
    def here(self) -> Misfit:
        return self.at(None)

    def at(self, w: Vector | None) -> Misfit:
        """The residuals are those at `w`, but J stays that of the network."""

        def chunk(rows: Array, shares: Array) -> Misfit:
            xs, ys = self.xs, self.ys
            if len(rows) < len(xs):
                xs, ys = xs[rows], ys[rows]
            own, pull_back = jax.vjp(lambda w: self.outputs(w, xs), self.w)
            errors = (own if w is None else self.outputs(w, xs)) - ys
            bars = shares * errors
            (gradient,) = pull_back(bars)
            return Misfit((bars * errors).sum(), ((bars * ys) ** 2).sum(), gradient)

        count = len(self.xs)
        size = chunk_size(count, self.net.structure.circuit.n_rows, 256)
        return self._total(sum_chunks(chunk, size, jnp.arange(count), self.shares))

    @cached_property
    def curvature(self) -> Float[Array, "w w"]:
        return self._total(gauss_newton(self.net, self.xs, self.shares))


Solve = Callable[[Vector | None, Misfit, Vector], Vector]
"""Takes a point (`None` for the network's own), its misfit and a vector b, and gives
the step -(J'J + diag(ridge))^-1 (J'r + b). It is NaN if the matrix is singular."""


def _solver(matrix: Array, diagonal: Array) -> Callable[[Array], Array]:
    factor = lax.linalg.cholesky(matrix + jnp.diag(diagonal), symmetrize_input=False)
    return lambda vector: cho_solve((factor, True), vector)


class ParameterSpace:
    """Solves with the Gauss-Newton matrix."""

    def __init__(self, problem: LeastSquares):
        self.gram = problem.curvature
        self.diagonal = jnp.diag(self.gram)

    def factor(self, ridge: Vector) -> Solve:
        solve = _solver(self.gram, ridge)
        return lambda w, misfit, b: -solve(misfit.gradient + b)


class ExampleSpace:
    """Solves with the tangent kernel, which has a row for each residual.

    With M = diag(ridge) and u = M^-1 b, Woodbury's identity turns the step into
    -u - M^-1 J' (J M^-1 J' + I)^-1 (r - J u).
    """

    def __init__(self, problem: LeastSquares, is_uniform: bool):
        self.problem, self.is_uniform = problem, is_uniform
        self.roots = jnp.sqrt(problem.shares)
        self.gram = self._kernel(None)
        self.diagonal = gauss_newton_diagonal(problem.net, problem.xs, problem.shares)
        self.residuals, self.push = jax.linearize(self._residuals, problem.w)
        self.pull_back = jax.linear_transpose(self.push, problem.w)

    def _residuals(self, w: Vector) -> Float[Array, " residuals"]:
        problem = self.problem
        return (self.roots * (problem.outputs(w, problem.xs) - problem.ys)).ravel()

    def _kernel(self, weights: Vector | None) -> Float[Array, "residuals residuals"]:
        roots = self.roots.ravel()
        kernel = ntk(self.problem.net, self.problem.xs, weights=weights)
        return roots[:, None] * kernel.reshape(len(roots), -1) * roots[None]

    def factor(self, ridge: Vector) -> Solve:
        kernel = self.gram / ridge[0] if self.is_uniform else self._kernel(1 / ridge)
        solve = _solver(kernel, jnp.ones_like(self.residuals))

        def step(w: Vector | None, misfit: Misfit, b: Vector) -> Vector:
            residuals = self.residuals if w is None else self._residuals(w)
            return (
                -(b + self.pull_back(solve(residuals - self.push(b / ridge)))[0])
                / ridge
            )

        return step
