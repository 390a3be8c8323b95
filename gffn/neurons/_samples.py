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
    """Points that cover the data: k-means++, and a few rounds of Lloyd's method."""
    scaled = (x - x.mean(0)) / spread(x)
    distance = np.full(len(x), np.inf)
    chosen = [int(rng.integers(len(x)))]
    while len(chosen) < count:
        distance = np.minimum(distance, ((scaled - scaled[chosen[-1]]) ** 2).sum(1))
        chance = distance / distance.sum() if distance.any() else None
        chosen.append(rng.choice(len(x), p=chance))
    points = scaled[chosen]
    for _ in range(5):
        nearest = np.argmin((points**2).sum(1) - 2 * scaled @ points.T, 1)
        members = np.arange(count)[:, None] == nearest
        # A point counts as one of its own members, so that none is left without any.
        points = (points + members @ scaled) / (1 + members.sum(1, keepdims=True))
    return x.mean(0) + points * spread(x)


def reach(count: int, fan_in: int, overlap: float = 2.5) -> float:
    """The width, in standard deviations, at which `count` bumps overlap on the data.

    Two examples lie about sqrt(2 fan_in) apart, and each of `count` cells spans
    count^(-1 / fan_in) of every axis. By default, bumps on a line are one width apart.
    """
    fan_in = max(fan_in, 1)
    return (overlap + fan_in**0.5) * count ** (-1 / fan_in)


def standardising_weights(weight: np.ndarray, x: Samples) -> np.ndarray:
    """Rescales each row so that inputs count alike and `x @ row` has unit spread."""
    weight = weight / spread(x)
    return weight / spread(x @ weight.T)[:, None]
