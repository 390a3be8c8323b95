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


# Up to this many slots, comparing all pairs, which XLA fuses, beats a sort.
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


def _sum(terms: Terms, mask: Mask) -> Array:
    return masked(terms, mask).sum(-2)


def _product(terms: Terms, mask: Mask) -> Array:
    return masked(terms, mask, 1).prod(-2)


def product_of_others(terms: Terms, mask: Mask = None) -> Terms:
    """For each term the product of all the others, with no division by a zero."""
    terms, axis = masked(terms, mask, 1), terms.ndim - 2
    one = jnp.ones_like(terms[..., :1, :])
    before = lax.cumprod(jnp.concatenate([one, terms[..., :-1, :]], axis), axis)
    after = lax.cumprod(jnp.concatenate([terms[..., 1:, :], one], axis), axis, True)
    return before * after


def _extreme(sign: int, terms: Terms, mask: Mask) -> Array:
    largest = masked(sign * terms, mask, -jnp.inf).max(-2)
    return sign * masked(largest, None if mask is None else mask.any(-2))


def _extreme_partials(sign: int, terms: Terms, mask: Mask) -> Terms:
    # Equal extremes share the derivative evenly, as in `jnp.max`.
    scores = masked(sign * terms, mask, -jnp.inf)
    wins = (scores == scores.max(-2, keepdims=True)).astype(terms.dtype)
    return wins * (1 / jnp.maximum(wins.sum(-2, keepdims=True), 1))


def _slots(terms: Terms) -> Array:
    return jnp.broadcast_to(jnp.arange(terms.shape[-2])[:, None], terms.shape)


def _maxabs_partials(terms: Terms, mask: Mask) -> Terms:
    # The first of equal magnitudes wins, since their signs may differ.
    winner = jnp.argmax(masked(jnp.abs(terms), mask, -1), -2, keepdims=True)
    return (_slots(terms) == winner).astype(terms.dtype)


def _median_partials(terms: Terms, mask: Mask) -> Terms:
    terms, slots = masked(terms, mask, jnp.inf), _slots(terms)
    if terms.shape[-2] <= _FEW_SLOTS:
        own, other = terms[..., :, None, :], terms[..., None, :, :]
        earlier = slots[..., None, :, :] < slots[..., :, None, :]
        rank = ((other < own) | ((other == own) & earlier)).sum(-2)
    else:
        rank = jnp.argsort(jnp.argsort(terms, -2), -2)
    count = terms.shape[-2] if mask is None else mask.sum(-2, keepdims=True)
    lower, upper = rank == (count - 1) // 2, rank == count // 2
    return (lower.astype(terms.dtype) + upper.astype(terms.dtype)) / 2


def _picking(partials: Callable[[Terms, Mask], Terms], **traits: bool) -> Reduction:
    """A reduction that picks terms is the sum of the terms weighted by its partials."""

    def reduce(terms: Terms, mask: Mask) -> Array:
        weights = partials(terms, mask)
        picked = (weights > 0) | jnp.isnan(terms)
        return _sum(jnp.where(picked, weights * terms, 0), mask)

    return Reduction(reduce, partials, **traits)


REDUCTIONS = {
    "sum": Reduction(_sum, None, ignores_zeros=True),
    "mean": Reduction(_sum, None, averages=True),
    "product": Reduction(_product, product_of_others, empty=1.0),
    "max": Reduction(partial(_extreme, 1), partial(_extreme_partials, 1)),
    "min": Reduction(partial(_extreme, -1), partial(_extreme_partials, -1)),
    "maxabs": _picking(_maxabs_partials, ignores_zeros=True),
    "median": _picking(_median_partials),
}
