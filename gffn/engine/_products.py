"""The edges of a cell as matrix products, where the terms allow it."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from ..compiler import PAD, Block, Step
from ..neurons import evolve
from ._frame import Frame

_FORWARD, _TO_SOURCES, _TO_WEIGHTS = "ruk,rkb->rub", "ruk,rub->rkb", "rub,rkb->ruk"


def _product(subscripts: str, left: Array, right: Array) -> Array:
    """`einsum` over cells `r`; a single cell is a plain matrix product."""
    if len(left) > 1:
        return jnp.einsum(subscripts, left, right)
    return jnp.einsum(subscripts.replace("r", ""), left[0], right[0])[None]


class Linear:
    """Terms `w * x` under a sum. A missing edge has weight 0."""

    def __init__(self, op: Block, step: Step, frame: Frame, x: Array):
        (self.field,) = op.family.edge_fields
        self.weight = frame.read_params(step, op.columns, [self.field], 0)[self.field]
        self.x = x
        self.present = step.params[op.columns[self.field]] != PAD if op.masked else None

    def _apply(self, subscripts: str, weight: Array, rows: Array) -> Array:
        if self.present is None:
            return _product(subscripts, weight, rows)
        pairs = weight[0], jnp.asarray(self.present[0])
        pairs = pairs if subscripts == _FORWARD else jax.tree.map(jnp.transpose, pairs)

        def one(pair: tuple[Array, Array]) -> Array:
            return pair[0] @ jnp.where(pair[1][:, None], rows[0], 0)

        # 0 * NaN is NaN, so the zero of a missing edge would spread one.
        return lax.cond(
            jnp.isfinite(rows).all(),
            lambda: _product(subscripts, weight, rows),
            lambda: lax.map(one, pairs)[None],
        )

    def total(self) -> Array:
        return self._apply(_FORWARD, self.weight, self.x)

    def jvp(self, x_dot: Array | None, dots: dict[str, Array]) -> list[Array]:
        terms = [self._apply(_FORWARD, dot, self.x) for dot in dots.values()]
        if x_dot is not None:
            terms.append(self._apply(_FORWARD, self.weight, x_dot))
        return terms

    def vjp(self, total_bar: Array) -> tuple[dict[str, Array], Array]:
        bars = {self.field: _product(_TO_WEIGHTS, total_bar, self.x)}
        return bars, self._apply(_TO_SOURCES, self.weight, total_bar)


class Features:
    """Terms `f(x) + sum of w_i f_i(x)`, such as a polynomial's: a product for each i."""

    def __init__(self, op: Block, step: Step, frame: Frame, x: Array):
        fields = op.family.edge_fields
        self.weights = frame.read_params(step, op.columns, fields)

        def with_only(chosen: str | None) -> tuple[Array, Array]:
            params = {name: jnp.full_like(x, name == chosen) for name in fields}
            neuron = evolve(op.family.neuron, **params)
            return neuron.term(x), jnp.asarray(neuron.term_partials(x)[0], x.dtype)

        self.base, self.base_slope = with_only(None)
        own = {name: with_only(name) for name in fields}
        self.features = {name: own[name][0] - self.base for name in fields}
        self.slopes = {name: own[name][1] - self.base_slope for name in fields}

    def total(self) -> Array:
        products = (
            _product(_FORWARD, w, self.features[f]) for f, w in self.weights.items()
        )
        return sum(products, self.base.sum(1, keepdims=True))

    def jvp(self, x_dot: Array | None, dots: dict[str, Array]) -> list[Array]:
        terms = [_product(_FORWARD, dot, self.features[f]) for f, dot in dots.items()]
        if x_dot is not None:
            terms += [
                _product(_FORWARD, w, self.slopes[f] * x_dot)
                for f, w in self.weights.items()
            ]
            terms.append((self.base_slope * x_dot).sum(1, keepdims=True))
        return terms

    def vjp(self, total_bar: Array) -> tuple[dict[str, Array], Array]:
        bars = {
            f: _product(_TO_WEIGHTS, total_bar, x) for f, x in self.features.items()
        }
        shares = (
            self.slopes[f] * _product(_TO_SOURCES, w, total_bar)
            for f, w in self.weights.items()
        )
        return bars, sum(shares, self.base_slope * total_bar.sum(1, keepdims=True))
