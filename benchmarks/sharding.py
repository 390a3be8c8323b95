"""One gradient with its batch on one device, and shared among all that JAX has.

JAX_NUM_CPU_DEVICES=2 python -m benchmarks.sharding [WORKLOAD ...] [--batches N ...]
"""

import argparse

import jax

from . import calls, cases
from .ours import build, check
from .timing import figure, side_by_side, table, waiting
from .workloads import WORKLOADS, Workload


def measure(workload: Workload, batch: int) -> str:
    net, x = build(workload), workload.examples(batch)
    gradient, steps = jax.jit(calls.gradient(cases.mapped)), []
    for devices in jax.devices()[:1], jax.devices():
        with jax.set_mesh(jax.make_mesh((len(devices),), ("data",), devices=devices)):
            placed = jax.device_put(net, jax.P()), jax.device_put(x, jax.P("data"))
            steps.append(waiting(gradient.lower(*placed).compile(), *placed))
        check(workload, net, x, steps[-1]())
    one, shared = side_by_side(*steps, budget=1.5)
    return f"{figure(shared * 1e3)} ({figure(one / shared)}x)"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    default = ["small", "mlp", "sparse", "random", "deep", "cascade", "fresh-layered"]
    parser.add_argument("workloads", nargs="*", default=default)
    parser.add_argument("--batches", nargs="+", type=int, default=[256, 8192])
    options = parser.parse_args()
    if jax.device_count() < 2:
        parser.error("JAX has one device. On a CPU, set JAX_NUM_CPU_DEVICES.")
    rows = [
        [f"{batch:,}", *(measure(WORKLOADS[w](), batch) for w in options.workloads)]
        for batch in options.batches
    ]
    print(table(["Batch", *options.workloads], rows))
