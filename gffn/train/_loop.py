"""Runs the epochs, with the history, the progress bar, the callback and Ctrl-C."""

from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import numpy as np
lazy from tqdm import tqdm

from ._batches import Batches
from ._epochs import Epochs
from ._examples import Examples
from ._mesh import place
from ._result import LOSSES, FitResult, History, Stop
from ._rounds import Rounds
from ._scores import Scorer, Watch
from ._trainer import AbstractTrainer, Carry, Snapshot

QUIET_SECONDS = 2.0
"""A run that is shorter than this, compilation aside, shows no progress bar."""


class Limits(NamedTuple):
    epochs: int
    patience: int | None
    progress: bool


class Data(NamedTuple):
    """As it is on the host."""

    training: Examples
    batches: Batches
    validation: Examples | None


def _driver(
    trainer: AbstractTrainer, data: Data, limits: Limits, watch: Watch
) -> Rounds | Epochs:
    training, batches, validation = data
    patience = min(limits.patience or limits.epochs + 1, 2**31 - 1)
    is_stored = training.is_stored or (validation is not None and validation.is_stored)
    if not (is_stored or watch.metrics or watch.callback):
        return Rounds(trainer, batches, validation, patience)
    scorer = Scorer(training, validation, watch, trainer.objective.mesh)
    stored = training if training.is_stored else None
    return Epochs(trainer, batches, stored, scorer, patience)


def run(
    trainer: AbstractTrainer,
    start: Snapshot,
    finish: Callable[[Snapshot], tuple[Any, Any]],
    data: Data,
    limits: Limits,
    watch: Watch,
) -> FitResult:
    """`finish` gives the model and the state that the user gets for a snapshot."""
    driver, zero = _driver(trainer, data, limits, watch), np.zeros((), np.int32)
    carry = Carry(start, start, np.array(np.inf), zero, zero, zero)
    carry = place(carry, trainer.objective.mesh)
    has_best = data.validation is not None or watch.monitor is not None
    names = [*LOSSES[: 1 + (data.validation is not None)], *watch.metrics]
    logs, stop, bar = [np.zeros((0, len(names)))], Stop.RUNNING, None

    def result(snapshot: Snapshot) -> FitResult:
        logs[:] = [np.concatenate(logs)]
        columns = dict(zip(names, logs[0][: int(carry.epoch)].T.copy(), strict=True))
        losses = [columns.pop(name, None) for name in LOSSES]
        best, (net, state) = (
            int(carry.best_epoch) if has_best else None,
            finish(snapshot),
        )
        return FitResult(net, History(*losses, columns, best), state, stop)  # pyright: ignore

    try:
        while stop is Stop.RUNNING and (left := limits.epochs - int(carry.epoch)):
            after, log = driver.advance(carry, left)
            logs.append(log)
            # Ctrl-C may come at any point. It leaves `carry` whole, and `logs` no shorter.
            carry, stop = after, Stop(int(after.stop))
            if not len(log):
                break
            if limits.progress and jax.process_index() == 0:
                if bar is None:
                    bar = tqdm(total=limits.epochs, unit="epoch", delay=QUIET_SECONDS)
                bar.set_postfix(dict(zip(map(str, names), log[-1], strict=True)), False)
                bar.update(len(log))
            if watch.callback and _is_true(watch.callback(result(carry.current))):
                stop = Stop.CALLBACK if stop is Stop.RUNNING else stop
        if stop is Stop.RUNNING:
            stop, probe = Stop.EPOCHS, trainer.probe()
            last = logs[-1][-1, 0] if limits.epochs else 0
            # No loss has yet been taken at the parameters that the last step gave.
            if limits.epochs and not has_best and probe is not None:
                last = driver.next_loss(probe, carry)
            stop = stop if np.isfinite(last) else Stop.NOT_FINITE
    except KeyboardInterrupt:
        stop = Stop.INTERRUPTED
    finally:
        if bar is not None:
            bar.close()
    has_failed = Stop.NOT_FINITE in (stop, int(carry.stop))
    return result(carry.kept if has_best or has_failed else carry.current)


def _is_true(answer: Any) -> bool:
    """A callback that only logs may return what its last call did, such as a count."""
    is_bool = isinstance(answer, bool) or (
        eqx.is_array(answer) and answer.dtype == bool
    )
    return is_bool and bool(answer)
