"""What dropout, a large batch, a single example and calls outside `jit` cost.

python -m benchmarks.overheads [dropout] [batch] [call] [eager] [--workloads NAME ...]
"""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

import gffn

from . import calls, command, ours, peers
from .cases import batched
from .reference import assert_close
from .timing import side_by_side, waiting
from .workloads import WORKLOADS, load

LARGE_BATCH = 8192


def dropout(options):
    """The gradient, with half of one node in the middle of the graph dropped."""

    @eqx.filter_jit
    @eqx.filter_grad
    def gradient(net, xs, keys):
        return jnp.mean(jax.vmap(lambda x, key: net(x, key=key))(xs, keys) ** 2)

    yield "Workload", "Without dropout (ms)", "On one node (ms)", "ratio"
    keys = jax.random.split(jax.random.key(0), options.batch)
    for name, workload in load(options.workloads, options.seed).items():
        net, x = ours.build(workload), workload.examples(options.batch)
        noisy = net.with_dropout({(workload.n_inputs + workload.n_nodes) // 2: 0.5})
        steps = [waiting(gradient, own, jnp.asarray(x), keys) for own in (net, noisy)]
        whole, dropped = (step() for step in steps)
        ours.check(workload, net, x, whole)
        assert (whole.flat_params() != dropped.flat_params()).any()
        without, with_one = side_by_side(*steps, budget=0.4)
        yield name, without * 1e3, with_one * 1e3, with_one / without


def batch(options):
    sizes = options.batch, LARGE_BATCH
    yield "Workload", *(f"Batch {n:,} (us an example)" for n in sizes), "ratio"
    for name, workload in load(options.workloads, options.seed).items():
        net, xs = ours.build(workload), [workload.examples(n) for n in sizes]
        steps = [ours.step_of(net, x) for x in xs]
        ours.check(workload, net, xs[1], steps[1]())
        usual, large = np.divide(side_by_side(*steps, budget=0.4), sizes) * 1e6
        yield name, usual, large, large / usual


def call(options):
    """One example through `small`, beside a jitted function that computes nothing."""
    workload = WORKLOADS["small"](seed=options.seed)
    net, x = ours.build(workload), jnp.asarray(workload.examples(1)[0])
    yield "One example", "gffn (us)", "Empty call (us)", "ratio"
    for name, function, arguments in [
        (
            "`jax.jit`, the network an argument",
            jax.jit(lambda net, x: net(x)),
            (net, x),
        ),
        ("`jax.jit`, the network a constant", jax.jit(lambda x: net(x)), (x,)),
    ]:
        # JAX would hand an argument back without running a program, so this negates it.
        steps = waiting(function, *arguments), waiting(jax.jit(lambda x: -x), x)
        assert_close(steps[0](), net(x[None])[0])
        own, empty = side_by_side(*steps, budget=0.3)
        yield name, own * 1e6, empty * 1e6, own / empty


def eager(options):
    """Beside masked matrices in plain JAX, with the forward pass jitted or all of it."""

    def with_gffn_vjp(net, xs, y_bar):
        return gffn.vjp(net, xs)[1](y_bar)[0]

    def measure(workload):
        net, x = ours.build(workload), workload.examples(options.batch)
        (layers, masks), model = peers.masked_dense_model(workload)
        apply = jax.jit(lambda layers, xs: model((layers, masks), xs))
        y = net(xs := jnp.asarray(x))

        def with_jax_vjp(layers, xs, y_bar):
            return jax.vjp(apply, layers, xs)[1](y_bar)

        for title, own, theirs, arguments in [
            ("`jax.grad`", *map(calls.gradient, [batched, apply]), [xs]),
            ("`gffn.vjp`", with_gffn_vjp, with_jax_vjp, [xs, 2 * y / y.size]),
        ]:
            step = waiting(own, net, *arguments)
            ours.check(workload, net, x, step())
            written = (
                waiting(f, layers, *arguments) for f in (theirs, jax.jit(theirs))
            )
            time, *others = (t * 1e3 for t in side_by_side(step, *written, budget=0.3))
            yield title, time, *(v for other in others for v in (other, time / other))

    written = "Hand-written (ms)", "ratio", "The same, all jitted (ms)", "ratio"
    yield "Outside `jit`", "Call", "gffn (ms)", *written
    for name, workload in load(["small", "mlp"], options.seed).items():
        yield from ((name, *row) for row in measure(workload))


if __name__ == "__main__":
    jax.config.update("jax_default_matmul_precision", "highest")
    workloads = ["random", "deep", "cascade"]
    command.run(__doc__, [dropout, batch, call, eager], workloads, batch=256)
