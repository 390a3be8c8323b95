"""`Spline` against SciPy and the node-by-node evaluator, and what is built around it."""

import equinox as eqx
import jax
import matplotlib
import numpy as np
import pytest
from scipy.interpolate import BSpline

import gffn
from gffn.engine import planning_for
from gffn.engine.native import has_native_band

from .graphs import PLANS, normal, perturbed
from .interpreter import by_numpy
from .oracle import Oracle, assert_close
from .test_random_graphs import check

KEY = jax.random.key(0)


def network(inputs, **nodes):
    return perturbed(gffn.Network(inputs, nodes, key=KEY))


def by_scipy(neuron, x, order=0):
    """The spline part of each edge, as `[points, size, fan_in]`."""
    (low, high), degree = neuron.span, neuron.degree
    places = np.arange(-degree, neuron.intervals + degree + 1)
    knots = low + places * (high - low) / neuron.intervals
    windows = np.lib.stride_tricks.sliding_window_view(knots, degree + 2)
    basis = [
        np.where((t[0] <= x) & (x < t[-1]), BSpline.basis_element(t)(x, order), 0)
        for t in windows
    ]
    return np.einsum("kp,ujk->puj", basis, neuron.coefficients)


@pytest.fixture(scope="module")
def mixed():
    return network(
        {"a": 1, "b": 2},
        s=(gffn.Spline(2, 4, 2), ["a", "b"]),
        t=(gffn.Spline(1, 4, 2, (0.5, 2)), ["a", "b"]),
        p=(gffn.Perceptron(), ["s", "a"]),
        y=(gffn.Spline(1, 4, 2, (-3, 1)), ["p", "t"]),
    )


@pytest.mark.parametrize("degree", [0, 1, 3, 4])
def test_values_and_slopes_on_knots_and_beyond_the_span(degree):
    coefficients = normal(0, 1, 1, 4 + degree)
    neuron = gffn.Spline(
        1, 4, degree, (1, 3), weight=[[0.0]], coefficients=coefficients
    )
    net = gffn.Network({"x": 1}, {"y": (neuron, ["x"])})
    x = np.append(np.arange(-2, 6, 0.125), [-1e30, 1e30])
    y, slope = gffn.jvp(net, x[:, None], None, np.ones(1))
    assert_close(y, by_scipy(neuron, x)[:, 0])
    assert_close(slope, by_scipy(neuron, x, 1)[:, 0])


def test_graphs_with_several_spans(mixed):
    check(mixed, ["cpu", "gpu", "small turns"])
    assert [name for name in mixed.params if "Spline" in name] == [
        "Spline.weight",
        "Spline.coefficients",
    ]


def test_dense_layers():
    net = network({"x": 3}, h=(gffn.Spline(19), ["x"]), y=(gffn.Spline(1), ["h"]))
    assert has_native_band(net.structure.circuit.family(0))
    check(net, ["cpu", "gpu"])


def test_the_jacobian_and_the_rules(mixed):
    xs = normal(0, 3, 3)
    expected = by_numpy(jax.jacfwd(Oracle(mixed).batch))(mixed.flat_params(), xs)
    assert_close(gffn.jacobian(mixed, xs), expected)
    gffn.check_neuron(gffn.Spline(2), [2], key=KEY)


@pytest.mark.parametrize("method", ["deeplift", "knockout"])
def test_attributions_of_a_sum_are_its_terms(method):
    net = network({"x": 1, "z": 1}, y=(gffn.Spline(1, span=(0, 2)), ["x", "z"]))
    x, neuron = np.array([0.4, 1.7]), net.neuron("y")
    terms = by_scipy(neuron, np.array([0.4, 0]))[:, 0, 0]
    expected = terms[0] - terms[1] + neuron.weight[0, 0] * 0.4 / (1 + np.exp(-0.4))
    for plan in "cpu", "gpu":
        with planning_for(PLANS[plan]):
            assert_close(gffn.attribute(net, x, method=method)["x"].item(), expected)


def test_deeplift_is_complete(mixed):
    xs = normal(0, 3, 3)
    shares = gffn.attribute(mixed, xs)
    total = sum(np.asarray(shares[name]).sum(-1) for name in mixed.inputs)
    assert_close(total, np.asarray(mixed(xs)) - np.asarray(mixed(0 * xs)))


def test_a_population_gives_each_member_its_span():
    nets = [network({"x": 2}, y=(gffn.Spline(1, 2, 1, (-1, n)), ["x"])) for n in (1, 2)]
    xs = normal(0, 3, 2)
    gradient = jax.grad(lambda model: (model(xs) ** 2).sum())
    for net, found in zip(nets, gradient(gffn.Population(nets)), strict=True):
        expected = jax.grad(lambda w: (Oracle(net).batch(w, xs) ** 2).sum())  # noqa: B023
        assert_close(found.flat_params(), by_numpy(expected)(net.flat_params()))


def test_files_and_edits_keep_each_span(mixed, tmp_path):
    gffn.save(tmp_path / "net.npz", mixed)
    assert eqx.tree_equal(gffn.load(tmp_path / "net.npz"), mixed)
    assert eqx.tree_equal(gffn.from_networkx(gffn.to_networkx(mixed)), mixed)
    grown, xs = mixed.add_edges([("s", "y")], key=KEY), normal(0, 19, 3)
    assert grown.neuron("t").span == (0.5, 2)
    assert_close(grown(xs), mixed(xs))


