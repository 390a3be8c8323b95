"""Edits keep what survives."""

import equinox as eqx
import jax
import numpy as np
import optax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import gffn
from gffn import Network, Perceptron

from .graphs import Gate, Leaky, normal, perturbed, pick
from .oracle import assert_close
from .test_network import linear, same

KEY = jax.random.key(0)
NEURONS = [
    Perceptron(1),
    Perceptron(2, "relu"),
    Perceptron(2, Leaky(np.array(0.1)), reduction="max"),
    gffn.VectorThreshold(2),
    gffn.DiagonalQuadratic(1),
    gffn.GaussianBars(3),
]


def by_name(net):
    """Each parameter, under its node, field, unit, and source with that one's unit."""
    found = {}
    for node, (neuron, sources) in net.unpack().items():
        slots = [(s, unit) for s in sources for unit in range(net.shape(s)[0])]
        for path, leaf in jax.tree.leaves_with_path(eqx.filter(neuron, eqx.is_array)):
            for index, value in np.ndenumerate(np.asarray(leaf)):
                source = slots[index[1]] if len(index) == 2 else (None, None)
                found[node, str(path), index[:1], *source] = value
    return found


def storage(net):
    """Each parameter's place in the flat vector, or `None` if it is frozen."""
    count = len(net.flat_params())
    labels = by_name(net.with_flat_params(1000 + np.arange(count)))
    return {name: label if label >= 1000 else None for name, label in labels.items()}


def random_edit(net, rng, fresh):
    """An edited network, and a test for the parameters that must have survived."""
    graph, node, neuron = net.graph, pick(rng, net.nodes), pick(rng, NEURONS)
    edges = [(s, t) for t in net.nodes for s in graph.predecessors(t)]
    later = {node, *graph.descendants(node)}
    earlier = [name for name in graph.names if name not in later]
    unread = [name for name in earlier if name not in graph.predecessors(node)]
    match rng.integers(8):
        case 0:
            sources = [pick(rng, earlier)] if earlier else []
            return net.add_node(fresh, neuron, sources, [node], key=KEY), lambda p: True
        case 1:
            return net.add_input(fresh, 2, [node], key=KEY), lambda p: True
        case 2 if unread:
            return net.add_edges([(pick(rng, unread), node)], key=KEY), lambda p: True
        case 3 if edges:
            edge = pick(rng, edges)
            return net.remove_edges([edge]), lambda p: (p[3], p[0]) != edge
        case 4 if (gone := pick(rng, graph.names)) not in net.outputs:
            return net.remove_nodes(gone), lambda p: gone not in (p[0], p[3])
        case 5:
            edited = net.with_neuron(node, neuron, key=KEY)
            return (
                edited,
                lambda p: p[0] != node and (p[3] != node or p[4] < neuron.size),
            )
        case 6 if len(kept := {node, *net.outputs[:1]}) > 1:
            edited = net.subnetwork([net.outputs[0], node])
            kept |= {name for own in [*kept] for name in graph.ancestors(own)}
            return edited, lambda p: p[0] in kept
    return net.with_outputs([node]), lambda p: True


@settings(max_examples=25)
@given(seed=st.integers(0, 10**6))
def test_any_sequence_of_edits_keeps_the_surviving_parameters(seed):
    rng, nodes = np.random.default_rng(seed), {}
    for node in range(6):
        names = ["a", "b", *nodes]
        sources = [names[i] for i in rng.permutation(len(names))[: rng.integers(4)]]
        nodes[node] = pick(rng, NEURONS), sources
    nodes["twin"] = nodes[4]
    net = perturbed(Network({"a": 1, "b": 3}, nodes, key=KEY))
    net = net.tie(["twin", 4]).freeze(pick(rng, [2, 3, 4])).separate(5)
    values, places = by_name(net), storage(net)
    for step in range(6):
        net, survives = random_edit(net, rng, f"new {step}")
        kept = [*filter(survives, values)]
        before, values = (values, places), by_name(net)
        places = storage(net)
        assert [values[p] for p in kept] == [before[0][p] for p in kept]
        # The same parameters are frozen, and the same ones share a place.
        moves = {(before[1][p], places[p]) for p in kept}
        assert all((old is None) == (new is None) for old, new in moves)
        assert len(moves) == len(dict(moves)) == len({new for _, new in moves})


@pytest.fixture
def net():
    edges = [("a", "h"), ("b", "h"), ("b", "g"), ("h", "y"), ("g", "y"), ("g", "z")]
    return perturbed(gffn.from_edges(edges, neuron=Perceptron(2, "logistic"), key=KEY))


