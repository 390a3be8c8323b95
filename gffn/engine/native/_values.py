"""Numbers in a function that is being written, with Python's operators on them.

A value is a scalar, or a vector with one example in each lane. Mixing the two gives a
vector, so whatever depends on parameters alone is worked out once for all lanes.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from jax.typing import DTypeLike
from llvmlite import ir

TYPES: dict[np.dtype, Any] = {
    np.dtype(bool): ir.IntType(1),
    np.dtype(np.int32): ir.IntType(32),
    np.dtype(np.int64): ir.IntType(64),
    np.dtype(np.float32): ir.FloatType(),
    np.dtype(np.float64): ir.DoubleType(),
}


def type_of(dtype: DTypeLike, lanes: int = 1) -> Any:
    scalar = TYPES[np.dtype(dtype)]
    return scalar if lanes == 1 else ir.VectorType(scalar, lanes)


def _binary(on_floats: str, on_integers: str, swap: bool = False) -> Callable:
    def operator(self: Value, other: Number) -> Value:
        a, b = alike(self, other)[:: -1 if swap else 1]
        if self.dtype.kind == "f":
            emit = getattr(self.builder, on_floats)
            return a.holding(emit(a.ir, b.ir, flags=self.builder.float_flags))
        return a.holding(getattr(self.builder, on_integers)(a.ir, b.ir))

    return operator


def _comparison(sign: str) -> Callable:
    def operator(self: Value, other: Number) -> Value:
        (a, b), builder = alike(self, other), self.builder
        if self.dtype.kind != "f":
            compare = builder.icmp_unsigned if a.dtype == bool else builder.icmp_signed
        else:  # a NaN is unequal to everything, and in no other relation
            compare = builder.fcmp_unordered if sign == "!=" else builder.fcmp_ordered
        return a.holding(compare(sign, a.ir, b.ir), bool)

    return operator


@dataclass(frozen=True, eq=False)
class Value:
    builder: Any
    ir: Any
    dtype: np.dtype

    __add__, __radd__ = _binary("fadd", "add"), _binary("fadd", "add", True)
    __sub__, __rsub__ = _binary("fsub", "sub"), _binary("fsub", "sub", True)
    __mul__, __rmul__ = _binary("fmul", "mul"), _binary("fmul", "mul", True)
    __truediv__, __rtruediv__ = _binary("fdiv", ""), _binary("fdiv", "", True)
    # For counts and indices, which are never negative.
    __floordiv__, __mod__ = _binary("", "udiv"), _binary("", "urem")
    __and__, __or__, __xor__ = (
        _binary("", "and_"),
        _binary("", "or_"),
        _binary("", "xor"),
    )
    __lshift__, __rshift__ = _binary("", "shl"), _binary("", "ashr")
    __lt__, __le__, __gt__, __ge__ = map(_comparison, ["<", "<=", ">", ">="])
    equals, differs = map(_comparison, ["==", "!="])

    def __neg__(self) -> Value:
        negate = self.builder.fneg if self.dtype.kind == "f" else self.builder.neg
        return self.holding(negate(self.ir))

    def __invert__(self) -> Value:
        return self ^ (True if self.dtype == bool else -1)

    def __abs__(self) -> Value:
        if self.dtype.kind == "f":
            return intrinsic("fabs", self)
        return where(self < 0, -self, self)

    def __bool__(self) -> bool:
        raise TypeError("A value is known only when its code runs; use `Code.when`.")

    def __getitem__(self, lane: int) -> Value:
        if self.lanes == 1:
            return self
        return self.holding(self.builder.extract_element(self.ir, _index(lane)))

    def __iter__(self) -> Any:
        return map(self.__getitem__, range(self.lanes))

    @property
    def lanes(self) -> int:
        return getattr(self.ir.type, "count", 1)

    def holding(self, value: Any, dtype: DTypeLike | None = None) -> Value:
        return Value(
            self.builder, value, self.dtype if dtype is None else np.dtype(dtype)
        )

    def full(self, number: float) -> Value:
        """A constant of the same type."""
        return constant(self.builder, number, self.dtype).spread(self.lanes)

    def spread(self, lanes: int) -> Value:
        """A scalar in every lane."""
        if self.lanes == lanes:
            return self
        assert self.lanes == 1
        vector = ir.Constant(type_of(self.dtype, 2), None)
        first = self.holding(self.builder.insert_element(vector, self.ir, _index(0)))
        return shuffle(first, first, [0] * lanes)

    def astype(self, dtype: DTypeLike) -> Value:
        old, new = self.dtype, np.dtype(dtype)
        if old == new:
            return self
        if new.kind == "b":
            return self.differs(0)
        grows = new.itemsize > old.itemsize
        cast = {
            "bf": "uitofp",
            "bi": "zext",
            "if": "sitofp",
            "fi": "fptosi",
            "ff": "fpext" if grows else "fptrunc",
            "ii": "sext" if grows else "trunc",
        }[old.kind + new.kind]
        emit = getattr(self.builder, cast)
        return self.holding(emit(self.ir, type_of(new, self.lanes)), new)

    def view(self, kind: str) -> Value:
        """The same bits as an integer, `"i"`, or as a float, `"f"`."""
        dtype = np.dtype(f"{kind}{self.dtype.itemsize}")
        bits = self.builder.bitcast(self.ir, type_of(dtype, self.lanes))
        return self.holding(bits, dtype)

    def any(self) -> Value:
        if self.lanes == 1:
            return self
        bits = self.builder.bitcast(self.ir, ir.IntType(self.lanes))
        return self.holding(self.builder.icmp_unsigned("!=", bits, bits.type(0)))


type Number = Value | float


def _index(lane: int) -> Any:
    return ir.Constant(ir.IntType(32), lane)


def constant(builder: Any, number: Any, dtype: DTypeLike) -> Value:
    with np.errstate(over="ignore"):
        number = np.asarray(number).astype(dtype)
    return Value(builder, ir.Constant(type_of(dtype), number.item()), number.dtype)


def alike(*numbers: Number) -> list[Value]:
    """The numbers with the type of the values among them, and their most lanes."""
    model = max((n for n in numbers if isinstance(n, Value)), key=lambda n: n.lanes)
    return [
        n.spread(model.lanes) if isinstance(n, Value) else model.full(n)
        for n in numbers
    ]


def where(condition: Value, chosen: Number, other: Number) -> Value:
    a, b = alike(chosen, other)
    lanes = max(a.lanes, condition.lanes)
    a, b = a.spread(lanes), b.spread(lanes)
    return a.holding(a.builder.select(condition.ir, a.ir, b.ir))


def at_least(x: Value, bound: Number) -> Value:
    """A NaN in `x` stays, and the form is one instruction on every target."""
    return where(x < bound, bound, x)


def at_most(x: Value, bound: Number) -> Value:
    return where(x > bound, bound, x)


def shuffle(a: Value, b: Value, lanes: list[int]) -> Value:
    """Picks lanes from `a` and `b` joined."""
    if len(lanes) == 1:
        return (a, b)[lanes[0] // a.lanes][lanes[0] % a.lanes]
    mask = ir.Constant(type_of(np.int32, len(lanes)), lanes)
    return a.holding(a.builder.shuffle_vector(a.ir, b.ir, mask))


def stack(scalars: list[Value]) -> Value:
    vector = scalars[0].spread(len(scalars))
    for lane, scalar in enumerate(scalars[1:], 1):
        insert = vector.builder.insert_element
        vector = vector.holding(insert(vector.ir, scalar.ir, _index(lane)))
    return vector


def fold(x: Value, lanes: int = 1) -> Value:
    """Adds up a vector's pieces of so many lanes, in a chain that products fuse into."""
    if x.lanes == lanes:
        return x
    first, *others = (
        shuffle(x, x, [*range(start, start + lanes)])
        for start in range(0, x.lanes, lanes)
    )
    return sum(others, first)


