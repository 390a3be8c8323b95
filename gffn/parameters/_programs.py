"""Compiled programs that are freed with the last network of their structure.

A jitted function keeps every program that it has compiled, so each structure has
functions of its own. JAX also keeps the treedefs of their arguments and results, long
after the function has gone. So these take a network's fields, and never the network, and
what they trace sees an `Alias` in place of its structure.
"""

from collections import deque
from collections.abc import Callable, Hashable, Sequence
from functools import lru_cache, wraps
from typing import Any
from weakref import WeakValueDictionary

import equinox as eqx
import jax

lazy from ._structure import Structure


class Alias:
    """Equals a structure, and answers for it as long as an equal one is in use.

    It holds only the key, so a cache of JAX's that stores it keeps no graph alive.
    """

    def __init__(self, structure: Structure):
        self.key: Hashable = structure.key
        self._hash = hash(structure)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return self.key == getattr(other, "key", None)

    def __getattr__(self, name: str) -> Any:
        return getattr(_keepers[self], name)


_keepers: WeakValueDictionary[Alias, Structure] = WeakValueDictionary()
# These outlive their networks, for a loop that builds and drops the same few each turn.
_latest: deque[Structure] = deque(maxlen=4)


def keeper_of(structure: Structure) -> Structure:
    """The one among equal structures that has their programs."""
    keeper = _keepers.setdefault(Alias(structure), structure)
    if keeper in _latest:
        _latest.remove(keeper)
    _latest.append(keeper)
    return keeper


def jit_per_structure(
    function: Callable, static_argnums: int | Sequence[int] = ()
) -> Callable:
    """`jax.jit` for `function(net, *args)`. No other argument or result is a network."""

    def jitted(cls: Any, structure: Alias) -> Callable:
        def program(fields: tuple, *args: Any) -> Any:
            return function(cls.of_fields(structure, *fields), *args)

        program.__name__ = function.__name__
        return jax.jit(program, static_argnums=static_argnums)

    @wraps(function)
    def call(net: Any, *args: Any) -> Any:
        programs = net.structure.programs
        if (program := programs.get(call)) is None:
            program = programs[call] = jitted(type(net), net.structure.alias)
        return program((net.params, net.frozen, net.inference), *args)

    return call


def jit_latest(function: Callable) -> Callable:
    """`eqx.filter_jit` that keeps only its latest programs, for what builds a network."""

    @lru_cache(maxsize=32)
    def jitted(treedef: Any, others: tuple, _types: tuple) -> Callable:
        def program(arrays: tuple) -> Any:
            return function(*treedef.unflatten(eqx.combine(arrays, others)))

        return jax.jit(program)

    @wraps(function)
    def call(*args: Any) -> Any:
        leaves, treedef = jax.tree.flatten(args)
        arrays = tuple(leaf if eqx.is_array(leaf) else None for leaf in leaves)
        others = tuple(None if eqx.is_array(leaf) else leaf for leaf in leaves)
        types = tuple(map(jax.typeof, jax.tree.leaves(arrays)))
        return jitted(treedef, others, types)(arrays)

    return call
