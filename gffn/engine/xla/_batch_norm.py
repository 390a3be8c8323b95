"""Normalising units that take their mean and variance from the batch.

Over n examples, d mean / dx = 1 / n and d variance / dx = 2 (x - mean) / n. The chain rule
joins these to the neuron's own partial derivatives by its two statistics.
"""

from typing import Any

from jaxtyping import Array, Float

from ...neurons import BatchNorm, evolve


def moments(x: Float[Array, "*rows batch"]) -> tuple[Array, Array]:
    """The mean and the biased variance, which never subtracts two large squares."""
    return x.mean(-1, keepdims=True), x.var(-1, keepdims=True)


class OnBatch:
    """Each block is one unit with one edge: `x` has shape `[blocks, 1, batch]`."""

    def __init__(self, neuron: BatchNorm, params: dict[str, Array], x: Array):
        mean, variance = moments(x)
        self.neuron: Any = evolve(
            neuron, **params | {"mean": mean, "variance": variance}
        )
        self.x, self.centred = x, x - mean

    def total(self) -> Array:
        return self.neuron.term(self.x)

    def jvp(self, x_dot: Array | None, dots: dict[str, Array]) -> list[Array]:
        by_x, by_field = self.neuron.term_partials(self.x)
        if x_dot is None:
            return [dot * by_field[name] for name, dot in dots.items()]
        dots = dots | {
            "mean": x_dot.mean(-1, keepdims=True),
            "variance": 2 * (self.centred * x_dot).mean(-1, keepdims=True),
        }
        return [x_dot * by_x, *(dot * by_field[name] for name, dot in dots.items())]

    def vjp(self, total_bar: Array) -> tuple[dict[str, Array], Array]:
        by_x, by_field = self.neuron.term_partials(self.x)
        bars = {
            name: (total_bar * by).sum(-1, keepdims=True)
            for name, by in by_field.items()
        }
        through = bars.pop("mean") + 2 * self.centred * bars.pop("variance")
        return bars, total_bar * by_x + through / self.x.shape[-1]
