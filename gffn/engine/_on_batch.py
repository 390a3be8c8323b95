"""The sweeps of a route whose normalising units take the batch's statistics.

On a CPU, forward and back-propagation have kernels of their own. Their residuals hold
fewer rows than XLA's, in another order, and are padded to the primitive's shape. XLA
cancels that against the slice that back-propagation takes.
"""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool

from ..compiler import Device, Family
from ..compiler.native import Cpu, Walk
from ..compiler.native.batch_tables import BatchWalk
from ..neurons import REDUCTIONS
from . import _sweeps, xla
from ._planning import plan_for
from ._point import Point, Rows, residual_rows
from ._route import Route, route
from .native import walkable
from .native.cpu import BatchWalker


def _is_plain_sum(family: Family | None) -> bool:
    if family is None:
        return True
    is_sum = REDUCTIONS[family.neuron.reduction].partials is None
    return is_sum and not any(family.shapes.values())


def _is_native(own: Route, device: Device) -> bool:
    """If all atoms are plain sums, and most edges are in no matrix product."""
    circuit = own.circuit
    if not isinstance(device.native, Cpu):
        return False
    sums = np.array(
        [_is_plain_sum(circuit.family(i)) for i in range(len(circuit.bodies))]
    )
    can_walk = walkable(circuit, device.native) & sums[circuit.body_of]
    edges = circuit.size * circuit.fan_in
    plan = plan_for(route(own.blueprint), own.needed, device)
    walked = sum(edges[stage.atoms].sum() for stage in plan if isinstance(stage, Walk))
    return bool(can_walk[own.needed].all() and 2 * walked > edges[own.needed].sum())


def _walker(
    own: Route, atoms: Bool[np.ndarray, " atoms"], device: Device, point: Point
) -> BatchWalker:
    assert isinstance(device.native, Cpu)
    plan = BatchWalk(own.circuit, np.flatnonzero(atoms), own.exits)
    return BatchWalker(plan, device.native, *point[:3])


def _residuals(own: Route, point: Point) -> dict[str, int]:
    """The lengths of those that there are."""
    lengths = zip(("values", "arguments"), residual_rows(own, point), strict=True)
    return {name: length for name, length in lengths if length}


def forward(
    own: Route, device: Device, point: Point
) -> tuple[list[Array], Rows, Point]:
    """The batch's values for `Circuit.statistics`, the exits, and the residuals."""
    circuit = own.circuit
    if _is_native(own, device):
        lengths = _residuals(own, point)
        columns, y, kept = _walker(own, own.needed, device, point).forward([*lengths])
        padded = {"arguments": point.x[:0]} | {
            name: jnp.pad(rows, ((0, lengths[name] - len(rows)), (0, 0)))
            for name, rows in kept.items()
        }
        return [columns[c] for c in circuit.statistics], y, point._replace(**padded)
    found, (y, point) = [], _sweeps.forward(own, device, point, keeps=True)
    assert point.values is not None
    for number in circuit.batch_norms:
        rows = circuit.sources.take(circuit.by_body[number]).values
        found += [moment[:, 0] for moment in xla.moments(point.values[rows])]
    return found, y, point


def direct(
    own: Route, device: Device, point: Point, dots: Sequence[Array], entry_dots: Rows
) -> Rows:
    if _is_native(own, device):
        point = point._replace(values=None, arguments=None)
    return _sweeps.direct(own, device, point, dots, entry_dots)


def backprop(
    own: Route, device: Device, point: Point, exit_bars: Rows
) -> tuple[list[Array], Rows]:
    """The route's entries are all of the inputs, or none."""
    if not _is_native(own, device) or not own.visited.any():
        return _sweeps.backprop(own, device, point, exit_bars)
    # Even a frozen normalising unit adds up the cotangents of the edges that leave it.
    is_norm = np.isin(own.circuit.body_of, [*own.circuit.batch_norms])
    walker = _walker(own, own.visited | (is_norm & own.upstream), device, point)
    residuals = {name: getattr(point, name) for name in _residuals(own, point)}
    found, x_bar = walker.backprop(
        residuals, exit_bars, own.columns, len(own.entries) > 0
    )
    return [found.get(c, jnp.zeros_like(point.columns[c])) for c in own.columns], x_bar