def test_additions_into_perceptrons_leave_the_function_unchanged(net):
    grown = net.add_edges([("a", "y"), ("h", "g")])
    grown = grown.add_node("bump", gffn.RBF(3), ["h", "a"], ["g", "z"], key=KEY)
    grown = grown.add_input("c", 2, ["h"])
    assert grown.graph.predecessors("g") == ("b", "h", "bump")
    xs = normal(0, 5, 4)
    assert_close(grown(xs), net(xs[:, :2]), 1e-14)


def test_added_edges_take_given_weights(net):
    weight = net.add_edges([("a", "z", 0.5), ("b", "z", np.nan)]).neuron("z").weight
    assert weight.tolist()[0][2:] == [0.5, 0]


def test_general_neurons_follow_their_inputs():
    kinds = {"q": gffn.Quadratic(2), "h": gffn.HyperBF(2), "r": gffn.RotatedWavelet(2)}
    nodes = {name: (neuron, ["a", "b", "c"]) for name, neuron in kinds.items()}
    net = perturbed(Network({"a": 1, "b": 2, "c": 2}, nodes, key=KEY)).freeze("h")
    edited = net.remove_nodes("b").add_input("d", 1, [*kinds], key=KEY)
    old, new = (
        {name: jax.tree.map(np.asarray, own.neuron(name)) for name in kinds}
        for own in (net, edited)
    )
    kept = [0, 3, 4]
    assert same(new["q"].matrix()[:, :3, :3], old["q"].matrix()[:, kept][..., kept])
    assert same(new["q"].weight[:, :3], old["q"].weight[:, kept])
    assert same(new["q"].bias, old["q"].bias)
    assert same(new["h"].factor[:, :3, :3], old["h"].factor[:, kept][..., kept])
    assert same(new["h"].centre[:, :3], old["h"].centre[:, kept])
    assert same(new["r"].translation[:, :3], old["r"].translation[:, kept])
    # The pairs (0, 3), (0, 4) and (3, 4) of five inputs become (0, 1), (0, 2), (1, 2).
    assert same(new["r"].skew[:, [0, 1, 3]], old["r"].skew[:, [2, 3, 9]])
    assert sum(leaf.size for leaf in edited.frozen.values()) == 2 * (3 + 9)


def test_tied_modules_stay_tied_when_one_gets_another_input():
    gate = gffn.AutodiffNeuron(Gate(np.array([1.0, 2.0])))
    net = Network({"a": 1, "b": 1}, {"p": (gate, ["a"]), "q": (gate, ["a"])})
    net = net.tie(["p", "q"]).add_edges([("b", "q")]).with_flat_params([3.0, 4.0])
    assert_close(net(np.array([1, 5])), np.sin([3, 4, 3, 4]) * [1, 1, 5, 5])


def test_with_neuron_keeps_ties_and_frozen_state_only_for_the_same_kind():
    nodes = {name: (linear([[1]]), ["x"]) for name in "abc"}
    net = Network({"x": 1}, nodes).tie(["a", "b"]).freeze("c")
    edited = net.with_neuron("b", linear([[2]], [3])).with_neuron("c", linear([[4]]))
    assert edited.flat_params().tolist() == [2, 3]
    assert edited.neuron("c").weight.item() == 4
    other = Perceptron(weight=[[5]], bias=[6])
    edited = net.with_neuron("b", other).with_neuron("c", other)
    assert edited.flat_params().tolist() == [1, 0, 5, 6, 5, 6]


def test_a_replacing_network_brings_its_frozen_state(net):
    outer = Network({"x": 2}, {"p": (net, ["x"]), "q": (net, ["x"])}).tie(["p", "q"])
    edited = outer.with_neuron("q", net.freeze("h"))
    assert same(edited.neuron("p"), net.freeze("h"))
    assert len(edited.flat_params()) == len(net.flat_params()) - 6


def test_prune_and_subnetwork():
    nodes = {
        "h": (linear([[0.1, -3], [-0.2, 0]]), ["a", "b"]),
        "g": (gffn.Softmax(), ["h"]),
        "y": (linear([[0.01, 0.02, -0.5, np.nan]]), ["g", "a", "b"]),
    }
    net = Network({"a": 1, "b": 1}, nodes)

    def edges(net):
        return {source + target for source, target, _ in net.edges().values}

    assert edges(net.prune(0.2)) == {"ah", "bh", "hg", "ay", "by"}
    assert edges(net.prune(fraction=0.6)) == {"bh", "hg", "by"}
    trimmed = net.prune(0.2).subnetwork("y")
    assert (trimmed.inputs, trimmed.nodes) == (("a", "b"), ("y",))
    above = net.subnetwork(["h", "a"])
    assert_close(above(np.array([10, 1])), np.array([-2, -2, 10]))


