"""What the compiled programs look like: their size, memory and portability."""

import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import export, lax

import gffn
from benchmarks.workloads import WORKLOADS
from gffn.compiler import DEVICES, Device
from gffn.compiler.xla import TUNINGS
from gffn.engine import plan_for, planning_for, route

from .graphs import PLANS, Leaky, layered_edges, normal, random_network, window_edges
from .interpreter import by_numpy
from .oracle import Oracle, assert_close

gradient = jax.jit(jax.grad(lambda net, xs: jnp.mean(jax.vmap(net)(xs) ** 2)))


def lowered(net, batch=64):
    return gradient.lower(net, jax.ShapeDtypeStruct((batch, net.in_size), net.dtype))


def n_operations(net):
    return lowered(net).as_text().count("stablehlo.")


def on_accelerator(function, *arguments, platform="cuda"):
    """The program as text, without native code: an exported one has none."""
    flat, structure = jax.tree.flatten(arguments)
    plain = jax.jit(lambda *flat: jax.tree.leaves(function(*structure.unflatten(flat))))
    return export.export(plain, platforms=[platform])(*flat).mlir_module()


def faults(text):
    scatters = re.findall(r'"stablehlo.scatter".*', text)
    found = {
        "conditional": re.search(r"stablehlo\.(case|if)\b", text),
        "atomic scatter": any("unique_indices = true" not in s for s in scatters),
        "many gathers": text.count('"stablehlo.gather"') > 120,
    }
    return {*filter(found.get, found)}


def loop_turns(text):
    """A `scan` compares its counter with a constant."""
    total = 0
    for loop in re.finditer(r"cond \{.*?compare +LT, %\w+, (%\w+)", text, re.DOTALL):
        constant = rf"{loop[1]} = stablehlo.constant dense<(\d+)>"
        total += int(re.findall(constant, text[: loop.end()])[-1])
    return total


def test_the_detectors_find_what_they_look_for():
    x, index = np.ones(9, np.float32), np.array([3, 1, 3])
    programs = {
        "conditional": lambda x: lax.cond(x[0] > 0, jnp.sin, jnp.cos, x),
        "atomic scatter": lambda x: x.at[index].add(1),
        "many gathers": lambda x: sum(x[index + i] for i in range(121)),
    }
    for fault, function in programs.items():
        assert faults(on_accelerator(function, x)) == {fault}
    sums = on_accelerator(lambda x: lax.scan(lambda a, b: (a + b, a), x[0], x), x)
    assert loop_turns(sums) == len(x)


@pytest.mark.parametrize("name", WORKLOADS)
def test_a_gradient_is_few_large_operations(key, float32, name):
    try:
        workload = WORKLOADS[name]()
    except FileNotFoundError as error:
        pytest.skip(str(error))
    net = gffn.from_edges(workload.edges, workload.inputs, workload.outputs, key=key)
    for platform in "cuda", "tpu":
        text = on_accelerator(gradient, net, workload.examples(256), platform=platform)
        assert not faults(text)
        if name == "deep":
            assert 0 < loop_turns(text) <= 2 * net.graph.layer_of.max()
        if name == "mlp":
            assert not re.search(r"stablehlo\.(gather|scatter|while)", text)


@pytest.mark.parametrize("plan", ["gpu", "masked", "small turns"])
def test_no_kind_of_neuron_needs_a_branch_or_an_atomic_scatter(plan):
    def sweeps(net, xs):
        return jax.jvp(lambda net, xs: net(xs), (net, xs), (net, xs)), jax.grad(
            lambda net, xs: net(xs).sum(), (0, 1)
        )(net, xs)

    for seed in 1, 2:
        net = random_network(seed, 9, "all")
        with planning_for(PLANS[plan]):
            text = on_accelerator(sweeps, net, normal(0, 4, net.in_size))
        assert faults(text) <= {"many gathers"}


