"""Trains some members of a population at once, as `vmap` of the training of one.

Each has its own optimiser state, norms, best epoch and reason to stop.
"""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import equinox as eqx
import jax
import numpy as np
from jaxtyping import PRNGKeyArray

from ..population import Population
from ._batches import Batches
from ._examples import Examples
from ._job import Job
from ._objective import partition
from ._optax import OptaxTrainer
from ._precision import dtypes_of, widened
from ._programs import call
from ._protocol import protocol_of
from ._result import FitResult, History, Stop
from ._resume import next_key, optax_end, optax_start
from ._rounds import ROUND_SECONDS, one_round
from ._task import Task
from ._trainer import Carry, Snapshot, select

_MOST_EPOCHS = 16
"""In a round. Under `vmap`, each epoch copies the round's log."""


class Own[Value](eqx.Module):
    """Marks a tree whose arrays have an axis over the members."""

    value: Value


def _is_own(part: object) -> bool:
    return isinstance(part, Own)


def _mapped(function: Callable, *arguments: Any) -> Any:
    parts, structure = jax.tree.flatten(arguments, _is_own)

    def one(own: list[Any]) -> Any:
        rest = iter(own)
        return function(
            *structure.unflatten(next(rest) if _is_own(p) else p for p in parts)
        )

    return jax.vmap(one)([part.value for part in parts if _is_own(part)])


def _for_each(function: Callable, *arguments: Any) -> Any:
    """Runs a function for one member, compiled and mapped over whatever is `Own`."""
    return call(_mapped, function, *arguments)


def _joined(examples: Sequence[Examples]) -> Any:
    """One set if the members share it."""
    if all(own is examples[0] for own in examples):
        return jax.device_put(examples[0])
    return Own(jax.device_put(jax.tree.map(lambda *own: np.stack(own), *examples)))


def _end(protocol: Any, carry: Carry, is_kept: Any, dtypes: tuple) -> Snapshot:
    return optax_end(protocol, select(is_kept, carry.kept, carry.current), dtypes)


@dataclass
class StackJob:
    job: Job
    optimizer: Any
    batch_size: int | None
    key: PRNGKeyArray | None
    on_epochs: Callable[[int], object]
    """Hears how many more epochs have been run, added up over the members."""

    def __call__(
        self,
        stack: Population,
        data: Sequence[tuple[Task, Examples | None]],
        state: Any,
    ) -> FitResult:
        """The result's network and state are stacked, and the rest are lists."""
        (params, rest), (task, held_out) = partition(stack), data[0]
        outline, one_rest = jax.tree.map(lambda a: np.asarray(a)[0], (params, rest))
        protocol = protocol_of(self.optimizer, widened(outline), False)
        key = next_key(self.key, params, state)
        batches = Batches(task.examples.count, self.batch_size, None, key)
        objective = self.job.objective(task, None, one_rest, dtypes_of(params))
        sizes = (*batches.sizes, 1) if protocol.is_per_example else batches.sizes
        objective = objective.traced(outline, task.examples, sizes, None, held_out)
        trainer = OptaxTrainer(
            objective=replace(objective, rest=Own(rest)),
            protocol=protocol,
            examples=_joined([own.examples for own, _ in data]),
            sizes=batches.sizes,
            n_batches=len(batches),
            is_validated=held_out is not None,
            n_steps=jax.device_put(np.int32(len(batches))),
            dropout_key=None,
        )
        validation = held_out and _joined([own for _, own in data if own])
        start = _for_each(optax_start, protocol, Own(params), Own(state))
        zeros = np.zeros(len(data), np.int32)
        worst = np.full(len(data), np.inf, jax.dtypes.canonicalize_dtype(float))
        carry = jax.device_put(Carry(start, start, worst, zeros, zeros, zeros))
        carry, log, stops = self._run(trainer, validation, carry, batches)

        is_kept = (stops == Stop.NOT_FINITE) | (held_out is not None)
        end = _for_each(_end, protocol, Own(carry), Own(is_kept), objective.dtypes)
        histories = [
            History(own[:count, 0], own[:count, 1], {}, best)
            if held_out
            else History(own[:count, 0])
            for own, count, best in zip(
                log, carry.epoch.tolist(), carry.best_epoch.tolist(), strict=True
            )
        ]
        own: Any = histories, end.state, [*map(Stop, stops.tolist())]
        return FitResult(end.params, *own)

    def _run(
        self, trainer: OptaxTrainer, validation: Any, carry: Carry, batches: Batches
    ) -> tuple[Carry, np.ndarray, np.ndarray]:
        epochs, patience, _ = self.job.limits
        patience, n_members = min(patience or epochs + 1, 2**31 - 1), len(carry.stop)

        def advance(trainer: OptaxTrainer, count: int) -> tuple[Carry, np.ndarray]:
            inputs = (
                batches.orders(count)[:_MOST_EPOCHS],
                np.array([count, patience], np.int32),
            )
            after, log = _for_each(one_round, trainer, validation, Own(carry), *inputs)
            return after, np.asarray(log)

        logs = [np.zeros((n_members, 0, 1 + (validation is not None)))]
        left, count, why = epochs, 1, Stop.EPOCHS
        try:
            while left and (np.asarray(carry.stop) == Stop.RUNNING).any():
                clock = time.perf_counter()
                after, log = advance(trainer, count)
                # Ctrl-C may come at any point. It leaves `logs` no shorter than `carry`.
                logs.append(log[:, :count])
                carry, left = after, left - count
                self.on_epochs(count * n_members)
                count = int(count * ROUND_SECONDS / (time.perf_counter() - clock))
                count = min(max(count, 1), log.shape[1], left)
        except KeyboardInterrupt:
            why = Stop.INTERRUPTED
        stops = np.array(carry.stop)
        is_running, probe = stops == Stop.RUNNING, trainer.probe()
        if epochs and why is Stop.EPOCHS and validation is None and probe is not None:
            # No loss has yet been taken at the parameters that the last step gave.
            stops[is_running & ~np.isfinite(advance(probe, 1)[1][:, 0, 0])] = (
                Stop.NOT_FINITE
            )
        return (
            carry,
            np.concatenate(logs, 1),
            np.where(stops == Stop.RUNNING, why, stops),
        )
