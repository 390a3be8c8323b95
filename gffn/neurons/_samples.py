"""What the kinds measure on their inputs when they are initialised from data."""

import numpy as np
from jaxtyping import Float

Samples = Float[np.ndarray, "examples fan_in"]


def spread(values: np.ndarray, axis: int | None = 0) -> np.ndarray:
    """The standard deviation, and 1 where the values are constant up to rounding."""
    deviation = values.std(axis)
    return np.where(deviation > 1e-6 * np.abs(values).max(axis), deviation, 1.0)


def scatter(
    x: Samples, count: int, rng: np.random.Generator
) -> Float[np.ndarray, "count fan_in"]:
    """Examples that cover the data, by the seeding of k-means++."""
    scaled = x / spread(x)
    distance = np.full(len(x), np.inf)
    chosen = [int(rng.integers(len(x)))]
    while len(chosen) < count:
        distance = np.minimum(distance, ((scaled - scaled[chosen[-1]]) ** 2).sum(1))
        chance = distance / distance.sum() if distance.any() else None
        chosen.append(rng.choice(len(x), p=chance))
    return x[chosen]


def reach(count: int, fan_in: int) -> float:
    """The width, in standard deviations, at which `count` bumps overlap on the data.

    Two examples lie about sqrt(2 fan_in) apart, and each of `count` cells spans
    count^(-1 / fan_in) of every axis.
    """
    fan_in = max(fan_in, 1)
    return 2 * fan_in**0.5 * count ** (-1 / fan_in)


def standardising_weights(weight: np.ndarray, x: Samples) -> np.ndarray:
    """Rescales each row so that inputs count alike and `x @ row` has unit spread."""
    weight = weight / spread(x)
    return weight / spread(x @ weight.T)[:, None]
