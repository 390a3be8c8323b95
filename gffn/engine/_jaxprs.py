"""Reads jaxprs: what in them is needed, and which are the same."""

from collections.abc import Hashable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.random as jr
import numpy as np
from jax.extend.core import Jaxpr, Literal

from ..graph import digest


def needed_equations(jaxpr: Any) -> list[Any]:
    """Those that the results depend on. JAX's derivatives leave many others."""
    live, needed = set(map(id, jaxpr.outvars)), []
    for equation in reversed(jaxpr.eqns):
        if equation.effects or not live.isdisjoint(map(id, equation.outvars)):
            live.update(map(id, equation.invars))
            needed.append(equation)
    return needed[::-1]


def contents(array: Any) -> bytes:
    if isinstance(array, jax.Array) and jnp.issubdtype(
        array.dtype, jax.dtypes.prng_key
    ):
        array = jr.key_data(array)
    array = np.asarray(array)
    return digest(array.dtype, array.shape, array.ravel().view(np.uint8))


def fingerprint(jaxpr: Jaxpr) -> Hashable:
    """Equal for jaxprs with the same operations and constants.

    It leaves out custom derivative rules, so take that of a derivative if they matter.
    """
    numbers: dict[object, int] = {}

    def name(atom: Any) -> Hashable:
        if isinstance(atom, Literal):
            return atom.aval, contents(atom.val)
        return atom.aval, numbers.setdefault(atom, len(numbers))

    def equation(own: Any) -> Hashable:
        has_rules = own.primitive.name in ("custom_jvp_call", "custom_vjp_call")
        settings = [own.params["call_jaxpr"]] if has_rules else [*own.params.items()]
        return own.primitive, _frozen(settings), *map(name, own.invars + own.outvars)

    return (
        tuple(map(contents, jaxpr.consts)),
        tuple(map(name, jaxpr.constvars + jaxpr.invars)),
        tuple(map(equation, jaxpr.eqns)),
        tuple(map(name, jaxpr.outvars)),
    )


def _frozen(setting: Any) -> Hashable:
    if isinstance(setting, Jaxpr):
        return fingerprint(setting)
    if isinstance(setting, tuple | list):
        return tuple(map(_frozen, setting))
    if eqx.is_array(setting):
        return contents(setting)
    return setting if isinstance(setting, Hashable) else object()
