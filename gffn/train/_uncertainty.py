"""Standard errors and prediction intervals, from the Gauss-Newton matrix."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Float
lazy from scipy.special import stdtrit

from ..derivatives import chunk_size, exact_products, jacobian, map_chunks
from ..intake import as_floats
from ..network import Network, require_network
from ..neurons import AbstractCopyable
from ._examples import Examples, inputs, working_dtype
from ._least_squares import LeastSquares, Scalar, Vector, rescaled
from ._mesh import as_mesh, on_each_device, on_host, place
from ._objective import require_parameters
from ._precision import doubled
from ._programs import call
from ._task import examples_of
from ._units import Units

Predictions = Float[Array, "examples outputs"]


class Uncertainty(AbstractCopyable):
    """The result of `uncertainty`. Parameters are in the order of `net.flat_params()`."""

    net: Network
    standard_errors: Vector
    """Infinite for a parameter that the data do not determine."""
    noise: Scalar
    """The standard deviation of an observation of average weight."""
    degrees_of_freedom: Scalar
    """The number of residuals, less that of the parameters that they determine."""
    root: Float[np.ndarray, "w w"]
    """Its product with its own transpose is the covariance. It is in float64."""

    @property
    def covariance(self) -> Float[Array, "w w"]:
        """That of the parameters."""
        return jnp.asarray(self.root @ self.root.T, self.noise.dtype)

    def interval(
        self, xs: Any, level: float = 0.95, *, noise: bool = True
    ) -> tuple[Predictions, Predictions]:
        """The lower and upper bounds that hold a new observation with probability `level`.

        With `noise=False` they hold the true function: a confidence interval.
        """
        if not 0 < level < 1:
            raise ValueError(f"`level` must lie between 0 and 1, but got {level!r}.")
        student = float(stdtrit(float(self.degrees_of_freedom), (1 + level) / 2))
        with jax.enable_x64(True):
            net = doubled(self.net)
            spread = np.float64(self.noise) * noise
            bounds = call(
                _bounds, net, self.root, inputs(net, xs), spread, np.float64(student)
            )
            return bounds[0].astype(self.noise.dtype), bounds[1].astype(
                self.noise.dtype
            )


@exact_products
def _bounds(
    net: Network, root: Array, xs: Array, noise: Scalar, student: Scalar
) -> tuple[Predictions, Predictions]:
    size = chunk_size(len(xs), net.out_size * len(root), 64)
    variance = map_chunks(
        lambda xs: ((jacobian(net, xs) @ root) ** 2).sum(-1), size, xs
    )
    centre, half = net(xs), student * jnp.sqrt(variance + noise**2)
    return centre - half, centre + half


def uncertainty(
    net: Network,
    xs: Any,
    ys: Any,
    weights: Any = None,
    *,
    weight_decay: Any = 0.0,
    mesh: Mesh | None = None,
) -> Uncertainty:
    """How well the data determine a network that was fitted to them by least squares.

    The network is linearised in its parameters, and the noise is taken as independent
    and Gaussian, with variance inverse to `weights`. The covariance is then the noise's
    variance times (J'J + decay)^-1. That is worked out in float64, whatever the network's
    dtype.

    **Arguments:** those of the fit. After Bayesian regularisation, `weight_decay` is
    `result.state.weight_decay`.

    **Returns:** a record with `standard_errors`, `covariance` and `interval(xs)`.
    """
    require_network(net)
    require_parameters(net)
    mesh = as_mesh(mesh, net)
    decay = as_floats(weight_decay, "`weight_decay`", np.float64)
    if decay.shape or not 0 <= decay < np.inf:
        raise ValueError(
            f"`weight_decay` must be one finite number from 0 up, but got {weight_decay!r}."
        )
    with jax.enable_x64(True):
        wide = doubled(net)
        examples = examples_of(wide, xs, ys, weights).spread(mesh)
        shared = place((wide, decay if decay else None), mesh)
        errors, noise, freedom, root = call(
            _uncertainty, mesh, working_dtype(net), *shared, examples
        )
        result = Uncertainty(place(net, mesh), errors, noise, freedom, on_host(root))
    if not np.isfinite(freedom := float(result.degrees_of_freedom)):
        raise ValueError("The network or its Jacobian is not finite on these examples.")
    if freedom < 0.5:
        raise ValueError(
            "The network can pass through every example, which leaves nothing to estimate "
            "the noise from. Use more examples, or fit with weight decay and pass it here."
        )
    return result


@exact_products
def _uncertainty(
    mesh: Mesh | None,
    dtype: np.dtype,
    net: Network,
    decay: Scalar | None,
    examples: Examples,
) -> tuple[Array, ...]:
    """The last four fields of an `Uncertainty`, for a network that is kept in `dtype`."""
    (examples, factor), w = rescaled(examples), net.flat_params()
    # The penalty is on the raw weights, and with it no direction is lost.
    units = Units(net, examples) if decay is None else None
    if units is not None:
        w, examples = units.standard(w), units.examples(examples)
    shared = net.with_flat_params(w)
    matrix, error, count = on_each_device(_sums, mesh)(shared, examples)
    ridge = 0 if decay is None else decay * factor
    matrix += ridge * jnp.eye(len(w))
    # With a unit diagonal, what counts as singular does not depend on the units.
    scale = jnp.sqrt(jnp.where(jnp.diag(matrix) > 0, jnp.diag(matrix), 1))[:, None]
    values, vectors = jnp.linalg.eigh(matrix / scale / scale.T)
    # A direction lost in rounding, that of the matrix or of the data, gets the least
    # curvature that could hide there: a prediction that depends on it is very uncertain,
    # and no other is affected.
    rounding = max(4 * np.finfo(float).eps, float(np.finfo(dtype).eps) ** 2)
    floor = rounding * jnp.maximum(values[-1], 1)
    is_lost = (values <= floor) & (decay is None)
    root = vectors / scale / jnp.sqrt(jnp.maximum(values, floor))[None]
    determined = jnp.where(is_lost, 0, 1 - ridge * (root**2).sum(0))
    freedom = count - jnp.clip(determined, 0, 1).sum()
    if units is not None:
        root = jax.vmap(jax.linearize(units.raw, w)[1], 1, 1)(root)
    variance, inverse = error / freedom, (root**2).sum(1)
    is_free = (root**2).sum(1, where=is_lost[None]) > inverse / 2
    errors = jnp.where(is_free, jnp.inf, jnp.sqrt(variance * inverse))
    found = errors, jnp.sqrt(variance * count / factor), freedom
    return *(own.astype(dtype) for own in found), root * jnp.sqrt(variance)


def _sums(net: Network, examples: Examples, axes: tuple[str, ...]) -> tuple[Array, ...]:
    problem = LeastSquares(net, examples, axes)
    return problem.curvature, problem.here.error, problem.n_residuals