@pytest.mark.parametrize("plan", ["cpu", "gpu"])
def test_program_size_does_not_grow_with_depth(key, plan):
    with planning_for(PLANS[plan]):
        for build in (
            lambda depth: gffn.from_edges(window_edges(4, 2 * depth, 3, 4), key=key),
            lambda depth: gffn.mlp([32] * depth, key=key),
        ):
            assert n_operations(build(600)) < 1.2 * n_operations(build(60))


def test_wide_levels_and_hubs_do_not_widen_a_long_loop(key):
    chain = [(node - 1, node) for node in range(2000, 4000)]
    hubs = [(source, hub) for hub in range(2100, 4000, 100) for source in range(1999)]
    net = gffn.from_edges(chain + hubs, key=key)
    whole = route(net.structure.blueprint)
    plan = plan_for(whole, whole.needed, DEVICES["portable"])
    tables = [step.tables.sources for stage in plan for step in stage.steps]
    # With each turn as wide as a hub there would be a hundred slots for each edge.
    assert sum(table.size for table in jax.tree.leaves(tables)) < 12 * len(chain + hubs)


def test_vmap_forms_no_gradient_per_example(key):
    net = gffn.mlp([11, 13, 17], key=key)
    assert not re.search(r"64x(13x11|143|364)x", lowered(net).as_text())


def test_nesting_leaves_the_program_as_it_is(key):
    inner = gffn.from_edges(window_edges(4, 40, 3, 8), key=key)
    outer = gffn.Network({"x": inner.in_size}, {"inner": (inner, ["x"])})
    assert n_operations(outer) == n_operations(inner)


def copies_in_loops(program, shape):
    with jax.default_device(jax.devices("cpu")[0]):
        loops, _ = program.compile().as_text().split("ENTRY")
    state = rf"f32\[{shape[0]},{shape[1]}\]"
    assert re.search(state, loops)
    return re.findall(rf"= {state}\S* copy\(", loops)


def test_a_copy_in_a_loop_is_found(float32):
    def turn(_, pair):
        return pair[0].at[0].add(pair[1][1]), pair[0]

    program = jax.jit(lambda x: lax.fori_loop(0, 9, turn, (x, x)))
    assert copies_in_loops(program.lower(jnp.ones((5, 64))), (5, 64))


@pytest.mark.parametrize(
    ("neuron", "shape"),
    [
        (gffn.Perceptron(1), (256, 5, 4)),
        (gffn.Perceptron(1, "gelu"), (1, 30, 1)),
        (gffn.Perceptron(1, Leaky(jnp.array(0.1))), (16, 5, 2)),
        (gffn.Perceptron(16), (1, 30, 1)),
        (gffn.Perceptron(1, reduction="max"), (1, 30, 1)),
        (gffn.RBF(1), (64, 5, 3)),
        (gffn.Quadratic(1), (32, 14, 3)),
        (gffn.Softmax(), (1, 30, 1)),
    ],
    ids=lambda value: None if isinstance(value, tuple) else type(value).__name__,
)
def test_loops_update_their_rows_in_place(key, float32, neuron, shape):
    """XLA copies an array in every turn if it cannot order the reads and the writes."""
    net = gffn.from_edges(layered_edges(*shape), neuron=neuron, key=key)
    with planning_for(PLANS["loops"]):
        program = lowered(net)
    assert not copies_in_loops(program, (net.structure.circuit.n_rows + 1, 64))


@pytest.mark.parametrize("neuron", [gffn.Perceptron(1), gffn.Wavelet(1)])
def test_memory_does_not_grow_with_edges_times_batch(key, float32, neuron):
    net = gffn.from_edges(layered_edges(400, 3, 40), neuron=neuron, key=key)
    with (
        jax.default_device(jax.devices("cpu")[0]),
        planning_for(Device(TUNINGS["cpu"])),
    ):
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
        text = on_accelerator(function, net, xs, platform=platform)
        products = re.findall(r"stablehlo.dot_general.*", text)
        assert products and all("HIGHEST" in product for product in products)


