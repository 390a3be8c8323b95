"""Values, JVPs and VJPs against JAX's autodiff of the node-by-node evaluator."""

from functools import partial

import jax
import numpy as np
import pytest

import gffn
from gffn.compiler.xla import PAD, Sparse, Window
from gffn.engine import plan_for, planning_for, route

from .graphs import (
    PLANS,
    normal,
    perturbed,
    random_network,
    window_edges,
)
from .interpreter import by_numpy
from .oracle import Oracle, assert_close


def value_jvp_vjp(function, w, xs, jit=jax.jit):
    @jit
    def all_three(w, xs):
        dots = normal(1, *w.shape).astype(w.dtype), normal(2, *xs.shape).astype(w.dtype)
        y, y_dot = jax.jvp(function, (w, xs), dots)
        y_bar = normal(3, *y.shape).astype(y.dtype)
        return y, y_dot, jax.vjp(function, w, xs)[1](y_bar)

    return all_three(w, xs)


def check(net, plans, batch=19, tolerance=1e-10):
    w, xs = net.flat_params(), normal(0, batch, net.in_size).astype(net.dtype)
    expected = value_jvp_vjp(Oracle(net).batch, w, xs, by_numpy)
    for plan in plans:
        with planning_for(PLANS[plan]):
            actual = value_jvp_vjp(lambda w, xs: net.with_flat_params(w)(xs), w, xs)
        assert_close(actual, expected, tolerance)


@pytest.mark.parametrize("seed", range(3))
def test_perceptron_graphs(seed):
    check(random_network(seed, 10), PLANS)


@pytest.mark.parametrize(("seed", "plan"), [*enumerate([*PLANS] * 2)])
def test_graphs_of_all_kinds_and_nested_networks(plan, seed):
    check(random_network(seed, 7, "all"), [plan])


def test_float32(float32):
    net = random_network(5, 8, "all")
    assert net.dtype == np.float32
    check(net, ["cpu", "gpu"], tolerance=2e-4)


@pytest.mark.parametrize("batch", [1, 75])
def test_one_example_and_ragged_tiles(key, batch):
    net = gffn.from_edges(window_edges(4, 8, 3, 6), key=key)
    check(perturbed(net), ["cpu", "small turns"], batch)


def half_connected(key):
    rng = np.random.default_rng(0)
    pairs = [
        (a, b)
        for low in (0, 6)
        for a in range(low, low + 6)
        for b in range(low + 6, low + 12)
    ]
    return gffn.from_edges([pair for pair in pairs if rng.random() < 0.7], key=key)


def two_layers(neuron, key):
    return gffn.Network(
        {"x": 4}, {"h": (neuron, ["x"]), "y": (neuron, ["h", "x"])}, key=key
    )


def vector_ontology(key):
    edges = window_edges(6, 8, 3, 4)
    return gffn.from_edges(
        edges, dict.fromkeys(range(2, 6), 9), neuron=gffn.Perceptron(8), key=key
    )


def quadratic_chain(key):
    edges = window_edges(2, 3, 2, 2)
    return gffn.from_edges(edges, neuron=gffn.Quadratic(1, "tanh"), key=key)


def hubs(key):
    """A chain in which two nodes also read all the inputs."""
    chain = [(node - 1, node) for node in range(40, 48)]
    wide = [(source, node) for source in range(39) for node in (42, 45)]
    return gffn.from_edges(chain + wide, neuron=gffn.Perceptron(1, "gelu"), key=key)


def uneven_level(key):
    """Padding the narrow nodes to the fan-in of the wide one would not pay."""
    narrow = {i: (gffn.Perceptron(3), [name]) for i, name in enumerate("abc")}
    nodes = narrow | {"wide": (gffn.Perceptron(1), ["x"])}
    return gffn.Network(dict.fromkeys("abc", 1) | {"x": 600}, nodes, key=key)


def features(net, plan):
    found, whole = set(), route(net.structure.blueprint)
    for stage in plan_for(whole, whole.needed, PLANS[plan]):
        form = "line" if stage.turns.count == 1 else "loop"
        for op, tables in stage.steps:
            found.add(f"{type(op).__name__} in {form}")
            rows = tables.rows[tables.rows < PAD]
            traits = {
                "masked": getattr(op, "masked", False),
                "window": any(isinstance(t, Window) for t in tables.params.values()),
                "buckets": isinstance(op, Sparse) and len(tables.sources) > 1,
                "a unit in several turns": len(np.unique(rows)) < len(rows),
            }
            found.update(filter(traits.get, traits))
    return found


@pytest.mark.parametrize(
    ("build", "plan", "expected"),
    [
        (partial(gffn.mlp, [3, 5, 4, 2], shortcuts=True), "gpu", {"Block in line"}),
        (partial(gffn.mlp, [16] * 7, "gelu"), "loops", {"Block in loop", "window"}),
        (partial(two_layers, gffn.DiagonalQuadratic(3)), "gpu", {"Block in line"}),
        (partial(two_layers, gffn.GaussianBars(3)), "gpu", {"Block in line"}),
        (partial(two_layers, gffn.GaussianBars(9)), "small turns", {"Block in loop"}),
        (quadratic_chain, "loops", {"Mapped in loop"}),
        (half_connected, "masked", {"masked"}),
        (half_connected, "gpu", {"Sparse in line"}),
        (hubs, "small turns", {"a unit in several turns"}),
        (uneven_level, "gpu", {"buckets"}),
        (vector_ontology, "loops", {"Block in loop"}),
    ],
)
def test_each_kind_of_stage(key, build, plan, expected):
    net = perturbed(build(key=key))
    assert expected <= features(net, plan)
    check(net, [plan])


@pytest.mark.parametrize(
    "neuron",
    [
        gffn.Perceptron(1, reduction="product"),
        gffn.Perceptron(2, reduction="median"),
        gffn.Perceptron(1, reduction="maxabs"),
        gffn.Perceptron(3, ["tanh", "sin", "tanh"]),
        gffn.RBF(1),
        gffn.Wavelet(3),
        gffn.Quadratic(1),
    ],
    ids=lambda neuron: type(neuron).__name__,
)
def test_many_nodes_of_one_kind_with_ragged_fan_in(key, neuron):
    edges = [edge for i, edge in enumerate(window_edges(5, 6, 3, 12)) if i % 7]
    check(perturbed(gffn.from_edges(edges, neuron=neuron, key=key)), ["small turns"])
