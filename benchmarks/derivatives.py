"""Jacobians and curvature, beside JAX's autodiff on Equinox layers and beside the peers.

python -m benchmarks.derivatives [jacobian] [irregular] [curvature] [auto] [--alone]
"""

from functools import partial
from itertools import pairwise

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

import gffn

from . import command, peers, reference, workloads
from .ours import build, split
from .processes import installed
from .timing import burst, in_turns, ratio, side_by_side, waiting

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


def label(sizes, batch):
    return f"{'-'.join(map(str, sizes))}, {batch:,} examples"


def jacobian(options):
    others = "Equinox, one matrix (ms)", "speed-up", "Equinox, leaf by leaf (ms)"
    yield "Jacobian of an MLP", "gffn (ms)", *others, "speed-up"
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


def check_jacobian(workload, net, x, wrt, matrix) -> None:
    """Along one direction, against the direct method in float64."""
    rng, (weight, bias) = np.random.default_rng(0), split(workload, net)
    dot = rng.standard_normal(matrix.shape[-1], np.float32)
    dots = [0 * weight, 0 * bias, 0 * x]
    if wrt == "params":
        dots[:2] = split(workload, net.with_flat_params(dot))
    else:
        dots[2] += dot
    value = reference.forward(workload, weight, bias, x)
    expected = reference.direct(workload, weight, value, *dots)
    reference.assert_close(np.asarray(matrix) @ dot, expected)


def irregular(options):
    yield (
        "Jacobian of",
        "wrt",
        "Examples",
        "gffn (ms)",
        "best peer (ms)",
        "which",
        "speed-up",
    )
    with installed(options.peers) as processes:
        for name, workload in workloads.load(options.workloads, options.seed).items():
            net, x = build(workload), workload.examples(options.batch)
            for wrt, feature in ("params", "Jacobian"), ("inputs", "input Jacobian"):
                ours = waiting(gffn.jacobian, net, jnp.asarray(x), wrt)
                check_jacobian(workload, net, x, wrt, ours())
                rivals = {}
                for library, process in processes.items():
                    process.forget()
                    makers = peers.makers(library, workload, x)
                    if (library, wrt) == ("kpnn2", "params"):
                        del makers[0]  # the packed layer cannot be mapped over examples
                    cell = feature, "jax.jit"
                    rivals[library] = process.fastest(partial(m, cell) for m in makers)
                bursts = partial(burst, ours), *(r.burst for r in rivals.values())
                own, *times = (t * 1e3 for t in in_turns(*bursts, budget=0.3))
                best, peer = min(zip(times, rivals, strict=True), default=(None, ""))
                yield name, wrt, len(x), own, best, peer, ratio(best, own)


def curvature(options):
    yield "Curvature", "gffn (ms)", "Equinox (ms)", "speed-up"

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
        own, other = side_by_side(ours, theirs)
        yield f"{name}, {label(sizes, batch)}", own * 1e3, other * 1e3, other / own


def auto(options):
    methods = "direct", "backprop", "mixed"
    yield "Network", "wrt", *(f"{m} (ms)" for m in methods), "auto", "auto / best"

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
        xs = jax.random.normal(KEY, (64, net.in_size))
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


if __name__ == "__main__":
    jax.config.update("jax_default_matmul_precision", "highest")
    command.run(
        __doc__,
        [jacobian, irregular, curvature, auto],
        workloads=["small", "medium", "shallow"],
        batch=64,
        peers=["connex", "kpnn2"],
    )
