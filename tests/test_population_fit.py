"""`fit` trains each member of a population as it would be trained alone."""

import equinox as eqx
import jax.random as jr
import numpy as np
import optax
import pytest

import gffn
from gffn import Population, Stop
from gffn.train import _members

from .graphs import normal, window_edges
from .oracle import assert_close

XS, YS = normal(0, 10, 2), normal(1, 10, 1)


def net_of(seed, size=4):
    edges = window_edges(2, size, 2, 3, seed)
    return gffn.from_edges(edges, [0, 1], [size + 1], key=jr.key(seed))


def check_as_alone(result, member, alone):
    assert_close(result.net[member], alone.net, 1e-8)
    own = result.history[member]
    assert (result.stop[member], own.best_epoch) == (
        alone.stop,
        alone.history.best_epoch,
    )
    assert_close(own.to_frame().to_numpy(), alone.history.to_frame().to_numpy(), 1e-8)


def test_each_member_has_its_own_norm_best_epoch_and_patience():
    # Seeds of one graph share the compiled program of a network alone.
    first = net_of(0).freeze([3])
    nets = [
        first,
        first.with_flat_params(normal(2, len(first.flat_params()))),
        net_of(1, 7),
    ]
    options = {
        "optimizer": optax.chain(
            optax.clip_by_global_norm(0.1), optax.adamw(0.05, weight_decay=0.5)
        ),
        "batch_size": 4,
        "weights": np.arange(10),
        "validation": (XS + 0.3, YS),
        "patience": 3,
        "key": jr.key(0),
    }
    result = gffn.fit(Population(nets), XS, YS, **options)
    for member in 0, 1:
        check_as_alone(result, member, gffn.fit(nets[member], XS, YS, **options))
    assert len({*map(len, result.history)}) > 1


def test_own_data_resuming_and_a_member_that_turns_nan():
    net = net_of(0)
    nets = [net, net.with_flat_params(1e200 * net.flat_params()), net]
    xs, ys = np.stack([XS, XS, -XS]), np.stack([YS] * 3)
    options = {"optimizer": optax.sgd(0.1, 0.9), "epochs": 5}
    with pytest.warns(RuntimeWarning, match="stopped the members 1, and"):
        result = gffn.fit(Population(nets), xs, ys, **options)
    with pytest.warns(RuntimeWarning):
        check_as_alone(result, 1, gffn.fit(nets[1], XS, YS, **options))
    assert result.stop == (Stop.EPOCHS, Stop.NOT_FINITE, Stop.EPOCHS)
    check_as_alone(result, 2, gffn.fit(net, -XS, YS, **options))
    with pytest.warns(RuntimeWarning):
        resumed = gffn.fit(result.net, xs, ys, state=result.state, **options)
    assert_close(resumed.net[0], gffn.fit(net, XS, YS, **options | {"epochs": 10}).net)
    with pytest.raises(ValueError, match="`state` does not come from this population"):
        gffn.fit(Population([net] * 2), XS, YS, state=result.state, **options)
    with pytest.raises(ValueError, match="first axis has length 3"):
        gffn.fit(result.net, xs, YS)


def test_a_large_member_gets_a_stack_of_its_own():
    small, large = net_of(0), gffn.mlp([2, 30, 30, 1], key=jr.key(0))
    population = Population([small] * 40 + [large] + [small] * 40)
    assert sorted(map(len, _members._stacks(population))) == [1, 80]
    result = gffn.fit(population, XS, YS, optimizer=optax.sgd(0.1, 0.9), epochs=5)
    alone = gffn.fit(small, XS, YS, optimizer=optax.sgd(0.1, 0.9), epochs=5)
    check_as_alone(result, 80, alone)
    assert_close(result.history[40].loss[0], np.mean((large(XS) - YS) ** 2))
    assert np.mean((result.net(XS)[40] - YS) ** 2) < result.history[40].loss[0]


def test_what_needs_a_network_goes_one_by_one():
    net = net_of(0)
    nets = [net, net.freeze(), net.with_flat_params(2 * net.flat_params())]
    options = {"penalty": lambda net: (net.flat_params() ** 2).sum(), "epochs": 3}
    result = gffn.fit(Population(nets), XS, YS, **options)
    check_as_alone(result, 2, gffn.fit(nets[2], XS, YS, **options))
    assert eqx.tree_equal(result.net[1], nets[1])
