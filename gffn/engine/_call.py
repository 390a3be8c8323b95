"""One use of the primitive: its operands, and how they are spread over the sweeps.

Operands are the columns, then arrays of shape `[*maps, batch, width]` that describe the
point, then the linear operands.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from ..compiler import Device
from . import _on_batch, _sweeps, members
from ._planning import device_for, tile_shape
from ._point import Point
from ._route import Route


@dataclass(frozen=True)
class Call:
    route: Route
    sweep: Literal["forward", "linearise", "direct", "backprop", "knockout"]
    """`"linearise"` is the forward sweep with its residuals as further results."""
    precision: str
    device: Device | None = None
    """Overrides the device that the program is lowered for."""
    maps: tuple[bool, ...] = ()
    """For each `vmap` that is not over examples, whether it maps the columns too."""
    structure: Any = None
    """The treedef of the `Operands`."""

    @property
    def result_columns(self) -> tuple[int, ...]:
        """Those whose cotangents it gives, or whose values it takes from the batch."""
        if self.sweep == "backprop":
            return self.route.columns
        has_statistics = self.route.on_batch and self.sweep != "direct"
        return self.route.circuit.statistics if has_statistics else ()

    def __call__(self, device: Device, operands: Operands, n_shards: int = 1) -> Bundle:
        """Runs the sweep. JAX's cache of abstract evaluations holds a primitive's callable
        parameters weakly, and any others strongly, which would keep dropped graphs alive.
        """
        if jax.export.is_symbolic_dim(batch := operands.point.x.shape[-2]):
            n_shards = 1
        device = device_for(self.route, device)
        with jax.default_matmul_precision(self.precision):
            if self.maps:
                return _mapped(self, device, operands, n_shards)
            if n_shards > 1 and batch % n_shards == 0 and not self.route.on_batch:
                return _sharded(self, device, operands, n_shards)
            return _tiled(self, device, operands)


class Operands(NamedTuple):
    point: Point
    linear: "Bundle | None" = None


class Bundle(NamedTuple):
    """Tangents or cotangents; also the form of every sweep's results."""

    columns: Sequence[Array]
    """Shared by the examples."""
    rows: Array
    residuals: Sequence[Any] = ()


def per_example(function: Callable, operands: Operands) -> Operands:
    """Applies a function to each operand that has a batch axis."""
    point, linear = operands
    point = jax.tree.map(function, point._replace(columns=()))._replace(
        columns=point.columns
    )
    return Operands(point, linear and linear._replace(rows=function(linear.rows)))


def results_per_example(function: Callable, results: Bundle) -> Bundle:
    mapped = jax.tree.map(function, results._replace(columns=()))
    return mapped._replace(columns=results.columns)


def _mapped(call: Call, device: Device, operands: Operands, n_shards: int) -> Bundle:
    """An ensemble, or a derivative for each of several directions or examples."""
    point = operands.point

    def one(mapped: Operands) -> Bundle:
        if not call.maps[0]:
            mapped = mapped._replace(point=mapped.point._replace(columns=point.columns))
        return replace(call, maps=call.maps[1:])(device, mapped)

    if not call.maps[0]:
        operands = operands._replace(point=point._replace(columns=()))
    return jax.vmap(one)(operands)


def _in_parts(operands: Operands, count: int, size: int) -> tuple[Operands, Callable]:
    """The batch cut into equal parts, and a function that rejoins one with the columns."""
    point, linear = per_example(lambda a: a.reshape(count, size, a.shape[1]), operands)

    def complete(part: Operands) -> Operands:
        own = part.linear and linear and part.linear._replace(columns=linear.columns)
        return Operands(part.point._replace(columns=point.columns), own)

    return Operands(
        point._replace(columns=()), linear and linear._replace(columns=())
    ), complete


def _join(array: Array) -> Array:
    return array.reshape(array.shape[0] * array.shape[1], array.shape[2])


