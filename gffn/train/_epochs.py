"""Runs one epoch at a time, and comes back to Python after each."""

from typing import Any

import numpy as np
from jaxtyping import Array

from ._batches import Batches
from ._examples import Examples
from ._mesh import constrain, place
from ._programs import Calls
from ._scores import Scorer
from ._stream import streamed_epoch
from ._trainer import AbstractTrainer, Carry, Epoch, judged


def _epoch(trainer: AbstractTrainer, carry: Carry, order: Array) -> Epoch:
    epoch = trainer.epoch(carry.current, carry.epoch, order)
    return constrain(epoch, trainer.objective.mesh)


def _judged(trainer: AbstractTrainer, *arguments: Any) -> Carry:
    return constrain(judged(trainer, *arguments), trainer.objective.mesh)


class Epochs:
    """For metrics, callbacks, and inputs that are converted a chunk at a time."""

    def __init__(
        self,
        trainer: AbstractTrainer,
        batches: Batches,
        stored: Examples | None,
        scorer: Scorer,
        patience: int,
    ):
        """`stored` has the examples if they are too large for the trainer to hold."""
        self.trainer, self.batches, self.scorer = trainer, batches, scorer
        self.stored, self.mesh = stored, trainer.objective.mesh
        self.call = Calls()
        self.patience = place(np.int32(patience), self.mesh)

    def _epoch(self, trainer: Any, carry: Carry) -> Epoch:
        order = self.batches.order()
        if self.stored is None:
            return self.call(_epoch, trainer, carry, place(order, self.mesh))
        start, number = carry.current, carry.epoch
        return streamed_epoch(self.call, trainer, self.stored, start, number, order)

    def advance(self, carry: Carry, most: int) -> tuple[Carry, np.ndarray]:
        def placed(*numbers: float | None) -> Any:
            own = [n if n is None else np.asarray(n, carry.best.dtype) for n in numbers]
            return place(own, self.mesh)

        if int(carry.epoch) == 0:  # the start is the first candidate
            score = self.scorer(self.trainer, carry.current).score
            if score is not None and not np.isnan(score):
                carry = carry._replace(best=placed(score)[0])
        epoch = self._epoch(self.trainer, carry)
        found = self.scorer(self.trainer, epoch.end)
        scores = placed(found.held_out, found.score)
        after = self.call(_judged, self.trainer, carry, epoch, *scores, self.patience)
        log = np.array([[float(epoch.loss), *found.columns]])
        return after, log[: int(after.epoch) - int(carry.epoch)]

    def next_loss(self, probe: AbstractTrainer, carry: Carry) -> float:
        return float(self._epoch(probe, carry).loss)
