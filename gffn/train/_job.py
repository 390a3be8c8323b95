"""Sets up a trainer for `fit`'s checked arguments, and runs the loop."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import equinox as eqx
import jax
import numpy as np
from jax.sharding import Mesh
from jaxtyping import PRNGKeyArray

from ..network import Network, is_by_node
from ._batches import Batches
from ._examples import Examples, working_dtype
from ._levenberg_marquardt import LevenbergMarquardt, LevenbergMarquardtTrainer
from ._loop import Limits, Snapshot, run
from ._losses import Loss
from ._mesh import place
from ._objective import Objective, partition
from ._optax import OptaxTrainer
from ._precision import cast, cast_like, doubled, dtypes_of, widened
from ._programs import Traced
from ._protocol import protocol_of
from ._result import FitResult
from ._resume import checked, next_key, optax_end, optax_start
from ._units import needs_double


@dataclass(frozen=True)
class Job:
    model: Any
    read: Callable[[Any], tuple[Examples, Examples | None]]
    """Gives the training and the validation data, in the precision of a model."""
    loss: Loss
    state: Any
    mesh: Mesh | None
    limits: Limits

    def _spread(self, examples: Examples) -> Examples:
        return place(examples.padded(self.mesh), self.mesh, split=True)

    def by_optax(
        self, optimizer: Any, batch_size: int | None, key: PRNGKeyArray | None
    ) -> FitResult:
        (examples, held_out), mesh = self.read(self.model), self.mesh
        (params, rest), state = (
            partition(place(self.model, mesh)),
            place(self.state, mesh),
        )
        key = next_key(key, params, state)
        batches = Batches(examples.count, batch_size, mesh, key)
        key = place(_dropout_key(self.model, key), mesh)
        # Each device draws its share of a mini-batch from its own copy of the data.
        examples = self._spread(examples) if batches.is_whole else place(examples, mesh)
        held_out = held_out and self._spread(held_out)

        protocol = protocol_of(optimizer, widened(params), is_by_node(state))
        sizes = (*batches.sizes, 1) if protocol.is_per_example else batches.sizes
        objective = Objective.of(params, rest, self.loss, mesh)
        shares = batches.shares.astype(examples.weights.dtype)
        trainer = OptaxTrainer(
            objective=objective.traced(params, examples, sizes, key, held_out),
            protocol=protocol,
            examples=examples,
            sizes=batches.sizes,
            is_validated=held_out is not None,
            shares=place(shares, mesh),
            n_steps=place(np.int32(len(shares)), mesh),
            dropout_key=key,
        )
        start = optax_start(protocol, params, state)
        end, history, stop = run(trainer, start, batches, held_out, self.limits)
        params, state = optax_end(protocol, end, objective.dtypes)
        return FitResult(eqx.combine(params, rest), history, state, stop)

    def by_levenberg_marquardt(self, optimizer: LevenbergMarquardt) -> FitResult:
        net, fresh = place((self.model, optimizer.init(self.model)), self.mesh)
        (params, rest), (examples, held_out) = partition(net), self.read(net)
        state = checked(place(self.state, self.mesh), fresh)
        dtypes = dtypes_of(params)
        is_doubled = working_dtype(net) == np.float32 and needs_double(
            examples, optimizer.bayesian
        )
        with jax.enable_x64(is_doubled or jax.config.values["jax_enable_x64"]):
            net, state = doubled((net, state)) if is_doubled else (widened(net), state)
            examples, held_out = self.read(net) if is_doubled else (examples, held_out)
            params, fixed = partition(net)
            objective = Objective(fixed, Traced(self.loss, None), dtypes, self.mesh)
            end, history, stop = run(
                LevenbergMarquardtTrainer(objective, optimizer, self._spread(examples)),
                Snapshot(params, state),
                Batches(examples.count, None, self.mesh, None),
                held_out and self._spread(held_out),
                self.limits,
            )
            params, state = cast(dtypes, end.params), cast_like(fresh, end.state)
        return FitResult(eqx.combine(params, rest), history, state, stop)


def _dropout_key(model: Any, key: PRNGKeyArray | None) -> PRNGKeyArray | None:
    if not isinstance(model, Network):
        return key
    if not model.dropout_rates().any():
        return None
    if key is None:
        raise ValueError("The network has dropout, so `fit` needs a `key`.")
    return key
