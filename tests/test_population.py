"""Evaluating and differentiating populations, and what JAX and Optax do to their leaves."""

import gc
import pickle
from dataclasses import replace
from functools import partial

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.random as jr
import numpy as np
import optax
import pytest
from numpy.testing import assert_array_equal

import gffn
from gffn import Perceptron, Population
from gffn.compiler import DEVICES
from gffn.compiler.members import words
from gffn.engine import planning_for

from .graphs import Leaky, normal, perturbed, window_edges
from .interpreter import by_numpy
from .oracle import Oracle, assert_close
from .test_shaped_fields import Powers

KEY = jr.key(0)


def member(nodes, outputs=("y", "z")):
    return perturbed(gffn.Network({"a": 1, "b": 2}, nodes, outputs, key=KEY))


def mixed():
    """Vector, nested, routing, constant and dead nodes, ties and frozen parameters."""
    inner = gffn.Network({"in": 3}, {"out": (Perceptron(1), ["in"])}, key=KEY)
    return [
        member(
            {
                "h": (Perceptron(2, ["tanh", jnp.square]), ["b", "a"]),
                "dead": (Perceptron(1, jnp.log), ["h"]),
                "y": (Perceptron(1, reduction="max"), ["h", "a"]),
                "z": (gffn.GaussianBars(1), ["y", "b"]),
            }
        ).freeze(["z"]),
        member(
            {
                "one": (Perceptron(1), []),
                "h": (inner, ["a", "b"]),
                "y": (gffn.Add(), ["one", "h"]),
            },
            ["y", "a"],
        ),
        member(
            {
                "h": (Perceptron(2, jnp.square), ["b"]),
                "g": (Perceptron(2, jnp.square), ["h"]),
                "y": (Perceptron(2), ["g", "h"]),
            },
            ["y"],
        ).tie(["h", "g"]),
    ]


def generation(seed, size=12):
    """Three members of about `size` nodes."""
    rows = [
        (number, source, target)
        for number in range(3)
        for source, target in window_edges(3, size - number, 2, 4, 3 * seed + number)
    ]
    table = dict(zip(["member", "source", "target"], np.array(rows).T, strict=True))
    return Population.from_edges(table, [0, 1, 2], [size], key=jr.key(seed))


def loss(model, xs):
    return jnp.sum(jnp.sin(model(xs)))


def oracle_of(net):
    oracle = Oracle(net)
    return lambda net, xs: oracle.batch(net.expanded().values, xs)


def derivatives(function, model, xs, y_bar):
    """The outputs, both cotangents, and the tangent along the point itself."""
    y, y_dot = jax.jvp(function, (model, xs), (model, xs))
    return y, y_dot, *jax.vjp(function, model, xs)[1](y_bar)


def check_derivatives(nets, xs, device):
    population, y_bar = Population(nets), normal(1, len(nets), xs.shape[-2], 2)
    with planning_for(DEVICES[device]):
        run = jax.jit(lambda *own: derivatives(lambda p, xs: p(xs), *own))
        y, y_dot, bar, x_bar = run(population, xs, y_bar)
    x_bars = []
    for i, net in enumerate(nets):
        oracle = oracle_of(net)

        def trained(net, xs, oracle=oracle):
            frozen = jax.lax.stop_gradient(net.frozen)
            return oracle(eqx.tree_at(lambda n: n.frozen, net, frozen), xs)

        own = xs if xs.ndim == 2 else xs[i]
        *expected, own_bar = by_numpy(partial(derivatives, trained))(net, own, y_bar[i])
        assert_close([y[i], y_dot[i], bar[i]], expected)
        x_bars.append(own_bar)
    assert_close(x_bar, sum(x_bars) if xs.ndim == 2 else np.stack(x_bars))


@pytest.mark.parametrize("shape", [(11, 3), (3, 11, 3)], ids=["shared", "own"])
def test_native_sweeps_match_autodiff(shape):
    # A logarithm that no output reads gives NaN, which must reach no gradient.
    nets = mixed()
    population = Population(nets)
    assert (
        "custom_call @gffn_"
        in jax.jit(loss).lower(population, np.ones(shape)).as_text()
    )
    check_derivatives(nets, normal(0, *shape), "cpu")


def test_xla_sweeps_match_autodiff():
    check_derivatives(mixed()[:2], normal(0, 2, 3, 3), "gpu")


