"""`fit` on a normalised network, against a loop over `on_batch`."""

import equinox as eqx
import jax
import numpy as np
import optax
import pytest

import gffn
from gffn.train._batches import Batches

from .graphs import normal
from .oracle import assert_close

KEY = jax.random.key(0)
ADAMW = optax.adamw(0.05, weight_decay=0.5)


def problem(count):
    net = gffn.mlp([3, 2, 1], key=KEY).with_batch_norm(momentum=0.3)
    return net, 2 + normal(0, count, 3), normal(1, count, 1)


@jax.jit
def step(net, state, xs, ys):
    def loss(w):
        outputs, moved = net.with_flat_params(w).on_batch(xs)
        return ((outputs - ys) ** 2).mean(), moved

    grad, moved = jax.grad(loss, has_aux=True)(w := net.flat_params())
    updates, state = ADAMW.update(grad, state, w)
    return moved.with_flat_params(w + updates), state


@pytest.mark.parametrize(("count", "sizes"), [(11, [4, 4, 3]), (9, [4, 4]), (5, [5])])
def test_it_takes_each_batch_as_it_is_and_leaves_out_a_lone_example(count, sizes):
    net, xs, ys = problem(count)
    result = gffn.fit(net, xs, ys, optimizer=ADAMW, epochs=2, batch_size=4, key=KEY)
    state, random = ADAMW.init(net.flat_params()), Batches(count, 4, None, KEY).random
    for _ in range(2):
        for rows in np.split(random.permutation(count), np.cumsum(sizes))[:-1]:
            net, state = step(net, state, xs[rows], ys[rows])
    assert_close(result.net, net)


def test_validation_sees_the_running_statistics_of_its_epoch():
    net, xs, ys = problem(4)
    held = xs[:3] + 0.1, ys[:3]
    result = gffn.fit(net, xs, ys, optimizer=ADAMW, epochs=3, validation=held)
    nets, state = [net], ADAMW.init(net.flat_params())
    for _ in range(3):
        net, state = step(net, state, xs, ys)
        nets.append(net)
    losses = np.array([((own(held[0]) - held[1]) ** 2).mean() for own in nets])
    assert_close(result.history.validation_loss, losses[1:])
    assert losses.argmin() > 0
    assert_close(result.net, nets[losses.argmin()])


def test_inference_mode_trains_with_fixed_statistics():
    net, xs, ys = problem(4)
    result = gffn.fit(eqx.nn.inference_mode(net), xs, ys, optimizer=ADAMW, epochs=1)
    assert_close(result.history.loss[0], ((net(xs) - ys) ** 2).mean())
    assert eqx.tree_equal(result.net.frozen, net.frozen)


def test_a_batch_of_one_is_refused():
    with pytest.raises(ValueError, match="two or more examples in a batch"):
        gffn.fit(*problem(4), batch_size=1, key=KEY)
