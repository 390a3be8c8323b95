"""An epoch of Optax over inputs that are brought to the device a chunk at a time.

Each chunk's work is awaited once the next is read, so that the two overlap and no
more than two chunks are ever in memory.
"""

from typing import Any

import jax
import jax.numpy as jnp
import jax.random as jr
import numpy as np
import optax
from jaxtyping import Array, Int

from ..network import packed
from ._examples import Examples
from ._mesh import constrain, place
from ._optax import OptaxTrainer, Tally
from ._programs import Calls
from ._trainer import Epoch, Scalar, Snapshot


def streamed_epoch(
    call: Calls,
    trainer: OptaxTrainer,
    examples: Examples,
    start: Snapshot,
    number: Int[Array, ""],
    order: Int[np.ndarray, "batches batch"],
) -> Epoch:
    mesh = trainer.objective.mesh
    if trainer.n_batches == 1:
        totals = call(_zeros, trainer, start)
        for index, (count, chunk) in enumerate(examples.chunks(mesh)):
            share = np.asarray(count / examples.count, examples.weights.dtype)
            arguments = chunk, number, *place((np.int32(index), share), mesh)
            totals = call(
                _added, trainer, start, jax.block_until_ready(totals), *arguments
            )
        return call(_descended, trainer, start, *totals)

    tally, n_batches = (
        call(_opened, trainer, start),
        examples.xs.chunks.size // order.shape[1],
    )
    n_batches = min(max(n_batches, 1), len(order))
    for first in range(0, int(trainer.n_steps), n_batches):
        # The last chunk is filled up with batches that no step reaches.
        rows = order.take(range(first, first + n_batches), 0, mode="clip")
        arguments = place((examples.take(rows.ravel()), np.int32(first)), mesh)
        tally = jax.block_until_ready(tally)
        tally = call(_steps, trainer, tally, number, *arguments, n_batches)
    return call(_closed, trainer, start, tally)


def _opened(trainer: OptaxTrainer, start: Snapshot) -> Tally:
    return constrain(trainer.opened(start), trainer.objective.mesh)


def _steps(
    trainer: OptaxTrainer,
    tally: Tally,
    number: Int[Array, ""],
    chunk: Examples,
    first: Int[Array, ""],
    n_batches: int,
) -> Tally:
    order = jnp.arange(chunk.count).reshape(n_batches, -1)
    tally = trainer.steps(tally, chunk, number, order, first)
    return constrain(tally, trainer.objective.mesh)


def _closed(trainer: OptaxTrainer, start: Snapshot, tally: Tally) -> Epoch:
    epoch = trainer.closed(start, tally.snapshot, tally.total / tally.seen)
    return constrain(epoch, trainer.objective.mesh)


# One step on all the examples adds up the loss and the gradient of each chunk.


def _zeros(trainer: OptaxTrainer, start: Snapshot) -> tuple[Scalar, Any]:
    zeros = trainer.opened(start).total, optax.tree.zeros_like(trainer.variables(start))
    return constrain(zeros, trainer.objective.mesh)


def _added(
    trainer: OptaxTrainer,
    start: Snapshot,
    totals: tuple[Scalar, Any],
    chunk: Examples,
    number: Int[Array, ""],
    index: Int[Array, ""],
    share: Scalar,
) -> tuple[Scalar, Any]:
    key = trainer.key_of(number)
    key = None if key is None else jr.fold_in(key, index)
    own = jax.value_and_grad(
        lambda params: share * trainer.objective(packed(params), chunk, key)
    )(trainer.variables(start))
    return constrain(optax.tree.add(totals, own), trainer.objective.mesh)


def _descended(
    trainer: OptaxTrainer, start: Snapshot, loss: Scalar, grad: Any
) -> Epoch:
    end = trainer.updated(trainer.opened(start).snapshot, loss, grad, None)
    return constrain(trainer.closed(start, end, loss), trainer.objective.mesh)
