"""Shares the levels out between the back ends."""

import numpy as np
from jaxtyping import Bool

from ..graph import Indices, Ragged
from . import xla
from ._blocks import SMALLEST_BLOCK
from ._circuit import Circuit
from ._devices import Device
from .native import Walk

type Plan = list[xla.Stage | Walk]

_MOST_CHANGES = 8
_HANDOVER = 24
"""The edges that a matrix product must take over, to repay copying one walked row."""


def schedule(
    circuit: Circuit,
    atoms: Indices,
    device: Device,
    walkable: Bool[np.ndarray, " atoms"] | None,
) -> Plan:
    """Native code walks all levels but those that are dense or that it cannot run."""
    if walkable is None or not len(atoms):
        return [*xla.stages_of(circuit, atoms, device.xla)]
    by_level = Ragged.grouped(circuit.level[atoms], atoms, 0)
    levels = np.flatnonzero(by_level.lengths)
    edges = by_level.sum((circuit.size * circuit.fan_in)[by_level.values])[levels]
    is_xla = by_level.sum((~walkable[by_level.values]).astype(int))[levels] > 0

    def is_product(level: int | np.integer) -> bool:
        return xla.is_product(circuit, by_level[level], device.xla)

    # In a stack of layers, even the small ones are left to XLA, which fuses them.
    most_layers = min(
        circuit.size[atoms].sum() // SMALLEST_BLOCK, device.xla.unrolled_levels
    )
    if len(levels) <= most_layers and all(map(is_product, levels)):
        return [*xla.stages_of(circuit, atoms, device.xla)]
    with_products = is_xla.copy()
    for large in np.flatnonzero(~is_xla & (edges >= device.xla.least_product)):
        with_products[large] = is_product(levels[large])
    # Each change of back end is more code, which must not grow with the depth.
    rows = by_level.sum(circuit.size[by_level.values])[levels]
    gain = edges[with_products & ~is_xla].sum() - _HANDOVER * rows[~with_products].sum()
    if gain > 0 and np.diff(with_products).sum() <= _MOST_CHANGES:
        is_xla = with_products
    elif np.diff(is_xla).sum() > _MOST_CHANGES:
        is_xla[is_xla.argmax() : len(is_xla) - is_xla[::-1].argmax()] = True
    plan: Plan = []
    for run in np.split(np.arange(len(levels)), np.flatnonzero(np.diff(is_xla)) + 1):
        own = by_level.take(levels[run]).values
        if is_xla[run[0]]:
            plan += xla.stages_of(circuit, own, device.xla)
        else:
            plan.append(Walk.of(circuit, own))
    return plan
