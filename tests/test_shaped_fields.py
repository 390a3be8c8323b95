"""`PerEdge` and `PerUnit` fields with several numbers for each edge or unit."""

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.random as jr
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import gffn
from gffn.engine import planning_for
from gffn.engine.native import walkable
from gffn.network import by_node
from gffn.neurons import rule_comparisons

from .graphs import PLANS, normal
from .interpreter import by_numpy
from .oracle import assert_close
from .test_random_graphs import value_jvp_vjp

KEY = jr.key(0)


class Powers(gffn.AbstractEdgewiseNeuron):
    """An edge gives `weight * x + powers @ (x**2, x**3)`; a unit adds up `offsets`."""

    size: int = eqx.field(static=True, default=2)
    powers: jax.Array | None = None
    weight: jax.Array | None = None
    offsets: jax.Array | None = None
    gain: jax.Array | None = None
    shape: tuple = eqx.field(static=True, default=(2,))
    reduction: str = eqx.field(static=True, default="sum")

    def parameters(self):
        return {
            "offsets": gffn.PerUnit(lambda draw: draw.noise, (1, 3)),
            "powers": gffn.PerEdge(lambda draw: draw.noise / draw.fan_in, self.shape),
            "gain": gffn.PerUnit(lambda draw: 1.0),
            "weight": gffn.PerEdge(lambda draw: draw.noise),
        }

    def term(self, x):
        return self.weight * x + (self.powers * jnp.stack([x**2, x**3], -1)).sum(-1)

    def term_partials(self, x):
        slope = self.weight + (self.powers * jnp.stack([2 * x, 3 * x**2], -1)).sum(-1)
        return slope, {"weight": x, "powers": jnp.stack([x**2, x**3], -1)}

    def combine(self, total, fan_in):
        return self.gain * total + self.offsets.sum((-2, -1))

    def combine_partials(self, total, fan_in):
        return self.gain, {"gain": total, "offsets": 1.0}


@pytest.fixture(scope="module")
def net():
    nodes = {
        "both": (gffn.Concatenate(), ["x", "y"]),
        "a": (Powers(), ["x", "y"]),
        "b": (Powers(), ["y", "x"]),
        "c": (Powers(1), ["both"]),
        "out": (gffn.Perceptron(), ["a", "b", "c"]),
    }
    return gffn.Network({"x": 2, "y": 1}, nodes, key=KEY)


def test_the_flat_vector_and_the_leaves_keep_an_edges_numbers_together(net):
    numbered = net.with_flat_params(np.arange(float(len(net.flat_params()))))
    a, b = numbered.neuron("a"), numbered.neuron("b")
    units = np.arange(26).reshape(2, 13)
    assert_array_equal(a.powers, units[:, :6].reshape(2, 3, 2))
    assert_array_equal(a.weight, units[:, 6:9])
    assert_array_equal(a.offsets, units[:, None, 9:12])
    assert_array_equal(a.gain, units[:, 12])
    assert_array_equal(
        numbered.params["Powers.powers"][:24], np.ravel([a.powers, b.powers])
    )
    assert_array_equal(by_node(numbered).params["Powers.powers"].arrays[1], b.powers)


def test_a_declaration_keeps_what_it_gives_and_draws_the_rest():
    powers = np.arange(12.0).reshape(2, 3, 2)
    nodes = {"a": (Powers(), ["x"]), "b": (Powers(powers=powers), ["x"])}
    net = gffn.Network({"x": 3}, nodes, key=KEY)
    assert_array_equal(net.neuron("b").powers, powers)
    assert len(np.unique(net.neuron("a").powers)) == 12
    with pytest.raises(ValueError, match=r"`powers` has shape \(2, 3\).*\(2, 3, 2\)"):
        gffn.Network({"x": 3}, {"a": (Powers(powers=powers[..., 0]), ["x"])}, key=KEY)


@pytest.mark.parametrize("shape", [2, (0,), (2.0,)])
def test_an_impossible_shape_is_refused(shape):
    with pytest.raises(ValueError, match="`shape` of `powers` must be a tuple"):
        gffn.Network({"x": 3}, {"a": (Powers(shape=shape), ["x"])}, key=KEY)


def test_the_neuron_and_its_rules_run_alone(net):
    a, x = net.neuron("a"), np.array([0.5, -1, 2])
    expected = a.weight @ x + a.powers[..., 0] @ x**2 + a.powers[..., 1] @ x**3
    assert_allclose(a(x), expected + a.offsets.sum((1, 2)))
    compare = jax.jit(lambda a, xs: rule_comparisons(a, xs, ((3,),), None, "a"))
    for comparison in compare(a, np.stack([x, x / 3])):
        comparison.check()


