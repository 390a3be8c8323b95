"""Jacobians and curvature, beside JAX's autodiff on plain Equinox code and on connex.

python -m benchmarks.derivatives [jacobian] [irregular] [auto] [curvature]
"""

import importlib.util
import sys
from functools import partial
from itertools import pairwise

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

import gffn

from . import peers, reference, workloads
from .ours import build
from .timing import side_by_side, table, waiting

KEY = jax.random.key(0)


def pair(sizes, batch):
    """A gffn perceptron, the same in Equinox layers, and a batch."""
    net = gffn.mlp(sizes, key=KEY)
    layers = [
        eqx.tree_at(
            lambda layer: (layer.weight, layer.bias),
            eqx.nn.Linear(fan_in, size, key=KEY),
            (net.neuron(name).weight, net.neuron(name).bias),
        )
        for (fan_in, size), name in zip(pairwise(sizes), net.nodes, strict=True)
    ]
    return net, layers, jax.random.normal(KEY, (batch, sizes[0]))


def apply(layers, x):
    for layer in layers[:-1]:
        x = jnp.tanh(layer(x))
    return layers[-1](x)


def autodiff(mode, function=apply):
    """The Jacobian as JAX gives it: one array for each leaf, never joined."""
    return jax.vmap(mode(function), (None, 0))


def as_matrix(tree):
    """In the order of gffn's flat vector."""
    blocks = [jnp.concatenate([part.weight, part.bias[..., None]], -1) for part in tree]
    return jnp.concatenate([block.reshape(*block.shape[:2], -1) for block in blocks], 2)


def compare(label, ours, *theirs):
    mine, *others = side_by_side(ours, *theirs)
    return label, mine * 1e3, min(others) * 1e3, min(others) / mine


def label(sizes, batch):
    return f"{'-'.join(map(str, sizes))}, {batch:,} examples"


def jacobian():
    for sizes, batch in [
        ([16, 32, 32, 1], 256),
        ([16, 32, 32, 8], 256),
        ([64, 256, 256, 10], 8),
        ([2, 8, 8, 64], 64),
        ([1, 16, 16, 1, 200], 32),
        ([8, 64, 64, 1, 200], 4),
    ]:
        net, layers, xs = pair(sizes, batch)
        # Forward mode needs a tangent of every parameter for every parameter.
        small = len(net.flat_params()) < 5000
        modes = [autodiff(jax.jacrev), *[autodiff(jax.jacfwd)] * small]
        joined = [
            jax.jit(lambda *args, mode=mode: as_matrix(mode(*args))) for mode in modes
        ]
        calls = [waiting(f, layers, xs) for f in (*joined, *map(jax.jit, modes))]
        reference.assert_close(gffn.jacobian(net, xs), calls[0]())
        ours, *times = side_by_side(waiting(gffn.jacobian, net, xs), *calls)
        matrix, leaves = min(times[: len(modes)]), min(times[len(modes) :])
        yield (
            label(sizes, batch),
            ours * 1e3,
            matrix * 1e3,
            matrix / ours,
            leaves * 1e3,
            leaves / ours,
        )


def irregular():
    for name, workload, batch in [
        ("small", workloads.WORKLOADS["small"](), 256),
        ("window of 300", workloads.window(16, 300, 6, 150, 4), 64),
    ]:
        net = build(workload)
        xs = jnp.asarray(workload.examples(batch))
        first = jax.jit(
            jax.jacrev(lambda w, net=net, x=xs[0]: net.with_flat_params(w)(x))
        )
        reference.assert_close(gffn.jacobian(net, xs)[0], first(net.flat_params()))
        ours, title = waiting(gffn.jacobian, net, xs), f"{name}, {batch} examples"
        if importlib.util.find_spec("connex") is None:
            yield title, side_by_side(ours)[0] * 1e3, None, None
            continue
        theirs = []
        for affine in ("hybrid", "sparse", "matmul"):
            params, static = eqx.partition(
                peers.connex_model(workload, affine), eqx.is_inexact_array
            )
            function = partial(lambda static, p, x: eqx.combine(p, static)(x), static)
            theirs.append(waiting(jax.jit(autodiff(jax.jacrev, function)), params, xs))
        yield compare(title, ours, *theirs)


