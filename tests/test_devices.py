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
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import gffn
from gffn.engine import planning_for

from .graphs import PLANS, normal, window_edges
from .oracle import assert_close


def launch(*arguments, devices):
    flags = f"--xla_force_host_platform_device_count={devices}"
    settings = {"XLA_FLAGS": flags, "JAX_PLATFORMS": "cpu", "JAX_ENABLE_X64": "1"}
    return subprocess.Popen(
        [sys.executable, "-m", "tests.test_devices", *map(str, arguments)],
        cwd=Path(__file__).parents[1],
        env=os.environ | settings,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def finish(*processes):
    try:
        for process in processes:
            output, _ = process.communicate(timeout=280)
            assert process.returncode == 0 and "checked" in output, output
    finally:
        for process in processes:
            process.kill()


def test_virtual_devices():
    finish(launch(devices=4))


def test_two_processes():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    finish(*(launch(port, rank, devices=1) for rank in (0, 1)))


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


def check_training(mesh):
    net, xs, ys = problem()
    for optimizer in (optax.adam(1e-2), gffn.LevenbergMarquardt()):
        one, many = (
            gffn.fit(
                net,
                xs[:15],
                ys[:15],
                optimizer=optimizer,
                epochs=3,
                key=jax.random.key(1),
                mesh=own,
            )
            for own in (None, mesh)
        )
        assert_close(many.net, one.net, 1e-7)
        assert not np.allclose(many.net.flat_params(), net.flat_params())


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


if __name__ == "__main__":
    axis_types = [AxisType.Auto, AxisType.Explicit]
    if len(sys.argv) > 1:
        address = f"127.0.0.1:{sys.argv[1]}"
        jax.distributed.initialize(
            address, 2, int(sys.argv[2]), coordinator_bind_address=address
        )
        axis_types = [AxisType.Explicit]
    for axis_type in axis_types:
        mesh = jax.make_mesh((jax.device_count(),), ("data",), (axis_type,))
        check_gradients(mesh)
    if len(sys.argv) == 1:
        check_derivatives(mesh)
        check_normalisation(mesh)
    check_training(mesh)
    print("checked")
