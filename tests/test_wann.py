import json
import pickle

import equinox as eqx
import jax
import numpy as np
import pytest

import gffn
from gffn.neurons import WANN_TRANSFERS

from .graphs import normal

ACTIVATIONS = [
    lambda z: z,
    lambda z: 1.0 * (z > 0),
    lambda z: np.sin(np.pi * z),
    lambda z: np.exp(-(z**2) / 2),
    np.tanh,
    lambda z: 1 / (1 + np.exp(-z)),
    np.negative,
    np.abs,
    lambda z: np.maximum(z, 0),
    lambda z: np.cos(np.pi * z),
    np.square,
]


def evaluate(table, x, n_outputs, weights=None):
    matrix = np.nan_to_num(table[:, :-1])
    if weights is not None:
        matrix[matrix != 0] = weights
    values = np.zeros((len(x), len(table)))
    values[:, 0], values[:, 1 : 1 + x.shape[1]] = 1, x
    for node in range(1 + x.shape[1], len(table)):
        values[:, node] = ACTIVATIONS[int(table[node, -1]) - 1](
            values @ matrix[:, node]
        )
    return values[:, -n_outputs:]


@pytest.fixture
def table():
    """Three inputs, one node for each activation, and two outputs that read them all."""
    rng = np.random.default_rng(0)
    links = rng.normal(size=(17, 17)) * rng.choice([0, 0, 0.5, np.nan], (17, 17))
    links[1], links[4:15, 15:] = rng.normal(size=17), rng.normal(size=(11, 2))
    links = np.triu(links, 1) * (np.arange(17) > 3)
    return np.column_stack([links, [1, 1, 1, 1, *range(1, 12), 1, 5]])


@pytest.fixture
def path(table, tmp_path):
    np.savetxt(tmp_path / "net.out", table, delimiter=",")
    return tmp_path / "net.out"


def test_own_and_tuned_weights(table, path, tmp_path):
    x, net = normal(0, 8, 3), gffn.read_wann(path, 3, 2)
    assert (net.inputs, net.outputs) == ((1, 2, 3), (15, 16))
    np.testing.assert_allclose(net(x), evaluate(table, x, 2), atol=1e-12)

    weights = normal(1, np.count_nonzero(np.nan_to_num(table[:, :-1])))
    assert net.flat_params().shape == weights.shape
    (tmp_path / "tuned.json").write_text(json.dumps([weights.tolist(), 900]))
    for given in (weights, tmp_path / "tuned.json"):
        tuned = gffn.read_wann(path, 3, 2, given, offset=-0.5)
        expected = evaluate(table, x, 2, weights - 0.5)
        np.testing.assert_allclose(tuned(x), expected, atol=1e-9)


def test_a_shared_weight_is_one_parameter(table, path):
    x, net = normal(0, 8, 3), gffn.read_wann(path, 3, 2, weights=0.0)
    assert net.flat_params().tolist() == [0.0]
    net = net.with_flat_params(np.array([-0.7]))
    np.testing.assert_allclose(net(x), evaluate(table, x, 2, -0.7), atol=1e-12)


def test_a_matrix_saved_by_a_spreadsheet_is_the_same(path):
    expected, text = gffn.read_wann(path, 3, 2).flat_params(), path.read_text()
    path.write_bytes(
        ("\ufeff" + text.replace(",", ";").replace("\n", ";\r\n\n")).encode()
    )
    np.testing.assert_array_equal(gffn.read_wann(path, 3, 2).flat_params(), expected)


def test_a_count_that_is_too_small_is_refused_with_the_likely_one(tmp_path):
    table = np.zeros((8, 9))
    table[:4, 4], table[4, 5:8], table[:, -1] = 1, 1, 1
    np.savetxt(tmp_path / "net.out", table, delimiter=",")
    for counts, advice in [((1, 3), "n_inputs=3"), ((3, 1), "n_outputs=3")]:
        with pytest.raises(ValueError, match=advice):
            gffn.read_wann(tmp_path / "net.out", *counts)

    table[:4, 4] = np.nan  # a hidden node whose links are all disabled is no input
    np.savetxt(tmp_path / "net.out.gz", table, delimiter=",")
    assert gffn.read_wann(tmp_path / "net.out.gz", 3, 3).inputs == (1, 2, 3)


