"""`fit` on several devices and processes."""

import os
import socket
import subprocess
import sys
from functools import partial

import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import gffn

from .test_fit import KEY, WEIGHTS, XS, YS, linear


def runs_to_share(mesh, count):
    """Neither the 22 examples nor the batches of 5 divide among 4 devices.

    Each of `count` processes compiles every run, so with two there are fewer runs.
    """
    fit = partial(gffn.fit, net=linear(), xs=XS, ys=YS, epochs=2, mesh=mesh, key=KEY)
    runs = [
        partial(fit, batch_size=5, weights=WEIGHTS, validation=(XS[:7], YS[:7])),
        partial(fit, optimizer=gffn.LevenbergMarquardt(), weights=WEIGHTS),
        partial(fit, loss=lambda p, y: jnp.std(p - y)),
        partial(fit, optimizer=gffn.LevenbergMarquardt(space="examples")),
    ]
    results = [run() for run in runs[: len(runs) // count]]
    # A network that is on a mesh stays there.
    results.append(runs[1](net=results[1].net, state=results[1].state, mesh=None))
    return np.concatenate(
        [[*r.history.loss, *r.net.flat_params().tolist()] for r in results]
    )


WORKER = """
import sys, jax, numpy as np
from jax.sharding import AxisType
path, address, process, count = *sys.argv[1:3], *map(int, sys.argv[3:])
jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_enable_x64", True)
jax.config.update("jax_num_cpu_devices", 4 // count)
if count > 1:
    jax.distributed.initialize(
        address, count, process, cluster_detection_method="deactivate",
        coordinator_bind_address=address,
    )
from tests.test_fit_mesh import runs_to_share
if count > 1:
    result = runs_to_share(jax.make_mesh((4,), ("data",), (AxisType.Auto,)), count)
else:
    mesh = jax.make_mesh((2, 2), ("a", "b"), (AxisType.Explicit,) * 2)
    result = runs_to_share(mesh, count)
np.save(f"{path}/{process}.npy", result)
"""


@pytest.mark.parametrize("count", [1, 2], ids=["explicit mesh", "two processes"])
def test_a_mesh_gives_the_result_of_one_device(count, tmp_path, pytestconfig):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{free.getsockname()[1]}"
    command = [sys.executable, "-c", WORKER, tmp_path, address]
    direct = {k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy")}
    workers = [
        subprocess.Popen(
            [*command, str(i), str(count)], cwd=pytestconfig.rootpath, env=direct
        )
        for i in range(count)
    ]
    try:
        assert [worker.wait(200) for worker in workers] == [0] * count
    finally:
        for worker in workers:
            worker.kill()
            worker.wait()
    expected = runs_to_share(None, count)
    for process in range(count):
        assert_allclose(np.load(tmp_path / f"{process}.npy"), expected, atol=1e-9)
