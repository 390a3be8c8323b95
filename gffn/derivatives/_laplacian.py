"""The forward Laplacian (Li et al. 2024): the direct method, one order higher."""

import math
from dataclasses import replace
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from ..engine import default_device, evaluate, jet_channels, route
from ..network import Network, point_of, require_network
from ..parameters import jit_per_structure
from ._rules import float_inputs


def laplacian(
    net: Network, xs: Any
) -> tuple[
    Float[Array, "*batch outputs"],
    Float[Array, "*batch outputs inputs"],
    Float[Array, "*batch outputs"],
]:
    """The outputs, their gradients in the inputs and their Laplacians, from one sweep.

    Each unit carries its value, gradient and Laplacian through the graph together. All
    three results can be differentiated, in the parameters and in `xs`.

    **Returns:** `y` as `[..., outputs]`, `slopes` as `[..., outputs, inputs]`, and the
    sum over the inputs of the second derivatives as `[..., outputs]`.

    >>> import gffn
    >>> square = gffn.AutodiffNeuron(lambda x: x @ x)
    >>> net = gffn.Network({"x": 2}, {"y": (square, ["x"])})
    >>> [part.tolist() for part in laplacian(net, jnp.array([1.0, 2.0]))]
    [[5.0], [[2.0, 4.0]], [4.0]]
    """
    require_network(net)
    return _laplacian(net, float_inputs(net, xs)[0])


@jit_per_structure
def _laplacian(net: Network, xs: Array) -> tuple[Array, Array, Array]:
    point, dtype = point_of(net, xs)
    (batch, n_inputs), n_outputs = point.x.shape, net.out_size
    plain = route(net.structure.blueprint)
    channels = jet_channels(plain, default_device())
    # The Laplacian is a sum over directions, so many inputs can go as several jets.
    count = max(math.ceil(n_inputs / (channels - 2)), 1)
    directions = np.eye(count * (channels - 2), n_inputs, dtype=point.x.dtype)
    seeds = np.pad(
        directions.reshape(count, channels - 2, -1), ((0, 0), (1, 1), (0, 0))
    )
    is_value = np.arange(channels)[:, None] == 0
    x = jnp.where(is_value, point.x[:, None, None], seeds)
    x = x.reshape(batch * count, channels * n_inputs)
    jets = evaluate(replace(plain, channels=channels), point._replace(x=x))
    jets = jets.reshape(batch, count, channels, n_outputs)
    slopes = jets[:, :, 1:-1].reshape(batch, len(directions), n_outputs)[:, :n_inputs]
    y, slopes, total = (
        part.reshape(*xs.shape[:-1], *part.shape[1:]).astype(dtype)
        for part in (jets[:, 0, 0], slopes.mT, jets[:, :, -1].sum(1))
    )
    return y, slopes, total
