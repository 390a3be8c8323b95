"""The ways in which a unit joins its terms, each with its partial derivatives.

Terms have shape `[..., slots, batch]`. `mask` broadcasts against them and is false in
padded slots; `None` stands for no padding. A partial derivative in a padded slot may
be anything.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

Terms = Float[Array, "... slots batch"]
Mask = Bool[Array, "..."] | None


# Up to this many slots, comparisons written out one by one beat a sort or an argmax.
_FEW_SLOTS = 32


class Reduction(NamedTuple):
    reduce: Callable[[Terms, Mask], Float[Array, "... batch"]]
    partials: Callable[[Terms, Mask], Terms] | None
    """`None` for a sum, whose partial derivatives are 1."""
    empty: float = 0.0
    """The result for a unit without inputs."""
    averages: bool = False
    """Whether the result is then divided by the fan-in."""
    ignores_zeros: bool = False
    """Whether a term of 0 is the same as no term."""


def masked(values: Array, mask: Mask, fill: float = 0.0) -> Array:
    return values if mask is None else jnp.where(mask, values, fill)


def sum_over_slots(values: Terms) -> Array:
    """As a product with ones, which XLA's CPU back end runs up to eight times faster."""
    if values.shape[-2] == 1:
        return values[..., 0, :]
    ones = jnp.ones((*values.shape[:-2], 1, values.shape[-2]), values.dtype)
    # Without the barrier, XLA would turn the product back into a sum.
    return jnp.matmul(lax.optimization_barrier(ones), values, precision="highest")[
        ..., 0, :
    ]


def _sum(terms: Terms, mask: Mask) -> Array:
    return sum_over_slots(masked(terms, mask))


def _product(terms: Terms, mask: Mask) -> Array:
    return masked(terms, mask, 1).prod(-2)


def product_of_others(terms: Terms, mask: Mask = None) -> Terms:
    """For each term the product of all the others, with no division by a zero."""
    terms = jnp.moveaxis(masked(terms, mask, 1), -2, 0)

    def extend(product: Array, term: Array) -> tuple[Array, Array]:
        return product * term, product

    ones = jnp.ones_like(terms, shape=terms.shape[1:])
    _, prefixes = lax.scan(extend, ones, terms)
    _, suffixes = lax.scan(extend, ones, terms, reverse=True)
    return jnp.moveaxis(prefixes * suffixes, 0, -2)


def _extreme(sign: int, terms: Terms, mask: Mask) -> Array:
    largest = masked(sign * terms, mask, -jnp.inf).max(-2)
    return sign * masked(largest, None if mask is None else mask.any(-2))


def _extreme_partials(sign: int, terms: Terms, mask: Mask) -> Terms:
    # Equal extremes share the derivative evenly, as in `jnp.max`.
    scores = masked(sign * terms, mask, -jnp.inf)
    wins = (scores == scores.max(-2, keepdims=True)).astype(terms.dtype)
    return wins * (1 / jnp.maximum(sum_over_slots(wins), 1))[..., None, :]


def _slots(terms: Terms) -> Array:
    return jnp.broadcast_to(jnp.arange(terms.shape[-2])[:, None], terms.shape)


def _maxabs_partials(terms: Terms, mask: Mask) -> Terms:
    # The first of equal magnitudes wins, since their signs may differ.
    winner = jnp.argmax(masked(jnp.abs(terms), mask, -1), -2, keepdims=True)
    return (_slots(terms) == winner).astype(terms.dtype)


def _median_partials(terms: Terms, mask: Mask) -> Terms:
    terms, slots = masked(terms, mask, jnp.inf), _slots(terms)
    if (
        terms.shape[-2] <= _FEW_SLOTS
    ):  # comparing all pairs vectorises, and sorting does not
        own, other = terms[..., :, None, :], terms[..., None, :, :]
        earlier = slots[..., None, :, :] < slots[..., :, None, :]
        rank = ((other < own) | ((other == own) & earlier)).sum(-2)
    else:
        rank = jnp.argsort(jnp.argsort(terms, -2), -2)
    count = terms.shape[-2] if mask is None else mask.sum(-2, keepdims=True)
    lower, upper = rank == (count - 1) // 2, rank == count // 2
    return (lower.astype(terms.dtype) + upper.astype(terms.dtype)) / 2


def _picked(
    partials: Callable[[Terms, Mask], Terms], terms: Terms, mask: Mask
) -> Array:
    """A reduction that picks terms is the sum of the terms weighted by its partials."""
    weights = partials(terms, mask)
    picked = (weights > 0) | jnp.isnan(terms)
    return _sum(jnp.where(picked, weights * terms, 0), mask)


def _maxabs(terms: Terms, mask: Mask) -> Array:
    if terms.shape[-2] > _FEW_SLOTS:
        return _picked(_maxabs_partials, terms, mask)
    winner, *others = jnp.unstack(masked(terms, mask), axis=-2)
    for term in others:
        winner = jnp.where((abs(term) > abs(winner)) | jnp.isnan(term), term, winner)
    return winner


def _merged(a: list[Array], b: list[Array]) -> list[Array]:
    """Batcher's odd-even merge of two sorted lists. It passes a NaN on to all."""
    if not a or not b:
        return a + b
    if len(a) == len(b) == 1:
        return [jnp.minimum(a[0], b[0]), jnp.maximum(a[0], b[0])]
    (first, *even), odd = _merged(a[::2], b[::2]), _merged(a[1::2], b[1::2])
    pairs = [row for o, e in zip(odd, even, strict=False) for row in _merged([o], [e])]
    return [first, *pairs, *odd[len(even) :], *even[len(odd) :]]


def _sorted(rows: list[Array]) -> list[Array]:
    half = len(rows) // 2
    return _merged(_sorted(rows[:half]), _sorted(rows[half:])) if half else rows


def _median(terms: Terms, mask: Mask) -> Array:
    slots = terms.shape[-2]
    if slots > _FEW_SLOTS:
        return _picked(_median_partials, terms, mask)
    rows = _sorted([*jnp.unstack(masked(terms, mask, jnp.inf), axis=-2)])
    count = jnp.asarray(slots if mask is None else mask.sum(-2))

    def at(place: Array) -> Array:
        chosen = rows[0]
        for index in range(1, slots // 2 + 1):
            chosen = jnp.where(place == index, rows[index], chosen)
        return chosen

    return jnp.where(count > 0, at((count - 1) // 2) / 2 + at(count // 2) / 2, 0)


REDUCTIONS = {
    "sum": Reduction(_sum, None, ignores_zeros=True),
    "mean": Reduction(_sum, None, averages=True),
    "product": Reduction(_product, product_of_others, empty=1.0),
    "max": Reduction(partial(_extreme, 1), partial(_extreme_partials, 1)),
    "min": Reduction(partial(_extreme, -1), partial(_extreme_partials, -1)),
    "maxabs": Reduction(_maxabs, _maxabs_partials, ignores_zeros=True),
    "median": Reduction(_median, _median_partials),
}
