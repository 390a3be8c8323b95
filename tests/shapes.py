"""Holds functions to the shapes and dtypes of their jaxtyping annotations.

jaxtyping's import hook wraps every function, closures too, which is too slow for the whole
suite. `sys.monitoring` watches just those with such an annotation. A call is judged when
it returns, so bad input still gets the function's own error. NumPy's and JAX's arrays
stand for each other.
"""

import importlib
import inspect
import pkgutil
import sys
from annotationlib import Format, get_annotations
from functools import cache
from typing import Any, NamedTuple, TypeAliasType, Union, get_args, get_origin

import jax
import numpy as np
from jaxtyping import AbstractArray, jaxtyped

TOOL, EVENTS = 4, sys.monitoring.events
_hints, _arguments = {}, {}


class WrongShapeError(AssertionError):
    pass


class Seen(NamedTuple):
    """What is kept of an array, which itself may be a tracer or large."""

    shape: tuple
    dtype: Any


def seen(value):
    if type(value) is tuple:
        return tuple(map(seen, value))
    is_array = isinstance(value, np.ndarray | jax.Array)
    return Seen(value.shape, value.dtype) if is_array else None


def alternatives(hint):
    """The hint's array types, and for a tuple a list with those of each item."""
    if isinstance(hint, TypeAliasType):
        return alternatives(hint.__value__)
    if get_origin(hint) is Union:
        return [one for part in get_args(hint) for one in alternatives(part)]
    if get_origin(hint) is tuple and ... not in get_args(hint):
        items = [*map(alternatives, get_args(hint))]
        return [items] if any(items) else []
    is_array = isinstance(hint, type) and issubclass(hint, AbstractArray)
    return [hint.dtype[Any, hint.dim_str]] if is_array else []


def fits(value, hints):
    if value is None or not hints:
        return True
    if isinstance(value, Seen):
        return any(isinstance(value, h) for h in hints if not isinstance(h, list))
    tuples = [h for h in hints if isinstance(h, list) and len(h) == len(value)]
    tuples = tuples or [[hints] * len(value)]  # as for `*arrays`
    return any(all(map(fits, value, items, strict=True)) for items in tuples)


@cache
def check(code, values):
    named = dict(values)
    with jaxtyped("context"):
        wrong = [n for n, hints in _hints[code].items() if not fits(named[n], hints)]
    if wrong:
        raise WrongShapeError(
            f"`{wrong[0]}` of {code.co_qualname} ({code.co_filename}:"
            f"{code.co_firstlineno}) does not fit {_hints[code][wrong[0]]}: {named}"
        )


def _on_start(code, offset):
    frame = sys._getframe(1)
    _arguments[id(frame)] = [(n, seen(frame.f_locals.get(n))) for n in _hints[code]]


def _on_return(code, offset, result):
    check(code, (*_arguments.pop(id(sys._getframe(1))), ("return", seen(result))))


def watch(function, *overridden):
    """A method is also held to the annotations of those that it overrides."""
    hints = {
        name: arrays
        for own in reversed([function, *overridden])
        for name, hint in get_annotations(own, format=Format.FORWARDREF).items()
        if (arrays := alternatives(hint))
    }
    if hints:
        _hints[function.__code__] = hints
        events = EVENTS.PY_START | EVENTS.PY_RETURN
        sys.monitoring.set_local_events(TOOL, function.__code__, events)


def watch_package(package):
    """Watches the functions and methods of all its modules."""
    sys.monitoring.use_tool_id(TOOL, "shapes")
    sys.monitoring.register_callback(TOOL, EVENTS.PY_START, _on_start)
    sys.monitoring.register_callback(TOOL, EVENTS.PY_RETURN, _on_return)
    for found in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
        module = importlib.import_module(found.name)
        for value in [*vars(module).values()]:
            if getattr(value, "__module__", None) != found.name:
                continue
            if not isinstance(value, type):
                versions = [[value]]
            else:
                bases = [*map(vars, value.__mro__)]
                # JAX calls a named tuple's `__new__` with leaves that it has batched.
                names = vars(value).keys() - {"__new__"}
                versions = [[b[n] for b in bases if n in b] for n in names]
            for own in versions:
                if function := underlying(own[0]):
                    watch(function, *filter(None, map(underlying, own[1:])))


def underlying(value):
    """The Python function, if any, inside a property or under decorators."""
    inner = inspect.unwrap(getattr(value, "fget", getattr(value, "func", value)))
    return inner if inspect.isfunction(inner) else None
