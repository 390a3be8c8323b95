"""All that a file can name: a fixed table, and what the user passes as `custom`."""

import dataclasses
import functools
import inspect
from collections.abc import Iterable, Mapping
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp

from .. import neurons
from ..graph import listing
from ..network import Inference, Network
from ..neurons import NEAT_TRANSFERS, RADIAL, TRANSFERS, WANN_TRANSFERS, Transfer

Custom = Mapping[str, Any] | Iterable[Any] | None

# These names are in users' files: add to them, but never rename or remove one.
_MEMBERS = {
    "gffn": (
        neurons,
        "Perceptron VectorThreshold RBF HyperBF GaussianBars Quadratic "
        "DiagonalQuadratic Wavelet RotatedWavelet Add Multiply Concatenate Select "
        "Softmax AutodiffNeuron UnitTransfers Spline",
    ),
    "gffn.neat": (neurons, "NeatNeuron NamedFunction CustomAggregation"),
    "equinox": (eqx, "Partial"),
    "equinox.nn": (
        eqx.nn,
        "Linear MLP Sequential Lambda Identity PReLU Dropout Embedding GRUCell "
        "LSTMCell MultiheadAttention RotaryPositionalEmbedding LayerNorm RMSNorm "
        "GroupNorm Conv Conv1d Conv2d Conv3d ConvTranspose ConvTranspose1d "
        "ConvTranspose2d ConvTranspose3d Pool AvgPool1d AvgPool2d AvgPool3d MaxPool1d "
        "MaxPool2d MaxPool3d AdaptivePool AdaptiveAvgPool1d AdaptiveAvgPool2d "
        "AdaptiveAvgPool3d AdaptiveMaxPool1d AdaptiveMaxPool2d AdaptiveMaxPool3d",
    ),
    "jax.numpy": (
        jnp,
        "abs negative sign square sqrt exp expm1 log log1p sin cos tan sinh cosh tanh "
        "arctan arcsinh add subtract multiply divide maximum minimum dot matmul outer "
        "clip sum prod mean max min cumsum sort ravel reshape transpose flip "
        "bfloat16 float16 float32 float64",
    ),
    "jax.nn": (
        jax.nn,
        "celu elu gelu glu hard_sigmoid hard_silu hard_tanh identity leaky_relu "
        "log_sigmoid log_softmax logsumexp mish relu relu6 selu sigmoid silu soft_sign "
        "softmax softplus sparse_plus sparse_sigmoid squareplus standardize tanh",
    ),
    "jax.lax": (jax.lax, "add max min"),
    "jax.tree_util": (jax.tree_util, "Partial"),
    "functools": (functools, "partial"),
}
_BOUND_METHOD = type(neurons.Perceptron().term)


@functools.cache
def built_ins() -> dict[str, Any]:
    table = {
        f"{prefix}.{name}": getattr(module, name)
        for prefix, (module, names) in _MEMBERS.items()
        for name in names.split()
        if hasattr(module, name)
    }
    transfers = [
        *TRANSFERS.values(),
        *RADIAL.values(),
        *NEAT_TRANSFERS.values(),
        *WANN_TRANSFERS.values(),
    ]
    mlp_defaults = inspect.signature(eqx.nn.MLP.__init__).parameters
    return {
        **table,
        **{transfer.name: transfer for transfer in transfers},
        "gffn.Network": Network,
        "gffn.Inference": Inference,
        "equinox.BoundMethod": _BOUND_METHOD,
        "equinox.nn.MLP.final_activation": mlp_defaults["final_activation"].default,
    }


def identity_of(value: object) -> object:
    """JAX copies a `Transfer` whenever it unflattens one, but not its functions."""
    if isinstance(value, Transfer):
        return value.name, id(value.function), id(value.slope)
    return id(value)


def name_of(value: object) -> str:
    if isinstance(value, Transfer):
        return value.name
    # The brackets keep an instance from being taken for its class.
    return getattr(value, "__name__", f"{type(value).__name__}()")


def has_fields(value: object) -> bool:
    """Whether a file holds the object's fields, and so needs only its class."""
    if isinstance(value, type | Transfer) or not dataclasses.is_dataclass(value):
        return False
    return isinstance(value, _BOUND_METHOD) or not hasattr(value, "__wrapped__")


def _as_needed(value: object) -> object:
    return type(value) if has_fields(value) else value


def as_custom(custom: Custom) -> Mapping[str, Any]:
    if isinstance(custom, Mapping):
        return {name: _as_needed(value) for name, value in custom.items()}
    if isinstance(custom, str):
        raise TypeError("`custom` takes classes and functions, not their names.")
    if not isinstance(custom, Iterable) or callable(custom):
        custom = [] if custom is None else [custom]
    table: dict[str, Any] = {}
    for value in map(_as_needed, custom):
        if table.setdefault(name_of(value), value) is not value:
            raise TypeError(
                f"Two items of `custom` are named {name_of(value)!r}. Pass a dict."
            )
    return table


def require(custom: Mapping[str, Any], users: Mapping[str, object]) -> None:
    """`users` has, for each name that is needed, a node that uses it, if known."""
    if missing := [name for name in users if name not in custom]:
        where = ", ".join(
            repr(name) + ("" if users[name] is None else f" (node {users[name]!r})")
            for name in missing[:10]
        )
        raise ValueError(
            f"It needs classes or functions of your own: {where}. Pass them as "
            f"`custom`, in a list or in a dict with the keys {listing(missing)}."
        )
