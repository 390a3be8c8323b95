"""Runs many epochs in each call of a jitted loop."""

import time
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from ._batches import Batches
from ._examples import Examples
from ._mesh import constrain, place
from ._programs import compile_for
from ._result import Stop
from ._trainer import AbstractTrainer, Carry, Scalar, Snapshot, judged

ROUND_SECONDS = 0.25
"""Long enough to hide the trip to the host, and short enough for Ctrl-C and the bar."""


def one_round(
    trainer: AbstractTrainer,
    validation: Examples | None,
    carry: Carry,
    orders: Int[Array, "epochs batches batch"],
    bounds: Int[Array, "2"],
) -> tuple[Carry, Float[Array, "epochs losses"]]:
    """The number of epochs and the patience are traced, so that neither recompiles."""
    first, (count, patience), dtype = carry.epoch, bounds, carry.best.dtype

    def held_out(snapshot: Snapshot, examples: Examples) -> Scalar:
        loss = trainer.objective.at(snapshot.statistics).held_out(
            trainer.params_of(snapshot), examples
        )
        return loss.astype(dtype)

    if validation is not None:  # the start is the first candidate

        def at_start() -> Scalar:
            return jnp.fmin(held_out(carry.current, validation), carry.best)

        carry = carry._replace(best=lax.cond(first == 0, at_start, lambda: carry.best))

    def one(loop: tuple[Carry, Array]) -> tuple[Carry, Array]:
        carry, log = loop
        epoch = trainer.epoch(carry.current, carry.epoch, orders[carry.epoch - first])
        score = None if validation is None else held_out(epoch.end, validation)
        losses = [own.astype(dtype) for own in (epoch.loss, score) if own is not None]
        log = log.at[carry.epoch - first].set(jnp.stack(losses))
        return judged(trainer, carry, epoch, score, score, patience), log

    def goes_on(loop: tuple[Carry, Array]) -> Array:
        return (loop[0].epoch - first < count) & (loop[0].stop == Stop.RUNNING)

    log = jnp.zeros((len(orders), 1 + (validation is not None)), dtype)
    return constrain(lax.while_loop(goes_on, one, (carry, log)), trainer.objective.mesh)


class Rounds:
    """For data on the device, when nothing in Python needs to see each epoch."""

    def __init__(
        self,
        trainer: AbstractTrainer,
        batches: Batches,
        validation: Examples | None,
        patience: int,
    ):
        self.trainer, self.batches, self.patience = trainer, batches, patience
        self.validation = validation and validation.spread(trainer.objective.mesh)
        self.program, self.count = None, 1

    def _inputs(self, count: int) -> tuple[Array, Array]:
        bounds = np.array([count, self.patience], np.int32)
        return place((self.batches.orders(count), bounds), self.trainer.objective.mesh)

    def _program(self, carry: Carry) -> Callable:
        arguments = self.trainer, self.validation, carry
        self.program = self.program or compile_for(
            one_round, *arguments, *self._inputs(0)
        )
        return self.program

    def advance(self, carry: Carry, most: int) -> tuple[Carry, np.ndarray]:
        program, mesh = self._program(carry), self.trainer.objective.mesh
        clock, count = time.perf_counter(), min(self.count, most)
        after, log = program(self.trainer, self.validation, carry, *self._inputs(count))
        log = np.asarray(log)
        if mesh is not None and mesh.is_multi_process:
            count += 1  # the processes must agree, and their clocks do not
        else:
            count = int(count * ROUND_SECONDS / (time.perf_counter() - clock))
        self.count = min(max(count, 1), len(log))
        return after, log[: int(after.epoch) - int(carry.epoch)]

    def next_loss(self, probe: AbstractTrainer, carry: Carry) -> float:
        _, log = self._program(carry)(probe, None, carry, *self._inputs(1))
        return np.asarray(log)[0, 0]
