"""Elementary functions as arithmetic on whole vectors, right to a few ulp.

LLVM would call libm once for each lane. Each function here reduces its argument to a
short interval, on which a few terms of a series suffice.
"""

import math
from collections.abc import Callable, Iterable
from decimal import Context
from fractions import Fraction
from functools import cache, partial, wraps
from itertools import count, takewhile

import numpy as np
lazy from numpy.polynomial import Polynomial

from ._code import Variable
from ._values import Value, at_least, at_most, intrinsic, where

_fma = partial(intrinsic, "fma")
_round = partial(intrinsic, "roundeven")
_LN2 = Fraction(Context(prec=60).ln(2))


@cache
def _half_pi(bits: int = 1400) -> Fraction:
    """By Machin's formula, pi / 4 = 4 atan(1 / 5) - atan(1 / 239)."""

    def atan_of_inverse(n: int) -> int:
        terms = ((1 << bits) // (k * n**k) for k in count(1, 2))
        return sum((-1) ** i * t for i, t in enumerate(takewhile(bool, terms)))

    return Fraction(8 * atan_of_inverse(5) - 2 * atan_of_inverse(239), 1 << bits)


def _exactly(function: Callable[[Value], Value]) -> Callable[[Value], Value]:
    @wraps(function)
    def exact(x: Value) -> Value:
        with x.builder.exact():
            return function(x)

    return exact


def _horner(x: Value, coefficients: Iterable[float]) -> Value:
    *others, last = coefficients
    total = x.full(last)
    for coefficient in reversed(others):
        total = _fma(total, x, coefficient)
    return total


def _series(x: Value, coefficients: Iterable[float], reach: float) -> Value:
    """As many terms as matter in 1 + x * series, where `|x| <= reach`."""
    least = float(np.finfo(x.dtype).eps) / (4 * reach)
    terms = takewhile(
        lambda t: abs(t[1]) * reach ** t[0] > least, enumerate(coefficients)
    )
    return _horner(x, [coefficient for _, coefficient in terms])


def _less_multiple(x: Value, n: Value, period: Fraction, pieces: int) -> Value:
    """`x - n * period`, with the period as the sum of so many floats."""
    for _ in range(pieces):
        piece = float(x.dtype.type(period))
        x, period = _fma(n, -piece, x), period - Fraction(piece)
    return x


def _power_of_two(n: Value) -> Value:
    """Of an integer within the exponent's range."""
    info = np.finfo(f"f{n.dtype.itemsize}")
    return ((n + (info.maxexp - 1)) << info.nmant).view("f")


def _multiples(x: Value, period: Fraction, pieces: int) -> tuple[Value, Value]:
    """The integer n and the smallest r, for which x = n * period + r."""
    # A sum with this number is rounded to an integer, which its last bits hold.
    shifter = x.full(1.5 * 2.0 ** np.finfo(x.dtype).nmant)
    shifted = _fma(x, float(1 / period), shifter)
    r = _less_multiple(x, shifted - shifter, period, pieces)
    return shifted.view("i") - shifter.view("i"), r


def _exp_parts(x: Value) -> tuple[Value, Value]:
    """The integer n and q, for which exp(x) = 2^n (1 + q)."""
    n, r = _multiples(x, _LN2, 2)
    tail = _series(r, (1 / math.factorial(k) for k in count(2)), math.log(2) / 2)
    return n, _fma(r * r, tail, r)


@_exactly
def exp(x: Value) -> Value:
    bound = np.finfo(x.dtype).maxexp
    n, q = _exp_parts(at_most(at_least(x, -bound), bound))
    # 2^n itself is out of range where the result is nearly so, but its root is not.
    half = _power_of_two(n >> 1)
    return _fma(q, half, half) * _power_of_two(n - (n >> 1))


@_exactly
def expm1(x: Value) -> Value:
    info = np.finfo(x.dtype)
    n, q = _exp_parts(at_most(at_least(x, -info.nmant), math.log(info.max) + 0.1))
    half = _power_of_two(n - 1)
    return _fma(q, half, half - 0.5) * 2


def _lambert(r: Value) -> tuple[Value, Value]:
    """tanh(r) = r / (1 + r^2 / (3 + r^2 / (5 + ...))) as one fraction, for |r| < 0.18."""
    square, top, bottom = Polynomial([0, 1]), Polynomial([0]), Polynomial([1])
    for k in range(5 if r.dtype == np.float32 else 11, 0, -2):
        top, bottom = bottom, k * bottom + square * top
    odd, even = (_horner(r * r, own.trim().coef / bottom(0)) for own in (top, bottom))
    return r * odd, even


@_exactly
def tanh(x: Value) -> Value:
    """By the addition theorem, for x = n log(2) / 2 + r.

    The first summand's tanh is (s - 1) / (s + 1), where s = 2^n.
    """
    n, r = _multiples(at_most(at_least(x, -20), 20), _LN2 / 2, 1)
    (odd, even), s = _lambert(r), _power_of_two(n)
    less, more = s - 1, s + 1
    return _fma(less, even, more * odd) / _fma(more, even, less * odd)


def logistic(x: Value) -> Value:
    return 1 / (1 + exp(-x))


@_exactly
def log(x: Value) -> Value:
    info = np.finfo(x.dtype)
    is_subnormal = x < info.tiny
    bits = where(is_subnormal, x * 2.0**info.nmant, x).view("i")
    # x = 2^n m, with m between the square roots of 1/2 and of 2.
    n = (bits - x.full(math.sqrt(0.5)).view("i")) >> info.nmant
    m = (bits - (n << info.nmant)).view("f")
    n = where(is_subnormal, n - info.nmant, n).astype(np.int32).astype(x.dtype)
    # log m = 2 atanh(s) = 2 s + 2 s^3 / 3 + ..., and 2 s = f - f s spares a rounding.
    f = m - 1
    s, reach = f / (m + 1), (3 - math.sqrt(8)) ** 2
    tail = s * s * _series(s * s, (2 / k for k in count(3, 2)), reach)
    y = _less_multiple(_fma(s, tail - f, f), -n, _LN2, 2)
    y = where(x > 0, y, where(x.equals(0), x.full(-math.inf), math.nan))
    return where(x.equals(math.inf), x, y)


@_exactly
def log1p(x: Value) -> Value:
    u = 1 + x
    lost = (x - (u - 1)) / u  # the sum's rounding error, times the slope of log
    return log(u) + where(lost.equals(lost), lost, 0)


def _two_sum(a: Value, b: Value) -> tuple[Value, Value]:
    """The rounded sum, and its error."""
    total = a + b
    share = total - a
    return total, (a - (total - share)) + (b - share)


def _far_quadrants(x: Value) -> tuple[Value, Value]:
    """As `_quadrants`, for any `x`: Payne and Hanek's reduction.

    2 / pi is cut into digits. The product of `x` with each is exactly two floats, of
    which only the remainders modulo 4 matter.
    """
    code, info = x.builder, np.finfo(x.dtype)
    base, length = 2 ** (info.nmant + 1), info.maxexp // (info.nmant + 1) + 4
    digits = [int(base**k / _half_pi()) % base for k in range(1, length + 1)]
    table = code.table(np.array(digits, x.dtype))
    scaled = Variable(x)
    turns, head, tail = (Variable(x.full(0)) for _ in range(3))
    with code.loop(0, length) as k:
        scaled.value *= 1 / base
        high = scaled.value * table[k]
        for part in high, _fma(scaled.value, table[k], -high):
            part = part - 4 * _round(part * 0.25)
            total, error = _two_sum(head.value, part)
            whole = _round(total)
            turns.value += whole
            head.value, tail.value = _two_sum(total - whole, tail.value + error)
    return turns.value, head.value * (math.pi / 2)


def _quadrants(x: Value) -> tuple[Value, Value]:
    """n and r, for which x = n pi / 2 + r up to whole turns, and |r| <= pi / 4."""
    n = Variable(_round(x * (2 / math.pi)))
    r = Variable(_less_multiple(x, n.value, _half_pi(), 3))
    is_far = abs(x) > 2.0 ** (np.finfo(x.dtype).nmant // 2 + 2)
    with x.builder.when(is_far.any()):
        for variable, far in zip((n, r), _far_quadrants(x), strict=True):
            variable.value = where(is_far, far, variable.value)
    return n.value, r.value


def _sine(x: Value, quadrants_ahead: int) -> Value:
    n, r = _quadrants(x)
    n = (n + 1.5 * 2.0 ** np.finfo(x.dtype).nmant).view("i") + quadrants_ahead
    square, reach = r * r, (math.pi / 4) ** 2

    def tail(first: int) -> Value:
        terms = ((-1) ** (k // 2) / math.factorial(k) for k in count(first, 2))
        return square * _series(square, terms, reach)

    y = where((n & 1).equals(0), _fma(r, tail(3), r), 1 + tail(2))
    return where((n & 2).equals(0), y, -y)


@_exactly
def sin(x: Value) -> Value:
    return _sine(x, 0)


@_exactly
def cos(x: Value) -> Value:
    return _sine(x, 1)
