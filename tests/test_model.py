"""The paper's properties and theorems, and nesting, sharing, ties, freezing and dropout.

Property 1 is in `test_graph.py`.
"""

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


class Paper:
    """A network as the paper has them, and all its Jacobians at one point.

    Each input feeds one node. Rows run over the units of all nodes.
    """

    def __init__(self):
        self.sources = {
            "p": ["x1"],
            "q": ["x2"],
            "r": ["q", "p"],
            "s": ["r", "p"],
            "t": ["r"],
        }
        neurons = [
            Perceptron(2),
            gffn.RBF(1),
            Perceptron(2),
            Perceptron(1),
            gffn.RBF(2),
        ]
        pairs = zip(neurons, self.sources.values(), strict=True)
        nodes = dict(zip(self.sources, pairs, strict=True))
        self.net = net = perturbed(Network({"x1": 2, "x2": 1}, nodes, key=KEY))
        self.x, self.w = normal(0, 3), np.asarray(net.flat_params())
        self.oracle, self.every = Oracle(net), net.with_outputs(net.nodes)
        self.rows = self._slices({name: net.shape(name)[0] for name in net.nodes})
        counts = np.diff([*self.oracle.starts.values(), len(self.w)])
        self.columns = self._slices(dict(zip(net.nodes, counts, strict=True)))
        self.inputs = {"p": slice(0, 2), "q": slice(2, 3)}
        self.values = by_numpy(self.oracle.values)(self.w, self.x)

        def outputs(w, x):
            return self.every.with_flat_params(w)(x)

        def both(w, x):
            return [mode(outputs, (0, 1))(w, x) for mode in (jax.jacfwd, jax.jacrev)]

        self.direct, self.backprop = jax.device_get(jax.jit(both)(self.w, self.x))
        self.local = by_numpy(self._local)(self.w, self.values)
        found = gffn.sensitivities(self.every, self.x)
        self.A = {name: np.asarray(found[name]) for name in net.nodes}

    @staticmethod
    def _slices(sizes):
        ends = np.cumsum([*sizes.values()])
        return {
            n: slice(end - sizes[n], end) for n, end in zip(sizes, ends, strict=True)
        }

    def _local(self, w, values):
        """For each node dN_w, and dN_i by predecessor, from the oracle of it alone."""
        found = {}
        for name, (neuron, sources) in self.net.unpack().items():
            shapes = {source: self.net.shape(source) for source in sources}
            alone = Oracle(Network(shapes, {name: (neuron, sources)}))

            def value(w, inputs, alone=alone):
                return alone(w, jnp.concatenate(inputs))

            by_w, by_inputs = jax.jacfwd(value, (0, 1))(
                w[self.columns[name]], [values[source] for source in sources]
            )
            found[name] = by_w, dict(zip(sources, by_inputs, strict=True))
        return found

    def successors(self, name):
        return [node for node, sources in self.sources.items() if name in sources]

    def closure(self, name):
        """P*(name)."""
        return {name}.union(*map(self.closure, self.sources.get(name, [])))


@pytest.fixture(scope="module")
def paper():
    return Paper()


def test_property_2_a_node_depends_only_on_its_ancestors(paper):
    for by_w, by_x in (paper.direct, paper.backprop):
        for node, rows in paper.rows.items():
            for other, columns in paper.columns.items():
                assert by_w[rows, columns].any() == (other in paper.closure(node))
            for other, columns in paper.inputs.items():
                assert by_x[rows, columns].any() == (other in paper.closure(node))


@pytest.fixture(scope="module")
def freed(paper):
    """With node q freed: the outputs, and their Jacobians by w and by (x, f)."""
    net = gffn.free(paper.every, "q")
    assert net.inputs == ("x1", "x2", "q")
    assert same(net.flat_params(), paper.w)

    @jax.jit
    def at(f):
        def outputs(w, x):
            return net.with_flat_params(w)(x)

        x = jnp.append(paper.x, f)
        return outputs(paper.w, x), *jax.jacrev(outputs, (0, 1))(paper.w, x)

    return lambda f: jax.device_get(at(f))


def test_property_3_freeing_changes_only_descendants(paper, freed):
    ordinary = np.concatenate([paper.values[name] for name in paper.rows])
    y, _, by_x = freed(paper.values["q"])
    assert_close(y, ordinary)
    assert_close(by_x[:, 3:], paper.A["q"])
    moved = freed(paper.values["q"] + 1)[0] - ordinary
    for node, rows in paper.rows.items():
        assert (np.abs(moved[rows]) > 1e-12).all() == ("q" in paper.closure(node))
    assert_close(moved[paper.rows["q"]], np.ones(1))


def test_property_4_a_freed_nodes_parameters_do_nothing(paper, freed):
    by_w = freed(np.ones(1))[1]
    assert not by_w[:, paper.columns["q"]].any()
    assert by_w[:, paper.columns["r"]].any()


def test_property_5_a_freed_nodes_input_does_nothing(paper, freed):
    by_x = freed(np.ones(1))[2]
    assert not by_x[:, paper.inputs["q"]].any()
    assert by_x[:, paper.inputs["p"]].any()


def test_theorem_1_the_direct_method(paper):
    actual = np.hstack(paper.direct)
    known = dict(
        zip(["x1", "x2"], np.split(np.eye(len(actual.T))[-3:], [2]), strict=True)
    )
    for node, (by_w, by_source) in paper.local.items():
        known[node] = sum(by_source[source] @ known[source] for source in by_source)
        known[node][:, paper.columns[node]] = by_w
        assert_close(actual[paper.rows[node]], known[node])


def test_theorem_2_derivatives_by_parameters(paper):
    for node, (by_w, _) in paper.local.items():
        assert_close(paper.backprop[0][:, paper.columns[node]], paper.A[node] @ by_w)
    assert_close(gffn.jacobian(paper.every, paper.x), paper.backprop[0])


def test_theorem_3_derivatives_by_inputs(paper):
    for node, columns in paper.inputs.items():
        (by_input,) = paper.local[node][1].values()
        assert_close(paper.backprop[1][:, columns], paper.A[node] @ by_input)


def test_theorem_4_back_propagation(paper):
    for node, rows in paper.rows.items():
        expected = np.eye(len(paper.A[node]))[:, rows]  # (22), and else (23) and (24)
        for successor in paper.successors(node):
            expected = expected + paper.A[successor] @ paper.local[successor][1][node]
        assert_close(paper.A[node], expected)


def test_theorem_5_an_output_function_takes_one_sweep(paper):
    def function(y):
        return jnp.stack([y[0] * y[1], y[2] ** 2])

    s, t = paper.values["s"], paper.values["t"]
    outer = np.array([[t[0], s[0], 0], [0, 0, 2 * t[1]]])
    found = gffn.sensitivities(paper.net, paper.x, output_fn=function)
    by_w = np.asarray(gffn.jacobian(paper.net, paper.x, output_fn=function))
    expected = {"s": outer[:, :1], "t": outer[:, 1:]}
    for node in "rqp":
        terms = (expected[j] @ paper.local[j][1][node] for j in paper.successors(node))
        expected[node] = sum(terms)
    for node, sensitivity in expected.items():
        assert_close(found[node], sensitivity)
        assert_close(by_w[:, paper.columns[node]], sensitivity @ paper.local[node][0])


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