def test_edits_move_all_numbers_of_an_edge(net):
    without = net.remove_nodes("x")
    for name, kept in ("a", [2]), ("b", [0]), ("c", [2]):
        assert_array_equal(
            without.neuron(name).powers, net.neuron(name).powers[:, kept]
        )
        assert_array_equal(without.neuron(name).offsets, net.neuron(name).offsets)
    grown = net.add_edges([("c", "a")], key=KEY).neuron("a")
    assert_array_equal(grown.powers[:, :3], net.neuron("a").powers)
    assert not grown.powers[:, 3].any() and not grown.weight[:, 3].any()


def test_pruning_sees_all_numbers_of_an_edge():
    powers = np.array([[[0, 0], [0, 1.0], [0, 0]]])
    neuron = Powers(1, powers, weight=np.array([[0, 0, 1.0]]))
    net = gffn.Network(dict.fromkeys("xyz", 1), {"a": (neuron, [*"xyz"])}, key=KEY)
    assert net.prune(below=0.5).graph.predecessors("a") == ("y", "z")


def test_edges_are_tied_and_frozen_whole(net):
    count = len(net.flat_params())
    tied = net.tie_edges([("x", "a"), ("x", "b")])
    assert len(tied.flat_params()) == count - 12
    assert_array_equal(tied.neuron("b").powers[:, 1:], net.neuron("a").powers[:, :2])
    assert len(net.freeze(edges=[("y", "a")]).flat_params()) == count - 6
    assert len(net.freeze("c", fields="offsets").flat_params()) == count - 3


def test_files_and_graphs_hold_them(net, tmp_path):
    scalar = gffn.Network({"x": 1}, {"a": (Powers(1), ["x"])}, key=KEY)
    for own in net, scalar:
        gffn.save(tmp_path / "net.npz", own)
        assert eqx.tree_equal(gffn.load(tmp_path / "net.npz", [Powers]), own)
        assert eqx.tree_equal(gffn.from_networkx(gffn.to_networkx(own), [Powers]), own)


@pytest.mark.parametrize(
    "neuron",
    [
        gffn.Perceptron(weight=[[None]]),
        gffn.Perceptron(bias=np.array(["2020-01-01"], "datetime64[D]")),
        gffn.HyperBF(1, centre=[[None]]),
    ],
)
def test_a_parameter_that_is_no_number_is_refused(neuron):
    with pytest.raises(ValueError, match=r"Node 'a'.* must hold real numbers only"):
        gffn.Network({"x": 1}, {"a": (neuron, ["x"])}, key=KEY)


class Plain(Powers):
    """The same, with its partial derivatives left to JAX."""

    term_partials = gffn.AbstractEdgewiseNeuron.term_partials
    combine_partials = gffn.AbstractEdgewiseNeuron.combine_partials


@pytest.mark.parametrize("kind", [Powers, Plain])
@pytest.mark.parametrize("plan", ["cpu", "gpu", "loops"])
def test_both_back_ends_run_them(kind, plan):
    def expected(w, xs):
        def layer(w, x):
            (powers, weight, offsets, gain), n = jnp.split(w, [4, 6, 9], 1), x[:, None]
            terms = weight * n + powers[:, ::2] * n**2 + powers[:, 1::2] * n**3
            return gain[:, 0] * terms.sum(2) + offsets.sum(1)

        a = layer(w[:20].reshape(2, 10), xs)
        return layer(w[20:].reshape(1, 10), a)

    net = gffn.Network({"x": 2}, {"a": (kind(), ["x"]), "b": (kind(1), ["a"])}, key=KEY)
    w, xs = net.flat_params(), normal(0, 9, 2) / 3
    with planning_for(PLANS[plan]):
        actual = value_jvp_vjp(lambda w, xs: net.with_flat_params(w)(xs), w, xs)
    assert_close(actual, value_jvp_vjp(expected, w, xs, by_numpy))


def test_partials_from_jax_take_the_same_fast_paths():
    net = gffn.Network({"x": 2}, {"a": (Plain(), ["x"])}, key=KEY)
    circuit = net.structure.circuit
    assert circuit.family(0).is_linear_in_parameters
    assert walkable(circuit, PLANS["cpu"].native).all()


@pytest.mark.parametrize("plan", ["cpu", "gpu"])
def test_a_band_that_does_not_fit_its_field_is_refused(plan):
    class Wide(Powers):
        def term_partials(self, x):
            return 0.0, {"weight": x, "powers": gffn.Band(0, (x, x, x))}

    net = gffn.Network({"x": 2}, {"a": (Wide(), ["x"])}, key=KEY)
    with planning_for(PLANS[plan]), pytest.raises(ValueError, match="`Band` of 3"):
        gffn.jvp(net, np.ones(2), net)
