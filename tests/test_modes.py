"""Inference mode, and networks inside the module of a node."""

import equinox as eqx
import jax
import numpy as np
import optax
import pytest

import gffn
from gffn import Network, Perceptron

KEY, XS = jax.random.key(0), np.ones((64, 1))


class Doubling(eqx.Module):
    net: Network
    factor: jax.Array

    def __call__(self, x):
        return self.factor * self.net(x)


@pytest.fixture(scope="module")
def noisy():
    """The identity, unless dropout makes it 0 or twice its input."""
    copy = Perceptron(1, "identity", weight=[[1]], bias=[0])
    return Network({"x": 1}, {"h": (copy, ["x"]), "y": (copy, ["h"])}).with_dropout(0.5)


def node(neuron):
    return Network({"x": 1}, {"n": (neuron, ["x"])})


def in_module(net):
    return node(Doubling(net, np.array(2.0)))


def values(net, key=KEY):
    return set(net(XS, key=key).ravel().tolist())


def test_inference_mode_turns_dropout_off_and_adds_no_leaf(noisy):
    off, _ = eqx.nn.inference_mode([noisy, noisy])
    assert values(off) == {1} and values(eqx.nn.inference_mode(off, False)) == {0, 2}
    gradient = jax.grad(lambda net: net(XS, key=KEY).mean())(off)
    assert gradient.flat_params().tolist() == [1, 1, 1, 1]
    params, rest = eqx.partition(noisy, eqx.is_array)
    assert values(eqx.combine(params, eqx.nn.inference_mode(rest))) == {1}
    for derived in off.freeze("h"), off.with_outputs("h"), node(off):
        assert values(derived) == {1}


def test_a_network_in_a_module_keeps_its_dropout(noisy):
    outer = in_module(noisy)
    assert values(outer) == {0, 4} and values(outer, None) == {2}
    assert values(in_module(outer)) == {0, 8}
    slopes = jax.grad(lambda xs: outer(xs, key=KEY).sum())(XS)
    assert (slopes == outer(XS, key=KEY)).all()
    assert values(in_module(eqx.nn.inference_mode(noisy))) == {2}
    assert values(node(eqx.nn.inference_mode(outer))) == {2}
    with pytest.raises(ValueError, match="network with dropout"):
        node(Perceptron(1, noisy))


def test_a_network_in_a_module_stays_frozen(noisy, tmp_path):
    gffn.save(tmp_path / "net.npz", node(in_module(noisy.freeze("h"))).unfreeze())
    outer = gffn.load(tmp_path / "net.npz", custom=[Doubling])
    assert len(outer.flat_params()) == 3
    optimizer = optax.adamw(0.1, weight_decay=0.5)
    trained = gffn.fit(outer, XS, XS, optimizer=optimizer, epochs=2, key=KEY).net
    inner = trained.neuron("n").neuron("n").module.net
    assert inner.neuron("h").weight == 1 != inner.neuron("y").weight
