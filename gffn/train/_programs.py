"""Compiled programs, reused only for what traces the same, and freed with their network.

`jit` alone would do neither. It knows a function by its identity, so it misses a changed
global and compiles again for each new `optax.adam(1e-2)`; and its cache keeps the
structure of every network that it has seen.
"""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import equinox as eqx
import jax

from ..engine import planning_for
from ..intake import is_traced
from ..network import map_networks, networks_of
from ..neurons import evolve

_MOST_PROGRAMS = 32
"""For one network, so that a search over learning rates does not fill the memory."""


@dataclass(frozen=True)
class Traced[Value]:
    """A user's function or optimiser, which equals any other that traced the same."""

    value: Value = field(compare=False)
    trace: Hashable


class _Latest:
    """What was made for equal networks, with the one that was last used at the end."""

    def __init__(self) -> None:
        self.kept: dict[Hashable, Any] = {}

    def __call__[Value](self, key: Hashable, make: Callable[[], Value]) -> Value:
        found = self.kept[key] = self.kept.pop(key, None) or make()
        if len(self.kept) > _MOST_PROGRAMS:
            del self.kept[next(iter(self.kept))]
        return found


_for_other_models = _Latest()


_with_aliases = jax.make_user_context(False)


@contextmanager
def for_tracing[Tree](tree: Tree) -> Iterator[Tree]:
    """Gives its networks aliases, since JAX's caches keep the treedefs that it sees.

    What is traced within is cached apart. Otherwise a jitted function, such as one of
    Optax's, could hand an alias to a user, who might keep it longer than its structure.
    """
    with _with_aliases(True):
        yield map_networks(lambda n: evolve(n, structure=n.structure.alias), tree)


def remembered[Value](model: Any, key: Hashable, make: Callable[[], Value]) -> Value:
    """Keeps what `make` gives with the programs of the first network in `model`."""
    latest = _for_other_models
    if nets := networks_of(model):
        latest = nets[0].structure.programs.setdefault(remembered, _Latest())
    settings = [own for own in jax.config.values.items() if "log" not in own[0]]
    context = repr(settings), planning_for.value, jax.sharding.get_mesh()
    return latest((key, context), make)


def compile_for[Value](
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


def call[Value](function: Callable[..., Value], *arguments: Any) -> Value:
    return compile_for(function, *arguments)(*arguments)


def _compile(function: Callable, arguments: Any) -> Callable:
    """JAX sees flat lists and a function that is then dropped, and so keeps nothing."""
    owners = {net.structure: net.structure for net in networks_of(arguments)}
    outlines = []

    def flat(*leaves: Any) -> list[Any]:
        result = function(*eqx.combine(structure.unflatten(leaves), others))
        result = map_networks(
            lambda n: evolve(n, structure=owners[n.structure]), result
        )
        results, outline = jax.tree.flatten(result)
        outlines.append(outline)
        return results

    flat.__name__ = function.__name__
    with for_tracing(arguments) as aliased:
        arrays, others = eqx.partition(aliased, eqx.is_array)
        leaves, structure = jax.tree.flatten(arrays)
        executable = jax.jit(flat).lower(*leaves).compile()

    def program(*arguments: Any) -> Any:
        leaves = filter(eqx.is_array, jax.tree.leaves(arguments))
        return outlines[0].unflatten(executable(*leaves))

    return program


class Calls:
    """`call` for one run, where each function's arguments differ only in their values.

    Finding a program again would cost more than a small network's epoch.
    """

    def __init__(self) -> None:
        self.programs: dict[Callable, Callable] = {}

    def __call__[Value](self, function: Callable[..., Value], *arguments: Any) -> Value:
        if function not in self.programs:
            self.programs[function] = compile_for(function, *arguments)
        return self.programs[function](*arguments)
