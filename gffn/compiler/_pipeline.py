"""From a blueprint to its circuit and its plans, which are kept with it."""

import numpy as np
from jaxtyping import Bool

from ..graph import digest
from ._blueprint import Blueprint
from ._circuit import Circuit, levels
from ._devices import Device
from ._inline import inline
from ._schedule import Plan, schedule


def circuit_of(blueprint: Blueprint) -> Circuit:
    """Inlines nested networks, finds the levels, and lays out rows and columns."""
    if "circuit" not in blueprint.compiled:
        atoms = inline(blueprint)
        nests = (isinstance(k, Blueprint) or len(k.dropout) for k in blueprint.kinds)
        if blueprint.norms or any(nests):
            level = levels(atoms)
        else:
            level = blueprint.graph.layer_of[atoms.vertex_of] - 1
        blueprint.compiled["circuit"] = Circuit(atoms, level)
    return blueprint.compiled["circuit"]


def plan_of(
    blueprint: Blueprint,
    visit: Bool[np.ndarray, " atoms"],
    device: Device,
    walkable: Bool[np.ndarray, " atoms"] | None = None,
) -> Plan:
    """The stages that compute the visited atoms on the device."""
    key = digest(visit, walkable), device
    if key not in blueprint.compiled:
        atoms = np.flatnonzero(visit)
        blueprint.compiled[key] = schedule(
            circuit_of(blueprint), atoms, device, walkable
        )
    return blueprint.compiled[key]