def _sharded(call: Call, device: Device, operands: Operands, n_shards: int) -> Bundle:
    """Gives each device's examples their own cotangents, and adds these up at the end.

    Left to itself, the partitioner would sum across devices inside every step.
    """
    parts, complete = _in_parts(operands, n_shards, len(operands.point.x) // n_shards)
    results = jax.vmap(lambda part: _tiled(call, device, complete(part)))(parts)
    results = results_per_example(_join, results)
    return results._replace(columns=[bars.sum(0) for bars in results.columns])


def tiles(call: Call, device: Device, batch: Any) -> tuple[Any, int]:
    """How many tiles a batch takes, and of how many examples.

    The sweeps need a known batch. One that `jax.export` leaves symbolic goes in tiles of
    a fixed size, small enough not to waste much on a single example.
    """
    if not jax.export.is_symbolic_dim(batch):
        if isinstance(call.route, members.MemberRoute):
            return 1, batch
        return tile_shape(call.route, device, batch)
    size = (device.xla.tile or 256) // 8
    return (batch + size - 1) // size, size


def _tiled(call: Call, device: Device, operands: Operands) -> Bundle:
    """Takes a large batch through loops a tile at a time, so that it stays in cache.

    A derivative sweep then repeats the forward sweep for its tile. That costs about as
    much as fetching stored residuals from memory, and XLA never has to hold them.
    """
    batch = operands.point.x.shape[0]
    count, size = tiles(call, device, batch)
    if count == 1:
        return _sweep(call, device, operands)
    # The added examples have no cotangent, and repeat one that the network can take.
    pad = partial(jnp.pad, pad_width=((0, count * size - batch), (0, 0)))
    point, linear = operands
    point = point._replace(values=None, arguments=None)
    point, _ = per_example(
        lambda a: pad(a, mode="edge" if a.size else "constant"), Operands(point)
    )
    linear = linear and linear._replace(rows=pad(linear.rows))
    parts, complete = _in_parts(Operands(point, linear), count, size)

    def one(totals: list[Array], part: Operands) -> tuple[list[Array], Bundle]:
        results = _sweep(call, device, complete(part))
        totals = [a + b for a, b in zip(totals, results.columns, strict=True)]
        return totals, results._replace(columns=())

    totals, results = lax.scan(
        one, [jnp.zeros_like(point.columns[c]) for c in call.result_columns], parts
    )
    return results_per_example(lambda a: _join(a)[:batch], results)._replace(
        columns=totals
    )


def _sweep(call: Call, device: Device, operands: Operands) -> Bundle:
    if isinstance(call.route, members.MemberRoute):
        point, linear = operands
        dots, seeds, _ = linear or ((), None, ())
        return Bundle(
            *members.sweep(call.route, call.sweep, device, point, dots, seeds)
        )
    # The channels of jets join the batch: apart for XLA alone, and else side by side.
    channels, batch = call.route.channels, len(operands.point.x)
    order = (2, 1, 0) if device.native is None else (2, 0, 1)

    def as_rows(array: Array) -> Array:
        array = array.reshape(batch, channels, array.shape[1] // channels)
        return lax.collapse(array.transpose(order), 1)

    def as_examples(rows: Array) -> Array:
        rows = rows.reshape([(batch, channels, len(rows))[axis] for axis in order])
        return lax.collapse(rows.transpose(np.argsort(order)), 1)

    point, linear = per_example(jnp.transpose if channels == 1 else as_rows, operands)
    sweeps = _on_batch if call.route.on_batch else _sweeps
    if call.sweep == "knockout":
        results = Bundle([], _sweeps.knock_out(call.route, device, point))
    elif linear is None:
        keeps = call.sweep == "linearise"
        if call.route.on_batch:
            found, y, point = _on_batch.forward(call.route, device, point)
        else:
            found, (y, point) = [], _sweeps.forward(call.route, device, point, keeps)
        results = Bundle(found, y, (point.values, point.arguments) if keeps else ())
    elif call.sweep == "direct":
        y_dot = sweeps.direct(call.route, device, point, linear.columns, linear.rows)
        results = Bundle([], y_dot)
    else:
        results = Bundle(*sweeps.backprop(call.route, device, point, linear.rows))
    return results_per_example(jnp.transpose if channels == 1 else as_examples, results)
