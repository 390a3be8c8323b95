"""What the compiled programs look like: their size, memory and portability."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import export

import gffn
from gffn.engine import planning_for

from .graphs import PLANS, Leaky, layered_edges, normal, window_edges
from .oracle import Oracle, assert_close

gradient = jax.jit(jax.grad(lambda net, xs: jnp.mean(jax.vmap(net)(xs) ** 2)))


def lowered(net, batch=64):
    return gradient.lower(net, jax.ShapeDtypeStruct((batch, net.in_size), net.dtype))


def n_operations(net):
    return lowered(net).as_text().count("stablehlo.")


@pytest.mark.parametrize("plan", ["cpu", "gpu"])
def test_program_size_does_not_grow_with_depth(key, plan):
    with planning_for(PLANS[plan]):
        for build in (
            lambda depth: gffn.from_edges(window_edges(4, 2 * depth, 3, 4), key=key),
            lambda depth: gffn.mlp([32] * depth, key=key),
        ):
            assert n_operations(build(600)) < 1.2 * n_operations(build(60))


def test_vmap_forms_no_gradient_per_example(key):
    net = gffn.mlp([11, 13, 17], key=key)
    assert not re.search(r"64x(13x11|143|364)x", lowered(net).as_text())


def test_nesting_leaves_the_program_as_it_is(key):
    inner = gffn.from_edges(window_edges(4, 40, 3, 8), key=key)
    outer = gffn.Network({"x": inner.in_size}, {"inner": (inner, ["x"])})
    assert n_operations(outer) == n_operations(inner)


@pytest.mark.parametrize(
    ("neuron", "shape"),
    [
        (gffn.Perceptron(1), (1024, 5, 4)),
        (gffn.Perceptron(1), (2048, 4, 12)),
        (gffn.Perceptron(1, "gelu"), (3, 40, 2)),
        (gffn.Perceptron(1, Leaky(jnp.array(0.1))), (256, 5, 2)),
        (gffn.Perceptron(16), (1, 30, 1)),
        (gffn.Perceptron(1, reduction="max"), (1, 30, 1)),
        (gffn.RBF(1), (64, 5, 3)),
        (gffn.RBF(16), (1, 30, 1)),
        (gffn.Quadratic(1), (32, 14, 3)),
        (gffn.Softmax(), (1, 30, 1)),
    ],
    ids=lambda value: None if isinstance(value, tuple) else type(value).__name__,
)
def test_loops_update_their_rows_in_place(key, float32, neuron, shape):
    """XLA copies an array at every step if it cannot order the step's reads and writes."""
    net = gffn.from_edges(layered_edges(*shape), neuron=neuron, key=key)
    assert "loop" in net.summary("cpu")
    with jax.default_device(jax.devices("cpu")[0]):
        text = lowered(net).compile().as_text()
    rows = net.structure.circuit.n_rows + 1
    state = rf"f32\[({rows}|{rows - net.in_size}),64\]"
    assert re.search(state, text)
    assert not re.search(rf"= {state}\S* copy\(", text[: text.index("ENTRY")])


def test_memory_does_not_grow_with_edges_times_batch(key, float32):
    for neuron in (gffn.Perceptron(1), gffn.Wavelet(1)):
        net = gffn.from_edges(layered_edges(400, 3, 40), neuron=neuron, key=key)
        with jax.default_device(jax.devices("cpu")[0]):
            used = lowered(net, 8192).compile().memory_analysis().temp_size_in_bytes
        assert used < 4 * 8192 * len(net.graph.names)


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_lowering_for_accelerators(key, float32, platform):
    neurons = {9: gffn.RBF(3), 10: gffn.Quadratic(2), 11: gffn.Wavelet(1)}
    net = gffn.from_edges(window_edges(4, 90, 3, 4), neuron=neurons, key=key)
    xs = np.ones((8, net.in_size), np.float32)
    for function in (
        lambda net, xs: net(xs),
        gradient,
        gffn.jacobian,
        gffn.gauss_newton,
    ):
        flat = jax.jit(
            lambda w, xs, f=function: jax.tree.leaves(f(net.with_flat_params(w), xs))
        )
        text = export.export(flat, platforms=[platform])(
            net.flat_params(), xs
        ).mlir_module()
        products = re.findall(r"stablehlo.dot_general.*", text)
        assert products and all("HIGHEST" in product for product in products)


def test_the_plan_is_chosen_for_the_platform(key, float32):
    net = gffn.from_edges(layered_edges(40, 3, 2), key=key)
    xs = np.ones((8, net.in_size), np.float32)
    texts = {
        platform: export.export(jax.jit(lambda xs: net(xs)), platforms=[platform])(
            xs
        ).mlir_module()
        for platform in ("cpu", "tpu")
    }
    assert "dot_general" in texts["tpu"] and "dot_general" not in texts["cpu"]
    assert "product" in net.summary("tpu") and "gather" in net.summary("cpu")