def test_shaped_fields_and_functions_without_native_code():
    nodes = {"h": (Perceptron(2, jax.lax.erf), ["a"]), "y": (Powers(), ["h", "b"])}
    population = Population([net := member(nodes, ["y"])])
    xs = normal(0, 4, 3)

    def plain(net):
        def one(x):
            return net.neuron("y")(net.neuron("h")(x[:1]), x[1:])

        return jnp.sum(jnp.sin(jax.vmap(one)(xs)))

    value, grad = jax.jit(jax.value_and_grad(loss))(population, xs)
    assert_close((value, grad[0]), by_numpy(jax.value_and_grad(plain))(net))


def test_second_derivatives_and_export():
    population, xs = generation(0, 5), normal(0, 2, 3)

    def along(function, model):
        def value(t):
            params = jax.tree.map(lambda own: own * t, model.params)
            return function(eqx.tree_at(lambda own: own.params, model, params), xs * t)

        return jax.grad(jax.grad(value))(1.0)

    oracle = oracle_of(net := population[1])
    assert_close(
        jax.jit(lambda own: along(lambda p, xs: p(xs)[1].sum(), own))(population),
        by_numpy(lambda own: along(lambda n, xs: oracle(n, xs).sum(), own))(net),
    )
    exported = jax.export.export(jax.jit(lambda xs: population(xs)))(xs)
    assert "custom_call @gffn_" not in exported.mlir_module()
    assert_close(exported.call(xs), population(xs))


def test_members_come_back_as_they_were():
    population = Population(dict(zip("pqr", nets := mixed(), strict=True)))
    assert eqx.tree_equal([*population], nets)
    assert eqx.tree_equal(population[-1], nets[2])
    assert population[np.array([2, 0, 2])].labels == ("r", "p", "r")
    assert eqx.tree_equal([*population[1:]], nets[1:])
    assert eqx.tree_equal([*pickle.loads(pickle.dumps(population))], nets)
    with pytest.raises(IndexError, match="no member 3 among 3"):
        population[3]


def test_the_next_generation_is_not_traced_again_and_its_gradient_is_its_own():
    traces, xs = [], normal(0, 8, 3)

    @jax.jit
    def gradient(population):
        traces.append(None)
        return jax.grad(loss)(population, xs)

    for seed, size in (0, 12), (1, 14), (2, 7):
        population = generation(seed, size)
        found, net = gradient(population)[2], population[2]
        assert found.structure == net.structure
    assert len(traces) == 1
    oracle = oracle_of(net)
    assert_close(found, by_numpy(jax.grad(lambda n: jnp.sin(oracle(n, xs)).sum()))(net))
    assert_close(eqx.filter_grad(loss)(population, xs)[2], found)
    with pytest.raises(TypeError, match="graphs are not known here"):
        jax.jit(lambda own: own[0])(population)


@pytest.mark.usefixtures("small_heap")
def test_optax_and_noise_leave_the_graphs_alone():
    population, xs = generation(3), normal(0, 8, 3)
    optimizer = optax.chain(
        optax.clip_by_global_norm(1.0), optax.adamw(0.01, weight_decay=0.1)
    )

    def train(model, get):
        def step(_, carry):
            own, state = carry
            grad = jax.grad(lambda own: loss(get(own), xs))(own)
            updates, state = optimizer.update(grad, state, own)
            return optax.apply_updates(own, updates), state

        return jax.lax.fori_loop(0, 200, step, (model, optimizer.init(model)))[0]

    expected = train(
        population.params, lambda own: eqx.tree_at(lambda p: p.params, population, own)
    )
    structure, tables = population[1].structure, population.topologies.tables
    population = jax.jit(train, static_argnums=1)(population, lambda own: own)
    jax.clear_caches()
    gc.collect()
    assert_close(population.params, expected)
    assert eqx.tree_equal(population.topologies.tables, tables)
    noisy = jax.tree.map(lambda a: a + normal(0, *a.shape), population)
    assert noisy[1].structure == structure
    assert_close(noisy(xs)[1], by_numpy(oracle_of(noisy[1]))(noisy[1], xs))
    assert np.isnan(jax.tree.map(lambda a: a * 0.99, population)(xs)).all()
    blend = jax.tree.map(lambda a, b: (a + b) / 2, population, generation(4))
    assert np.isnan(blend(xs)).all()


