"""Levenberg-Marquardt and its uncertainties, against closed forms and SciPy."""

from functools import partial

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.random as jr
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import optimize, stats

import gffn
from gffn import LevenbergMarquardt, Stop

KEY = jr.key(0)
RNG = np.random.default_rng(0)
XS = RNG.normal(size=(30, 3))
DESIGN = np.c_[XS, np.ones(30)]
YS = DESIGN @ [1, -2, 0, 0.5] + 0.5 * RNG.normal(size=30)
WEIGHTS = np.arange(30.0) % 4


def fit(net, xs, ys, epochs=200, weights=None, **settings):
    optimizer = LevenbergMarquardt(**settings)
    return gffn.fit(net, xs, ys, optimizer=optimizer, epochs=epochs, weights=weights)


def linear(inputs=3, outputs=1):
    return gffn.mlp([inputs, outputs], key=KEY)


class Curve(eqx.Module):
    b: jax.Array
    function: object = eqx.field(static=True)

    def __call__(self, x):
        return self.function(self.b, x)


def curve(function, *start):
    neuron = gffn.AutodiffNeuron(Curve(np.array(start), function))
    return gffn.Network({"x": 1}, {"y": (neuron, ["x"])})


@pytest.mark.parametrize(
    "space, scaling", [("parameters", "curvature"), ("examples", "none")]
)
def test_weighted_ridge_regression(space, scaling):
    ys, weights = np.c_[YS, XS[:, 0] ** 2], np.c_[WEIGHTS, WEIGHTS[::-1] + 1]
    settings = {"weight_decay": 0.1, "space": space, "scaling": scaling}
    result = fit(linear(3, 2), XS, ys, weights=weights, **settings)
    expected = [
        np.linalg.solve(
            DESIGN.T * share @ DESIGN + 0.1 * np.eye(4), DESIGN.T * share @ y
        )
        for y, share in zip(ys.T, weights.T / weights.sum(), strict=True)
    ]
    assert_allclose(result.net.flat_params(), np.ravel(expected), atol=1e-7)
    assert_allclose(
        result.history.loss[-1], np.average((result.net(XS) - ys) ** 2, weights=weights)
    )
    assert result.stop is Stop.CONVERGED


def test_both_spaces_take_the_same_steps_and_leave_frozen_values():
    net = gffn.mlp([3, 4, 1], key=KEY).freeze("h1", fields="bias")
    first, second = (
        fit(net, XS, YS, 6, WEIGHTS, weight_decay=1e-3, space=space)
        for space in ("parameters", "examples")
    )
    assert first.history.loss[-1] < first.history.loss[0] / 2
    assert_allclose(first.net.flat_params(), second.net.flat_params(), atol=1e-8)
    assert_array_equal(first.net.neuron("h1").bias, net.neuron("h1").bias)


def test_fewer_residuals_than_parameters_give_the_nearest_exact_fit():
    # The Gauss-Newton matrix of this many parameters would take 320 GB.
    xs, net = np.random.default_rng(0).normal(size=(3, 200_000)), linear(200_000)
    design, start = np.c_[xs, np.ones(3)], np.asarray(net.flat_params())
    expected = start + np.linalg.lstsq(design, YS[:3] - design @ start)[0]
    assert_allclose(fit(net, xs, YS[:3], 8).net.flat_params(), expected, atol=1e-10)
    with pytest.raises(MemoryError, match="GiB"):
        fit(net, xs, YS[:3], space="parameters")


def test_many_examples_are_read_in_chunks():
    net, optimizer = gffn.mlp([3, 40, 1], key=KEY), LevenbergMarquardt()
    state, rows = optimizer.init(net), np.arange(200_003) % 30
    step = jax.jit(optimizer.step).lower(net, state, XS[rows], YS[rows]).compile()
    # That is less than the hidden layer's values alone.
    assert step.memory_analysis().temp_size_in_bytes < len(rows) * 40 * 8
    # Repeating an example is the same as weighting it, and 30 examples make one chunk.
    optimizer = LevenbergMarquardt(space="parameters", scaling="balanced")
    expected, _ = optimizer.step(net, state, XS, YS, np.bincount(rows))
    actual, _ = step(net, state, XS[rows], YS[rows])
    assert_allclose(actual.flat_params(), expected.flat_params(), atol=1e-8)


def test_a_singular_matrix():
    xs = np.c_[XS[:, :2], XS[:, 0], np.zeros(30)]  # a repeated input and an idle one
    result = fit(linear(4), xs, YS)
    w, (error,) = np.linalg.lstsq(DESIGN[:, [0, 1, 3]], YS)[:2]
    assert_allclose(result.net(xs)[:, 0], DESIGN[:, [0, 1, 3]] @ w, atol=1e-7)
    assert result.stop is Stop.CONVERGED
    uncertainty = gffn.uncertainty(result.net, xs, YS)
    assert np.isinf(uncertainty.standard_errors).tolist() == [1, 0, 1, 1, 0]
    assert_allclose(uncertainty.noise**2, error / 27)


