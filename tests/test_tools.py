"""JAX's tools for debugging, exporting and saving work on networks."""

import gc
import pickle
import weakref

import equinox as eqx
import jax
import jax.extend
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from jax.experimental import checkify

import gffn
from gffn.neurons import RADIAL, TRANSFERS

from .graphs import normal, window_edges
from .interpreter import by_numpy
from .oracle import Oracle, assert_close


@pytest.fixture(scope="module")
def root():
    """The square root of its input, whose slope at 0 is infinite, times zero."""
    nodes = {
        "root": (gffn.Perceptron(1, jnp.sqrt, weight=[[1]], bias=[0]), ["x"]),
        "y": (gffn.Perceptron(1, "identity", weight=[[0]], bias=[0]), ["root"]),
    }
    return gffn.Network({"x": 1}, nodes)


def gradient(net, x):
    return jax.grad(lambda net: net(x).sum())(net)


def test_debug_nans_names_the_node(root):
    with jax.debug_nans():
        assert root(np.ones(1)) == 0
        with pytest.raises(FloatingPointError, match=r"nan.*node 'root'"):
            jax.jit(lambda x: root(x))(-jnp.ones(1))
        with pytest.raises(FloatingPointError, match="nan"):
            gradient(root, np.zeros(1))
    with jax.debug_infs(), pytest.raises(FloatingPointError, match=r"inf.*the input"):
        root.node_outputs(np.array([np.inf]))


@pytest.mark.parametrize(
    ("function", "bad"), [(gffn.Network.__call__, -1), (gradient, 0)]
)
def test_checkify_finds_a_nan_made_inside(root, function, bad):
    checked = jax.jit(checkify.checkify(function, checkify.all_checks))
    assert checked(root, jnp.ones(1))[0].get() is None
    assert "nan" in checked(root, jnp.full(1, bad, float))[0].get()


@pytest.mark.parametrize("mapped", [False, True])
def test_export_with_a_symbolic_batch(key, mapped):
    net = gffn.from_edges(window_edges(3, 5, 2, 3), neuron={5: gffn.RBF(1)}, key=key)
    w, oracle = net.flat_params(), Oracle(net).batch

    def ours(w, xs):
        own = net.with_flat_params(w)
        return (jax.vmap(own) if mapped else own)(xs)

    def with_gradient(f):
        return lambda xs: (f(w, xs), jax.grad(lambda w: f(w, xs).sum())(w))

    shape = jax.export.symbolic_shape(f"batch, {net.in_size}")
    exported = jax.export.export(jax.jit(with_gradient(ours)))(
        jax.ShapeDtypeStruct(shape, float)
    )
    xs = normal(0, 1 if mapped else 35, net.in_size)
    assert_close(exported.call(xs), by_numpy(with_gradient(oracle))(xs))


def test_neurons_and_networks_pickle_with_any_of_jaxs_functions(key):
    functions = [
        *TRANSFERS.values(),
        *RADIAL.values(),
        jnp.abs,
        jax.nn.elu,
        jax.nn.relu6,
    ]
    neurons = [
        gffn.Perceptron(len(functions), functions),
        gffn.Perceptron(1, jax.nn.leaky_relu),
        gffn.Perceptron(1, gffn.Transfer("max", jnp.abs, jnp.maximum)),
        gffn.AutodiffNeuron(eqx.nn.Sequential([eqx.nn.Lambda(jnp.sin)])),
    ]
    net = gffn.Network(
        {"x": 1}, {i: (n, ["x"]) for i, n in enumerate(neurons)}, key=key
    )
    assert eqx.tree_equal(pickle.loads(pickle.dumps((net, neurons))), (net, neurons))


@pytest.mark.filterwarnings("ignore::DeprecationWarning:orbax")
@pytest.mark.parametrize("inference", [False, True])
def test_orbax_restores_a_network_that_has_empty_fields(key, tmp_path, inference):
    nodes = {"constant": (gffn.Perceptron(), []), "r": (gffn.RotatedWavelet(), ["x"])}
    net = gffn.Network({"x": 1}, nodes, key=key)
    nets = eqx.nn.inference_mode([net, net.freeze("constant").separate("r")], inference)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "nets", nets)
        blank = jax.tree.map(jnp.zeros_like, nets)
        assert eqx.tree_equal(checkpointer.restore(tmp_path / "nets", blank), nets)


@pytest.mark.usefixtures("small_heap")
def test_jax_keeps_no_dropped_graph_and_hands_out_no_alias(key):
    def fitted(name):
        """The penalty makes Optax's jitted helpers see the network itself."""
        net = gffn.from_edges([(name, "y")], key=key)
        return gffn.fit(net, [0.0, 1.0], [1.0, 0.0], epochs=1, penalty=lambda _: 0).net

    dropped = weakref.ref(fitted("dropped").graph)
    net, adam = fitted("kept"), optax.adam(1)
    step = jax.eval_shape(lambda: adam.update(net, adam.init(net))[0])
    for name in range(4):
        gffn.from_edges([(name, "y")], key=key)(np.ones(1))
    gc.collect()
    assert dropped() is None
    assert type(step.structure) is type(net.structure)


@pytest.mark.usefixtures("small_heap")
def test_a_dropped_networks_programs_are_freed(key):
    def live():
        gc.collect()
        return len(jax.extend.backend.get_backend().live_executables())

    counts, net = [], gffn.mlp([1, 1], key=key)
    for name in range(7):
        net = net.add_input(name, 1, net.outputs)
        xs = np.ones((2, net.in_size))
        net(xs), gffn.jvp(net, xs, net), gffn.vjp(net, xs)[1](xs[:, :1])
        gffn.jacobian(net, xs)
        if name >= 5:
            counts.append(live())
    assert counts[1] <= counts[0]
