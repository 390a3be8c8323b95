import jax
import networkx as nx
import numpy as np
import optax
import pandas as pd
import pytest

import gffn

from .graphs import normal, perturbed


def pairs(frame):
    return [*zip(frame["source"], frame["target"], strict=True)]


def cyclic_edges(seed, count=12, size=22):
    ends = np.random.default_rng(seed).integers(count, size=(size, 2)).tolist()
    return [*dict.fromkeys([(0, 5), (5, 2), (1, 3), *map(tuple, ends)])]


@pytest.mark.parametrize("seed", range(10))
def test_between_keeps_what_networkx_finds_on_a_path(seed):
    edges = cyclic_edges(seed)
    graph = nx.DiGraph(edge for edge in edges if edge[1] not in (0, 1))
    below = {0, 1, *nx.descendants(graph, 0), *nx.descendants(graph, 1)}
    above = {2, 3, *nx.ancestors(graph, 2), *nx.ancestors(graph, 3)}
    expected = [e for e in edges if e in graph.edges and {*e} <= below & above]

    kept, removed = gffn.between(edges, [0, 1, 99], [2, 3])
    assert pairs(kept) == expected
    assert pairs(removed.edges) == [edge for edge in edges if edge not in expected]
    assert {*removed.nodes} == {99, *np.ravel(edges)} - {*np.ravel(expected)}


def test_between_keeps_other_columns_and_takes_one_side():
    frame = pd.DataFrame({"parent": [*"yyz"], "child": [*"abb"], "note": [1, 2, 3]})
    assert gffn.between(frame, outputs="y")[0]["note"].tolist() == [1, 2]
    kept, removed = gffn.between(frame, inputs="b")
    assert (kept["note"].tolist(), removed.nodes) == ([2, 3], ("a",))


@pytest.mark.parametrize(
    ("inputs", "outputs", "cause"),
    [("y", "a", "reverse=True"), ("q", "y", "inputs.*'q'"), ("a", ["y", "q"], "'q'")],
)
def test_between_refuses(inputs, outputs, cause):
    with pytest.raises(ValueError, match=cause):
        gffn.between([("a", "h"), ("h", "y")], inputs, outputs)


@pytest.mark.parametrize(("way", "joint"), [("sum", 5), ("mean", 2.5), ("first", 1)])
def test_merge_repeated(way, joint):
    frame = pd.DataFrame(
        {
            "Source": [*"bababc"],
            "Target": [*"abaabc"],
            "Weight": [1, 2, 4, None, 7, None],
        }
    )
    merged, removed = gffn.merge_repeated(frame, way)
    assert merged.index.tolist() == [0, 1, 3, 4, 5]
    np.testing.assert_array_equal(merged["Weight"], [joint, 2, np.nan, 7, np.nan])
    assert removed.edges.index.tolist() == [2]
    assert frame["Weight"][0] == 1


def recur(edges, weights, biases, x, steps):
    matrix = np.zeros((12, 12))
    matrix[tuple(np.transpose(edges))] = weights
    state = np.zeros((len(x), 12))
    for _ in range(steps):
        state[:, :2] = x
        state = np.tanh(state @ matrix + biases)
    return state[:, [2, 3]]


@pytest.mark.parametrize("steps", [1, 5])
def test_unroll_is_the_recurrence_with_one_set_of_weights(steps, key):
    edges, x = cyclic_edges(1, size=40), normal(0, 4, 2)
    weights = normal(1, len(edges))
    triples = [(*edge, weight) for edge, weight in zip(edges, weights, strict=True)]
    net, removed = gffn.unroll(triples, steps, [0, 1], [2, 3], key=key)
    np.testing.assert_allclose(net(x), recur(edges, weights, 0, x, steps), atol=1e-12)
    assert {edge for edge in edges if edge[1] < 2} <= {*pairs(removed.edges)}
    used = {*edges} - {*pairs(removed.edges)}
    assert len(net.flat_params()) == len(used) + len(
        {str(name).split("@")[0] for name in net.nodes if "@0" not in str(name)}
    )

    # Any change of the parameters must leave it a recurrence that starts at 0.
    net, moved, biases = perturbed(net), {}, np.zeros(12)
    for name, (neuron, sources) in net.unpack().items():
        node, *sources = (int(str(n).split("@")[0]) for n in [name, *sources])
        if not str(name).endswith("@0"):
            biases[node] = neuron.bias[0]
            moved |= {
                (s, node): w for s, w in zip(sources, neuron.weight[0], strict=True)
            }
    expected = recur([*moved], [*moved.values()], biases, x, steps)
    np.testing.assert_allclose(net(x), expected, atol=1e-12)


