"""Nesting, sharing functions, ties, freezing and dropout."""

import math

import equinox as eqx
import jax
import jax.numpy as jnp
import networkx as nx
import numpy as np
import optax
import pytest

import gffn
from gffn import Network, Perceptron

from .graphs import normal, perturbed
from .interpreter import by_numpy
from .oracle import Oracle, assert_close
from .test_network import linear, same

KEY = jax.random.key(0)


def value_and_gradient(net, xs, w=None):
    def total(w):
        y = net.with_flat_params(w)(xs)
        return jnp.sin(y).sum(), y

    w = net.flat_params() if w is None else w
    return jax.device_get(jax.jit(jax.grad(total, has_aux=True))(w)[::-1])


def test_examples_4_and_5_agree_from_one_flat_vector():
    transfers = [["tanh", "relu", "sine"], ["logistic", "identity"]]
    layers, units, before = {}, {}, ["x"]
    for depth, own in enumerate(transfers):
        layers[depth] = Perceptron(len(own), own), [depth - 1 if depth else "x"]
        new = {f"{depth}.{i}": (Perceptron(1, t), before) for i, t in enumerate(own)}
        units, before = units | new, [*new]
    w, xs = normal(0, 17), normal(1, 4, 2)
    by_layer, by_unit = (
        value_and_gradient(Network({"x": 2}, nodes, key=KEY), xs, w)
        for nodes in (layers, units)
    )
    assert_close(by_layer, by_unit)
    z = np.c_[xs, np.ones(4)] @ w[:9].reshape(3, 3).T
    h = np.c_[np.tanh(z[:, 0]), np.maximum(z[:, 1], 0), np.sin(z[:, 2]), np.ones(4)]
    assert_close(by_unit[0], np.c_[1 / (1 + np.exp(-h @ w[9:13])), h @ w[13:]])


def test_definition_11_sharing_functions():
    net = Network({"a": 1, "b": 2}, {"y": (linear([[1, 10, 100]]), ["a", "b"])})
    layer = eqx.tree_at(
        lambda m: m.weight,
        eqx.nn.Linear(1, 3, use_bias=False, key=KEY),
        np.array([[1.0], [2.0], [3.0]]),
    )
    shared = gffn.share(net.freeze(fields="bias"), layer, 1, "t")
    assert (shared.inputs, shared.outputs) == (("t",), ("y",))
    assert shared.node_outputs({"t": 2.0})["b"].tolist() == [4, 6]
    y, pullback = gffn.vjp(shared, np.array([2.0]))
    net_bar, t_bar = pullback(np.ones(1))
    assert (y.item(), t_bar.item()) == (642, 321)
    assert net_bar.flat_params().tolist() == [2, 20, 200, 2, 4, 6]
    with pytest.raises(ValueError, match="gives 1 values, but the network takes 3"):
        gffn.share(net, jnp.sin, 1)


def test_a_nested_network_brings_its_ties_and_frozen_values():
    nodes = {"u": (linear([[2]], [1]), ["x"]), "v": (linear([[0]]), ["u"])}
    inner = Network({"x": 1}, nodes, ["v", "u"]).tie(["u", "v"]).freeze(fields="bias")
    middle = Network({"x": 1}, {"n": (inner, ["x"]), "m": (gffn.Select(0), ["n"])})
    outer = Network({"x": 1}, {"a": (middle, ["x"]), "b": (inner, ["a"])})
    assert same(outer.neuron("a").neuron("n"), inner)
    assert outer.flat_params().tolist() == [2, 2]
    # With weights p and q: a = p (p x + 1) + 1, u = q a + 1 and v = q u + 1.
    y, pullback = gffn.vjp(outer, np.ones(1))
    assert y.tolist() == [31, 15]
    assert pullback(np.array([1, 0]))[0].flat_params().tolist() == [4 * 5, 15 + 2 * 7]
    assert len(outer.tie(["a", "a"]).unfreeze("b").flat_params()) == 3


def test_ties_add_up_their_gradients():
    nodes = {
        "a": (Perceptron(2, "sine"), ["x"]),
        "b": (Perceptron(2, "tanh"), ["a"]),
        "c": (Perceptron(2, reduction="product"), ["b"]),
    }
    loose, xs = perturbed(Network({"x": 2}, nodes, key=KEY)), normal(0, 3, 2)
    tied = loose.tie(["c", "b"], ["b", "a"])
    w = np.asarray(loose.flat_params())[12:]
    assert same(tied.flat_params(), w)
    y, gradient = value_and_gradient(loose, xs, np.tile(w, 3))
    assert_close(value_and_gradient(tied, xs), (y, gradient.reshape(3, 6).sum(0)))


def test_edges_tie_entry_by_entry():
    nodes = {
        "p": (linear([[1, 2, 3], [4, 5, 6]]), ["v", "s"]),
        "q": (Perceptron(2, reduction="max", weight=np.zeros((2, 3))), ["s", "v"]),
    }
    net = Network({"v": 2, "s": 1}, nodes, key=KEY)
    tied = net.tie_edges([("v", "p"), ("v", "q")])
    assert tied.neuron("q").weight.tolist() == [[0, 1, 2], [0, 4, 5]]
    assert len(tied.flat_params()) == 16 - 4
    assert len(tied.freeze(edges=[("v", "q")]).flat_params()) == 16 - 8
    with pytest.raises(ValueError, match=r"edge \('s', 'q'\) to \('v', 'p'\)"):
        net.tie_edges([("v", "p"), ("s", "q")])


@pytest.fixture
def mlp():
    return perturbed(gffn.mlp([2, 3, 3, 1], key=KEY))


