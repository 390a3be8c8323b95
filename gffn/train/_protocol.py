"""Finds out, by tracing it, how an Optax optimiser must be called."""

import logging
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.extend.core import Jaxpr
from jaxtyping import Array

from ..engine import fingerprint
from ..network import by_node, count_node_arrays, sketch_by_node
from ._formulas import formulas
from ._programs import for_tracing, remembered

_MOST_ARRAYS = 512
"""The time to compile grows with the number of arrays that an optimiser is given."""

_EXTRAS = [
    ("value", "grad", "value_fn"),
    ("value", "grad", "value_fn", "obj_fn"),
    ("grad_fn",),
    ("value",),
    (),
]
"""The keywords that `update` may want. Some optimisers refuse any but their own."""


def states_in[State](state: Any, kind: type[State]) -> list[State]:
    """Those of a kind, at any depth of wrapping."""
    parts = jax.tree.leaves(state, lambda part: isinstance(part, kind))
    return [part for part in parts if isinstance(part, kind)]


@dataclass(frozen=True)
class Protocol:
    """An optimiser with its needs. It equals any other that traces the same."""

    optimizer: Any = field(compare=False)
    state: Any = field(compare=False)
    """The outline of its state."""
    trace: Hashable
    extras: tuple[str, ...]
    is_by_node: bool = False
    """Whether it is given each node's own arrays in place of the packed leaves."""
    calls_loss: bool = False
    """Whether it evaluates the loss at points of its own, as a line search does."""

    def has(self, kind: type) -> bool:
        return bool(states_in(self.state, kind))

    @property
    def is_per_example(self) -> bool:
        return self.has(optax.contrib.DifferentiallyPrivateAggregateState)

    def point(self, params: Any) -> Any:
        """What it takes for parameters."""
        is_paired = self.has(optax.LookaheadState)
        return optax.LookaheadParams.init_synced(params) if is_paired else params

    def update(
        self, grad: Any, state: Any, point: Any, value: Array, value_fn: Any
    ) -> tuple[Any, Any]:
        offered = {
            "value": value,
            "grad": grad,
            "value_fn": value_fn,
            "obj_fn": value_fn,
            "grad_fn": lambda params, _: jax.grad(value_fn)(params),
        }
        extras = {name: offered[name] for name in self.extras}
        return self.optimizer.update(grad, state, point, **extras)


def stand_in_loss(params: Any) -> Array:
    return sum(jnp.sum(leaf * leaf) for leaf in jax.tree.leaves(params))  # pyright: ignore


@contextmanager
def _quietly() -> Iterator[None]:
    """Lookahead logs a warning when it is first tried on plain parameters."""
    logger = logging.getLogger("absl")
    was_disabled, logger.disabled = logger.disabled, True
    try:
        yield
    finally:
        logger.disabled = was_disabled


@dataclass(frozen=True)
class _Trial:
    protocol: Protocol
    params: Any
    init: Jaxpr
    update: Jaxpr

    def formulas(self, packed: Any) -> list[set[Hashable]]:
        """For each of the packed leaves, those of the second update of its arrays."""
        outline = jax.tree.structure(packed)
        numbers = outline.unflatten(range(outline.num_leaves))
        owners = jax.tree.broadcast(numbers, self.params)
        leaves = jax.tree.leaves(owners)
        point = jax.tree.leaves(self.protocol.point(owners))
        state, updates = formulas(self.init, leaves), []
        for step in range(2):
            grad = [(step, leaf) for leaf in leaves]
            results = formulas(self.update, [*grad, *state, *point, "loss"])
            updates, state = results[: len(point)], results[len(point) :]
        by_leaf = [set() for _ in range(outline.num_leaves)]
        for leaf, formula in zip(point, updates, strict=True):
            by_leaf[leaf].add(formula)
        return by_leaf


