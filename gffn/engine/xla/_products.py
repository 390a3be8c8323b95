"""The edges of a cell as matrix products, where the terms allow it."""

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_batching import custom_vmap
from jaxtyping import Array

from ...compiler.xla import PAD, Block, Step
from ...neurons import evolve
from .._frame import Frame

_FORWARD, _TO_SOURCES, _TO_WEIGHTS = "ruk,rkb->rub", "ruk,rub->rkb", "rub,rkb->ruk"


def _product(subscripts: str, left: Array, right: Array) -> Array:
    """`einsum` over cells `r`; a single cell is a plain matrix product."""
    if len(left) > 1:
        return jnp.einsum(subscripts, left, right)
    return jnp.einsum(subscripts.replace("r", ""), left[0], right[0])[None]


@custom_vmap
def _everywhere(flag: Array) -> Array:
    """Under `vmap`, one flag for all: a `cond` on a mapped flag would run both sides."""
    return flag


@_everywhere.def_vmap
def _(size: int, is_mapped: list[bool], flags: Array) -> tuple[Array, bool]:
    return _everywhere(flags.all()), False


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
            _everywhere(jnp.isfinite(rows).all()),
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
    """Terms `sum of w_i f_i(x)`, such as a polynomial's: a product for each i."""

    def __init__(self, op: Block, step: Step, frame: Frame, x: Array):
        fields = op.family.edge_fields
        self.weights = frame.read_params(step, op.columns, fields)
        self.features, self.slopes = {}, {}
        for chosen in fields:
            params = {name: jnp.full_like(x, name == chosen) for name in fields}
            neuron = evolve(op.family.neuron, **params)
            self.features[chosen] = neuron.term(x)
            self.slopes[chosen] = neuron.term_partials(x)[0]

    def total(self) -> Array:
        first, *others = self.jvp(None, self.weights)
        return sum(others, first)

    def jvp(self, x_dot: Array | None, dots: dict[str, Array]) -> list[Array]:
        pairs = [(dot, self.features[name]) for name, dot in dots.items()]
        if x_dot is not None:
            pairs += [
                (w, self.slopes[name] * x_dot) for name, w in self.weights.items()
            ]
        return [_product(_FORWARD, *pair) for pair in pairs]

    def vjp(self, total_bar: Array) -> tuple[dict[str, Array], Array]:
        bars = {
            name: _product(_TO_WEIGHTS, total_bar, f)
            for name, f in self.features.items()
        }
        first, *others = (
            self.slopes[name] * _product(_TO_SOURCES, w, total_bar)
            for name, w in self.weights.items()
        )
        return bars, sum(others, first)
