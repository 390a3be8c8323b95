"""Compiled programs that are freed with the last network of their structure.

A jitted function keeps every program that it has compiled, so each structure has
functions of its own. JAX also keeps the treedefs of their arguments and results, long
after the function has gone. So these take a network's fields, and never the network.
"""

from collections import deque
from collections.abc import Callable, Sequence
from functools import lru_cache, wraps
from typing import Any
from weakref import WeakValueDictionary, finalize

import equinox as eqx
import jax

lazy from ._structure import Structure


class Programs:
    """The jitted functions of all equal structures, each of which keeps them alive."""

    def __init__(self, structure: Structure):
        self.jitted: dict[Callable, Callable] = {}
        self.structure = structure.borrower()
        """What is traced sees this, so JAX keeps no program alive by storing it."""


_in_use: WeakValueDictionary[Structure, Programs] = WeakValueDictionary()
# These outlive their networks, for a loop that builds and drops the same few each turn.
_latest: deque[Programs] = deque(maxlen=4)

_MOST_STRANDED_BYTES = 2**28
_stranded: list[int] = []
"""About how much each dropped structure takes, with its tables. JAX's caches still hold
the last few hundred: as a parameter of the primitive, and in the treedefs that Optax's
jitted helpers have seen. JAX can only be told to forget all, so that waits until it pays.
"""


def _new_programs(structure: Structure) -> Programs:
    if sum(_stranded) > _MOST_STRANDED_BYTES:
        _stranded.clear()
        jax.clear_caches()
    programs, blueprint = Programs(structure), structure.blueprint
    size = 2**16 + 192 * len(blueprint.graph.sources.values) + 16 * blueprint.n_params()
    finalize(programs, _stranded.append, size)
    return programs


def programs_of(structure: Structure) -> Programs:
    if (programs := _in_use.get(structure)) is None:
        programs = _new_programs(structure)
        _in_use[programs.structure] = programs
    if programs in _latest:
        _latest.remove(programs)
    _latest.append(programs)
    return programs


def jit_per_structure(
    function: Callable, static_argnums: int | Sequence[int] = ()
) -> Callable:
    """`jax.jit` for `function(net, *args)`. No other argument or result is a network."""

    def jitted(cls: Any, structure: Structure) -> Callable:
        def program(fields: tuple, *args: Any) -> Any:
            return function(cls.of_fields(structure, *fields), *args)

        program.__name__ = function.__name__
        return jax.jit(program, static_argnums=static_argnums)

    @wraps(function)
    def call(net: Any, *args: Any) -> Any:
        programs = net.structure.programs
        if (program := programs.jitted.get(call)) is None:
            program = programs.jitted[call] = jitted(type(net), programs.structure)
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
