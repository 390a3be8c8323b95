"""Networks start where they can learn."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gffn
from gffn import Network, Perceptron
from gffn.neurons import TRANSFERS

from .graphs import normal
from .oracle import assert_close
from .test_network import linear, same


def towers(width, fan_in, size, depth, key):
    """One tower for each transfer function; each node reads some of the level below."""
    rng, nodes, outputs = np.random.default_rng(0), {}, []
    inputs = {f"{transfer} {i}": size for transfer in TRANSFERS for i in range(width)}
    for transfer, below in zip(
        TRANSFERS, np.reshape([*inputs], (-1, width)), strict=True
    ):
        neuron = Perceptron(size, transfer)
        for level in range(depth):
            names = [f"{transfer} {level}.{i}" for i in range(width)]
            nodes |= {n: (neuron, rng.choice(below, fan_in, False)) for n in names}
            below = names
        outputs += below
    return Network(inputs, nodes, outputs, key=key)


@pytest.mark.parametrize(
    "shape",
    [(1, 1, 1, 200), (6, 3, 1, 200), (1, 1, 8, 200), (1, 1, 1, 8)],
    ids=["chain", "graph", "layers", "short chain"],
)
def test_deep_networks_neither_die_nor_explode(float32, shape):
    for seed in range(2):
        net = towers(*shape, jax.random.key(seed))
        y, pullback = gffn.vjp(net, normal(0, 64, net.in_size))
        y, x_bar = (
            np.reshape(np.asarray(array), (64, len(TRANSFERS), -1))
            for array in (y, pullback(normal(1, *y.shape))[1])
        )
        signal, gradient = y.std(0).mean(1), np.sqrt((x_bar**2).mean((0, 2)))
        # Softsign is the weakest: even a chain shrinks its signal to 1 / depth.
        assert ((signal > 2e-4) & (signal < 30)).all(), signal
        assert ((gradient > 2e-4) & (gradient < 30)).all(), gradient


def test_weights_follow_each_nodes_fan_in(key):
    nodes = {"few": (Perceptron(500), ["a"]), "many": (Perceptron(50, "relu"), ["b"])}
    net = Network({"a": 4, "b": 200}, nodes, key=key)
    assert np.std(np.asarray(net.neuron("few").weight)) == pytest.approx(0.5, 0.05)
    assert np.std(np.asarray(net.neuron("many").weight)) == pytest.approx(0.1, 0.05)


def regressors(neurons, n_inputs, key):
    """For each neuron, a hidden layer of it under a linear output of its own."""
    nodes = {f"h{i}": (neuron, ["x"]) for i, neuron in enumerate(neurons)}
    heads = {f"y{name}": (Perceptron(1, "identity"), [name]) for name in nodes}
    return Network({"x": n_inputs}, nodes | heads, key=key)


def errors_after_training(net, xs, ys, n_train, rate, steps):
    """Each output's root mean square error on the examples after the first `n_train`."""
    optimizer = optax.adam(optax.cosine_decay_schedule(rate, steps))
    held_out = np.arange(len(xs))[:, None] >= n_train

    def loss(net):
        squares = (net(xs) - ys) ** 2
        return (squares * ~held_out).sum() / n_train, squares[n_train:].mean(0)

    def step(carry, _):
        net, state = carry
        grads, error = jax.grad(loss, has_aux=True)(net)
        updates, state = optimizer.update(grads, state)
        return (optax.apply_updates(net, updates), state), error

    @jax.jit
    def train(net):
        return jnp.sqrt(
            jax.lax.scan(step, (net, optimizer.init(net)), length=steps)[1][-1]
        )

    return np.asarray(train(net))


