"""Turns an elementwise JAX function into LLVM code, by way of its jaxpr."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer
from jax.extend.core import Literal
from jax.typing import DTypeLike

from . import _maths
from ._code import Code
from ._values import TYPES, Value, alike, at_least, at_most, constant, intrinsic, where


def _extreme(bounded: Callable[[Value, Value], Value], a: Value, b: Value) -> Value:
    """A NaN on either side wins, as in XLA."""
    return where(b.differs(b), b, bounded(a, b))


def _sign(x: Value) -> Value:
    return where(x > 0, 1, where(x < 0, -1, x))


def _select(which: Value, chosen: Value, *others: Value) -> Value:
    for number, other in enumerate(others, 1):
        chosen = where(which.equals(number), other, chosen)
    return chosen


def _power(x: Value, y: int) -> Value:
    if y <= 1:
        return x if y == 1 else x.full(1) if y == 0 else 1 / _power(x, -y)
    root = _power(x, y // 2)
    return root * root * x if y % 2 else root * root


maximum, minimum = partial(_extreme, at_least), partial(_extreme, at_most)
_PLAIN: dict[str, Callable[..., Value]] = {
    **{name: getattr(operator, name) for name in ["add", "sub", "mul", "neg", "abs"]},
    **{name: getattr(operator, name) for name in ["lt", "le", "gt", "ge", "xor"]},
    **{name: partial(intrinsic, name) for name in ["sqrt", "floor", "ceil"]},
    **{name: getattr(_maths, name) for name in ["exp", "expm1", "log", "log1p"]},
    **{name: getattr(_maths, name) for name in ["sin", "cos", "tanh", "logistic"]},
    **dict.fromkeys(["copy", "stop_gradient", "broadcast_in_dim"], lambda x: x),
    **dict.fromkeys(["reshape", "squeeze"], lambda x: x),
    "add_any": operator.add,
    "div": operator.truediv,
    "and": operator.and_,
    "or": operator.or_,
    "not": operator.invert,
    "eq": Value.equals,
    "ne": Value.differs,
    "max": maximum,
    "min": minimum,
    "clamp": lambda low, x, high: minimum(maximum(x, low), high),
    "sign": _sign,
    "select_n": _select,
    "square": lambda x: x * x,
    "one_minus_square": lambda x: (1 - x) * (1 + x),
    "rsqrt": lambda x: 1 / intrinsic("sqrt", x),
    "is_finite": lambda x: abs(x) < np.inf,
}
_WITH_PARAMETER: dict[str, tuple[Callable[[Value, Any], Value], str]] = {
    "integer_pow": (_power, "y"),
    "convert_element_type": (Value.astype, "new_dtype"),
}
_CALLS = {
    "jit": "jaxpr",
    "closed_call": "call_jaxpr",
    "custom_jvp_call": "call_jaxpr",
    "custom_vjp_call": "call_jaxpr",
}


class Untranslatable(Exception):
    """Says what in a function has no native code."""


def _check(closed: Any, width: int) -> None:
    if any(isinstance(c, Tracer) or np.size(c) != 1 for c in closed.consts):
        raise Untranslatable("an array that it holds")
    for equation in closed.jaxpr.eqns:
        name = equation.primitive.name
        if name in _CALLS:
            _check(equation.params[_CALLS[name]], width)
            continue
        if name not in _PLAIN | _WITH_PARAMETER:
            raise Untranslatable(f"the primitive `{name}`")
        avals = [var.aval for var in (*equation.invars, *equation.outvars)]
        if any(aval.dtype not in TYPES for aval in avals):
            raise Untranslatable(f"a type in `{name}`")
        # With no other shapes, entry i of a result depends on the entries i alone.
        if any(aval.size != 1 and aval.shape != (width,) for aval in avals):
            raise Untranslatable(f"a shape in `{name}`")
        # LLVM leaves these undefined for some arguments, where XLA does not.
        if avals[-1].dtype.kind == "i" and (
            name == "div" or avals[0].dtype.kind == "f"
        ):
            raise Untranslatable(f"`{name}` to an integer")


def _evaluate(code: Code, closed: Any, arguments: Sequence[Value]) -> list[Value]:
    jaxpr = closed.jaxpr
    known = dict(zip(jaxpr.invars, arguments, strict=True))
    for var, array in zip(jaxpr.constvars, closed.consts, strict=True):
        known[var] = constant(code, array, var.aval.dtype)

    def read(var: Any) -> Value:
        is_literal = isinstance(var, Literal)
        return constant(code, var.val, var.aval.dtype) if is_literal else known[var]

    for equation in jaxpr.eqns:
        name, operands = equation.primitive.name, [*map(read, equation.invars)]
        if name in _CALLS:
            results = _evaluate(code, equation.params[_CALLS[name]], operands)
        elif name in _WITH_PARAMETER:
            emit, parameter = _WITH_PARAMETER[name]
            results = [emit(operands[0], equation.params[parameter])]
        else:
            results = [_PLAIN[name](*alike(*operands))]
        known.update(zip(equation.outvars, results, strict=True))
    return [*map(read, jaxpr.outvars)]


@dataclass(frozen=True, eq=False)
class Formula:
    """A function from some numbers to a list of numbers, to be called on `Value`s."""

    jaxpr: Any

    @staticmethod
    def of(function: Callable, count: int, dtype: DTypeLike, width: int = 1) -> Formula:
        """`function` gets `count` vectors of `width`, and must treat the entries apart."""

        def typed(*arguments: jax.Array) -> list[jax.Array]:
            return [jnp.asarray(y).astype(dtype) for y in function(*arguments)]

        jaxpr = jax.make_jaxpr(typed)(*[jax.ShapeDtypeStruct((width,), dtype)] * count)
        _check(jaxpr, width)
        return Formula(jaxpr)

    def __call__(self, *arguments: Value) -> list[Value]:
        return _evaluate(arguments[0].builder, self.jaxpr, arguments)
