"""The steps that are not linear, on rows that carry jets; see `Route.channels`.

Each is its ordinary forward rule, which JAX differentiates twice in its argument. The
two derivative sweeps are JAX's derivatives of that, one step at a time.
"""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from ...compiler import Skeleton
from ...compiler.xla import Block, Finish, Mapped, Sparse, Tables
from ...neurons import REDUCTIONS, has_slope, obeying_slopes
from .._frame import Frame

type Operation = Block | Mapped | Finish
type Params = dict[int, Array]


class Jet(NamedTuple):
    value: Array
    gradient: list[Array]
    laplacian: Array


def is_plain(op: Sparse | Operation, tables: Tables, frame: Frame) -> bool:
    """Whether a step is linear, and treats all channels alike, as so many examples."""
    if frame.channels == 1 or isinstance(op, Sparse):
        return True
    if not isinstance(op, Block) or op.family.linear_field is None:
        return False
    sources, (n_inputs, batch) = tables.sources, frame.x.shape
    is_first = isinstance(sources, np.ndarray) and (sources < n_inputs).all()
    return op.masked or not (is_first and batch and n_inputs <= frame.channels - 2)


def _of_inputs(function: Callable, x: Jet) -> Jet:
    """For a linear function of the inputs, whose derivatives all examples share."""
    y = function(x.value)
    firsts = [part[..., :1] for part in (*x.gradient, x.laplacian)]
    shared = jnp.split(function(jnp.concatenate(firsts, -1)), len(firsts), -1)
    *gradient, laplacian = (jnp.broadcast_to(part, y.shape) for part in shared)
    return Jet(y, gradient, laplacian)


def _square(x: Jet) -> Array:
    return sum((g * g for g in x.gradient[1:]), x.gradient[0] ** 2)


def _elementwise(function: Callable, x: Jet) -> Jet:
    """For a function T of each entry: T' g, and T' l + T'' (g . g)."""
    one = (jnp.ones_like(x.value),)
    (y, slope), (_, bend) = jax.jvp(
        lambda value: jax.jvp(function, (value,), one), (x.value,), one
    )
    gradient = [slope * g for g in x.gradient]
    return Jet(y, gradient, slope * x.laplacian + bend * _square(x))


def _separable(function: Callable, x: Jet) -> Jet:
    """For a sum of functions t of single entries: the sums of the same terms."""
    y, slope = jax.linearize(function, x.value)
    square = _square(x)
    _, bend = jax.jvp(
        lambda value: jax.jvp(function, (value,), (square,))[1],
        (x.value,),
        (jnp.ones_like(x.value),),
    )
    *gradient, laplacian = jax.vmap(slope)(jnp.stack([*x.gradient, x.laplacian]))
    return Jet(y, gradient, laplacian + bend)


def _general(function: Callable, x: Jet) -> Jet:
    """For any N: dN g, and dN l + trace(g' d2N g)."""

    def along(g: Array) -> tuple[Array, Array]:
        return jax.jvp(lambda v: jax.jvp(function, (v,), (g,))[1], (x.value,), (g,))

    y, laplacian = jax.jvp(function, (x.value,), (x.laplacian,))
    gradient, bends = jax.vmap(along)(jnp.stack(x.gradient))
    return Jet(y, [*gradient], laplacian + bends.sum(0))


@dataclass
class _Held:
    """Stands in for an array of the frame, of which a step uses one part."""

    part: Any = None

    @property
    def dtype(self) -> np.dtype:
        return self.part.dtype

    def read(self, index: object, fill: object = None) -> Array:
        return self.part

    def set(self, index: object, values: Array) -> None:
        self.part = values


