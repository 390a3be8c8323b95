"""Optax's optimisers and wrappers in `fit`, against the loops that Optax documents."""

from functools import partial

import jax
import jax.numpy as jnp
import jax.random as jr
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from optax import contrib

import gffn
from gffn.train._objective import partition
from gffn.train._protocol import protocol_of

KEY = jr.key(0)
XS = np.random.default_rng(0).normal(size=(6, 2))
YS = np.sin(XS[:, :1]) * XS[:, 1:]
NET = gffn.mlp([2, 3, 1], key=KEY)
SGD = optax.sgd(0.1)
ASCENT = optax.chain(contrib.normalize(), optax.sgd(0.05))


def arrays(net):
    neurons = map(net.neuron, net.nodes)
    return [(np.asarray(own.weight), np.asarray(own.bias)) for own in neurons]


def loss(params, xs=XS, ys=YS):
    (w, b), (v, c) = params
    return jnp.mean((jnp.tanh(xs @ w.T + b[None]) @ v.T + c[None] - ys) ** 2)


GRADIENT = jax.grad(loss)


def by_hand(optimizer, steps, gradient=GRADIENT, point=lambda p: p, **extras):
    @jax.jit
    def step(params, state):
        updates, state = optimizer.update(gradient(params), state, params, **extras)
        return optax.apply_updates(params, updates), state

    params = point(arrays(NET))
    state = jax.jit(optimizer.init)(params)
    for _ in range(steps):
        params, state = step(params, state)
    return params, state


def in_two_runs(optimizer):
    """Five steps, with a break in the middle of a wrapper's cycle."""
    fit = partial(gffn.fit, xs=XS, ys=YS, optimizer=optimizer)
    first = fit(NET, epochs=3)
    return fit(first.net, epochs=2, state=first.state)


def assert_has(net, expected):
    jax.tree.map(partial(assert_allclose, atol=1e-9), arrays(net), expected)


def matrices(params):
    return jax.tree.map(lambda array: array.ndim == 2, params)


@pytest.mark.parametrize(
    "optimizer, is_by_node",
    [
        (optax.chain(optax.clip_by_global_norm(1), optax.adamw(0.1)), False),
        (optax.scale_by_lbfgs(), False),
        (optax.noisy_sgd(0.1, key=0), False),
        (optax.apply_if_finite(SGD, 1), False),
        (optax.flatten(optax.lamb(0.1)), False),
        (optax.masked(SGD, NET.mask(fields="weight")), False),
        (optax.lars(0.1), True),
        (optax.adafactor(0.1), True),
        (optax.sm3(0.1), True),
        (optax.centralize(), True),
        (optax.adamw(0.1, mask=matrices), True),
        (optax.MultiSteps(optax.lamb(0.1), 1000), True),
        (optax.masked(optax.lamb(0.1), NET.mask(fields="weight")), True),
        (optax.stateless_with_tree_map(lambda g, _: jnp.sort(g, axis=-1)), True),
    ],
)
def test_leaves_stay_packed_unless_the_optimiser_could_tell(optimizer, is_by_node):
    assert protocol_of(optimizer, partition(NET)[0], False).is_by_node == is_by_node


@pytest.mark.parametrize("optimizer", [contrib.muon(0.05), optax.novograd(0.05)])
def test_norms_and_shapes_are_those_of_each_nodes_arrays(optimizer):
    assert_has(in_two_runs(optimizer).net, by_hand(optimizer, 5)[0])


def test_a_state_by_node_is_carried_across_an_edit():
    optimizer = optax.novograd(0.05)
    first = in_two_runs(optimizer)
    grown = first.net.add_node("n", gffn.Perceptron(), ["x"], ["y"], key=KEY)
    before, after = first.state[0], gffn.carry_state(first.state, grown, optimizer)[0]
    _, (expected, *_) = by_hand(optimizer, 5)
    (hidden, _), (output, _) = expected.nu
    norms = jax.tree.leaves(after.nu.params["Perceptron.weight"])
    assert_allclose(sorted(norms), sorted([0, hidden, output]))
    old, new = (np.concatenate(jax.tree.leaves(s.mu), None) for s in (before, after))
    assert_array_equal(np.sort(new[new != 0]), np.sort(old))