def _try(optimizer: Any, params: Any) -> _Trial:
    # Each function is new, so that JAX has no trace of it to reuse.
    with _quietly():
        traced = jax.make_jaxpr(lambda own: optimizer.init(own), return_shape=True)
        init, state = traced(params)
    protocol, grad = Protocol(optimizer, state, None, ()), params
    if protocol.is_per_example:
        grad = jax.tree.map(lambda a: a.update(shape=(3, *a.shape)), params)
    point, dtype = protocol.point(params), jnp.result_type(*jax.tree.leaves(params))
    arguments, errors = (grad, state, point, jax.ShapeDtypeStruct((), dtype)), []
    calls = []

    def loss(params: Any) -> Array:
        calls.append(None)
        return stand_in_loss(params)

    for extras in _EXTRAS:
        own = replace(protocol, extras=extras)
        try:
            update, results = jax.make_jaxpr(
                lambda *given, own=own: own.update(*given, loss),
                return_shape=True,
            )(*arguments)
        except (TypeError, ValueError) as error:
            errors.append(error)
            continue
        if shapes_of(results) != shapes_of((point, state)):
            raise ValueError(
                "Its updates or its next state have other shapes than the parameters "
                "and the state that it was given."
            )
        trace = fingerprint(init), fingerprint(update)
        own = replace(own, trace=trace, calls_loss=bool(calls))
        return _Trial(own, params, init, update)
    # A complaint about a keyword says less than any other.
    raise min(errors, key=lambda error: "keyword" in str(error))


def shapes_of(tree: Any) -> Any:
    return jax.tree.structure(tree), [*map(jnp.shape, jax.tree.leaves(tree))]


def protocol_of(optimizer: Any, params: Any, was_by_node: bool) -> Protocol:
    """Leaves stay packed, which is faster, unless the optimiser would act otherwise."""
    outline = jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype), params)
    with for_tracing(outline) as aliased:
        return _protocol_of(optimizer, aliased, was_by_node)


def _protocol_of(optimizer: Any, params: Any, was_by_node: bool) -> Protocol:
    count = count_node_arrays(params)
    sketch = _attempt(optimizer, sketch_by_node(params)) if count else None
    if not isinstance(sketch, _Trial):
        # One that fails on pieces was written for networks, and knows their packing.
        return _found(_attempt(optimizer, params))

    def compare() -> tuple[Protocol | None]:
        whole = _attempt(optimizer, params)
        is_alike = isinstance(whole, _Trial) and (
            whole.formulas(params) == sketch.formulas(params)
        )
        return (replace(_found(whole), optimizer=None) if is_alike else None,)

    key = sketch.protocol.trace, jax.tree.structure((params, sketch.protocol.state))
    (packed,) = remembered(params, key, compare)
    if packed is not None and not was_by_node:
        return replace(packed, optimizer=optimizer)
    cut = _attempt(optimizer, _outline_by_node(params, count))
    return replace(_found(cut), is_by_node=True)


def formulas_of(optimizer: Any, params: Any) -> list[set[Hashable]]:
    """Those of each leaf's update. They count the entries of any sum over an array."""
    return _try(optimizer, params).formulas(params)


def _attempt(optimizer: Any, params: Any) -> _Trial | Exception:
    try:
        return _try(optimizer, params)
    except (AttributeError, IndexError, KeyError, TypeError, ValueError) as error:
        return error


def _found(trial: _Trial | Exception) -> Protocol:
    if isinstance(trial, Exception):
        raise ValueError(
            "`fit` cannot run this optimiser. It offers `update` the parameters and the "
            "keywords `value`, `grad`, `value_fn`, `obj_fn` or `grad_fn`; for any other "
            f"need, write the loop yourself. It failed with: {trial}"
        ) from trial
    return trial.protocol


def _outline_by_node(params: Any, count: int) -> Any:
    need = (
        "This optimiser depends on the shape or the norm of each array, so it needs each "
        "node's own arrays."
    )
    cure = "an optimiser that treats all entries alike, such as `optax.adam`."
    if count > _MOST_ARRAYS:
        raise ValueError(
            f"{need} The network has {count:,}, and the most is {_MOST_ARRAYS}. Join "
            f"nodes into layers, or use {cure}"
        )
    try:
        return jax.eval_shape(lambda own: by_node(own), params)
    except ValueError as error:
        raise ValueError(f"{need} {error} Or use {cure}") from None
