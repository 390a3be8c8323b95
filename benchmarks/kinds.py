"""The gradient with each kind of neuron: as a dense layer, and on irregular graphs.

python -m benchmarks.kinds [versions] [dense] [graphs] [mixed] [--checkout PATH]
"""

import statistics
from contextlib import ExitStack
from functools import partial
from itertools import cycle, product

import jax
import numpy as np

import gffn
from gffn.neurons import TRANSFERS

from . import command, neurons, ours
from .neurons import KINDS
from .peers import jax_step
from .processes import Process
from .reference import assert_close
from .timing import in_turns, seconds, side_by_side
from .workloads import load

KEY = jax.random.key(0)


def on_graph(workload, neuron, batch):
    return ours.step_of(ours.build(workload, neuron), workload.examples(batch))


def versions(options):
    """Beside the version in `--checkout`, whose gradient must be the same."""
    kinds = "RBF", "GaussianBars", "Perceptron, max", "Perceptron, product"
    workloads, leads = load(options.workloads, options.seed), []
    cases = [(name, kind, 1) for name, kind in product(workloads, kinds)]
    workloads |= (ontology := load(["drugcell"]))
    cases += [(name, "Perceptron", 6) for name in ontology]
    others = ["The other checkout (ms)", "/ gffn"] * bool(options.checkout)
    yield "Workload", "Kind", "Units", "gffn (ms)", *others
    with ExitStack() as stack:
        checkouts = None, *filter(None, [options.checkout])
        processes = [stack.enter_context(Process("gffn", own)) for own in checkouts]
        for name, kind, size in cases:
            workload = workloads[name]
            flat = ours.params_without_zeros(ours.build(workload, KINDS[kind][0](size)))
            x = workload.examples(options.batch)
            make = partial(neurons.step, workload, x, kind, size, flat)
            found = [process.prepare(make, ours.flat_params) for process in processes]
            own, *other = in_turns(*(ready.burst for ready in found), budget=0.2)
            row = [name, kind, size, own * 1e3]
            if other:
                assert_close(found[0].checked, found[1].checked, 1e-2)
                leads.append(other[0] / own)
                row += other[0] * 1e3, leads[-1]
            yield row
    if leads:
        yield "Geometric mean", "", "", "", "", statistics.geometric_mean(leads)


def dense(options):
    yield "Layer of 128 units on 16 inputs", "gffn (ms)", "plain JAX (ms)", "speed-up"
    x = np.asarray(jax.random.normal(KEY, (options.batch, 16)))
    for name, (make, formula) in KINDS.items():
        net = gffn.Network({"x": 16}, {"y": (make(128), ["x"])}, key=KEY)
        step = ours.step_of(net, x)
        plain = jax_step(net.neuron("y"), x, jax.vmap(formula, (None, 0)))
        leaves = map(jax.tree.leaves, [step().neuron("y"), plain()])
        for actual, expected in zip(*leaves, strict=True):
            assert_close(actual, expected)
        own, theirs = side_by_side(step, plain, budget=0.3)
        yield name, own * 1e3, theirs * 1e3, theirs / own


def graphs(options):
    workloads = load(options.workloads, options.seed)
    yield "Kind", *(t for name in workloads for t in (f"`{name}` (ms)", "/ perceptron"))
    builders = [
        partial(on_graph, own, batch=options.batch) for own in workloads.values()
    ]
    perceptrons = [build(gffn.Perceptron(1)) for build in builders]
    for name, (make, _) in KINDS.items():
        row = [name]
        for build, perceptron in zip(builders, perceptrons, strict=True):
            own, base = side_by_side(build(make(1)), perceptron, budget=0.2)
            row += own * 1e3, own / base
        yield row


def mixed(options):
    kinds = [gffn.Perceptron, gffn.VectorThreshold, gffn.DiagonalQuadratic]
    mix = [kind(1, transfer) for kind in kinds for transfer in TRANSFERS]
    mix += [gffn.RBF(1)] * len(TRANSFERS)

    def measure(workload):
        hidden = range(workload.n_inputs, workload.outputs[0])
        shuffled = np.random.default_rng(0).permutation(hidden).tolist()
        chosen, steps = dict(zip(shuffled, cycle(mix))), []
        start = seconds(lambda: steps.append(on_graph(workload, chosen, options.batch)))
        start += seconds(steps[0])
        base = on_graph(workload, gffn.Perceptron(1), options.batch)
        own, other = side_by_side(steps[0], base)
        return start, own * 1e3, own / other

    title = f"4 kinds and {len(TRANSFERS)} transfers"
    yield title, "to first gradient (s)", "gradient (ms)", "/ perceptron"
    for name, workload in load(options.workloads, options.seed).items():
        yield name, *measure(workload)


if __name__ == "__main__":
    sections = [versions, dense, graphs, mixed]
    command.run(__doc__, sections, ["random", "deep"], batch=256, checkout=True)
