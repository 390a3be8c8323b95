"""Every feature, through every way of calling it, on graphs drawn from a seed.

python -m benchmarks.features [--seed 0] [--graphs NAME ...] [--batches N ...]

It runs on JAX's default device, checks each result before timing it, and writes a table
and a plot to `benchmarks/results/`.
"""

import argparse
import csv
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax

import gffn

from .gradient import check
from .reference import assert_close
from .timing import seconds, side_by_side, steady, table, waiting
from .workloads import WORKLOADS, Workload

KEY, RESULTS = jax.random.key(0), Path(__file__).parent / "results"
# A cell that would produce or touch more numbers than this is left out.
MOST_ENTRIES = 2**27


class Cell(NamedTuple):
    feature: str
    call: str
    first: float | None
    """Seconds for the first call, compilation included."""
    steady: float
    memory: float | None = None
    """MiB of temporary arrays and results, by XLA's own account."""


def timed(feature: str, call: str, function, arguments, verify, memory=False) -> Cell:
    run, results = waiting(function, *arguments), []
    first = seconds(lambda: results.append(run()))
    verify(results.pop())
    peak = None
    if memory:
        usage = jax.jit(function).lower(*arguments).compile().memory_analysis()
        peak = (usage.temp_size_in_bytes + usage.output_size_in_bytes) / 2**20
    return Cell(feature, call, first, steady(run, 0.1), peak)


def same_as(expected):
    def verify(actual):
        for a, b in zip(
            jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True
        ):
            assert_close(a, b)

    return verify


def batched(net, xs):
    return net(xs)


def mapped(net, xs):
    return jax.vmap(net)(xs)


def sweeps(workload: Workload, net, xs) -> Iterator[Cell]:
    def gradient(apply):
        return jax.grad(lambda net, xs: jnp.mean(apply(net, xs) ** 2))

    def tangent(apply):
        return lambda net, xs: jax.jvp(lambda net: apply(net, xs), (net,), (bars,))[1]

    def slope_is_squared_norm(y_dot):
        assert_close(2 * jnp.mean(y * y_dot), jnp.sum(bars.flat_params() ** 2))

    y, bars = jax.jit(lambda net, xs: (net(xs), gradient(batched)(net, xs)))(net, xs)
    check(workload, net, np.asarray(xs), bars)
    for feature, make, verify in [
        ("forward", lambda apply: apply, same_as(y)),
        ("gradient", gradient, same_as(bars)),
        ("JVP", tangent, slope_is_squared_norm),
    ]:
        for call, function in {
            "eager": make(batched),
            "eager vmap": make(mapped),
            "jax.jit": jax.jit(make(batched)),
            "jax.jit of vmap": jax.jit(make(mapped)),
            "filter_jit of vmap": eqx.filter_jit(make(mapped)),
        }.items():
            yield timed(feature, call, function, (net, xs), verify, call == "jax.jit")
    yield timed(
        "JVP",
        "gffn.jvp",
        lambda *a: gffn.jvp(*a)[1],
        (net, xs, bars),
        slope_is_squared_norm,
    )
    pull = lambda net, xs, y_bar: gffn.vjp(net, xs)[1](y_bar)[0]  # noqa: E731
    yield timed("gradient", "gffn.vjp", pull, (net, xs, 2 * y / y.size), same_as(bars))


def curvature(net, xs) -> Iterator[Cell]:
    """Each result is checked on one vector, against a JVP or a VJP."""
    v, n_rows = net.flat_params(), len(xs) * net.out_size
    jv = gffn.jvp(net, xs, net.with_flat_params(v))[1]
    jtjv = gffn.vjp(net, xs)[1](jv)[0].flat_params()
    jjtjv = gffn.jvp(net, xs, net.with_flat_params(jtjv))[1]
    features = {}
    if n_rows * len(v) <= MOST_ENTRIES:
        for method in ("auto", "direct", "backprop", "mixed"):
            if (
                method != "direct"
                or len(xs) * len(net.nodes) * len(v) <= 16 * MOST_ENTRIES
            ):
                function = lambda net, xs, m=method: gffn.jacobian(net, xs, method=m)  # noqa: E731
                features[f"Jacobian, {method}"] = (
                    function,
                    lambda j: assert_close(j @ v, jv),
                )
    if len(v) <= 2000:
        features["Gauss-Newton"] = (
            gffn.gauss_newton,
            lambda h: assert_close(h @ v, jtjv),
        )
    if n_rows**2 * len(v) <= 256 * MOST_ENTRIES and n_rows**2 <= MOST_ENTRIES:
        features["NTK"] = (
            gffn.ntk,
            lambda k: assert_close(jnp.tensordot(k, jv, 2), jjtjv),
        )
    for feature, (function, verify) in features.items():
        yield timed(feature, "call", function, (net, xs), verify, True)


