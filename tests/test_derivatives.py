"""Jacobians, sensitivities and curvature, against `jax.jacrev` of the oracle."""

from unittest.mock import Mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import gffn
from gffn.derivatives import _memory
from gffn.derivatives._problem import Problem

from .graphs import normal, perturbed, random_network, window_edges
from .interpreter import by_numpy
from .oracle import Oracle, assert_close

METHODS = ["direct", "backprop", "mixed"]


def full_vector(net):
    """The oracle's parameters, as a linear function of the flat vector."""
    return lambda w: net.with_flat_params(w).expanded().values


def explicit(net, xs, output_fn=lambda y: y):
    oracle, full = Oracle(net), full_vector(net)
    function = lambda w, x: jnp.ravel(output_fn(oracle(full(w), x)))  # noqa: E731
    return by_numpy(jax.vmap(jax.jacrev(function, (0, 1)), (None, 0)))(
        net.flat_params(), xs
    )


def bottleneck(key, width=1):
    return perturbed(gffn.mlp([3, 5, 4, width, 3, 9], key=key))


def shared(key):
    """Has tied nodes, a frozen node and a frozen edge."""
    net = perturbed(gffn.from_edges(window_edges(3, 9, 3, 5), key=key))
    edge = (net.graph.predecessors(7)[0], 7)
    return net.tie([4, 6, 8]).freeze([5], edges=[edge])


@pytest.mark.parametrize("kinds", ["perceptrons", "all"])
@settings(max_examples=2)
@given(seed=st.integers(1, 10**6))
def test_all_methods_on_random_graphs(kinds, seed):
    net = random_network(seed, 7, kinds, {"a": 1, "b": 3})
    xs = normal(0, 3, net.in_size)
    by_params, by_inputs = explicit(net, xs)

    @jax.jit  # as one program, they share the forward sweep and the local derivatives
    def jacobians(net, xs):
        found = [gffn.jacobian(net, xs, method=method) for method in METHODS]
        return found, gffn.jacobian(net, xs, "inputs", METHODS[seed % 3])

    assert_close(jacobians(net, xs), ([by_params] * len(METHODS), by_inputs))


@pytest.mark.parametrize("method", METHODS)
def test_output_function_and_inputs_across_a_cut(key, method):
    net, xs = bottleneck(key, 2), normal(0, 4, 3)
    output_fn = lambda y: jnp.stack([jnp.sum(y**2), y[0] * y[1], y[5]])  # noqa: E731
    expected = explicit(net, xs, output_fn)
    for wrt, own in zip(["params", "inputs"], expected, strict=True):
        assert_close(gffn.jacobian(net, xs, wrt, method, output_fn), own)


@pytest.mark.parametrize("method", METHODS)
def test_tied_and_frozen_parameters(key, method):
    net = shared(key)
    xs = normal(0, 3, net.in_size)
    assert_close(gffn.jacobian(net, xs, method=method), explicit(net, xs)[0])


def test_shapes_and_names(key):
    net, x = bottleneck(key), normal(0, 3)
    whole = gffn.jacobian(net, x)
    assert whole.shape == (9, len(net.flat_params()))
    assert_close(gffn.jacobian(net, x, by_node=True)["h2"], whole[:, 20:44])
    assert gffn.jacobian(net, normal(0, 2, 4, 3), output_fn=jnp.sum).shape[:3] == (
        2,
        4,
        1,
    )
    assert gffn.jacobian(net.freeze(), x).shape == (9, 0)
    with pytest.raises(ValueError, match="method"):
        gffn.jacobian(net, x, method="forward")


def test_a_jacobian_can_be_differentiated(key):
    net, xs = perturbed(gffn.mlp([2, 3, 2], key=key)), normal(0, 3, 2)
    oracle = jax.vmap(jax.jacrev(Oracle(net)), (None, 0))
    ours = lambda w, xs: gffn.jacobian(net.with_flat_params(w), xs)  # noqa: E731
    actual, expected = (
        jit(jax.grad(lambda w, f=f: jnp.sum(jnp.sin(f(w, xs)))))(net.flat_params())
        for f, jit in [(ours, jax.jit), (oracle, by_numpy)]
    )
    assert_close(actual, expected)


def test_auto_follows_the_shape(key):
    picks = lambda sizes, *args: gffn.jacobian_method(gffn.mlp(sizes, key=key), *args)  # noqa: E731
    assert picks([8, 32, 32, 1]).method == "backprop"
    assert picks([8, 32, 32, 1, 32, 200]).method == "mixed"
    assert picks([1, 32, 32, 64], "inputs").method == "direct"
    assert picks([8, 32, 32, 1, 32, 200], "params", 1).method == "backprop"
    assert "predicted" in repr(picks([8, 32, 1]))


