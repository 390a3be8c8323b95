"""The machine code for CPUs, against the separate evaluator and the XLA back end."""

import ctypes
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from llvmlite import binding

import gffn
from gffn.compiler import DEVICES
from gffn.compiler.native import Cpu
from gffn.engine import plan_for, planning_for, route
from gffn.engine.native import _llvm
from gffn.engine.native.cpu import _compile, _ffi, _threads

from .graphs import normal, perturbed, window_edges
from .interpreter import by_numpy
from .oracle import Oracle, assert_close
from .test_random_graphs import value_jvp_vjp

XLA = replace(DEVICES["cpu"], native=None)
REDUCTIONS = ["sum", "mean", "product", "max", "min", "maxabs", "median"]


def on(**settings):
    return planning_for(replace(DEVICES["cpu"], native=Cpu(**settings)))


def is_native(net):
    return "native" in net.summary() and "XLA" not in net.summary()


def irregular(key, neuron=None):
    """Enough inputs for whole and partial squares of every width."""
    edges = window_edges(40, 14, 12, 60)
    net = gffn.from_edges(edges, neuron=neuron or gffn.Perceptron(1), key=key)
    return perturbed(net)


def ours(net, xs):
    return value_jvp_vjp(
        lambda w, xs: net.with_flat_params(w)(xs), net.flat_params(), xs
    )


def by_oracle(net, xs):
    return value_jvp_vjp(Oracle(net).batch, net.flat_params(), xs, by_numpy)


@pytest.fixture(scope="module")
def case():
    net = irregular(jax.random.key(0))
    xs = normal(0, 75, net.in_size)
    assert is_native(net)
    return net, xs, by_oracle(net, xs)


@pytest.mark.parametrize(
    "settings",
    [
        {"vector_bytes": 16, "shared_work": 1},
        {"vector_bytes": 64, "most_kept_bytes": 0},
        {"vector_bytes": 128, "shared_work": 1},
    ],
    ids=["NEON's lanes, threads", "AVX-512's, no residuals", "16 lanes, threads"],
)
def test_each_width_with_a_ragged_last_tile(case, settings):
    net, xs, expected = case
    with on(**settings):
        assert_close(ours(net, xs), expected)


@pytest.mark.skipif(
    "+avx2" not in _compile.host().features, reason="the processor has no AVX2"
)
def test_avx2_alone(case):
    net, xs, expected = case
    with on(target=(_compile.host().triple, "x86-64-v3", "+avx2")):
        assert_close(ours(net, xs), expected)


def test_the_code_compiles_for_arm_and_avx512(key, monkeypatch):
    texts = [str(_threads.source())]
    monkeypatch.setattr(_compile, "_load", lambda text, _: texts.append(text))
    monkeypatch.setattr(_compile, "_register", lambda *_: None)
    net = irregular(key, gffn.Wavelet(1))
    for target, instruction in [
        (("aarch64-apple-darwin", "apple-m1", "+neon"), "fmla.2d"),
        (("x86_64-linux-gnu", "x86-64-v4", "+avx512f"), "%zmm"),
    ]:
        with on(target=target):
            gradient = jax.grad(lambda net, xs: net(xs).sum())
            jax.jit(gradient).lower(net, np.ones((64, net.in_size)))
        machine = _llvm.target_machine(*target)
        code = [machine.emit_assembly(_llvm.optimised(t, machine)) for t in {*texts}]
        assert sum(instruction in own for own in code) >= 2
        del texts[1:]


def test_reductions_with_ties_nans_and_infinities(key):
    nodes = {"none": (gffn.Perceptron(1, "identity", reduction="product"), [])}
    for name in REDUCTIONS:
        for inputs in "abc", "abcd":
            weight = np.ones((1, len(inputs)))
            neuron = gffn.Perceptron(1, "identity", reduction=name, weight=weight)
            nodes[name + inputs] = neuron, [*inputs]
    net = gffn.Network(dict.fromkeys("abcd", 1), nodes, key=key)
    assert is_native(net)
    xs = np.random.default_rng(0).integers(-2, 3, (21, 4)).astype(float)

    def by_example(xs):
        """The derivatives by the inputs, in which no example meets another."""
        y, y_dot = jax.jvp(net, (xs,), (normal(1, *xs.shape),))
        return y, y_dot, jax.vjp(net, xs)[1](normal(2, *y.shape))[0]

    wild = xs.copy()
    wild[[3, 9, 20], [0, 3, 1]] = np.nan, np.inf, -np.inf
    native = jax.jit(by_example)
    with planning_for(XLA):
        xla = jax.jit(lambda xs: by_example(xs))
        expected, wild_y = xla(xs), xla(wild)[0]
    assert_close(native(xs), expected)
    np.testing.assert_allclose(native(wild)[0], wild_y, 1e-12)
    tame = np.isfinite(wild).all(1)
    assert_close([a[tame] for a in native(wild)], [a[tame] for a in expected])


