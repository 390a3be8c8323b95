"""Heads, weighted and missing targets, and penalties, against their formulas in NumPy."""

from functools import partial

import jax
import jax.numpy as jnp
import jax.random as jr
import numpy as np
import optax
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import log_softmax

import gffn

KEY = jr.key(0)
XS = np.random.default_rng(0).normal(size=(10, 2))
YS = np.sin(XS[:, 0]) * XS[:, 1]
BITS = np.random.default_rng(1).random((10, 3)) < 0.4
SEEN = np.arange(30).reshape(10, 3) % 4 > 0
BASE = gffn.mlp([2, 3, 2, 1], key=KEY)
NET = gffn.add_heads(BASE, key=KEY)


def first_loss(ys, net=NET, **options):
    return gffn.fit(net, XS, ys, epochs=1, **options).history.loss[0]


def test_heads_follow_the_outputs_and_read_their_nodes():
    assert NET.outputs == ("y", "h1 head", "h2 head")
    values, head = BASE.node_outputs(XS), NET.neuron("h1 head")
    assert_allclose(NET(XS)[:, :1], BASE(XS))
    assert_allclose(NET(XS)[:, 1:2], values["h1"] @ head.weight.T + head.bias[None])
    assert head.weight.all()

    heads = {"both": ["h2", "x"], "first": ["h1"]}
    other = gffn.add_heads(BASE.freeze(), heads, gffn.RBF(2), key=KEY)
    assert other.graph.predecessors("both") == ("h2", "x")
    assert len(other.flat_params()) == 2 * (4 + 1) + 2 * (3 + 1)
    general = gffn.add_heads(BASE, ["h1", "h2"], gffn.Softmax())
    assert [*map(general.shape, general.outputs)] == [(1,), (3,), (2,)]


@pytest.mark.parametrize(
    "nodes, message",
    [
        ("h1", "already has"),
        (["z"], "'z'"),
        ([], "no nodes"),
        (["y", "y"], "more than once"),
    ],
)
def test_bad_heads(nodes, message):
    with pytest.raises((ValueError, KeyError), match=message):
        gffn.add_heads(NET, nodes, key=KEY)


def test_one_target_for_all_heads_each_at_its_weight():
    errors = (np.asarray(NET(XS)) - YS[:, None]) ** 2
    assert_allclose(first_loss(YS), errors.mean())
    expected = np.average(errors.mean(0), weights=[5, 1, 0])
    by_name = {"h2 head": 0, "y": 5}
    for weights in [5, 1, 0], by_name, pd.Series(by_name):
        assert_allclose(first_loss(YS, output_weights=weights), expected)


def test_vector_heads_share_values_or_labels():
    net = gffn.add_heads(
        gffn.mlp([2, 3, 2], key=KEY), "h1", gffn.Perceptron(2), key=KEY
    )
    outputs, labels = np.asarray(net(XS)).reshape(10, 2, 2), BITS[:, 0].astype(int)
    found = first_loss(XS, net, output_weights={"y": 3, "h1 head[1]": 0})
    errors = ((outputs - XS[:, None]) ** 2).mean(0)
    assert_allclose(found, np.average(errors, weights=[[3, 3], [1, 0]]))

    losses = -log_softmax(outputs, 2)[np.arange(10), :, labels]
    expected = np.average(losses, weights=np.outer(1 + 3 * labels, [1, 2]))
    options = {"class_weights": [1, 4], "output_weights": [1, 2]}
    for ys in labels, np.eye(2)[labels]:
        assert_allclose(first_loss(ys, net, loss="cross_entropy", **options), expected)


def test_binary_cross_entropy_with_class_weights_and_missing_labels():
    def losses(ys):
        return np.log1p(np.exp(np.where(ys, -1, 1) * np.asarray(NET(XS))))

    loss, each = partial(first_loss, loss="binary_cross_entropy"), losses(BITS)
    shared = BITS[:, :1]
    expected = np.average(losses(shared), weights=(1 + 2 * shared) * [[2, 7, 20]])
    found = loss(shared[:, 0], class_weights={1: 3}, output_weights=[2, 7, 20])
    assert_allclose(found, expected)

    ys = pd.DataFrame(np.where(SEEN, BITS, np.nan), columns=NET.outputs).iloc[:, ::-1]
    assert_allclose(loss(ys, weights=ys.notna()), each[SEEN].mean())
    by_output = [
        np.mean([each[SEEN[:, i] & (BITS[:, i] == bit), i].mean() for bit in (0, 1)])
        for i in range(3)
    ]
    found = loss(ys, weights=ys.notna(), class_weights="balanced")
    assert_allclose(found, np.average(by_output, weights=SEEN.sum(0)))


def test_levenberg_marquardt_fits_each_output_to_what_was_observed():
    net = gffn.from_edges([(x, y) for x in "ab" for y in "uvw"], key=KEY)
    ys, design = np.where(SEEN, YS[:, None], np.nan), np.c_[XS, np.ones(10)]
    options = {"optimizer": gffn.LevenbergMarquardt(), "output_weights": [1, 2, 3]}
    result = gffn.fit(net, XS, ys, weights=SEEN, **options)
    lines = np.array([np.linalg.lstsq(design[s], YS[s])[0] for s in SEEN.T])
    assert_allclose(result.net.flat_params(), lines.ravel(), atol=1e-6)
    errors = (design @ lines.T - YS[:, None]) ** 2
    expected = np.average(errors, weights=SEEN * [[1, 2, 3]])
    assert_allclose(result.history.loss[-1], expected)


