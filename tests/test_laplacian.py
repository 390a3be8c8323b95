"""`laplacian` against the trace of JAX's Hessian of the node-by-node evaluator."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from jax.experimental.jet import jet

import gffn
from gffn.engine import planning_for
from gffn.engine.native import walkable

from .graphs import PLANS, Gate, Leaky, normal, perturbed, window_edges
from .interpreter import by_numpy
from .oracle import Oracle, assert_close

KEY = jax.random.key(0)


def by_hessian(function, x):
    hessian = jax.jacfwd(jax.jacfwd(function))(x)
    return function(x), jax.jacfwd(function)(x), jnp.trace(hessian, axis1=1, axis2=2)


def both(net):
    """The three results side by side, as a function of `w` and `xs`: ours, and JAX's."""

    def joined(y, slopes, laplacian):
        return jnp.concatenate([y[..., None], slopes, laplacian[..., None]], -1)

    def expected(w, xs):
        return joined(*jax.vmap(partial(by_hessian, partial(Oracle(net), w)))(xs))

    return lambda w, xs: joined(*gffn.laplacian(net.with_flat_params(w), xs)), expected


def check(net, plan, batch=5):
    """With both derivatives of the results. The adjoint identity checks the reverse one."""
    point = net.flat_params(), normal(0, batch, net.in_size)
    dots = tuple(normal(1, *part.shape) for part in point)
    ours, by_jax = both(net)
    y, y_dot = by_numpy(partial(jax.jvp, by_jax))(point, dots)
    y_bar = normal(2, *y.shape)

    def sweeps(point):
        return jax.jvp(ours, point, dots), jax.vjp(ours, *point)[1](y_bar)

    with planning_for(PLANS[plan]):
        found, bars = jax.jit(sweeps)(point)
    assert_close(found, (y, y_dot), 1e-9)
    assert_close(
        sum(map(np.vdot, bars, dots, strict=True)), np.vdot(y_bar, y_dot), 1e-9
    )


def network(inputs, **nodes):
    return perturbed(gffn.Network(inputs, nodes, key=KEY))


def test_kinds_that_native_code_walks():
    net = network(
        {"a": 1, "b": 2},
        p=(gffn.Perceptron(1, "sine", reduction="mean"), ["a", "b"]),
        r=(gffn.RBF(1), ["p", "b"]),
        s=(gffn.Spline(1, 3, 2), ["r", "a"]),
        sum=(gffn.Add(), ["s", "p"]),
    )
    assert walkable(net.structure.circuit, PLANS["cpu"].native, channels=8).all()
    check(net, "cpu", batch=19)


def test_loops_and_tiles():
    check(
        perturbed(gffn.from_edges(window_edges(2, 3, 2, 3), key=KEY)),
        "small turns",
        19,
    )


@pytest.mark.parametrize("reduction", ["product", "median"])
def test_other_reductions_in_native_code(reduction):
    net = network(
        {"x": 2},
        p=(gffn.Perceptron(1), ["x"]),
        y=(gffn.Perceptron(1, reduction=reduction), ["p", "x"]),
    )
    assert walkable(net.structure.circuit, PLANS["cpu"].native, channels=4).all()
    check(net, "cpu")


def test_kinds_that_it_leaves_to_xla():
    net = network(
        {"x": 2},
        p=(gffn.Perceptron(1), ["x"]),
        g=(gffn.AutodiffNeuron(Gate(jnp.array([0.7]))), ["p", "x"]),
        y=(gffn.Perceptron(1, Leaky(jnp.array(0.2)), reduction="max"), ["g", "p"]),
    )
    check(net, "cpu")


def test_dense_layers():
    net = network(
        {"x": 2},
        p=(gffn.Perceptron(2), ["x"]),
        h=(gffn.Spline(2, 2, 2), ["p"]),
        y=(gffn.Perceptron(2, ["tanh", "softplus"]), ["h"]),
    )
    check(net, "gpu")


@pytest.mark.parametrize(("plan", "n_inputs"), [("cpu", 1), ("cpu", 9), ("gpu", 19)])
def test_any_number_of_inputs(plan, n_inputs):
    edges = [(i, n_inputs) for i in range(n_inputs)] + window_edges(
        n_inputs + 1, 2, 2, 3
    )
    net = gffn.from_edges(edges, key=KEY)
    w, xs = net.flat_params(), normal(0, 1, n_inputs)
    ours, by_jax = both(net)
    with planning_for(PLANS[plan]):
        assert_close(jax.jit(ours)(w, xs), by_numpy(by_jax)(w, xs))


def test_shapes_names_and_vmap(float32):
    net = network({"t": 1, "x": 1}, y=(gffn.Perceptron(3), ["t", "x"]))
    xs = normal(0, 2, 4, 2).astype(np.float32)
    y, slopes, laplacian = found = gffn.laplacian(net, xs)
    assert (y.shape, slopes.shape, laplacian.dtype) == (
        (2, 4, 3),
        (2, 4, 3, 2),
        np.float32,
    )
    squares = (net.neuron("y").weight ** 2).sum(1)
    assert_close(laplacian, -2 * y * (1 - y * y) * squares, 1e-5)
    assert_close(jax.vmap(jax.vmap(partial(gffn.laplacian, net)))(xs), found, 1e-6)
    table = pd.DataFrame(xs[0, :, ::-1], columns=["x", "t"])
    assert_close(gffn.laplacian(net, table), [part[0] for part in found], 1e-6)
    assert gffn.laplacian(net, xs[0, :0])[1].shape == (0, 3, 2)


@pytest.mark.parametrize("plan", ["cpu", "gpu"])
def test_it_follows_a_hand_written_slope(plan):
    step = gffn.Transfer("step", jnp.floor, lambda z, y: z * z)
    neuron = gffn.Perceptron(1, step, weight=np.array([[2.0]]), bias=np.zeros(1))
    with planning_for(PLANS[plan]):
        found = gffn.laplacian(
            gffn.Network({"x": 1}, {"y": (neuron, ["x"])}), np.array([0.75])
        )
    assert [part.item() for part in found] == [1, 2 * 1.5**2, 4 * 2 * 1.5]


def test_a_nan_stays_in_its_example():
    net = gffn.from_edges(window_edges(2, 3, 2, 3), key=KEY)
    xs = normal(0, 5, 2)
    xs[3] = np.nan
    for part in gffn.laplacian(net, xs):
        assert np.isnan(part).reshape(5, -1).any(1).tolist() == [0, 0, 0, 1, 0]


def test_jet_points_to_laplacian():
    x = jnp.ones(2)
    with pytest.raises(NotImplementedError, match=r"gffn\.laplacian"):
        jet(gffn.mlp([2, 1], key=KEY), (x,), ((x, x),))
