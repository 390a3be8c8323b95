"""The gradient with spline edges, and with partial derivatives that are left to JAX.

python -m benchmarks.splines [layers] [graphs] [partials]
"""

import jax
import jax.numpy as jnp
import numpy as np

import gffn

from . import command, ours, reference
from .peers import jax_step
from .timing import seconds, side_by_side
from .workloads import WORKLOADS

KEY = jax.random.key(0)


def stack(widths: list[int], neuron) -> gffn.Network:
    nodes = {i: (neuron(width), [i - 1]) for i, width in enumerate(widths[1:], 1)}
    return gffn.Network({0: widths[0]}, nodes, key=KEY)


def plain(layers, x):
    """Each layer as two products. The cubic B-splines in this closed form take a third
    of the time that the usual recurrence of Cox and de Boor does.
    """
    for weight, coefficients in layers:
        intervals = coefficients.shape[-1] - 3
        centres = np.arange(-1, intervals + 2, dtype=np.float32)
        u = abs(((x + 1) * (intervals / 2))[..., None] - centres)
        b = (jax.nn.relu(2 - u) ** 3 - 4 * jax.nn.relu(1 - u) ** 3) / 6
        x = jax.nn.silu(x) @ weight.T + jnp.einsum("bjk,ujk->bu", b, coefficients)
    return x


def arrays(net: gffn.Network) -> list[tuple]:
    return [(own.weight, own.coefficients) for own in map(net.neuron, net.nodes)]


def joined(tree) -> np.ndarray:
    return np.concatenate(jax.tree.leaves(tree), None)


def layers(options):
    yield "widths", "intervals", "gffn (ms)", "plain JAX", "/ gffn", "gffn's start (s)"
    rng = np.random.default_rng(options.seed)
    for widths in [16, 64, 64, 1], [40, 200, 10]:
        x = rng.uniform(-1, 1, (options.batch, widths[0])).astype(np.float32)
        for intervals in 5, 50:
            net = stack(widths, lambda size: gffn.Spline(size, intervals))  # noqa: B023
            steps = ours.step_of(net, x), jax_step(arrays(net), x, plain)
            start = seconds(steps[0])
            reference.assert_close(joined(arrays(steps[0]())), joined(steps[1]()))
            own, other = side_by_side(*steps)
            name = "-".join(map(str, widths))
            yield name, intervals, 1000 * own, 1000 * other, other / own, start


def graphs(options):
    yield "workload", "5 intervals (ms)", "50 intervals", "ratio"
    for name in options.workloads:
        workload = WORKLOADS[name](seed=options.seed)
        x = workload.examples(options.batch)
        nets = (ours.build(workload, gffn.Spline(1, n)) for n in (5, 50))
        few, many = side_by_side(*(ours.step_of(net, x) for net in nets))
        yield name, 1000 * few, 1000 * many, many / few


class Bars(gffn.GaussianBars):
    term_partials = gffn.AbstractEdgewiseNeuron.term_partials


class Quadratic(gffn.DiagonalQuadratic):
    term_partials = gffn.AbstractEdgewiseNeuron.term_partials
    combine_partials = gffn.AbstractEdgewiseNeuron.combine_partials


def partials(options):
    yield "kind", "graph", "by hand (ms)", "by JAX", "ratio"
    deep = WORKLOADS["deep"](seed=options.seed)
    x = deep.examples(options.batch)
    builders = {
        "deep": lambda kind: ours.build(deep, kind(1)),
        "32-64-64": lambda kind: stack([deep.n_inputs, 64, 64], kind),
    }
    for kinds in (gffn.GaussianBars, Bars), (gffn.DiagonalQuadratic, Quadratic):
        for name, build in builders.items():
            steps = [ours.step_of(build(kind), x) for kind in kinds]
            reference.assert_close(*(ours.flat_params(step()) for step in steps))
            hand, auto = side_by_side(*steps)
            yield kinds[0].__name__, name, 1000 * hand, 1000 * auto, auto / hand


if __name__ == "__main__":
    command.run(__doc__, [layers, graphs, partials], ["small", "deep"], batch=256)