def test_sweeps_skip_the_blocks_that_are_zero(key):
    """Four separate towers: no output depends on another's nodes."""
    nodes = {}
    for tower in "abcd":
        nodes[f"{tower}1"] = gffn.Perceptron(30), ["x"]
        nodes[f"{tower}2"] = gffn.Perceptron(30), [f"{tower}1"]
        nodes[f"{tower}3"] = gffn.Perceptron(1), [f"{tower}2"]
    net, xs = gffn.Network({"x": 100}, nodes, key=key), normal(0, 2, 100)
    for method in ("backprop", "direct"):
        routes = Problem(net, method=method).orders[method].routes
        assert len(routes) > 1
        assert all(own.visited.sum() < len(nodes) for own in routes)
        assert_close(gffn.jacobian(net, xs, method=method), explicit(net, xs)[0])


def test_sensitivities_to_every_node():
    net = random_network(3, 7, "all", {"a": 1, "b": 3})
    x, oracle = normal(0, net.in_size), Oracle(net)
    shifts = {name: np.zeros(net.shape(name)) for name in net.nodes}
    inner = net.graph.layers()[1][0]
    for of, function in [
        (None, lambda shifts: oracle(net.flat_params(), x, shifts)),
        (inner, lambda shifts: oracle.values(net.flat_params(), x, shifts)[inner]),
        (jnp.sum, lambda shifts: oracle(net.flat_params(), x, shifts).sum()[None]),
    ]:
        actual = gffn.sensitivities(net, x, of)
        for name, expected in by_numpy(jax.jacrev(function))(shifts).items():
            assert_close(actual[name], expected)


NETWORKS = {
    "layers": lambda key: perturbed(gffn.mlp([3, 4, 5, 2], shortcuts=True, key=key)),
    "layers by edge, one frozen": lambda key: gffn.from_edges(
        [(a, b) for b in "dfe" for a in "abc"] + [(a, b) for b in "gh" for a in "def"],
        key=key,
    ).freeze("f"),
    "ties": shared,
    "all kinds": lambda key: random_network(11, 5, "all", {"a": 3}),
}


@pytest.fixture(params=[False, True], ids=["whole", "in chunks"])
def batch(request, monkeypatch):
    """Each has its own size, or the one would get the other's compiled programs."""
    chunk_size = Mock(return_value=2)
    if request.param:
        for module in ("_examples", "_gauss_newton", "_jacobian", "_chain"):
            monkeypatch.setattr(f"gffn.derivatives.{module}.chunk_size", chunk_size)
    yield 7 if request.param else 5
    assert chunk_size.called == request.param


@pytest.mark.parametrize("name", NETWORKS)
def test_curvature(key, name, batch):
    net = NETWORKS[name](key)
    xs, ys = normal(0, batch, net.in_size), normal(1, batch, net.out_size)
    j, weights = explicit(net, xs)[0], np.abs(ys)
    v, matrix = normal(2, j.shape[2]), np.einsum("bo,bov,bow->vw", weights, j, j)
    gradients = np.einsum("bo,bow->bw", 2 * (np.asarray(net(xs)) - ys), j)
    assert_close(gffn.gauss_newton(net, xs, weights), matrix)
    assert_close(gffn.ntk(net, xs), np.einsum("aow,bpw->aobp", j, j))
    assert_close(gffn.gradient_norms(net, xs, ys), np.linalg.norm(gradients, axis=1))
    if name in ("layers", "ties"):
        assert_close(gffn.jacobian(net, xs), j)
        assert_close(gffn.gauss_newton_diagonal(net, xs, weights), np.diag(matrix))
        assert_close(gffn.gauss_newton_product(net, xs, v, weights), matrix @ v)
        assert_close(
            gffn.ntk(net, xs, xs[:3], v), np.einsum("aow,w,bpw->aobp", j, v, j[:3])
        )


def test_curvature_of_a_wide_irregular_network(key):
    net = gffn.from_edges(window_edges(30, 40, 14, 70), key=key)
    xs = normal(0, 4, net.in_size)
    j = gffn.jacobian(net, xs)
    assert j.shape[2] > 512
    assert_close(gffn.gauss_newton(net, xs), np.einsum("bov,bow->vw", j, j))
    assert_close(gffn.gradient_norms(net, xs), np.linalg.norm(j, axis=(1, 2)))


def test_results_too_large_are_refused(key, monkeypatch):
    monkeypatch.setattr(_memory, "_capacity", lambda: 2**30)
    net, xs = gffn.mlp([100, 1000, 50], key=key), np.zeros((3000, 100))
    for function, alternative in [
        (gffn.jacobian, "gauss_newton"),
        (gffn.gauss_newton, "gauss_newton_product"),
        (gffn.ntk, "fewer examples"),
        (gffn.sensitivities, "fewer examples"),
    ]:
        with pytest.raises(MemoryError, match=f"GiB.*{alternative}"):
            function(net, xs)
