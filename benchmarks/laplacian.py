"""The gradient of mean(laplacian^2) in the parameters, beside folx (`pip install folx`).

python -m benchmarks.laplacian [graphs] [layers]
"""

from functools import partial

import folx
import jax
import jax.numpy as jnp
import numpy as np

import gffn

from . import command, ours, reference
from .peers import jax_step
from .timing import seconds, side_by_side
from .workloads import Workload, depths, layered, window

HEADER = "gffn (ms)", "folx", "/ gffn", "gffn's start (s)", "folx's"


def by_level(workload: Workload, weight: np.ndarray, bias: np.ndarray):
    """Each level as a masked matrix over the nodes that it may read: the arrays, a
    function of them and one example, and one that finds their entries for the edges.
    """
    (source, target), n_inputs = workload.edges.T, workload.n_inputs
    depth = depths(workload.edges, workload.n_nodes)
    place = np.argsort(np.argsort(depth, kind="stable"))
    starts, is_output = (
        np.cumsum([0, *np.bincount(depth)]),
        np.isin(place, place[workload.outputs]),
    )
    params, levels = [], []
    for level in range(1, depth.max() + 1):
        nodes, edges = (
            np.flatnonzero(depth == level),
            np.flatnonzero(depth[target] == level),
        )
        first = depth[source[edges]].min()
        at = place[target[edges]] - starts[level], place[source[edges]] - starts[first]
        matrix = np.zeros((len(nodes), starts[level] - starts[first]), np.float32)
        mask = np.zeros_like(matrix)
        matrix[at], mask[at] = weight[edges], 1
        params.append(
            (jnp.asarray(matrix), jnp.asarray(bias[nodes - n_inputs], np.float32))
        )
        levels.append((first, mask, is_output[nodes].all(), edges, at))

    def apply(params, x):
        values = [x]
        for (w, b), (first, mask, is_last, *_) in zip(params, levels, strict=True):
            z = (w if mask.all() else w * mask) @ jnp.concatenate(values[first:]) + b
            values.append(z if is_last else jnp.tanh(z))
        return values[-1]

    def on_edges(params) -> np.ndarray:
        found = np.empty(len(source))
        for (w, _), (*_, edges, at) in zip(params, levels, strict=True):
            found[edges] = np.asarray(w)[at]
        return found

    return params, apply, on_edges


def compare(workload: Workload, batch: int) -> list[float]:
    net, x = ours.build(workload), workload.examples(batch)
    params, apply, on_edges = by_level(workload, *ours.split(workload, net))

    def by_folx(params, x):
        return jax.vmap(folx.forward_laplacian(partial(apply, params)))(x).laplacian

    own = jax_step(net, x, lambda net, x: gffn.laplacian(net, x)[2])
    other = jax_step(params, x, by_folx)
    starts = seconds(own), seconds(other)
    reference.assert_close(ours.split(workload, own())[0], on_edges(other()))
    fast, slow = side_by_side(own, other)
    return [1000 * fast, 1000 * slow, slow / fast, *starts]


def graphs(options):
    yield "inputs", "neurons", *HEADER
    for n_inputs, n_neurons in (6, 300), (2, 100):
        workload = window(n_inputs, n_neurons, 6, None, 1, seed=options.seed)
        yield n_inputs, n_neurons, *compare(workload, options.batch)


def layers(options):
    yield "widths", *HEADER
    for widths in (
        [2, 64, 64, 64, 1],
        [6, 64, 64, 1],
        [16, 128, 128, 1],
        [50, 64, 64, 1],
    ):
        yield "-".join(map(str, widths)), *compare(layered(widths), options.batch)


if __name__ == "__main__":
    command.run(__doc__, [graphs, layers], batch=256)
