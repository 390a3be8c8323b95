"""Turns an elementwise JAX function into LLVM code, by way of its jaxpr."""

import operator
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal
from jax.typing import DTypeLike

from ...intake import is_traced
from ...neurons import Band, Shape, slope_of
from .._jaxprs import fingerprint, needed_equations
from . import _maths
from ._arrays import MOST_ENTRIES, MOVES, Stored, entrywise, moved, summed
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


def _convert(x: Value, dtype: DTypeLike) -> Value:
    if (x.dtype.kind, np.dtype(dtype).kind) != ("f", "i"):
        return x.astype(dtype)
    # As in XLA, NaN gives 0 and the ends saturate. LLVM leaves these undefined.
    limits = np.iinfo(dtype)
    is_high = x >= -float(limits.min)
    inside = where(x.differs(x) | is_high, 0, at_least(x, float(limits.min)))
    return where(is_high, limits.max, inside.astype(dtype))


maximum, minimum = partial(_extreme, at_least), partial(_extreme, at_most)
_PLAIN: dict[str, Callable] = {
    **{name: getattr(operator, name) for name in ["add", "sub", "mul", "neg", "abs"]},
    **{name: getattr(operator, name) for name in ["lt", "le", "gt", "ge", "xor"]},
    **{name: partial(intrinsic, name) for name in ["sqrt", "floor", "ceil"]},
    **{name: getattr(_maths, name) for name in ["exp", "expm1", "log", "log1p"]},
    **{name: getattr(_maths, name) for name in ["sin", "cos", "tanh", "logistic"]},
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
    "convert_element_type": (_convert, "new_dtype"),
}
_SAME = {"copy", "stop_gradient", "reshape", "squeeze"}
_OF_ARRAYS = {*MOVES, "reduce_sum", "iota", "dynamic_slice"}
_CALLS = {
    "jit": "jaxpr",
    "closed_call": "call_jaxpr",
    "custom_jvp_call": "call_jaxpr",
    "custom_vjp_call": "call_jaxpr",
}


class Untranslatable(Exception):
    """Says what in a function has no native code."""


def _check(closed: Any, width: int) -> None:
    most = MOST_ENTRIES if width == 1 else 1
    if any(is_traced(c) or np.size(c) > most for c in closed.consts):
        raise Untranslatable("an array that it holds")
    for equation in needed_equations(closed.jaxpr):
        name = equation.primitive.name
        if name in _CALLS:
            _check(equation.params[_CALLS[name]], width)
            continue
        known = _OF_ARRAYS if width == 1 else {"broadcast_in_dim"}
        if name not in {*_PLAIN, *_WITH_PARAMETER, *_SAME, *known}:
            raise Untranslatable(f"the primitive `{name}`")
        avals = [var.aval for var in (*equation.invars, *equation.outvars)]
        if any(aval.dtype not in TYPES for aval in avals):
            raise Untranslatable(f"a type in `{name}`")
        # With no other shapes, entry i of a result depends on the entries i alone.
        if width > 1 and any(a.size != 1 and a.shape != (width,) for a in avals):
            raise Untranslatable(f"a shape in `{name}`")
        if equation.params.get("dimensions") and name == "reshape":
            raise Untranslatable("a `reshape` that transposes")
        if name == "dynamic_slice":
            if avals[0].ndim != 1:
                raise Untranslatable("`dynamic_slice` of several axes")
            avals = avals[1:]  # a long array is a field, and stays in memory
        if (
            width == 1
            and name not in _SAME
            and not all(0 < a.size <= most for a in avals)
        ):
            raise Untranslatable(f"a size in `{name}`")
        # LLVM leaves this undefined for some arguments, where XLA does not.
        if name == "div" and avals[-1].dtype.kind == "i":
            raise Untranslatable("`div` of integers")


def _window(
    values: Sequence[Value], start: Value, count: int, length: int
) -> list[Value]:
    if isinstance(values, Stored):
        return values.window(start, count)
    start = at_most(at_least(start, 0), length - count)
    options = [values[i % len(values)] for i in range(length)]
    return [_select(start, *options[i : i + length - count + 1]) for i in range(count)]


