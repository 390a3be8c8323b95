"""Batch normalisation against its definition, written node by node for JAX's autodiff."""

import graphlib
import pickle
from dataclasses import replace
from functools import partial
from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gffn
from gffn.engine import planning_for

from .graphs import PLANS, Leaky, normal, perturbed, window_edges
from .interpreter import by_numpy
from .oracle import Cursor, assert_close, body, transfer

FORMAT_2 = Path(__file__).parent / "files/format_2.npz"


def by_definition(plain, positions, w, xs, running=None, eps=1e-5):
    """The outputs, and each normalised node's mean and unbiased variance."""
    nodes, cursor, starts, found = plain.unpack(), Cursor(w), {}, {}
    for name, (neuron, _) in nodes.items():
        starts[name] = cursor.at
        arrays = jax.tree.leaves(eqx.filter(neuron, eqx.is_inexact_array))
        cursor.take(sum(a.size for a in arrays))
        cursor.take(2 * plain.shape(name)[0] * (name in positions))
    ends = np.cumsum([plain.shape(name)[0] for name in plain.inputs])
    values = dict(zip(plain.inputs, jnp.split(xs, ends[:-1], 1), strict=True))
    graph = {name: sources for name, (_, sources) in nodes.items()}
    for name in graphlib.TopologicalSorter(graph).static_order():
        if name in values:
            continue
        (neuron, sources), cursor = nodes[name], Cursor(w[starts[name] :])
        z = jax.vmap(lambda *x, n=neuron, c=cursor: body(n, x, c))(
            *map(values.get, sources)
        )
        function = cursor.refill(getattr(neuron, "transfer", jax.nn.identity))
        params = jax.tree.leaves(eqx.filter(function, eqx.is_inexact_array))
        own = jnp.concatenate([w[:0], *(a.ravel() for a in params)])
        apply = jax.vmap(lambda z, f=function, own=own: transfer(f, z, Cursor(own)))
        if name not in positions:
            values[name] = apply(z)
            continue
        h = z if positions[name] == "before" else apply(z)
        found[name] = h.mean(0), h.var(0, ddof=1)
        mean, variance = running[name] if running else (h.mean(0), h.var(0))
        scale, shift = cursor.take(h.shape[1], 2).T
        y = scale * (h - mean) / jnp.sqrt(variance + eps) + shift
        values[name] = apply(y) if positions[name] == "before" else y
    return jnp.concatenate([values[name] for name in plain.outputs], 1), found


def normalised(plain, positions, **options):
    net = plain
    for position in set(positions.values()):
        names = [name for name in positions if positions[name] == position]
        net = net.with_batch_norm(names, position, **options)
    return perturbed(net)


def sums():
    """Only sums of terms, with a dead end and an output that feeds on."""
    nodes = {
        "y": (gffn.Perceptron(2, "identity"), ["c", "bars", "x"]),
        "a": (gffn.Perceptron(3), ["x", "u"]),
        "b": (gffn.Perceptron(2, "gelu"), ["u", "a"]),
        "bars": (gffn.GaussianBars(2), ["a", "b"]),
        "c": (gffn.Add(), ["b", "bars"]),
        "end": (gffn.Perceptron(1), ["a"]),
    }
    net = gffn.Network({"x": 3, "u": 1}, nodes, ["y", "b"], key=jax.random.key(0))
    return net, {"a": "after", "b": "before", "c": "after", "end": "after"}


def mixed():
    nodes = {
        "a": (gffn.Perceptron(2, Leaky(jnp.array(0.2))), ["x"]),
        "b": (gffn.Perceptron(2, ["tanh", "sine"], reduction="max"), ["x", "a"]),
        "c": (gffn.Multiply(), ["a", "b"]),
        "y": (gffn.Perceptron(1, "identity"), ["c", "a"]),
    }
    net = gffn.Network({"x": 4}, nodes, key=jax.random.key(0))
    return net, {"a": "before", "b": "before", "c": "after", "y": "after"}


