"""`python -m gffn [EDGES]`: builds a network, checks its rules, trains it."""

import argparse
import re
import sys
import time
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import jax.random as jr
import numpy as np
import optax
from jaxtyping import Array, Float

from .builders import from_edges
from .derivatives import jvp, vjp
from .graph import Graph, Ragged
from .intake import merge_repeated
from .io import FORMATS, read_edges
from .network import Network
from .train import fit

_TOLERANCE = 1e-8
_EXAMPLES = 1024

Examples = tuple[
    Float[np.ndarray, "examples inputs"], Float[np.ndarray, "examples outputs"]
]


class _Task(NamedTuple):
    description: str
    training: Examples
    held_out: Examples


def _example_edges() -> list[tuple[str, str]]:
    """Each of 24 neurons reads the six nodes before it, and the output reads all."""
    names = ["u", "v", *(f"h{number}" for number in range(1, 25))]
    edges = [
        (s, t) for i, t in enumerate(names[2:], 2) for s in names[max(i - 6, 0) : i]
    ]
    return edges + [(source, "y") for source in names]


def _example_task(rng: np.random.Generator) -> _Task:
    xs = rng.uniform(-1, 1, (_EXAMPLES, 2))
    ys = np.sin(3 * xs[:, :1]) * np.cos(3 * xs[:, 1:])
    return _split("The target is y = sin(3u) cos(3v), at random points.", xs, ys)


def _synthetic_task(net: Network, rng: np.random.Generator) -> _Task:
    factors = rng.normal(size=(_EXAMPLES, 3)) / np.sqrt(3)
    xs = factors @ rng.normal(size=(3, net.in_size))
    ys = np.tanh(factors @ rng.normal(size=(3, net.out_size)))
    description = (
        "The target is synthetic: inputs and outputs depend on three random factors.\n"
        "The losses show that training works, and say nothing about your data."
    )
    return _split(description, xs, ys)


def _split(description: str, xs: np.ndarray, ys: np.ndarray) -> _Task:
    return _Task(description, (xs[::2], ys[::2]), (xs[1::2], ys[1::2]))


