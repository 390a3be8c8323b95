"""Transfer functions, each beside its derivative."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float


class Start(NamedTuple):
    """Where a new unit sits on its transfer function."""

    point: float = 0.0
    """The argument when the predecessors rest."""
    output: float = 0.0
    """The function's value there."""
    gain: float = 1.0
    """The norm of the unit's weights."""


class Transfer(eqx.Module):
    """An elementwise function with a hand-written derivative.

    **Arguments:**

    - `name`: what summaries and files call it.
    - `function`: maps `z` to `y`.
    - `slope`: maps `z` and `y` to dy/dz. A slope that needs only `y` saves memory.
    """

    name: str = eqx.field(static=True)
    function: Callable[[Array], Array] = eqx.field(static=True, repr=False)
    slope: Callable[[Array, Array], Array] = eqx.field(static=True, repr=False)
    start: Start = eqx.field(static=True, default=Start(), repr=False)
    deep_start: Start | None = eqx.field(static=True, default=None, repr=False)

    def __call__(self, z: Array) -> Array:
        return self.function(z)


class UnitTransfers(eqx.Module):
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


def start_of(transfer: Callable, deep: bool) -> Start:
    if not isinstance(transfer, Transfer):
        return Start()
    return (deep and transfer.deep_start) or transfer.start


def _gelu_slope(z: Array, y: Array) -> Array:
    # y = z (1 + t) / 2 with t = tanh(c (z + a z^3)), as in `jax.nn.gelu`.
    c, a = math.sqrt(2 / math.pi), 0.044715
    t = jnp.tanh(c * (z + a * z**3))
    return (1 + t) / 2 + z * (1 - t * t) * c * (1 + 3 * a * z * z) / 2


def _silu_slope(z: Array, y: Array) -> Array:
    s = jax.nn.sigmoid(z)
    return s + y * (1 - s)


# A deep network keeps its signal if every unit starts where its function is steepest,
# with weights whose norm undoes that slope: small changes then pass unchanged, and
# large ones shrink only until they are small. Shallow networks train sooner from
# He's start at the bend.
_HE = Start(gain=math.sqrt(2))

TRANSFERS = {
    transfer.name: transfer
    for transfer in [
        Transfer("identity", lambda z: z, lambda z, y: jnp.ones_like(y)),
        Transfer("tanh", jnp.tanh, lambda z, y: (1 - y) * (1 + y)),
        Transfer(
            "logistic",
            jax.nn.sigmoid,
            lambda z, y: y * (1 - y),
            Start(0.0, 0.5, 2.0),
            Start(0.0, 0.5, 4.0),
        ),
        Transfer("softsign", jax.nn.soft_sign, lambda z, y: (1 - jnp.abs(y)) ** 2),
        Transfer(
            "relu",
            jax.nn.relu,
            lambda z, y: (y > 0).astype(y.dtype),  # 0 at the kink, as in JAX
            _HE,
            Start(1.0, 1.0, 1.0),
        ),
        Transfer("gelu", jax.nn.gelu, _gelu_slope, _HE, Start(1.41, 1.2980, 0.8858)),
        Transfer("silu", jax.nn.silu, _silu_slope, _HE, Start(2.4, 2.2004, 0.9092)),
        Transfer(
            "softplus",
            jax.nn.softplus,
            lambda z, y: -jnp.expm1(-y),
            Start(0.0, math.log(2), math.sqrt(2)),
            Start(6.0, 6.0025, 1.0),
        ),
        Transfer("sine", jnp.sin, lambda z, y: jnp.cos(z)),
        Transfer(
            "gaussian",
            lambda z: jnp.exp(-z * z / 2),
            lambda z, y: -z * y,
            Start(0.0, 1.0, 1.0),
            Start(1.0, math.exp(-0.5), math.exp(0.5)),
        ),
    ]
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
    if not callable(transfer):
        raise TypeError(
            f"A transfer function must be a name or a callable, but got {transfer!r}."
        )
    return next((t for t in TRANSFERS.values() if t.function is transfer), transfer)