@pytest.mark.parametrize("plan", ["small steps", "lockstep"])
def test_jax_finds_no_leaked_tracer(key, plan):
    neurons = {7: gffn.RBF(2), 8: gffn.Softmax()}
    net = gffn.from_edges(window_edges(4, 9, 3, 4), neuron=neurons, key=key)
    w, xs = net.flat_params(), normal(0, 19, net.in_size)
    with planning_for(PLANS[plan]), jax.checking_leaks():
        actual = gffn.jacobian(net, xs)
    assert_close(actual, jax.jit(jax.jacrev(Oracle(net).batch))(w, xs))


def test_users_may_ask_for_less_precision(key, float32):
    net = gffn.mlp([4, 8, 2], key=key)
    with jax.default_matmul_precision("bfloat16"):
        assert "HIGHEST" not in lowered(net).as_text()


def test_bfloat16_accumulates_in_float32(key, float32):
    """In bfloat16, a running sum of ones would stop at 256."""
    ones = gffn.Perceptron(1, "identity", weight=np.ones((1, 1024)), bias=np.zeros(1))
    net = gffn.Network({"x": 1024}, {"y": (ones, ["x"])}, dtype=jnp.bfloat16)
    xs = jnp.ones((4, 1024), jnp.bfloat16)
    with planning_for(PLANS["small steps"]):
        y, bars = net(xs), gradient(net, xs)
    assert y.dtype == bars.dtype == jnp.bfloat16
    assert (y == 1024).all() and (bars.flat_params() == 2048).all()


@pytest.mark.parametrize("plan", PLANS)
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_bad_value_reaches_only_its_descendants(key, plan, bad):
    net = gffn.from_edges(
        layered_edges(8, 2, 3), neuron=gffn.Perceptron(1, "identity"), key=key
    )
    xs = normal(0, 16, net.in_size)
    xs[1, 0] = bad
    expected = np.asarray(Oracle(net).batch(net.flat_params(), xs))
    is_finite = np.isfinite(expected)
    assert 0 < is_finite[1].sum() < net.out_size
    with planning_for(PLANS[plan]):
        actual = np.asarray(net(xs))
    np.testing.assert_array_equal(np.isfinite(actual), is_finite)
    assert_close(actual[is_finite], expected[is_finite])


@pytest.mark.parametrize("plan", ["cpu", "gpu", "lockstep"])
def test_padding_turns_no_infinite_weight_into_nan(key, plan):
    edges = [edge for i, edge in enumerate(window_edges(9, 12, 5, 12)) if i % 3]
    net = gffn.from_edges(edges, output_neuron=gffn.Perceptron(1), key=key)
    w, xs = net.flat_params(), normal(0, 2, net.in_size)
    each_infinite = jnp.where(np.eye(len(w)), np.inf, w)
    expected = jax.jit(jax.vmap(Oracle(net).batch, (0, None)))(each_infinite, xs)
    assert np.isfinite(expected).all()
    with planning_for(PLANS[plan]):
        actual = jax.vmap(lambda w: net.with_flat_params(w)(xs))(each_infinite)
    assert_close(actual, expected)


def test_a_dead_end_that_is_nan_spoils_no_derivative(key):
    nodes = {
        "y": (gffn.Perceptron(1), ["x"]),
        "broken": (gffn.Perceptron(1, lambda z: jnp.log(-1 - z * z)), ["x", "y"]),
        "after": (gffn.Perceptron(1), ["broken"]),
    }
    net, xs = gffn.Network({"x": 2}, nodes, ["y"], key=key), normal(0, 3, 2)
    assert np.isnan(net.node_outputs(xs)["after"]).all()
    alone = net.subnetwork("y")
    padded = lambda array: np.pad(array, [(0, 0)] * (array.ndim - 1) + [(0, 6)])  # noqa: E731
    assert_close(
        gradient(net, xs).flat_params(), padded(gradient(alone, xs).flat_params())
    )
    assert_close(gffn.jacobian(net, xs), padded(gffn.jacobian(alone, xs)))


def test_a_masked_product_keeps_its_branch_in_an_ensemble(key):
    nets = jax.vmap(lambda key: gffn.from_edges(layered_edges(8, 1, 4), key=key))(
        jax.random.split(key)
    )
    assert "masked" in nets.summary("cpu")
    run = jax.jit(jax.vmap(lambda net: net(jnp.ones((16, 8)))))
    assert "stablehlo.case" in run.lower(nets).as_text()