def logarithm(b, x):
    return jnp.log(b[0]) + 0 * x


def test_nan_in_a_trial_step_and_at_the_start():
    # From 1, the undamped step towards exp(-9) lands at -8.
    result = fit(curve(logarithm, 1.0), XS[:, 0], np.full(30, -9.0))
    assert_allclose(result.net.flat_params(), [np.exp(-9)])
    assert (np.diff(result.history.loss) <= 0).all()
    with pytest.warns(RuntimeWarning, match="NaN"):
        result = fit(curve(logarithm, -1.0), XS[:, 0], YS)
    assert result.stop is Stop.NOT_FINITE
    assert result.net.flat_params().tolist() == [-1] and not len(result.history)


def test_a_kink_is_not_called_a_minimum():
    net = curve(lambda b, x: abs(b[0] - 1) + 0 * x, 3.0)
    result = fit(net, XS[:, 0], -np.ones(30))
    assert_allclose(result.net.flat_params(), [1])
    assert result.stop is Stop.STALLED


def test_target_loss_in_float32(float32):
    xs = np.linspace(-3, 3, 100)
    result = fit(gffn.mlp([1, 8, 1], key=KEY), xs, np.sin(xs), target_loss=1e-7)
    assert result.stop is Stop.TARGET and result.net.dtype == np.float32
    assert result.history.loss[-1] <= 1e-7 < result.history.loss[-2]


def test_own_loop_over_an_ensemble():
    optimizer = LevenbergMarquardt(tolerance=1e-12)

    @jax.jit
    @partial(jax.vmap, in_axes=(None, 0))
    def train(net, ys):
        return jax.lax.while_loop(
            lambda loop: loop[1].stop == Stop.RUNNING,
            lambda loop: optimizer.step(*loop, XS, ys),
            (net, optimizer.init(net)),
        )[0].flat_params()

    ys = np.stack([YS, YS**2])
    assert_allclose(train(linear(), ys), np.linalg.lstsq(DESIGN, ys.T)[0].T, atol=1e-6)


def test_resuming_and_carrying_the_state():
    xs = np.c_[XS, XS[:, 0] ** 2]
    run = partial(gffn.fit, xs=xs, ys=YS, optimizer=LevenbergMarquardt())
    first = run(linear(4), epochs=1)
    second = run(first.net, epochs=1, state=first.state)
    assert_array_equal(
        second.net.flat_params(), run(linear(4), epochs=2).net.flat_params()
    )
    edited = first.net.freeze(fields="bias")
    state = gffn.carry_state(first.state, edited, LevenbergMarquardt())
    assert_allclose(*jax.tree.leaves(state.curvature), (xs**2).mean(0))


@pytest.mark.parametrize("space", ["parameters", "examples"])
def test_bayesian_regularisation_maximises_the_evidence(space):
    def surprise(logs):
        prior, noise = np.exp(logs)
        covariance = prior * DESIGN @ DESIGN.T + noise * np.eye(30)
        return -stats.multivariate_normal.logpdf(YS, cov=covariance)

    prior, noise = np.exp(optimize.minimize(surprise, [0, 0], tol=1e-9).x)
    result = fit(linear(), XS, YS, bayesian=True, space=space)
    assert result.stop is Stop.CONVERGED
    assert_allclose(result.state.weight_decay, noise / prior / 30, rtol=1e-4)
    posterior = np.linalg.inv(DESIGN.T @ DESIGN / noise + np.eye(4) / prior)
    gamma = 4 - np.trace(posterior) / prior
    assert_allclose(result.state.effective_parameters, gamma, rtol=1e-5)
    found = gffn.uncertainty(result.net, XS, YS, weight_decay=result.state.weight_decay)
    assert_allclose(found.covariance, posterior, atol=1e-6)


def test_bayesian_regularisation_keeps_a_large_network_from_fitting_noise(float32):
    xs, grid = np.linspace(-3, 3, 40), np.linspace(-3, 3, 200)[:, None]
    ys = np.sin(xs) + 0.2 * np.random.default_rng(1).normal(size=40)
    result = fit(gffn.mlp([1, 30, 1], key=KEY), xs, ys, 300, bayesian=True)
    assert np.mean((result.net(grid) - np.sin(grid)) ** 2) < 0.2**2 / 3
    assert 3 < result.state.effective_parameters < 12


