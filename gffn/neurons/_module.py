"""Copies of Equinox modules that are freed like any other object.

`Module.__new__` records each new module until its `__init__` returns. `copy` and `pickle`
call only the first, so their results would stay in memory, and mutable, for good.
"""

import copy
from typing import TypeVar

import equinox as eqx


class AbstractCopyable(eqx.Module):
    def __reduce__(self) -> tuple:
        return object.__new__, (type(self),), self.__getstate__()


Module = TypeVar("Module", bound=AbstractCopyable)


def evolve(module: Module, /, **fields: object) -> Module:
    """A copy with other values in some fields, static ones included."""
    module = copy.copy(module)
    vars(module).update(fields)
    return module
