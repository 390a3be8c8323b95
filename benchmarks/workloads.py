"""The graphs that are timed, drawn from a seed. NumPy only, so every peer can load them."""

import gzip
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from pathlib import Path

import numpy as np


@dataclass(frozen=True)
class Workload:
    """Nodes are integers: the inputs first, then the neurons in topological order.

    Outputs are linear units; every other neuron is a scalar tanh unit.
    """

    edges: np.ndarray
    n_inputs: int
    outputs: list[int]

    @property
    def n_nodes(self) -> int:
        return int(self.edges.max()) + 1

    @property
    def inputs(self) -> list[int]:
        return list(range(self.n_inputs))

    def examples(self, batch: int) -> np.ndarray:
        shape = (batch, self.n_inputs)
        return np.random.default_rng(0).normal(size=shape).astype(np.float32)


def _assemble(n_inputs: int, sources: list[np.ndarray], n_outputs: int) -> Workload:
    targets = np.repeat(n_inputs + np.arange(len(sources)), [len(s) for s in sources])
    edges = np.stack([np.concatenate(sources), targets], axis=1)
    # An input that nothing reads is not in an edge list, so close the gaps.
    nodes, edges = np.unique(edges, return_inverse=True)
    outputs = list(range(len(nodes) - n_outputs, len(nodes)))
    return Workload(edges.reshape(-1, 2), int((nodes < n_inputs).sum()), outputs)


def window(n_inputs, n_neurons, fan, span, n_outputs, *, seed=0) -> Workload:
    """Each neuron reads `fan` of the last `span` nodes; outputs read all unread nodes."""
    rng = np.random.default_rng(seed)
    total = n_inputs + n_neurons
    sources = []
    for node in range(n_inputs, total):
        reach = min(node, span or node)
        sources.append(node - 1 - rng.choice(reach, min(fan, reach), replace=False))
    unread = np.setdiff1d(np.arange(total), np.concatenate(sources))
    return _assemble(n_inputs, sources + [unread] * n_outputs, n_outputs)


def layered(widths, fan=None, *, seed=0) -> Workload:
    """Each hidden neuron reads `fan` nodes of the layer before, or all of it."""
    rng = np.random.default_rng(seed)
    starts = np.cumsum([0, *widths])
    sources = []
    for layer in range(1, len(widths)):
        before = np.arange(starts[layer - 1], starts[layer])
        dense = fan is None or layer == len(widths) - 1
        for _ in range(widths[layer]):
            sources.append(before if dense else rng.choice(before, fan, replace=False))
    return _assemble(widths[0], sources, widths[-1])


def cascade(n_inputs, n_neurons, *, seed=0) -> Workload:
    """Each neuron, and then one output, reads every node before it."""
    nodes = range(n_inputs, n_inputs + n_neurons + 1)
    return _assemble(n_inputs, [np.arange(node) for node in nodes], 1)


def _data(name: str) -> Path:
    if "GFFN_DATA" not in os.environ:
        raise FileNotFoundError("GFFN_DATA is not set")
    return Path(os.environ["GFFN_DATA"], name)


def reactome(*, seed=0) -> Workload:
    """A neuron for each of Reactome's gene sets, and one output that reads them all."""
    with gzip.open(_data("reactome/ReactomePathways.gmt.gz"), "rt") as lines:
        sets = [line.strip().split("\t")[2:] for line in lines]
    genes = np.unique(np.concatenate(sets))
    sources = [np.unique(np.searchsorted(genes, members)) for members in sets]
    return _assemble(len(genes), [*sources, len(genes) + np.arange(len(sets))], 1)


def drugcell(*, seed=0) -> Workload:
    """The DrugCell ontology, from `drugcell/drugcell_ont.txt` under `GFFN_DATA`."""
    pairs = np.loadtxt(_data("drugcell/drugcell_ont.txt"), dtype=str, usecols=(1, 0))
    names, edges = np.unique(pairs, return_inverse=True)
    edges = edges.reshape(-1, 2)
    depth = depths(edges, len(names))
    edges = np.argsort(np.argsort(depth, kind="stable"))[edges]
    outputs = np.setdiff1d(edges[:, 1], edges[:, 0]).tolist()
    edges = edges[np.argsort(edges[:, 1], kind="stable")]
    return Workload(edges, int((depth == 0).sum()), outputs)


def depths(edges: np.ndarray, n_nodes: int) -> np.ndarray:
    """The length of the longest path to each node, by relaxation."""
    depth = np.zeros(n_nodes, int)
    while (depth[edges[:, 1]] <= depth[edges[:, 0]]).any():
        np.maximum.at(depth, edges[:, 1], depth[edges[:, 0]] + 1)
    return depth


def by_level(workload: Workload) -> tuple:
    """Edges between nodes numbered level by level, weights, and each level's bounds."""
    depth = depths(workload.edges, workload.n_nodes)
    source, target = np.argsort(np.argsort(depth, kind="stable"))[workload.edges].T
    fan_in = np.bincount(target)[target]
    weight = np.random.default_rng(0).normal(size=len(source)) / np.sqrt(fan_in)
    return source, target, weight, [*pairwise(np.cumsum(np.bincount(depth)).tolist())]


def fresh(family: str, *, seed=0) -> Workload:
    """A graph whose shape, and not only whose wiring, comes from the seed."""
    draw = np.random.default_rng(seed).integers
    if family == "window":
        shape = draw(8, 128), draw(200, 4000), draw(2, 14), 2 ** draw(5, 12), draw(1, 9)
        return window(*map(int, shape), seed=seed)
    widths = [*draw(100, 1500, size=draw(3, 9)).tolist(), int(draw(1, 17))]
    return layered(widths, int(draw(3, 60)), seed=seed)


WORKLOADS: dict[str, Callable[..., Workload]] = {
    "small": partial(window, 12, 60, 4, None, 2),
    "sparse": partial(layered, [2048] * 7 + [10], 16),
    "random": partial(window, 64, 4000, 8, None, 4),
    "deep": partial(window, 32, 1000, 6, 48, 4),
    "cascade": partial(cascade, 16, 128),
    "drugcell": drugcell,
    "shallow": partial(layered, [5000, 60, 1], 150),
    "reactome": reactome,
    "mlp": partial(layered, [64, 256, 256, 10]),
    "medium": partial(window, 16, 300, 6, 150, 4),
    "fresh-window": partial(fresh, "window"),
    "fresh-layered": partial(fresh, "layered"),
}
HEADLINE = ["small", "sparse", "random", "deep", "cascade", "drugcell"]
NAMED = [*HEADLINE, "shallow", "reactome", "mlp"]


def load(names: list[str], seed: int = 0) -> dict[str, Workload]:
    """Leaves out, and says so, those whose data is not at hand."""
    found = {}
    for name in names:
        try:
            found[name] = WORKLOADS[name](seed=seed)
        except FileNotFoundError as error:
            print(f"`{name}` is left out: {error}", file=sys.stderr)
    return found
