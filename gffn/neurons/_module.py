"""Copies and pickles of Equinox modules, which are freed like any other object.

`Module.__new__` records each new module until its `__init__` returns. `copy` and `pickle`
call only the first, so their results would stay in memory, and mutable, for good.
"""

import pkgutil
import sys
from typing import Self

import equinox as eqx
import jax


class _ByName:
    def __init__(self, name: str):
        self.name = name

    def __reduce__(self) -> tuple:
        return pkgutil.resolve_name, (self.name,)


def picklable(tree: object) -> object:
    """Names the functions in it, as `pickle` fails to for jitted ones like `jnp.sin`."""

    def named(leaf: object) -> object:
        module, name = getattr(leaf, "__module__", ""), getattr(leaf, "__name__", "")
        is_global = (
            callable(leaf) and getattr(sys.modules.get(module), name, None) is leaf
        )
        return _ByName(f"{module}:{name}") if is_global else leaf

    return jax.tree.map(
        named, tree, is_leaf=lambda part: isinstance(part, AbstractCopyable)
    )


class AbstractCopyable(eqx.Module):
    def __reduce__(self) -> tuple:
        return object.__new__, (type(self),), picklable(vars(self))

    def __copy__(self) -> Self:
        return evolve(self)


def evolve[Module: AbstractCopyable](module: Module, /, **fields: object) -> Module:
    """A copy with other values in some fields, static ones included."""
    copy = object.__new__(type(module))
    vars(copy).update(vars(module), **fields)
    return copy