def training(net, xs) -> Iterator[Cell]:
    ys, adam = jnp.zeros((len(xs), net.out_size)), optax.adam(1e-4)

    def loss(net):
        return jnp.mean((net(xs) - ys) ** 2)

    def loss_falls(trained):
        assert loss(trained) < loss(net)

    @jax.jit
    def bare(net, state, xs, ys):
        bars = jax.grad(lambda net: jnp.mean((net(xs) - ys) ** 2))(net)
        updates, state = adam.update(bars, state)
        return optax.apply_updates(net, updates), state

    cell = timed(
        "Adam step",
        "jax.jit",
        bare,
        (net, adam.init(net), xs, ys),
        lambda r: loss_falls(r[0]),
    )
    yield cell
    optimizers = {"Adam step": (adam, int(np.clip(0.2 / cell.steady, 10, 2000)))}
    if len(net.flat_params()) <= 2000:
        optimizers["Levenberg-Marquardt step"] = gffn.LevenbergMarquardt(), 5
    for feature, (optimizer, epochs) in optimizers.items():
        size = {"batch_size": len(xs)} if optimizer is adam else {}

        def fit(optimizer=optimizer, epochs=epochs, size=size):
            return gffn.fit(
                net,
                xs,
                ys,
                optimizer=optimizer,
                epochs=epochs,
                key=KEY,
                progress=False,
                **size,
            )

        cell = timed(feature, "fit", fit, (), lambda result: loss_falls(result.net))
        yield cell._replace(steady=cell.steady / len(fit().history.loss))


def structure(workload: Workload, net) -> Iterator[Cell]:
    def build():
        return gffn.from_edges(
            workload.edges, workload.inputs, workload.outputs, key=KEY
        )

    def one_fewer(edited):
        assert len(edited.flat_params()) == len(net.flat_params()) - 1

    yield timed("build", "call", build, (), same_as(net))
    yield timed("edit", "call", net.remove_edges, (workload.edges[:1],), one_fewer)
    with tempfile.TemporaryDirectory() as folder:
        gffn.save(path := Path(folder, "net.gffn"), net)
        yield timed("load", "call", gffn.load, (path,), same_as(net))


def one_example(seed: int) -> str:
    workload = WORKLOADS["small"](seed=seed)
    net = gffn.from_edges(workload.edges, workload.inputs, workload.outputs, key=KEY)
    width = round(len(net.flat_params()) / (net.in_size + net.out_size + 1))
    mlp = eqx.nn.MLP(net.in_size, net.out_size, width, 1, jnp.tanh, key=KEY)
    call, x = eqx.filter_jit(batched), jnp.ones(net.in_size)
    ours, theirs = side_by_side(waiting(call, net, x), waiting(call, mlp, x))
    return (
        f"One example through `small`: {ours * 1e6:.0f} us, {ours / theirs:.2f} of an "
        "`eqx.nn.MLP` with as many parameters."
    )


def plot(records: list[tuple[str, int, Cell]]) -> None:
    from matplotlib.figure import Figure

    graphs = [*dict.fromkeys(graph for graph, _, _ in records)]
    figure = Figure(figsize=(4.2 * len(graphs), 4.4), layout="constrained")
    lines: dict[tuple[str, str], list] = {}
    for graph, batch, cell in records:
        if batch and cell.call in ("jax.jit", "call"):
            lines.setdefault((graph, cell.feature), []).append(
                (batch, cell.steady * 1e6 / batch)
            )
    axes = dict(
        zip(graphs, figure.subplots(1, len(graphs), squeeze=False)[0], strict=True)
    )
    features = [*dict.fromkeys(feature for _, feature in lines)]
    for (graph, feature), points in lines.items():
        color = f"C{features.index(feature)}"
        axes[graph].loglog(*zip(*points, strict=True), "o-", color=color, label=feature)
        axes[graph].set(title=graph, xlabel="batch", ylabel="microseconds per example")
    axes[graphs[0]].legend(fontsize="x-small")
    figure.savefig(RESULTS / "features.png", dpi=110)


def main(options: argparse.Namespace) -> None:
    jax.config.update("jax_default_matmul_precision", "highest")
    RESULTS.mkdir(exist_ok=True)
    records, report = [], [f"JAX {jax.__version__} on {jax.devices()[0].device_kind}"]
    for graph in options.graphs:
        workload = WORKLOADS[graph](seed=options.seed)
        net = gffn.from_edges(
            workload.edges, workload.inputs, workload.outputs, key=KEY
        )
        cells = [(0, cell) for cell in structure(workload, net)]
        for batch in options.batches:
            xs = jnp.asarray(workload.examples(batch))
            found = [
                *sweeps(workload, net, xs),
                *curvature(net, xs),
                *training(net, xs),
            ]
            cells += [(batch, cell) for cell in found]
            jax.clear_caches()
        records += [(graph, batch, cell) for batch, cell in cells]
        rows: dict[tuple[str, str], dict[int, Cell]] = {}
        for batch, cell in cells:
            rows.setdefault(cell[:2], {})[batch or options.batches[0]] = cell
        header = [
            "Feature",
            "Call",
            *(f"{b:,} (ms)" for b in options.batches),
            "first call (s)",
            "MiB",
        ]
        lines = [
            [
                *name,
                *(row[b].steady * 1e3 if b in row else "" for b in options.batches),
                max(cell.first or 0.0 for cell in row.values()),
                max((cell.memory for cell in row.values() if cell.memory), default=""),
            ]
            for name, row in rows.items()
        ]
        report.append(f"`{graph}`: {net!r}\n\n{table(header, lines)}")
        print(report[-1], end="\n\n", flush=True)
    report.append(one_example(options.seed))
    print(report[-1])
    (RESULTS / "features.md").write_text("\n\n".join(report) + "\n")
    with open(RESULTS / "features.csv", "w", newline="") as file:
        rows = [(graph, batch, *cell) for graph, batch, cell in records]
        csv.writer(file).writerows([("graph", "batch", *Cell._fields), *rows])
    plot(records)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument(
        "--graphs",
        nargs="+",
        choices=WORKLOADS,
        default=["small", "fresh-window", "fresh-layered", "mlp"],
    )
    parser.add_argument("--batches", nargs="+", type=int, default=[1, 32, 256, 8192])
    main(parser.parse_args())
