"""Numbers, row labels and tables, as each public call takes them."""

from collections import namedtuple
from decimal import Decimal

import equinox as eqx
import jax
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import gffn
from gffn.train._task import task_of

pytestmark = pytest.mark.usefixtures("float32")

XS = pd.DataFrame({"b": [4.0, 5.0, 7.0], "a": [1.0, 2.0, 3.0]}, [*"pqr"])
OUTPUTS = [[41, 2], [52, 4], [73, 6]]
YS = pd.DataFrame({"z": [1.0, 0.0, 2.0], "y": [3.0, 9.0, 5.0]}, XS.index)
ARRAY, TARGETS = XS[["a", "b"]].to_numpy(), YS[["y", "z"]].to_numpy()
TABLES = [pl.DataFrame, pa.table, pa.record_batch]


@pytest.fixture
def net(float32, key):
    """y = a + 10 b and z = 2 a."""
    edges = [("a", "y", 1.0), ("b", "y", 10.0), ("a", "z", 2.0)]
    return gffn.from_edges(edges, key=key)


# Each call gives back the first input, from a batch of one example.
CALLS = {
    "call": lambda net, x: net(x)[0, 1] / 2,
    "dict": lambda net, x: net({"a": x[:, :1], "b": x[:, 1:]})[0, 1] / 2,
    "node_outputs": lambda net, x: net.node_outputs(x)["a"][0, 0],
    "x_dot": lambda net, x: gffn.jvp(net, np.ones((1, 2)), None, x)[1][0, 1] / 2,
    "y_bar": lambda net, x: gffn.vjp(net, np.ones((1, 2)))[1](x)[1][0, 1] / 10,
    "jacobian": lambda net, x: gffn.jacobian(net, x)[0, 0, 0],
    "weights": lambda net, x: gffn.gauss_newton_diagonal(net, [[1, 0]], x)[0],
    "v": lambda net, x: gffn.gauss_newton_product(net, [[1, 0]], x[0, [0, 1, 1, 1, 1]])[
        0
    ],
    "w": lambda net, x: net.with_flat_params(x[0, [0] * 5]).flat_params()[0],
    "ntk": lambda net, x: gffn.ntk(net, [[1, 0]], x)[0, 0, 0, 0],
    "ys": lambda net, x: gffn.gradient_norms(net, [[0, 0]], x)[0] / 2,
}


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_every_call_keeps_or_refuses_each_number(net, call):
    for large, dtype in [
        (3 * 10**9, "i8"),
        (2**40, "u8"),
        (2**40, ">f8"),
        (2**40, object),
    ]:
        assert_allclose(call(net, np.array([[large, 0]], dtype)), large, rtol=1e-6)
    assert np.isnan(call(net, np.ma.masked_equal([[-999, 0]], -999)))
    for bad in [
        None,
        pd.NA,
        "high",
        1j,
        np.complex64(1j),
        np.datetime64("2020"),
        10**400,
    ]:
        with pytest.raises(ValueError, match="real numbers only"):
            call(net, np.array([[bad, 0]], object))
    with pytest.raises(ValueError, match=r"finite in float32, but has -1e\+39"):
        call(net, np.array([[-1e39, 0]]))


def test_numbers_in_containers(net):
    assert net(pd.DataFrame({"a": [2**40], "b": [0]}))[0, 0] == 2.0**40
    assert jax.jit(lambda b: net({"a": np.array(2**40), "b": b}))(0)[0] == 2.0**40
    assert net([Decimal("1.5"), True]).tolist() == [11.5, 3]
    assert np.isnan(net([[np.ma.masked_equal([1, 2], 1)]])).all()
    assert net(namedtuple("Row", "b a")(4, 1)).tolist() == OUTPUTS[0]
    nullable = XS.assign(b=pd.array([True, None, False]))
    assert_array_equal(net(nullable)[:, 0], [11, np.nan, 3])
    for bad in [[1, None], {"a": 1, "b": None}, XS.assign(a=None)]:
        with pytest.raises(ValueError, match="For a missing value, write NaN"):
            net(bad)
    with pytest.raises(ValueError, match="rows with labels"):
        net([XS.iloc[0], XS.iloc[1]])


@pytest.mark.parametrize(("weight", "dtype"), [(1e39, "float32"), (1e5, "float16")])
def test_a_parameter_that_overflows_is_refused(key, weight, dtype):
    with pytest.raises(ValueError, match=f"finite in {dtype}"):
        gffn.from_edges([("a", "y", weight)], dtype=dtype, key=key)


