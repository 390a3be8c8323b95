"""Levenberg-Marquardt's time to a given error beside its peers, and the cost of `fit`.

python -m benchmarks.training [to_error] [overhead]

Each contender runs in a process of its own, from the same weights on the same data, in
float32. Imports are local because no environment needs all peers.
"""

import math
import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial
from itertools import count, pairwise, product
from typing import NamedTuple

import numpy as np

from . import command
from .ours import build
from .processes import installed
from .timing import side_by_side
from .workloads import WORKLOADS

MOST_SECONDS = 5.0

Layers = list[tuple[np.ndarray, np.ndarray]]
Train = Callable[[], Iterator[tuple[int, float, Callable[[], Layers]]]]
"""Trains from the start. Yields the steps so far, the error, and the weights on demand."""


class Task(NamedTuple):
    layers: Layers
    xs: np.ndarray
    ys: np.ndarray
    target: float


def task(widths: list[int], n_examples: int, target: float, seed: int) -> Task:
    """A tanh network that is to learn products of plane waves."""
    rng, n_inputs = np.random.default_rng(seed), widths[0]
    xs = rng.uniform(-1, 1, (n_examples, n_inputs))
    waves = rng.normal(size=(2, n_inputs, widths[-1]))
    first, second = xs @ (2 * waves / np.linalg.norm(waves, axis=1, keepdims=True))
    single = partial(np.asarray, dtype=np.float32)
    layers = [
        (
            single(rng.normal(size=(m, n)) / n**0.5),
            single(rng.uniform(-1, 1, m) / n**0.5),
        )
        for n, m in pairwise(widths)
    ]
    return Task(layers, single(xs), single(np.sin(first) * np.cos(second)), target)


PROBLEMS = {
    "one-output": partial(task, [4, 24, 24, 1], 4096, 1e-6),
    "many-output": partial(task, [4, 24, 24, 8], 1024, 1e-4),
}


def forward(layers: Layers, x, tanh: Callable):
    for weight, bias in layers[:-1]:
        x = tanh(x @ weight.T + bias)
    return x @ layers[-1][0].T + layers[-1][1]


def with_gffn(task: Task) -> Train:
    import gffn

    nodes = {}
    for layer, (weight, bias) in enumerate(task.layers, 1):
        transfer = "tanh" if layer < len(task.layers) else "identity"
        neuron = gffn.Perceptron(len(bias), transfer, weight=weight, bias=bias)
        nodes[layer] = neuron, [layer - 1]
    net = gffn.Network({0: task.xs.shape[1]}, nodes)
    optimizer = gffn.LevenbergMarquardt(target_loss=task.target)

    def train():
        result = gffn.fit(net, task.xs, task.ys, optimizer=optimizer, epochs=200)
        neurons = map(result.net.neuron, nodes)
        history = result.history
        yield (
            len(history),
            history.loss[-1],
            lambda: [(n.weight, n.bias) for n in neurons],
        )

    return train


def _flat_model(task: Task):
    import jax
    from jax.flatten_util import ravel_pytree

    jax.config.update("jax_default_matmul_precision", "highest")
    start, unravel = ravel_pytree(task.layers)
    return start, unravel, lambda w, x: forward(unravel(w), x, jax.numpy.tanh)


def with_jacrev(task: Task) -> Train:
    """The textbook method with Nielsen's damping, jitted by hand."""
    import jax
    import jax.numpy as jnp
    from jax.scipy.linalg import cho_factor, cho_solve

    start, unravel, model = _flat_model(task)

    @jax.jit
    def linearise(w, xs, ys):
        j = jax.vmap(jax.jacrev(model), (None, 0))(w, xs).reshape(ys.size, -1)
        r = (model(w, xs) - ys).ravel()
        return j.T @ j, r @ j, r @ r

    @jax.jit
    def attempt(w, matrix, gradient, error, damping, xs, ys):
        v = -cho_solve(cho_factor(matrix + damping * jnp.eye(len(w))), gradient)
        new = ((model(w + v, xs) - ys) ** 2).sum()
        return w + v, new, (error - new) / (v @ (damping * v - gradient))

    def train():
        w, error, damping = start, math.inf, None
        for steps in count(1):
            point = linearise(w, task.xs, task.ys)
            damping = damping or 1e-3 * float(point[0].diagonal().max())
            for growth in 2.0 ** np.arange(1, 12):
                trial, new, ratio = attempt(w, *point, damping, task.xs, task.ys)
                if ratio > 0:
                    w, error = trial, new
                    damping *= max(1 / 3, 1 - (2 * float(ratio) - 1) ** 3)
                    break
                damping *= float(growth)
            yield steps, float(error) / task.ys.size, partial(unravel, w)

    return train


