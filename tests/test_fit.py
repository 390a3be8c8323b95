"""`fit` with Optax, against hand-written loops and closed forms."""

import itertools
from functools import partial

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.random as jr
import numpy as np
import optax
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import gffn
from gffn.train import _loop
from gffn.train._batches import Batches

KEY = jr.key(0)
XS = np.random.default_rng(0).normal(size=(22, 2))
YS = np.sin(XS[:, 0]) * XS[:, 1]
LABELS = np.arange(22) % 5 % 3
WEIGHTS = np.arange(22.0) % 4
ADAM = optax.adam(1e-2)


def hidden():
    return gffn.mlp([2, 4, 1], key=KEY)


def linear(outputs=1):
    return gffn.mlp([2, outputs], key=KEY)


def error(net, ys=YS):
    return np.mean((np.asarray(net(XS))[:, 0] - ys) ** 2)


def assert_same(a, b, atol=1e-12):
    assert_allclose(a.flat_params(), b.flat_params(), atol=atol, rtol=0)


@pytest.mark.parametrize("optimizer", [ADAM, optax.rprop(1e-2), optax.lbfgs()])
def test_follows_a_hand_written_loop(optimizer):
    def loss(w):
        units = w[:12].reshape(4, 3)
        h = jnp.tanh(XS @ units[:, :2].T + units[None, :, 2])
        return jnp.mean((h @ w[12:16] + w[16] - YS) ** 2)

    @jax.jit
    def step(w, state):
        value, grad = jax.value_and_grad(loss)(w)
        updates, state = optax.with_extra_args_support(optimizer).update(
            grad, state, w, value=value, grad=grad, value_fn=loss
        )
        return w + updates, state, value

    w, losses = np.asarray(hidden().flat_params()), []
    state = jax.tree.map(np.asarray, jax.jit(optimizer.init)(w))
    for _ in range(8):
        w, state, value = jax.tree.map(np.asarray, step(w, state))
        losses.append(value)
    result = gffn.fit(hidden(), XS, YS, optimizer=optimizer, epochs=8)
    assert_allclose(result.net.flat_params(), w, atol=1e-9)
    assert_allclose(result.history.loss, losses, rtol=1e-9)
    assert result.history.validation_loss is None
    assert result.stop is gffn.Stop.EPOCHS

    first = gffn.fit(hidden(), XS, YS, optimizer=optimizer, epochs=3)
    rest = gffn.fit(first.net, XS, YS, optimizer=optimizer, epochs=5, state=first.state)
    assert_same(rest.net, result.net, 1e-9)


def test_a_line_search_resumed_on_other_data_forgets_its_cached_loss():
    fit = partial(gffn.fit, optimizer=optax.lbfgs(), epochs=3)
    first = fit(hidden(), XS, YS)
    second = fit(first.net, XS, -YS, state=first.state)
    assert_allclose(second.history.loss[0], error(first.net, -YS))


def test_each_epoch_sees_each_example_once_in_a_new_order():
    # On one-hot inputs, a weight changes only when its own example is seen.
    net = gffn.mlp([7, 1], key=KEY).with_flat_params(np.zeros(8)).freeze(fields="bias")
    fit = partial(gffn.fit, net, np.eye(7), np.ones(7), optimizer=optax.sgd(0.25))

    def shrinkage(epochs, key):
        result = fit(epochs=epochs, batch_size=3, key=key)
        return 1 - np.asarray(result.net.flat_params()), result.history.loss

    once, loss = shrinkage(1, KEY)
    assert_allclose(np.sort(once), [1 - 0.5 / 1] + [1 - 0.5 / 3] * 6)
    assert_allclose(loss, [1])
    assert_array_equal(shrinkage(1, KEY)[0], once)
    assert len({shrinkage(1, jr.key(seed))[0].argmin() for seed in range(6)}) > 1
    assert not np.allclose(shrinkage(6, KEY)[0], once**6)


def first_loss(net, ys, **options):
    return gffn.fit(net, XS, ys, epochs=1, **options).history.loss[0]


def test_cross_entropy_with_labels_one_hot_rows_and_weights():
    net = linear(3)
    logits = np.asarray(net(XS))
    losses = np.log(np.exp(logits).sum(1)) - logits[np.arange(22), LABELS]
    loss = partial(first_loss, net, loss="cross_entropy")
    for ys in LABELS, LABELS[:, None] * 1.0, pd.Series(LABELS), np.eye(3)[LABELS]:
        assert_allclose(loss(ys), losses.mean())
        assert_allclose(
            loss(ys, weights=WEIGHTS, class_weights={2: 5}),
            np.average(losses, weights=WEIGHTS * np.where(LABELS == 2, 5, 1)),
        )
    by_class = [losses[label == LABELS].mean() for label in range(3)]
    assert_allclose(loss(LABELS, class_weights="balanced"), np.mean(by_class))


def test_cross_entropy_with_one_logit():
    net, ys = linear(), LABELS == 1
    losses = np.log1p(np.exp(np.where(ys, -1, 1) * np.asarray(net(XS))[:, 0]))
    assert_allclose(
        first_loss(net, ys, loss="cross_entropy", class_weights=[1, 3]),
        np.average(losses, weights=1 + 2 * ys),
    )