def test_a_series_of_dropout_rates_is_a_dict(net):
    rates = {"b": 0.5, "a": 0.25}
    assert (
        net.with_dropout(pd.Series(rates)).structure
        == net.with_dropout(rates).structure
    )
    with pytest.raises(ValueError, match="one rate, or a dict"):
        net.with_dropout([0.5])


@pytest.mark.parametrize("make", TABLES)
def test_tables_of_other_libraries_are_matched_by_name(net, make):
    table = make(XS.to_dict("list") | {"note": ["u", None, "w"], "list": [[1]] * 3})
    assert net(table).tolist() == OUTPUTS
    assert net({"b": table["b"], "a": table["a"]}).tolist() == OUTPUTS
    assert_array_equal(
        gffn.gradient_norms(net, table, make(YS.to_dict("list"))),
        gffn.gradient_norms(net, ARRAY, TARGETS),
    )
    assert_array_equal(net(make({"b": [True, None], "a": [1, 1]}))[:, 0], [11, np.nan])
    with pytest.raises(ValueError, match="no column for 1"):
        net(make({"a": [1], "c": [2]}))


def test_columns_of_rarer_types_and_lazy_tables(key):
    single = gffn.from_edges([("a", "y", 2.0)], key=key)
    assert single(pl.Series("a", [1, 2])).tolist() == [[2], [4]]
    wide = pl.Series([2**70], dtype=pl.Int128)
    assert single(pl.DataFrame({"a": wide, "v": np.ones((1, 2))})) == 2.0**71
    categories = pa.array([5, None]).dictionary_encode()
    assert_array_equal(single(pa.table({"a": categories})), [[10], [np.nan]])
    with pytest.raises(TypeError, match="Collect it"):
        single(pl.LazyFrame({"a": [1]}))


def test_the_columns_of_a_dict_share_their_labels(net):
    assert net({"a": XS.a, "b": XS.b.reset_index(drop=True)}).tolist() == OUTPUTS
    assert net({"a": XS.a, "b": XS.b, "unused": XS.b[::-1]}).tolist() == OUTPUTS
    with pytest.raises(ValueError, match="different orders"):
        net({"a": XS.a, "b": XS.b[::-1]})
    with pytest.raises(ValueError, match="lacks 'p'"):
        net({"a": XS.a, "b": XS.b.set_axis([*"qrs"])})


def test_a_vector_in_a_dict_is_matched_by_its_units():
    net = gffn.Network({"v": 2}, {"y": (gffn.Add(), ["v"])})
    frame = pd.DataFrame({"v[1]": [2], "v[0]": [1]})
    assert net({"v": frame})[0].tolist() == net({"v": frame.iloc[0]}).tolist() == [1, 2]


INDEXES = {
    "text": XS.index,
    "dates": pd.date_range("2020", periods=3, name="day"),
    "levels": pd.MultiIndex.from_tuples([(0, 1), (1, 0), (1, 1)], names=["i", "j"]),
}


@pytest.mark.parametrize("index", INDEXES.values(), ids=INDEXES)
def test_derivatives_pair_rows_by_label_and_columns_by_name(net, index):
    xs, ys = XS.set_axis(index), YS.set_axis(index).iloc[[1, 2, 0]]
    ys = ys.swaplevel() if index.nlevels > 1 else ys
    tangent = ys.rename(columns={"y": "a", "z": "b"})
    assert gffn.jvp(net, xs, None, tangent)[1].tolist() == [[13, 6], [9, 18], [25, 10]]
    assert gffn.vjp(net, xs)[1](ys)[1].tolist() == [[5, 30], [9, 90], [9, 50]]
    diagonal = gffn.gauss_newton_diagonal
    assert_array_equal(diagonal(net, xs, ys), diagonal(net, ARRAY, TARGETS))
    assert_array_equal(diagonal(net, xs, ys.y), diagonal(net, ARRAY, TARGETS[:, 0]))
    norms = gffn.gradient_norms
    assert_array_equal(norms(net, xs, ys), norms(net, ARRAY, TARGETS))