def weighing(*weights, **options):
    return Perceptron(1, "identity", weight=[weights], bias=[0], **options)


class Counting(gffn.VectorThreshold):
    def combine(self, total, fan_in):
        return total + fan_in


@pytest.mark.parametrize(
    ("neuron", "goes"),
    [
        *[
            (weighing(1e-9, -1, reduction=name), name in ("sum", "maxabs"))
            for name in gffn.neurons.REDUCTIONS
        ],
        (gffn.DiagonalQuadratic(weight=[[0, 1]], quadratic=[[5, 0]]), False),
        (gffn.DiagonalQuadratic(weight=[[0, 0]], quadratic=[[1e-9, 1]]), True),
        (gffn.VectorThreshold(weight=[[1e-9, 1]], threshold=[[1e9, 0]]), False),
        (gffn.VectorThreshold(weight=[[1e-9, 1]]), True),
        (gffn.GaussianBars(weight=[[1, 1]], centre=[[500, 0]]), False),
        (gffn.GaussianBars(weight=[[1e-9, 1]]), True),
        (gffn.NeatNeuron(weight=[[1e-9, 1]], response=[1e9]), False),
        (Counting(weight=[[0, 1]]), False),
        (gffn.RBF(), False),
    ],
)
def test_an_edge_is_pruned_only_if_all_its_effect_is_small(neuron, goes):
    net = Network({"a": 1, "b": 1}, {"y": (neuron, ["a", "b"])}, key=KEY)
    assert net.prune(1e-6).graph.predecessors("y") == ("a", "b")[goes:]


def test_pruning_a_fraction_spares_a_path_to_each_output():
    edges = [("a", "h", 9), ("b", "h", 8), ("a", "g", 7), ("h", "y", 2), ("g", "y", 1)]
    pruned = gffn.from_edges(edges, key=KEY).prune(fraction=0.4).edges()
    assert sorted(pruned["weight"]) == [2, 8, 9]
    with pytest.raises(ValueError, match="cut an output off"):
        gffn.mlp([4, 16, 16, 1], key=KEY).prune(fraction=0.5)


class Reverse(gffn.AbstractRoutingNeuron):
    def routes(self, input_shapes):
        return np.arange(len(input_shapes))[::-1, None]


class First(gffn.AbstractRoutingNeuron):
    def routes(self, input_shapes):
        return np.zeros((1, 1), int)


def over_abc(neuron, **successors):
    return Network(dict.fromkeys("abc", 1), {"n": (neuron, [*"abc"]), **successors})


@pytest.mark.parametrize("index", [1, -2])
def test_select_follows_its_input_through_every_edit(index):
    nodes = {
        "p": (weighing(1), ["a"]),
        "joined": (gffn.Concatenate(), ["p", "b", "c"]),
        "direct": (gffn.Select(index), ["p", "b", "c"]),
        "indirect": (gffn.Select(index), ["joined"]),
    }
    net = Network(dict.fromkeys("abc", 1), nodes)
    for edited in [
        net.remove_nodes("p"),
        net.remove_edges([("c", "direct"), ("p", "joined")]),
        net.add_edges([("a", "direct"), ("a", "joined")]),
        net.with_neuron("p", Perceptron(3), key=KEY),
    ]:
        assert edited(np.array([1, 2, 3])).tolist() == [2, 2]
    with pytest.raises(ValueError, match=f"selects index {index}, which this edit"):
        net.remove_nodes("b")


@pytest.mark.parametrize(
    ("neuron", "expected"),
    [
        (gffn.Concatenate(), [2, 3]),
        (gffn.Softmax(), [2, 3]),
        (gffn.AutodiffNeuron(lambda *xs: jax.numpy.concatenate(xs) ** 2), [2, 3]),
        (Reverse(), [1, 2]),
    ],
)
def test_weights_and_moments_follow_a_shift_that_a_node_passes_on(neuron, expected):
    net = over_abc(neuron, y=(weighing(1, 2, 3), ["n"]))
    edited = net.remove_edges([("a", "n")])
    assert edited.neuron("y").weight.tolist() == [expected]
    state = gffn.carry_state(optax.TraceState(net), edited, optax.trace(0.9))
    assert state.trace.neuron("y").weight.tolist() == [expected]