def test_a_loss_of_the_whole_batch_for_each_head_on_the_observed_rows():
    def discordance(outputs, ys, weights):
        def mean(values):
            return (weights * values).sum(0, keepdims=True) / weights.sum()

        a, b = outputs - mean(outputs), ys - mean(ys)
        return 1 - 2 * mean(a * b) / mean(a * a + b * b + (mean(outputs - ys)) ** 2)

    seen, expected = SEEN[:, 0], []
    for column in np.asarray(NET(XS))[seen].T:
        (a, both), (_, b) = np.cov(column, YS[seen], bias=True)
        expected.append(1 - 2 * both / (a + b + (column.mean() - YS[seen].mean()) ** 2))
    ys = np.where(seen, YS, np.nan)
    found = first_loss(ys, loss=discordance, weights=seen, output_weights=[3, 1, 1])
    assert_allclose(found, np.average(expected, weights=[3, 1, 1]))


@pytest.mark.parametrize(
    "options, message",
    [
        ({"ys": np.arange(10) % 3}, "could be class labels"),
        ({"ys": BITS[:, 0], "loss": "cross_entropy"}, "binary_cross_entropy"),
        ({"ys": XS}, r"\(10, 3\) or, for all heads, \(10, 1\)"),
        ({"ys": np.where(SEEN, 1.0, np.nan)}, "not observed.*row 0, column 0"),
        ({"ys": np.where(SEEN[:, 0], YS, np.nan), "weights": SEEN}, "not observed"),
        ({"loss": "binary_cross_entropy"}, "from 0 to 1"),
        ({"output_weights": {"h1": 2}}, "names 'h1', but the outputs are"),
        ({"output_weights": [1, 2]}, "each of the 3 outputs"),
        ({"output_weights": [1, -1, 1]}, "not negative"),
        ({"output_weights": [1, 0, 0], "weights": np.eye(3)[[1] * 10]}, "weight 0"),
        ({"output_weights": [1, 2, 3], "loss": lambda p, y: (p - y).std()}, "a column"),
        ({"weights": SEEN, "loss": lambda p, y: (p - y).sum(1)}, "a column"),
        ({"loss": lambda p, y: (p - y).std(0)}, r"a row `\[1, outputs\]`"),
        (
            {
                "ys": np.arange(10) % 3,
                "loss": "cross_entropy",
                "output_weights": [1] * 3,
            },
            "One softmax",
        ),
        ({"penalty": 0.1}, "must be a function"),
        ({"penalty": lambda net: net.flat_params()}, "must return a scalar"),
        (
            {"penalty": gffn.group_lasso, "optimizer": gffn.LevenbergMarquardt()},
            "Optax",
        ),
    ],
)
def test_bad_input(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        first_loss(**{"ys": YS} | options)


def test_a_penalty_trains_and_is_traced_again_but_does_not_count_in_validation():
    net, strength = gffn.mlp([2, 1], key=KEY), [0.0]
    w, ys = np.asarray(net.flat_params()), np.asarray(net(XS)) + 1

    def penalty(net):
        return strength[0] * (net.flat_params() ** 2).sum()

    design, options = np.c_[XS, np.ones(10)], {"optimizer": optax.sgd(0.1), "epochs": 1}
    for strength[0] in 0.1, 0.5:
        result = gffn.fit(net, XS, ys, penalty=penalty, validation=(XS, ys), **options)
        after = w - 0.1 * (2 * strength[0] * w - 2 * design.mean(0))
        assert_allclose(result.history.loss, 1 + strength[0] * w @ w)
        expected = np.mean((design @ after - ys[:, 0]) ** 2)
        assert_allclose(result.history.validation_loss, expected)


def test_group_lasso_by_edge_node_and_source():
    net = BASE.add_edges([("x", "h2", 0.5), ("x", "y", 0.0)]).freeze("h1")
    into, last = (np.asarray(net.neuron(name).weight) for name in ("h2", "y"))
    groups = {
        "edge": [into[:, :3], into[:, 3:], last[:, :2], last[:, 2:]],
        "node": [into, last],
        "source": [into[:, :3], last[:, :2], np.append(into[:, 3:], last[:, 2:])],
    }
    for by, own in groups.items():
        expected = sum(group.size**0.5 * np.linalg.norm(group) for group in own)
        assert_allclose(gffn.group_lasso(net, by), expected)
    gradient = jax.grad(gffn.group_lasso)(net).neuron("y")
    slopes = 2**0.5 * last[0, :2] / np.linalg.norm(last[0, :2])
    assert_allclose(gradient.weight[0], [*slopes, 0, 0])
    assert_array_equal(gradient.bias, jnp.zeros(1))
    with pytest.raises(ValueError, match="finds none"):
        gffn.group_lasso(BASE.freeze(fields="weight"))
