"""One Levenberg-Marquardt step: raises the damping until the objective falls."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Int

from ._least_squares import ExampleSpace, LeastSquares, ParameterSpace, Scalar, Vector
from ._result import Stop
from ._trainer import select

_MOST_MOVES = 4
_LONGEST_CORRECTION = 0.75
"""Relative to the step. A longer one is no small term of a series, and is left out."""


class Trial(NamedTuple):
    w: Vector
    error: Scalar
    gain: Scalar
    """The fall of the objective."""
    promise: Scalar
    """The fall that the linearisation predicts."""


class Outcome(NamedTuple):
    w: Vector
    error: Scalar
    damping: Scalar
    stop: Int[Array, ""]


def _try(
    problem: LeastSquares,
    space: ParameterSpace | ExampleSpace,
    decay: Scalar,
    damping: Vector,
) -> Trial:
    """Minimises |r(w + v)|^2 + decay |w + v|^2 + v' diag(damping) v.

    The first move is the classical step. Each further one repeats it from the residuals
    that were really reached, with the same factors. That bends the step along a curved
    valley, as geodesic acceleration does, for a few sweeps and no more curvature.
    """
    start, here, solve = problem.w, problem.here, space.factor(damping + decay)
    first = solve(None, here, decay * start)
    promise = first @ (damping * first - here.gradient - decay * start)
    longest = _LONGEST_CORRECTION**2 * (damping @ first**2)

    def move(loop: tuple[Trial, Vector, Array]) -> tuple[Trial, Vector, Array]:
        best, v, moves_left = loop
        w = start + v
        there = problem.at(w)
        gain = here.error - there.error - decay * ((w - start) @ (w + start))
        correction = solve(w, there, decay * w + damping * v)
        is_better = gain > best.gain
        goes_on = is_better & (damping @ correction**2 <= longest)
        best = select(is_better, Trial(w, there.error, gain, promise), best)
        return best, v + correction, jnp.where(goes_on, moves_left - 1, 0)

    none = Trial(start, here.error, jnp.full_like(promise, -jnp.inf), promise)
    moves = jnp.where(jnp.isfinite(promise), _MOST_MOVES, 0)
    return lax.while_loop(lambda loop: loop[2] > 0, move, (none, first, moves))[0]


def search(
    problem: LeastSquares,
    space: ParameterSpace | ExampleSpace,
    decay: Scalar,
    scale: Vector,
    damping: Scalar,
    tolerance: float,
) -> Outcome:
    start, here, diagonal = problem.w, problem.here, space.diagonal + decay
    eps, tiny = jnp.finfo(start.dtype).eps, jnp.finfo(start.dtype).tiny
    objective, slope = (
        here.error + decay * (start @ start),
        here.gradient + decay * start,
    )
    is_finite = jnp.isfinite(objective + diagonal.sum() + slope.sum())
    # A smaller fall is lost in the rounding of the outputs and of the sum.
    noise = jnp.maximum(4 * eps * (objective + here.spread**0.5), tolerance * objective)
    # Less damping than this changes no entry of the matrix.
    ratios = diagonal / scale
    least = jnp.maximum(eps * ratios.min(where=ratios > 0, initial=ratios.max()), tiny)
    first = jnp.maximum(damping, least)

    def is_blind(trial: Trial) -> Bool[Array, ""]:
        return abs(trial.promise) <= noise

    # NaN, from a singular matrix or a wild step, passes no test and so is rejected.
    def is_rejected(loop: tuple[Trial, Scalar, Scalar]) -> Bool[Array, ""]:
        trial, damping, growth = loop
        is_done = (trial.gain > 0) | is_blind(trial)
        return is_finite & ~is_done & jnp.isfinite(damping * growth)

    def again(loop: tuple[Trial, Scalar, Scalar]) -> tuple[Trial, Scalar, Scalar]:
        _, damping, growth = loop
        damping = damping * growth
        return _try(problem, space, decay, damping * scale), damping, 2 * growth

    nan, one = jnp.full_like(first, jnp.nan), jnp.ones_like(first)
    untried = Trial(start, here.error, nan, nan)
    trial, damping, _ = lax.while_loop(is_rejected, again, (untried, first, one))
    w, error = select(trial.gain > 0, trial[:2], untried[:2])

    # Nielsen's rule: the better the prediction, the less damping next time. A step too
    # short to judge may only be overdamped, so the run ends once less damping is of no
    # use: it has just failed, or there is none left.
    factor = jnp.clip(1 - (2 * trial.gain / trial.promise - 1) ** 3, 1 / 5, 2)
    factor = jnp.where(is_blind(trial), 1 / 10, factor)
    is_over = jnp.where(
        is_blind(trial), (damping > first) | (damping <= least), ~(trial.gain > 0)
    )
    # At a minimum, no one parameter promises a fall either.
    least_fall = jnp.maximum(100 * noise, eps**0.5 * objective)
    is_flat = abs(slope) <= diagonal**0.5 * least_fall**0.5
    stop = jnp.select(
        [~is_finite, ~is_over, is_flat.all()],
        [Stop.NOT_FINITE, Stop.RUNNING, Stop.CONVERGED],
        Stop.STALLED,
    )
    return Outcome(w, error, jnp.where(is_over, first, damping * factor), stop)