class Rules:
    """`ordinary` is the step's forward rule on plain rows."""

    def __init__(self, ordinary: Callable[[Any, Tables, Frame], None], frame: Frame):
        self.ordinary, self.channels = ordinary, frame.channels
        # See `_planning.device_for`.
        self.are_apart = frame.cpu is None

    def _split(self, rows: Array) -> Jet:
        if self.are_apart:
            parts = jnp.split(rows, self.channels, -1)
        else:
            shape = *rows.shape[:-1], rows.shape[-1] // self.channels, self.channels
            parts = jnp.unstack(rows.reshape(shape), axis=-1)
        return Jet(parts[0], [*parts[1:-1]], parts[-1])

    def _join(self, jet: Jet) -> Array:
        parts = jax.tree.leaves(jet)
        if self.are_apart:
            return jnp.concatenate(parts, -1)
        return jax.lax.collapse(jnp.stack(parts, -1), -2)

    def _function(
        self, op: Operation, tables: Tables, frame: Frame
    ) -> Callable[[Params, Jet], Jet]:
        lift = _general
        if isinstance(op, Finish) and has_slope(transfer := op.transfer.build()):
            skeleton, _ = Skeleton.of(obeying_slopes(transfer))
            lift, op = _elementwise, op._replace(transfer=skeleton)
        elif isinstance(op, Block) and op.family.linear_field is not None:
            lift = _of_inputs
        elif isinstance(op, Block):
            is_sum = REDUCTIONS[op.family.neuron.reduction].partials is None
            lift = _separable if is_sum else _general

        def plain(params: Params, x: Array) -> Array:
            own: Any = copy.copy(frame)
            own.params = {column: _Held(part) for column, part in params.items()}
            own.values, own.arguments, own.cpu = _Held(x), _Held(), None
            self.ordinary(op, tables, own)
            return jnp.broadcast_to(own.values.part, (*tables.rows.shape, x.shape[-1]))

        return lambda params, x: lift(lambda value: plain(params, value), x)

    def _point(self, op: Operation, tables: Tables, frame: Frame) -> tuple[Params, Jet]:
        params = {c: frame.params[c].read(own, 1) for c, own in tables.params.items()}
        if isinstance(op, Finish):
            return params, self._split(frame.arguments.read(tables.rows))
        return params, self._split(frame.values.read(tables.sources))

    def forward(self, op: Operation, tables: Tables, frame: Frame) -> None:
        params, x = self._point(op, tables, frame)
        if isinstance(op, Finish):
            frame.arguments.set(tables.rows, total := frame.values.read(tables.rows))
            x = self._split(total)
        y = self._function(op, tables, frame)(params, x)
        frame.values.set(tables.rows, self._join(y))

    def _moving(
        self, op: Operation, tables: Tables, frame: Frame
    ) -> tuple[Callable[[Params, Jet], Jet], Params, Jet]:
        """The step as a function of those parameters that are differentiated."""
        function, (params, x) = (
            self._function(op, tables, frame),
            self._point(op, tables, frame),
        )
        moving = {c: own for c, own in params.items() if c in frame.d_params}
        return lambda moved, x: function(params | moved, x), moving, x

    def direct(self, op: Operation, tables: Tables, frame: Frame) -> None:
        function, params, x = self._moving(op, tables, frame)
        dots = {c: frame.d_params[c].read(tables.params[c], 0) for c in params}
        x_dot = frame.d_values.read(
            tables.rows if isinstance(op, Finish) else tables.sources
        )
        _, y_dot = jax.jvp(function, (params, x), (dots, self._split(x_dot)))
        frame.d_values.set(tables.rows, self._join(y_dot))

    def backprop(self, op: Operation, tables: Tables, frame: Frame) -> Array:
        _, pullback = jax.vjp(*self._moving(op, tables, frame))
        bars, x_bar = pullback(self._split(frame.d_values.read(tables.rows)))
        for column, bar in bars.items():
            frame.d_params[column].add(tables.params[column], bar)
        if isinstance(op, Finish):
            frame.d_values.set(tables.rows, self._join(x_bar))
        return self._join(x_bar)