def lane_sum(x: Value) -> Value:
    while x.lanes > 1:
        x = fold(x, x.lanes // 2)
    return x


def _exchange(a: Value, b: Value, distance: int) -> tuple[Value, Value]:
    """Swaps the lanes of `a` that have the bit `distance` with those of `b` that lack it."""
    n = a.lanes
    low = [n + i - distance if i & distance else i for i in range(n)]
    high = [n + i if i & distance else i + distance for i in range(n)]
    return shuffle(a, b, low), shuffle(a, b, high)


def transposed(rows: list[Value]) -> list[Value]:
    """Of a square. Each round swaps one bit of the row's number with that of the lane's."""
    rows = [*rows]
    for distance in (1 << bit for bit in range(len(rows).bit_length() - 1)):
        for i in (i for i in range(len(rows)) if not i & distance):
            rows[i], rows[i + distance] = _exchange(
                rows[i], rows[i + distance], distance
            )
    return rows


def row_sums(rows: list[Value]) -> Value:
    """The sum of `transposed(rows)`, which can add each pair as soon as it has met."""
    distance = 1
    while len(rows) > 1:
        pairs = (
            _exchange(a, b, distance)
            for a, b in zip(rows[::2], rows[1::2], strict=True)
        )
        rows, distance = [a + b for a, b in pairs], 2 * distance
    return rows[0]


def call(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    """Calls a function that LLVM or the process provides."""
    module = builder.module
    if name not in module.globals:
        ir.Function(module, ir.FunctionType(result, [a.type for a in arguments]), name)
    return builder.call(module.globals[name], arguments)


def intrinsic(name: str, *numbers: Number) -> Value:
    """One of LLVM's elementwise functions, such as `"sqrt"` or `"fma"`."""
    first, *_ = values = alike(*numbers)
    suffix = f"v{first.lanes}" * (first.lanes > 1) + f"f{8 * first.dtype.itemsize}"
    arguments = [value.ir for value in values]
    return first.holding(
        call(first.builder, f"llvm.{name}.{suffix}", first.ir.type, *arguments)
    )
