"""The sweeps of a route whose normalising units take the batch's statistics.

On a CPU, forward and back-propagation have kernels of their own. XLA does the rest.
"""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool

from ..compiler import Device
from ..compiler.native import Cpu, Walk
from ..compiler.native.batch_tables import BatchWalk
from ..neurons import REDUCTIONS
from . import _sweeps, xla
from ._route import Route, route
from ._sweeps import Point, Rows
from .native import walkable
from .native.cpu import BatchWalker


def _walker(
    own: Route, atoms: Bool[np.ndarray, " atoms"], device: Device, point: Point
) -> BatchWalker | None:
    """`None` unless all atoms sum their terms, and most edges are in no matrix product."""
    circuit, cpu = own.circuit, device.native
    if not isinstance(cpu, Cpu) or not atoms.any():
        return None
    families = map(circuit.family, range(len(circuit.bodies)))
    sums = [not f or REDUCTIONS[f.neuron.reduction].partials is None for f in families]
    can_walk = walkable(circuit, cpu) & np.array(sums)[circuit.body_of]
    edges = circuit.size * circuit.fan_in
    plan = _sweeps.plan_for(route(own.blueprint), own.needed, device)
    walks = [stage for stage in plan if isinstance(stage, Walk)]
    walked = sum(edges[walk.atoms].sum() for walk in walks)
    if not can_walk[atoms].all() or 2 * walked <= edges[own.needed].sum():
        return None
    return BatchWalker(BatchWalk(circuit, np.flatnonzero(atoms)), cpu, *point[:3])


def forward(
    own: Route, device: Device, point: Point
) -> tuple[list[Array], Rows, Point]:
    """The batch's values for `Circuit.statistics`, the exits, and the residuals."""
    circuit = own.circuit
    if walker := _walker(own, own.needed, device, point):
        has_arguments = _sweeps.residual_rows(own, point)[1] > 0
        columns, y, values, arguments = walker.forward(own.exits, has_arguments)
        point = point._replace(values=values, arguments=arguments)
        return [columns[c] for c in circuit.statistics], y, point
    found, (y, point) = [], _sweeps.forward(own, device, point, keeps=True)
    assert point.values is not None
    for number in circuit.batch_norms:
        rows = circuit.sources.take(circuit.by_body[number]).values
        found += [moment[:, 0] for moment in xla.moments(point.values[rows])]
    return found, y, point


def backprop(
    own: Route, device: Device, point: Point, exit_bars: Rows
) -> tuple[list[Array], Rows]:
    """The route's entries are all of the inputs, or none."""
    if not (walker := _walker(own, own.visited, device, point)):
        return _sweeps.backprop(own, device, point, exit_bars)
    both = {"values": point.values, "arguments": point.arguments}
    residuals = {name: a for name, a in both.items() if a is not None and len(a)}
    found, x_bar = walker.backprop(
        residuals, own.exits, exit_bars, own.columns, len(own.entries) > 0
    )
    return [found.get(c, jnp.zeros_like(point.columns[c])) for c in own.columns], x_bar
