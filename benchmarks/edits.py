"""Edits between steps of training, and RigL beside dense masks in plain JAX.

python -m benchmarks.edits [edits] [rigl] [--alone]
"""

import argparse
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import count, pairwise

import jax
import jax.numpy as jnp
import numpy as np
import optax

import gffn

from .command import run
from .timing import ratio, seconds

KEY, OPTIMIZER = jax.random.key(0), optax.adam(1e-3)
NEURONS, INPUTS, FAN_IN = 1000, 10, 8
STEPS, ROUNDS = 100, 6
LAYERS = [([784, 300, 100, 10], 0.1), ([784, 300, 100, 10], 0.02)]
LAYERS += [([100, 500, 500, 10], 0.05), ([32, 128, 128, 4], 0.1)]


def edits(options: argparse.Namespace) -> Iterator[Sequence]:
    yield [
        "on 1,000 neurons",
        "edit, ms",
        "with `fit`",
        "with `carry_state` too",
        "most",
    ]
    rng, last = np.random.default_rng(options.seed), INPUTS + NEURONS - 1
    edges = [
        (int(source), target)
        for target in range(INPUTS, last + 1)
        for source in rng.choice(target, FAN_IN, replace=False)
    ]
    net = gffn.from_edges(edges, range(INPUTS), range(last - 4, last + 1), key=KEY)
    xs, ys = (rng.normal(size=(options.batch, n)) for n in (INPUTS, 5))
    fit = partial(gffn.fit, xs=xs, ys=ys, optimizer=OPTIMIZER, epochs=1)
    absent = (own for own in zip(count(), count(500)) if own not in edges)
    changes: dict[str, Callable] = {
        "add_node": lambda net, i: net.add_node(
            f"new {i}", gffn.Perceptron(1), [0, 100 + i], [last], key=KEY
        ),
        "add_edges": lambda net, _: net.add_edges([next(absent)]),
        "remove_edges": lambda net, i: net.remove_edges([edges[100 * i]]),
        "prune": lambda net, _: net.prune(fraction=0.005),
    }
    result = fit(net)
    for name, change in changes.items():
        laps = []
        for i in range(15):
            clock = [time.perf_counter()]
            net = change(result.net, i)
            clock.append(time.perf_counter())
            state = gffn.carry_state(result.state, net, OPTIMIZER)
            clock.append(time.perf_counter())
            result = fit(net, state=state)
            laps.append(1000 * np.diff([*clock, time.perf_counter()]))
        edit, carry, step = np.transpose(laps)
        whole = edit + carry + step
        medians = map(statistics.median, (edit, edit + step, whole))
        yield [f"`{name}`", *medians, whole.max()]


