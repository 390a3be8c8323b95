"""The Levenberg-Marquardt optimiser: its settings, its state and its step."""

from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh
from jaxtyping import Array, Int

from ..derivatives import exact_products
from ..network import Network
from ..neurons import evolve
from ._evidence import evidence_update
from ._examples import Examples, working_dtype
from ._least_squares import (
    ExampleSpace,
    LeastSquares,
    ParameterSpace,
    Scalar,
    Vector,
    rescaled,
)
from ._mesh import as_mesh, on_each_device, place
from ._objective import Objective, partition
from ._precision import cast_like, widened
from ._programs import call
from ._result import Stop
from ._search import search
from ._task import examples_of
from ._trainer import AbstractTrainer, Epoch, Snapshot
from ._units import Units


class LevenbergMarquardtState(NamedTuple):
    loss: Scalar
    """The weighted mean squared error after the last step, without the decay term."""
    stop: Int[Array, ""]
    """A `Stop`, which is `Stop.RUNNING` while further steps are of use."""
    steps: Int[Array, ""]
    damping: Scalar
    weight_decay: Scalar
    """That of the last step; under Bayesian regularisation, the estimate."""
    effective_parameters: Scalar
    """How many parameters the data determine; NaN without Bayesian regularisation."""
    curvature: Network
    """Each parameter's largest so far, as a network so that `carry_state` follows it."""


@dataclass(frozen=True, kw_only=True)
class LevenbergMarquardt:
    """Minimises `mean(weights * (net(xs) - ys)**2) + weight_decay * sum(w**2)`.

    Pass it to `fit`, where an epoch is one step on all the data, or call `init` and
    `step`. Dropout stays off.

    **Arguments:**

    - `weight_decay`: the penalty's factor; with `bayesian`, its first value.
    - `bayesian`: re-estimates the weight decay before each step, by MacKay's evidence.
    - `target_loss`: stops once the mean squared error is this low.
    - `tolerance`: stops once no step promises this fraction of the objective. At 0 it
      goes on until the fall is lost in rounding.
    - `damping`: the first damping, relative to the largest scaled curvature.
    - `scaling`: how the damping is shared among the parameters. `"none"` is equally;
      `"curvature"` by the largest curvature so far, as in MINPACK; `"balanced"` by its
      root, over the parameter's magnitude where that is above 1. `"auto"` is `"none"`
      with fewer residuals than parameters, and otherwise `"balanced"`.
    - `space`: solves a system with a row for each of the `"parameters"`, or for each
      output of the `"examples"`. `"auto"` takes the smaller.

    >>> import gffn
    >>> xs = jnp.linspace(-1, 1, 20)
    >>> net, optimizer = gffn.mlp([1, 4, 1], key=jax.random.key(0)), LevenbergMarquardt()
    >>> state = optimizer.init(net)
    >>> for _ in range(30):
    ...     net, state = optimizer.step(net, state, xs, xs**2)
    >>> bool(state.loss < 1e-6)
    True
    """

    weight_decay: float = 0.0
    bayesian: bool = False
    target_loss: float = 0.0
    tolerance: float = 0.0
    damping: float = 1e-3
    scaling: Literal["auto", "balanced", "curvature", "none"] = "auto"
    space: Literal["auto", "parameters", "examples"] = "auto"

    def __post_init__(self) -> None:
        for name in ("weight_decay", "target_loss", "tolerance", "damping"):
            value = float(getattr(self, name))
            if not 0 <= value < float("inf"):
                raise ValueError(
                    f"`{name}` must be finite and at least 0, not {value}."
                )
            object.__setattr__(self, name, value)  # an array would not be hashable
        choices = {
            "scaling": ("auto", "balanced", "curvature", "none"),
            "space": ("auto", "parameters", "examples"),
        }
        for name, own in choices.items():
            if (value := getattr(self, name)) not in own:
                raise ValueError(f"`{name}` must be one of {own}, but got {value!r}.")

    def init(self, net: Network) -> LevenbergMarquardtState:
        """The state before the first step."""
        if not isinstance(net, Network):
            raise TypeError(
                f"Levenberg-Marquardt trains a `Network`, but got a {type(net).__name__}. "
                "Make the module a node of one, with `gffn.AutodiffNeuron`."
            )
        dtype = working_dtype(net)
        number, zero = partial(jnp.asarray, dtype=dtype), jnp.zeros((), jnp.int32)
        return LevenbergMarquardtState(
            loss=number(jnp.inf),
            stop=zero,
            steps=zero,
            damping=number(self.damping),
            weight_decay=number(self.weight_decay),
            effective_parameters=number(jnp.nan),
            curvature=jax.tree.map(
                lambda a: jax.device_put(np.zeros(a.shape, dtype)), partition(net)[0]
            ),
        )

    def step(
        self,
        net: Network,
        state: LevenbergMarquardtState,
        xs: Any,
        ys: Any,
        weights: Any = None,
        *,
        mesh: Mesh | None = None,
    ) -> tuple[Network, LevenbergMarquardtState]:
        """Takes one step, which never raises the objective on these examples.

        Before the first, though, an untrained network is brought to the data's scale.

        It is pure, and runs under `jit`, `vmap` and `lax.while_loop`. The arguments
        are as for `fit`.
        """
        mesh = as_mesh(mesh, net)
        examples = examples_of(net, xs, ys, weights).spread(mesh)
        net, state = place((net, state), mesh)
        return call(_step, self, mesh, net, state, examples)


