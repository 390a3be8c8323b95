"""Data by name."""

import jax
import numpy as np
import pandas as pd
import pytest

import gffn
from gffn.network import as_inputs, read_outputs

from .test_network import linear, one

XS = np.arange(12.0).reshape(3, 4)
COLUMNS = ["a", "v[0]", "v[1]", 7]
NODES = {"s": (linear([[1, 10, 100, 1000]]), ["a", "v", 7]), "w": (gffn.Add(), ["v"])}


@pytest.fixture
def net():
    return gffn.Network({"a": 1, "v": 2, 7: 1}, NODES)


def inputs(net, data):
    return as_inputs(net.structure.blueprint, data).tolist()


def targets(net, data):
    return read_outputs(net.structure.blueprint, data, "`ys`").array.tolist()


def test_shuffling_columns_changes_nothing(net):
    frame = pd.DataFrame(XS, columns=COLUMNS).assign(note="text")
    expected = np.c_[XS @ [1, 10, 100, 1000], XS[:, 1:3]].tolist()
    for seed in range(5):
        shuffled = frame.sample(frac=1, axis=1, random_state=seed)
        assert net(shuffled).tolist() == expected
        assert inputs(net, shuffled.rename(columns=str)) == XS.tolist()
        assert inputs(net, shuffled.iloc[1]) == XS[1].tolist()


@pytest.mark.parametrize("count", [1, 2, 3])
@pytest.mark.parametrize("scalar", [np.s_[:, 0], np.s_[:, :1]], ids=["bare", "column"])
def test_dicts_mix_scalars_and_vectors(net, count, scalar):
    xs = XS[:count]
    assert inputs(net, {7: xs[:, 3], "v": xs[:, 1:3], "a": xs[scalar]}) == xs.tolist()
    assert targets(net, {"w": xs[:, 1:3], "s": xs[scalar]}) == xs[:, :3].tolist()


def test_one_example_lists_and_traced_values(net):
    assert inputs(net, {"v": [2, 3], 7: [4], "a": 1}) == [1, 2, 3, 4]

    def both(t):
        return net({"a": t, "v": [t, 0.0], "7": 2.0}), net([[t, t, 0.0, 2.0]])[0]

    assert [y.tolist() for y in jax.jit(both)(1.0)] == [[2011, 1, 0]] * 2


def test_an_input_keeps_its_shape():
    net, images = one(gffn.Add(), (2, 2)), XS.reshape(3, 2, 2)
    assert (
        inputs(net, images)
        == inputs(net, {0: images})
        == inputs(net, XS)
        == XS.tolist()
    )
    assert net.node_outputs(images)["n"].tolist() == images.tolist()


def test_a_series_is_the_column_of_a_single_input_or_output():
    net = gffn.Network({"x": 1}, {0: (gffn.Add(), ["x"])})
    frame = pd.DataFrame({"x": [1.0, 2.0], "label": [3.0, 4.0]})
    assert inputs(net, frame.x) == [[1], [2]]
    assert inputs(net, frame.iloc[1]) == [2]
    assert targets(net, frame.label) == [3, 4]
    with pytest.raises(ValueError, match="a row or the column 0"):
        inputs(one(gffn.Add(), 1), pd.Series([1.0, 2.0], name=0))


def test_tables_of_other_types(net):
    frame = pd.DataFrame(XS, columns=COLUMNS)
    assert (
        as_inputs(net.structure.blueprint, frame.astype("float32")).dtype == np.float32
    )
    nullable = frame.astype("Int64")
    nullable.iloc[0, 0] = pd.NA
    np.testing.assert_equal(inputs(net, nullable)[0], [np.nan, 1, 2, 3])
    assert inputs(net, XS.astype(object)) == XS.tolist()


def test_node_values_are_a_mapping_and_a_table(net):
    values = net.node_outputs(XS)
    assert [*values] == ["a", "v", 7, "s", "w"]
    assert values.get("z") is None
    table = values.to_frame()
    assert [*table.columns] == [*COLUMNS, "s", "w[0]", "w[1]"]
    assert table.loc[1].tolist() == [4, 5, 6, 7, 7654, 5, 6]
    assert inputs(net, table) == inputs(net, values) == XS.tolist()
    blueprint, array = values.blueprint, np.zeros((2, 3, 7))
    assert gffn.NodeValues(array[0, 0], blueprint).to_frame().shape == (1, 7)
    labelled = gffn.NodeValues(array, blueprint, ("p", "q", "r")).to_frame()
    assert (labelled.index.names, labelled.index[4]) == (
        ["example", "output"],
        (1, "q"),
    )


class OtherTable:
    columns, shape = COLUMNS, XS.shape


FRAME = pd.DataFrame(XS, columns=COLUMNS)


def test_fit_matches_no_other_table_by_position(key):
    class Table(OtherTable):
        def __array__(self, dtype=None, copy=None):
            return XS

    net = gffn.mlp([XS.shape[1]] * 2, key=key)
    for xs, ys in [(Table(), XS), (XS, Table())]:
        with pytest.raises(TypeError, match="not one of pandas"):
            gffn.fit(net, xs, ys)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (XS[:, :3], r"takes 4 input values.*\(3, 3\)"),
        (FRAME[["a", "v[0]"]], r"no column for 2 of .* inputs: 'v\[1\]', 7"),
        (pd.DataFrame(XS), "To match by position"),
        (pd.concat([FRAME, FRAME.a], axis=1), "more than one column for 'a'"),
        (FRAME.assign(a="high"), "numbers only"),
        (FRAME.assign(a=pd.Timestamp(0)), "numbers only"),
        ({"a": XS[:, 0], 7: XS[:, 0]}, "no column for 1 .*: 'v'"),
        ({"a": XS[:, 0], 7: XS[:, 0], "v": XS}, r"'v' has shape \(3, 4\)"),
        ({"a": XS[:, 0], 7: XS[:2, 0], "v": XS[:, :2]}, r"7 has shape \(2,\)"),
        ({"a": "high", 7: 0, "v": [0, 0]}, "'a' must hold real numbers"),
        ([[1, 2, 3, 4], [1]], "numbers only"),
        (XS * 1j, "complex"),
        (OtherTable(), "not one of pandas"),
        (dict.fromkeys(["a", "v", 7], OtherTable()), "not one of pandas"),
    ],
)
def test_bad_data(net, data, message):
    with pytest.raises((ValueError, TypeError), match=message):
        net(data)


def test_a_column_never_feeds_two_inputs():
    net = gffn.Network({1: 2, "1": 2}, {"y": (gffn.Add(), [1, "1"])})
    with pytest.raises(ValueError, match="would each stand for two inputs"):
        net(pd.DataFrame({"1[0]": [0], "1[1]": [0]}))
    with pytest.raises(ValueError, match=r"no column for 1 .*: 1\."):
        net({"1": [0, 0]})
