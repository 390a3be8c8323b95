"""Transfer functions and dropout, in place on `[nodes, width, batch]`.

For an elementwise function each unit counts as a node, and the middle axis is left out.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array

from ...compiler.xla import Finish, Tables
from ...neurons import Transfer, has_slope
from .._frame import Frame
from .._residuals import reads_argument
from .._secant import secant
from ._combine import Combine


def _over_nodes(function: Callable, n_arrays: int = 1) -> Callable:
    """Maps `function(params, *vectors)`, written for one node and example, over a step."""
    return jax.vmap(jax.vmap(function, (None, *[1] * n_arrays), 1))


class _Node:
    """The rows of one step, at the point where the forward sweep found them."""

    def __init__(self, op: Finish, tables: Tables, frame: Frame, total: Array):
        self.op, self.tables, self.frame, self.total = op, tables, frame, total
        self.combine = op.family and Combine(op.family, op.columns, tables, frame)
        self.z = self.combine.value(total) if self.combine else total
        columns = op.transfer_columns
        self.params = [*frame.read_params(tables, columns, columns).values()]
        self.transfer = op.transfer.build()

    def apply(self, params: list[Array], z: Array) -> Array:
        if isinstance(self.transfer, Transfer):
            return self.transfer(z)

        def one(params: list[Array], z: Array) -> Array:
            return jnp.asarray(self.op.transfer.build(params)(z), z.dtype)

        return _over_nodes(one)(params, z)

    def dropped(self, values: Array) -> Array:
        scale = self.frame.scale
        return values if scale is None else values * scale.read(self.tables.rows)

    def slope(self) -> Array:
        y, scale = self.frame.values.read(self.tables.rows), self.frame.scale
        if scale is not None:  # dropout has overwritten the transfer's value
            y = jnp.where(scale.read(self.tables.rows) == 1, y, self.apply([], self.z))
        if isinstance(self.transfer, Transfer):
            return self.transfer.slope(self.z, y)
        return _over_nodes(lambda _, z, y: self.transfer.slope(z, y), 2)([], self.z, y)


def keeps_argument(op: Finish, frame: Frame) -> bool:
    """Whether the derivative needs the rows' values from before this step.

    For tanh and its like the output is enough, which halves the residuals.
    """
    return frame.keeps_arguments or reads_argument(op.transfer, op.family)


def forward(op: Finish, tables: Tables, frame: Frame) -> None:
    node = _Node(op, tables, frame, frame.values.read(tables.rows))
    if keeps_argument(op, frame):
        frame.arguments.set(tables.rows, node.total)
    y = node.dropped(node.apply(node.params, node.z))
    frame.values.set(tables.rows, frame.holding(tables.rows, y))


def direct(op: Finish, tables: Tables, frame: Frame) -> None:
    node = _Node(op, tables, frame, frame.arguments.read(tables.rows))
    z_dot = frame.d_values.read(tables.rows)
    if node.combine:
        z_dot = node.combine.jvp(node.total, z_dot)
    if has_slope(node.transfer):
        y_dot = node.slope() * z_dot
    else:
        dots = frame.read_all_dots(tables, op.transfer_columns)
        _, y_dot = jax.jvp(node.apply, (node.params, node.z), (dots, z_dot))
    y_dot = node.dropped(y_dot)
    if frame.d_entries is not None:
        y_dot = y_dot + frame.d_entries.read(tables.rows)
    frame.d_values.set(tables.rows, y_dot)


def backprop(op: Finish, tables: Tables, frame: Frame) -> None:
    node = _Node(op, tables, frame, frame.arguments.read(tables.rows))
    y_bar = frame.d_values.read(tables.rows)
    if frame.d_entries is not None:
        frame.d_entries.set(tables.rows, y_bar)  # A(l, k) of Theorem 4
    if frame.baseline is None:
        total_bar = _total_bar(node, y_bar)
    else:
        total0, y, y0 = (
            rows.read(tables.rows)
            for rows in (frame.baseline.arguments, frame.values, frame.baseline.values)
        )
        slope = _total_bar(node, jnp.ones_like(y))
        total_bar = y_bar * secant(node.total, total0, y, y0, slope)
    frame.d_values.set(tables.rows, total_bar)


def _total_bar(node: _Node, y_bar: Array) -> Array:
    """Also records the parameters' cotangents."""
    y_bar = node.dropped(y_bar)
    if has_slope(node.transfer):
        z_bar = node.slope() * y_bar
    else:
        bars, z_bar = jax.vjp(node.apply, node.params, node.z)[1](y_bar)
        columns = node.op.transfer_columns
        node.frame.add_bars(node.tables, columns, dict(zip(columns, bars, strict=True)))
    return node.combine.vjp(node.total, z_bar) if node.combine else z_bar
