"""Training between edits, which reuses its programs, and the gradients of absent edges."""

import gc
import weakref
from contextlib import contextmanager

import equinox as eqx
import jax
import jax.numpy as jnp
import networkx as nx
import numpy as np
import optax
import pytest

import gffn
from gffn.graph import _walks

from .graphs import normal, perturbed, window_edges
from .oracle import assert_close

KEY, ADAM = jax.random.key(0), optax.adam(0.05)
XS, YS = np.asarray(normal(1, 10, 3)), np.asarray(normal(2, 10, 2))


@pytest.fixture(scope="module")
def net():
    edges = window_edges(3, 12, 2, 6)
    return perturbed(gffn.from_edges(edges, range(3), [13, 14], key=KEY))


@contextmanager
def compilations():
    names = []

    def note(event, _, **details):
        if event.endswith("jaxpr_to_mlir_module_duration"):
            names.append(details["fun_name"])

    jax.monitoring.register_event_duration_secs_listener(note)
    try:
        yield names
    finally:
        jax.monitoring.unregister_event_duration_listener(note)


def edges_of(net):
    return [
        (source, node) for node in net.nodes for source in net.graph.predecessors(node)
    ]


def absent_from(net):
    order = [*net.inputs, *(node for layer in net.graph.layers() for node in layer)]
    pairs = [(s, t) for i, t in enumerate(order) if t in net.nodes for s in order[:i]]
    return [pair for pair in pairs if pair not in edges_of(net)]


@jax.jit
def gradient(net):
    return jax.grad(lambda own: jnp.mean((own(XS) - YS) ** 2))(net)


def test_edits_compile_nothing_and_train_as_a_plain_loop_does(net):
    def scores(net):
        return gffn.edge_gradients(net, XS, YS, absent_from(net))

    grown = net.add_node("first", gffn.Perceptron(1), [0], [14], key=KEY)
    before = gffn.fit(grown, XS, YS, optimizer=ADAM, epochs=2)
    scores(grown)
    edits = [
        lambda net: net.add_node("new", gffn.Perceptron(1), [1, 5], [13], key=KEY),
        lambda net: net.add_edges(absent_from(net)[:3]),
        lambda net: net.remove_edges(edges_of(net)[4:5]),
        lambda net: net.prune(fraction=0.1),
        lambda net: net.remove_nodes("first"),
    ]
    with compilations() as names:
        for edit in edits:
            edited = edit(before.net)
            state = gffn.carry_state(before.state, edited, ADAM)
            before = gffn.fit(edited, XS, YS, optimizer=ADAM, epochs=1, state=state)
            scores(edited)
    assert names == []
    updates, state = jax.jit(ADAM.update)(gradient(edited), state)
    assert_close(before.net.flat_params(), edited.flat_params() + updates.flat_params())
    assert_close(before.state[0].nu.flat_params(), state[0].nu.flat_params())
    assert jax.tree.structure(before.state) == jax.tree.structure(state)
    assert before.state[0].count == 7


@pytest.mark.usefixtures("small_heap")
def test_the_programs_keep_no_network_alive(net):
    edited = net.add_edges(absent_from(net)[-1:])
    state = gffn.fit(net, XS, YS, optimizer=ADAM, epochs=1).state
    state = gffn.carry_state(state, edited, ADAM)
    gffn.fit(edited, XS, YS, optimizer=ADAM, epochs=1, state=state)
    gffn.edge_gradients(edited, XS, YS, absent_from(edited))
    circuit = weakref.ref(edited.structure.circuit)
    del edited, state
    gc.collect()
    assert circuit() is None


def test_a_network_outgrows_its_program(net):
    gffn.fit(net, XS, YS, optimizer=optax.sgd(1.0), epochs=1)
    wide = net.add_node("wide", gffn.Perceptron(90), [0, 1, 2], [14], key=KEY)
    found = gffn.fit(wide, XS, YS, optimizer=optax.sgd(1.0), epochs=1).net
    assert_close(found.flat_params(), wide.flat_params() - gradient(wide).flat_params())


def test_edits_of_non_linear_terms_compile_nothing():
    def edit(net):
        return net.add_edges(absent_from(net)[:2], key=KEY).prune(fraction=0.2)

    edges, kind = window_edges(3, 12, 2, 6), gffn.DiagonalQuadratic(1)
    once = edit(gffn.from_edges(edges, range(3), neuron=kind, key=KEY))
    with compilations() as names:
        twice = edit(once)
    assert names == []
    assert len(edges_of(twice)) < len(edges_of(once))


def everything(net):
    """Frozen edges that lie first in their leaf, tied nodes, and dropout."""
    net = net.freeze(edges=edges_of(net)[:1]).tie([7, 9])
    return net.with_dropout({0: 0.3, 6: 0.5})


def centred():
    """It takes a mean over all entries, which padding would change."""

    def update(grad, _):
        mean = optax.tree.sum(grad) / optax.tree.size(grad)
        return jax.tree.map(lambda own: 0.1 * (mean - own), grad)

    return optax.stateless(update)


