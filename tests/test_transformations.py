"""JAX's transformations, alone and nested, give what they give on the oracle."""

from functools import partial

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import gffn
from gffn.engine import planning_for

from .graphs import PLANS, normal, perturbed, window_edges
from .interpreter import by_numpy
from .oracle import Oracle, assert_close


def scalar(f):
    return lambda w, x: jnp.sum(jnp.sin(f(w, x)))


def over_examples(f):
    return jax.vmap(f, (None, 0))


def in_scan(f):
    def run(w, xs):
        return lax.scan(lambda c, x: (c + scalar(f)(w, x * c), None), 1.0, xs)[0]

    return run


def stacked(w):
    return jnp.stack([w, 0.5 * w, -w])


def ensemble(f):
    return lambda ws, xs: jax.vmap(over_examples(f), (0, None))(ws, xs)


def transposed_linearisation(f, w, xs):
    y, linear = jax.linearize(f, w, xs[0])
    return linear(w, xs[1]), jax.linear_transpose(linear, w, xs[0])(y)


def penalty(f):
    """The squared input gradient, as in a physics-informed loss."""
    return lambda w, xs: jnp.sum(over_examples(jax.grad(scalar(f), 1))(w, xs) ** 2)


BOTH = (0, 1)
CASES = {
    "grad of vmap": lambda f, w, xs: jax.grad(scalar(over_examples(f)), BOTH)(w, xs),
    "vmap of grad": lambda f, w, xs: over_examples(jax.grad(scalar(f), BOTH))(w, xs),
    "vmap twice": lambda f, w, xs: jax.grad(
        scalar(jax.vmap(over_examples(f), (None, 1), 1))
    )(w, xs.reshape(2, 2, -1)),
    "jacfwd": lambda f, w, xs: over_examples(jax.jacfwd(f, BOTH))(w, xs),
    "jacrev": lambda f, w, xs: over_examples(jax.jacrev(f, BOTH))(w, xs),
    "input jacobians": lambda f, w, xs: [
        over_examples(jacobian(f, 1))(w, xs) for jacobian in (jax.jacfwd, jax.jacrev)
    ],
    "hessian": lambda f, w, xs: jax.hessian(scalar(f), BOTH)(w, xs[0]),
    "reverse over reverse": lambda f, w, xs: jax.grad(penalty(f), BOTH)(w, xs),
    "reverse over forward": lambda f, w, xs: jax.jacrev(jax.jacfwd(f, 1), 0)(w, xs[0]),
    "third order": lambda f, w, xs: jax.jacfwd(jax.hessian(scalar(f), 1), 1)(w, xs[0]),
    "linearize": transposed_linearisation,
    "checkpoint": lambda f, w, xs: jax.grad(jax.checkpoint(scalar(over_examples(f))))(
        w, xs
    ),
    "scan": lambda f, w, xs: jax.grad(in_scan(f), BOTH)(w, xs),
    "grad of ensemble": lambda f, w, xs: jax.grad(scalar(ensemble(f)), BOTH)(
        stacked(w), xs
    ),
    "examples outside ensemble": lambda f, w, xs: jax.grad(
        scalar(over_examples(jax.vmap(f, (0, None)))), BOTH
    )(stacked(w), xs),
    "ensemble of grads": lambda f, w, xs: jax.vmap(
        jax.grad(scalar(over_examples(f))), (0, None)
    )(stacked(w), xs),
    "jvp of ensemble": lambda f, w, xs: jax.jvp(ensemble(f), *[(stacked(w), xs)] * 2),
}


@pytest.fixture(scope="module", params=["dense", "loop"])
def net(request):
    key = jax.random.key(1)
    if request.param == "dense":
        return perturbed(gffn.mlp([3, 3, 2], "gelu", shortcuts=True, key=key))
    neurons = {5: gffn.Wavelet(1), 6: gffn.Perceptron(1, "silu")}
    return perturbed(
        gffn.from_edges(window_edges(3, 5, 2, 3), [0, 1, 2], [6, 7], neurons, key=key)
    )


@pytest.mark.parametrize("case", CASES)
def test_transformation(net, case):
    w, xs = net.flat_params(), normal(0, 4, 3)
    ours, oracle = lambda w, x: net.with_flat_params(w)(x), Oracle(net)
    actual = jax.jit(lambda w, xs: CASES[case](ours, w, xs))(w, xs)
    assert_close(actual, by_numpy(lambda w, xs: CASES[case](oracle, w, xs))(w, xs))


