"""The gradient with each kind of neuron: as a dense layer, and on irregular graphs.

python -m benchmarks.kinds [dense] [graphs] [composite]
"""

import sys
from itertools import cycle

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

import gffn
from gffn.neurons import TRANSFERS

from . import reference
from .peers import jax_step
from .timing import seconds, side_by_side, table
from .workloads import WORKLOADS

KEY, BATCH = jax.random.key(0), 256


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


def step(net, x):
    return jax_step(net, x, lambda net, x: jax.vmap(net)(x))


def on_graph(workload, neuron):
    net = gffn.from_edges(
        workload.edges, workload.inputs, workload.outputs, neuron, key=KEY
    )
    return step(net, workload.examples(BATCH))


def dense():
    x = np.asarray(jax.random.normal(KEY, (BATCH, 16)))
    for name, (make, formula) in KINDS.items():
        net = gffn.Network({"x": 16}, {"y": (make(128), ["x"])}, key=KEY)
        ours = step(net, x)
        plain = jax_step(net.neuron("y"), x, jax.vmap(formula, (None, 0)))
        pairs = zip(
            jax.tree.leaves(ours().neuron("y")), jax.tree.leaves(plain()), strict=True
        )
        for actual, expected in pairs:
            reference.assert_close(actual, expected)
        mine, theirs = side_by_side(ours, plain, budget=0.3)
        yield name, mine * 1e3, theirs * 1e3, theirs / mine


def graphs():
    workloads = [WORKLOADS[name]() for name in ("random", "deep")]
    perceptrons = [on_graph(workload, gffn.Perceptron(1)) for workload in workloads]
    for name, (make, _) in KINDS.items():
        row = [name]
        for workload, perceptron in zip(workloads, perceptrons, strict=True):
            own, base = side_by_side(
                on_graph(workload, make(1)), perceptron, budget=0.2
            )
            row += [own * 1e3, own / base]
        yield row


def composite():
    def row(name, build, base):
        calls = []
        start = seconds(lambda: (calls.append(build()), calls[0]()))
        own, other = side_by_side(calls[0], base)
        return name, start, own * 1e3, own / other

    kinds = [gffn.Perceptron, gffn.VectorThreshold, gffn.DiagonalQuadratic]
    mix = [kind(1, transfer) for kind in kinds for transfer in TRANSFERS] + [
        gffn.RBF(1)
    ] * 10
    for name in ("random", "deep"):
        own = WORKLOADS[name]()
        hidden = np.random.default_rng(0).permutation(
            range(own.n_inputs, own.outputs[0])
        )
        neurons = dict(zip(hidden.tolist(), cycle(mix)))
        title = f"`{name}` with 4 kinds and 10 transfers, against perceptrons"
        yield row(
            title,
            lambda own=own, n=neurons: on_graph(own, n),
            on_graph(own, gffn.Perceptron(1)),
        )

    own, x = WORKLOADS["mlp"](), WORKLOADS["mlp"]().examples(BATCH)
    layers = step(gffn.mlp([64, 256, 256, 10], key=KEY), x)
    yield row(
        "`mlp` by neuron, against by layer",
        lambda: on_graph(own, gffn.Perceptron(1)),
        layers,
    )
    title = "`drugcell` with 6 units per term, against 1"
    try:
        own = WORKLOADS["drugcell"]()
    except FileNotFoundError:
        yield title, None, None, None
    else:
        yield row(
            title,
            lambda: on_graph(own, gffn.Perceptron(6)),
            on_graph(own, gffn.Perceptron(1)),
        )


SECTIONS = {
    "dense": (
        dense,
        ("Layer of 128 units on 16 inputs", "gffn (ms)", "plain JAX (ms)", "speed-up"),
    ),
    "graphs": (
        graphs,
        ("Kind", "`random` (ms)", "/ perceptron", "`deep` (ms)", "/ perceptron"),
    ),
    "composite": (
        composite,
        ("Network", "to first gradient (s)", "gradient (ms)", "ratio"),
    ),
}

if __name__ == "__main__":
    for section in sys.argv[1:] or SECTIONS:
        rows, header = SECTIONS[section]
        print(table(header, [*rows()]), end="\n\n", flush=True)
