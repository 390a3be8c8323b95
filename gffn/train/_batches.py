"""Which examples each step sees."""

import jax.random as jr
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Int, PRNGKeyArray

from ._mesh import divisible, on_host

_MOST_EPOCHS = 512
_MOST_INDICES = 2**18
"""The sizes of a round's table of orders, whose shape must not change."""


class Batches:
    """Shuffles on the host: XLA does it by sorting, which can cost more than the steps.

    All batches have one shape, so that the step compiles once. The last is filled up
    with repeats of its own examples, and these get no weight.
    """

    def __init__(
        self,
        count: int,
        size: int | None,
        mesh: Mesh | None,
        key: PRNGKeyArray | None,
        is_normalised: bool = False,
    ):
        self.count, self.size = count, min(size or count, count)
        # A lone last example has no variance. It joins the only other batch, or else
        # sits out the epoch, a different example each time.
        self.size += is_normalised and count == self.size + 1
        self.is_whole = self.size == count
        if is_normalised and min(size or count, count) < 2:
            raise ValueError(
                "Batch normalisation needs two or more examples in a batch, but "
                "`batch_size` or the data gives one."
            )
        count -= is_normalised and count % self.size == 1
        self.sizes = self.size, (count - 1) % self.size + 1
        self.slots = np.zeros((1, 0), int)
        if self.is_whole:
            return
        if key is None:
            raise ValueError("Mini-batches are shuffled, so `fit` needs a `key`.")
        self.random = np.random.default_rng(on_host(jr.key_data(key)))
        within = np.arange(divisible(self.size, mesh))
        starts = np.arange(0, count, self.size)[:, None]
        self.slots = starts + within % np.minimum(count - starts, self.size)

    def __len__(self) -> int:
        return len(self.slots)

    def order(self) -> Int[np.ndarray, "batches batch"]:
        """The examples of the next epoch's batches; empty if a step sees all."""
        if self.is_whole:
            return self.slots.astype(np.int32)
        return self.random.permutation(self.count).astype(np.int32)[self.slots]

    def orders(self, epochs: int) -> Int[np.ndarray, "epochs batches batch"]:
        """Those of the next epochs; later rows are unused."""
        length = np.clip(_MOST_INDICES // max(self.slots.size, 1), 1, _MOST_EPOCHS)
        orders = np.zeros((length, *self.slots.shape), np.int32)
        for epoch in range(0 if self.is_whole else epochs):
            orders[epoch] = self.order()
        return orders
