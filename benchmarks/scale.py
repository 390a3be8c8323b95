"""The time from an edge list to its first gradient, from tiny graphs to very large ones.

python -m benchmarks.scale [sizes] [large]
"""

import resource
import statistics
import sys
import time
from functools import partial

import numpy as np

from . import command, ours
from .processes import Process
from .timing import seconds
from .workloads import window


def sizes(options):
    """Of three graphs of each size, the first in a new process, and the others after it."""
    yield "Neurons", "In a new process (s)", "A later graph (s)"
    for size in 10, 20, 30, 40, 60, 100, 1000:
        starts = []
        with Process("gffn", options.checkout) as process:
            for seed in range(3):
                workload = window(12, size, 4, None, 2, seed=3 * options.seed + seed)
                x = workload.examples(options.batch)
                calls = (partial(f, workload, x) for f in (ours.step, ours.verify))
                starts.append(process.prepare(*calls).start)
        yield size, starts[0], statistics.mean(starts[1:])


def edges_of(n_neurons: int, fan: int, span: int) -> np.ndarray:
    """Each neuron reads one node from each of `fan` stretches of the `span` before it."""
    stretch = span // fan
    targets = np.repeat(span + np.arange(n_neurons), fan)
    back = np.tile(np.arange(fan) * stretch, n_neurons)
    back += np.random.default_rng(0).integers(stretch, size=len(back))
    return np.stack([targets - 1 - back, targets], 1)


def measure(n_neurons: int, fan: int, span: int) -> list:
    import jax

    import gffn

    edges = edges_of(n_neurons, fan, span)
    start = time.perf_counter()
    net = gffn.from_edges(edges, key=jax.random.key(0))
    built = time.perf_counter() - start
    x = np.random.default_rng(0).normal(size=(32, net.in_size)).astype(np.float32)
    step = ours.step_of(net, x)
    gradient, first = step(), time.perf_counter() - start
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    peak /= 2**30 if sys.platform == "darwin" else 2**20

    # The direct method must find the slope along the gradient to be its squared norm.
    y, y_dot = gffn.jvp(net, x, gradient)
    squared_norm = sum(
        float((np.asarray(g, float) ** 2).sum()) for g in jax.tree.leaves(gradient)
    )
    np.testing.assert_allclose(
        2 * np.mean(np.asarray(y, float) * y_dot), squared_norm, rtol=1e-2
    )
    levels = int(net.graph.layer_of.max())
    return [
        f"{n_neurons:,}",
        f"{len(edges):,}",
        f"{levels:,}",
        built,
        first,
        seconds(step) * 1e3,
        peak,
    ]


def large(options):
    """At batch 32."""
    from . import scale  # since another process cannot import `__main__`

    times = "build (s)", "first gradient (s)", "next (ms)"
    yield "Neurons", "Edges", "Levels", *times, "peak (GiB)"
    for shape in (10**5, 10, 20_000), (10**6, 10, 200_000), (10_000, 2, 2):
        with Process("gffn", options.checkout) as process:
            yield process.run(scale.measure, *shape)


if __name__ == "__main__":
    command.run(__doc__, [sizes, large], batch=256, checkout=True)