def test_the_plan_is_chosen_for_the_platform(key, float32):
    net = gffn.from_edges(layered_edges(80, 3, 4), key=key)
    xs = np.ones((8, net.in_size), np.float32)
    for platform, is_product in ("cpu", False), ("tpu", True):
        text = on_accelerator(lambda xs: net(xs), xs, platform=platform)
        assert ("dot_general" in text) == is_product
        assert ("masked product" in net.summary(platform)) == is_product


def test_jax_finds_no_leaked_tracer(key):
    neurons = {7: gffn.RBF(2), 8: gffn.Softmax()}
    net = gffn.from_edges(window_edges(4, 9, 3, 4), neuron=neurons, key=key)
    w, xs = net.flat_params(), normal(0, 19, net.in_size)
    with planning_for(PLANS["small turns"]), jax.checking_leaks():
        actual = gffn.jacobian(net, xs)
    assert_close(actual, by_numpy(jax.jacrev(Oracle(net).batch))(w, xs))


def test_users_may_ask_for_less_precision(key, float32):
    net = gffn.mlp([4, 8, 2], key=key)
    with jax.default_matmul_precision("bfloat16"):
        assert "HIGHEST" not in lowered(net).as_text()


def test_bfloat16_accumulates_in_float32(key, float32):
    """In bfloat16, a running sum of ones would stop at 256."""
    ones = gffn.Perceptron(1, "identity", weight=np.ones((1, 1024)), bias=np.zeros(1))
    net = gffn.Network({"x": 1024}, {"y": (ones, ["x"])}, dtype=jnp.bfloat16)
    xs = jnp.ones((4, 1024), jnp.bfloat16)
    with planning_for(PLANS["small turns"]):
        y, bars = net(xs), gradient(net, xs)
    assert y.dtype == bars.dtype == jnp.bfloat16
    assert (y == 1024).all() and (bars.flat_params() == 2048).all()


@pytest.mark.parametrize("plan", PLANS)
def test_a_bad_value_reaches_only_its_descendants(key, plan):
    net = gffn.from_edges(
        layered_edges(8, 2, 3), neuron=gffn.Perceptron(1, "identity"), key=key
    )
    w, xs, y_bars = (
        net.flat_params(),
        normal(0, 6, net.in_size),
        normal(1, 6, net.out_size),
    )
    for array in xs, y_bars:
        array[[1, 2, 3, 4, 4], [0, 1, 2, 0, 3]] = (
            np.nan,
            np.inf,
            -np.inf,
            np.inf,
            np.inf,
        )

    def sweeps(function, xs):
        y, y_dot = jax.jvp(function, (xs,), (xs,))
        return y, y_dot, *jax.vjp(function, xs)[1](y_bars)

    expected = by_numpy(partial(sweeps, partial(Oracle(net).batch, w)))(xs)
    with planning_for(PLANS[plan]):
        actual = jax.jit(partial(sweeps, net))(xs)
    for found, wanted in zip(actual, expected, strict=True):
        assert np.isfinite(wanted[1:5]).any()
        assert np.isinf(wanted).any() and np.isnan(wanted).any()
        np.testing.assert_allclose(found, wanted, 1e-10, 1e-10, equal_nan=True)


@pytest.mark.parametrize("plan", ["cpu", "masked", "small turns"])
def test_padding_turns_no_infinite_weight_into_nan(key, plan):
    edges = [edge for i, edge in enumerate(window_edges(9, 8, 5, 12)) if i % 3]
    net = gffn.from_edges(edges, output_neuron=gffn.Perceptron(1), key=key)
    w, xs = net.flat_params(), normal(0, 2, net.in_size)
    each_infinite = jnp.where(np.eye(len(w)), np.inf, w)
    expected = by_numpy(jax.vmap(Oracle(net).batch, (0, None)))(each_infinite, xs)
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