@pytest.mark.parametrize("case", ["vmap of grad", "grad of ensemble"])
def test_mapped_sweeps_on_an_accelerators_plan(net, case):
    with planning_for(PLANS["gpu"]):
        test_transformation(net, case)


def test_named_rules_outside_jit(net):
    w, xs, oracle = net.flat_params(), normal(0, 4, 3), Oracle(net).batch
    w_dot, x_dot, y_bar = normal(1, len(w)), normal(2, 4, 3), normal(3, 4, 2)
    net_dot = net.with_flat_params(w_dot)
    for ours, theirs in [
        ((net_dot, x_dot), (w_dot, x_dot)),
        ((net_dot, None), (w_dot, 0 * x_dot)),
        ((None, x_dot), (0 * w_dot, x_dot)),
        ((None, None), (0 * w_dot, 0 * x_dot)),
    ]:
        assert_close(
            gffn.jvp(net, xs, *ours),
            by_numpy(partial(jax.jvp, oracle))((w, xs), theirs),
        )
    y, pullback = gffn.vjp(net, xs)
    net_bar, x_bar = pullback(y_bar)
    expected = by_numpy(lambda: (oracle(w, xs), jax.vjp(oracle, w, xs)[1](y_bar)))()
    assert_close((y, net_bar.flat_params(), x_bar), expected)


def test_with_jit_disabled(net):
    xs = normal(0, 4, 3)
    with jax.disable_jit():
        y = net(xs)
    assert_close(y, by_numpy(Oracle(net).batch)(net.flat_params(), xs))


def test_an_empty_batch(net):
    assert net(np.zeros((0, 3))).shape == (0, 2)
    gradient = jax.grad(lambda net: net(np.zeros((0, 3))).sum())(net)
    assert not gradient.flat_params().any()


@pytest.mark.parametrize("rule", ["slope", "term_partials", "combine_partials"])
def test_it_is_the_hand_written_rules_that_run(key, rule):
    class Doubled(gffn.VectorThreshold):
        def term_partials(self, x):
            by_x, by_field = super().term_partials(x)
            return (2 if rule == "term_partials" else 1) * by_x, by_field

        def combine_partials(self, total, fan_in):
            return 2.0 if rule == "combine_partials" else 1.0, {}

    factor = 2 if rule == "slope" else 1
    tanh = gffn.Transfer("tanh", jnp.tanh, lambda z, y: factor * (1 - y**2))
    right, wrong = (
        gffn.Network({"x": 2}, {"y": (neuron, ["x"])}, key=key)
        for neuron in (gffn.VectorThreshold(1), Doubled(1, tanh))
    )
    x = jnp.array([0.3, -0.2])
    assert_close(wrong(x), right(x))
    assert_close(jax.jvp(wrong, (x,), (x,))[1], 2 * jax.jvp(right, (x,), (x,))[1])
    assert_close(jax.jacrev(wrong)(x), 2 * jax.jacrev(right)(x))


def test_vmap_over_a_key_makes_an_ensemble(key):
    def build(key):
        neurons = {
            4: gffn.Quadratic(2),
            5: gffn.RBF(2),
            6: gffn.Perceptron(2, "logistic"),
        }
        return gffn.from_edges(window_edges(3, 6, 2, 3), neuron=neurons, key=key)

    keys, x = jax.random.split(key, 3), normal(0, build(key).in_size)
    nets = jax.vmap(build)(keys)
    assert_close(
        jax.vmap(lambda net: net(x))(nets), np.stack([build(k)(x) for k in keys])
    )
    with pytest.raises(ValueError, match="ensemble"):
        nets(x)


def test_networks_of_one_structure_share_compiled_code(key):
    traces = []

    @jax.jit
    def run(net, x):
        traces.append(1)
        return net(x)

    edges = window_edges(3, 6, 2, 3)
    nets = [gffn.from_edges(edges, key=k) for k in jax.random.split(key)]
    first, second = (run(net, np.ones(net.in_size)) for net in nets)
    assert len(traces) == 1 and (first != second).all()
    run(
        gffn.from_edges(edges, neuron=gffn.Perceptron(1, "relu"), key=key),
        np.ones(nets[0].in_size),
    )
    assert len(traces) == 2