def test_an_infinite_example_that_a_ragged_tile_repeats(key):
    net = gffn.from_edges([("a", "y", 2.0), ("b", "y", 3.0)], key=key)
    xs = np.ones((19, 2))
    xs[10, 0] = np.inf
    gradient = jax.grad(lambda net: net(xs).sum())(net)
    assert gradient.flat_params().tolist() == [np.inf, 19, 19]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_maths_functions_are_right_to_a_few_ulp(key, dtype):
    names = ["exp", "expm1", "log", "log1p", "sin", "cos", "tanh"]
    one, zero, info = np.ones((1, 1), dtype), np.zeros(1, dtype), np.finfo(dtype)
    nodes = {
        name: (gffn.Perceptron(1, getattr(jax.lax, name), weight=one, bias=zero), ["x"])
        for name in names
    }
    nodes["deeper"] = gffn.Add(), names
    net = gffn.Network({"x": 1}, nodes, [*nodes], dtype, key=key)
    assert is_native(net)
    rng, largest = np.random.default_rng(0), np.log(info.max)
    sizes = [
        np.exp(rng.uniform(np.log(info.tiny) + 1, largest - 1, 4000)),
        rng.uniform(0, 20, 4000),
        largest * rng.uniform(0.95, 1.05, 500),
        np.pi / 2 * rng.integers(1, 10**5, 500),
        [0, 1, info.tiny, info.max, np.inf, np.nan],
    ]
    x = (np.concatenate(sizes) * [[1], [-1]]).ravel().astype(dtype)
    for name, actual in zip(names, np.asarray(net(x[:, None])).T, strict=False):
        with np.errstate(all="ignore"):
            exact = getattr(np, name)(x.astype(np.longdouble)).astype(dtype)
        # XLA flushes subnormal numbers to zero.
        np.testing.assert_allclose(actual, exact, 4 * info.eps, info.tiny, err_msg=name)


def test_many_threads_get_the_same_bits(case):
    net, xs, _ = case
    with on(vector_bytes=16, shared_work=1):
        gradient = jax.grad(lambda net, xs: (net(xs) ** 2).sum(), (0, 1))
        program = jax.jit(gradient).lower(net, xs).compile()

    def bits(scale):
        leaves = jax.tree.leaves(program(net, xs * scale))
        return b"".join(np.asarray(leaf).tobytes() for leaf in leaves)

    with ThreadPoolExecutor(8) as pool:
        found = [*pool.map(bits, [1, 2] * 200)]
    assert found == [bits(1), bits(2)] * 200 and found[0] != found[1]


def test_ensembles_share_one_call(case):
    net, xs, _ = case
    ws = net.flat_params() + normal(3, 3, len(net.flat_params())) / 10

    def gradient(w):
        return jax.grad(lambda w: (net.with_flat_params(w)(xs) ** 2).sum())(w)

    with on(vector_bytes=16, shared_work=1):
        assert jax.jit(jax.vmap(gradient)).lower(ws).as_text().count("@gffn_") == 2
        assert_close(jax.jit(jax.vmap(gradient))(ws), jax.lax.map(gradient, ws))


CACHED = """
import jax, numpy as np, gffn
hits = []
jax.monitoring.register_event_listener(lambda event, **_: hits.append(event))
weights = {"weight": np.array([[2.0, 3.0]]), "bias": np.zeros(1)}
net = gffn.Network({"x": 2}, {"y": (gffn.Perceptron(1, "identity", **weights), ["x"])})
program = jax.jit(lambda x: net(x)).lower(np.ones(2))
hits.clear()
y = program.compile()(np.ones(2))
print("@gffn_" in program.as_text(), any("cache_hits" in hit for hit in hits), y[0])
"""


def test_a_program_from_the_persistent_cache_finds_its_code(tmp_path):
    settings = {
        "JAX_COMPILATION_CACHE_DIR": str(tmp_path),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
        "JAX_PLATFORMS": "cpu",
    }
    command, root = [sys.executable, "-c", CACHED], Path(__file__).parents[1]
    said = [
        subprocess.check_output(command, cwd=root, env=os.environ | settings).split()
        for _ in range(2)
    ]
    assert said == [[b"True", b"False", b"5.0"], [b"True", b"True", b"5.0"]]


