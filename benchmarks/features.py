"""Every feature, through every way of calling it, on graphs drawn from a seed.

python -m benchmarks.features [--seed 0] [--graphs NAME ...] [--batches N ...]

It runs on JAX's default device, checks gffn's results before timing them, prints a table,
and writes its cells and a plot to `benchmarks/results/`. Each cell takes turns with the
installed peers, which `--alone` leaves out; `mlp` has `eqx.nn.MLP` as its only peer.
"""

import argparse
import csv
from functools import partial
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from . import cases, peers
from .cases import Case
from .ours import build
from .processes import Process, Ready, installed
from .timing import burst, figure, in_turns, seconds, table, waiting
from .workloads import WORKLOADS, Workload

RESULTS = Path(__file__).parent / "results"


class Cell(NamedTuple):
    graph: str
    batch: int | None
    feature: str
    call: str
    steady: float
    first: float
    """Seconds for the first call, compilation included."""
    memory: float | None
    """MiB of temporary arrays and results, by XLA's own account."""
    peer: str | None
    peer_steady: float | None
    connex_first: float | None

    @property
    def lead(self) -> float | None:
        return self.peer_steady and self.peer_steady / self.steady


class Rivals:
    """The peers on one batch, each in the variant whose gradient is fastest there."""

    def __init__(
        self, processes: dict[str, Process], workload: Workload, x: np.ndarray
    ):
        self.processes, self.makers, self.ready = processes, {}, {}
        for library, process in processes.items():
            process.forget()
            makers = peers.makers(library, workload, x)
            cell = "gradient", "jax.jit"
            found = [process.prepare(partial(make, cell)) for make in makers]
            best = np.argmin(in_turns(*(r.burst for r in found), budget=0.1, turns=3))
            self.makers[library], self.ready[library, cell] = makers[best], found[best]

    def on(self, cell: tuple[str, str] | None) -> dict[str, Ready]:
        if cell is None:
            return {}
        # kpnn2's packed layer cannot be mapped over examples.
        able = [
            name for name in self.makers if (name, cell[0]) != ("kpnn2", "Jacobian")
        ]
        for library in able:
            if (library, cell) not in self.ready:
                process, make = self.processes[library], self.makers[library]
                self.ready[library, cell] = process.prepare(partial(make, cell))
        return {library: self.ready[library, cell] for library in able}


def measure(
    graph: str, batch: int | None, case: Case, rivals: dict[str, Ready]
) -> Cell:
    run, results = waiting(case.function, *case.arguments), []
    first = seconds(lambda: results.append(run()))
    case.verify(results[0])
    n_steps, memory = case.n_steps(results.pop()), None
    if case.has_memory:
        usage = (
            jax.jit(case.function).lower(*case.arguments).compile().memory_analysis()
        )
        memory = (usage.temp_size_in_bytes + usage.output_size_in_bytes) / 2**20
    bursts = [partial(burst, run), *(ready.burst for ready in rivals.values())]
    ours, *theirs = in_turns(*bursts, budget=0.2)
    time, peer = min(zip(theirs, rivals, strict=True), default=(None, None))
    connex_first = rivals["connex"].first if "connex" in rivals else None
    names = graph, batch, case.feature, case.call
    return Cell(*names, ours / n_steps, first, memory, peer, time, connex_first)


def forget_programs(net) -> None:
    """Keeps only the layout, which is part of the build."""
    jax.clear_caches()
    compiled = net.structure.blueprint.compiled
    for key in compiled.keys() - {"circuit"}:
        del compiled[key]


def cells_of(graph: str, options: argparse.Namespace) -> list[Cell]:
    workload = WORKLOADS[graph](seed=options.seed)
    net = build(workload)
    print(f"`{graph}`: {net!r}\n", flush=True)
    cells = [measure(graph, None, case, {}) for case in cases.structure(workload, net)]
    libraries = ["equinox"] if graph == "mlp" else ["connex", "kpnn2"]
    with installed([] if options.alone else libraries) as processes:
        for batch in options.batches:
            x = workload.examples(batch)
            rivals, xs = Rivals(processes, workload, x), jnp.asarray(x)
            for case in chain(
                cases.sweeps(workload, net, xs),
                cases.curvature(net, xs),
                cases.training(net, xs),
            ):
                forget_programs(net)
                cells.append(measure(graph, batch, case, rivals.on(case.peer)))
    return cells


def report(cells: list[Cell], batches: list[int]) -> str:
    def entry(cell: Cell | None) -> str:
        if cell is None:
            return ""
        lead = f" ({figure(cell.lead)}x)" if cell.lead else ""
        return figure(cell.steady * 1e3) + lead

    def largest(row: dict[int, Cell], field: str) -> float | str:
        return max(filter(None, (getattr(c, field) for c in row.values())), default="")

    rows: dict[tuple[str, str], dict[int, Cell]] = {}
    for cell in cells:
        rows.setdefault((cell.feature, cell.call), {})[cell.batch or batches[0]] = cell
    header = ["Feature", "Call", *(f"{batch:,}" for batch in batches)]
    lines = [
        [
            *name,
            *(entry(row.get(batch)) for batch in batches),
            *(largest(row, field) for field in ("first", "connex_first", "memory")),
        ]
        for name, row in rows.items()
    ]
    return table([*header, "first call (s)", "connex's", "MiB"], lines)


def plot(cells: list[Cell]) -> None:
    from matplotlib.figure import Figure

    graphs = [*dict.fromkeys(cell.graph for cell in cells)]
    canvas = Figure(figsize=(4.2 * len(graphs), 4.4), layout="constrained")
    lines: dict[tuple[str, str], list] = {}
    for cell in cells:
        if cell.batch and cell.call in ("jax.jit", "call"):
            point = cell.batch, cell.steady * 1e6 / cell.batch
            lines.setdefault((cell.graph, cell.feature), []).append(point)
    axes = dict(
        zip(graphs, canvas.subplots(1, len(graphs), squeeze=False)[0], strict=True)
    )
    features = [*dict.fromkeys(feature for _, feature in lines)]
    for (graph, feature), points in lines.items():
        color = f"C{features.index(feature)}"
        axes[graph].loglog(*zip(*points, strict=True), "o-", color=color, label=feature)
        axes[graph].set(title=graph, xlabel="batch", ylabel="microseconds per example")
    axes[graphs[0]].legend(fontsize="x-small")
    canvas.savefig(RESULTS / "features.png", dpi=110)


def main(options: argparse.Namespace) -> None:
    jax.config.update("jax_default_matmul_precision", "highest")
    RESULTS.mkdir(exist_ok=True)
    print(f"JAX {jax.__version__} on {jax.devices()[0].device_kind}\n")
    cells = []
    for graph in options.graphs:
        cells += (own := cells_of(graph, options))
        print(report(own, options.batches), end="\n\n", flush=True)
    with open(RESULTS / "features.csv", "w", newline="") as file:
        csv.writer(file).writerows([Cell._fields, *cells])
    plot(cells)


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
    parser.add_argument("--alone", action="store_true", help="leave the peers out")
    main(parser.parse_args())