def test_a_plain_optax_loop_trains(key):
    net, optimizer = gffn.mlp([2, 8, 1], key=key), optax.adam(0.05)
    xs = normal(0, 32, 2)

    @eqx.filter_jit
    def step(net, state):
        loss = lambda net: jnp.mean((jax.vmap(net)(xs)[:, 0] - xs.prod(1)) ** 2)  # noqa: E731
        value, gradient = eqx.filter_value_and_grad(loss)(net)
        updates, state = optimizer.update(gradient, state)
        return eqx.apply_updates(net, updates), state, value

    state, losses = optimizer.init(eqx.filter(net, eqx.is_array)), []
    for _ in range(150):
        net, state, value = step(net, state)
        losses.append(value)
    assert losses[-1] < losses[0] / 10


def test_a_large_term_without_parameters_swallows_no_gradient(key, float32):
    class Offset(gffn.AbstractEdgewiseNeuron):
        size: int = eqx.field(static=True, default=2)
        weight: jax.Array | None = None
        reduction = "sum"

        def parameters(self):
            return {"weight": gffn.PerEdge(lambda draw: draw.noise)}

        def term(self, x):
            return x * x + self.weight * jnp.sin(x)

        def term_partials(self, x):
            return 2 * x + self.weight * jnp.cos(x), {"weight": jnp.sin(x)}

    net = gffn.Network({"x": 1}, {"y": (Offset(), ["x"])}, key=key)
    gradient = jax.grad(lambda net: net(jnp.array([1e4])).sum())(net)
    assert_close(gradient.flat_params(), np.full(2, np.sin(1e4)), 1e-5)


def test_an_infinite_slope_in_an_input_that_stands_still_is_harmless():
    class Root(eqx.Module):
        scale: jax.Array

        def __call__(self, x):
            return self.scale * (1 + jnp.sqrt(x))

    nodes = {
        "norm": (gffn.AutodiffNeuron(jnp.linalg.norm), ["x"]),
        "y": (gffn.AutodiffNeuron(Root(jnp.array(3.0))), ["norm"]),
    }
    net = gffn.Network({"x": 2}, nodes)
    assert gffn.jvp(net, jnp.zeros(2), net.with_flat_params(np.array([2.0])))[1] == 2


def test_derivatives_of_an_empty_batch(key):
    general = gffn.Network({"x": 2}, {"y": (gffn.Quadratic(3), ["x"])}, key=key)
    for net in (general, gffn.mlp([2, 3, 3], key=key)):
        xs, count = np.zeros((0, 2)), len(net.flat_params())
        assert gffn.jacobian(net, xs).shape == (0, 3, count)
        assert_close(gffn.gauss_newton(net, xs, np.zeros(0)), np.zeros((count, count)))


def test_strict_promotion_of_types_and_ranks(key):
    neurons = {
        4: gffn.Quadratic(2),
        5: gffn.RBF(2),
        6: gffn.Wavelet(1),
        7: gffn.DiagonalQuadratic(2),
    }

    def everything():
        net = gffn.from_edges(window_edges(3, 6, 2, 3), neuron=neurons, key=key)
        xs, w = normal(0, 3, net.in_size), net.flat_params()
        return (
            gffn.gauss_newton(net, xs),
            gffn.ntk(net, xs, weights=w),
            gffn.gauss_newton_product(net, xs, w),
        )

    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        matrix, kernel, product = everything()
    net = gffn.from_edges(window_edges(3, 6, 2, 3), neuron=neurons, key=key)
    w = net.flat_params()
    j = by_numpy(jax.jacrev(Oracle(net).batch))(w, normal(0, 3, net.in_size))
    assert_close(matrix, np.einsum("bov,bow->vw", j, j))
    assert_close((kernel, product), (np.einsum("aow,w,bpw->aobp", j, w, j), matrix @ w))


def test_a_tangent_that_passes_through_zero_keeps_its_own_derivative():
    nodes = {
        "square": (gffn.AutodiffNeuron(jnp.square), ["x"]),
        "y": (gffn.AutodiffNeuron(jnp.exp), ["square"]),
    }
    net = gffn.Network({"x": 1}, nodes)
    assert jax.jacfwd(jax.jacfwd(net))(jnp.zeros(1)) == 2