def test_unroll_takes_vector_neurons(key):
    neurons = {"h": gffn.RBF(4)}
    edges = [("x", "h"), ("h", "h"), ("h", "y")]
    net, _ = gffn.unroll(edges, 3, {"x": 2}, "y", neurons, key=key)
    assert net.shape("h@0") == net.shape("h@2") == (4,)
    assert len(net.flat_params()) == 4 * (2 + 4 + 1) + (4 + 1)


@pytest.mark.parametrize(
    ("steps", "inputs", "outputs", "cause"),
    [
        (0, "x", "h", "positive"),
        (10**12, "x", "h", "limit"),
        (10**7, "x", "h", "limit"),
        (2, "h", "h", "both"),
        (2, "h", "x", "No edge leads"),
    ],
)
def test_unroll_refuses(steps, inputs, outputs, cause, key):
    edges = [("x", "h"), ("h", "h"), *((i, "h") for i in range(20))]
    with pytest.raises(ValueError, match=cause):
        gffn.unroll(edges, steps, inputs, outputs, key=key)


def test_a_connectome_file_becomes_a_network(tmp_path, key):
    (tmp_path / "worm.csv").write_text(
        "Source,Target,Weight,Type\n"
        "ASH ,AVA  ,2,chemical\nASH,AVA,1,electrical\nAVA,AVA,1,chemical\nAVA,ASH,9,gap\n"
    )
    edges, _ = gffn.merge_repeated(gffn.read_edges(tmp_path / "worm.csv"))
    net, removed = gffn.unroll(edges, 2, "ASH", "AVA", key=key)
    assert removed.edges["Type"].tolist() == ["gap"]
    np.testing.assert_allclose(net(np.array([0.1])), np.tanh(0.3 + np.tanh(0.3)))


def assert_trains(net, key):
    xs = normal(0, 32, net.in_size).astype(np.float32)
    ys = np.tanh(xs[:, : net.out_size])
    tuned = gffn.fit(net, xs, ys, optimizer=optax.adam(1e-2), epochs=20, key=key).net
    before, after = (np.mean((np.asarray(n(xs)) - ys) ** 2) for n in (net, tuned))
    assert after < 0.6 * before


def test_drugcell_loads_and_trains(data, float32):
    edges = gffn.read_edges(data / "drugcell/drugcell_ont.txt", reverse=True)
    genes = (data / "drugcell/gene2ind.txt").read_text().split()[1::2]
    net = gffn.from_edges(edges, inputs=genes, key=(key := jax.random.key(0)))
    assert (len(net.inputs), len(net.nodes), net.outputs) == (
        3008,
        2086,
        ("GO:0008150",),
    )
    assert_trains(net, key)


def test_human_reactome_loads_and_trains(data, float32):
    edges = gffn.read_edges(next(data.glob("reactome/*.txt")), reverse=True)
    roots = {*edges["target"]} - {*edges["source"]}
    human, removed = gffn.between(edges, outputs=sorted(r for r in roots if "HSA" in r))
    assert len(human) == edges["source"].str.startswith("R-HSA-").sum()
    assert not any("HSA" in name for name in removed.nodes)
    assert_trains(gffn.from_edges(human, key=(key := jax.random.key(0))), key)
