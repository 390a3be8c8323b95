"""Seeded random networks, and plans that force each kind of stage."""

from dataclasses import replace

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

import gffn
from gffn.compiler import DEVICES, Device
from gffn.neurons import TRANSFERS

_GPU = DEVICES["gpu"].xla
# The last three do to a tiny graph what an accelerator's plan does to a large one.
PLANS = {
    "cpu": DEVICES["cpu"],
    "gpu": DEVICES["gpu"],
    "masked": Device(replace(_GPU, dense_above=0, least_product=0)),
    "loops": Device(replace(_GPU, unrolled_levels=0)),
    "small turns": Device(
        replace(_GPU, unrolled_levels=0, turn_work=12, overhead=2, tile=16)
    ),
}


class Leaky(eqx.Module):
    """A transfer function with a parameter."""

    slope: jax.Array

    def __call__(self, z):
        return jnp.where(z > 0, z, self.slope * z)


class Gate(eqx.Module):
    scale: jax.Array

    def __call__(self, *inputs):
        return jnp.sin(self.scale * inputs[0].sum()) * inputs[-1].mean()


def pick(rng, options):
    return options[rng.integers(len(options))]


def perceptron(rng, size, transfers):
    return gffn.Perceptron(size, pick(rng, transfers))


def any_neuron(rng, size, transfers, sizes):
    """`sizes` are those of the predecessors."""
    transfer, fan_in = pick(rng, transfers), sum(sizes)
    radial = pick(
        rng, ["gaussian", "multiquadric", "inverse_multiquadric", "thin_plate"]
    )
    mother = pick(rng, ["product", "mexican_hat"])
    reduction = pick(rng, ["mean", "product", "max", "min", "median", "maxabs"])
    makers = [
        lambda: gffn.Perceptron(size, transfer),
        lambda: gffn.Perceptron(size, "tanh", reduction=reduction),
        lambda: gffn.Perceptron(size, [pick(rng, transfers) for _ in range(size)]),
        lambda: gffn.Perceptron(size, Leaky(jnp.array(0.2))),
        lambda: gffn.RBF(size, radial, width=pick(rng, ["unit", "input"])),
        lambda: gffn.Wavelet(size, mother),
        lambda: gffn.GaussianBars(size),
        lambda: gffn.VectorThreshold(size, transfer),
        lambda: gffn.DiagonalQuadratic(size, "tanh"),
    ]
    if 0 < fan_in <= 12:
        makers += [
            lambda: gffn.Quadratic(size, "tanh"),
            lambda: gffn.HyperBF(size, radial),
            lambda: gffn.RotatedWavelet(size, mother),
            lambda: gffn.Concatenate(),
            lambda: gffn.Select(rng.integers(fan_in, size=size)),
            lambda: gffn.Softmax(),
            lambda: gffn.AutodiffNeuron(Gate(jnp.asarray(rng.normal(size=size)))),
            lambda: random_network(int(rng.integers(1000)), 3, "all", {"in": fan_in}),
        ]
        if len(set(sizes) - {1}) <= 1:
            makers += [gffn.Add, gffn.Multiply]
    return pick(rng, makers)()


def output_size(neuron, sizes):
    match neuron:
        case gffn.Network():
            return neuron.out_size
        case gffn.Add() | gffn.Multiply():
            return max(sizes)
        case gffn.Concatenate() | gffn.Softmax():
            return sum(sizes)
        case gffn.Select():
            return len(neuron.indices)
        case gffn.AutodiffNeuron():
            return len(neuron.module.scale)
    return neuron.size


def random_network(seed, n_nodes=12, kinds="perceptrons", inputs=None):
    """Has skip edges, vector nodes, constants, dead ends and outputs that feed on.

    The nodes are declared in a shuffled order, and all parameters are perturbed.
    """
    rng = np.random.default_rng(seed)
    inputs = inputs or {"a": 1, "b": 1, "c": 3, 7: pick(rng, [2, 2, 40, 300])}
    transfers = [pick(rng, [*TRANSFERS]) for _ in range(2)]
    sizes, nodes = dict(inputs), {}
    for index in range(n_nodes):
        names = [*sizes][-pick(rng, [3, 100]) :]
        count = min(len(names), pick(rng, [0, 1, 1, 2, 2, 3, 3, 4, 6, 100]))
        sources = [names[i] for i in rng.choice(len(names), count, replace=False)]
        if nodes and rng.random() < 0.2:
            sources = nodes[f"n{index - 1}"][1]
        size, own = pick(rng, [1, 1, 1, 2, 5]), [sizes[name] for name in sources]
        if kinds == "all":
            neuron = any_neuron(rng, size, transfers, own)
        else:
            neuron = perceptron(rng, size, transfers)
        nodes[f"n{index}"], sizes[f"n{index}"] = (
            (neuron, sources),
            output_size(neuron, own),
        )
    names = [*nodes]
    outputs = dict.fromkeys([names[-1], pick(rng, names), pick(rng, names[-3:])])
    shuffled = {names[i]: nodes[names[i]] for i in rng.permutation(n_nodes)}
    return perturbed(
        gffn.Network(inputs, shuffled, [*outputs], key=jax.random.key(seed))
    )


def perturbed(net, seed=0):
    w = np.asarray(net.flat_params())
    return net.with_flat_params(
        w + 0.05 * np.random.default_rng(seed).normal(size=w.shape)
    )


def normal(seed, *shape):
    return np.random.default_rng(seed).normal(size=shape)


def layered_edges(width, depth, fan):
    rng = np.random.default_rng(0)
    targets = np.repeat(np.arange(width, width * (depth + 1)), fan)
    picks = np.concatenate(
        [rng.choice(width, fan, replace=False) for _ in range(width * depth)]
    )
    return np.stack([targets // width * width - width + picks, targets], 1)


def window_edges(n_inputs, n_nodes, fan, span, seed=0):
    """Each node reads `fan` of the `span` nodes before it."""
    rng = np.random.default_rng(seed)
    return [
        (node - 1 - int(back), node)
        for node in range(n_inputs, n_inputs + n_nodes)
        for back in rng.choice(min(node, span), min(fan, node, span), replace=False)
    ]