def trained(net):
    """With statistics that differ from the first ones."""
    return net.on_batch(normal(9, 6, net.in_size))[1]


THREADS = replace(PLANS["cpu"], native=replace(PLANS["cpu"].native, shared_work=16))


@pytest.mark.parametrize(
    ("case", "plan", "batch"),
    [(sums, THREADS, 37), (sums, PLANS["small turns"], 2), (mixed, PLANS["cpu"], 5)],
    ids=["native", "loops", "any neuron"],
)
def test_values_derivatives_and_running_statistics(case, plan, batch):
    plain, positions = case()
    net = normalised(plain, positions, momentum=0.25)
    w, xs = net.flat_params(), normal(0, batch, net.in_size)
    dots, y_bar = (
        (normal(1, *w.shape), normal(2, *xs.shape)),
        normal(3, batch, net.out_size),
    )

    def results(function):
        (ys, moved), ys_dot = jax.jvp(function, (w, xs), dots)
        return (ys, ys_dot[0], jax.vjp(function, w, xs, has_aux=True)[1](y_bar)), moved

    with planning_for(plan):
        found, moved = jax.jit(
            lambda: results(lambda w, xs: net.with_flat_params(w).on_batch(xs))
        )()
    expected, statistics = by_numpy(
        lambda: results(lambda w, xs: by_definition(plain, positions, w, xs))
    )()
    assert_close(found, expected, 1e-8)
    running = {k: (mean / 4, 0.75 + var / 4) for k, (mean, var) in statistics.items()}
    for name, (mean, variance) in running.items():
        alone = moved.unpack()[name][0].frozen
        assert_close(
            [alone["BatchNorm.mean"], alone["BatchNorm.variance"]], [mean, variance]
        )
    with planning_for(plan):
        afterwards = moved(xs)
    assert_close(
        afterwards,
        by_numpy(lambda: by_definition(plain, positions, w, xs, running))()[0],
    )


def small(**options):
    plain = gffn.mlp([3, 2, 1], key=jax.random.key(0))
    return plain, perturbed(plain.with_batch_norm(**options))


def test_the_flat_vector_gains_ones_and_zeros_and_no_statistics():
    plain, _ = small()
    w, net = plain.flat_params().tolist(), plain.with_batch_norm()
    assert net.flat_params().tolist() == [*w[:8], 1, 0, 1, 0, *w[8:]]
    assert len(net.unfreeze().flat_params()) == len(w) + 4
    grad = jax.grad(lambda net: (net(normal(0, 4, 3)) ** 2).sum())(net)
    assert not np.any(jax.tree.leaves(grad.frozen))


def cubes(function):
    return jax.grad(lambda w, xs: (function(w, xs)[0] ** 3).sum())


def test_vmap_keeps_batches_apart_and_second_derivatives_are_right():
    nodes = {"h": (gffn.GaussianBars(2), ["x"]), "y": (gffn.GaussianBars(1), ["h"])}
    plain = gffn.Network({"x": 2}, nodes, key=jax.random.key(0))
    net, xs = perturbed(plain.with_batch_norm()), normal(0, 2, 5, 2)

    def results(function, w):
        curvature = jax.jvp(lambda w: cubes(function)(w, xs[0]), (w,), (w,))[1]
        return jax.vmap(cubes(function), (None, 0))(w, xs), curvature

    found, expected = (
        jit(partial(results, function))(net.flat_params())
        for jit, function in [
            (jax.jit, lambda w, xs: net.with_flat_params(w).on_batch(xs)),
            (by_numpy, partial(by_definition, plain, {"h": "after"})),
        ]
    )
    assert_close(found, expected, 1e-8)


def test_what_follows_a_frozen_node_keeps_its_gradient():
    net, xs = normalised(*sums()), normal(0, 5, 4)
    grad = jax.jit(cubes(lambda net, xs: net.on_batch(xs)))
    whole, part = grad(net, xs), grad(net.freeze(["a", "c"]), xs)
    assert_close(part.flat_params(), whole.freeze(["a", "c"]).flat_params())


