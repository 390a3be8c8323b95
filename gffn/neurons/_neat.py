"""The neurons and transfer functions of NEAT and of weight-agnostic networks."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array

from ._base import AbstractEdgewiseNeuron, PerEdge, PerUnit
from ._module import AbstractCopyable
from ._transfers import TRANSFERS, Transfer


def _clipped(
    function: Callable, slope: Callable, gain: float, bound: float = 60.0
) -> tuple[Callable, Callable]:
    """`function(u)` for `u = clip(gain z)`, given its slope in terms of `u` and `y`."""
    return (
        lambda z: function(jnp.clip(gain * z, -bound, bound)),
        lambda z, y: jnp.where(
            jnp.abs(gain * z) < bound, gain * slope(gain * z, y), 0.0
        ),
    )


def _exponential_linear(scale: float, alpha: float) -> tuple[Callable, Callable]:
    return (
        lambda z: scale * jnp.where(z > 0, z, alpha * jnp.expm1(jnp.minimum(z, 0))),
        lambda z, y: jnp.where(y > 0, scale, y + scale * alpha),
    )


def _of_table(name: str) -> tuple[Callable, Callable]:
    return TRANSFERS[name].function, TRANSFERS[name].slope


_ABS = jnp.abs, lambda z, y: jnp.sign(z)
_SQUARE = jnp.square, lambda z, y: 2 * z

# At a kink the slope is that of the flat side, or else of the left one; for abs and
# hat it is 0 at z = 0.
_NEAT = {
    "sigmoid": _clipped(*_of_table("logistic"), 5.0),
    "tanh": _clipped(*_of_table("tanh"), 2.5),
    "sin": _clipped(*_of_table("sine"), 5.0),
    "gauss": _clipped(lambda u: jnp.exp(-5 * u * u), lambda u, y: -10 * u * y, 1, 3.4),
    "softplus": _clipped(
        lambda u: 0.2 * jax.nn.softplus(u), lambda u, y: -0.2 * jnp.expm1(-5 * y), 5.0
    ),
    "exp": _clipped(jnp.exp, lambda u, y: y, 1.0),
    "clamped": _clipped(*_of_table("identity"), 1.0, 1.0),
    "identity": _of_table("identity"),
    "relu": _of_table("relu"),
    "elu": _exponential_linear(1.0, 1.0),
    "selu": _exponential_linear(1.0507009873554805, 1.6732632423543772),
    "lelu": (
        lambda z: jnp.where(z > 0, z, 0.005 * z),
        lambda z, y: jnp.where(y > 0, jnp.ones_like(y), 0.005),
    ),
    "inv": (lambda z: (z != 0) / jnp.where(z == 0, 1, z), lambda z, y: -y * y),
    "log": (
        lambda z: jnp.log(jnp.maximum(z, 1e-7)),
        lambda z, y: (z > 1e-7) / jnp.maximum(z, 1e-7),
    ),
    "abs": _ABS,
    "hat": (
        lambda z: jnp.maximum(1 - jnp.abs(z), 0),
        lambda z, y: jnp.where(y > 0, -jnp.sign(z), 0),
    ),
    "square": _SQUARE,
    "cube": (lambda z: z**3, lambda z, y: 3 * z * z),
}
_WANN = {
    "step": (lambda z: jnp.heaviside(z, 0), lambda z, y: jnp.zeros_like(y)),
    "sin": (
        lambda z: jnp.sin(math.pi * z),
        lambda z, y: math.pi * jnp.cos(math.pi * z),
    ),
    "negative": (jnp.negative, lambda z, y: -jnp.ones_like(y)),
    "abs": _ABS,
    "cos": (
        lambda z: jnp.cos(math.pi * z),
        lambda z, y: -math.pi * jnp.sin(math.pi * z),
    ),
    "square": _SQUARE,
}


@dataclass(frozen=True, eq=False)
class _Rule:
    """A function of the tables above. A lambda cannot be pickled, but its place can."""

    transfer: str
    field: str
    function: Callable[..., Array]

    def __call__(self, *arguments: Array) -> Array:
        return self.function(*arguments)

    def __reduce__(self) -> tuple:
        return _rule, (self.transfer, self.field)


def _rule(transfer: str, field: str) -> _Rule:
    return getattr(_BY_NAME[transfer], field)


def _transfer(name: str, function: Callable, slope: Callable) -> Transfer:
    return Transfer(
        name, _Rule(name, "function", function), _Rule(name, "slope", slope)
    )


_BY_NAME = {
    f"{family} {name}": _transfer(f"{family} {name}", *pair)
    for family, table in [("neat", _NEAT), ("wann", _WANN)]
    for name, pair in table.items()
}
NEAT_TRANSFERS = {name: _BY_NAME[f"neat {name}"] for name in _NEAT}
WANN_TRANSFERS = {
    1: TRANSFERS["identity"],
    2: _BY_NAME["wann step"],
    3: _BY_NAME["wann sin"],
    4: TRANSFERS["gaussian"],
    5: TRANSFERS["tanh"],
    6: TRANSFERS["logistic"],
    7: _BY_NAME["wann negative"],
    8: _BY_NAME["wann abs"],
    9: TRANSFERS["relu"],
    10: _BY_NAME["wann cos"],
    11: _BY_NAME["wann square"],
}


class NeatNeuron(AbstractEdgewiseNeuron):
    """`activation(bias + response * aggregation(weight * x))`, as in neat-python.

    In the flat vector it has its weights, its bias and, unless that is frozen, its
    response.

    **Arguments:**

    - `activation`: one of neat-python's 18 names, or a JAX function.
    - `aggregation`: one of its 7 names.
    - `weight`, `bias`, `response`: parameters to keep, of shapes `[1, fan_in]`, `[1]`
      and `[1]`.
    """

    size: int = eqx.field(static=True)
    transfer: Callable
    reduction: str = eqx.field(static=True)
    weight: Any
    bias: Any
    response: Any

    def __init__(
        self,
        activation: str | Callable = "sigmoid",
        aggregation: str = "sum",
        *,
        weight: Any = None,
        bias: Any = None,
        response: Any = None,
    ):
        if not callable(activation) and activation not in NEAT_TRANSFERS:
            raise ValueError(
                f"Unknown activation {activation!r}. Choose from "
                f"{', '.join(NEAT_TRANSFERS)}, or pass a JAX function."
            )
        self.size = 1
        self.transfer = (
            activation if callable(activation) else NEAT_TRANSFERS[activation]
        )
        self.reduction = aggregation
        self.weight = weight
        self.bias = bias
        self.response = response

    def term(self, x: Array) -> Array:
        return self.weight * x

    def term_partials(self, x: Array) -> tuple[Any, dict[str, Any]]:
        return self.weight, {"weight": x}

    def combine(self, total: Array, fan_in: Array) -> Array:
        return self.bias + self.response * total

    def combine_partials(
        self, total: Array, fan_in: Array
    ) -> tuple[Any, dict[str, Any]]:
        return self.response, {"bias": 1.0, "response": total}

    def linear_field(self) -> str:
        return "weight"

    def parameters(self) -> dict[str, PerEdge | PerUnit]:
        return {
            "weight": PerEdge(lambda draw: draw.noise / draw.fan_in**0.5),
            "bias": PerUnit(lambda draw: 0.0),
            "response": PerUnit(lambda draw: 1.0),
        }


class NamedFunction(AbstractCopyable):
    """A user's activation or aggregation, with the name that the export gives it."""

    name: str = eqx.field(static=True)
    function: Callable = eqx.field(static=True)

    def __call__(self, z: Array) -> Array:
        return self.function(z)


class CustomAggregation(AbstractCopyable):
    """A NEAT node that needs all its terms at once. It is laid out as `NeatNeuron` is."""

    weight: Any
    bias: Any
    response: Any
    aggregation: NamedFunction
    transfer: Callable

    def __call__(self, *inputs: Array) -> Array:
        x = jnp.concatenate([jnp.zeros(0, self.weight.dtype), *inputs])
        total = jnp.reshape(self.aggregation(self.weight * x), (1,))
        return self.transfer(self.bias + self.response * total)