def _reference(graph: Graph, w: Array, x: Array) -> Array:
    """What `from_edges` builds by default, in plain JAX and without the engine.

    It loops over equal runs of edges in order of depth, so that the program's size does
    not depend on the graph's. The state holds each node's sum before its tanh.
    """
    sources, n_inputs = graph.sources, graph.n_inputs
    source, target = sources.values, sources.owners
    # In the flat vector, each node has its weights and then its bias.
    weight = w[np.arange(len(source)) + target - n_inputs]
    bias = w[sources.starts[n_inputs + 1 :] + np.arange(len(graph.nodes))]
    is_hidden = np.arange(len(graph.names)) >= n_inputs
    is_hidden[graph.output_indices] = False

    levels = Ragged.grouped(graph.depth[target], np.arange(len(source)), 0)
    width = -(-len(source) // len(levels))
    runs = levels.split(width)[0].padded(width, -1)

    def add_edges(sums: Array, run: tuple) -> tuple[Array, None]:
        source, target, weight, is_hidden = run
        value = jnp.where(is_hidden[:, None], jnp.tanh(sums[source]), sums[source])
        return sums.at[target].add(weight[:, None] * value), None

    weight = jnp.where(runs >= 0, weight[runs], 0)
    tables = source[runs], target[runs], weight, is_hidden[source[runs]]
    start = jnp.concatenate([x.T, jnp.tile(bias[:, None], (1, len(x)))])
    return jax.lax.scan(add_edges, start, tables)[0][graph.output_indices].T


def _rule_errors(net: Network, rng: np.random.Generator) -> dict[str, float]:
    """Relative errors against autodiff of the reference, in float64."""

    @jax.jit
    def expected(w: Array, x: Array, w_dot: Array, x_dot: Array, y_bar: Array) -> list:
        y, linear = jax.linearize(lambda w, x: _reference(net.graph, w, x), w, x)
        return [y, linear(w_dot, x_dot), *jax.linear_transpose(linear, w, x)(y_bar)]

    with jax.enable_x64(True):
        net = jax.tree.map(lambda leaf: jnp.asarray(np.asarray(leaf, float)), net)
        w = net.flat_params()
        x, x_dot = rng.normal(size=(2, 4, net.in_size))
        w_dot, y_bar = rng.normal(size=len(w)), rng.normal(size=(4, net.out_size))
        y, y_dot = jvp(net, x, net.with_flat_params(w_dot), x_dot)
        net_bar, x_bar = vjp(net, x)[1](y_bar)
        found = [y, y_dot, net_bar.flat_params(), x_bar]
        wanted = expected(w, x, w_dot, x_dot, y_bar)
    names = "outputs", "direct method", *(f"back-propagation to {to}" for to in "wx")
    return dict(
        zip(names, map(_relative_error, found, wanted, strict=True), strict=True)
    )


def _relative_error(found: Array, wanted: Array) -> float:
    a, b = np.asarray(found), np.asarray(wanted)
    # A derivative that fades on its way through a deep graph has lost its digits.
    return float(np.abs(a - b).max() / np.maximum(np.abs(b).max(), 1e-6))


def _check(net: Network, rng: np.random.Generator) -> None:
    print("\nRelative error against JAX's autodiff of a plain evaluator, in float64:")
    errors = _rule_errors(net, rng)
    failed = [name for name, error in errors.items() if not error <= _TOLERANCE]
    for name, error in errors.items():
        print(f"  {name:<24}{error:8.1e}  {'FAILED' if name in failed else 'ok'}")
    if failed:
        sys.exit(f"gffn: the check failed for: {', '.join(failed)}.")


def _train(net: Network, task: _Task) -> None:
    n_edges, n_layers = len(net.graph.sources.values), int(net.graph.depth.max())
    epochs = int(np.clip(2e6 / (n_edges + 20 * n_layers), 5, 300))  # a few seconds
    print(f"\n{task.description}")
    print(f"Training with L-BFGS: {epochs} steps on {len(task.training[0])} examples.")
    # No one learning rate suits both wide and deep graphs; a line search needs none.
    trained = fit(net, *task.training, optimizer=optax.lbfgs(), epochs=epochs).net
    print("Mean squared error, before -> after:")
    for name, (xs, ys) in ("training", task.training), ("held out", task.held_out):
        before, after = (
            np.mean((np.asarray(own(xs)) - ys) ** 2) for own in (net, trained)
        )
        print(f"  {name:<10}{before:.4g} -> {after:.4g}")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m gffn",
        description="Builds a network of tanh neurons, shows its plan, checks both "
        "derivative rules against JAX's autodiff, and trains it.",
    )
    parser.add_argument(
        "edges",
        nargs="?",
        metavar="EDGES",
        help="any file that gffn.read_edges reads, to train on a synthetic target; by "
        "default an embedded example",
    )
    add = parser.add_argument_group(
        "reading EDGES", argument_default=argparse.SUPPRESS
    ).add_argument
    add("--format", choices=FORMATS, help="by default from the suffix, or a table")
    add("--reverse", action="store_true", help="the file gives each target first")
    add(
        "--header",
        action=argparse.BooleanOptionalAction,
        help="whether the first row holds titles",
    )
    add(
        "--titles",
        dest="header",
        nargs=2,
        metavar=("SOURCE", "TARGET"),
        help="the titles of the two columns of names",
    )
    add(
        "--separator",
        type=lambda text: text.replace(r"\t", "\t"),
        help=r"the character between the columns; \t is a tab",
    )
    add("--decimal", choices=[".", ","], metavar="MARK", help="a point or a comma")
    add("--skip", type=int, metavar="LINES", help="how many to ignore at the top")
    add("--encoding", help="by default UTF-8")
    add(
        "--merge-repeated",
        action="store_true",
        help="make one edge of a repeated pair, with the sum of its weights",
    )
    return parser


def _with_flags(message: str) -> str:
    """Turns an error's advice for Python into advice for the command line."""
    for advice, flag in [
        (r"header=False", "--no-header"),
        (r"header=\(.*?\)", "--titles SOURCE TARGET"),
        (r"(header|reverse)=True", r"--\1"),
        (r'(format|decimal|encoding|skip)="?([^`"]*)"?', r"--\1 \2"),
        (r"(format|header|separator|decimal|encoding|skip)", r"--\1"),
        (r"gffn\.merge_repeated", "--merge-repeated"),
    ]:
        message = re.sub(f"`{advice}`", f"`{flag}`", message)
    return re.sub(r"`gffn\.\w+`", r"\g<0> in Python", " ".join(message.splitlines()))


def main(arguments: Sequence[str] | None = None) -> None:
    options = vars(_parser().parse_args(arguments))
    path, started = options.pop("edges"), time.perf_counter()
    if options and path is None:
        sys.exit("gffn: each of these options needs a file of EDGES.")
    merges, rng = options.pop("merge_repeated", False), np.random.default_rng(0)
    try:
        edges = _example_edges() if path is None else read_edges(path, **options)
        net = from_edges(merge_repeated(edges)[0] if merges else edges, key=jr.key(0))
    except OSError as error:
        sys.exit(f"gffn: cannot read {path}: {error.strerror or error}.")
    except ValueError as error:
        sys.exit(f"gffn: {_with_flags(str(error))}")
    print(net.summary(), flush=True)
    _check(net, rng)
    _train(net, _example_task(rng) if path is None else _synthetic_task(net, rng))
    print(f"\nDone in {time.perf_counter() - started:.1f} s.")


if __name__ == "__main__":
    main()
