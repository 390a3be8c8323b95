"""A population's sweeps in XLA: a loop over steps, each some units of one level.

The members' rows follow each other in one array of `[rows, batch]`, whose last row stays
zero. A step pads every unit's edges to the largest fan-in, and works out each kind for all
its units. Where a kind does not apply it gets ones, at which formulas are safest.
"""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from ...compiler import TransferGroup
from ...compiler.members import words
from ...neurons import REDUCTIONS, Transfer, evolve, written_out
from .._combine import combine, combine_partials
from ._route import Columns, Members, Rows

type Tape = Float[Array, "rows batch"]


def decoded(floats: Array) -> Int[Array, " words"]:
    return words.decoded(lax.bitcast_convert_type(floats.reshape(-1, 2), jnp.int32))


def _at(array: Array, places: Array) -> Array:
    return jnp.take(array, places, 0, mode="clip")


def _lifted(mask: Array, like: Array) -> Array:
    return mask.reshape(*mask.shape, *[1] * (like.ndim - mask.ndim))


def _only(mask: Array, array: Array, fill: float = 0) -> Array:
    """The mask's axes are the array's first."""
    return jnp.where(_lifted(mask, array), array, fill)


def _transfer(group: TransferGroup, z: Array) -> Array:
    transfer = group.skeleton.build()
    if isinstance(transfer, Transfer):
        return transfer(z)
    each = jax.vmap(lambda z: jnp.asarray(transfer(z), z.dtype))
    return each(z.reshape(z.size, *[1] * group.width)).reshape(z.shape)


def _slope(group: TransferGroup, z: Array, y: Array) -> Array:
    if isinstance(transfer := group.skeleton.build(), Transfer):
        return jnp.broadcast_to(transfer.slope(z, y), z.shape)
    return jax.jvp(lambda z: _transfer(group, z), (z,), (jnp.ones_like(z),))[1]