def test_deeplift_is_complete():
    net, xs = trained(small()[1]), normal(0, 3, 3)
    shares = gffn.attribute(net, xs)
    for name in "x", "h1":
        assert_close(np.sum(shares[name], -1), np.subtract(net(xs), net(0 * xs)))


def test_the_variance_survives_a_large_mean_in_float32(float32):
    net = gffn.Network({"x": 1}, {"y": (gffn.Add(), ["x"])}).with_batch_norm("y")
    xs = (1000 + normal(0, 100, 1)).astype(np.float32)
    assert_close(
        net.on_batch(xs)[0], (xs - xs.mean(dtype=float)) / xs.std(dtype=float), 1e-3
    )


def test_dropout_follows_the_normalisation(key):
    plain = gffn.mlp([3, 2, 1], key=key).with_outputs(["h1"])
    net, xs = plain.with_batch_norm("h1").with_dropout({"h1": 0.5}), normal(0, 20, 3)
    ys, whole = net.on_batch(xs, key)[0], net.on_batch(xs)[0]
    assert 0 < (ys == 0).sum() < ys.size
    assert_close(ys, np.where(ys == 0, 0, 2 * whole))
    grad = jax.grad(lambda xs: (net.on_batch(xs, key)[0] ** 3).sum())(xs)
    factors = 2 * (ys != 0)
    assert_close(
        grad, jax.grad(lambda xs: ((net.on_batch(xs)[0] * factors) ** 3).sum())(xs)
    )


def test_jacobians_see_an_affine_map():
    plain, net = small(momentum=1)
    xs, w, positions = normal(9, 6, 3), net.flat_params(), {"h1": "after"}
    _, running = by_definition(plain, positions, w, xs)
    expected = jax.jacobian(
        lambda w: by_definition(plain, positions, w, xs, running)[0]
    )
    assert_close(gffn.jacobian(trained(net), xs), jax.jit(expected)(w))


def test_edits_keep_the_function(key):
    net, xs = trained(normalised(*sums())), normal(0, 3, 4)
    edited = net.add_node("new", gffn.Perceptron(2), ["x"], ["a", "b"], key=key)
    edited = edited.add_input("last", 1, ["b"]).remove_nodes(["last", "end"])
    edited = (
        edited.with_neuron("a", edited.neuron("a")).freeze("b").with_batch_norm("a")
    )
    assert_close(edited(xs), net(xs))
    assert_close(gffn.Network({"x": 3, "u": 1}, net.unpack(), net.outputs)(xs), net(xs))


def test_statistics_follow_their_units_through_an_edit():
    net = gffn.Network({"a": 1, "b": 2}, {"y": (gffn.Concatenate(), ["a", "b"])})
    net, xs = trained(perturbed(net.with_batch_norm("y"))), normal(0, 2, 3)
    assert_close(net.remove_nodes("a")(xs[:, 1:]), net(xs)[:, 1:])


def test_tied_nodes_keep_statistics_of_their_own(key):
    nodes = {name: (gffn.Perceptron(1, "identity"), [x]) for name, x in ("ax", "bu")}
    net = gffn.Network({"x": 1, "u": 1}, nodes, key=key).with_batch_norm(
        ["a", "b"], momentum=1
    )
    net, xs = net.tie(["a", "b"]), normal(0, 9, 2) + np.array([0, 5])
    assert len(net.flat_params()) == 4
    assert_close(net.on_batch(xs)[1](xs).mean(0), np.zeros(2))


def test_nesting_and_inference_mode():
    net, xs = trained(small()[1]), normal(0, 5, 3)
    ys, moved = net.on_batch(xs)
    outer_ys, outer = gffn.Network({"x": 3}, {"net": (net, ["x"])}).on_batch(xs)
    assert_close((outer_ys, outer.neuron("net")), (ys, moved))
    fixed = eqx.nn.inference_mode(net)
    for own in fixed, gffn.Network({"x": 3}, {"net": (fixed, ["x"])}):
        assert_close(own.on_batch(xs), (net(xs), own))