def test_own_losses():
    net = linear()
    errors = np.abs(np.asarray(net(XS))[:, 0] - YS)
    each = first_loss(net, YS, loss=lambda p, y: abs(p - y), weights=WEIGHTS)
    assert_allclose(each, np.average(errors, weights=WEIGHTS))
    assert_allclose(
        first_loss(net, YS, loss=lambda p, y: abs(p - y).max()), errors.max()
    )


def test_early_stopping_returns_the_best_network_and_its_state():
    net = linear().with_flat_params(np.zeros(3))
    ys = XS @ [1.0, -1.0]
    # On its way to the training targets, the network passes those of the validation.
    result = gffn.fit(net, XS, ys, validation=(XS, ys / 4), patience=5, epochs=500)
    losses = result.history.validation_loss
    best = losses.argmin() + 1
    assert result.stop is gffn.Stop.PATIENCE
    assert best > 5 and len(losses) == best + 5
    assert_allclose(error(result.net, ys / 4), losses.min())
    assert result.state[0].count == best
    frame = result.history.to_frame()
    assert frame.validation_loss.idxmin() == best
    assert_array_equal(frame.loss, result.history.loss)


def test_nan_stops_the_run_and_keeps_the_last_good_network():
    # The loss is the root of the bias, which each step lowers until it is negative.
    net = linear().with_flat_params(np.array([0, 0, 2.0]))
    biases = [2.0]
    while biases[-1] > 0:
        biases.append(biases[-1] - 0.5 / biases[-1] ** 0.5)

    def root(outputs, targets):
        return jnp.sqrt(outputs)

    for epochs in (
        100,
        len(biases) - 1,
    ):  # in the second run, the last step is the bad one
        with pytest.warns(RuntimeWarning, match="NaN"):
            result = gffn.fit(
                net, 0 * XS, YS, optimizer=optax.sgd(1.0), loss=root, epochs=epochs
            )
        assert result.stop is gffn.Stop.NOT_FINITE
        assert_allclose(result.net.flat_params(), [0, 0, biases[-2]])
        assert_allclose(result.history.loss, np.sqrt(biases[:-1]))


def test_frozen_values_survive_weight_decay():
    net = hidden().freeze("h1")
    after = gffn.fit(net, XS, YS, optimizer=optax.adamw(0.1, weight_decay=0.5)).net
    assert_array_equal(after.neuron("h1").weight, net.neuron("h1").weight)
    assert (after.flat_params() != net.flat_params()).all()


def test_state_is_carried_across_an_edit():
    first = gffn.fit(hidden(), XS, YS, optimizer=ADAM, epochs=8)
    grown = first.net.add_edges([("x", "y")])
    with pytest.raises(ValueError, match="carry_state"):
        gffn.fit(grown, XS, YS, optimizer=ADAM, state=first.state)
    state = gffn.carry_state(first.state, grown, ADAM)
    second = gffn.fit(grown, XS, YS, optimizer=ADAM, epochs=8, state=state)
    assert second.state[0].count == 16
    assert_allclose(second.history.loss[0], error(first.net))


def test_dropout_is_drawn_anew_in_training_and_is_off_in_validation():
    net = hidden().with_dropout(0.5)
    fit = partial(gffn.fit, net, XS, YS, optimizer=optax.sgd(0.0), validation=(XS, YS))
    history = fit(epochs=5, key=KEY).history
    assert len(set(history.loss)) == 5
    assert_allclose(history.validation_loss, error(net))
    with pytest.raises(ValueError, match="dropout"):
        fit()


def test_a_loss_that_relates_examples_sees_the_whole_batch():
    outputs = np.asarray(linear()(XS))
    found = first_loss(linear(), YS, loss=lambda y, _: (y - y[0]) ** 2)
    assert_allclose(found, np.mean((outputs - outputs[0]) ** 2))


def test_tables_and_dicts_are_matched_by_name():
    net = gffn.from_edges([("a", "u"), ("b", "v")], key=KEY)
    frame = pd.DataFrame(
        {"v": -YS, "b": XS[:, 1], "u": YS, "a": XS[:, 0], "id": "text"}
    )
    expected = gffn.fit(net, XS, np.stack([YS, -YS], 1)).net
    assert_same(gffn.fit(net, frame, frame).net, expected)
    assert_same(gffn.fit(net, dict(frame), {"v": -YS, "u": YS}).net, expected)


def test_another_equinox_model(float32):
    model = eqx.nn.Sequential(
        [eqx.nn.Dropout(0.05), eqx.nn.Linear(2, "scalar", key=KEY)]
    )
    ys = XS @ [1.0, -1.0]
    result = gffn.fit(model, XS, ys, validation=(XS, ys), epochs=500, key=KEY)
    assert_allclose(result.net[1].weight, [[1, -1]], atol=0.1)


