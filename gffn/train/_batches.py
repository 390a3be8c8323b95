"""Which examples each step sees."""

import jax.random as jr
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Float, Int, PRNGKeyArray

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
        self, count: int, size: int | None, mesh: Mesh | None, key: PRNGKeyArray | None
    ):
        self.count, self.size = count, min(size or count, count)
        self.is_whole = self.size == count
        self.sizes = self.size, (count - 1) % self.size + 1
        self.slots = np.zeros((1, 0), int)
        self.shares: Float[np.ndarray, "batches batch"] = np.zeros((1, 0))
        if self.is_whole:
            return
        if key is None:
            raise ValueError("Mini-batches are shuffled, so `fit` needs a `key`.")
        self.random = np.random.default_rng(on_host(jr.key_data(key)))
        within = np.arange(divisible(self.size, mesh))
        starts = np.arange(0, count, self.size)[:, None]
        lengths = np.minimum(count - starts, self.size)
        self.slots = starts + within % lengths
        # A short batch is a mean over its own examples, as a full one is.
        self.shares = (within < lengths) * self.size / lengths

    def orders(self, epochs: int) -> Int[np.ndarray, "epochs batches batch"]:
        """The examples of the next epochs' batches; later rows are unused."""
        length = np.clip(_MOST_INDICES // max(self.slots.size, 1), 1, _MOST_EPOCHS)
        orders = np.zeros((length, *self.slots.shape), np.int32)
        for epoch in range(0 if self.is_whole else epochs):
            orders[epoch] = self.random.permutation(self.count)[self.slots]
        return orders
