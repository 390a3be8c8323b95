"""Bayesian regularisation: the weight decay that makes the data most probable."""

import jax.numpy as jnp
from jaxtyping import Array

from ._least_squares import LeastSquares, Scalar


def evidence_update(
    problem: LeastSquares, gram: Array, decay: Scalar
) -> tuple[Scalar, Scalar]:
    """MacKay's estimate of the weight decay, and gamma.

    The data determine gamma = sum(e / (e + decay)) parameters, over the eigenvalues e
    of J'J, or of JJ'. The evidence peaks where the prior's variance is w'w / gamma and
    the noise's is r'r / (N - gamma); the decay is the second over the first.
    """
    spectrum, limits = jnp.maximum(jnp.linalg.eigvalsh(gram), 0), jnp.finfo(gram.dtype)
    largest = jnp.maximum(spectrum.max(), limits.eps)
    decay = jnp.where(decay > 0, decay, 1e-6 * largest)
    gamma = (spectrum / (spectrum + decay)).sum()
    noise = problem.here.error / jnp.maximum(problem.n_residuals - gamma, 1)
    estimate = noise * gamma / jnp.maximum(problem.w @ problem.w, limits.tiny)
    # An untrained network's error looks like noise. Believed at once, it would shrink
    # every weight to 0, which is a fixed point too.
    highest = jnp.minimum(2 * decay, largest / limits.eps)
    return jnp.clip(estimate, limits.eps * largest, highest), gamma
