import io

import jax
import networkx as nx
import numpy as np
import pytest

import gffn

from .graphs import Gate, Leaky, random_network
from .test_neat import small
from .test_save import assert_same, with_sharing


def through_graphml(graph):
    buffer = io.BytesIO()
    nx.write_graphml(graph, buffer)
    return nx.parse_graphml(buffer.getvalue())


@pytest.fixture
def net(key):
    edges = [("a", "h", 0.5), ("b", "h", -1.0), ("h", "y", 2.0), ("a", "y", 3.0)]
    hidden = gffn.Perceptron(1, "relu", bias=np.array([0.25]))
    return gffn.from_edges(edges, neuron=hidden, key=key)


def test_weights_biases_and_kinds_are_attributes(net):
    graph = gffn.to_networkx(net)
    assert nx.get_edge_attributes(graph, "weight") == {
        ("a", "h"): 0.5,
        ("b", "h"): -1.0,
        ("h", "y"): 2.0,
        ("a", "y"): 3.0,
    }
    assert graph.nodes["a"] == {"kind": "input", "size": 1}
    assert graph.nodes["h"] == {
        "kind": "Perceptron",
        "size": 1,
        "transfer": "relu",
        "reduction": "sum",
        "bias": 0.25,
    }


def test_changed_attributes_change_the_network(net):
    graph = through_graphml(gffn.to_networkx(net))
    graph.nodes["h"].update(transfer="sine", bias=1.0)
    graph.remove_edge("b", "h")
    graph.add_edge("b", "y", weight=-4)
    changed = gffn.from_networkx(graph)
    assert changed.graph.predecessors("y") == ("h", "a", "b")
    np.testing.assert_allclose(changed(np.array([2.0, 5.0])), 2 * np.sin(2) + 6 - 20)


@pytest.mark.parametrize("seed", range(4))
def test_any_network_survives_graphml(seed):
    net = with_sharing(random_network(seed, 8, "all" if seed else "perceptrons"), seed)
    graph = through_graphml(gffn.to_networkx(net))
    assert_same(gffn.from_networkx(graph, [Gate, Leaky]), net)


def test_a_genome_keeps_its_integer_names_frozen_responses_and_dtype():
    net = gffn.read_neat(small(), dtype=np.float32)
    graph = through_graphml(gffn.to_networkx(net))
    assert (graph.nodes["5"]["response"], graph.nodes["5"]["reduction"]) == (0.5, "max")
    assert_same(gffn.from_networkx(graph), net)


def test_a_bare_graph_gets_the_defaults(key):
    graph = nx.DiGraph([("h", "y"), ("x", "h")])
    graph.nodes["y"]["bias"] = 7
    net = gffn.from_networkx(graph, key=key)
    assert (net.inputs, net.outputs) == (("x",), ("y",))
    assert [net.neuron(name).transfer.name for name in "hy"] == ["tanh", "identity"]
    assert net.neuron("y").bias.tolist() == [7]
    with pytest.raises(TypeError, match="key"):
        gffn.from_networkx(graph)


@pytest.mark.parametrize(
    ("attributes", "cause"),
    [
        ({"kind": "RBF"}, "no `neuron` attribute"),
        ({"transfer": "wobble"}, "Unknown transfer function 'wobble'"),
        ({"bias": "high"}, "`bias` of 'h' is not a number"),
        ({"size": 2}, "no scalar neuron"),
        ({"shelves": "[0]"}, "3 parameters, but its attribute `shelves` lists 1"),
        ({"neuron": "{"}, "not valid JSON"),
        ({"neuron": '{"neuron": {"builtin": "os.getcwd"}}'}, "does not know"),
        ({"dropout": 1.5}, "dropout rate"),
        ({"output": 0}, "'h', 'y' cannot have theirs"),
        ({"output": "perhaps"}, "`output` of 'h' is not a number"),
    ],
)
def test_refusals(net, attributes, cause):
    graph = gffn.to_networkx(net)
    graph.nodes["h"].update(attributes)
    with pytest.raises(ValueError, match=cause):
        gffn.from_networkx(graph, key=jax.random.key(0))


@pytest.mark.parametrize(
    ("no", "yes"), [(False, True), (np.False_, np.True_), ("false", "True")]
)
def test_booleans_of_any_type(key, no, yes):
    graph = nx.DiGraph([("1", "h"), ("h", "y"), ("h", "z")])
    graph.nodes["1"]["integer_name"] = no
    nx.set_node_attributes(graph, {"h": no, "z": no}, "output")
    net = gffn.from_networkx(graph, key=key)
    assert (net.inputs, net.outputs) == (("1",), ("y",))
    graph.nodes["y"]["output"] = no
    with pytest.raises(ValueError, match="no output"):
        gffn.from_networkx(graph, key=key)
    graph.nodes["h"]["output"] = yes
    assert gffn.from_networkx(graph, key=key).outputs == ("h",)


def test_graphml_defaults_stand_for_missing_attributes(key):
    graph = nx.DiGraph([("a", "h"), ("h", "y", {"weight": 2.0})])
    graph.nodes["y"].update(bias=1.0, transfer="identity")
    graph.graph["node_default"] = {"bias": -1.0, "transfer": "relu"}
    graph.graph["edge_default"] = {"weight": 3.0}
    graph = through_graphml(graph)
    assert gffn.from_networkx(graph)([[0], [1]]).tolist() == [[1], [5]]
    assert gffn.from_edges(graph, key=key).edges().weight.tolist() == [3, 2]


def test_attributes_from_a_table_may_be_text_or_missing(key):
    graph = nx.DiGraph()
    graph.add_edge("a", "y", position="10", weight=np.nan)
    graph.add_edge("b", "y", position="9", weight="2")
    graph.nodes["a"].update(kind="Input", size=1.0, output=np.nan, transfer=None)
    net = gffn.from_networkx(graph, key=key)
    assert (net.graph.predecessors("y"), net.outputs) == (("b", "a"), ("y",))
    given, drawn = net.edges().weight
    assert given == 2 and np.isfinite(drawn)


def test_an_undirected_graph_is_refused():
    with pytest.raises(TypeError, match="DiGraph"):
        gffn.from_networkx(nx.path_graph(3))
