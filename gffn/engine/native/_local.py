"""What happens at one edge or one unit in each sweep, whatever the loops around it."""

import math
import operator
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Protocol

import numpy as np

from ...neurons import Band
from ._arrays import Stored
from ._code import Buffer, Code, Variable
from ._rules import Rules, TransferRules, secant_rule
from ._values import Value


class Rows(Protocol):
    """An array with an entry for each row and example, at the examples in hand."""

    def __getitem__(self, row: Value, /) -> Value: ...
    def __setitem__(self, row: Value, value: Value, /) -> None: ...


class Unit(NamedTuple):
    row: Value
    body: Value
    transfer: Value
    place: Value
    fan_in: Value


def field_name(prefix: str, body: int, field: str) -> str:
    """Of the buffer with a field's values, `"param"`, or its `"dot"` or `"bar"`."""
    return f"{prefix} {body} {field}"


class Local:
    """`rows` has the arrays of a `Frame` that the sweep needs, under the same names."""

    def __init__(
        self,
        code: Code,
        rules: Rules,
        buffers: Mapping[str, Buffer],
        rows: Mapping[str, Rows],
        zero: Value,
    ):
        self.code, self.rules, self.buffers = code, rules, buffers
        self.rows, self.zero, self.bodies = rows, zero, range(len(rules.bodies))

    def times(self, dot: Value, by: Value) -> Value:
        """A tangent times a partial derivative."""
        jets = self.rules.jets
        return dot * by if jets is None or by.lanes == 1 else jets.times(dot, by)

    def owed(self, bar: Value, by: Value) -> Value:
        """A cotangent times a partial derivative."""
        jets = self.rules.jets
        return (
            bar * by
            if jets is None or by.lanes == 1
            else jets.times_transposed(bar, by)
        )

    def _field(self, prefix: str, body: int, field: str, place: Value) -> Any:
        buffer = self.buffers[field_name(prefix, body, field)]
        if not (shape := self.rules.bodies[body].shapes[field]):
            return buffer[place]
        length = math.prod(shape)
        return Stored(buffer + place.astype(np.int64) * length, length)

    def _params(self, body: int, fields: tuple[str, ...], place: Value) -> list[Any]:
        return [self._field("param", body, field, place) for field in fields]

    def _by_dots(
        self, body: int, fields: tuple[str, ...], place: Value, partials: list[Any]
    ) -> list[Value]:
        terms = []
        for field, by in zip(fields, partials, strict=True):
            if field_name("dot", body, field) in self.buffers:
                dot = self._field("dot", body, field, place)
                if isinstance(by, Band):
                    near = dot.window(by.start, len(by.values))
                    terms += map(operator.mul, near, by.values, strict=True)
                else:
                    terms.append(dot * by)
        return terms

    def _term_arguments(self, body: int, place: Value) -> list[Any]:
        rules = self.rules.bodies[body]
        return self._params(body, rules.edge_fields + rules.constants, place)

    def term(self, body: int, place: Value, x: Value) -> Value:
        return self.rules.bodies[body].term(x, *self._term_arguments(body, place))[0]

    def term_partials(self, body: int, place: Value, x: Value) -> list[Any]:
        rules = self.rules.bodies[body]
        return rules.term_partials(x, *self._term_arguments(body, place))

    def term_dot(self, body: int, place: Value, x: Value, x_dot: Value | None) -> Value:
        """Equations (7) to (9)."""
        by_x, *by_field = self.term_partials(body, place, x)
        terms = self._by_dots(
            body, self.rules.bodies[body].edge_fields, place, by_field
        )
        terms += [] if x_dot is None else [self.times(x_dot, by_x)]
        return sum(terms[1:], terms[0]) if terms else self.zero

    def _combine_arguments(self, body: int, unit: Unit, total: Value) -> list[Value]:
        params = self._params(body, self.rules.bodies[body].unit_fields, unit.place)
        return [total, unit.fan_in.astype(total.dtype), *params]

    def _argument(self, unit: Unit, total: Value) -> Value:
        def emit(body: int) -> list[Value]:
            arguments = self._combine_arguments(body, unit, total)
            return self.rules.bodies[body].combine(*arguments)

        return self.code.choose(unit.body, self.bodies, emit, self.zero.lanes)[0]

    def _total(self, unit: Unit) -> Value:
        """It is kept only if some derivative reads it."""
        kept = self.rows.get("arguments")
        return kept[unit.row] if kept else self.zero

    def combine_partials(self, body: int, unit: Unit) -> list[Value]:
        arguments = self._combine_arguments(body, unit, self._total(unit))
        return self.rules.bodies[body].combine_partials(*arguments)

    def _dropped(self, unit: Unit, value: Value) -> Value:
        return value * self.rows["scale"][unit.row] if "scale" in self.rows else value

    def _by_transfer(
        self, unit: Unit, emit: Callable[[TransferRules], list[Value]]
    ) -> Value:
        transfers = self.rules.transfers
        return self.code.choose(unit.transfer, transfers, emit, self.zero.lanes)[0]

    def slope(self, unit: Unit) -> Value:
        """The derivative of the row's value by the transfer function's argument."""
        y = Variable(self.rows["values"][unit.row])
        if "scale" in self.rows:  # dropout has overwritten the transfer's value
            with self.code.when(self.rows["scale"][unit.row].differs(1).any()):
                z = self._argument(unit, self._total(unit))
                y.value = self._by_transfer(unit, lambda own: own.function(z))
        z = self._argument(unit, self._total(unit))
        slope = self._by_transfer(unit, lambda own: own.slope(z, y.value))
        return self._dropped(unit, slope)

    def finish_forward(self, unit: Unit, total: Value) -> None:
        if "arguments" in self.rows:
            self.rows["arguments"][unit.row] = total
        z = self._argument(unit, total)
        y = self._by_transfer(unit, lambda own: own.function(z))
        self.rows["values"][unit.row] = self._dropped(unit, y)

    def finish_direct(self, unit: Unit, total_dot: Value) -> None:
        def emit(body: int) -> list[Value]:
            by_total, *by_field = self.combine_partials(body, unit)
            fields = self.rules.bodies[body].unit_fields
            dots = self._by_dots(body, fields, unit.place, by_field)
            return [sum(dots, self.times(total_dot, by_total))]

        (z_dot,) = self.code.choose(unit.body, self.bodies, emit, self.zero.lanes)
        y_dot = self.times(z_dot, self.slope(unit))
        if "d_entries" in self.rows:
            y_dot += self.rows["d_entries"][unit.row]
        self.rows["d_values"][unit.row] = y_dot

    @property
    def has_baseline(self) -> bool:
        return "baseline values" in self.buffers

    def term_secant(
        self, body: int, place: Value, source: Value, x: Value, slope: Value
    ) -> Value:
        """The term's slope, unless there is a baseline to take a secant from."""
        if not self.has_baseline or self.rules.bodies[body].is_linear:
            return slope
        x0 = self.buffers["baseline values"][source]
        terms = (self.term(body, place, own) for own in (x, x0))
        return secant_rule(x.dtype)(x, x0, *terms, slope)[0]

    def unit_secant(self, unit: Unit, slope: Value) -> Value:
        """Of the row's value as a function of its total."""
        total, total0 = self._total(unit), self.buffers["baseline arguments"][unit.row]
        y, y0 = self.rows["values"][unit.row], self.buffers["baseline values"][unit.row]
        return secant_rule(y.dtype)(total, total0, y, y0, slope)[0]