@exact_products
def _step(
    optimizer: LevenbergMarquardt,
    mesh: Mesh | None,
    net: Network,
    state: LevenbergMarquardtState,
    examples: Examples,
) -> tuple[Network, LevenbergMarquardtState]:
    step = on_each_device(partial(_local_step, optimizer), mesh)
    examples, factor = rescaled(examples)
    wide, units = widened(net), Units(net, examples)
    if not units.is_of_use:
        after, state = step((wide, state, factor), examples)
        return cast_like(net, after), state

    w = wide.flat_params()
    w = lax.cond(
        units.is_odd & (state.steps == 0),
        lambda: units.start(wide, examples),
        lambda: w,
    )
    if optimizer.weight_decay or optimizer.bayesian:  # the penalty is on raw weights
        after, state = step((wide.with_flat_params(w), state, factor), examples)
        return cast_like(net, after), state

    start = units.standard(w)
    shared = wide.with_flat_params(start), state, factor
    after, state = step(shared, units.examples(examples))
    end = after.flat_params()
    has_moved = (end != start).any()
    raw = jnp.where(has_moved, units.raw(end), w)
    # Raw weights may be too coarse to hold what is left to gain.
    is_stuck = has_moved & (raw == w).all() & (state.stop == Stop.RUNNING)
    state = state._replace(stop=jnp.where(is_stuck, int(Stop.CONVERGED), state.stop))
    return cast_like(net, wide.with_flat_params(raw)), state


def _local_step(
    optimizer: LevenbergMarquardt,
    shared: tuple[Network, LevenbergMarquardtState, Scalar],
    examples: Examples,
    axes: tuple[str, ...],
) -> tuple[Network, LevenbergMarquardtState]:
    net, state, factor = shared
    last_decay = state.weight_decay * factor
    is_wide = examples.count * net.out_size < len(net.structure.flat_positions)
    # Any scaling but "none" would cost the kernel its fast form.
    automatic = "none" if is_wide else "balanced"
    scaling = automatic if optimizer.scaling == "auto" else optimizer.scaling
    if optimizer.space == "examples" or (optimizer.space == "auto" and is_wide):
        if axes:  # the examples are few, and the kernel pairs each with all
            examples = lax.all_gather(examples, axes, tiled=True)
        problem = LeastSquares(net, examples, ())
        space = ExampleSpace(problem, scaling == "none")
    else:
        problem = LeastSquares(net, examples, axes)
        space = ParameterSpace(problem)

    decay = optimizer.weight_decay * factor
    effective, is_settled = state.effective_parameters, True
    if optimizer.bayesian:
        decay, effective = evidence_update(problem, space.gram, last_decay)
        precision = max(optimizer.tolerance, jnp.finfo(decay.dtype).eps ** (1 / 3))
        is_settled = abs(decay - last_decay) <= precision * decay

    diagonal = space.diagonal + decay
    before = evolve(net, params=state.curvature.params).flat_params()
    largest = jnp.fmax(before, jnp.where(jnp.isfinite(diagonal), diagonal, 0))
    scale = _scale(scaling, largest, problem.w)
    damping = state.damping * jnp.where(state.steps == 0, (diagonal / scale).max(), 1)
    w, error, damping, stop = search(
        problem, space, decay, scale, damping, optimizer.tolerance
    )
    error, decay = error / factor, decay / factor
    has_failed = stop == Stop.NOT_FINITE
    stop = jnp.where(is_settled | has_failed, stop, Stop.RUNNING)
    if optimizer.target_loss:
        stop = jnp.where(error <= optimizer.target_loss, Stop.TARGET, stop)
    return net.with_flat_params(w), LevenbergMarquardtState(
        loss=error,
        stop=stop.astype(jnp.int32),
        steps=state.steps + ~has_failed,
        damping=jnp.where(has_failed, state.damping, damping),
        weight_decay=jnp.where(has_failed, state.weight_decay, decay),
        effective_parameters=effective,
        curvature=partition(net.with_flat_params(largest))[0],
    )


def _scale(scaling: str, curvature: Vector, w: Vector) -> Vector:
    """Damping by curvature ignores units, but lets a saturated unit's weights run away.

    Damping by 1 / w^2 stops that, but lets a peak far from 0 jump by its whole distance.
    Their geometric mean has neither fault.
    """
    if scaling == "none":
        return jnp.ones_like(w)
    curvature = jnp.where(curvature > 0, curvature, 1)
    if scaling == "curvature":
        return curvature
    return jnp.sqrt(curvature) / jnp.maximum(abs(w), 1)


class LevenbergMarquardtTrainer(AbstractTrainer):
    objective: Objective
    optimizer: LevenbergMarquardt = eqx.field(static=True)
    examples: Examples

    def epoch(self, start: Snapshot, number: Int[Array, ""], order: Array) -> Epoch:
        net, mesh = eqx.combine(start.params, self.objective.rest), self.objective.mesh
        net, state = _step(self.optimizer, mesh, net, start.state, self.examples)
        return Epoch(Snapshot(partition(net)[0], state), state.loss, state.stop)

    def params_of(self, snapshot: Snapshot) -> Network:
        return snapshot.params

    def observe(self, snapshot: Snapshot, loss: Scalar) -> Snapshot:
        return snapshot

    def probe(self) -> None:
        return None