def with_optimistix(task: Task) -> Train:
    """With Cholesky on the normal equations, in place of its default QR."""
    import equinox as eqx
    import jax
    import lineax
    import optimistix

    start, unravel, model = _flat_model(task)
    solver = optimistix.LevenbergMarquardt(
        0.0, 0.0, linear_solver=lineax.Normal(lineax.Cholesky())
    )

    def residuals(w, data):
        return model(w, data[0]) - data[1], None

    data, tags = (task.xs, task.ys), frozenset()
    shapes = jax.eval_shape(residuals, start, data)

    @eqx.filter_jit
    def step(w, state, data):
        w, state, _ = solver.step(residuals, w, data, {}, state, tags)
        return w, state, (residuals(w, data)[0] ** 2).mean()

    init = eqx.filter_jit(
        lambda data: solver.init(residuals, start, data, {}, *shapes, tags)
    )

    def train():
        w, state = start, init(data)
        for steps in count(1):
            w, state, error = step(w, state, data)
            yield steps, float(error), partial(unravel, w)

    return train


def with_torch(task: Task) -> Train:
    """With Cholesky, in place of its default QR."""
    import torch
    import torch_levenberg_marquardt as tlm

    xs, ys = torch.tensor(task.xs), torch.tensor(task.ys)

    def train():
        linears = [torch.nn.Linear(*weight.T.shape) for weight, _ in task.layers]
        for linear, arrays in zip(linears, task.layers, strict=True):
            linear.weight.data, linear.bias.data = map(torch.tensor, arrays)
        parts = [part for linear in linears for part in (linear, torch.nn.Tanh())]
        module = tlm.training.LevenbergMarquardtModule(
            torch.nn.Sequential(*parts[:-1]), solve_method="cholesky"
        )
        for steps in count(1):
            error = float(module.training_step(xs, ys)[1])
            yield steps, error, lambda: [(n.weight.data, n.bias.data) for n in linears]

    return train


CONTENDERS = {
    "gffn": ("gffn", with_gffn),
    "vmap(jacrev)": ("jax", with_jacrev),
    "optimistix": ("optimistix", with_optimistix),
    "torch-levenberg-marquardt": ("torch_levenberg_marquardt", with_torch),
}


def race(contender: str, problem: str, seed: int) -> tuple[float, float]:
    """The steps and seconds to the target, once compiled; infinite if it is missed."""
    task = PROBLEMS[problem](seed)
    train = CONTENDERS[contender][1](task)
    next(train())
    start = time.perf_counter()
    for steps, error, weights in train():
        if (seconds := time.perf_counter() - start) > MOST_SECONDS:
            break
        if error <= task.target:
            layers = [
                (np.asarray(weight), np.asarray(bias)) for weight, bias in weights()
            ]
            actual = ((forward(layers, task.xs, np.tanh) - task.ys) ** 2).mean()
            assert actual <= 1.01 * task.target
            return steps, seconds
    return math.inf, math.inf


def to_error(options):
    from . import training  # since another process cannot import `__main__`

    yield "Problem", "Contender", "Steps", "Seconds"
    for problem, (name, (library, _)) in product(PROBLEMS, CONTENDERS.items()):
        with installed([library]) as found:
            if not found:
                yield problem, name, None, None
                continue
            runs = [
                found[library].run(training.race, name, problem, s) for s in range(3)
            ]
        steps, seconds = map(statistics.median, zip(*runs, strict=True))
        missed = "", f"over {MOST_SECONDS:g}"
        yield problem, name, *(missed if seconds == math.inf else (steps, seconds))


def in_fit(workload: str, batch: int = 256, n_batches: int = 8) -> list[object]:
    """A step inside `fit`, with all that a call of it costs, beside a bare jitted one."""
    import jax
    import optax

    import gffn

    graph, key, adam = WORKLOADS[workload](), jax.random.key(0), optax.adam(1e-3)
    net = build(graph)
    xs = graph.examples(batch * n_batches)
    ys = np.zeros((len(xs), net.out_size), np.float32)
    epochs = 50

    @jax.jit
    def step(net, state, xs, ys):
        gradient = jax.grad(lambda net: ((net(xs) - ys) ** 2).mean())(net)
        updates, state = adam.update(gradient, state)
        return optax.apply_updates(net, updates), state

    start = net, adam.init(net)
    batches = jax.device_put(
        [*zip(*(np.split(a, n_batches) for a in (xs, ys)), strict=True)]
    )

    def bare():
        own = start
        for pair in batches * epochs:
            own = step(*own, *pair)
        jax.block_until_ready(own)

    def fit():
        gffn.fit(net, xs, ys, optimizer=adam, epochs=epochs, batch_size=batch, key=key)

    times = [1000 * t / (epochs * n_batches) for t in side_by_side(bare, fit)]
    return [workload, epochs * n_batches, *times, times[1] / times[0]]


def overhead(options):
    yield "Workload", "Steps", "Bare (ms)", "In `fit` (ms)", "Ratio"
    yield from map(in_fit, options.workloads)


if __name__ == "__main__":
    workloads = ["small", "mlp", "deep", "random"]
    command.run(__doc__, [to_error, overhead], workloads=workloads)