CASES = {
    "ties, dropout and batches": (
        everything,
        True,
        {"batch_size": 4, "key": KEY, "validation": (XS[:3], YS[:3])},
    ),
    "a loss and metrics": (
        lambda net: net.freeze(3),
        True,
        {
            "loss": lambda y, target: jnp.abs(y - target) ** 3,
            "metrics": {"most": lambda y, _: y.max()},
        },
    ),
    "a global norm": (
        lambda net: net,
        True,
        {"optimizer": optax.chain(optax.clip_by_global_norm(0.1), optax.sgd(0.5))},
    ),
    "0 / 0": (
        lambda net: net.subnetwork(net.outputs),
        True,
        {"optimizer": optax.lookahead(optax.adam(0.1, eps=0), 2, 0.5)},
    ),
    "a flat state": (lambda net: net, False, {"optimizer": optax.flatten(ADAM)}),
    "a mean": (lambda net: net, False, {"optimizer": centred()}),
}


@pytest.mark.parametrize(("change", "reuses", "options"), CASES.values(), ids=CASES)
def test_padding_changes_no_result(net, change, reuses, options):
    """A penalty needs the network itself, and so gets no padding."""
    net = change(net)
    gffn.fit(net, XS, YS, epochs=1, **options)
    edited = net.add_edges([(2, 14, 0.5)])
    with compilations() as names:
        found = gffn.fit(edited, XS, YS, epochs=3, **options)
    assert (names == []) == reuses
    expected = gffn.fit(edited, XS, YS, epochs=3, penalty=lambda _: 0.0, **options)
    assert found.stop is gffn.Stop.EPOCHS
    assert eqx.tree_equal(
        (found.net, found.state), (expected.net, expected.state), rtol=1e-9, atol=1e-12
    )
    assert_close(found.history.loss, expected.history.loss)


def test_the_state_of_another_network_is_refused(net):
    state = gffn.fit(net, XS, YS, optimizer=ADAM, epochs=1).state
    moved = net.remove_edges(edges_of(net)[:1]).add_edges(absent_from(net)[-1:])
    with pytest.raises(ValueError, match="carry_state"):
        gffn.fit(moved, XS, YS, optimizer=ADAM, state=state)


def by_adding(net, edges):
    table = gradient(net.add_edges(edges)).edges().set_index(["source", "target"])
    return table.weight[edges].to_numpy()


def test_absent_edges_have_the_gradient_that_they_get_when_added(net):
    net = net.add_node("dead end", gffn.Perceptron(1, "relu"), [0, 4], key=KEY)
    edges = absent_from(net)
    expected = by_adding(net, edges)
    assert np.count_nonzero(expected) > 40
    assert_close(gffn.edge_gradients(net, XS, YS, edges), expected)
    assert gffn.edge_gradients(net, XS, YS, []).shape == (0,)


def test_scattered_candidates_and_chunks_of_examples(net, monkeypatch):
    edges = absent_from(net)
    expected = gffn.edge_gradients(net, XS, YS, edges)
    module = "gffn.train._edge_gradients"
    monkeypatch.setattr(f"{module}._PRODUCTS_PER_GATHER", 0)
    monkeypatch.setattr(f"{module}._GATHERED", 28)
    monkeypatch.setattr(f"{module}.chunk_size", lambda *_, **__: 4)
    assert_close(gffn.edge_gradients(net, XS, YS, edges), expected)


@pytest.mark.parametrize("between", [gffn.Concatenate(), gffn.Softmax()], ids=type)
def test_edges_between_vectors_have_their_norm(between):
    """Native code cannot run a softmax."""
    nodes = {
        "a": (gffn.Perceptron(3, "gelu"), ["x"]),
        "b": (between, ["a"]),
        "c": (gffn.Perceptron(2, "identity"), ["b"]),
        "y": (gffn.Perceptron(2, "tanh"), ["c"]),
    }
    net = gffn.Network({"x": 3}, nodes, key=KEY).with_batch_norm("c", "before")
    net, edges = perturbed(net), [("x", "c"), ("a", "y"), ("x", "y")]
    assert_close(gffn.edge_gradients(net, XS, YS, edges), by_adding(net, edges))


def test_candidates_that_cannot_be_added_at_no_cost_are_refused(net):
    net = net.add_node("bell", gffn.RBF(1), [0], key=KEY)
    source, target = edges_of(net)[-2]
    faults = {
        (target, source): "cycle",
        (5, 5): "cycle",
        (1, "bell"): "'bell' has no gradient",
        (1, 0): "0 has no gradient",
        (1, "nobody"): "No input or node",
    }
    for edge, message in faults.items():
        with pytest.raises(ValueError, match=message):
            gffn.edge_gradients(net, XS, YS, [(0, 14), edge])


def test_paths_between_pairs_are_those_that_networkx_finds(net, monkeypatch):
    monkeypatch.setattr(_walks, "_MOST_BYTES", 1)
    graph, names = nx.DiGraph(edges_of(net)), net.graph.names
    starts, ends = np.indices((len(names),) * 2).reshape(2, -1)
    expected = [
        nx.has_path(graph, names[s], names[e])
        for s, e in zip(starts, ends, strict=True)
    ]
    assert net.graph.leads_to(starts, ends).tolist() == expected
