"""Sweeps whose programs outlive an edit, as their tables are arrays with room to spare."""

from collections import deque
from collections.abc import Hashable, Sequence
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from ..compiler.native import Cpu, Walk
from ._planning import needs_residuals, plan_for, sole_walk, usable_cpu
from ._point import Point, residual_rows
from ._primitive import default_device
from ._route import Route
from .native import walkable
from .native.cpu import Launch, Port, Shapes

_latest: deque[tuple[Hashable, np.ndarray]] = deque(maxlen=32)
"""The lengths to which trees have been padded."""


def roomy(length: int) -> int:
    """An eighth more at least, in three significant bits."""
    wanted = length + length // 8 + 128
    step = 1 << wanted.bit_length() - 3
    return -(-wanted // step) * step


def padded[Columns, Tables](
    columns: Columns, tables: Tables, key: Hashable
) -> tuple[Columns, Tables]:
    """Two trees, with zeros at the end of each last axis.

    An optimiser works on all of a column. But no one reads the end of a table, which can
    grow severalfold as dead ends come to life, and so it gets far more room.

    The lengths are those that like trees got with this key, as long as these fit well.
    Else each array would outgrow its own bucket at another edit.
    """
    leaves, outline = jax.tree.flatten((columns, tables))
    key, lengths = (key, outline), np.array([leaf.shape[-1] for leaf in leaves])
    is_table = np.arange(len(leaves)) >= len(jax.tree.leaves(columns))
    wanted = lengths + is_table * np.minimum(3 * lengths + 1024, 2**17)
    fresh = np.array([*map(roomy, wanted.tolist())])
    for own, room in reversed([*_latest]):
        if own == key and ((lengths <= room) & (is_table | (room <= 2 * fresh))).all():
            break
    else:
        _latest.append((key, room := fresh))

    def one(leaf: Any, length: int) -> np.ndarray:
        array = np.zeros((*leaf.shape[:-1], length), leaf.dtype)
        array[..., : leaf.shape[-1]] = leaf
        return array

    return outline.unflatten(map(one, leaves, room.tolist(), strict=True))


def _native() -> Cpu | None:
    return (
        None if jax.config.values["jax_disable_jit"] else usable_cpu(default_device())
    )


def is_replayable(route: Route) -> bool:
    """Whether the plan is one walk on a CPU, which takes all its shape from tables."""
    if _native() is None:
        return False
    plan = plan_for(route, route.needed, default_device())
    return sole_walk(plan) is not None


class Replay(eqx.Module):
    """A route's sweeps for one size of batch, with the kernels that its plan launches."""

    forward: Launch
    backward: Launch | None
    n_exits: int = eqx.field(static=True)

    @classmethod
    def of(cls, route: Route, batch: int, dtype: np.dtype, has_dropout: bool) -> Self:
        """It can be differentiated by the route's columns."""
        device, exits = default_device(), Port(route.exits, True)
        (walk,), native = plan_for(route, route.needed, device), _native()
        assert isinstance(walk, Walk)
        assert native is not None
        x: Any = jax.ShapeDtypeStruct((batch, route.circuit.n_input_rows), dtype)
        keeps = bool(route.columns) and needs_residuals(route, device, x)
        _, n_arguments = residual_rows(route, Point([], x, x if has_dropout else None))
        shapes = Shapes(batch, dtype, n_arguments, keeps, has_dropout)

        def forward(walker: Any, _: Any) -> None:
            walker.forward(exits, keeps)

        def backward(walker: Any, rows: Any) -> None:
            entries = Port(route.entries, True)
            walker.backprop(exits, rows(len(exits.rows)), route.columns, entries, False)

        return cls(
            Launch.of(walk, native, shapes, forward),
            Launch.of(walk, native, shapes, backward) if route.columns else None,
            len(route.exits),
        )

    def __call__(self, point: Point) -> Float[Array, "batch exits"]:
        """The cotangent of a column's padding may be anything."""
        return _evaluate([*point.columns], self, point.x, point.scale)


def _forward(columns: list[Array], replay: Replay, x: Array, scale: Any) -> tuple:
    given = {"inputs": x, "scale": scale}
    _, found = replay.forward(columns, given)
    y = found.pop("results")[: len(x) * replay.n_exits].reshape(len(x), replay.n_exits)
    return y, (columns, replay.backward, given | found)


def _backward(residuals: tuple, y_bar: Array) -> tuple:
    columns, backward, given = residuals
    bars, _ = backward(columns, given | {"seeds": y_bar})
    own = [bars.get(c, jnp.zeros_like(column)) for c, column in enumerate(columns)]
    return own, None, None, None


_evaluate = jax.custom_vjp(lambda *arguments: _forward(*arguments)[0])
_evaluate.defvjp(_forward, _backward)


def values_and_totals(
    route: Route, columns: Sequence[np.ndarray], batch: int
) -> tuple[Any, Any] | None:
    """`None` unless native code can walk all of the network, as it then does even where
    that is dense. Else two functions that give an array `[rows, batch]` on the host:
    `values(x)`, and `total_bars(x, exit_bars)` as with `Route.at_totals`.
    """
    circuit, native = route.circuit, _native()
    if not (
        native and columns and route.needed.any() and walkable(circuit, native).all()
    ):
        return None
    whole = Walk.of(circuit, np.arange(len(route.needed)))
    live = (
        whole if route.needed.all() else Walk.of(circuit, np.flatnonzero(route.needed))
    )
    shapes = Shapes(batch, columns[0].dtype, n_arguments=circuit.n_rows + 1)
    everything, units = np.arange(circuit.n_rows), live.units.row

    def forward(walker: Any, _: Any) -> None:
        walker.forward(Port(everything, False), False)

    def backward(walker: Any, rows: Any) -> None:
        exits, seeds = Port(route.exits, True), rows(len(route.exits))
        walker.backprop(exits, seeds, (), Port(units, False), False, at_totals=True)

    launches = [
        Launch.of(walk, native, shapes, sweep)
        for walk, sweep in ((whole, forward), (live, backward))
    ]
    own, launches = jax.device_put(padded([*columns], launches, batch))

    def run(launch: Launch, rows: np.ndarray, **given: Any) -> np.ndarray:
        flat = np.asarray(launch(own, given)[1]["results"])
        found = np.zeros((circuit.n_rows, batch), flat.dtype)
        found[rows] = flat[: len(rows) * batch].reshape(len(rows), batch)
        return found

    return (
        lambda x: run(launches[0], everything, inputs=x),
        lambda x, exit_bars: run(launches[1], units, inputs=x, seeds=exit_bars),
    )