def test_schedule_free_returns_the_average():
    optimizer = contrib.schedule_free_sgd(0.1)
    params, state = by_hand(optimizer, 5)
    expected = contrib.schedule_free_eval_params(state, params)
    assert_has(in_two_runs(optimizer).net, expected)


def test_lookahead_returns_the_slow_parameters():
    optimizer = optax.lookahead(SGD, 2, 0.5)
    synced = optax.LookaheadParams.init_synced
    params, _ = by_hand(optimizer, 5, lambda p: jax.grad(loss)(p.fast), synced)
    result = in_two_runs(optimizer)
    assert_has(result.net, params.slow)
    carried = gffn.carry_state(result.state, result.net, optimizer)
    jax.tree.map(assert_array_equal, carried, result.state)


@pytest.mark.parametrize("is_opaque, steps", [(False, 4), (True, 5)])
def test_sam_never_returns_an_adversarial_point(is_opaque, steps):
    optimizer = contrib.sam(SGD, ASCENT, opaque_mode=is_opaque)
    expected, _ = by_hand(optimizer, steps, grad_fn=lambda p, _: jax.grad(loss)(p))
    assert_has(in_two_runs(optimizer).net, expected)


def test_dpsgd_clips_each_examples_gradient():
    optimizer = contrib.dpsgd(0.1, 0.05, 0.0, key=0, momentum=0.5)
    each = jax.vmap(jax.grad(loss), (None, 0, 0))
    expected, _ = by_hand(optimizer, 5, lambda p: each(p, XS[:, None], YS[:, None]))
    assert_has(in_two_runs(optimizer).net, expected)


@pytest.mark.parametrize("values, scale", [(1, 0.5**2), (3, 0.5**2), (15, 1)])
def test_a_plateau_is_counted_in_epochs_unless_it_averages_batches(values, scale):
    plateau = contrib.reduce_on_plateau(0.5, patience=2, accumulation_size=values)
    optimizer = optax.chain(optax.sgd(0.0), plateau)
    result = gffn.fit(NET, XS, YS, optimizer=optimizer, batch_size=2, epochs=5, key=KEY)
    assert result.state[1].scale == scale
    assert_allclose(result.state[1].best_value, loss(arrays(NET)))


def test_apply_if_finite_skips_the_batch_that_gives_nan():
    net = gffn.mlp([1, 1], key=KEY).with_flat_params(np.zeros(2))
    result = gffn.fit(
        net,
        np.zeros(3),
        np.array([4.0, -1.0, 4.0]),
        optimizer=optax.apply_if_finite(optax.sgd(0.25), 2),
        loss=lambda outputs, ys: (outputs - jnp.sqrt(ys)) ** 2,
        batch_size=1,
        epochs=3,
        key=KEY,
    )
    assert result.stop is gffn.Stop.EPOCHS and result.state.total_notfinite == 3
    assert_allclose(result.net.flat_params(), [0, 2 - 2 / 2**6])
    assert_allclose(result.history.loss[0], (4 + 1) / 2)


def test_what_cannot_be_done_is_refused():
    def update(updates, state, params, *, temperature, **_):
        return updates, state

    own = optax.GradientTransformationExtraArgs(lambda _: (), update)
    chain = gffn.from_edges([(i, i + 1) for i in range(300)], key=KEY)
    for net, optimizer, message in [
        (NET, own, "cannot run this optimiser.*temperature"),
        (chain, optax.lamb(0.1), "has 600, and the most is 512"),
        (
            NET.add_edges([("x", "y")]).freeze(edges=[("x", "y")]),
            optax.lamb(0.1),
            "a part",
        ),
    ]:
        with pytest.raises(ValueError, match=message):
            gffn.fit(net, XS[:, : net.in_size], YS, optimizer=optimizer)
