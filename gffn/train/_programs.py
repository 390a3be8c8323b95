"""Compiled programs, reused only for what traces the same, and freed with their network.

`jit` alone would do neither. It knows a function by its identity, so it misses a changed
global and compiles again for each new `optax.adam(1e-2)`; and its cache keeps the
structure of every network that it has seen.
"""

from collections import OrderedDict
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar
from weakref import WeakValueDictionary

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.random as jr
import numpy as np
from jax.extend.core import Jaxpr, Literal

from ..engine import planning_for
from ..graph import digest
from ..network import is_network, is_traced

Value = TypeVar("Value")

_MOST_PROGRAMS = 32
"""For one network, so that a search over learning rates does not fill the memory."""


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


@dataclass(frozen=True)
class Traced(Generic[Value]):
    """A user's function or optimiser, which equals any other that traced the same."""

    value: Value = field(compare=False)
    trace: Hashable


class _Shelf(OrderedDict[Hashable, Any]):
    """The programs of equal networks, with the one that was last used at the end."""


_shelves: WeakValueDictionary[int, _Shelf] = WeakValueDictionary()
_for_other_models = _Shelf()


def _shelf_for(arguments: Any) -> _Shelf:
    net = next(filter(is_network, jax.tree.leaves(arguments, is_network)), None)
    if net is None:
        return _for_other_models
    blueprint = net.structure.blueprint
    if "training" not in blueprint.compiled:
        blueprint.compiled["training"] = _shelves.setdefault(hash(blueprint), _Shelf())
    return blueprint.compiled["training"]


def remembered(model: Any, key: Hashable, make: Callable[[], Value]) -> Value:
    """Keeps what `make` gives for as long as the first network in `model` lives."""
    shelf = _shelf_for(model)
    settings = [own for own in jax.config.values.items() if "log" not in own[0]]
    key = key, repr(settings), planning_for.value, jax.sharding.get_mesh()
    found = shelf[key] = shelf.pop(key, None) or make()
    if len(shelf) > _MOST_PROGRAMS:
        shelf.popitem(last=False)
    return found


def compile_for(
    function: Callable[..., Value], *arguments: Any
) -> Callable[..., Value]:
    """`function`, compiled for arguments that differ from these in their arrays' values."""
    leaves, structure = jax.tree.flatten(arguments)
    if is_traced(*leaves) or jax.config.values["jax_disable_jit"]:
        return function
    types = tuple(
        (jax.typeof(leaf), getattr(leaf, "sharding", None))
        if eqx.is_array(leaf)
        else (type(leaf), leaf)
        for leaf in leaves
    )
    key = function, structure, types
    return remembered(arguments, key, lambda: _compile(function, arguments))


def call(function: Callable[..., Value], *arguments: Any) -> Value:
    return compile_for(function, *arguments)(*arguments)


def _compile(function: Callable, arguments: Any) -> Callable:
    """JAX sees flat lists and a function that is then dropped, and so keeps nothing."""
    arrays, others = eqx.partition(arguments, eqx.is_array)
    (leaves, structure), outlines = jax.tree.flatten(arrays), []

    def flat(*leaves: Any) -> list[Any]:
        result = function(*eqx.combine(structure.unflatten(leaves), others))
        results, outline = jax.tree.flatten(result)
        outlines.append(outline)
        return results

    flat.__name__ = function.__name__
    executable = jax.jit(flat).lower(*leaves).compile()

    def program(*arguments: Any) -> Any:
        leaves = filter(eqx.is_array, jax.tree.leaves(arguments))
        return outlines[0].unflatten(executable(*leaves))

    return program
