"""Sets each of a neuron's hand-written rules beside what autodiff makes of its value."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from ._band import written_out
from ._base import (
    AbstractEdgewiseNeuron,
    AbstractGeneralNeuron,
    AbstractNeuron,
    PerEdge,
    Shape,
    transfer_of,
)
from ._module import AbstractCopyable, evolve
from ._reductions import REDUCTIONS
from ._transfers import Transfer, UnitTransfers

Noise = Callable[..., np.ndarray]
"""Gives random numbers, of the shape that its arguments spell."""
Fields = dict[str, Array]


class WrongRuleError(AssertionError, ValueError):
    """A rule of a neuron disagrees with its value, or breaks its interface."""


class Comparison(AbstractCopyable):
    """Two trees of arrays, and what is wrong if they differ."""

    fault: str = eqx.field(static=True)
    actual: Any
    expected: Any

    def check(self) -> None:
        actual, expected = jax.tree.leaves(self.actual), jax.tree.leaves(self.expected)
        shapes = [*map(np.shape, actual)], [*map(np.shape, expected)]
        if shapes[0] != shapes[1]:
            raise WrongRuleError(
                f"{self.fault}: it has shapes {shapes[0]}, not {shapes[1]}."
            )
        if not all(np.isfinite(array).all() for array in expected):
            raise ValueError(
                "The neuron's value or derivative is not finite at these inputs, so "
                "nothing can be checked. Pass `xs` that lie in its domain."
            )
        eps = max((jnp.finfo(array.dtype).eps for array in expected), default=0.0)
        scale = max((np.abs(array).max(initial=0) for array in expected), default=0.0)
        for own, right in zip(actual, expected, strict=True):
            error = np.abs(np.asarray(own, float) - np.asarray(right)).max(initial=0)
            if not error <= 2 * eps**0.5 * scale + 20 * eps:
                raise WrongRuleError(
                    f"{self.fault}: it is off by {error:.3g}, in values of up to {scale:.3g}."
                )


@contextmanager
def running(fault: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise WrongRuleError(
            f"{fault}: it fails with {type(error).__name__}: {error}"
        ) from error


def rule_comparisons(
    neuron: AbstractNeuron,
    x: Float[Array, "batch fan_in"],
    input_shapes: tuple[Shape, ...],
    noise: Noise,
    owner: str,
) -> list[Comparison]:
    """One for each rule, the most basic first. `owner` names the neuron in messages."""
    # The network takes the transfer function out, and applies it itself.
    bare = evolve(neuron, transfer=None) if "transfer" in vars(neuron) else neuron
    if isinstance(bare, AbstractEdgewiseNeuron):
        found, z = _edgewise(bare, x, owner)
    elif isinstance(bare, AbstractGeneralNeuron):
        found, z = _general(bare.connect(input_shapes), x, noise, owner)
    else:
        return []
    return [*found, *_slopes(transfer_of(neuron), z.reshape(len(z), -1), owner)]


def _elementwise(
    bare: AbstractEdgewiseNeuron,
    rule: str,
    owner: str,
    fields: Fields,
    x: Array,
    *others: Array,
) -> tuple[list[Comparison], Array]:
    """Calls a rule and its partials as the engine does, and the rule on single numbers."""
    value_rule, partials_rule = f"`{rule}` of {owner}", f"`{rule}_partials` of {owner}"
    shape = jnp.broadcast_shapes(x.shape, *(a.shape[: x.ndim] for a in fields.values()))
    trailing = {name: array.shape[x.ndim :] for name, array in fields.items()}

    def spread(array: Any, own: Shape = ()) -> Array:
        array = written_out(array, own)
        array = jnp.broadcast_to(jnp.asarray(array, x.dtype), shape + own)
        return array.reshape(math.prod(shape), *own)

    def function(x: Array, fields: Fields, *others: Array) -> Array:
        return jnp.asarray(getattr(evolve(bare, **fields), rule)(x, *others), x.dtype)

    shapely = f"{value_rule} must be elementwise, free of shapes and of other fields"
    with running(shapely):
        each = jax.vmap(jax.value_and_grad(function, (0, 1)))
        spread_fields = {name: spread(fields[name], trailing[name]) for name in fields}
        value, (by_x, by_field) = each(spread(x), spread_fields, *map(spread, others))
        found = [Comparison(shapely, spread(function(x, fields, *others)), value)]
        resized = getattr(evolve(bare, size=2, **fields), rule)(x, *others)
        fault = f"{value_rule} must not depend on `size`"
        found.append(Comparison(fault, spread(resized), value))
    with running(
        f"{partials_rule} must give elementwise derivatives by all its fields"
    ):
        partials = getattr(evolve(bare, **fields), f"{rule}_partials")
        own_by_x, own_by_field = partials(x, *others)
        fault = f"{partials_rule} is wrong in the derivative by"
        found.append(Comparison(f"{fault} its argument", spread(own_by_x), by_x))
        found += [
            Comparison(
                f"{fault} `{name}`",
                spread(own_by_field[name], trailing[name]),
                by_field[name],
            )
            for name in fields
        ]
    return found, value.reshape(shape)


def _edgewise(
    neuron: AbstractEdgewiseNeuron, x: Array, owner: str
) -> tuple[list[Comparison], Array]:
    scopes, fan_in = neuron.parameters(), x.shape[1]
    bare = evolve(neuron, size=1, **dict.fromkeys(scopes))
    edge_fields, unit_fields = {}, {}
    for name, scope in scopes.items():
        own = edge_fields if isinstance(scope, PerEdge) else unit_fields
        examples = -1 - len(scope.shape)  # their axis comes before the field's own
        own[name] = jnp.expand_dims(getattr(neuron, name), (0, examples))

    found, terms = _elementwise(bare, "term", owner, edge_fields, x.T[None, None])
    if (field := neuron.linear_field()) is not None:
        fault = f"`linear_field` of {owner} is wrong, as `term` is not `{field} * x`"
        if [field] != [*edge_fields]:
            raise WrongRuleError(f"{fault} with that as its only `PerEdge` field.")
        found.append(Comparison(fault, edge_fields[field] * x.T[None, None], terms))

    reduction, shape = REDUCTIONS[neuron.reduction], (1, neuron.size, len(x))
    total = reduction.reduce(terms, None) if fan_in else reduction.empty
    total = total / max(fan_in, 1) if reduction.averages else total
    total = jnp.broadcast_to(jnp.asarray(total, x.dtype), shape)
    counts = jnp.full((1, neuron.size, 1), fan_in, x.dtype)
    more, z = _elementwise(bare, "combine", owner, unit_fields, total, counts)
    return found + more, z[0].T


def _general(
    neuron: AbstractGeneralNeuron, x: Array, noise: Noise, owner: str
) -> tuple[list[Comparison], Array]:
    params, static = eqx.partition(neuron, eqx.is_inexact_array)

    def value(params: Any, x: Array) -> Array:
        return eqx.combine(params, static).value(x)

    params_dot, x_dot = jax.tree.map(lambda array: noise(*array.shape), (params, x))
    z, z_dot = jax.jvp(value, (params, x), (params_dot, x_dot))
    z_bar = jnp.asarray(noise(*z.shape), z.dtype)
    params_bar, x_bar = jax.vjp(value, params, x)[1](z_bar)

    alone = jax.vmap(lambda row: value(params, row[None])[0])(x)
    found = [Comparison(f"`value` of {owner} mixes the examples of a batch", z, alone)]
    with running(fault := f"The JVP, `jvp` of {owner}, is wrong"):
        dots = jax.tree.map(jnp.asarray, (params_dot, x_dot))
        found.append(
            Comparison(
                fault, neuron.jvp(x, eqx.combine(dots[0], static), dots[1]), z_dot
            )
        )
    with running(fault := f"The VJP, `vjp` of {owner}, is wrong"):
        own_bars, own_x_bar = neuron.vjp(x, z_bar)
        found.append(Comparison(f"{fault} in `x_bar`", own_x_bar, x_bar))
        for name, bar in vars(params_bar).items():
            if any(map(eqx.is_inexact_array, jax.tree.leaves(bar))):
                own = eqx.filter(own_bars[name], eqx.is_inexact_array)
                found.append(Comparison(f"{fault} in `{name}`", own, bar))
    return found, z


def _slopes(
    transfer: Callable, z: Float[Array, "batch size"], owner: str
) -> list[Comparison]:
    if isinstance(transfer, UnitTransfers):
        parts = dict.fromkeys(p for p in transfer.transfers if isinstance(p, Transfer))
        units = {p: [q == p for q in transfer.transfers] for p in parts}
        return [c for p in parts for c in _slopes(p, z[:, np.array(units[p])], owner)]
    if not isinstance(transfer, Transfer):
        return []
    what = f"the transfer function {transfer.name!r} of {owner}"
    with running(shapely := f"The value of {what} must be elementwise"):
        y, slope = jax.vmap(jax.value_and_grad(transfer))(z.ravel())
        found = [Comparison(shapely, transfer(z[None]).ravel(), y)]
    with running(fault := f"The `slope` of {what} is wrong"):
        own = transfer.slope(z[None], y.reshape(1, *z.shape))
        own = jnp.broadcast_to(own, (1, *z.shape)).ravel()
        return [*found, Comparison(fault, own, slope)]
