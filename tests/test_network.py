"""Building a network, its parameters, and how it behaves as a Python and JAX object."""

import copy
import dataclasses
import gc
import os
import pickle
import subprocess
import sys
import tracemalloc
import weakref

import equinox as eqx
import jax
import jax.numpy as jnp
import networkx as nx
import numpy as np
import pandas as pd
import pytest

import gffn
from gffn import Network, Perceptron
from gffn.graph import LIMITS

from .graphs import normal, random_network
from .oracle import assert_close


def linear(weight, bias=None):
    weight = np.array(weight, float)
    bias = np.zeros(len(weight)) if bias is None else np.array(bias, float)
    return Perceptron(len(weight), "identity", weight=weight, bias=bias)


def same(one, other):
    """Whether two trees have one structure and the same bits."""
    return bool(eqx.tree_equal(*jax.tree.map(_bits, (one, other))))


def _bits(leaf):
    return np.asarray(leaf).tobytes() if eqx.is_array(leaf) else leaf


@pytest.fixture
def small():
    nodes = {
        "y": (linear([[1, 2, 3]], [4]), ["h", "b"]),
        "h": (linear([[5, 6], [8, 9]], [7, 10]), ["b", "a"]),
    }
    return Network({"a": 1, "b": 1}, nodes)


def test_the_flat_vector_goes_by_node_unit_and_predecessor(small):
    assert (small.inputs, small.nodes, small.outputs) == (
        ("a", "b"),
        ("y", "h"),
        ("y",),
    )
    assert small.flat_params().tolist() == [*range(1, 11)]
    # h = (5 b + 6 a + 7, 8 b + 9 a + 10) = (63, 99)
    assert small(np.array([1, 10])).tolist() == [63 + 2 * 99 + 3 * 10 + 4]
    moved = small.with_flat_params(-np.arange(10))
    assert moved.neuron("h").weight.tolist() == [[-4, -5], [-7, -8]]
    with pytest.raises(ValueError, match=r"10 trainable parameters.*\(9,\)"):
        small.with_flat_params(np.zeros(9))


@pytest.mark.parametrize("seed", range(2))
def test_unpack_and_neuron_round_trip(seed):
    net = random_network(seed, 10, "all")
    nodes = net.unpack()
    assert same(Network({n: net.shape(n) for n in net.inputs}, nodes, net.outputs), net)
    blank = net.with_flat_params(np.zeros(len(net.flat_params())))
    for name, (neuron, _) in nodes.items():
        assert same(net.neuron(name), neuron)
        blank = blank.with_neuron(name, neuron)
    assert same(blank, net)


def test_reading_and_writing_parameters_under_jit_and_grad(small):
    net = small.freeze(edges=[("b", "y")])

    def total(w, weight):
        own = net.with_flat_params(w)
        own = own.with_neuron(
            "h", eqx.tree_at(lambda n: n.weight, own.neuron("h"), weight)
        )
        return own.flat_params() @ np.arange(9.0) + own.neuron("y").weight.sum()

    value, (by_w, by_weight) = jax.jit(jax.value_and_grad(total, (0, 1)))(
        np.ones(9), np.ones((2, 2))
    )
    assert value == 36 + 1 + 1 + 3
    assert by_w.tolist() == [1, 2, 2, 0, 0, 5, 0, 0, 8]
    assert by_weight.tolist() == [[3, 4], [6, 7]]


def test_a_neuron_keeps_the_fields_that_it_carries(key):
    centre = normal(0, 3, 2)
    nodes = {"a": (gffn.RBF(3, centre=centre), ["x"]), "b": (gffn.RBF(3), ["x"])}
    net = Network({"x": 2}, nodes, key=key)
    assert same(net.neuron("a").centre, centre)
    assert not np.isin(net.neuron("b").centre, centre).any()


def test_building_under_jit_and_vmap_gives_the_same_network(key):
    def build(key):
        nodes = {
            "a": (Perceptron(2, "logistic"), ["x"]),
            "b": (Perceptron(1, "relu", bias=np.ones(1)), ["a"]),
            "c": (gffn.Quadratic(1), ["b"]),
            "d": (gffn.RBF(1), ["c"]),
        }
        net = Network({"x": 2}, nodes, key=key).freeze("a")
        return net.add_node("e", Perceptron(), ["a"], ["b"], key=key)

    keys = jax.random.split(key)
    ensemble = jax.jit(jax.vmap(build))(keys)
    assert_close(
        jax.tree.map(lambda leaf: np.asarray(leaf)[1], ensemble), build(keys[1])
    )
    with pytest.raises(ValueError, match=r"ensemble under `jax\.vmap`"):
        ensemble(np.ones(2))


