"""Several devices and processes give the one-device result.

The number of devices is fixed when JAX starts, so each check runs this file as a script.
"""

import os
import re
import socket
import subprocess
import sys
from functools import partial
from pathlib import Path
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import gffn
from gffn.engine import planning_for

from .graphs import PLANS, normal, window_edges
from .oracle import assert_close


@pytest.mark.parametrize("count", [1, 2], ids=["virtual devices", "two processes"])
def test_four_devices_give_the_result_of_one(count, tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    direct = {k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy")}
    settings = {
        "JAX_NUM_CPU_DEVICES": str(4 // count),
        "JAX_PLATFORMS": "cpu",
        "JAX_ENABLE_X64": "1",
    }
    paths = [tmp_path / f"{rank}.npy" for rank in range(count)]
    processes = [
        subprocess.Popen(
            [sys.executable, "-m", __name__, *map(str, (path, port, count, rank))],
            cwd=Path(__file__).parents[1],
            env=direct | settings,
        )
        for rank, path in enumerate(paths)
    ]
    try:
        assert [process.wait(600) for process in processes] == [0] * count
    finally:
        for process in processes:
            process.kill()
            process.wait()
    expected = training_runs(None, count)
    for path in paths:
        assert_close(np.load(path), expected, 1e-9)


def problem():
    net = gffn.from_edges(
        window_edges(3, 12, 3, 4), neuron={9: gffn.RBF(2)}, key=jax.random.key(0)
    )
    return net, normal(0, 16, net.in_size), normal(1, 16, net.out_size)


def loss(net, xs):
    return jnp.mean(jax.vmap(net)(xs) ** 2)


def check_gradients(mesh):
    net, xs, _ = problem()
    expected = jax.jit(jax.grad(loss))(net, xs)
    sharded = jax.make_array_from_callback(
        xs.shape, NamedSharding(mesh, P("data")), xs.__getitem__
    )

    @partial(jax.shard_map, mesh=mesh, in_specs=(P(), P("data")), out_specs=P())
    def by_shard(net, xs):
        return jax.lax.pmean(loss(net, xs), "data")

    with jax.set_mesh(mesh):
        for function in (loss, by_shard):
            program = jax.jit(jax.grad(function)).lower(net, sharded).compile()
            assert_close(program(net, sharded), expected)
            loops, entry = program.as_text().split("ENTRY")
            assert not re.search(r" all-(reduce|gather)\S*\(", loops)
            assert len(re.findall(r" all-reduce\S*\(", entry)) == 1
            assert not re.search(r" all-gather\S*\(", entry)


def check_derivatives(mesh):
    net, xs, _ = problem()
    sharded = jax.device_put(xs, NamedSharding(mesh, P("data")))
    penalty = jax.jit(
        jax.grad(lambda net, xs: jnp.sum(jax.grad(loss, 1)(net, xs) ** 2))
    )
    for function in (penalty, gffn.gauss_newton):
        expected = function(net, xs)
        with jax.set_mesh(mesh):
            assert_close(function(net, sharded), expected)
    check_derivatives_by_shard(mesh, sharded)


def check_derivatives_by_shard(mesh, xs):
    net = gffn.from_edges(
        window_edges(3, 12, 3, 4),
        neuron=gffn.Perceptron(1, "gelu"),
        key=jax.random.key(0),
    )

    def curvature(xs):
        return jax.grad(
            lambda xs: jnp.sum(jax.grad(lambda xs: net(xs).sum())(xs) ** 2)
        )(xs)

    with mock.patch("gffn.derivatives._examples.chunk_size", lambda *_: 3):
        for function in (curvature, partial(gffn.jacobian, net, wrt="inputs")):
            by_shard = jax.shard_map(
                function, mesh=mesh, in_specs=P("data"), out_specs=P("data")
            )
            assert_close(jax.jit(by_shard)(xs), jax.jit(function)(np.asarray(xs)))


def training_runs(mesh, count):
    """Neither the 15 examples nor the batches of 5 divide among 4 devices.

    Each of `count` processes compiles every run, so with two there are fewer runs.
    """
    net, xs, ys = problem()
    key, weights = jax.random.key(1), np.arange(15.0) % 4
    fit = partial(gffn.fit, xs=xs[:15], ys=ys[:15], epochs=2, mesh=mesh, key=key)
    second_order = partial(fit, optimizer=gffn.LevenbergMarquardt(space="parameters"))
    results = [
        fit(net, batch_size=5, weights=weights, validation=(xs[:7], ys[:7])),
        last := second_order(net, weights=weights),
        # A network that is on a mesh stays there.
        second_order(last.net, weights=weights, state=last.state, mesh=None),
    ]
    if count == 1:
        linear = gffn.mlp([net.in_size, net.out_size], key=key)
        results += [
            fit(linear, loss=lambda p, y: jnp.std(p - y)),
            fit(linear, optimizer=gffn.LevenbergMarquardt(space="examples")),
        ]
    assert all(result.history.loss[1] < result.history.loss[0] for result in results)
    return np.concatenate(
        [[*r.history.loss, *r.net.flat_params().tolist()] for r in results]
    )


def check_normalisation(mesh):
    net = gffn.from_edges(window_edges(3, 6, 3, 4), key=jax.random.key(0))
    net, xs = net.with_batch_norm(), normal(0, 16, 3)
    sharded = jax.device_put(xs, NamedSharding(mesh, P("data")))

    def loss(net, xs):
        ys, moved = net.on_batch(xs)
        return jnp.mean(ys**3), moved

    step = jax.jit(jax.grad(loss, has_aux=True))
    expected = step(net, xs)
    for plan in "cpu", "gpu":
        with jax.set_mesh(mesh), planning_for(PLANS[plan]):
            assert_close(step(net, sharded), expected)
    options = {"epochs": 1, "batch_size": 6, "key": jax.random.key(1)}
    one, many = (
        gffn.fit(
            net, xs[:15], xs[:15, 0], optimizer=optax.sgd(0.1), mesh=own, **options
        )
        for own in (None, mesh)
    )
    assert_close(many.net, one.net)


def main(path, port, count, rank):
    if count > 1:
        address = f"127.0.0.1:{port}"
        jax.distributed.initialize(
            address,
            count,
            rank,
            cluster_detection_method="deactivate",
            coordinator_bind_address=address,
        )
    auto, explicit = (
        jax.make_mesh((4,), ("data",), (kind,))
        for kind in (AxisType.Auto, AxisType.Explicit)
    )
    check_gradients(explicit)
    if count == 1:
        check_gradients(auto)
        check_derivatives(explicit)
        check_normalisation(explicit)
    square = jax.make_mesh((2, 2), ("a", "b"), (AxisType.Explicit,) * 2)
    np.save(path, training_runs(square if count == 1 else auto, count))


if __name__ == "__main__":
    main(sys.argv[1], *map(int, sys.argv[2:]))