def test_a_pullback_takes_a_series_and_passes_through_jit(net):
    _, pullback = jax.jit(gffn.vjp)(net, ARRAY[0])
    assert pullback(YS.iloc[0])[1].tolist() == [5, 30]
    _, pullback = gffn.vjp(net.with_outputs("z"), XS)
    assert pullback(YS.z[::-1])[1][:, 0].tolist() == [2, 0, 4]


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        ([*"pqr"], [*"qrs"], "`ys` lacks 'p'"),
        ([*"ppq"], [*"pqp"], "repeat"),
        ([*"ppq"], [*"ppq"], None),
        ([*"pqr"], range(3), None),
        (range(3), [7, 5, 5], None),
        ([2, 0, 1], range(3), "different orders"),
        (range(3), [2, 0, 1], "different orders"),
    ],
)
def test_rows_that_labels_cannot_pair(net, first, second, message):
    xs, ys = XS.set_axis(first), YS.set_axis(second)
    if message is None:
        expected = gffn.gradient_norms(net, ARRAY, TARGETS)
        assert_array_equal(gffn.gradient_norms(net, xs, ys), expected)
    else:
        with pytest.raises(ValueError, match=message):
            gffn.gradient_norms(net, xs, ys)


@pytest.mark.parametrize("index", [*INDEXES.values(), pd.Index([*"ppq"])])
def test_results_by_node_keep_the_index(net, index):
    xs = XS.set_axis(index)
    values = net.node_outputs(xs)
    pd.testing.assert_frame_equal(
        values.to_frame()[["b", "a"]], xs, check_dtype=False, check_column_type=False
    )
    assert net.node_outputs(values).to_frame().index.equals(index)
    for found in gffn.sensitivities(net, xs), gffn.jacobian(net, xs, by_node=True):
        rows = found.to_frame().xs("z", level="output")
        assert rows.index.equals(index)
    assert rows["z[0]"].tolist() == [1, 2, 3]


def test_jit_does_not_confuse_two_indexes(net):
    same = jax.jit(lambda values: values)
    for xs in XS, XS[::-1]:
        table = same(gffn.sensitivities(net, xs)).to_frame()
        assert [*table.index.unique("example")] == [*xs.index]


def test_fit_pairs_rows_by_label_and_columns_by_name(net):
    weights = pd.Series({"r": 1, "p": 3, "q": 2})
    data = XS, YS[::-1], weights
    result = gffn.fit(net, *data[:2], weights=weights, validation=data, epochs=1)
    errors = ((result.net(ARRAY) - TARGETS) ** 2).mean(1)
    assert_allclose(
        result.history.validation_loss, errors @ np.array([3, 2, 1]) / 6, 1e-5
    )
    for tables in [(XS, YS[::-1], YS), map(pl.from_pandas, (XS, YS, YS))]:
        examples = task_of(net, *tables).examples
        assert_array_equal(examples.xs, ARRAY)
        assert_array_equal(examples.ys, TARGETS)
        assert_allclose(examples.weights, TARGETS / TARGETS.mean(), 1e-6)


@pytest.mark.parametrize("call", [gffn.fit, gffn.uncertainty])
def test_training_refuses_rows_with_other_labels(net, call):
    with pytest.raises(ValueError, match="`ys` lacks 'p'"):
        call(net, {"a": XS.a, "b": XS.b}, YS.set_axis([*"qrs"]))
    with pytest.raises(ValueError, match="`weights` lacks 'p'"):
        call(net, XS, TARGETS, weights=YS.y.set_axis([*"qrs"]))
    with pytest.raises(ValueError, match="different orders"):
        call(net, ARRAY, YS, weights=YS.y[::-1])


def test_a_series_of_class_weights_is_a_dict(net):
    by_label = pd.Series({1: 1.0, 0: 4.0})
    found = task_of(
        net, XS, [0, 1, 1], loss="cross_entropy", class_weights=by_label
    ).examples
    assert found.weights.ravel().tolist() == [2, 0.5, 0.5]


def test_large_targets_and_weights_keep_their_values(net):
    ys, weights = np.full((3, 2), 2**40), np.full(3, 3e38)
    found = task_of(net, XS, ys, weights, loss=lambda y, target: y - target).examples
    assert_array_equal(jax.device_put(found.ys).tolist(), ys)
    assert found.weights.ravel().tolist() == [1, 1, 1]


def test_a_model_without_names_is_validated_on_the_same_columns(key):
    with pytest.raises(ValueError, match="`validation` has the columns 'a', 'b'"):
        gffn.fit(eqx.nn.Linear(2, 2, key=key), XS, YS, validation=(XS[["a", "b"]], YS))
