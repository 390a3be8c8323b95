"""`attribute`, against its definitions written out node by node."""

import jax
import jax.numpy as jnp
import jax.random as jr
import numpy as np
import pandas as pd
import pytest

import gffn
from gffn.compiler import DEVICES
from gffn.engine import planning_for

from .interpreter import by_numpy
from .oracle import Oracle, assert_close

KEY = jr.key(0)
METHODS = ["deeplift", "integrated_gradients", "knockout"]
XS, BASELINES = np.split(np.random.default_rng(0).normal(size=(7, 5)), [5])
back_ends = pytest.mark.parametrize("device", ["cpu", "portable"])


def random_network(neurons, count):
    """Has skip edges, a constant, dead ends, and two outputs."""
    rng, inputs = np.random.default_rng(1), {"a": 1, "b": 3, "c": 1}
    nodes = {"constant": (gffn.Perceptron(), [])}
    for i in range(count):
        sources = rng.choice([*inputs, *nodes][-12:], 3, replace=False).tolist()
        nodes[f"n{i}"] = neurons[i % len(neurons)], sources
    net = gffn.Network(inputs, nodes, [f"n{count - 1}", f"n{count - 4}"], key=KEY)
    w = np.asarray(net.flat_params())
    return net.with_flat_params(w + 0.2 * rng.normal(size=w.shape))


SUMS = [gffn.Perceptron(2, reduction="mean"), gffn.GaussianBars(), gffn.Concatenate()]


@pytest.fixture(scope="module")
def net():
    """More nodes than one word of the native knock-outs' set has bits."""
    return random_network(SUMS, 35)


class ByHand:
    def __init__(self, net):
        self.net = net
        self.nodes = {k: jax.device_get(own) for k, own in net.unpack().items()}

    def unit(self, name, values):
        """A node's inputs, its terms, their total and its value."""
        neuron, sources = self.nodes[name]
        x = np.concatenate([np.zeros(0), *(values[source] for source in sources)])
        if isinstance(neuron, gffn.Concatenate):
            return x, np.diag(x), x, x
        if isinstance(neuron, gffn.Perceptron):
            terms = neuron.weight * x / len(x) if len(x) else neuron.weight
            return x, terms, terms.sum(1), np.tanh(terms.sum(1) + neuron.bias)
        u = (x - neuron.centre) / np.exp(neuron.log_width)
        terms = neuron.weight * np.exp(-(u**2) / 2)
        return x, terms, terms.sum(1), terms.sum(1)

    def values(self, x, held=frozendict()):
        values = dict(zip("abc", np.split(x, [1, 4]), strict=True)) | held
        for name in self.nodes:
            values.setdefault(name, self.unit(name, values)[-1])
        return values

    def y(self, values):
        return np.concatenate([values[name] for name in self.net.outputs])

    def knockout(self, x, baseline):
        y, shares = self.y(self.values(x)), []
        for name, value in self.values(baseline).items():
            effect = y - self.y(self.values(x, {name: value}))
            shares += [(name, np.outer(effect, np.ones(len(value)) / len(value)))]
        return np.hstack([dict(shares)[name] for name in self.net.graph.names])

    def deeplift(self, x, baseline):
        here, there, count = self.values(x), self.values(baseline), self.net.out_size
        m = {name: np.zeros((count, len(value))) for name, value in here.items()}

        def add(names, joined):
            ends = np.cumsum([len(here[name]) for name in names], dtype=int)
            for name, own in zip(names, np.split(joined, ends, 1), strict=False):
                m[name] += own

        def ratio(a, b):  # what does not move has no share, whatever its multiplier
            return a / np.where(b == 0, 1, b)

        add(self.net.outputs, np.eye(count))
        for name in reversed(self.nodes):
            pairs = zip(self.unit(name, here), self.unit(name, there), strict=True)
            dx, d_terms, d_total, dy = (a - b for a, b in pairs)
            add(self.nodes[name][1], m[name] * ratio(dy, d_total) @ ratio(d_terms, dx))
        return np.hstack([m[n] * (here[n] - there[n]) for n in self.net.graph.names])


@back_ends
@pytest.mark.parametrize("method", ["deeplift", "knockout"])
def test_shares_are_as_defined_and_averaged_over_baselines(net, method, device):
    net = net if device == "cpu" else random_network(SUMS, 7)  # less to compile
    shares = getattr(ByHand(net), method)
    expected = [np.mean([shares(x, b) for b in BASELINES], 0) for x in XS]
    with planning_for(DEVICES[device]):
        found = gffn.attribute(net, XS, method, BASELINES)
    assert_close(found.array, np.stack(expected))
    assert found["b"].shape == (5, net.out_size, 3)


def test_deeplift_is_complete_with_more_baselines_than_examples(net):
    found = gffn.attribute(net, BASELINES[0], baseline=XS)
    expected = np.mean([ByHand(net).deeplift(BASELINES[0], x) for x in XS], 0)
    assert_close(found.array, expected)
    assert_close(found.array[:, :5].sum(1), net(BASELINES[0]) - net(XS).mean(0))


@pytest.fixture(scope="module")
def general():
    neurons = [gffn.Perceptron(2, reduction="product"), gffn.HyperBF(1), gffn.Softmax()]
    return random_network(neurons, 5)