def test_a_pickled_network_is_the_same_and_can_be_saved(path, tmp_path):
    net = gffn.read_wann(path, 3, 2)
    copied = pickle.loads(pickle.dumps(net))
    assert eqx.tree_equal(copied, net)
    gffn.save(tmp_path / "net.npz", copied)
    assert eqx.tree_equal(gffn.load(tmp_path / "net.npz"), net)


def test_slopes_match_finite_differences():
    z = normal(0, 50)
    slopes = jax.jit(lambda z: [t.slope(z, t(z)) for t in WANN_TRANSFERS.values()])(z)
    expected = [(f(z + 1e-6) - f(z - 1e-6)) / 2e-6 for f in ACTIVATIONS]
    np.testing.assert_allclose(slopes, expected, atol=1e-7)


@pytest.mark.parametrize(
    ("name", "tuned", "n_inputs", "n_outputs", "offset"),
    [("swing", "cartpole_swingup", 5, 1, -1.5), ("biped", "biped", 24, 4, -1.87)],
)
def test_published_networks(data, name, tuned, n_inputs, n_outputs, offset):
    path, tuned = data / f"wann/{name}.out", data / f"wann/{tuned}.wann.json"
    table, x = np.loadtxt(path, delimiter=","), normal(0, 16, n_inputs)
    listed = np.array(json.loads(tuned.read_text())[0]) + offset
    for given, weights in [((), None), ((-1.5,), -1.5), ((tuned, offset), listed)]:
        net = gffn.read_wann(path, n_inputs, n_outputs, *given)
        expected = evaluate(table, x, n_outputs, weights)
        np.testing.assert_allclose(net(x), expected, atol=1e-9)
    for count in range(1, n_inputs):
        with pytest.raises(ValueError, match=f"n_inputs={n_inputs}"):
            gffn.read_wann(path, count, n_outputs)


@pytest.mark.parametrize(
    ("text", "options", "cause"),
    [
        ("", {}, "empty"),
        ("0,0,1,1\n0,0,1,1\n", {}, "2 rows of 4"),
        ("0,0,1,1\n0,0,1,1\n0,0", {}, "N rows of N"),
        ("0,0,1,1\n0,0,x,1\n0,0,0,1", {}, "'x'"),
        ("0,0,1,1\n0,0,inf,1\n0,0,0,1", {}, r"\[1, 2\] is infinite"),
        ("0,0,1,1\n0,0,1,1\n0,0,0,12", {}, "Node 2 has the activation id 12"),
        ("0,0,1,1\n0,0,1,1\n0,0,1,1", {}, "back to node 2"),
        ("0,1,1,1\n0,0,1,1\n0,0,0,1", {}, "at most 0 inputs"),
        ("0,0,1,1\n0,0,1,1\n0,0,0,1", {"n_inputs": 2}, "cannot hold"),
        ("0,0,1,1\n0,0,1,1\n0,0,0,1", {"weights": [1, 2, 3]}, "has 2 links"),
        ("0,0,1,1\n0,0,1,1\n0,0,0,1", {"weights": [1, "x"]}, "real numbers"),
        ("0,0,1,1\n0,0,1,1\n0,0,0,1", {"weights": [1, np.nan]}, "finite numbers"),
        ("0,0,1,1\n0,0,1,1\n0,0,0,1", {"offset": np.nan}, "finite number"),
    ],
)
def test_refusals(tmp_path, text, options, cause):
    (tmp_path / "bad.out").write_text(text)
    with pytest.raises(ValueError, match=cause):
        gffn.read_wann(
            tmp_path / "bad.out", **{"n_inputs": 1, "n_outputs": 1} | options
        )
