"""Arithmetic on lanes that carry jets; see `Route.channels`.

A jet is a group of lanes: a value, its slopes in some directions, and its Laplacian
over these. The sweeps hold for jets as they do for numbers, once each rule is lifted to
them and a derivative times a partial derivative is a product of jets.
"""

from dataclasses import dataclass
from typing import Any

import jax
from llvmlite import ir

from ._arrays import Stored
from ._translate import Formula
from ._values import Value, shuffle, type_of, where

CHANNELS = (4, 8)
"""The lengths of the jets that native code takes. Each divides a tile."""


@dataclass(frozen=True)
class Jets:
    channels: int

    def _is(self, like: Value, *channels: int) -> Value:
        flags = [i % self.channels in channels for i in range(like.lanes)]
        return like.holding(ir.Constant(type_of(bool, like.lanes), flags), bool)

    def _is_slope(self, like: Value) -> Value:
        return self._is(like, *range(1, self.channels - 1))

    def _is_last(self, like: Value) -> Value:
        return self._is(like, self.channels - 1)

    def channel(self, x: Value, channel: int = 0) -> Value:
        """A lane for each jet, but two at least, since a scalar marks a constant."""
        lanes = [*range(channel, x.lanes, self.channels)]
        return shuffle(x, x, lanes * 2 if len(lanes) == 1 else lanes)

    def _spread(self, each: Value, like: Value) -> Value:
        if each.lanes == 1:
            return each.spread(like.lanes)
        return shuffle(each, each, [i // self.channels for i in range(like.lanes)])

    def everywhere(self, x: Value, channel: int = 0) -> Value:
        """One channel of each jet, in all of its lanes."""
        lanes = [i - i % self.channels + channel for i in range(x.lanes)]
        return shuffle(x, x, lanes)

    def constant(self, x: Value) -> Value:
        """The same values, with no derivatives."""
        return where(self._is(x, 0), x, 0)

    def _sums(self, x: Value) -> Value:
        """Each jet's sum, in all of its lanes."""
        for bit in range(self.channels.bit_length() - 1):
            x += shuffle(x, x, [i ^ 1 << bit for i in range(x.lanes)])
        return x

    def _inner(self, a: Value, b: Value) -> Value:
        return self._sums(where(self._is_slope(a), a * b, 0))

    def chain(self, x: Value, y: Value, slope: Value, bend: Value) -> Value:
        """The jet of f(x), from f, f' and f'' at its value: f' g, and f' l + f'' (g . g)."""
        if y.dtype.kind != "f":
            return y if y.lanes == 1 else self._spread(y, x)
        rest = x.full(0) if y.lanes == 1 else self._spread(slope, x) * x
        if slope.lanes > 1:
            bent = rest + self._spread(bend, x) * self._inner(x, x)
            rest = where(self._is_last(x), bent, rest)
        return where(self._is(x, 0), self._spread(y, x), rest)

    def times(self, a: Value, b: Value) -> Value:
        """Leibniz's rule."""
        rest = self.everywhere(a) * b + self.everywhere(b) * a
        rest = where(self._is_last(a), rest + 2 * self._inner(a, b), rest)
        return where(self._is(a, 0), a * b, rest)

    def times_transposed(self, bar: Value, b: Value) -> Value:
        """The cotangent of `a` in `times(a, b)`."""
        rest = self.everywhere(b) * bar
        bent = rest + 2 * self.everywhere(bar, self.channels - 1) * b
        rest = where(self._is_slope(bar), bent, rest)
        return where(self._is(bar, 0), self._sums(bar * b), rest)


@dataclass(frozen=True)
class Lifted:
    """A formula on jets. It depends on the inputs through its first argument only."""

    with_derivatives: Formula
    """Its results are those of the rule, then their slopes, then the slopes' slopes."""
    jets: Jets
    starts_with_factor: bool
    """Whether the first result may stay a scalar, if it is a constant."""

    def __call__(self, x: Value, *others: Value | Stored) -> list[Any]:
        found = self.with_derivatives(self.jets.channel(x), *others)
        count = len(found) // 3
        y, *derivatives = (found[i * count : (i + 1) * count] for i in range(3))
        lifted = jax.tree.map(lambda *own: self.jets.chain(x, *own), y, *derivatives)
        if self.starts_with_factor and y[0].lanes == 1:
            lifted[0] = y[0]
        return lifted
