"""Each method of `gffn.attribute` for one output, beside a gradient and a forward pass.

python -m benchmarks.attributions [WORKLOAD ...]
"""

import sys

import jax

import gffn

from . import ours
from .timing import side_by_side, table, waiting
from .workloads import Workload, load

BATCH = 256
METHODS = ["deeplift", "integrated_gradients", "knockout"]


def row(workload: Workload) -> list[float]:
    net, xs = ours.build(workload), jax.device_put(workload.examples(BATCH))
    calls = [
        waiting(lambda m: gffn.attribute(net, xs, m, of=net.outputs[0]).array, method)
        for method in METHODS
    ]
    forward, gradient, deeplift, path, knockout = side_by_side(
        waiting(net, xs), ours.step_of(net, xs), *calls, budget=0.2
    )
    one_by_one = forward * len(net.graph.names)
    times = [1000 * time for time in (gradient, deeplift, path, knockout)]
    return [*times, deeplift / gradient, one_by_one / knockout]


if __name__ == "__main__":
    names = sys.argv[1:] or ["small", "deep", "drugcell", "reactome", "mlp"]
    header = ["workload", *(f"{what} (ms)" for what in ("gradient", *METHODS))]
    header += ["DeepLIFT in gradients", "knock-outs against a pass for each node"]
    print(table(header, [[name, *row(own)] for name, own in load(names).items()]))