def curvature():
    def gauss_newton(layers, xs):
        j = as_matrix(autodiff(jax.jacrev)(layers, xs))
        return jnp.tensordot(j, j, ((0, 1), (0, 1)))

    def ntk(layers, xs):
        leaves = jax.tree.leaves(autodiff(jax.jacrev)(layers, xs))
        flat = [leaf.reshape(*leaf.shape[:2], -1) for leaf in leaves]
        return sum(jnp.tensordot(j, j, (2, 2)) for j in flat)

    def norms(layers, xs):
        loss = lambda layers, x: jnp.sum(apply(layers, x) ** 2)  # noqa: E731
        leaves = jax.tree.leaves(autodiff(jax.grad, loss)(layers, xs))
        return sum((leaf.reshape(len(xs), -1) ** 2).sum(1) for leaf in leaves) ** 0.5

    zeros = jnp.zeros((256, 10))
    for name, ours, theirs, sizes, batch in [
        ("Gauss-Newton", gffn.gauss_newton, gauss_newton, [16, 32, 32, 1], 2048),
        ("Gauss-Newton", gffn.gauss_newton, gauss_newton, [16, 32, 32, 8], 2048),
        ("NTK", gffn.ntk, ntk, [64, 256, 256, 10], 64),
        (
            "Norms",
            partial(gffn.gradient_norms, ys=zeros),
            norms,
            [64, 256, 256, 10],
            256,
        ),
    ]:
        net, layers, xs = pair(sizes, batch)
        ours, theirs = waiting(ours, net, xs), waiting(jax.jit(theirs), layers, xs)
        reference.assert_close(ours(), theirs())
        yield compare(f"{name}, {label(sizes, batch)}", ours, theirs)


def auto():
    def layered(*sizes):
        return "-".join(map(str, sizes)), gffn.mlp(sizes, key=KEY)

    def window(*shape):
        own = workloads.window(*shape)
        return f"window {shape}", build(own)

    for (name, net), wrt in [
        (layered(16, 32, 32, 1), "params"),
        (layered(16, 32, 32, 8), "params"),
        (layered(2, 8, 8, 64), "params"),
        (layered(1, 16, 16, 1, 200), "params"),
        (layered(8, 32, 32, 2, 8, 48), "params"),
        (layered(2, 64, 64, 100), "inputs"),
        (layered(200, 64, 64, 3), "inputs"),
        (layered(100, 64, 2, 64, 100), "inputs"),
        (layered(24, 64, 64, 24), "inputs"),
        (window(12, 60, 4, None, 2), "params"),
        (window(4, 20, 3, 8, 60), "params"),
        (window(3, 500, 6, 48, 40), "inputs"),
        (window(100, 500, 6, None, 4), "inputs"),
    ]:
        xs, methods = (
            jax.random.normal(KEY, (64, net.in_size)),
            ("direct", "backprop", "mixed"),
        )
        calls = [waiting(gffn.jacobian, net, xs, wrt, method) for method in methods]
        for call in calls[1:]:
            reference.assert_close(call(), calls[0]())
        times = dict(
            zip(
                methods, np.multiply(side_by_side(*calls, budget=0.3), 1e3), strict=True
            )
        )
        picked = gffn.jacobian_method(net, wrt).method
        yield name, wrt, *times.values(), picked, times[picked] / min(times.values())


COLUMNS = "gffn (ms)", "best peer (ms)", "speed-up"
SECTIONS = {
    "jacobian": (
        jacobian,
        (
            "Jacobian of an MLP",
            "gffn (ms)",
            "Equinox, one matrix (ms)",
            "speed-up",
            "Equinox, leaf by leaf (ms)",
            "speed-up",
        ),
    ),
    "irregular": (irregular, ("Jacobian of an irregular graph", *COLUMNS)),
    "curvature": (curvature, ("Curvature", *COLUMNS)),
    "auto": (
        auto,
        (
            "Network",
            "wrt",
            "direct (ms)",
            "backprop (ms)",
            "mixed (ms)",
            "auto",
            "auto / best",
        ),
    ),
}

if __name__ == "__main__":
    jax.config.update("jax_default_matmul_precision", "highest")
    for section in sys.argv[1:] or SECTIONS:
        rows, header = SECTIONS[section]
        print(table(header, [*rows()]), end="\n\n", flush=True)
