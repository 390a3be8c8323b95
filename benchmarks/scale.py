"""Very large and very deep graphs, each in a process of its own.

python -m benchmarks.scale
"""

import multiprocessing
import resource
import sys
import time
from concurrent.futures import ProcessPoolExecutor

import numpy as np

from .peers import jax_step
from .timing import seconds, table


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
    step = jax_step(net, x, lambda net, x: jax.vmap(net)(x))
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


if __name__ == "__main__":
    shapes = [(10**5, 10, 20_000), (10**6, 10, 200_000), (10_000, 2, 2)]
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool:
        rows = [pool.submit(measure, *shape).result() for shape in shapes]
    header = [
        "Neurons",
        "Edges",
        "Levels",
        "build (s)",
        "first gradient (s)",
        "next (ms)",
        "peak (GiB)",
    ]
    print(table(header, rows))
