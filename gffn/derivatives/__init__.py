"""Jacobians, sensitivities and curvature, from the engine's sweeps."""

from ._rules import jvp as jvp
from ._rules import vjp as vjp
