"""Reads the jaxprs of the neurons' rules."""

from typing import Any


def needed_equations(jaxpr: Any) -> list[Any]:
    """Those that the results depend on. JAX's derivatives leave many others."""
    live, needed = set(map(id, jaxpr.outvars)), []
    for equation in reversed(jaxpr.eqns):
        if equation.effects or not live.isdisjoint(map(id, equation.outvars)):
            live.update(map(id, equation.invars))
            needed.append(equation)
    return needed[::-1]
