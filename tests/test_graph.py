"""The ordered graph, against NetworkX and hand-made cases."""

import enum

import networkx as nx
import numpy as np
import pytest

from gffn.graph import Graph, Ragged, as_name, components


def graph_of(predecessors, n_inputs=0, outputs=None):
    names = (*predecessors,)
    sources = [names.index(name) for own in predecessors.values() for name in own]
    lengths = [*map(len, predecessors.values())]
    return Graph.of(names, n_inputs, Ragged.of_lengths(lengths, sources), outputs)


def random_dag(seed):
    """Three inputs, and 30 nodes in a shuffled order, some of them constants."""
    rng = np.random.default_rng(seed)
    predecessors = {0: [], 1: [], 2: []}
    for node in (3 + rng.permutation(30)).tolist():
        predecessors[node] = rng.choice(node, rng.integers(4), replace=False).tolist()
    peer = nx.DiGraph({node: [] for node in predecessors})
    peer.add_edges_from((s, node) for node, own in predecessors.items() for s in own)
    return graph_of(predecessors, 3), predecessors, peer


@pytest.mark.parametrize("seed", range(5))
def test_property_1_layers_partition_the_nodes_by_depth(seed):
    graph, _, peer = random_dag(seed)
    generations = nx.topological_generations(peer.subgraph(graph.nodes))
    assert [*map(set, graph.layers())] == [*map(set, generations)]
    assert sum(map(len, graph.layers())) == len(graph.nodes)


@pytest.mark.parametrize("seed", range(3))
def test_neighbours_and_closures(seed):
    graph, predecessors, peer = random_dag(seed)
    for name in graph.names:
        assert [*graph.predecessors(name)] == predecessors[name]
        assert set(graph.successors(name)) == set(peer.successors(name))
        assert set(graph.ancestors(name)) == nx.ancestors(peer, name)
        assert set(graph.descendants(name)) == nx.descendants(peer, name)
    assert graph.outputs == tuple(n for n in graph.nodes if not peer.out_degree(n))


def test_find_edges():
    graph, _, peer = random_dag(0)
    sources, targets = np.divmod(np.arange(33 * 33), 33)
    found = graph.find_edges(sources, targets)
    pairs = zip(graph.named(sources), graph.named(targets), strict=True)
    assert (found >= 0).tolist() == [peer.has_edge(*pair) for pair in pairs]
    assert (graph.sources.values[found] == sources)[found >= 0].all()
    assert (graph.sources.owners[found] == targets)[found >= 0].all()


@pytest.mark.parametrize("n_pairs", [0, 40, 150])
def test_components(n_pairs):
    first, second = np.random.default_rng(n_pairs).integers(120, size=(2, n_pairs))
    peer = nx.empty_graph(120)
    peer.add_edges_from(zip(first.tolist(), second.tolist(), strict=True))
    expected = [min(nx.node_connected_component(peer, item)) for item in range(120)]
    assert components(120, first, second).tolist() == expected


def test_a_long_chain_meets_no_recursion_limit():
    count = 20_000
    sources = Ragged.of_lengths([0] + [1] * count, np.arange(count))
    graph = Graph.of((*range(count + 1),), 1, sources, None)
    assert len(graph.ancestors(count)) == len(graph.layers()) == count


@pytest.mark.parametrize(
    ("predecessors", "outputs", "message"),
    [
        (
            {"x": [], "after": ["c"], "a": ["x", "c"], "b": ["a"], "c": ["b"]},
            None,
            "cycle: 'c' -> 'a' -> 'b' -> 'c'",
        ),
        ({"x": [], "a": ["x", "a"]}, None, "'a' -> 'a' is a self-loop"),
        ({"x": [], "a": ["x", "x"]}, None, "'x' -> 'a' is given more than once"),
        ({"x": ["a"], "a": []}, None, "inputs have edges into them: 'x'"),
        ({"x": []}, None, "at least one node"),
        ({"x": [], "a": ["x"]}, [], "at least one output"),
        ({"x": [], "a": ["x"]}, ["a", "a"], "listed twice: 'a'"),
        ({"x": [], "a": ["x"]}, {"a"}, "a list and not a set"),
        ({"x": [], "hidden": ["x"]}, "hiden", "Did you mean 'hidden'"),
        ({"x": [], 1: ["x"]}, "1", "named '1'. Did you mean 1"),
    ],
)
def test_bad_graphs(predecessors, outputs, message):
    with pytest.raises((ValueError, TypeError), match=message):
        graph_of(predecessors, 1, outputs)


def test_names_are_plain_strings_and_integers():
    colour = enum.Enum("colour", {"RED": "red"}, type=str)
    names = [*map(as_name, [np.str_("a"), np.uint8(3), colour.RED])]
    assert [(name, type(name)) for name in names] == [
        ("a", str),
        (3, int),
        ("red", str),
    ]
    graph = graph_of({0: [], 1: [0]}, 1)
    for lookalike in (True, 1.0, None, (1,), [1]):
        assert lookalike not in graph
        with pytest.raises(TypeError, match="a string or an integer"):
            as_name(lookalike)
