"""The paper's properties and theorems. Property 1 is in `test_graph.py`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gffn
from gffn import Network, Perceptron

from .graphs import normal, perturbed
from .interpreter import by_numpy
from .oracle import Oracle, assert_close
from .test_network import same

KEY = jax.random.key(0)


class Paper:
    """A network as the paper has them, and all its Jacobians at one point.

    Each input feeds one node. Rows run over the units of all nodes.
    """

    def __init__(self):
        self.sources = {
            "p": ["x1"],
            "q": ["x2"],
            "r": ["q", "p"],
            "s": ["r", "p"],
            "t": ["r"],
        }
        neurons = [
            Perceptron(2),
            gffn.RBF(1),
            Perceptron(2),
            Perceptron(1),
            gffn.RBF(2),
        ]
        pairs = zip(neurons, self.sources.values(), strict=True)
        nodes = dict(zip(self.sources, pairs, strict=True))
        self.net = net = perturbed(Network({"x1": 2, "x2": 1}, nodes, key=KEY))
        self.x, self.w = normal(0, 3), np.asarray(net.flat_params())
        self.oracle, self.every = Oracle(net), net.with_outputs(net.nodes)
        self.rows = self._slices({name: net.shape(name)[0] for name in net.nodes})
        counts = np.diff([*self.oracle.starts.values(), len(self.w)])
        self.columns = self._slices(dict(zip(net.nodes, counts, strict=True)))
        self.inputs = {"p": slice(0, 2), "q": slice(2, 3)}
        self.values = by_numpy(self.oracle.values)(self.w, self.x)

        def outputs(w, x):
            return self.every.with_flat_params(w)(x)

        def both(w, x):
            return [mode(outputs, (0, 1))(w, x) for mode in (jax.jacfwd, jax.jacrev)]

        self.direct, self.backprop = jax.device_get(jax.jit(both)(self.w, self.x))
        self.local = by_numpy(self._local)(self.w, self.values)
        found = gffn.sensitivities(self.every, self.x)
        self.A = {name: np.asarray(found[name]) for name in net.nodes}

    @staticmethod
    def _slices(sizes):
        ends = np.cumsum([*sizes.values()])
        return {
            n: slice(end - sizes[n], end) for n, end in zip(sizes, ends, strict=True)
        }

    def _local(self, w, values):
        """For each node dN_w, and dN_i by predecessor, from the oracle of it alone."""
        found = {}
        for name, (neuron, sources) in self.net.unpack().items():
            shapes = {source: self.net.shape(source) for source in sources}
            alone = Oracle(Network(shapes, {name: (neuron, sources)}))

            def value(w, inputs, alone=alone):
                return alone(w, jnp.concatenate(inputs))

            by_w, by_inputs = jax.jacfwd(value, (0, 1))(
                w[self.columns[name]], [values[source] for source in sources]
            )
            found[name] = by_w, dict(zip(sources, by_inputs, strict=True))
        return found

    def successors(self, name):
        return [node for node, sources in self.sources.items() if name in sources]

    def closure(self, name):
        """P*(name)."""
        return {name}.union(*map(self.closure, self.sources.get(name, [])))


@pytest.fixture(scope="module")
def paper():
    return Paper()


def test_property_2_a_node_depends_only_on_its_ancestors(paper):
    for by_w, by_x in (paper.direct, paper.backprop):
        for node, rows in paper.rows.items():
            for other, columns in paper.columns.items():
                assert by_w[rows, columns].any() == (other in paper.closure(node))
            for other, columns in paper.inputs.items():
                assert by_x[rows, columns].any() == (other in paper.closure(node))


@pytest.fixture(scope="module")
def freed(paper):
    """With node q freed: the outputs, and their Jacobians by w and by (x, f)."""
    net = gffn.free(paper.every, "q")
    assert net.inputs == ("x1", "x2", "q")
    assert same(net.flat_params(), paper.w)

    @jax.jit
    def at(f):
        def outputs(w, x):
            return net.with_flat_params(w)(x)

        x = jnp.append(paper.x, f)
        return outputs(paper.w, x), *jax.jacrev(outputs, (0, 1))(paper.w, x)

    return lambda f: jax.device_get(at(f))


def test_property_3_freeing_changes_only_descendants(paper, freed):
    ordinary = np.concatenate([paper.values[name] for name in paper.rows])
    y, _, by_x = freed(paper.values["q"])
    assert_close(y, ordinary)
    assert_close(by_x[:, 3:], paper.A["q"])
    moved = freed(paper.values["q"] + 1)[0] - ordinary
    for node, rows in paper.rows.items():
        assert (np.abs(moved[rows]) > 1e-12).all() == ("q" in paper.closure(node))
    assert_close(moved[paper.rows["q"]], np.ones(1))


def test_property_4_a_freed_nodes_parameters_do_nothing(paper, freed):
    by_w = freed(np.ones(1))[1]
    assert not by_w[:, paper.columns["q"]].any()
    assert by_w[:, paper.columns["r"]].any()


def test_property_5_a_freed_nodes_input_does_nothing(paper, freed):
    by_x = freed(np.ones(1))[2]
    assert not by_x[:, paper.inputs["q"]].any()
    assert by_x[:, paper.inputs["p"]].any()


def test_theorem_1_the_direct_method(paper):
    actual = np.hstack(paper.direct)
    known = dict(
        zip(["x1", "x2"], np.split(np.eye(len(actual.T))[-3:], [2]), strict=True)
    )
    for node, (by_w, by_source) in paper.local.items():
        known[node] = sum(by_source[source] @ known[source] for source in by_source)
        known[node][:, paper.columns[node]] = by_w
        assert_close(actual[paper.rows[node]], known[node])


def test_theorem_2_derivatives_by_parameters(paper):
    for node, (by_w, _) in paper.local.items():
        assert_close(paper.backprop[0][:, paper.columns[node]], paper.A[node] @ by_w)
    assert_close(gffn.jacobian(paper.every, paper.x), paper.backprop[0])


def test_theorem_3_derivatives_by_inputs(paper):
    for node, columns in paper.inputs.items():
        (by_input,) = paper.local[node][1].values()
        assert_close(paper.backprop[1][:, columns], paper.A[node] @ by_input)


def test_theorem_4_back_propagation(paper):
    for node, rows in paper.rows.items():
        expected = np.eye(len(paper.A[node]))[:, rows]  # (22), and else (23) and (24)
        for successor in paper.successors(node):
            expected = expected + paper.A[successor] @ paper.local[successor][1][node]
        assert_close(paper.A[node], expected)


def test_theorem_5_an_output_function_takes_one_sweep(paper):
    def function(y):
        return jnp.stack([y[0] * y[1], y[2] ** 2])

    s, t = paper.values["s"], paper.values["t"]
    outer = np.array([[t[0], s[0], 0], [0, 0, 2 * t[1]]])
    found = gffn.sensitivities(paper.net, paper.x, output_fn=function)
    by_w = np.asarray(gffn.jacobian(paper.net, paper.x, output_fn=function))
    expected = {"s": outer[:, :1], "t": outer[:, 1:]}
    for node in "rqp":
        terms = (expected[j] @ paper.local[j][1][node] for j in paper.successors(node))
        expected[node] = sum(terms)
    for node, sensitivity in expected.items():
        assert_close(found[node], sensitivity)
        assert_close(by_w[:, paper.columns[node]], sensitivity @ paper.local[node][0])
