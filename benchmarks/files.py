"""Reading, building, editing, saving and loading large graphs, and NEAT's evaluator.

python -m benchmarks.files [graphs | neat]
"""

import argparse
import json
import tempfile
from collections.abc import Callable
from pathlib import Path

import jax
import numpy as np
import pandas as pd

import gffn

from .timing import seconds, side_by_side, table
from .workloads import Workload, layered, window

# For each number of edges: many edges to a node, and as many nodes as edges.
SHAPES: dict[str, Callable[[int], Workload]] = {
    "10 edges a node": lambda edges: layered([edges // 101] * 11 + [1], 10),
    "1 edge a node": lambda edges: chains(edges // 10),
}


def chains(count: int, length: int = 10) -> Workload:
    sources = np.arange(count * length)
    edges = np.stack([sources, sources + count], 1)
    return Workload(edges, count, edges[-count:, 1].tolist())


def graph_times(workload: Workload, folder: Path) -> dict[str, float]:
    """Each step is timed once, as a user meets it."""
    frame = pd.DataFrame(np.char.add("n", workload.edges.astype(str)))
    frame[2] = np.random.default_rng(0).normal(size=len(frame))
    frame.to_csv(
        folder / "edges.csv", header=["source", "target", "weight"], index=False
    )
    key, times = jax.random.key(0), {}

    def timed(step: str, call: Callable):
        results = []
        times[step] = seconds(lambda: results.append(jax.block_until_ready(call())))
        return results[0]

    edges = timed("read_edges", lambda: gffn.read_edges(folder / "edges.csv"))
    net = timed("from_edges", lambda: gffn.from_edges(edges, key=key))
    first, last = net.inputs[0], net.outputs[-1]
    timed("add_edges", lambda: net.add_edges([(first, last)]))
    timed(
        "add_node",
        lambda: net.add_node("new", gffn.Perceptron(), [first], [last], key=key),
    )
    timed("remove_nodes", lambda: net.remove_nodes([net.nodes[0]]))
    timed("prune", lambda: net.prune(0.1))
    timed("save", lambda: gffn.save(folder / "net.npz", net))
    timed("load", lambda: gffn.load(folder / "net.npz"))
    return times


def graphs() -> str:
    columns = {}
    with tempfile.TemporaryDirectory() as folder:
        for name, make in SHAPES.items():
            for count in (10**5, 10**6):
                workload = make(count)
                title = f"{name}: {len(workload.edges):,} edges"
                columns[title] = graph_times(workload, Path(folder))
    steps = next(iter(columns.values()))
    rows = [[f"`{step}`", *(c[step] for c in columns.values())] for step in steps]
    return table(["seconds", *columns], rows)


def genome(activations: list[str], aggregations: list[str], seed: int = 0):
    """neat-python's network of 100 nodes, each reading 3 earlier ones or more."""
    import neat

    rng, workload = np.random.default_rng(seed), window(8, 96, 3, None, 4, seed=seed)
    functions = neat.activations.ActivationFunctionSet().functions
    reductions = neat.aggregations.AggregationFunctionSet().functions
    source, target = workload.edges.T
    rules = [
        (
            node,
            functions[rng.choice(activations)],
            reductions[rng.choice(aggregations)],
            0.5 * rng.normal(),
            1.0,
            [(s, 0.5 * rng.normal()) for s in source[target == node].tolist()],
        )
        for node in range(workload.n_inputs, workload.n_nodes)
    ]
    return neat.nn.FeedForwardNetwork(workload.inputs, workload.outputs, rules)


def genome_row(network, dtype: str) -> list[float]:
    from neat.export import export_network_json

    net = gffn.read_neat(json.loads(export_network_json(network)), dtype=dtype)
    xs = np.random.default_rng(0).normal(size=(10_000, net.in_size)).astype(dtype)
    rows = xs.tolist()
    first = seconds(lambda: net(xs).block_until_ready())
    theirs, ours = side_by_side(
        lambda: [network.activate(row) for row in rows],
        lambda: net(xs).block_until_ready(),
    )
    return [1e3 * theirs, 1e3 * ours, theirs / ours, first]


def genomes() -> str:
    import neat

    activations = [*neat.activations.ActivationFunctionSet().functions]
    aggregations = [*neat.aggregations.AggregationFunctionSet().functions]
    rows = []
    for name, network in [
        ("sigmoid, sum", genome(["sigmoid"], ["sum"])),
        ("18 activations, sum", genome(activations, ["sum"])),
        ("18 activations, 7 aggregations", genome(activations, aggregations)),
    ]:
        for dtype in ("float32", "float64"):
            with jax.enable_x64(dtype == "float64"):
                rows.append([name, dtype, *genome_row(network, dtype)])
    header = ["neat-python, ms", "gffn, ms", "speed-up", "compile and first call, s"]
    return table(["100 nodes, 10,000 rows", "dtype", *header], rows)


if __name__ == "__main__":
    parts = {"graphs": graphs, "neat": genomes}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", nargs="?", choices=[*parts])
    chosen = parser.parse_args().part
    for part in [chosen] if chosen else parts:
        print(parts[part](), end="\n\n", flush=True)