class XlaSweeps:
    def __init__(self, members: Members, is_differentiable: bool):
        self.members, self.capacity = members, members.capacity
        self.is_differentiable, self.sizes = is_differentiable, members.capacity.sizes
        starts = words.starts(self.capacity)
        self.tables = words.Sections(*jnp.split(decoded(members.words), starts[1:]))
        self.is_shared = members.x.ndim == 2
        copies = 1 if self.is_shared else self.capacity.n_members
        self.n_inputs = copies * self.capacity.n_inputs
        units = jnp.arange(self.sizes.units, dtype=jnp.int32)
        self.member = jnp.searchsorted(self.tables.first_units[1:-1], units, "right")
        self.steps, self.n_steps = self._schedule(units)

    def _schedule(self, units: Array) -> tuple[Int[Array, "steps width"], Array]:
        """The units of each step, padded with one past the last, and how many are used."""
        sizes, tables = self.sizes, self.tables
        width = max(min(sizes.units // sizes.levels, sizes.edges // sizes.fan_in), 1)
        count = sizes.levels + sizes.units // width
        is_live = units < (tables.first_units[:-1] + tables.live_units)[self.member]
        level, order = lax.sort_key_val(
            _only(is_live, tables.levels, words.LIMIT), units
        )
        slot = (units - jnp.searchsorted(level, level)) % width
        is_live = level < words.LIMIT
        step = jnp.cumsum(is_live & (slot == 0), dtype=jnp.int32) - 1
        steps = jnp.full((count, width), sizes.units, jnp.int32)
        return steps.at[_only(is_live, step, count), slot].set(order), step[-1] + 1

    def rows(self, member: Array, local: Array) -> Array:
        n_inputs, member = self.capacity.n_inputs, _lifted(member, local)
        first = self.n_inputs - n_inputs + self.tables.first_units[member]
        own_inputs = 0 if self.is_shared else member * n_inputs
        return local + jnp.where(local < n_inputs, own_inputs, first)

    @cached_property
    def _exits(self) -> Int[Array, "members outputs"]:
        count = self.capacity.n_members
        own = self.tables.exits.reshape(count, -1)
        return self.rows(jnp.arange(count, dtype=jnp.int32), own)

    def _tape(self, x: Rows) -> Tape:
        inputs = x.swapaxes(-1, -2).reshape(self.n_inputs, x.shape[-2])
        return jnp.pad(inputs, ((0, self.sizes.units + 1), (0, 0)))

    def _loop[State](
        self, step: Callable[[Array, State], State], state: State, reverse: bool = False
    ) -> State:
        # JAX can transpose only a loop of known length.
        count = len(self.steps) if self.is_differentiable else self.n_steps

        def turn(i: Array, state: State) -> State:
            return step(self.steps[count - 1 - i if reverse else i], state)

        return lax.fori_loop(0, count, turn, state)

    def _values(self) -> Tape:
        def step(units: Array, values: Tape) -> Tape:
            own = _Step(self, units, values)
            return own.written(values, own.value())

        return self._loop(step, self._tape(self.members.x))

    def forward(self) -> Rows:
        """Definition 7."""
        return _at(self._values(), self._exits).swapaxes(1, 2)

    def direct(self, dots: Columns, x_dot: Rows | None) -> Rows:
        """Theorem 1."""
        values = self._values()

        def step(units: Array, tape: Tape) -> Tape:
            own = _Step(self, units, values)
            by_source, by_column = own.partials([*dots])
            y_dot = (by_source * _at(tape, own.sources)).sum(1)
            for column, by in by_column.items():
                term = by * own.read(column, dots[column], own.is_real, 0)
                term = term.sum(1) if own.is_on_edges(column) else term
                y_dot += term.sum(tuple(range(2, term.ndim)))
            return own.written(tape, y_dot)

        start = jnp.zeros_like(values) if x_dot is None else self._tape(x_dot)
        return _at(self._loop(step, start), self._exits).swapaxes(1, 2)

    def backprop(
        self, y_bar: Rows, wanted: Sequence[int], to_inputs: bool
    ) -> tuple[Columns, Rows | None]:
        """Theorems 2 to 5."""
        values, x = self._values(), self.members.x

        def step(units: Array, state: tuple[Tape, Any]) -> tuple[Tape, Any]:
            (tape, bars), own = state, _Step(self, units, values)
            by_source, by_column = own.partials(wanted)
            bar = _at(tape, self.n_inputs + units)
            tape = tape.at[own.sources].add(_only(own.mask, by_source * bar[:, None]))
            for column, by in by_column.items():
                seed = bar[:, None] if own.is_on_edges(column) else bar
                sums = (by * _lifted(seed, by)).sum(seed.ndim - 1)
                bars = bars | {column: own.added(column, bars[column], sums)}
            return tape, bars

        tape = jnp.zeros_like(values).at[self._exits].add(y_bar.swapaxes(1, 2))
        bars = {c: jnp.zeros_like(self.members.columns[c]) for c in wanted}
        tape, bars = self._loop(step, (tape, bars), reverse=True)
        x_bar = tape[: self.n_inputs].reshape(x.swapaxes(-1, -2).shape).swapaxes(-1, -2)
        return bars, x_bar if to_inputs else None


class _Step:
    """Arrays have the axes `[units, batch]`, or on edges `[units, slots, batch]`."""

    def __init__(self, sweeps: XlaSweeps, units: Array, values: Tape):
        self.sweeps, self.capacity, self.units = sweeps, sweeps.capacity, units
        tables, self.is_real = sweeps.tables, units < sweeps.sizes.units
        first = _at(tables.first_edges, units)
        fan_in = _at(tables.first_edges, units + 1) - first
        slots = jnp.arange(sweeps.sizes.fan_in, dtype=jnp.int32)[None]
        self.edges, self.mask = first[:, None] + slots, slots < fan_in[:, None]
        self.fan_in = fan_in[:, None].astype(values.dtype)
        rows = sweeps.rows(_at(sweeps.member, units), _at(tables.sources, self.edges))
        self.sources = _only(self.mask, rows, len(values) - 1)
        self.x = _at(values, self.sources)
        body, self.transfer = words.halves(_at(tables.kinds, units))
        self.bodies = [
            _Body(self, number, self.is_real & (body == number))
            for number in range(len(self.capacity.families))
        ]
        self.z = _sum([_only(own.units, own.argument()) for own in self.bodies])

    def is_on_edges(self, column: int) -> bool:
        return self.capacity.fields[column].scope == "edge"

    def _places(self, column: int, units: Array) -> tuple[Array, Array]:
        if self.is_on_edges(column):
            return self.edges, self.mask & units[:, None]
        return self.units, units

    def read(self, column: int, array: Array, units: Array, fill: float) -> Array:
        """A column's entries for some of the units, with an axis for the batch."""
        places, mask = self._places(column, units)
        own = _at(array.reshape(-1, *self.capacity.fields[column].shape), places)
        return jnp.expand_dims(_only(mask, own, fill), places.ndim)

    def added(self, column: int, array: Array, entries: Array) -> Array:
        places, mask = self._places(column, self.is_real)
        own = array.reshape(-1, *self.capacity.fields[column].shape)
        return own.at[_only(mask, places, len(own))].add(entries).ravel()

    def written(self, tape: Tape, rows: Array) -> Tape:
        return tape.at[self.sweeps.n_inputs + self.units].set(_only(self.is_real, rows))

    def _by_transfer(self, function: Callable[[TransferGroup, Array], Array]) -> Array:
        parts = []
        for number, group in enumerate(self.capacity.transfers):
            own = self.is_real & (self.transfer == number)
            parts.append(_only(own, function(group, _only(own, self.z, 1))))
        return _sum(parts)

    def value(self) -> Array:
        return self._by_transfer(_transfer)

    def partials(self, wanted: Sequence[int]) -> tuple[Array, dict[int, Array]]:
        """Those of the units' values, by their sources and by the wanted columns."""
        slope = self._by_transfer(lambda own, z: _slope(own, z, _transfer(own, z)))
        by_source, by_column = zip(
            *(b.partials(slope) for b in self.bodies), strict=True
        )
        return _sum(by_source), {
            c: _sum([own[c] for own in by_column if c in own]) for c in wanted
        }


def _sum(parts: Sequence[Array]) -> Array:
    return sum(parts[1:], parts[0])


class _Body:
    """The units of one family in a step."""

    def __init__(self, step: _Step, number: int, units: Array):
        self.step, self.units, self.mask = step, units, step.mask & units[:, None]
        self.family = family = step.capacity.families[number]
        self.columns = step.capacity.body_columns[number]
        self.terms = self.x = _only(self.mask, step.x, 1)
        self.reduction = REDUCTIONS[family.neuron.reduction if family else "sum"]
        if family is not None:
            arrays = step.sweeps.members.columns
            own = {
                n: step.read(c, arrays[c], units, 1) for n, c in self.columns.items()
            }
            self.neuron = evolve(family.neuron, **own)
            self.terms = jnp.broadcast_to(self.neuron.term(self.x), self.x.shape)
        total = self.reduction.reduce(self.terms, self.mask[..., None])
        self.total = _only(
            units, _only(self.mask[:, 0], total, self.reduction.empty), 1
        )

    def argument(self) -> Array:
        if self.family is None:
            return self.total
        return combine(self.neuron, self.total, self.step.fan_in)

    def partials(self, slope: Array) -> tuple[Array, dict[int, Array]]:
        """Equations (7) to (9)."""
        if self.family is None:
            return _only(self.mask, jnp.broadcast_to(slope[:, None], self.x.shape)), {}
        by_total, by_unit = combine_partials(self.neuron, self.total, self.step.fan_in)
        by_term = jnp.broadcast_to((slope * by_total)[:, None], self.x.shape)
        if self.reduction.partials is not None:
            by_term *= self.reduction.partials(self.terms, self.mask[..., None])
        by_x, by_edge = self.neuron.term_partials(self.x)
        found = {}
        for outer, mask, by_field in (
            (by_term, self.mask, by_edge),
            (slope, self.units, by_unit),
        ):
            for name, by in by_field.items():
                shape = self.family.shapes[name]
                by = jnp.broadcast_to(written_out(by, shape), (*outer.shape, *shape))
                found[self.columns[name]] = _only(mask, _lifted(outer, by) * by)
        return _only(self.mask, by_term * by_x), found
