"""General neurons of one kind and shape, mapped over the nodes of a step."""

import math
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array

from ...compiler.xla import Mapped, Tables
from ...neurons import evolve
from .._frame import Frame


def _over_nodes(function: Callable, *arguments: Any) -> Any:
    # A lone node stays unmapped: a convolution mapped over its weights is much slower.
    if len(jax.tree.leaves(arguments)[-1]) > 1:
        return jax.vmap(function)(*arguments)
    result = function(*jax.tree.map(lambda array: array[0], arguments))
    return jax.tree.map(lambda array: array[None], result)


def _operands(op: Mapped, tables: Tables, frame: Frame) -> tuple[list[Array], Array]:
    params = frame.read_params(tables, op.columns, op.columns)
    return [*params.values()], frame.values.read(tables.sources)


def _as_rows(y: Array) -> Array:
    return y.reshape(len(y), math.prod(y.shape[1:])).T


def forward(op: Mapped, tables: Tables, frame: Frame) -> None:
    def one(params: list[Array], x: Array) -> Array:
        return _as_rows(op.body.skeleton.build(params).value(x.T))

    frame.values.set(tables.rows, _over_nodes(one, *_operands(op, tables, frame)))


def direct(op: Mapped, tables: Tables, frame: Frame) -> None:
    def one(params: list[Array], x: Array, dots: list[Array], x_dot: Array) -> Array:
        build = op.body.skeleton.build
        return _as_rows(build(params).jvp(x.T, build(dots), x_dot.T))

    (params, x), x_dot = _operands(op, tables, frame), frame.source_dots(tables.sources)
    dots = frame.read_all_dots(tables, op.columns)
    x_dot = jnp.zeros_like(x) if x_dot is None else x_dot
    frame.d_values.set(tables.rows, _over_nodes(one, params, x, dots, x_dot))


def backprop(op: Mapped, tables: Tables, frame: Frame) -> Array:
    def one(params: list[Array], x: Array, y_bar: Array) -> tuple[list[Array], Array]:
        y_bar = y_bar.T.reshape(y_bar.shape[1], *op.body.shape)
        bars, x_bar = op.body.skeleton.build(params).vjp(x.T, y_bar)
        bars = jax.tree.leaves(evolve(op.body.skeleton.build(), **bars))
        return [bar for bar in bars if eqx.is_inexact_array(bar)], x_bar.T

    y_bar = frame.d_values.read(tables.rows)
    bars, x_bar = _over_nodes(one, *_operands(op, tables, frame), y_bar)
    frame.add_bars(tables, op.columns, dict(zip(op.columns, bars, strict=True)))
    return x_bar