@pytest.mark.skipif(not shutil.which("cc"), reason="there is no C compiler")
def test_the_structs_match_xlas_header(tmp_path):
    facts = {
        "XLA_FFI_Extension_Metadata": _ffi.METADATA_EXTENSION,
        "XLA_FFI_Error_Code_RESOURCE_EXHAUSTED": _ffi.RESOURCE_EXHAUSTED,
        "XLA_FFI_API_MAJOR": _ffi.VERSION[0],
        "XLA_FFI_API_MINOR": _ffi.VERSION[1],
    }
    for name, layout in _ffi.STRUCTS.items():
        for field, kind in layout._fields_:
            facts[f"offsetof(XLA_FFI_{name}, {field})"] = getattr(layout, field).offset
            facts[f"sizeof(((XLA_FFI_{name}*)0)->{field})"] = ctypes.sizeof(kind)
    checks = "".join(f'_Static_assert({k} == {v}, "");\n' for k, v in facts.items())
    (tmp_path / "check.c").write_text(_ffi.header() + checks)
    subprocess.run(["cc", "-fsyntax-only", tmp_path / "check.c"], check=True)


def refuse():
    raise PermissionError("no executable memory")


@pytest.mark.parametrize(
    ("owner", "name", "stand_in", "cause"),
    [
        (_ffi, "installed_version", lambda: (1, 0), "does not know version"),
        (binding, "check_jit_execution", refuse, "no executable memory"),
    ],
)
def test_xla_takes_over_without_native_code(
    key, monkeypatch, request, owner, name, stand_in, cause
):
    request.addfinalizer(_compile.is_available.cache_clear)
    _compile.is_available.cache_clear()
    monkeypatch.setattr(owner, name, stand_in)
    net = gffn.from_edges([(name, "y", 2.0)], key=key)
    with pytest.warns(UserWarning, match=cause):
        program = jax.jit(lambda x: net(x)).lower(np.ones(1))
    assert "@gffn_" not in program.as_text() and "native" not in net.summary()
    assert program.compile()(np.ones(1)) == 2


def test_an_unknown_primitive_and_an_export_go_to_xla(key, case):
    net = gffn.from_edges(
        window_edges(3, 12, 2, 3), neuron={8: gffn.Perceptron(1, jnp.arctan)}, key=key
    )
    assert [line.split()[2] for line in net.summary().splitlines()[3:]] == [
        "native",
        "XLA",
        "native",
    ]
    xs = normal(0, 5, net.in_size)
    assert_close(ours(net, xs), by_oracle(net, xs))
    net, xs, (y, *_) = case
    exported = jax.export.export(jax.jit(lambda xs: net(xs)))(xs)
    assert "@gffn_" not in exported.mlir_module()
    assert_close(exported.call(xs), y)


@pytest.mark.parametrize(
    ("table", "value"),
    [("sources", 10**6), ("sources", -1), ("edge_start", 10**6), ("place", -1)],
)
def test_a_damaged_table_never_reaches_the_code(key, table, value):
    net = gffn.from_edges([(f"{table} {value}", "h"), ("h", "y")], key=key)
    own = route(net.structure.blueprint)
    (walk,) = plan_for(own, own.needed, DEVICES["cpu"])
    damaged = getattr(walk.units, table)
    getattr(damaged, "values", damaged)[-1] = value
    with pytest.raises(ValueError, match="damaged"):
        net(np.ones(1))


@pytest.mark.parametrize("neuron", [gffn.Perceptron(1), gffn.Softmax()])
def test_dropout_on_a_few_nodes(key, neuron):
    """Only their arguments are kept, in one walk, in mixed plans and in XLA alone."""
    net = gffn.from_edges(window_edges(3, 40, 3, 5), neuron={30: neuron}, key=key)
    net, xs = perturbed(net).with_dropout({0: 0.5, 20: 0.5}), normal(0, 19, 3)
    w, nodes = net.flat_params(), net.node_outputs(xs, key=key)
    assert 0 < np.count_nonzero(nodes[20]) < len(xs)

    def function(w, xs):
        return net.with_flat_params(w)(xs, key=key)

    _, y_dot, _ = native = value_jvp_vjp(function, w, xs)
    steps = [(h * normal(1, *w.shape), h * normal(2, *xs.shape)) for h in (1e-6, -1e-6)]
    above, below = (function(w + dw, xs + dx) for dw, dx in steps)
    assert_close(y_dot, (above - below) / 2e-6, 1e-6)
    with planning_for(XLA):
        assert_close(native, value_jvp_vjp(function, w, xs))


def test_a_users_rule_is_traced_again_for_another_network(key):
    settings = {}

    def scaled(z):
        return settings["slope"] * z

    for slope in 2.0, 3.0:
        settings["slope"], neuron = slope, gffn.Perceptron(1, scaled)
        net = gffn.from_edges([(f"x{slope}", "y", 1.0)], output_neuron=neuron, key=key)
        assert is_native(net) and net(np.ones(1)) == slope
