"""Each kind's rules, `check_neuron` itself, and the awkward points."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gffn
from gffn import check_neuron
from gffn.neurons import RADIAL, TRANSFERS, WrongRuleError

from .graphs import Gate, Leaky, normal
from .oracle import FUNCTIONS, assert_close

KINDS = {
    "perceptrons": [
        gffn.Perceptron(len(TRANSFERS), [*TRANSFERS]),
        gffn.Perceptron(2, Leaky(np.array(0.1)), reduction="mean"),
        gffn.VectorThreshold(2),
        gffn.DiagonalQuadratic(2),
    ],
    "reductions": [
        gffn.Perceptron(2, reduction=reduction)
        for reduction in ["product", "max", "min", "maxabs", "median"]
    ],
    "bumps": [
        gffn.RBF(2, "gaussian"),
        gffn.RBF(2, "multiquadric", width="input"),
        gffn.GaussianBars(2),
        gffn.Wavelet(2),
        gffn.Wavelet(2, "mexican_hat"),
    ],
    "general": [
        gffn.HyperBF(2, "thin_plate"),
        gffn.HyperBF(1, "inverse_multiquadric"),
        gffn.Quadratic(2),
        gffn.AutodiffNeuron(Gate(np.array([0.5, 2.0]))),
    ],
    "rotated": [gffn.RotatedWavelet(2), gffn.RotatedWavelet(1, "mexican_hat")],
    "parameter-free": [
        gffn.Add(),
        gffn.Multiply(),
        gffn.Concatenate(),
        gffn.Select([2, 0, -1]),
        gffn.Softmax(),
    ],
}


def side_by_side(neurons, key, inputs=(("a", 2), ("b", 1))):
    nodes = {i: (neuron, [*dict(inputs)]) for i, neuron in enumerate(neurons)}
    return gffn.Network(dict(inputs), nodes, key=key)


@pytest.mark.parametrize("group", KINDS)
def test_every_kind_passes_check_neuron(key, group):
    check_neuron(side_by_side(KINDS[group], key), [2, 1], key=key)


def test_check_neuron_passes_right_rules_in_float32(float32, key):
    neurons = [KINDS["perceptrons"][0], gffn.RBF(2), gffn.RotatedWavelet(2)]
    check_neuron(side_by_side(neurons, key), 3, key=key)


class Sine(gffn.AbstractEdgewiseNeuron):
    """`gain * sum(sin(frequency * x))`, with one fault planted on request."""

    fault: str = eqx.field(static=True, default="")
    size: int = eqx.field(static=True, default=2)
    reduction: str = eqx.field(static=True, default="sum")
    frequency: jax.Array | None = None
    gain: jax.Array | None = None

    def parameters(self):
        return {
            "frequency": gffn.PerEdge(lambda draw: draw.noise),
            "gain": gffn.PerUnit(lambda draw: 1.0),
        }

    def term(self, x):
        x = x - x.mean() if self.fault == "mixes" else x
        return jnp.sin(self.frequency * x)

    def term_partials(self, x):
        cosine = jnp.cos(self.frequency * x)
        by_x = cosine * self.frequency * (1.01 if self.fault == "by x" else 1)
        if self.fault == "forgets":
            return by_x, {}
        return by_x, {"frequency": cosine * (1 if self.fault == "by field" else x)}

    def combine(self, total, fan_in):
        return self.gain * total * (self.size if self.fault == "size" else 1)

    def combine_partials(self, total, fan_in):
        by_total = 1.0 if self.fault == "by total" else self.gain
        return by_total, {"gain": -total if self.fault == "by gain" else total}

    def linear_field(self):
        return "frequency" if self.fault == "linear" else None


class Norm(gffn.AbstractGeneralNeuron):
    """`|scale * x|`, with one fault planted on request."""

    fault: str = eqx.field(static=True, default="")
    scale: jax.Array | None = None

    def init(self, fan_in, dtype, key):
        return {"scale": jnp.ones((1, fan_in), dtype)}

    def value(self, x):
        y = jnp.linalg.norm(self.scale * x, axis=1, keepdims=True)
        return y - y.mean() if self.fault == "mixes" else y

    def jvp(self, x, self_dot, x_dot):
        u_dot = self.scale * x_dot + self_dot.scale * x * (self.fault != "jvp")
        return (self.scale * x * u_dot).sum(1, keepdims=True) / self.value(x)

    def vjp(self, x, y_bar):
        u_bar = y_bar * self.scale * x / self.value(x)
        scale_bar = u_bar * x
        if self.fault != "unsummed":
            scale_bar = scale_bar.sum(0, keepdims=True)
        x_bar = u_bar if self.fault == "x_bar" else u_bar * self.scale
        return {"scale": scale_bar * (2 if self.fault == "scale" else 1)}, x_bar


CUBE = gffn.Transfer("cube", lambda z: z**3, lambda z, y: 2 * z**2)


@pytest.mark.parametrize("neuron", [Sine(), Norm()], ids=["edge-wise", "general"])
def test_a_users_neuron_passes(key, neuron):
    check_neuron(neuron, [2, (1, 2)], key=key)


@pytest.mark.parametrize(
    ("neuron", "message"),
    [
        (Sine("by x"), "`term_partials` of Sine is wrong in the derivative by its arg"),
        (Sine("by field"), "`term_partials` of Sine is wrong .* `frequency`"),
        (Sine("forgets"), "`term_partials` of Sine must give .* 'frequency'"),
        (Sine("by total"), "`combine_partials` of Sine is wrong .* its argument"),
        (Sine("by gain"), "`combine_partials` of Sine is wrong .* `gain`"),
        (Sine("mixes"), "`term` of Sine must be elementwise"),
        (Sine("size"), "`combine` of Sine must not depend on `size`"),
        (Sine("linear"), "`linear_field` of Sine is wrong"),
        (Norm("jvp"), "The JVP, `jvp` of Norm, is wrong"),
        (Norm("x_bar"), "The VJP, `vjp` of Norm, is wrong in `x_bar`"),
        (Norm("scale"), "The VJP, `vjp` of Norm, is wrong in `scale`"),
        (Norm("unsummed"), "`vjp` of Norm, is wrong in `scale`: it has shapes"),
        (Norm("mixes"), "`value` of Norm mixes the examples"),
        (gffn.Perceptron(2, CUBE), "`slope` of the transfer function 'cube'"),
        (gffn.Perceptron(2, ["tanh", CUBE]), "`slope` of the transfer function 'cube'"),
    ],
    ids=lambda value: getattr(value, "fault", "") or type(value).__name__,
)
def test_check_neuron_names_a_wrong_rule(key, neuron, message):
    with pytest.raises(WrongRuleError, match=message):
        check_neuron(neuron, [3], key=key)


class Rescaled(Norm):
    def value(self, x):
        divisors = {"count": len(x), "when large": jnp.maximum(abs(x).max(), 10)}
        return super().value(x) / divisors[self.fault]


@pytest.mark.parametrize(
    "neuron",
    [
        Norm("mixes"),
        Rescaled("count"),
        Rescaled("when large"),
        Sine("mixes"),
        gffn.Perceptron(2, gffn.Transfer("softmax", jax.nn.softmax, lambda z, y: y)),
    ],
)
def test_a_neuron_that_mixes_examples_is_refused_even_under_jit(key, neuron):
    with pytest.raises(ValueError, match=r"'y' cannot be built.* mixes"):
        jax.jit(lambda key: gffn.Network({"x": 2}, {"y": (neuron, ["x"])}, key=key))(
            key
        )


def test_check_neuron_finds_a_small_fault_deep_in_a_float32_network(float32, key):
    inner = gffn.Network({"x": 3}, {"bad": (Sine("by x"), ["x"])}, key=key).freeze()
    outer = gffn.Network({"x": 3}, {"inner": (inner, ["x"])})
    with pytest.raises(WrongRuleError, match="`term_partials` of Sine at node 'bad'"):
        check_neuron(outer, [3], key=key)


def test_check_neuron_takes_a_normalised_network(key):
    check_neuron(gffn.mlp([1, 1], key=key).with_batch_norm("y"), 1, key=key)


def test_check_neuron_asks_for_inputs_in_the_domain(key):
    logarithm = gffn.AutodiffNeuron(jnp.log)
    with pytest.raises(ValueError, match="Pass `xs`"):
        check_neuron(logarithm, [2], key=key)
    check_neuron(logarithm, [2], xs=np.exp(normal(0, 5, 2)), key=key)


def test_transfer_functions_follow_their_formulas():
    def pairs(z):
        for transfer in [*TRANSFERS.values(), *RADIAL.values()]:
            own = z * z if transfer in RADIAL.values() else z
            y = transfer(own)
            right = jax.vmap(jax.value_and_grad(FUNCTIONS[transfer.name]))(own)
            yield (y, transfer.slope(own, y)), right

    for actual, expected in jax.jit(lambda z: [*pairs(z)])(np.linspace(-9, 9, 40)):
        assert_close(actual, expected)


def derivatives(net, xs):
    """For each example and output: the value, and two orders by input and parameter."""

    def function(v):
        return net.with_flat_params(v[net.in_size :])(v[: net.in_size])

    def first(v):
        return jax.jacrev(function)(v), (function(v), jax.jacfwd(function)(v))

    def all_orders(v):
        second, (value, direct) = jax.jacfwd(first, has_aux=True)(v)
        return value, direct, first(v)[0], second

    w = np.asarray(net.flat_params())
    points = np.array([np.append(x, w) for x in xs], net.dtype)
    return [*map(np.asarray, jax.jit(jax.vmap(all_orders))(points))]


def test_products_at_zeros_and_ties_in_max(key):
    ones = {"weight": np.ones((1, 3)), "bias": np.zeros(1)}
    neurons = [
        gffn.Perceptron(1, "identity", reduction="product", **ones),
        gffn.Multiply(),
        gffn.Perceptron(1, "identity", reduction="max", **ones),
    ]
    net = side_by_side(neurons, key, dict.fromkeys("abc", 1)).freeze()
    value, direct, backprop, second = derivatives(
        net, [[0, 2, 3], [0, 0, 3], [2, 2, 1]]
    )
    assert value.tolist() == [[0, 0, 3], [0, 0, 3], [4, 4, 2]]
    assert_close(direct, backprop)
    for product in (0, 1):
        assert direct[:2, product].tolist() == [[6, 0, 0], [0, 0, 0]]
        assert second[0, product].tolist() == [[0, 3, 2], [3, 0, 0], [2, 0, 0]]
        assert second[1, product].tolist() == [[0, 3, 0], [3, 0, 0], [0, 0, 0]]
    assert direct[2, 2].tolist() == [0.5, 0.5, 0]
    assert not second[:, 2].any()


CENTRE = np.array([[1000.0, -1000.0]])


def bumps(log_width):
    """Four Gaussians of one width around `CENTRE`, and three wavelets."""
    widths = np.full((1, 2), log_width)
    wavelet = {"translation": CENTRE, "log_dilation": -widths}
    return [
        gffn.RBF(centre=CENTRE, log_width=widths[:, 0]),
        gffn.RBF(width="input", centre=CENTRE, log_width=widths),
        gffn.GaussianBars(weight=np.full((1, 2), 0.5), centre=CENTRE, log_width=widths),
        gffn.HyperBF(
            centre=CENTRE, factor=np.eye(2)[None] * min(np.exp(-log_width), 1e9)
        ),
        gffn.Wavelet(**wavelet),
        gffn.Wavelet(1, "mexican_hat", **wavelet),
        gffn.RotatedWavelet(**wavelet, skew=np.zeros((1, 1))),
    ]


@pytest.fixture(scope="module")
def bump_derivatives():
    """In float32, by `[width, example, kind]`. The widths are 0.1 and exp(-200)."""
    with jax.enable_x64(False):
        nets = [side_by_side(bumps(w), None, {"x": 2}) for w in (np.log(0.1), -200.0)]
        xs = [CENTRE[0], CENTRE[0] + [0.01, 0], [1e5, 1e5], [1e30, -1e30]]
        ws = [np.asarray(net.flat_params()) for net in nets]
        points = np.array([[np.append(x, w) for x in xs] for w in ws], np.float32)

        def function(v):
            return nets[0].with_flat_params(v[2:])(v[:2])

        def orders(v):
            def first(v):
                return jax.jacrev(function)(v), jax.jvp(function, (v,), (v * 0 + 1,))

            # The second derivative is along the first input, and along everything.
            along = np.array([np.eye(len(v))[0], np.ones(len(v))], np.float32)
            return jax.vmap(lambda dot: jax.jvp(first, (v,), (dot,)))(along)

        flat = jax.jit(jax.vmap(orders))(points.reshape(8, -1))
        (first, (value, direct)), (second, _) = jax.tree.map(
            lambda array: np.asarray(array).reshape((2, 4, *array.shape[1:])), flat
        )
    return value[:, :, 0], direct[:, :, 0], first[:, :, 0], second


def test_bumps_are_never_nan(bump_derivatives):
    assert all(np.isfinite(array).all() for array in bump_derivatives)


def test_bumps_on_their_centres(bump_derivatives):
    value, _, first, second = (array[0, 0] for array in bump_derivatives)
    assert value.tolist() == [1, 1, 1, 1, 0, 2, 0]
    assert not first[:, :2].any()
    # With s = 0.1: -1 / s^2 for a Gaussian, 1 / s^2 across a product, -4 / s^2 for a hat.
    rows = [[-100, 0], [-100, 0], [-50, 0], [-100, 0], [0, 100], [-400, 0], [0, 100]]
    assert_close(second[0, :, :2], np.array(rows), 1e-4)


def test_an_rbf_near_1000_does_not_cancel_in_float32(bump_derivatives):
    value, _, first, _ = (array[0, 1] for array in bump_derivatives)
    d = float(np.float32(1000.01)) - 1000
    bump = np.exp(-50 * d * d)
    assert_close(value[[0, 1, 3]], np.full(3, bump), 1e-6)
    assert_close(first[[0, 1, 3], 0], np.full(3, -100 * d * bump), 1e-5)


def test_bumps_vanish_far_away_and_when_their_width_collapses(bump_derivatives):
    assert not any(array[:, 2:].any() for array in bump_derivatives)
    assert bump_derivatives[0][1, 0].tolist() == [1, 1, 1, 1, 0, 2, 0]
    assert bump_derivatives[0][1, 1].tolist() == [0, 0, 0.5, 0, 0, 0, 0]


def test_thin_plate_at_its_centre(key):
    unit = gffn.RBF(1, "thin_plate", centre=np.ones((1, 2)), log_width=np.zeros(1))
    value, direct, backprop, second = derivatives(
        side_by_side([unit], key, {"x": 2}).freeze(), [[1, 1]]
    )
    assert not (value.any() or direct.any() or backprop.any())
    assert second[0, 0].tolist() == [[1, 0], [0, 1]]


def test_a_rotation_stays_one():
    unit = gffn.RotatedWavelet(
        2, translation=np.zeros((2, 3)), skew=5 * normal(0, 2, 3)
    )
    rotation = np.asarray(jax.jit(gffn.RotatedWavelet.rotation)(unit))
    assert_close(rotation @ rotation.mT, np.stack([np.eye(3)] * 2))
    assert_close(np.linalg.det(rotation), np.ones(2))


def test_a_neuron_called_alone_converts_integers_and_needs_its_parameters():
    assert gffn.AutodiffNeuron(lambda x: x / 2)(np.array([1, 3])).tolist() == [0.5, 1.5]
    for neuron in (gffn.Perceptron(2), gffn.HyperBF(2)):
        with pytest.raises(ValueError, match=r"has no `.*` yet"):
            neuron(np.ones(3))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: gffn.Perceptron(0), "positive integer"),
        (lambda: gffn.Perceptron("tanh"), "positive integer"),
        (lambda: gffn.Perceptron(1, "tahn"), "Unknown transfer function 'tahn'"),
        (lambda: gffn.Perceptron(1, eqx.nn.PReLU), "a name or a callable"),
        (lambda: gffn.Perceptron(1, reduction="mode"), "Unknown reduction"),
        (lambda: gffn.RBF(1, "cubic"), "Unknown radial function"),
        (lambda: gffn.RBF(1, width="edge"), "`width` must be"),
        (lambda: gffn.Wavelet(1, "haar"), "`mother` must be"),
        (lambda: gffn.Select([0.5]), "list of integers"),
        (lambda: gffn.AutodiffNeuron(3), "a module or a function"),
        (lambda: gffn.AutodiffNeuron(eqx.nn.Dropout(0.5)), "inference_mode"),
        (lambda: gffn.AutodiffNeuron(eqx.nn.BatchNorm(2, "b", mode="ema")), "no state"),
    ],
)
def test_bad_declarations(make, message):
    with pytest.raises((ValueError, TypeError), match=message):
        make()
