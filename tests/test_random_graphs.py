"""Values, JVPs and VJPs against JAX's autodiff of the node-by-node evaluator."""

from dataclasses import replace
from functools import partial

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import gffn
from gffn.compiler import plan_of
from gffn.compiler.xla import PAD, Window
from gffn.engine import planning_for, route

from .graphs import (
    PLANS,
    layered_edges,
    normal,
    perturbed,
    random_network,
    window_edges,
)
from .oracle import Oracle, assert_close


def value_jvp_vjp(function, w, xs):
    @jax.jit
    def all_three(w, xs):
        dots = normal(1, *w.shape).astype(w.dtype), normal(2, *xs.shape).astype(w.dtype)
        y, y_dot = jax.jvp(function, (w, xs), dots)
        y_bar = normal(3, *y.shape).astype(y.dtype)
        return y, y_dot, jax.vjp(function, w, xs)[1](y_bar)

    return all_three(w, xs)


def check(net, plans, batch=19, tolerance=1e-10):
    w, xs = net.flat_params(), normal(0, batch, net.in_size).astype(net.dtype)
    expected = value_jvp_vjp(Oracle(net).batch, w, xs)
    for plan in plans:
        with planning_for(PLANS[plan]):
            actual = value_jvp_vjp(lambda w, xs: net.with_flat_params(w)(xs), w, xs)
        assert_close(actual, expected, tolerance)


@pytest.mark.parametrize("plan", PLANS)
@settings(max_examples=4)
@given(seed=st.integers(0, 10**6))
def test_perceptron_graphs(plan, seed):
    check(random_network(seed + len(plan), 14), [plan])


@pytest.mark.parametrize("plan", PLANS)
@settings(max_examples=3)
@given(seed=st.integers(0, 10**6))
def test_graphs_of_all_kinds_and_nested_networks(plan, seed):
    check(random_network(seed + [*PLANS].index(plan), 9, "all"), [plan])


@pytest.mark.parametrize("kinds", ["perceptrons", "all"])
def test_float32(float32, kinds):
    net = random_network(5, 8, kinds)
    assert net.dtype == np.float32
    check(net, ["cpu"], tolerance=2e-4)


@pytest.mark.parametrize("batch", [1, 64, 75, 1100, 4200])
def test_every_batch_size_gives_the_same_answer(key, batch):
    net = gffn.from_edges(window_edges(4, 14, 3, 6), key=key)
    check(perturbed(net), ["cpu"], batch)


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
    edges = window_edges(6, 20, 3, 4)
    return gffn.from_edges(
        edges, dict.fromkeys(range(2, 6), 9), neuron=gffn.Perceptron(8), key=key
    )


def stages(net, plan):
    blueprint = net.structure.blueprint
    return plan_of(blueprint, route(blueprint).needed, PLANS[plan])


def features(net, plan):
    found = set()
    for stage in stages(net, plan):
        for task in stage.forward.tasks:
            name = type(task.operation).__name__
            found.add(f"{stage.forward.mode} {name}")
            if getattr(task.operation, "masked", False):
                found.add("masked")
            if any(isinstance(table, Window) for table in task.steps.params.values()):
                found.add("window")
    return found


@pytest.mark.parametrize(
    ("build", "plan", "feature"),
    [
        (partial(gffn.mlp, [3, 5, 4, 2], shortcuts=True), "cpu", "unrolled Block"),
        (partial(gffn.mlp, [3, *[16] * 14, 2], "gelu"), "cpu", "window"),
        (partial(two_layers, gffn.DiagonalQuadratic(3)), "cpu", "unrolled Block"),
        (partial(two_layers, gffn.GaussianBars(3)), "cpu", "unrolled Block"),
        (partial(two_layers, gffn.GaussianBars(9)), "small steps", "nested Block"),
        (half_connected, "cpu", "masked"),
        (half_connected, "small steps", "nested Sparse"),
        (half_connected, "lockstep", "lockstep Sparse"),
        (vector_ontology, "cpu", "nested Block"),
        (vector_ontology, "lockstep", "lockstep Block"),
    ],
)
def test_each_kind_of_stage(key, build, plan, feature):
    net = perturbed(build(key=key))
    assert feature in features(net, plan)
    check(net, [plan])


def test_one_example_needs_no_masked_product(key):
    net = perturbed(half_connected(key))
    with planning_for(PLANS["cpu"]):
        run = jax.jit(lambda xs: net(xs))
        texts = [run.lower(np.ones((batch, 6))).as_text() for batch in (1, 8, 64)]
    assert ["dot_general" in text for text in texts] == [False, True, True]
    check(net, ["cpu"], batch=1)


@pytest.mark.parametrize("plan", ["small steps", "lockstep"])
def test_edges_from_the_inputs_go_first_where_they_are_the_bulk(key, plan):
    genes = [(gene, term) for term in range(30, 42) for gene in range(term % 3, 30, 3)]
    terms = [(term, term + step) for term in range(30, 39) for step in (2, 3)]
    net = perturbed(gffn.from_edges(genes + terms, key=key))
    sources = stages(net, plan)[0].forward.tasks[0].steps.sources
    assert (sources < 30).sum() == len(genes) == (sources != PAD).sum()
    check(net, [plan])
    # Without tangents at the inputs, the first stage skips half of the direct sweep.
    w, xs = net.flat_params(), normal(0, 3, 30)
    expected = jax.jit(partial(jax.jvp, partial(Oracle(net).batch, xs=xs)))((w,), (w,))
    with planning_for(PLANS[plan]):
        assert_close(gffn.jvp(net, xs, net), expected)
        without, with_inputs = (
            jax.jit(gffn.jvp).lower(net, xs, net, x_dot).as_text().count('gather"')
            for x_dot in (None, xs)
        )
    assert without <= with_inputs - sources.shape[-1]


@pytest.mark.parametrize("neuron", [gffn.Perceptron(1, "gelu"), gffn.RBF(1)])
def test_wide_levels_take_wide_steps(key, monkeypatch, neuron):
    monkeypatch.setitem(PLANS, "wide", replace(PLANS["small steps"], wide_steps=36))
    edges = layered_edges(16, 3, 15)
    net = perturbed(gffn.from_edges(edges, neuron=neuron, key=key))
    (stage,) = stages(net, "wide")
    gathers = [task for task in stage.forward.tasks if task.steps.sources is not None]
    assert sum(task.n_steps for task in gathers) == 3
    check(net, ["wide"])


@pytest.mark.parametrize(
    "neuron",
    [
        gffn.Perceptron(1, reduction="product"),
        gffn.Perceptron(2, reduction="median"),
        gffn.Perceptron(1, reduction="maxabs"),
        gffn.RBF(1),
        gffn.Wavelet(3),
        gffn.Quadratic(1),
    ],
    ids=lambda neuron: type(neuron).__name__,
)
def test_many_nodes_of_one_kind_with_ragged_fan_in(key, neuron):
    edges = [edge for i, edge in enumerate(window_edges(5, 10, 4, 12)) if i % 7]
    check(
        perturbed(gffn.from_edges(edges, neuron=neuron, key=key)), ["cpu", "lockstep"]
    )