EDGES = [("h", "y", 1.0), ("b", "h", 2.0), ("a", "y", 3.0), ("a", "h", 4.0)]


def networkx_graph():
    graph = nx.DiGraph()
    graph.add_weighted_edges_from(EDGES)
    return graph


@pytest.mark.parametrize(
    "edges",
    [
        EDGES,
        networkx_graph(),
        pd.DataFrame(EDGES, columns=["source", "target", "weight"]).iloc[:, ::-1],
        pd.DataFrame(EDGES, columns=[" Child", "PARENT", "Weight"]),
    ],
    ids=["list", "networkx", "frame", "ontology"],
)
def test_from_edges_keeps_the_order_of_mention(key, edges):
    net = gffn.from_edges(edges, key=key)
    assert (net.inputs, net.nodes, net.outputs) == (("b", "a"), ("h", "y"), ("y",))
    assert net.flat_params().tolist() == [2, 4, 0, 1, 3, 0]
    assert net.edges().values.tolist() == [[*EDGES[i]] for i in (1, 3, 0, 2)]


def test_from_edges_with_an_array_and_given_ends(key):
    edges = np.array([[9, 5], [2, 5], [5, 0], [2, 0]])
    net = gffn.from_edges(edges, {2: 3, 7: 1, 9: 1}, [5, 0], key=key)
    assert (net.inputs, net.nodes, net.outputs) == ((2, 7, 9), (5, 0), (5, 0))
    assert net.neuron(5).weight.shape == (1, 4)
    assert net.neuron(5).transfer.name == "identity"


def test_from_edges_takes_dicts_and_factories(key):
    edges = [("x", "a"), ("x", "b"), ("x", "c"), ("a", "y"), ("b", "y"), ("one", "y")]

    def layer(key):
        return eqx.nn.Linear(1, 2, key=key)

    neurons = {"a": layer, "b": layer, "c": gffn.RBF(3), "one": Perceptron()}
    net = gffn.from_edges(edges, "x", neuron=neurons, key=key)
    assert not np.isin(
        net.neuron("a").module.weight, net.neuron("b").module.weight
    ).any()
    assert (net.shape("c"), net.graph.predecessors("one")) == ((3,), ())
    assert net.neuron("y").weight.shape == (1, 5)


def test_names_that_look_alike_stay_apart():
    nodes = {"": (linear([[1, 10]]), [1, "1"]), 0: (linear([[2]]), [""])}
    net = Network({"1": 1, 1: 1}, nodes)
    values = net.node_outputs({1: 3.0, "1": 5.0})
    assert {name: v.item() for name, v in values.items()} == {
        "1": 5,
        1: 3,
        "": 53,
        0: 106,
    }
    assert net.edges()[["source", "target"]].values.tolist() == [
        [1, ""],
        ["1", ""],
        ["", 0],
    ]
    assert len(net.freeze("").flat_params()) == 2
    assert len(net.freeze(0).flat_params()) == 3


def test_edges_between_vectors_and_into_other_kinds():
    nodes = {"h": (linear([[3, 0], [0, -4]]), ["x"]), "y": (gffn.Softmax(), ["h"])}
    np.testing.assert_equal(Network({"x": 2}, nodes).edges().weight.values, [5, np.nan])


@pytest.mark.parametrize(
    "derive",
    [
        lambda net: net.with_flat_params(net.flat_params() + 1),
        lambda net: net.freeze("h1"),
        lambda net: net.with_dropout(0.5),
        copy.copy,
        copy.deepcopy,
        lambda net: pickle.loads(pickle.dumps(net)),
    ],
)
@pytest.mark.usefixtures("small_heap")
def test_a_derived_network_is_immutable_and_is_freed(key, derive):
    net = derive(gffn.mlp([2, 3, 1], key=key))
    net(np.ones(2))
    with pytest.raises(dataclasses.FrozenInstanceError):
        net.params = {}
    reference = weakref.ref(net)
    del net
    gc.collect()
    assert reference() is None


@pytest.mark.usefixtures("small_heap")
def test_copies_leave_no_module_behind(key):
    def n_modules():
        gc.collect()
        return sum(issubclass(type(value), eqx.Module) for value in gc.get_objects())

    net, xs = gffn.mlp([2, 1], key=key), np.eye(5, 2)
    originals = net, gffn.RBF(2), gffn.uncertainty(net, xs, np.arange(5.0))
    before = n_modules()
    copies = copy.deepcopy(originals), pickle.loads(pickle.dumps(originals))
    assert n_modules() > before
    del copies
    assert n_modules() <= before


