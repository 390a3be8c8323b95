"""Standard errors and prediction intervals, from the Gauss-Newton matrix."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jaxtyping import Array, Float

from ..derivatives import chunk_size, exact_products, jacobian, map_chunks
from ..network import Network
from ..neurons import AbstractCopyable, evolve
from ._examples import Examples, inputs
from ._least_squares import LeastSquares, Scalar, Vector, rescaled
from ._mesh import as_mesh, on_each_device, place
from ._objective import examples_of, require_parameters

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
    root: Float[Array, "w w"]
    """Its product with its own transpose is the covariance."""

    @property
    @exact_products
    def covariance(self) -> Float[Array, "w w"]:
        """That of the parameters."""
        return self.root @ self.root.T

    def interval(
        self, xs: Any, level: float = 0.95, *, noise: bool = True
    ) -> tuple[Predictions, Predictions]:
        """The lower and upper bounds that hold a new observation with probability `level`.

        With `noise=False` they hold the true function: a confidence interval.
        """
        from scipy.special import stdtrit

        if not 0 < level < 1:
            raise ValueError(f"`level` must lie between 0 and 1, but got {level!r}.")
        xs = inputs(self.net, xs)
        variance = _variance(self.net, self.root, xs) + noise * self.noise**2
        student = float(stdtrit(float(self.degrees_of_freedom), (1 + level) / 2))
        centre, half = self.net(xs), student * jnp.sqrt(variance)
        return centre - half, centre + half


@jax.jit
@exact_products
def _variance(net: Network, root: Array, xs: Array) -> Predictions:
    size = chunk_size(len(xs), net.out_size * len(root), 64)
    return map_chunks(lambda xs: ((jacobian(net, xs) @ root) ** 2).sum(-1), size, xs)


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
    variance times (J'J + decay)^-1.

    **Arguments:** those of the fit. After Bayesian regularisation, `weight_decay` is
    `result.state.weight_decay`.

    **Returns:** a record with `standard_errors`, `covariance` and `interval(xs)`.
    """
    if not isinstance(net, Network):
        raise TypeError(
            f"Pass a `Network`, such as `result.net`, not a {type(net).__name__}."
        )
    require_parameters(net)
    mesh = as_mesh(mesh, net)
    examples = examples_of(net, xs, ys, weights).padded(mesh)
    result = _uncertainty(
        mesh, place((net, weight_decay), mesh), place(examples, mesh, split=True)
    )
    if not jnp.isfinite(result.degrees_of_freedom):
        raise ValueError("The network or its Jacobian is not finite on these examples.")
    if result.degrees_of_freedom < 0.5:
        raise ValueError(
            "The network can pass through every example, which leaves nothing to estimate "
            "the noise from. Use more examples, or fit with weight decay and pass it here."
        )
    return result


@partial(jax.jit, static_argnums=0)
@exact_products
def _uncertainty(mesh: Mesh | None, shared: Any, examples: Examples) -> Uncertainty:
    (net, decay), (examples, factor) = shared, rescaled(examples)
    found = on_each_device(_local_uncertainty, mesh)((net, decay * factor), examples)
    return evolve(found, noise=found.noise / jnp.sqrt(factor))


def _local_uncertainty(
    shared: tuple[Network, Scalar], examples: Examples, axes: tuple[str, ...]
) -> Uncertainty:
    problem = LeastSquares(shared[0], examples, axes)
    size, dtype = len(problem.w), problem.w.dtype
    decay = jnp.asarray(shared[1], dtype)
    matrix = problem.curvature + decay * jnp.eye(size, dtype=dtype)
    # With a unit diagonal, what counts as singular does not depend on the units.
    scale = jnp.sqrt(jnp.where(jnp.diag(matrix) > 0, jnp.diag(matrix), 1))[:, None]
    values, vectors = jnp.linalg.eigh(matrix / scale / scale.T)
    # A direction lost in rounding gets the least curvature that could hide there: a
    # prediction that depends on it is very uncertain, and no other is affected.
    floor = 4 * jnp.finfo(dtype).eps * jnp.maximum(values[-1], 1)
    is_lost = values <= floor
    root = vectors / scale / jnp.sqrt(jnp.maximum(values, floor))[None]
    squares = root**2
    determined = jnp.where(is_lost & (decay == 0), 0, 1 - decay * squares.sum(0))
    freedom = problem.n_residuals - jnp.clip(determined, 0, 1).sum()
    variance, inverse = problem.here.error / freedom, squares.sum(1)
    is_free = (decay == 0) & (squares.sum(1, where=is_lost[None]) > inverse / 2)
    return Uncertainty(
        net=problem.net,
        standard_errors=jnp.where(is_free, jnp.inf, jnp.sqrt(variance * inverse)),
        noise=jnp.sqrt(variance * problem.n_residuals),
        degrees_of_freedom=freedom,
        root=root * jnp.sqrt(variance),
    )
