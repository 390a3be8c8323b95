"""Metrics, the choice of the best epoch and callbacks in `fit`."""

from functools import partial

import jax.random as jr
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import gffn

KEY = jr.key(0)
XS = np.random.default_rng(0).normal(size=(10, 2))
YS = XS @ [1.0, -1.0]
NET = gffn.mlp([2, 1], key=KEY).with_flat_params(np.zeros(3))
fit = partial(gffn.fit, NET, XS, YS, optimizer=optax.sgd(0.05), epochs=6, key=KEY)


def size(outputs, ys):
    return np.abs(outputs).mean()


@pytest.mark.parametrize(
    "options",
    [{"batch_size": 4}, {"optimizer": gffn.LevenbergMarquardt(), "epochs": 2}],
)
def test_watching_changes_nothing_and_sees_each_epoch(options):
    run, seen = partial(fit, validation=(XS[:4], YS[:4]), **options), []
    metrics = {"size": size, "error": lambda outputs, ys: np.mean((outputs - ys) ** 2)}
    plain, watched = run(), run(metrics=metrics, callback=lambda r: seen.append(r) or 1)
    assert_allclose(watched.net.flat_params(), plain.net.flat_params(), atol=1e-12)
    frame = watched.history.to_frame()
    assert [*frame] == ["loss", "validation_loss", "size", "error"]
    assert_allclose(frame.iloc[:, :2], plain.history.to_frame(), atol=1e-12)
    assert_allclose(frame.error, frame.validation_loss, atol=1e-12)
    assert [len(own.history) for own in seen] == [*frame.index]
    assert_allclose([size(own.net(XS[:4]), None) for own in seen], frame["size"])
    assert watched.history.best_epoch == frame.validation_loss.idxmin()


def test_a_metric_chooses_the_best_epoch_and_ends_the_patience():
    # The outputs grow from 0, so the start has no score and one epoch is nearest to 0.3.
    def nearness(outputs, ys):
        return -abs(size(outputs, ys) - 0.3) if outputs.any() else np.nan

    result = fit(
        metrics={"near": nearness}, monitor=("near", "max"), patience=2, epochs=50
    )
    values = result.history.metrics["near"]
    assert result.stop is gffn.Stop.PATIENCE
    assert 1 < result.history.best_epoch == values.argmax() + 1 == len(values) - 2
    assert_allclose(nearness(np.asarray(result.net(XS)), None), values.max())

    result = fit(metrics={"size": size}, monitor=("size", "min"))
    assert result.history.best_epoch == 0 and not result.net.flat_params().any()


def test_a_callback_stops_the_run():
    losses = fit().history.loss
    result = fit(callback=lambda so_far: so_far.history.loss[-1] < losses[1] * 0.999)
    assert result.stop is gffn.Stop.CALLBACK and len(result.history) == 3
    assert_allclose(result.net.flat_params(), fit(epochs=3).net.flat_params())


def test_metrics_see_only_what_was_observed():
    ys, seen = np.array([[1, np.nan], [np.nan, np.nan], [2, 3]]), []
    metrics = {"any": lambda outputs, ys: seen.append(ys) or len(outputs)}
    net, weights = gffn.mlp([2, 2], key=KEY), ~np.isnan(ys)
    result = gffn.fit(net, XS[:3], ys, weights=weights, metrics=metrics, epochs=1)
    assert result.history.metrics["any"].tolist() == [2]
    assert_array_equal(seen[0], ys[::2])


def test_nan_stops_a_watched_run():
    with pytest.warns(RuntimeWarning, match="NaN"):
        result = fit(optimizer=optax.sgd(1e200), callback=lambda _: None)
    assert result.stop is gffn.Stop.NOT_FINITE and not result.net.flat_params().any()


@pytest.mark.parametrize(
    "options, message",
    [
        ({"metrics": [size]}, "dict of functions"),
        ({"metrics": {"loss": size}}, "rename"),
        ({"metrics": {"size": size}, "monitor": "size"}, "must be a pair"),
        ({"monitor": ("size", "max")}, "there are none"),
        ({"metrics": {"all": np.subtract}}, "'all' must return one number"),
        ({"callback": True}, "must be a function"),
    ],
)
def test_bad_input(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        fit(**options)