def test_a_network_pickles_into_another_process(tmp_path, key):
    inner = gffn.mlp([2, 2, 1], "gelu", key=key).freeze("h1")
    nodes = {"a": (gffn.RBF(2), ["x"]), "b": (inner, ["a"]), "c": (gffn.RBF(2), ["x"])}
    net = Network({"x": 2}, nodes, key=key).tie(["a", "c"]).with_dropout(0.1)
    assert same(copy.deepcopy(net), net)
    assert same(pickle.loads(pickle.dumps(net)), net)
    (tmp_path / "net").write_bytes(pickle.dumps(net))
    # Strings hash differently there. A new RBF must still count as the same kind.
    script = (
        "import jax, pickle, sys, gffn; jax.config.update('jax_enable_x64', True);"
        "net = pickle.load(open(sys.argv[1], 'rb'));"
        "print(len(net.with_neuron('c', gffn.RBF(2)).flat_params()))"
    )
    command = [sys.executable, "-c", script, tmp_path / "net"]
    printed = subprocess.check_output(command, env=os.environ | {"PYTHONHASHSEED": "1"})
    assert int(printed) == 6 + 3


def test_display_needs_no_values(small):
    expected = "Network(2 inputs, 2 nodes, 1 output, 4 edges, 2 layers, 10 parameters)"
    shown = []
    jax.eval_shape(lambda net: shown.extend([repr(net), net.summary()]), small)
    hollow = eqx.filter(small, False)
    assert shown[0] == repr(hollow) == repr(small.mask()) == expected
    assert shown[1] == hollow.summary()
    assert "2 Perceptron" in shown[1]
    assert "reach no output: 2 neurons" in gffn.free(small, "y").summary()
    with pytest.raises(ValueError, match=r"eqx\.combine"):
        hollow(np.ones(2))


def test_bfloat16_stores_in_half_and_sums_in_single_precision(key):
    nodes = {"y": (linear(np.ones((1, 1001))), ["x"])}
    net = Network({"x": 1001}, nodes, dtype=jnp.bfloat16)
    net = net.add_node("h", gffn.RBF(), ["x"], ["y"], key=key).freeze("h").prune(0.5)
    assert {leaf.dtype for leaf in jax.tree.leaves(net)} == {np.dtype(jnp.bfloat16)}
    y = net(np.ones(1001, jnp.bfloat16))
    assert (y.dtype, float(y[0])) == (jnp.bfloat16, 1000)  # the nearest to 1,001
    assert net.edges().weight[0] == pytest.approx(1001**0.5)


def test_float64_needs_x64(float32, key):
    assert gffn.mlp([1, 1], key=key).dtype == np.float32
    with pytest.raises(ValueError, match="64-bit mode"):
        gffn.mlp([1, 1], dtype=np.float64, key=key)


def one(neuron, *sizes):
    return Network(dict(enumerate(sizes)), {"n": (neuron, [*range(len(sizes))])})


@pytest.mark.parametrize(
    ("build", "what"),
    [
        (lambda: one(gffn.Add(), 10**11), "units"),
        (lambda: one(Perceptron(), (10**200, 10**200)), "units"),
        (lambda: one(Perceptron(10**12), 1), "units"),
        (lambda: one(gffn.Add(), (10**6, 1), (1, 10**6)), "units"),
        (lambda: one(gffn.Multiply(), (10**6, 1), (1, 10**6)), "units"),
        (lambda: one(Perceptron(10**6), 10**6), "parameters"),
        (lambda: one(gffn.Quadratic(), 10**6), "parameters"),
        (lambda: one(gffn.RotatedWavelet(), 10**6), "parameters"),
        (lambda: one(gffn.HyperBF(10**6), 1000), "parameters"),
    ],
)
def test_absurd_sizes_are_refused_before_memory_is_taken(build, what):
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match=f"{what}; gffn's limit is"):
            build()
        assert tracemalloc.get_traced_memory()[1] < 2**25
    finally:
        tracemalloc.stop()


def test_limits_on_nodes_and_edges_count_nested_networks(monkeypatch, small):
    monkeypatch.setitem(LIMITS, "nodes", 10)
    with pytest.raises(ValueError, match="11 nodes"):
        Network({"x": 2}, {"a": (small, ["x"]), "b": (small, ["x"])})
    monkeypatch.setitem(LIMITS, "edges", 4)
    with pytest.raises(ValueError, match="5 edges"):
        small.add_edges([("a", "y")])


def test_nesting_has_a_limit():
    net = one(linear([[2]]), 1)
    for _ in range(LIMITS["levels of nesting"]):
        net = one(net, 1)
    assert net(np.ones(1)).tolist() == [2]
    with pytest.raises(ValueError, match="33 levels of nesting"):
        one(net, 1)


