"""The edges of a block as matrix products, where the terms allow it."""

from typing import Any

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from ...compiler.xla import Block, Tables
from .._frame import Frame
from .._segmented import SegmentedArray

FORWARD, TO_SOURCES, TO_WEIGHTS = "ruk,rkb->rub", "ruk,rub->rkb", "rub,rkb->ruk"


def product(subscripts: str, left: Array, right: Array, **options: Any) -> Array:
    """`einsum` over blocks `r`; a single block is a plain matrix product."""
    if len(left) > 1:
        return jnp.einsum(subscripts, left, right, **options)
    return jnp.einsum(subscripts.replace("r", ""), left[0], right[0], **options)[None]


def _masked_product(subscripts: str, weight: Array, present: Array, x: Array) -> Array:
    """A product in which a missing edge adds 0, even if it would carry NaN or infinity.

    Those entries of `x` are left to two products that count, which are exact in
    bfloat16. A sum of terms that are not finite is infinite if they are all infinities
    of one sign, and else NaN.
    """

    def count(left: Array, right: Array) -> Array:
        operands = left.astype(jnp.bfloat16), right.astype(jnp.bfloat16)
        return product(
            subscripts,
            *operands,
            precision="default",
            preferred_element_type=jnp.float32,
        )

    is_finite, sign = jnp.isfinite(x), jnp.where(jnp.isinf(x), jnp.sign(x), 0)
    total = product(subscripts, weight, jnp.where(is_finite, x, sign))
    n_terms, balance = count(present, ~is_finite), count(jnp.sign(weight), sign)
    spoilt = jnp.where(abs(balance) == n_terms, balance * jnp.inf, jnp.nan)
    return total + jnp.where(n_terms > 0, spoilt, 0).astype(total.dtype)


class Linear:
    """Terms `w * x` under a sum. A missing edge has weight 0."""

    def __init__(self, op: Block, tables: Tables, frame: Frame, x: Array):
        (self.field,) = op.family.edge_fields
        self.weight = frame.read_params(tables, op.columns, [self.field], 0)[self.field]
        self.x = x
        self.present = None
        if op.masked:
            # The barrier keeps XLA from folding the mask into a constant of its size.
            column = op.columns[self.field]
            ones = lax.optimization_barrier(jnp.ones(frame.params[column].shape, bool))
            self.present = SegmentedArray.of(ones).read(tables.params[column], False)

    def _apply(self, subscripts: str, weight: Array, rows: Array) -> Array:
        if self.present is None:
            return product(subscripts, weight, rows)
        return _masked_product(subscripts, weight, self.present, rows)

    def total(self) -> Array:
        return self._apply(FORWARD, self.weight, self.x)

    def jvp(self, x_dot: Array | None, dots: dict[str, Array]) -> list[Array]:
        terms = [self._apply(FORWARD, dot, self.x) for dot in dots.values()]
        if x_dot is not None:
            terms.append(self._apply(FORWARD, self.weight, x_dot))
        return terms

    def vjp(self, total_bar: Array) -> tuple[dict[str, Array], Array]:
        bars = {self.field: product(TO_WEIGHTS, total_bar, self.x)}
        return bars, self._apply(TO_SOURCES, self.weight, total_bar)
