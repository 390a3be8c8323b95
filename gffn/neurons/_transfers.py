"""Transfer functions, each beside its derivative."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from ._module import AbstractCopyable, evolve
from ._saturation import GAUSSIAN_REACH, bounded


class Start(NamedTuple):
    """Where a new unit sits on its transfer function."""

    point: float = 0.0
    """The argument when the predecessors rest."""
    output: float = 0.0
    """The function's value there."""
    gain: float = 1.0
    """The norm of the unit's weights."""


class Transfer(AbstractCopyable):
    """An elementwise function with a hand-written derivative.

    **Arguments:**

    - `name`: what summaries and files call it.
    - `function`: maps `z` to `y`.
    - `slope`: maps `z` and `y` to dy/dz. A slope that needs only `y` saves memory.
    - `start`, `deep_start`: where new perceptrons sit on the function.
    """

    name: str = eqx.field(static=True)
    function: Callable[[Array], Array] = eqx.field(static=True, repr=False)
    slope: Callable[[Array, Array], Array] = eqx.field(static=True, repr=False)
    start: Start = eqx.field(static=True, default=Start(), repr=False)
    deep_start: Start | None = eqx.field(static=True, default=None, repr=False)

    def __call__(self, z: Array) -> Array:
        return self.function(z)


class UnitTransfers(AbstractCopyable):
    """A different transfer function for each unit of a layer (Example 5)."""

    transfers: tuple[Callable, ...]

    def __call__(self, z: Float[Array, " size"]) -> Float[Array, " size"]:
        if len(z) != len(self.transfers):
            raise ValueError(
                f"Got {len(self.transfers)} transfer functions for {len(z)} units."
            )
        if has_slope(self):
            return self._by_function(lambda transfer, own: transfer(z[own]))
        return jnp.stack([f(z[unit]) for unit, f in enumerate(self.transfers)])

    def slope(self, z: Array, y: Array) -> Array:
        return self._by_function(lambda transfer, own: transfer.slope(z[own], y[own]))

    def _by_function(self, apply: Callable[..., Array]) -> Array:
        units: dict[Callable, list[int]] = {}
        for unit, transfer in enumerate(self.transfers):
            units.setdefault(transfer, []).append(unit)
        parts = [apply(transfer, np.array(own)) for transfer, own in units.items()]
        return jnp.concatenate(parts)[np.argsort(np.concatenate([*units.values()]))]


def has_slope(transfer: Callable) -> bool:
    """Whether the function is elementwise and brings its own derivative."""
    if isinstance(transfer, UnitTransfers):
        return all(isinstance(part, Transfer) for part in transfer.transfers)
    return isinstance(transfer, Transfer)


def obeying_slopes(transfer: Callable) -> Callable:
    """The same function, which JAX differentiates by its hand-written slopes."""
    if isinstance(transfer, UnitTransfers):
        return UnitTransfers(tuple(map(obeying_slopes, transfer.transfers)))
    if not isinstance(transfer, Transfer):
        return transfer
    function = jax.custom_jvp(lambda z: transfer(z))
    function.defjvps(lambda z_dot, y, z: z_dot * transfer.slope(z, y))
    return evolve(transfer, function=function)


def start_of(transfer: Callable, deep: bool) -> Start:
    if not isinstance(transfer, Transfer):
        return Start()
    return (deep and transfer.deep_start) or transfer.start


# The rules have names, as a network with a lambda in it could not be pickled.


def _identity(z: Array) -> Array:
    return z


def _identity_slope(z: Array, y: Array) -> Array:
    return jnp.ones_like(y)


def _tanh(z: Array) -> Array:
    return jnp.tanh(z)


def _tanh_slope(z: Array, y: Array) -> Array:
    return (1 - y) * (1 + y)


def _logistic(z: Array) -> Array:
    return jax.nn.sigmoid(z)


def _logistic_slope(z: Array, y: Array) -> Array:
    return y * (1 - y)


def _softsign(z: Array) -> Array:
    return jax.nn.soft_sign(z)


def _softsign_slope(z: Array, y: Array) -> Array:
    return (1 - jnp.abs(y)) ** 2


def _relu(z: Array) -> Array:
    return jax.nn.relu(z)


def _relu_slope(z: Array, y: Array) -> Array:
    return (y > 0).astype(y.dtype)  # 0 at the kink, as in JAX