@dataclasses.dataclass
class Unhashable:
    def __call__(self, x):
        return x


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Network(["x"], {}), "must be dicts"),
        (lambda: Network({"x": 1}, {}), "at least one node"),
        (lambda: Network({"x": 1}, {"y": Perceptron()}), "must be a pair"),
        (lambda: Network({"x": 1}, {"y": (gffn.Add(), "x")}), "list of names"),
        (lambda: Network({"x": 1}, {"y": (gffn.Add(), {"x"})}), "not a set"),
        (lambda: Network({"x": 1}, {"y": (gffn.Add(), ["z"])}), "'y' reads 'z'"),
        (lambda: Network({1: 1}, {"y": (gffn.Add(), [True])}), "string or an integer"),
        (lambda: Network({"x": 1}, {"x": (gffn.Add(), [])}), "more than one input"),
        (lambda: one(gffn.Add(), 0), "positive size"),
        (lambda: one(gffn.Add(), 2.0), "positive size"),
        (lambda: one(jnp.tanh, 1), "Wrap a function"),
        (lambda: one(Perceptron(), 1), "'n' has parameters to initialise"),
        (lambda: gffn.mlp([1, 1], key=0), "pass a `key`"),
        (lambda: gffn.mlp([1], key=0), "an input and an output size"),
        (lambda: gffn.mlp([1, 1], dtype=int, key=0), "floating-point"),
        (lambda: one(linear([[1, 2]]), 3), r"'n'.*`weight` has shape \(1, 2\)"),
        (lambda: one(Perceptron(weight=np.ones((1, 1)) * 1j), 1), "must be real"),
        (lambda: one(Perceptron(3, ["tanh"]), 1), "1 transfer functions for 3"),
        (lambda: one(Perceptron(3, jnp.sum), 1), "it must keep it"),
        (lambda: one(gffn.Add(), 2, 3), "'n'.*do not broadcast"),
        (lambda: one(gffn.Select(2), 2), "index 2 of only 2"),
        (lambda: one(one(gffn.Add(), 2), 3), "network with 2 inputs.*give 3"),
        (lambda: one(eqx.nn.Dropout(), 2), "'n'.*`Dropout` layer"),
        (lambda: one(gffn.AutodiffNeuron(lambda x: (x, x)), 2), "one real array"),
        (lambda: one(gffn.AutodiffNeuron(lambda x: 1j * x), 2), "one real array"),
        (lambda: one(gffn.AutodiffNeuron(Unhashable()), 2), "'n'.*hashable"),
        (lambda: gffn.from_edges([]), "empty"),
        (lambda: gffn.from_edges("edges.csv"), "read_edges"),
        (lambda: gffn.from_edges(["ab", "bc"]), "one is 'ab'"),
        (lambda: gffn.from_edges([{"source": 1, "target": 2}]), "one is {"),
        (lambda: gffn.from_edges({("a", "b"): 0.5}), "got a dict"),
        (lambda: gffn.from_edges({("a", "b")}), "not a set"),
        (lambda: gffn.from_edges([(1, 2), (2, 3, 0.5)]), "all .* pairs or all"),
        (lambda: gffn.from_edges([(1, 2.0)]), "string or an integer"),
        (lambda: gffn.from_edges([(1, 2, "heavy")]), "must be numbers"),
        (lambda: gffn.from_edges([(1, 2, np.inf)]), "infinite"),
        (lambda: gffn.from_edges(np.zeros((3, 3), int)), r"shape \(E, 2\)"),
        (lambda: gffn.from_edges(nx.path_graph(3)), "undirected"),
        (lambda: gffn.from_edges(pd.DataFrame([[1, 2], [2, None]])), "rows lack.*: 1"),
        (lambda: gffn.from_edges(pd.DataFrame({"a": [1], "weight": [2]})), "`source`"),
        (lambda: gffn.from_edges(EDGES, ["a"]), "No edge leads to 'b', but `inputs`"),
        (lambda: gffn.from_edges(EDGES, ["z"]), "None of the inputs"),
        (lambda: gffn.from_edges(EDGES, {"a", "b"}), "not a set"),
        (lambda: gffn.from_edges(EDGES, neuron={"a": Perceptron()}), "inputs: 'a'"),
        (lambda: gffn.from_edges(EDGES, neuron=gffn.RBF()), "'h' come with weights"),
        (lambda: gffn.from_edges(EDGES, neuron=lambda key: 0), "needs a `key`"),
    ],
)
def test_bad_declarations(build, message):
    with pytest.raises((ValueError, TypeError), match=message):
        build()
