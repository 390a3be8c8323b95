"""Loops that join a unit's terms, with the conventions of `neurons.REDUCTIONS`."""

import operator
from collections.abc import Callable

import numpy as np

from ....neurons import REDUCTIONS
from .._code import Variable
from .._jets import Jets
from .._translate import maximum, minimum
from .._values import Value, at_least, where
from ._tile import Packed

type Terms = Callable[[Value], Value]
"""Writes the code for the term at a place."""


def _larger(winner: Value, term: Value) -> Value:
    """Whether the term takes over. The first of equal magnitudes wins, or the first NaN."""
    return winner.equals(winner) & ~(abs(term) <= abs(winner))


_JOINS: dict[str, Callable[[Value, Value], Value]] = {
    "sum": operator.add,
    "mean": operator.add,
    "product": operator.mul,
    "max": maximum,
    "min": minimum,
    "maxabs": lambda winner, term: where(_larger(winner, term), term, winner),
}
_STARTS = {"product": 1.0, "max": -np.inf, "min": np.inf}


def joined(name: str, terms: Terms, count: Value, zero: Value) -> Value:
    total = Variable(zero.full(_STARTS.get(name, 0.0)))
    with zero.builder.loop(0, count) as i:
        total.value = _JOINS[name](total.value, terms(i).spread(zero.lanes))
    if _STARTS.get(name, 0.0) == REDUCTIONS[name].empty:
        return total.value
    return where(count > 0, total.value, REDUCTIONS[name].empty)


class Slots:
    """Room for one unit's terms, and for their reduction's partial derivatives."""

    def __init__(self, terms: Packed, partials: Packed, zero: Value, jets: Jets | None):
        self.terms, self.partials = terms, partials
        self.code, self.zero, self.jets = zero.builder, zero, jets
        self.one = zero.full(1) if jets is None else jets.constant(zero.full(1))
        self.times = operator.mul if jets is None else jets.times

    def reduce(self, name: str, terms: Terms, count: Value) -> Value:
        if name in _JOINS and (self.jets is None or REDUCTIONS[name].partials is None):
            return joined(name, terms, count, self.zero)
        if name == "product":
            total = Variable(self.one)
            with self.code.loop(0, count) as i:
                total.value = self.times(total.value, terms(i))
            return total.value
        self.differentiate(name, terms, count)

        def picked(i: Value) -> Value:
            term, weight = self.terms[i], self.partials[i]
            is_nan = term.differs(term)
            if self.jets is not None:
                term, weight = terms(i), self.jets.everywhere(weight)
            return where((weight > 0) | is_nan, weight * term, 0)

        return joined("sum", picked, count, self.zero)

    def differentiate(self, name: str, terms: Terms, count: Value) -> None:
        """Fills `partials`."""
        if (jets := self.jets) is None or name == "product":
            return self._differentiate(name, terms, count)
        # The others pick among jets by their values, and the pick itself has no slope.
        self._differentiate(name, lambda i: jets.everywhere(terms(i)), count)
        with self.code.loop(0, count) as i:
            self.partials[i] = jets.constant(self.partials[i])

    def _differentiate(self, name: str, terms: Terms, count: Value) -> None:
        with self.code.loop(0, count) as i:
            self.terms[i] = terms(i)
        if name in ("max", "min"):
            return self._extreme(
                joined(name, self.terms.__getitem__, count, self.zero), count
            )
        getattr(self, f"_{name}")(count)

    def _product(self, count: Value) -> None:
        """That of the terms before times that of those after, with no division."""
        before, after = Variable(self.one), Variable(self.one)
        with self.code.loop(0, count) as i:
            self.partials[i] = before.value
            before.value = self.times(before.value, self.terms[i])
        with self.code.loop(1, count + 1) as i:
            self.partials[count - i] = self.times(self.partials[count - i], after.value)
            after.value = self.times(after.value, self.terms[count - i])

    def _extreme(self, total: Value, count: Value) -> None:
        def wins(i: Value, share: Value) -> Value:
            return where(self.terms[i].equals(total), share, 0)

        one = self.zero.full(1)
        share = 1 / at_least(joined("sum", lambda i: wins(i, one), count, self.zero), 1)
        with self.code.loop(0, count) as i:
            self.partials[i] = wins(i, share)

    def _maxabs(self, count: Value) -> None:
        total = joined("maxabs", self.terms.__getitem__, count, self.zero)
        left = Variable(self.zero.full(1))
        with self.code.loop(0, count) as i:
            self.partials[i] = own = where(
                abs(self.terms[i]) < abs(total), 0, left.value
            )
            left.value -= own

    def _median(self, count: Value) -> None:
        """Ranks each term against all, which needs no lane to go its own way."""
        middles = [(n // 2).astype(self.zero.dtype) for n in (count - 1, count)]
        with self.code.loop(0, count) as i:
            own, rank = self.terms[i], Variable(self.zero)
            for start, stop, is_before in (
                (0, i, operator.le),
                (i + 1, count, operator.lt),
            ):
                with self.code.loop(start, stop) as j:
                    rank.value += is_before(self.terms[j], own).astype(own.dtype)
            lower, upper = (rank.value.equals(n).astype(own.dtype) for n in middles)
            self.partials[i] = (lower + upper) * 0.5