def _gelu(z: Array) -> Array:
    return jax.nn.gelu(z)


def _gelu_slope(z: Array, y: Array) -> Array:
    # y = z (1 + t) / 2 with t = tanh(c (z + a z^3)), as in `jax.nn.gelu`.
    c, a = math.sqrt(2 / math.pi), 0.044715
    z = bounded(z, GAUSSIAN_REACH)
    t = jnp.tanh(c * (z + a * z**3))
    return (1 + t) / 2 + z * (1 - t * t) * c * (1 + 3 * a * z * z) / 2


def _silu(z: Array) -> Array:
    return jax.nn.silu(z)


def _silu_slope(z: Array, y: Array) -> Array:
    s = jax.nn.sigmoid(z)
    return s + y * (1 - s)


def _softplus(z: Array) -> Array:
    return jax.nn.softplus(z)


def _softplus_slope(z: Array, y: Array) -> Array:
    return -jnp.expm1(-y)


def _sine(z: Array) -> Array:
    return jnp.sin(z)


def _sine_slope(z: Array, y: Array) -> Array:
    return jnp.cos(z)


def _gaussian(z: Array) -> Array:
    return jnp.exp(-z * z / 2)


def _gaussian_slope(z: Array, y: Array) -> Array:
    return -z * y


# A deep network keeps its signal if every unit starts where its function is steepest,
# with weights whose norm undoes that slope: small changes then pass unchanged, and
# large ones shrink only until they are small. Shallow networks train sooner from
# He's start at the bend.
_HE = Start(gain=math.sqrt(2))

TRANSFERS = {
    transfer.name: transfer
    for transfer in [
        Transfer("identity", _identity, _identity_slope),
        Transfer("tanh", _tanh, _tanh_slope),
        Transfer(
            "logistic",
            _logistic,
            _logistic_slope,
            Start(0.0, 0.5, 2.0),
            Start(0.0, 0.5, 4.0),
        ),
        Transfer("softsign", _softsign, _softsign_slope),
        Transfer("relu", _relu, _relu_slope, _HE, Start(1.0, 1.0, 1.0)),
        Transfer("gelu", _gelu, _gelu_slope, _HE, Start(1.41, 1.2980, 0.8858)),
        Transfer("silu", _silu, _silu_slope, _HE, Start(2.4, 2.2004, 0.9092)),
        Transfer(
            "softplus",
            _softplus,
            _softplus_slope,
            Start(0.0, math.log(2), math.sqrt(2)),
            Start(6.0, 6.0025, 1.0),
        ),
        Transfer("sine", _sine, _sine_slope),
        Transfer(
            "gaussian",
            _gaussian,
            _gaussian_slope,
            Start(0.0, 1.0, 1.0),
            Start(1.0, math.exp(-0.5), math.exp(0.5)),
        ),
    ]
}
_JAX_FUNCTIONS = {
    "identity": jax.nn.identity,
    "tanh": jnp.tanh,
    "logistic": jax.nn.sigmoid,
    "softsign": jax.nn.soft_sign,
    "relu": jax.nn.relu,
    "gelu": jax.nn.gelu,
    "silu": jax.nn.silu,
    "softplus": jax.nn.softplus,
    "sine": jnp.sin,
}
_SYNONYMS = {"linear": "identity", "sigmoid": "logistic", "sin": "sine"}

TransferLike = str | Callable | Sequence[str | Callable]


def as_transfer(transfer: TransferLike) -> Callable:
    """Reads a name, any JAX callable, or a list with one of these for each unit."""
    if isinstance(transfer, str):
        name = _SYNONYMS.get(transfer.lower(), transfer.lower())
        if name not in TRANSFERS:
            raise ValueError(
                f"Unknown transfer function {transfer!r}. Choose from "
                f"{', '.join(TRANSFERS)}, or pass any JAX function."
            )
        return TRANSFERS[name]
    if isinstance(transfer, list | tuple):
        return UnitTransfers(tuple(map(as_transfer, transfer)))
    if not callable(transfer) or isinstance(transfer, type):
        raise TypeError(
            f"A transfer function must be a name or a callable, but got {transfer!r}."
        )
    known = (name for name, same in _JAX_FUNCTIONS.items() if same is transfer)
    return TRANSFERS.get(next(known, ""), transfer)