class Sparse:
    """Tanh layers with a share of their edges, and a teacher's data for 100 steps."""

    def __init__(self, widths: list[int], density: float, options: argparse.Namespace):
        rng, self.widths = np.random.default_rng(options.seed), widths
        self.batch, shapes = options.batch, [*pairwise(widths)]
        self.masks = [rng.random(shape) < density for shape in shapes]
        self.weights = [
            (rng.normal(size=own.shape) * own / (len(own) * density) ** 0.5).astype("f")
            for own in self.masks
        ]
        xs = rng.standard_normal((STEPS * self.batch, widths[0]), np.float32)
        teacher = rng.standard_normal((16, widths[-1]), np.float32)
        self.xs, self.ys = jnp.array(xs), jnp.tanh(xs[:, :16] @ teacher / 4)

    def with_gffn(self) -> Iterator[float]:
        """Each round's loss. Every absent edge between adjacent layers is a candidate."""
        starts = np.cumsum([0, *self.widths])
        pairs = np.concatenate(
            [
                np.argwhere(np.ones_like(mask)) + starts[layer : layer + 2]
                for layer, mask in enumerate(self.masks)
            ]
        )
        weights = np.concatenate([own.ravel() for own in self.weights])
        present = np.concatenate([own.ravel() for own in self.masks])
        nodes = {
            node: (gffn.Perceptron(1, "tanh" if node < starts[-2] else "identity"), [])
            for node in range(starts[1], starts[-1])
        }
        inputs, outputs = dict.fromkeys(range(starts[1]), 1), range(*starts[-2:])
        net = gffn.Network(inputs, nodes, outputs, key=KEY).add_edges(
            [*zip(*pairs[present].T, weights[present], strict=True)]
        )
        state, batch = None, slice(self.batch)
        fit = partial(gffn.fit, optimizer=OPTIMIZER, epochs=1, batch_size=self.batch)
        while True:
            result = fit(net, self.xs, self.ys, state=state, key=KEY)
            lean = result.net.prune(fraction=0.1)
            kept = lean.edges()[["source", "target"]].to_numpy(int)
            taken = np.zeros((starts[-1],) * 2, bool)
            taken[*kept.T] = True
            absent, k = pairs[~taken[*pairs.T]], present.sum() - len(kept)
            scores = gffn.edge_gradients(lean, self.xs[batch], self.ys[batch], absent)
            net = lean.add_edges(absent[np.argpartition(-abs(scores), k)[:k]])
            state = gffn.carry_state(result.state, net, OPTIMIZER)
            yield result.history.loss[-1]

    def with_masks(self) -> Iterator[float]:
        """The steps are one jitted loop, and NumPy chooses the edges, faster than XLA."""

        def loss(params: list, x: jax.Array, y: jax.Array) -> jax.Array:
            for layer, (weight, bias) in enumerate(params):
                x = (jnp.tanh(x) if layer else x) @ weight + bias
            return jnp.mean((x - y) ** 2)

        @jax.jit
        def steps(carry: tuple, masks: list, xs: jax.Array, ys: jax.Array, order):
            def step(carry: tuple, rows: jax.Array) -> tuple:
                value, grad = jax.value_and_grad(loss)(carry[0], xs[rows], ys[rows])
                updates, state = OPTIMIZER.update(grad, carry[1])
                moved = zip(optax.apply_updates(carry[0], updates), masks, strict=True)
                return ([(w * mask, b) for (w, b), mask in moved], state), value

            return jax.lax.scan(step, carry, order)

        def cut(flat: np.ndarray) -> list[np.ndarray]:
            parts = np.split(flat, np.cumsum([own.size for own in self.masks])[:-1])
            return [a.reshape(b.shape) for a, b in zip(parts, self.masks, strict=True)]

        def joined(params: list) -> np.ndarray:
            return np.concatenate([np.ravel(weight) for weight, _ in params])

        def masked(params: list, mask: np.ndarray) -> list:
            pairs = zip(params, cut(mask), strict=True)
            return [(np.asarray(w) * own, b) for (w, b), own in pairs]

        params = [(own, np.zeros(own.shape[1], "f")) for own in self.weights]
        mask = np.concatenate([own.ravel() for own in self.masks])
        state, gradient = OPTIMIZER.init(params), jax.jit(jax.grad(loss))
        rng, xs, ys = np.random.default_rng(0), self.xs, self.ys
        k, batch = round(mask.sum() / 10), slice(self.batch)
        while True:
            order = rng.permutation(len(xs)).reshape(STEPS, -1)
            (params, state), losses = steps((params, state), cut(mask), xs, ys, order)
            present = np.flatnonzero(mask)
            mask[present[np.argpartition(abs(joined(params)[present]), k)[:k]]] = False
            params, (adam, rest) = masked(params, mask), state
            state = (
                adam._replace(mu=masked(adam.mu, mask), nu=masked(adam.nu, mask)),
                rest,
            )
            absent = np.flatnonzero(~mask)
            scores = joined(gradient(params, self.xs[batch], self.ys[batch]))[absent]
            mask[absent[np.argpartition(-abs(scores), k)[:k]]] = True
            yield float(losses.mean())


def rigl(options: argparse.Namespace) -> Iterator[Sequence]:
    """A round is 100 steps, and then a tenth of the edges is dropped and regrown."""
    header = ["layers", "density", "gffn, ms a round", "masks", "times as fast"]
    yield [*header, "first round", "masks", "last loss", "masks"]
    for widths, density in LAYERS:
        problem = Sparse(widths, density, options)
        runs = [problem.with_gffn(), *[problem.with_masks()] * len(options.peers)]
        laps = [[1000 * seconds(own.__next__) for own in runs] for _ in range(ROUNDS)]
        later, first, losses = (
            [*map(float, own), None][:2]
            for own in (np.median(laps[1:], 0), laps[0], map(next, runs))
        )
        title = "-".join(map(str, widths))
        yield [title, density, *later, ratio(*later[::-1]), *first, *losses]


if __name__ == "__main__":
    run(__doc__, [edits, rigl], batch=128, peers=["masks"])
