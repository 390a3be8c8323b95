"""Runs a user's neuron on random numbers, to learn what its interface cannot promise."""

import math
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..compiler import Family, Field, General, Kind
from ..graph import Indices, offsets
from ..neurons import (
    Transfer,
    UnitTransfers,
    WrongRuleError,
    evolve,
    has_slope,
    running,
)

RUN_ONCE = {"xla_backend_optimization_level": 0}  # compiling is all the cost
_BATCH = 2, 3, 2


def _compiled(function: Callable, *arguments: Any) -> Callable:
    """Ahead of time, so that it runs at once even while JAX traces a builder."""
    with jax.default_matmul_precision("highest"), jax.disable_jit(False):
        program = jax.jit(function).lower(*arguments).compile(RUN_ONCE)

    def run(*arguments: Any) -> list[np.ndarray]:
        with jax.debug_nans(False), jax.debug_infs(False):
            return [*map(np.asarray, program(*arguments))]

    return run


def _uniform(seed: int, *shape: int) -> np.ndarray:
    """Between 0.1 and 0.9, which lies in the domain of most formulas."""
    values = np.random.default_rng(seed).uniform(0.1, 0.9, shape)
    return values.astype(jax.dtypes.canonicalize_dtype(float))


def _parameters(body: General) -> list[np.ndarray]:
    """Small enough that their sums over the last axis saturate nothing."""
    return [
        _uniform(seed, *shape) / max([1, *shape[-1:]])
        for seed, (_, shape) in enumerate(body.skeleton.slots, 2)
    ]


def _agree(a: np.ndarray, b: np.ndarray, tolerance: float) -> bool:
    scale = np.abs(a[np.isfinite(a)]).max(initial=0)
    return a.shape == b.shape and np.allclose(a, b, 0, tolerance * scale + 1e-6, True)


def _keeps_apart(function: Callable, params: Any, shape: tuple[int, ...]) -> bool:
    """Whether each row of `function(params, x)` depends on that row of `x` alone."""

    def together_and_alone(params: Any, x: Any) -> tuple:
        return function(params, x), function(params, x[:1]), function(params, x[-1:])

    x = _uniform(0, math.prod(_BATCH), *shape)
    run = _compiled(together_and_alone, params, x)
    y, first, last = run(params, x)
    if len(y) != len(x) or not _agree(y[[0, -1]], np.vstack([first, last]), 1e-2):
        return False
    # In the same program rounding is the same, so this finds a weak influence too.
    for kept, factor in (slice(0, None, 2), 100), (slice(1, None, 2), -100):
        others = factor * _uniform(1, *x.shape)
        others[kept] = x[kept]
        if not _agree(y[kept], run(params, others)[0][kept], 1e-6):
            return False
    return True


def _is_ours(rule: Callable) -> bool:
    return (getattr(rule, "__module__", None) or "").startswith("gffn.")


def _check_elementwise(what: str, rule: Callable, fields: list[Field]) -> None:
    """`rule(x, **fields)` gets arrays of several axes, as from the engine."""
    ends = offsets([1, *(field.n_numbers for field in fields)])[1:]

    def function(_: None, rows: Any) -> Any:
        batch = _BATCH if len(rows) > 1 else (1, 1, 1)
        x, *parts = jnp.split(rows, ends[:-1], 1)
        params = {
            field.name: part.reshape(*batch, *field.shape)
            for field, part in zip(fields, parts, strict=True)
        }
        y = rule(x.reshape(batch), **params)
        return jnp.broadcast_to(y, batch).reshape(-1, 1)

    fault = f"{what} must be elementwise, free of shapes and of other fields"
    with running(fault):
        holds = _keeps_apart(function, None, (int(ends[-1]),))
    if not holds:
        raise WrongRuleError(f"{fault}, but it mixes units or the examples of a batch.")


@lru_cache(maxsize=256)
def _check_rules(rules: Family | General | Transfer) -> None:
    if isinstance(rules, Transfer):
        if not _is_ours(rules.function):
            _check_elementwise(f"The transfer function {rules.name!r}", rules, [])
        return
    neuron = rules.skeleton.build()
    cls = type(neuron)
    if isinstance(rules, General):

        def value(params: list, x: Any) -> Any:
            y = rules.skeleton.build(params).value(x)
            return y.reshape(len(y), -1)

        if not _is_ours(cls.value) and not _keeps_apart(
            value, _parameters(rules), (rules.fan_in,)
        ):
            raise WrongRuleError(
                f"`value` of {cls.__name__} mixes the examples of a batch. A network "
                "splits and pads batches as it likes, so each row of the result must "
                "depend on that row of `x` alone."
            )
        return

    def apply(rule: str, x: Any, **fields: Any) -> Any:
        fan_in = [jnp.full_like(x, 3)] * (rule == "combine")
        return getattr(evolve(neuron, **fields), rule)(x, *fan_in)

    for rule, scope in ("term", "edge"), ("combine", "unit"):
        if not _is_ours(getattr(cls, rule)):
            fields = [f for f in (*rules.fields, *rules.constants) if f.scope == scope]
            _check_elementwise(
                f"`{rule}` of {cls.__name__}", partial(apply, rule), fields
            )


def check_examples_stay_apart(kind: Kind) -> None:
    """Tries the rules that see a whole batch. All others are mapped over its examples."""
    transfer = kind.transfer.build()
    parts = transfer.transfers if isinstance(transfer, UnitTransfers) else [transfer]
    for rules in kind.body, *parts:
        if isinstance(rules, Family | General | Transfer):
            _check_rules(rules)


@lru_cache(maxsize=256)
def is_elementwise(kind: Kind) -> bool:
    """Whether each unit of the transfer function depends on that unit's argument alone."""
    if kind.size == 1 or has_slope(kind.transfer.build()):
        return True
    # Any two units differ in some bit of their numbers, so some mask tells them apart.
    bits = np.arange(kind.size) >> np.arange(kind.size.bit_length())[:, None] & 1
    masks = np.concatenate([bits, 1 - bits])

    def tangents(params: list, z: Any, dots: Any) -> tuple:
        function = kind.transfer.build(params)
        return (jax.vmap(lambda *own: jax.jvp(function, own[:1], own[1:])[1])(z, dots),)

    params = [_uniform(2, *slot.shape) for slot in kind.transfer.slots]
    z, dots = (_uniform(seed, *masks.shape) for seed in (0, 1))
    arguments = params, z, np.where(masks, dots, 0)
    (found,) = _compiled(tangents, *arguments)(*arguments)
    return not (abs(found[masks == 0]) > 0).any()


def ignores_order(body: General, order: Indices, passes_on: bool) -> bool:
    """Whether inputs in this order give the same output, or that output in this order."""

    def both(params: list, x: Any) -> tuple:
        value = body.skeleton.build(params).value
        y, moved = (value(own).reshape(len(x), -1) for own in (x, x[:, order]))
        return y[:, order] if passes_on else y, moved

    arguments = _parameters(body), _uniform(0, math.prod(_BATCH), body.fan_in)
    y, moved = _compiled(both, *arguments)(*arguments)
    return _agree(y, moved, 1e-4)