@pytest.mark.parametrize(
    "neuron",
    [
        First(),
        gffn.AutodiffNeuron(lambda *xs: xs[1]),
        gffn.AutodiffNeuron(lambda a, b, c=0: a - b + c),
    ],
)
def test_an_edit_that_would_give_a_neuron_other_inputs_is_refused(neuron):
    with pytest.raises(ValueError, match=r"'n' .* shifts its inputs"):
        over_abc(neuron).remove_nodes("a")
    assert over_abc(neuron).remove_nodes("c").inputs == ("a", "b")


@pytest.mark.parametrize(
    "neuron", [gffn.Add(), gffn.Multiply(), gffn.AutodiffNeuron(lambda *xs: sum(xs))]
)
def test_a_neuron_that_ignores_order_takes_any_shift(neuron):
    assert over_abc(neuron).remove_nodes("a")(np.array([2, 2])) == 4


@pytest.mark.parametrize("partition", [True, False])
def test_carry_state_moves_moments_by_name(net, partition):
    def trained(net):
        return eqx.filter(net, net.mask()) if partition else net

    optimizer, net = optax.adam(0.1), net.freeze("z")
    grads = net.with_flat_params(1 + np.arange(len(net.flat_params())))
    update = jax.jit(optimizer.update)
    _, state = update(trained(grads), optimizer.init(trained(net)))
    edited = net.remove_edges([("a", "h")]).add_node(
        "n", Perceptron(), ["a"], ["y"], key=KEY
    )
    edited = edited.unfreeze().freeze("g")
    carried = gffn.carry_state(state, edited, optimizer)
    # h keeps b's weights and its biases, y gains an edge, z thaws and n is new.
    expected = [2, 3, 5, 6, 11, 12, 13, 14, 0, 15, 0, 0, 0, 0, 0]
    assert_close(carried[0].mu.flat_params(), 0.1 * np.array(expected))
    assert update(trained(edited), carried)[1][0].count == 2


@pytest.mark.parametrize("name", ["rprop", "masked", "lbfgs", "adafactor", "sgd"])
def test_carry_state_gives_what_the_optimiser_expects(net, name):
    def optimizer(net):
        if name == "masked":
            return optax.masked(optax.adam(0.1), net.mask(fields="weight"))
        return getattr(optax, name)(0.1)

    def hostly(function, net):
        shapes = jax.eval_shape(function, net)
        return jax.tree.map(lambda a: np.full(a.shape, 7, a.dtype), shapes)

    edited = net.add_edges([("a", "y")])
    fresh = hostly(optimizer(edited).init, edited)
    blank = jax.tree.map(np.zeros_like, fresh)
    stand_in = optax.GradientTransformation(lambda _: blank, None)
    carried = gffn.carry_state(hostly(optimizer(net).init, net), edited, stand_in)
    assert jax.tree.structure(carried) == jax.tree.structure(fresh)
    for own, start in zip(*map(jax.tree.leaves, (carried, fresh)), strict=True):
        assert (own.shape, own.dtype) == (start.shape, start.dtype)
        if own.shape[-1:] == (13,):  # the weights, of which one is new
            assert (np.sort(own) == [0] + [7] * 12).all()


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda net: net.add_node("h", Perceptron(), ["a"]), "already has .* 'h'"),
        (lambda net: net.add_node("n", Perceptron(), ["a"]), "'n' .* pass a `key`"),
        (lambda net: net.add_node("n", Perceptron(), ["c"]), "named 'c'"),
        (lambda net: net.add_edges([("y", "h")]), "cycle"),
        (lambda net: net.add_edges([("a", "h")]), "more than once"),
        (lambda net: net.add_edges([("a", "b")]), "inputs have edges into them"),
        (lambda net: net.remove_edges([("a", "y")]), r"no such edges: \('a', 'y'\)"),
        (lambda net: net.remove_nodes(["y", "z"]), "at least one output"),
        (lambda net: net.with_neuron("a", Perceptron()), "these are inputs"),
        (lambda net: net.with_neuron("y", linear([[1]])), r"call for \(1, 4\)"),
        (lambda net: net.with_outputs({"y", "z"}), "not a set"),
        (lambda net: net.prune(), "either"),
        (lambda net: net.prune(np.nan), "magnitude"),
        (lambda net: net.prune(fraction=50), "between 0 and 1"),
        (lambda net: gffn.carry_state((), net, optax.adam(1)), "does not come from"),
    ],
)
def test_bad_edits(net, edit, message):
    with pytest.raises((ValueError, TypeError), match=message):
        edit(net)