@pytest.mark.parametrize("optimizer", [optax.adam(0.1), optax.lbfgs()])
def test_a_float32_network_stays_float32(optimizer):
    net = gffn.mlp([2, 1], dtype="float32", key=KEY)
    result = gffn.fit(net, XS, XS @ [1.0, -1.0], optimizer=optimizer, epochs=600)
    assert result.net.dtype == np.float32
    assert_allclose(result.net.flat_params(), [1, -1, 0], atol=1e-3)


def test_only_another_optimiser_compiles_again(caplog, float32):
    def run(rate, net, epochs, **options):
        caplog.clear()
        options |= {"batch_size": 8, "optimizer": optax.adam(rate), "key": KEY}
        with jax.log_compiles():
            result = gffn.fit(net, XS, YS, epochs=epochs, **options)
        return result, "Compiling" in caplog.text

    first, _ = run(0.02, linear(), 3)
    assert not run(0.02, first.net, 700, state=first.state)[1]
    other, has_compiled = run(0.03, linear(), 3)
    assert has_compiled
    assert other.history.loss[-1] != first.history.loss[-1]


def test_only_long_work_shows_a_bar(capsys, monkeypatch):
    gffn.fit(linear(), XS, YS)
    assert not capsys.readouterr().err
    monkeypatch.setattr(_loop, "QUIET_SECONDS", 0)
    gffn.fit(linear(), XS, YS, progress=False)
    assert not capsys.readouterr().err
    gffn.fit(linear(), XS, YS)
    assert "100/100" in capsys.readouterr().err


TAU = 0.0


def pinball(outputs, ys):
    return jnp.maximum(TAU * (ys - outputs), (TAU - 1) * (ys - outputs))


def test_a_loss_that_reads_a_global_is_traced_again(monkeypatch):
    net, ys = linear().with_flat_params(np.zeros(3)), np.linspace(0, 1, 22)
    for tau in 0.1, 0.9:
        monkeypatch.setitem(globals(), "TAU", tau)
        result = gffn.fit(net, 0 * XS, ys, loss=pinball, epochs=500)
        assert_allclose(result.net.flat_params()[2], tau, atol=0.02)


def test_a_model_and_a_schedule_that_read_closures_are_traced_again():
    factor, rate = np.ones(1), [0.0]

    class Scaled(eqx.Module):
        w: jax.Array

        def __call__(self, x):
            return self.w * factor

    optimizer = optax.sgd(lambda _: rate[0])
    for factor[0], rate[0] in (1, 0.1), (2, 0.1), (2, 0.3):
        result = gffn.fit(Scaled(jnp.zeros(1)), XS, YS, optimizer=optimizer, epochs=1)
        assert_allclose(result.net.w, 2 * factor * rate[0] * YS.mean())


def test_a_loss_sees_only_the_real_rows_of_the_last_batch():
    def total(outputs, ys):
        return ys.sum() + 0 * outputs.sum() + 1000 * len(ys)

    result = gffn.fit(linear(), XS[:5], np.ones(5), loss=total, batch_size=4, key=KEY)
    assert_allclose(result.history.loss, (4 * 4004 + 1001) / 5)


def test_a_resumed_run_draws_anew():
    net, options = (
        hidden().with_dropout(0.5),
        {"optimizer": optax.sgd(0.0), "epochs": 5},
    )
    fit = partial(gffn.fit, net, XS, YS, validation=(XS, YS), key=KEY, **options)
    first = fit()
    assert not {*first.history.loss} & {*fit(state=first.state).history.loss}
    assert_array_equal(fit().history.loss, first.history.loss)


def test_the_start_may_be_the_best_on_validation():
    net = linear()
    result = gffn.fit(net, XS, YS, validation=(XS, net(XS)), patience=5)
    assert_same(result.net, net, 0)
    assert result.state[0].count == 0 and len(result.history) == 5


def test_ctrl_c_gives_the_result_so_far(monkeypatch):
    orders, rounds = Batches.orders, itertools.count()

    def interrupted(self, epochs):
        if next(rounds) == 3:
            raise KeyboardInterrupt
        return orders(self, epochs)

    monkeypatch.setattr(Batches, "orders", interrupted)
    with pytest.warns(RuntimeWarning, match="interrupted"):
        result = gffn.fit(linear(), XS, YS, epochs=10**6)
    assert result.stop is gffn.Stop.INTERRUPTED
    assert result.state[0].count == len(result.history) >= 2
    assert_same(result.net, gffn.fit(linear(), XS, YS, epochs=len(result.history)).net)


def test_small_updates_add_up_in_half_precision():
    # Each step is 0.001, and bfloat16 goes from 1 to 1.0078.
    net = gffn.mlp([2, 1], dtype="bfloat16", key=KEY).with_flat_params(np.ones(3))
    fit = partial(
        gffn.fit, xs=0 * XS, ys=YS, optimizer=optax.sgd(1e-3), loss=lambda y, _: -y
    )
    whole, part = fit(net, epochs=50), fit(net, epochs=2)
    for _ in range(24):
        part = fit(part.net, epochs=2, state=part.state)
    for result in whole, part:
        assert result.net.dtype == jnp.bfloat16
        assert_allclose(
            np.array(result.net.flat_params(), float), [1, 1, 1.05], atol=4e-3
        )
