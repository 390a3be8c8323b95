"""Each kind of neuron that is timed, with its formula in plain JAX."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

import gffn

from . import ours
from .timing import Step
from .workloads import Workload


class Saturating(gffn.AbstractEdgewiseNeuron):
    """A neuron as a user would write it: the sum of u / (1 + |u|), u = weight * x."""

    size: int = eqx.field(static=True, default=1)
    weight: jax.Array | None = None
    reduction = "sum"

    def parameters(self):
        return {"weight": gffn.PerEdge(lambda draw: draw.noise / draw.fan_in**0.5)}

    def term(self, x):
        return self.weight * x / (1 + jnp.abs(self.weight * x))

    def term_partials(self, x):
        slope = (1 + jnp.abs(self.weight * x)) ** -2
        return slope * self.weight, {"weight": slope * x}


def _psi(u):
    return (-u * jnp.exp(-u * u / 2)).prod(1)


def _bars(p, x):
    return (
        p.weight * jnp.exp(-(((x - p.centre) / jnp.exp(p.log_width)) ** 2) / 2)
    ).sum(1)


def _rotated(p, x):
    return _psi(jnp.exp(p.log_dilation) * jnp.matvec(p.rotation(), x - p.translation))


# Each kind, and its formula in plain JAX on the same module's fields.
KINDS = {
    "Perceptron": (gffn.Perceptron, lambda p, x: jnp.tanh(p.weight @ x + p.bias)),
    "Perceptron, mean": (
        lambda size: gffn.Perceptron(size, reduction="mean"),
        lambda p, x: jnp.tanh(p.weight @ x / len(x) + p.bias),
    ),
    "Perceptron, max": (
        lambda size: gffn.Perceptron(size, reduction="max"),
        lambda p, x: jnp.tanh((p.weight * x).max(1) + p.bias),
    ),
    "Perceptron, product": (
        lambda size: gffn.Perceptron(size, reduction="product"),
        lambda p, x: jnp.tanh((p.weight * x).prod(1) + p.bias),
    ),
    "RBF": (
        gffn.RBF,
        lambda p, x: jnp.exp(
            -((x - p.centre) ** 2).sum(1) / jnp.exp(2 * p.log_width) / 2
        ),
    ),
    "Wavelet": (
        gffn.Wavelet,
        lambda p, x: _psi(jnp.exp(p.log_dilation) * (x - p.translation)),
    ),
    "GaussianBars": (gffn.GaussianBars, _bars),
    "VectorThreshold": (
        gffn.VectorThreshold,
        lambda p, x: jnp.tanh((p.weight * (x - p.threshold)).sum(1)),
    ),
    "DiagonalQuadratic": (
        gffn.DiagonalQuadratic,
        lambda p, x: jnp.tanh(p.quadratic @ x**2 + p.weight @ x + p.bias),
    ),
    "A user's": (Saturating, lambda p, x: jax.nn.soft_sign(p.weight * x).sum(1)),
    "Quadratic": (
        gffn.Quadratic,
        lambda p, x: jnp.tanh(p.matrix() @ x @ x + p.weight @ x + p.bias),
    ),
    "HyperBF": (
        gffn.HyperBF,
        lambda p, x: jnp.exp(-(jnp.matvec(p.factor, x - p.centre) ** 2).sum(1) / 2),
    ),
    "RotatedWavelet": (gffn.RotatedWavelet, _rotated),
}


def step(workload: Workload, x: np.ndarray, kind: str, size: int, flat) -> Step:
    """`flat` gives every version of gffn the same parameters."""
    net = ours.build(workload, KINDS[kind][0](size))
    return ours.step_of(net.with_flat_params(flat), x)