def _constants(code: Code, array: Any, dtype: DTypeLike) -> list[Value]:
    return [constant(code, number, dtype) for number in np.ravel(array)]


def _apply(
    code: Code, equation: Any, operands: list[Sequence[Value]]
) -> Sequence[Sequence[Value]]:
    name, params = equation.primitive.name, equation.params
    if name in _CALLS:
        return _evaluate(code, params[_CALLS[name]], operands)
    if name in _SAME:
        return operands
    if name in MOVES:
        return moved(equation, operands)
    if name == "reduce_sum":
        return [summed(equation, *operands)]
    if name == "iota":
        numbers = np.indices(params["shape"])[params["dimension"]]
        return [_constants(code, numbers, params["dtype"])]
    if name == "dynamic_slice":
        values, (start,) = operands
        sizes = equation.outvars[0].aval.size, equation.invars[0].aval.size
        return [_window(values, start, *sizes)]
    if name in _WITH_PARAMETER:
        emit, parameter = _WITH_PARAMETER[name]
        return [entrywise(equation, operands, lambda x: emit(x, params[parameter]))]
    return [entrywise(equation, operands, lambda *own: _PLAIN[name](*alike(*own)))]


def _evaluate(
    code: Code, closed: Any, arguments: Sequence[Sequence[Value]]
) -> list[Sequence[Value]]:
    jaxpr = closed.jaxpr
    known = dict(zip(jaxpr.invars, arguments, strict=True))
    for var, array in zip(jaxpr.constvars, closed.consts, strict=True):
        known[var] = _constants(code, array, var.aval.dtype)

    def read(var: Any) -> Sequence[Value]:
        dtype, is_literal = var.aval.dtype, isinstance(var, Literal)
        return _constants(code, var.val, dtype) if is_literal else known[var]

    for equation in needed_equations(jaxpr):
        results = _apply(code, equation, [*map(read, equation.invars)])
        known.update(zip(equation.outvars, results, strict=True))
    return [*map(read, jaxpr.outvars)]


@dataclass(frozen=True)
class Formula:
    """A function from some numbers to a list of numbers, to be called on `Value`s.

    An argument may also be a `Stored` array, and a result a `Band`.
    """

    jaxpr: Any = field(compare=False)
    structure: Any
    trace: Hashable
    """Formulas that traced the same share their machine code."""

    @staticmethod
    def of(
        function: Callable,
        shapes: Sequence[Shape],
        dtype: DTypeLike,
        width: int = 1,
        order: int = 0,
    ) -> Formula:
        """`function` gets arrays of these shapes, after an axis of `width` whose entries
        it must treat apart. Its results are followed by their derivatives in the first
        argument, up to `order`.
        """

        def typed(y: Any) -> Any:
            if isinstance(y, Band):
                return Band(jnp.asarray(y.start, np.int32), (*map(typed, y.values),))
            return jnp.asarray(y).astype(dtype)

        def derivative(order: int, x: Any, *others: Any) -> list[Any]:
            if not order:
                return [*map(typed, function(x, *others))]
            return slope_of(lambda x: derivative(order - 1, x, *others), x)

        def listed(*arguments: Any) -> list[Any]:
            return [y for own in range(order + 1) for y in derivative(own, *arguments)]

        arguments = (jax.ShapeDtypeStruct((width, *shape), dtype) for shape in shapes)
        jaxpr, results = jax.make_jaxpr(listed, return_shape=True)(*arguments)
        _check(jaxpr, width)
        return Formula(jaxpr, jax.tree.structure(results), fingerprint(jaxpr))

    def __call__(self, x: Value, *others: Value | Stored) -> list[Any]:
        arguments = [own if isinstance(own, Stored) else [own] for own in (x, *others)]
        results = _evaluate(x.builder, self.jaxpr, arguments)
        return self.structure.unflatten(result for (result,) in results)
