"""What the loop asks of an optimiser, and how it judges each epoch."""

import abc
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from ._objective import Objective, Statistics
from ._result import Stop

type Scalar = Float[Array, ""]


class Snapshot(NamedTuple):
    params: Any
    state: Any
    statistics: Statistics = None


class Epoch(NamedTuple):
    end: Snapshot
    loss: Scalar
    stop: Int[Array, ""]


class AbstractTrainer(eqx.Module):
    """An optimiser together with its data."""

    objective: eqx.AbstractVar[Objective]

    @abc.abstractmethod
    def epoch(self, start: Snapshot, number: Int[Array, ""], order: Array) -> Epoch:
        """One pass over the examples, in the batches that `order` lists."""

    @abc.abstractmethod
    def probe(self) -> AbstractTrainer | None:
        """A trainer whose epoch is cut to one step, to try the final parameters.

        `None` if an epoch's loss is already that of the parameters it ends with.
        """

    @abc.abstractmethod
    def params_of(self, snapshot: Snapshot) -> Any:
        """The parameters that the user would get."""

    @abc.abstractmethod
    def observe(self, snapshot: Snapshot, loss: Scalar) -> Snapshot:
        """Tells the optimiser an epoch's loss: the validation loss, if there is one."""


class Carry(NamedTuple):
    current: Snapshot
    kept: Snapshot
    """That of the best score; without scores, the last to give a finite loss."""
    best: Any
    best_epoch: Any
    """How many epochs had been run by then."""
    epoch: Any
    stop: Any


def select(condition: Array, chosen: Any, otherwise: Any) -> Any:
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), chosen, otherwise)


def all_finite(tree: Any) -> Array:
    return jnp.stack([jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(tree)]).all()


def judged(
    trainer: AbstractTrainer,
    carry: Carry,
    epoch: Epoch,
    held_out: Scalar | None,
    score: Scalar | None,
    patience: Int[Array, ""],
) -> Carry:
    """Takes in an epoch, with its validation loss and the score that is to be lowest."""
    (before, kept, best, best_epoch, number, _), (after, loss, stop) = carry, epoch
    after = trainer.observe(after, loss if held_out is None else held_out)
    is_good = (stop != Stop.NOT_FINITE) & all_finite(after.params)
    if held_out is not None:
        is_good &= jnp.isfinite(held_out)
    if score is None:
        kept = select(jnp.isfinite(loss), before, kept)
    else:
        kept, best, best_epoch = select(
            is_good & (score < best),
            (after, score, number + 1),
            (kept, best, best_epoch),
        )
        stop = jnp.where(number + 1 - best_epoch >= patience, Stop.PATIENCE, stop)
    stop = jnp.where(is_good, stop, Stop.NOT_FINITE).astype(jnp.int32)
    return Carry(after, kept, best, best_epoch, number + is_good, stop)