def test_a_nested_normalised_output_can_be_normalised_again(key):
    inner = gffn.Network({"x": 3}, {"h": (gffn.GaussianBars(2), ["x"])}, key=key)
    inner, xs = perturbed(inner.with_batch_norm("h")), normal(0, 5, 3)
    outer = gffn.Network({"x": 3}, {"net": (inner, ["x"])}).with_batch_norm(
        "net", eps=1
    )

    def twice(xs):
        h = inner.on_batch(xs)[0]
        return (h - h.mean(0)) / jnp.sqrt(h.var(0) + 1)

    def results(function):
        return jax.jit(jax.value_and_grad(lambda xs: (function(xs) ** 3).sum()))(xs)

    assert_close(results(lambda xs: outer.on_batch(xs)[0]), results(twice))


def format_2_network():
    """What tests/files/format_2.npz holds. That file must never be written again."""
    line = gffn.Perceptron(1, "relu", weight=np.full((1, 1), 2.0), bias=np.ones(1))
    nodes = {"a": (line, ["x"]), "b": (line, ["a"])}
    inner = gffn.Network({"x": 1}, nodes, dtype=np.float32).with_batch_norm(
        "b", "before", 1, 4
    )
    net = gffn.Network({"x": 1}, {"y": (inner, ["x"])}, dtype=np.float32)
    net = net.with_batch_norm("y", momentum=0, eps=3).on_batch(
        np.float32([[0], [0], [0]])
    )[1]
    return net.with_flat_params(np.float32([2, 1, 2, 1, 3, 1, 5, -1]))


def test_a_file_of_format_2_keeps_its_values():
    net = gffn.load(FORMAT_2)
    assert eqx.tree_equal(net, format_2_network())
    # b's argument had mean 3 and variance 0, and is now 2 * 3 + 1.
    assert_close(
        net(np.float32([1])), np.array([5 * (3 * (7 - 3) / 2 + 1) / 2 - 1]), 1e-6
    )


def test_files_networkx_and_pickle_keep_everything(tmp_path):
    scalar = gffn.from_edges(window_edges(2, 3, 2, 3), key=jax.random.key(0))
    for net in normalised(*mixed()), perturbed(scalar.with_batch_norm()):
        net = jax.tree.map(lambda leaf: np.asarray(leaf) + normal(0, len(leaf)), net)
        net = jax.device_put(net)
        gffn.save(tmp_path / "net.npz", net)
        assert eqx.tree_equal(gffn.load(tmp_path / "net.npz", [Leaky]), net)
        assert eqx.tree_equal(gffn.from_networkx(gffn.to_networkx(net), [Leaky]), net)
        assert eqx.tree_equal(pickle.loads(pickle.dumps(net)), net)


@pytest.mark.parametrize("plan", ["cpu", "gpu"])
def test_the_program_does_not_grow_with_depth(plan):
    def size(depth):
        net = gffn.from_edges(window_edges(2, depth, 2, 2), key=jax.random.key(0))
        grad = jax.grad(lambda net: net.on_batch(np.ones((4, 2)))[0].sum())
        with planning_for(PLANS[plan]):
            return jax.jit(grad).lower(net.with_batch_norm()).as_text().count("\n")

    assert size(300) <= 1.1 * size(100)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda net: net.on_batch(np.ones(3)), "two or more examples"),
        (lambda net: net.on_batch(np.ones((1, 3))), "two or more examples"),
        (lambda net: net.with_batch_norm("x"), "these are inputs"),
        (lambda net: net.with_batch_norm(position="inside"), "`position`"),
        (lambda net: net.with_batch_norm(momentum=None), "`momentum`"),
        (lambda net: net.with_batch_norm(momentum=1.5), "`momentum`"),
        (lambda net: net.with_batch_norm(eps=0), "`eps`"),
        (lambda net: net.subnetwork("h1").with_batch_norm(), "no hidden nodes"),
    ],
)
def test_errors(call, message):
    with pytest.raises(ValueError, match=message):
        call(small()[1])