def test_native_code_stays_in_bounds_whatever_its_tables_hold():
    population, xs, rng = generation(0), normal(0, 8, 3), np.random.default_rng(0)
    expected, good = population(xs), np.asarray(population.topologies.tables.words)
    gradient, canary = jax.jit(jax.grad(loss)), len(words.CANARY)
    for most, share in [(words.LIMIT, 1), (words.LIMIT, 0.05), (70, 1), (70, 0.1)] * 25:
        bad = words.encoded(rng.integers(most, size=len(good) // 2))
        bad = np.where(np.repeat(rng.random(len(good) // 2) < share, 2), bad, good)
        bad[:canary] = good[:canary]
        tables = population.topologies.tables._replace(words=bad)
        damaged = eqx.tree_at(
            lambda own: own.topologies,
            population,
            replace(population.topologies, tables=tables),
        )
        jax.block_until_ready((damaged(xs), gradient(damaged, xs)))
    assert_array_equal(population(xs), expected)
    short = eqx.tree_at(lambda own: own.params["bias"], population, np.zeros(3))
    with pytest.raises(ValueError, match="The leaf 'bias' must have shape"):
        short(xs)


def test_a_control_loop_vmap_and_names():
    population, start = generation(0), normal(0, 3, 1, 3)

    def roll_out(act, state):
        def step(state, _):
            return 0.9 * state + act(state), None

        return jax.lax.scan(step, state, length=4)[0]

    net = population[1]
    expected = roll_out(lambda xs: oracle_of(net)(net, xs), start[1])
    assert_close(roll_out(population, start)[1], expected)
    xs = normal(1, 8, 3)
    assert_close(jax.vmap(population, 0, 1)(xs), population(xs))
    assert_array_equal(
        population({2: xs[:, 2], 0: xs[:, 0], 1: xs[:, 1]}), population(xs)
    )
    both = [population, generation(1)]
    stacked = jax.tree.map(lambda *own: jnp.stack(own), *both)
    assert_close(
        jax.vmap(lambda own: own(xs))(stacked), np.stack([own(xs) for own in both])
    )
    assert population(xs[:0]).shape == (3, 0, 1)
    for nobody in [], slice(0), [False] * 3:
        with pytest.raises(ValueError, match="at least one member"):
            population[nobody]
    with pytest.raises(ValueError, match=r"\[3, batch, 3\], but got \(2, 8, 3\)"):
        population(np.zeros((2, 8, 3)))


def test_a_nan_stays_in_its_member(float32):
    nets = [gffn.mlp([2, n, 1], key=KEY) for n in (2, 3)]
    nets[0] = nets[0].with_flat_params(np.full(9, np.nan))
    xs = normal(0, 4, 2)
    grad = jax.grad(loss)(Population(nets), xs)
    assert np.isnan(grad[0].flat_params()).all()
    assert_close(grad[1], jax.grad(loss)(nets[1], xs), 1e-5)


@pytest.mark.parametrize(
    ("neuron", "message"),
    [
        (gffn.Quadratic(2), "Node 'y' cannot .* edge-wise, unlike Quadratic"),
        (Perceptron(2, Leaky(np.array(0.1))), "Node 'y' cannot .* has parameters"),
        (Perceptron(2, jnp.flip), "Node 'y' cannot .* alike and apart"),
        (Perceptron(3), "It maps 3 inputs to 3 outputs"),
    ],
)
def test_what_cannot_be_a_member(neuron, message):
    nets = [member({"y": (own, ["b"])}, ["y"]) for own in (Perceptron(2), neuron)]
    with pytest.raises(ValueError, match=f"In member 1: {message}"):
        Population(nets)


def test_dropout_must_be_off():
    net = gffn.mlp([2, 2, 1], key=KEY).with_dropout(0.5)
    with pytest.raises(ValueError, match="In member 0: It has dropout"):
        Population([net])
    assert not Population([eqx.nn.inference_mode(net)])[0].dropout_rates().any()


def test_saving(tmp_path):
    nets, path = mixed(), tmp_path / "population.npz"
    population = Population(
        {"p": nets[0], 7: nets[1], (1, 2): nets[2], "again": nets[0]}
    )
    gffn.save(path, population)
    loaded = gffn.load(path)
    assert loaded.labels == population.labels
    assert eqx.tree_equal([*loaded], [*nets, nets[0]])