def test_standard_errors_and_intervals_of_weighted_regression():
    shares = WEIGHTS / WEIGHTS[WEIGHTS > 0].mean()
    inverse = np.linalg.inv(DESIGN.T * shares @ DESIGN)
    w, freedom = inverse @ (DESIGN.T * shares @ YS), np.count_nonzero(WEIGHTS) - 4
    variance = shares @ (DESIGN @ w - YS) ** 2 / freedom
    found = gffn.uncertainty(linear().with_flat_params(w), XS, YS, WEIGHTS)
    assert_allclose(found.standard_errors, np.sqrt(variance * np.diag(inverse)))
    leverage = np.einsum("ni,ij,nj->n", DESIGN, inverse, DESIGN)
    for noise in True, False:
        spread = np.sqrt(variance * (leverage + noise))
        expected = stats.t.interval(0.9, freedom, DESIGN @ w, spread)
        assert_allclose(
            np.array(found.interval(XS, 0.9, noise=noise))[..., 0], expected
        )


def test_bad_input():
    run = partial(gffn.fit, xs=XS, ys=YS, optimizer=LevenbergMarquardt())
    with pytest.raises(ValueError, match="squared error over all examples"):
        run(linear(), batch_size=4)
    with pytest.raises(ValueError, match="squared error over all examples"):
        run(linear(), loss="cross_entropy")
    with pytest.raises(TypeError, match="AutodiffNeuron"):
        run(eqx.nn.Linear(3, 1, key=KEY))
    with pytest.raises(ValueError, match="`weight_decay` must be finite"):
        LevenbergMarquardt(weight_decay=-1)
    with pytest.raises(ValueError, match="`scaling` must be one of"):
        LevenbergMarquardt(scaling="marquardt")
    with pytest.raises(ValueError, match="pass through every example"):
        gffn.uncertainty(linear(), XS[:3], YS[:3])


class Decay(eqx.Module):
    height: jax.Array
    rate: jax.Array
    floor: jax.Array

    def __call__(self, t):
        return self.height * jnp.exp(-self.rate * t) + self.floor


@pytest.mark.parametrize(("y_unit", "t_unit"), [(1e12, 1.0), (1e-12, 1e-9)])
def test_extreme_units_in_float32(float32, y_unit, t_unit):
    t = np.linspace(0, 5, 37)
    ys = 3 * np.exp(-0.7 * t) + 0.5 + 1e-3 * np.cos(40 * t)

    def solve(y_unit, t_unit):
        start = Decay(*jnp.array([y_unit, 1 / t_unit, 0.0]))
        net, data = (
            gffn.Network({"t": 1}, {"y": (start, ["t"])}),
            (t * t_unit, ys * y_unit),
        )
        net = gffn.fit(net, *data, optimizer=gffn.LevenbergMarquardt()).net
        units = np.array([y_unit, 1 / t_unit, y_unit])
        return net.flat_params() / units, gffn.uncertainty(
            net, *data
        ).standard_errors / units

    w, errors = solve(y_unit, t_unit)
    np.testing.assert_allclose(w, [3, 0.7, 0.5], rtol=5e-3)
    np.testing.assert_allclose(errors, solve(1.0, 1.0)[1], rtol=0.02)


@pytest.mark.parametrize(
    "x_unit, y_unit, y_shift", [(1, 8000, 30_000), (1e3, 1e-6, 0), (1e-5, 1, 1000)]
)
def test_a_new_network_fits_data_of_any_scale(float32, x_unit, y_unit, y_shift):
    rng = np.random.default_rng(0)
    xs = rng.uniform(-2, 2, (200, 2))
    ys = y_shift + y_unit * (np.sin(xs[:, 0]) * xs[:, 1] + rng.normal(size=200) / 80)
    net = fit(gffn.mlp([2, 12, 1], key=KEY), x_unit * xs, ys, 100).net
    error = np.mean((np.asarray(net(x_unit * xs))[:, 0] - ys) ** 2)
    assert error**0.5 < y_unit / 80
    # What has been learnt is kept when the optimiser starts afresh.
    assert fit(net, x_unit * xs, ys, 1).history.loss[0] < 1.01 * error


def line(b, x):
    return b[0] * x + b[1]


@pytest.mark.parametrize("centre", [2010, 1e5])
@pytest.mark.parametrize("is_module", [False, True])
def test_a_line_far_from_the_origin_in_float32(float32, centre, is_module):
    xs = centre + np.linspace(-2, 2, 30)
    ys = 0.5 * (xs - centre) + YS / 10
    net = curve(line, 1.0, 1.0) if is_module else linear(1)
    result, expected = fit(net, xs, ys), stats.linregress(xs, ys)
    assert result.stop is Stop.CONVERGED and result.net.dtype == np.float32
    assert_allclose(result.net.flat_params(), expected[:2], rtol=1e-6)
    assert_allclose(
        gffn.uncertainty(result.net, xs, ys).standard_errors,
        [expected.stderr, expected.intercept_stderr],
        rtol=1e-3,
    )