def test_every_kind_trains_from_its_own_start(float32, key):
    neurons = [
        *(Perceptron(8, reduction=r) for r in ["sum", "mean", "product", "max", "min"]),
        *(kind(8) for kind in [gffn.RBF, gffn.HyperBF, gffn.GaussianBars]),
        *(
            kind(8)
            for kind in [gffn.Wavelet, gffn.RotatedWavelet, gffn.VectorThreshold]
        ),
        *(kind(8) for kind in [gffn.Quadratic, gffn.DiagonalQuadratic]),
        gffn.Wavelet(8, "mexican_hat"),
    ]
    xs = np.random.default_rng(0).uniform(-1.5, 1.5, (96, 2)).astype(np.float32)
    ys = np.sin(2 * xs[:, :1]) * np.exp(-(xs[:, 1:] ** 2) / 8)
    # A product unit sees nothing but the product of its inputs.
    is_product = [type(n) is Perceptron and n.reduction == "product" for n in neurons]
    ys = np.where(is_product, np.sin(3 * xs.prod(1, keepdims=True)), ys)
    errors = errors_after_training(regressors(neurons, 2, key), xs, ys, 64, 0.05, 400)
    # A plane leaves more than half of the spread.
    assert (errors < 0.4 * ys.std(0)).all(), errors / ys.std(0)


@pytest.mark.parametrize("n_inputs", [1, 2])
def test_rbf_and_wavelet_networks_fit_known_functions_from_data(float32, key, n_inputs):
    u = np.random.default_rng(0).uniform(-1, 1, (300, n_inputs)).astype(np.float32)
    if n_inputs == 1:
        size, ys = 12, np.sin(6 * u) * np.exp(-u / 2)
    else:
        size, ys = 24, np.sin(3 * u[:, :1]) * np.cos(2 * u[:, 1:])
    xs = 50 + 10 * u  # far from where a start without data would look
    net = regressors([gffn.RBF(size), gffn.Wavelet(size)], n_inputs, key)
    net = gffn.init_from_data(net, xs[:200], key=key)
    errors = errors_after_training(net, xs, ys, 200, 0.03, 600)
    assert (errors < [0.03, 0.05][n_inputs - 1]).all(), errors


def test_init_from_data_sees_what_each_node_receives(key):
    inner = Network({"x": 1}, {"bumps": (gffn.RBF(4), ["x"])}, key=key)
    nodes = {
        "scaled": (linear([[1000]], [5000]), ["x"]),
        "inner": (inner, ["scaled"]),
        "cut": (gffn.VectorThreshold(3), ["scaled"]),
        "first": (gffn.GaussianBars(2), ["x"]),
        "twin": (gffn.GaussianBars(2), ["scaled"]),
        **{unit: (gffn.RBF(), ["x"]) for unit in range(4)},
    }
    net = Network({"x": 1}, nodes, key=key).freeze("scaled").tie(["twin", "first"])
    xs = np.linspace(0, 1, 101)[:, None]
    placed = gffn.init_from_data(net, xs, key=key)
    assert same(placed.neuron("scaled"), net.neuron("scaled"))
    quarters = (np.arange(4) + 0.5) / 4
    bumps = jax.device_get(placed.neuron("inner").neuron("bumps"))
    assert_close((np.sort(bumps.centre[:, 0]) - 5000) / 1000, quarters, 0.1)
    assert (np.abs(np.exp(bumps.log_width) - 250) < 50).all()
    cut = jax.device_get(placed.neuron("cut"))
    assert (np.abs(cut.threshold - 5500) < 500).all()
    assert_close(np.abs(cut.weight) * 1000 * xs.std(), np.ones((3, 1)))
    assert np.asarray(placed.neuron("twin").centre).max() < 1
    # Single units that read the same input share it out, as a layer does.
    centres = [placed.neuron(unit).centre.item() for unit in range(4)]
    assert_close(np.sort(centres), quarters, 0.1)


def test_init_from_data_with_constant_or_bad_data(key):
    kinds = [gffn.RBF, gffn.HyperBF, gffn.Wavelet, gffn.Quadratic, Perceptron]
    net = Network(
        {"x": 2}, {kind.__name__: (kind(3), ["x"]) for kind in kinds}, key=key
    )
    placed = gffn.init_from_data(net, np.full((1, 2), 7.0), key=key)
    assert np.isfinite(np.asarray(placed.flat_params())).all()
    assert placed.neuron("RBF").centre.tolist() == [[7, 7]] * 3
    for xs in (np.zeros((0, 2)), np.full((3, 2), np.nan)):
        with pytest.raises(ValueError, match="at least one example, and only finite"):
            gffn.init_from_data(net, xs, key=key)