def test_integrated_gradients_are_the_path_integral(general):
    oracle, w = Oracle(general), general.flat_params()

    def integrand(t, x, baseline):
        def values(t):
            return oracle.values(w, baseline + t * (x - baseline))

        here, dots = jax.jvp(values, (t,), (1.0,))
        zeros = jax.tree.map(jnp.zeros_like, here)
        slopes = jax.jacrev(oracle, 2)(w, baseline + t * (x - baseline), zeros)
        return jnp.hstack([slopes[n] * dots[n] for n in general.graph.names])

    ts = (np.arange(2000) + 0.5) / 2000
    every = jnp.vectorize(integrand, signature="(),(i),(i)->(o,u)")
    expected = by_numpy(every)(ts, XS[:, None, None], BASELINES[:, None]).mean((1, 2))
    found = gffn.attribute(general, XS, "integrated_gradients", BASELINES)
    assert_close(found.array, expected, 1e-5)
    assert_close(found.array[..., :5].sum(2), general(XS) - general(BASELINES).mean(0))


def test_a_general_or_nested_node_is_knocked_out_whole(general):
    nodes = {
        "first": (gffn.Perceptron(5), ["x"]),
        "inner": (general, ["first"]),
        "y": (gffn.Perceptron(), ["inner", "x"]),
    }
    net = gffn.Network({"x": 5}, nodes, key=KEY)
    held = np.tile(net.node_outputs(np.zeros(5))["inner"], (len(XS), 1))
    expected = net(XS) - jax.vmap(net.neuron("y"))(held, XS)
    found = gffn.attribute(net, XS, "knockout")
    assert_close(found["inner"].sum(-1), expected)
    assert_close(found["first"].sum(-1), expected)


@pytest.mark.parametrize(
    ("neuron", "cause"),
    [
        (gffn.Perceptron(reduction="product"), "takes the product"),
        (gffn.Perceptron(reduction="max"), "takes the max"),
        (gffn.Softmax(), "has a Softmax"),
        (gffn.Perceptron(3, jax.nn.softmax), "mixes its units"),
    ],
)
def test_deeplift_names_what_it_cannot_rescale(neuron, cause):
    net = gffn.Network({"x": 5}, {"y": (neuron, ["x"])}, key=KEY)
    with pytest.raises(ValueError, match=f"'y' .*{cause}.* integrated gradients"):
        gffn.attribute(net, XS)


def test_deeplift_takes_any_elementwise_function_and_ignores_what_follows_of():
    nodes = {
        "h": (gffn.Perceptron(3, lambda z: jnp.cbrt(z) + z**2), ["x"]),
        "y": (gffn.Softmax(), ["h"]),
    }
    net = gffn.Network({"x": 5}, nodes, key=KEY)
    found = gffn.attribute(net, XS, of="h")
    assert_close(found["x"].sum(-1), net.node_outputs(XS)["h"])
    assert not found["y"].any()


@back_ends
def test_secants_survive_rounding_at_any_scale(device, float32):
    weight = np.ones((1, 2), np.float32)
    nodes = {
        name: (gffn.Perceptron(1, name, weight=weight, bias=weight[0, :1] * 0), ["x"])
        for name in ("relu", "logistic")
    }
    xs = np.float32([[3e-20, -1e-20], [1, -1], [1, -1 + 2**-23]])
    with planning_for(DEVICES[device]):
        found = gffn.attribute(gffn.Network({"x": 2}, nodes), xs, baseline=-xs[0])["x"]
    np.testing.assert_allclose(
        found[0, 0], xs[0], 1e-6
    )  # half the run is past the kink
    np.testing.assert_allclose(found[:, 1], (xs + xs[0]) / 4, 1e-6)


@pytest.fixture(scope="module")
def small():
    edges = [("g", "p"), ("h", "p"), ("h", "q"), ("p", "y"), ("q", "y")]
    return gffn.from_edges(edges, key=KEY)


@pytest.mark.parametrize("method", METHODS)
def test_shares_can_be_differentiated(small, method):
    def size(w):
        return (
            gffn.attribute(small.with_flat_params(w), XS[:, :2], method).array ** 2
        ).sum()

    w = np.asarray(small.flat_params())
    v = np.random.default_rng(0).normal(size=w.shape)
    expected = (size(w + 1e-6 * v) - size(w - 1e-6 * v)) / 2e-6
    assert_close(jax.grad(size)(w) @ v, expected, 1e-6)


def test_examples_and_baselines_go_by_name(small):
    frame = pd.DataFrame(XS[:, :2], [*"vwxyz"], ["g", "h"])
    found = gffn.attribute(small, frame[["h", "g"]], baseline=frame.mean()[::-1])
    expected = gffn.attribute(small, XS[:, :2], baseline=XS[:, :2].mean(0))
    assert_close(found.array, expected.array)
    assert found.to_frame().index.tolist() == [(row, "y") for row in "vwxyz"]


def test_one_number_is_a_baseline_also_as_an_array(small):
    expected = gffn.attribute(small, XS[:, :2], baseline=[0.3, 0.3]).array
    for number in 0.3, jnp.array(0.3):
        assert_close(gffn.attribute(small, XS[:, :2], baseline=number).array, expected)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "shap"}, "`method` must be"),
        ({"steps": 0}, "`steps` must be"),
        ({"steps": 10**9}, "`steps` must be"),
        ({"of": []}, "at least one node"),
        ({"baseline": np.zeros((0, 2))}, "at least one example"),
        ({"baseline": np.zeros(3)}, "2 input values"),
        ({"baseline": [None, 0]}, "`baseline` must hold real numbers"),
    ],
)
def test_bad_arguments_are_named(small, options, message):
    with pytest.raises(ValueError, match=message):
        gffn.attribute(small, XS[:, :2], **options)
