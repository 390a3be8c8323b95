"""Runs epochs in jitted rounds, with early stopping and a watch for NaN."""

import abc
import time
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from ._batches import Batches
from ._examples import Examples
from ._mesh import constrain, place
from ._objective import Objective
from ._programs import compile_for
from ._result import History, Stop

_ROUND_SECONDS = 0.25
"""Long enough to hide the trip to the host, and short enough for Ctrl-C and the bar."""
_QUIET_SECONDS = 2.0
"""A run that is shorter than this, compilation aside, shows no progress bar."""


class Snapshot(NamedTuple):
    params: Any
    state: Any


class Limits(NamedTuple):
    epochs: int
    patience: int | None
    progress: bool


class AbstractTrainer(eqx.Module):
    """An optimiser together with its data."""

    objective: eqx.AbstractVar[Objective]

    @abc.abstractmethod
    def epoch(
        self, start: Snapshot, number: Int[Array, ""], order: Array
    ) -> tuple[Snapshot, Float[Array, ""], Int[Array, ""]]:
        """The next snapshot, the epoch's loss, and whether to go on."""

    @abc.abstractmethod
    def probe(self) -> "AbstractTrainer | None":
        """A trainer whose epoch is cut to one step, to try the final parameters.

        `None` if an epoch's loss is already that of the parameters it ends with.
        """

    @abc.abstractmethod
    def params_of(self, snapshot: Snapshot) -> Any:
        """The parameters that the user would get."""

    @abc.abstractmethod
    def observe(self, snapshot: Snapshot, loss: Float[Array, ""]) -> Snapshot:
        """Tells the optimiser an epoch's loss: the validation loss, if there is one."""


class _Carry(NamedTuple):
    current: Snapshot
    kept: Snapshot
    """The best on the validation data; without it, the last to give a finite loss."""
    best: Any
    best_epoch: Any
    """How many epochs had been run by then."""
    epoch: Any
    stop: Any


def select(condition: Array, chosen: Any, otherwise: Any) -> Any:
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), chosen, otherwise)


def all_finite(tree: Any) -> Array:
    return jnp.stack([jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(tree)]).all()


def _round(
    trainer: AbstractTrainer,
    validation: Examples | None,
    carry: _Carry,
    orders: Int[Array, "epochs batches batch"],
    bounds: Int[Array, "2"],
) -> tuple[_Carry, Float[Array, "epochs 2"]]:
    """The number of epochs and the patience are traced, so that neither recompiles."""
    first, (count, patience) = carry.epoch, bounds

    def held_out(snapshot: Snapshot, examples: Examples) -> Float[Array, ""]:
        loss = trainer.objective.held_out(trainer.params_of(snapshot), examples)
        return loss.astype(carry.best.dtype)

    if validation is not None:  # the start is the first candidate

        def at_start() -> Float[Array, ""]:
            return jnp.fmin(held_out(carry.current, validation), carry.best)

        carry = carry._replace(best=lax.cond(first == 0, at_start, lambda: carry.best))

    def epoch(loop: tuple[_Carry, Array]) -> tuple[_Carry, Array]:
        (before, kept, best, best_epoch, number, _), log = loop
        after, loss, stop = trainer.epoch(before, number, orders[number - first])
        loss = loss.astype(log.dtype)
        watched = loss if validation is None else held_out(after, validation)
        after, losses = trainer.observe(after, watched), jnp.stack([loss, watched])
        is_good = (stop != Stop.NOT_FINITE) & all_finite(after.params)
        if validation is None:
            kept = select(jnp.isfinite(loss), before, kept)
        else:
            is_good &= jnp.isfinite(watched)
            kept, best, best_epoch = select(
                is_good & (watched < best),
                (after, watched, number + 1),
                (kept, best, best_epoch),
            )
            stop = jnp.where(number + 1 - best_epoch >= patience, Stop.PATIENCE, stop)
        stop = jnp.where(is_good, stop, Stop.NOT_FINITE).astype(jnp.int32)
        log = log.at[number - first].set(losses)
        return _Carry(after, kept, best, best_epoch, number + is_good, stop), log

    def goes_on(loop: tuple[_Carry, Array]) -> Array:
        return (loop[0].epoch - first < count) & (loop[0].stop == Stop.RUNNING)

    log = jnp.zeros((len(orders), 2), carry.best.dtype)
    results = lax.while_loop(goes_on, epoch, (carry, log))
    return constrain(results, trainer.objective.mesh)


def run(
    trainer: AbstractTrainer,
    start: Snapshot,
    batches: Batches,
    validation: Examples | None,
    limits: Limits,
) -> tuple[Snapshot, History, Stop]:
    from tqdm import tqdm

    epochs, patience, progress = limits
    mesh, zero = trainer.objective.mesh, np.zeros((), np.int32)
    carry = place(_Carry(start, start, np.array(np.inf), zero, zero, zero), mesh)

    def inputs(count: int) -> tuple[Array, Array]:
        bounds = np.array([count, min(patience or epochs + 1, 2**31 - 1)], np.int32)
        return place((batches.orders(count), bounds), mesh)

    if not epochs:
        nothing = np.zeros(0)
        return start, History(nothing, validation and nothing), Stop.EPOCHS
    advance = compile_for(_round, trainer, validation, carry, *inputs(0))
    logs, done, count, stop, bar = [np.zeros((0, 2))], 0, 1, Stop.RUNNING, None
    try:
        while done < epochs and stop is Stop.RUNNING:
            clock = time.perf_counter()
            arguments = inputs(min(count, epochs - done))
            after, log = advance(trainer, validation, carry, *arguments)
            logs.append(np.asarray(log)[: int(after.epoch) - done])
            # Ctrl-C may come at any point. It leaves `carry` whole, and `logs` no shorter.
            carry = after
            done, stop = int(carry.epoch), Stop(int(carry.stop))
            if mesh is not None and mesh.is_multi_process:
                count += 1  # the processes must agree, and their clocks do not
            else:
                count = int(count * _ROUND_SECONDS / (time.perf_counter() - clock))
            count = min(max(count, 1), len(log))
            if progress and jax.process_index() == 0 and len(logs[-1]):
                if bar is None:
                    bar = tqdm(total=epochs, unit="epoch", delay=_QUIET_SECONDS)
                names = ["loss", "validation"][: 1 + (validation is not None)]
                bar.set_postfix(dict(zip(names, logs[-1][-1], strict=False)), False)
                bar.update(len(logs[-1]))
        if stop is Stop.RUNNING:
            stop, probe = Stop.EPOCHS, trainer.probe()
            last = logs[-1][-1, 0]
            # No loss has yet been taken at the parameters that the last step gave.
            if validation is None and probe is not None:
                last = np.asarray(advance(probe, None, carry, *inputs(1))[1])[0, 0]
            stop = stop if np.isfinite(last) else Stop.NOT_FINITE
    except KeyboardInterrupt:
        stop = Stop.INTERRUPTED
    finally:
        if bar is not None:
            bar.close()

    loss, held_out = np.concatenate(logs)[: int(carry.epoch)].T
    has_failed = Stop.NOT_FINITE in (stop, int(carry.stop))
    return (
        carry.current if validation is None and not has_failed else carry.kept,
        History(loss, None if validation is None else held_out),
        stop,
    )
