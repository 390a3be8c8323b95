"""Sets up a trainer for `fit`'s checked arguments, and runs the loop."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import equinox as eqx
import jax
import numpy as np
from jax.sharding import Mesh
from jaxtyping import PRNGKeyArray

from ..network import Network, is_by_node, statistics_of
from ._batches import Batches
from ._examples import Examples, working_dtype
from ._levenberg_marquardt import LevenbergMarquardt, LevenbergMarquardtTrainer
from ._loop import Data, Limits, run
from ._mesh import place
from ._objective import (
    Objective,
    Penalty,
    Terms,
    normalises,
    partition,
    with_statistics,
)
from ._optax import OptaxTrainer
from ._precision import cast, cast_like, doubled, dtypes_of, widened
from ._programs import Traced
from ._protocol import protocol_of
from ._result import FitResult
from ._resume import checked, next_key, optax_end, optax_start
from ._scores import Watch
from ._stand_in import StandIn
from ._task import Task
from ._trainer import Snapshot
from ._units import needs_double


@dataclass(frozen=True)
class Job:
    model: Any
    read: Callable[[Any], tuple[Task, Examples | None]]
    """Gives the task and the validation data, in the precision of a model."""
    state: Any
    mesh: Mesh | None
    limits: Limits
    watch: Watch

    def objective(
        self, task: Task, penalty: Penalty | None, rest: Any, dtypes: tuple[Any, ...]
    ) -> Objective:
        terms, weights = (
            Terms(task.loss, penalty),
            place(task.output_weights, self.mesh),
        )
        rest = widened(rest) if isinstance(rest, Network) else rest
        return Objective(rest, weights, Traced(terms, terms), dtypes, self.mesh)

    def by_optax(
        self,
        optimizer: Any,
        batch_size: int | None,
        penalty: Penalty | None,
        key: PRNGKeyArray | None,
    ) -> FitResult:
        (task, held_out), mesh = self.read(self.model), self.mesh
        params, rest = partition(place(self.model, mesh))
        state, examples = place(self.state, mesh), task.examples
        key = next_key(key, params, state)
        is_normalised = normalises(self.model)
        batches = Batches(examples.count, batch_size, mesh, key, is_normalised)
        key = place(_dropout_key(self.model, key), mesh)
        stand_in = None
        if penalty is None and mesh is None:
            given = Data(examples, batches, held_out)
            stand_in = StandIn.of(self.model, optimizer, state, task, given, self.watch)
        if stand_in is None:
            protocol = protocol_of(optimizer, widened(params), is_by_node(state))
        else:
            protocol, params, rest, state = stand_in.start
        objective = self.objective(task, penalty, rest, dtypes_of(params))

        if is_normalised and protocol.is_per_example:
            raise ValueError(
                "This optimiser wants each example's own gradient, which batch "
                "normalisation does not leave. Pass `eqx.nn.inference_mode(net)`."
            )
        adds_up = objective.can_split and not (
            protocol.calls_loss or protocol.is_per_example
        )
        if batches.is_whole and not adds_up:
            examples = examples.in_memory()
        if examples.is_stored:
            placed = None
        else:  # each device draws its share of a mini-batch from its own copy of the data
            placed = (
                examples.spread(mesh) if batches.is_whole else place(examples, mesh)
            )
        objective = objective.traced(
            params,
            placed or examples.take(np.arange(1)),
            (*batches.sizes, 1) if protocol.is_per_example else batches.sizes,
            key,
            None if held_out is None or held_out.is_stored else held_out,
        )
        trainer = OptaxTrainer(
            objective=objective,
            protocol=protocol,
            examples=placed,
            sizes=batches.sizes,
            n_batches=len(batches),
            is_validated=held_out is not None,
            n_steps=place(np.int32(len(batches)), mesh),
            dropout_key=key,
        )

        def finish(end: Snapshot) -> tuple[Any, Any]:
            params, state, _ = optax_end(protocol, end, objective.dtypes)
            if stand_in is not None:
                return stand_in.finish(params, state)
            return with_statistics(eqx.combine(params, rest), end.statistics), state

        start = optax_start(protocol, params, state)
        data = Data(examples, batches, held_out)
        if is_normalised:
            start = start._replace(statistics=statistics_of(objective.rest))
        return run(trainer, start, finish, data, self.limits, self.watch)

    def by_levenberg_marquardt(self, optimizer: LevenbergMarquardt) -> FitResult:
        net, fresh = place((self.model, optimizer.init(self.model)), self.mesh)
        (params, rest), (task, held_out) = partition(net), self.read(net)
        state = checked(place(self.state, self.mesh), fresh)
        dtypes, examples = dtypes_of(params), task.least_squares(net.out_size)
        is_doubled = working_dtype(net) == np.float32 and needs_double(
            examples, optimizer.bayesian
        )

        def finish(end: Snapshot) -> tuple[Any, Any]:
            return eqx.combine(cast(dtypes, end.params), rest), cast_like(
                fresh, end.state
            )

        with jax.enable_x64(is_doubled or jax.config.values["jax_enable_x64"]):
            net, state = doubled((net, state)) if is_doubled else (widened(net), state)
            if is_doubled:
                task, held_out = self.read(net)
                examples = task.least_squares(net.out_size)
            params, fixed = partition(net)
            objective = self.objective(task, None, fixed, dtypes)
            trainer = LevenbergMarquardtTrainer(
                objective, optimizer, examples.spread(self.mesh)
            )
            batches = Batches(examples.count, None, self.mesh, None)
            data = Data(replace(task.examples, xs=examples.xs), batches, held_out)
            start = Snapshot(params, state)
            return run(trainer, start, finish, data, self.limits, self.watch)


def _dropout_key(model: Any, key: PRNGKeyArray | None) -> PRNGKeyArray | None:
    if not isinstance(model, Network):
        return key
    if not model.dropout_rates().any():
        return None
    if key is None:
        raise ValueError("The network has dropout, so `fit` needs a `key`.")
    return key