def test_masks_pick_by_node_field_and_trainability(mlp):
    net = mlp.separate("h2").freeze("y")

    def count(*nodes, **options):
        mask = net.mask(*nodes, **options)
        return sum(leaf.size for leaf in jax.tree.leaves(eqx.filter(net, mask)))

    assert [count(), count(trainable=False), count(trainable=None)] == [21, 4, 25]
    assert [count("h2"), count("h1", fields="bias"), count(fields="weight")] == [
        12,
        3,
        15,
    ]
    assert same(net.unfreeze().flat_params(), mlp.flat_params())
    assert same(mlp.freeze("y").unfreeze(), mlp)
    with pytest.raises(ValueError, match="separate"):
        mlp.mask("h2")


def test_frozen_values_keep_their_bits_under_weight_decay(mlp):
    net, xs = mlp.freeze("h1").freeze(edges=[("h2", "y")]), normal(0, 8, 2)
    decay = optax.adamw(0.1, weight_decay=0.5)

    def trained(optimizer, params, rest):
        def step(carry, _):
            params, state = carry
            grads = jax.grad(lambda p: eqx.combine(p, rest)(xs).var())(params)
            updates, state = optimizer.update(grads, state, params)
            return (optax.apply_updates(params, updates), state), None

        start = params, optimizer.init(params)
        return eqx.combine(jax.lax.scan(step, start, length=3)[0][0], rest)

    partitioned = trained(decay, *eqx.partition(net, net.mask()))
    masked = trained(optax.masked(decay, net.mask()), *eqx.partition(net, True))
    assert_close(partitioned, masked)
    for result in (partitioned, masked):
        assert same(result.neuron("h1"), mlp.neuron("h1"))
        assert same(result.neuron("y").weight, mlp.neuron("y").weight)
        assert (np.asarray(result.flat_params()) != np.asarray(net.flat_params())).all()


def test_dropout_zeroes_units_at_their_rates_and_only_with_a_key():
    nodes = {"h": (linear(np.ones((2, 1))), ["x"]), "y": (linear([[1, 10]]), ["h"])}
    net, xs = Network({"x": 1}, nodes).with_dropout(0.75), np.ones((4000, 1))
    assert set(np.ravel(net(xs))) == {11}
    y, pullback = gffn.vjp(net, xs, key=KEY)
    outcomes, counts = np.unique(y, return_counts=True)
    assert outcomes.tolist() == [0, 4, 40, 44]
    assert_close(counts / 4000, np.array([9, 3, 3, 1]) / 16, 0.02)
    assert same(pullback(xs)[1], y)  # each example is linear in x, with its own mask


def test_dropout_of_a_nested_network_stays_inside_it():
    nodes = {"u": (gffn.Add(), ["x"]), "v": (gffn.Add(), ["u"])}
    inner = Network({"x": 1}, nodes, ["u", "v"]).with_dropout({"x": 0.5})
    outer = Network({"x": 1}, {"n": (inner, ["x"])}, ["x", "n"]).with_dropout(
        {"n": 0.5}
    )
    rows = {*map(tuple, outer(np.ones((200, 1)), key=KEY).tolist())}
    assert rows == {(1, 0, 0), (1, 4, 0), (1, 0, 4), (1, 4, 4)}


def test_a_randomly_wired_graph_of_convolutions():
    class Cell(eqx.Module):
        conv: eqx.nn.Conv2d
        dropout: eqx.nn.Dropout

        def __call__(self, *images):
            return self.dropout(jnp.tanh(self.conv(sum(images))))

    def cell(key):
        conv = eqx.nn.Conv2d(2, 2, 3, padding=1, key=key)
        return Cell(conv, eqx.nn.Dropout(inference=True))

    edges = sorted(
        map(sorted, nx.connected_watts_strogatz_graph(5, 2, 0.5, seed=3).edges)
    )
    edges = [
        (0, node) for node in range(1, 5) if node not in dict(map(reversed, edges))
    ] + edges
    net = gffn.from_edges(
        edges, {0: (2, 4, 4)}, neuron=cell, output_neuron=cell, key=KEY
    )
    assert len(net.flat_params()) == 4 * (2 * 2 * 9 + 2)
    xs, oracle = normal(0, 3, math.prod((2, 4, 4))), Oracle(net)

    def total(w):
        y = oracle.batch(w, xs)
        return jnp.sin(y).sum(), y

    expected = by_numpy(jax.grad(total, has_aux=True))(net.flat_params())[::-1]
    assert_close(value_and_gradient(net, xs.reshape(3, 2, 4, 4)), expected)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda net: net.tie("h1", "h2"), "lists of nodes"),
        (lambda net: net.tie(["h1", "h2"]), "Cannot tie 'h2' to 'h1'"),
        (lambda net: net.freeze("x"), "these are inputs"),
        (lambda net: net.freeze(fields="centre"), "no.* field 'centre'.* 'weight'"),
        (lambda net: net.freeze(edges=[("x", "y")]), "no such edges"),
        (
            lambda net: net.with_neuron("y", gffn.Add()).freeze(edges=[("h2", "y")]),
            "single",
        ),
        (lambda net: net.with_dropout(1), "below 1"),
        (lambda net: net.with_dropout({"h3": 0.5}), "named 'h3'"),
        (lambda net: gffn.free(net, ["h1"]), "string or an integer"),
        (lambda net: gffn.share(net, jnp.sin, 2, "x"), "already has the name"),
    ],
)
def test_bad_arguments(mlp, change, message):
    with pytest.raises((ValueError, TypeError), match=f"(?i){message}"):
        change(mlp)