@pytest.mark.parametrize(
    "bad",
    [
        {"intervals": 0},
        {"intervals": 2.5},
        {"degree": -1},
        {"degree": 16},
        {"span": (1, 1)},
        {"span": (0, np.inf)},
        {"span": 3},
    ],
)
def test_a_grid_that_makes_no_sense_is_refused(bad):
    with pytest.raises(ValueError, match=f"`{next(iter(bad))}` must be"):
        gffn.Spline(1, **bad)


def test_init_from_data_fits_each_span_to_what_its_node_receives():
    inner = network({"u": 1}, v=(gffn.Spline(), ["u"]))
    net = network(
        {"x": 1, "z": 1},
        a=(gffn.Spline(), ["x"]),
        frozen=(gffn.Spline(), ["z"]),
        tied=(gffn.Spline(), ["frozen"]),
        inner=(inner, ["a"]),
    )
    net = net.freeze("frozen", fields="coefficients").tie(["a", "tied"])
    xs = 50 + 10 * normal(0, 40, 2)
    net = gffn.init_from_data(net, xs, key=KEY)
    for neuron, x in (
        (net.neuron("a"), xs[:, 0]),
        (net.neuron("inner").neuron("v"), np.asarray(net.node_outputs(xs)["a"])),
    ):
        low, high = neuron.span
        assert low < x.min() and x.max() < high and high - low < 1.2 * np.ptp(x)
    assert net.neuron("frozen").span == (-1, 1)
    assert net.neuron("tied").span == net.neuron("a").span


@pytest.mark.parametrize("degree", [0, 3])
def test_refining_is_the_least_squares_fit(degree):
    old = gffn.Spline(2, 5, degree, coefficients=normal(0, 2, 3, 5 + degree))
    x = np.linspace(-1, 1, 50, endpoint=False) + 0.001
    assert_close(by_scipy(old.refined(15), x), by_scipy(old, x))
    new = old.refined(7, (-4, 3))
    x = np.linspace(-4, 3, 7000, endpoint=False) + 0.0005
    each = gffn.Spline(
        7 + degree, 7, degree, (-4, 3), coefficients=np.eye(7 + degree)[:, None]
    )
    best = np.linalg.lstsq(by_scipy(each, x)[..., 0], by_scipy(old, x).reshape(-1, 6))[
        0
    ]
    assert_close(new.coefficients, best.T.reshape(2, 3, -1), 1e-3)


def test_refine_keeps_the_function_its_ties_and_what_is_frozen():
    inner = network({"u": 2}, v=(gffn.Spline(span=(-9, 9)), ["u"]))
    net = network(
        {"x": 1, "z": 1},
        a=(gffn.Spline(), ["x"]),
        b=(gffn.Spline(), ["z"]),
        inner=(inner, ["a", "b"]),
        y=(gffn.Perceptron(), ["inner"]),
    )
    net, xs = net.tie(["a", "b"]).freeze("inner"), np.tanh(normal(0, 19, 2))
    fine = gffn.refine(net, 10)
    assert len(fine.flat_params()) == 1 + 13 + 2
    assert fine.neuron("inner").neuron("v").intervals == 10
    assert_close(fine(xs), net(xs))

    normalised = gffn.refine(net.with_batch_norm(["inner"]), 10)
    assert_close(normalised(xs), net(xs), 1e-4)

    xs[0, 1] = 3
    wide = gffn.refine(net, 200, xs)
    assert wide.neuron("a").span == wide.neuron("b").span == (-1, 3.2)
    assert_close(wide(xs), net(xs), 1e-6)
    constant = gffn.refine(network({"x": 1}, y=(gffn.Spline(2), [])), 10)
    assert constant.neuron("y").coefficients.shape == (2, 0, 13)
    with pytest.raises(ValueError, match="no `Spline`"):
        gffn.refine(gffn.mlp([1, 1], key=KEY), 10)


def test_no_span_covers_nan():
    broken = gffn.Perceptron(bias=[np.nan])
    net = network({"x": 1}, h=(broken, ["x"]), y=(gffn.Spline(), ["h"])).freeze("h")
    with pytest.raises(ValueError, match="no span covers"):
        gffn.refine(net, 10, np.ones((2, 1)))
    with pytest.raises(ValueError, match="no span covers"):
        gffn.init_from_data(net, np.ones((2, 1)), key=KEY)


def test_prune_judges_an_edge_by_its_whole_function():
    weight, coefficients = np.array([[0, 0.01, 0.001]]), np.zeros((1, 3, 53))
    coefficients[0, 0, 31] = 0.6  # a narrow bump of height 0.4
    neuron = gffn.Spline(1, 50, 3, (40, 50), weight=weight, coefficients=coefficients)
    net = gffn.Network(dict.fromkeys("abc", 1), {"y": (neuron, [*"abc"])})
    assert net.prune(below=0.39).graph.predecessors("y") == ("a", "b")
    assert net.prune(below=0.41).graph.predecessors("y") == ("b",)


def test_plot_edges(mixed):
    matplotlib.use("Agg")
    axes = gffn.plot_edges(mixed, "t")
    assert [line.get_label() for line in axes.lines] == ["a", "b[0]", "b[1]"]
    (x, y), neuron = axes.lines[2].get_data(), mixed.neuron("t")
    assert (x[0], x[-1]) == (0.5, 2)
    assert_close(y, by_scipy(neuron, x)[:, 0, 2] + neuron.weight[0, 2] * jax.nn.silu(x))
    assert len(gffn.plot_edges(mixed, "s", unit=1, ax=axes).lines) == 6
    matplotlib.pyplot.close("all")
    with pytest.raises(ValueError, match="but not 2"):
        gffn.plot_edges(mixed, "s", unit=2)
