import copy
import json
import math
import pickle
import random
from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import neat
import neat.export
import numpy as np
import pytest
from neat.export.json_format import validate_json

import gffn
from gffn.neurons import NEAT_TRANSFERS

from .graphs import normal, perturbed

# neat-python stamps its exports with a call that Python has deprecated.
pytestmark = pytest.mark.filterwarnings("ignore:datetime.datetime.utcnow")

ACTIVATIONS = neat.activations.ActivationFunctionSet().functions
AGGREGATIONS = neat.aggregations.AggregationFunctionSet().functions


def node(key, activation="identity", aggregation="sum", bias=0.0, response=1.0):
    return {
        "id": key,
        "type": "hidden",
        "activation": {"name": activation, "custom": activation not in ACTIVATIONS},
        "aggregation": {"name": aggregation, "custom": aggregation not in AGGREGATIONS},
        "bias": bias,
        "response": response,
    }


def link(source, target, weight, enabled=True):
    return {"from": source, "to": target, "weight": weight, "enabled": enabled}


def small():
    return {
        "format_version": "1.0",
        "network_type": "feedforward",
        "topology": {"input_keys": [-1, -2], "output_keys": [0]},
        "nodes": [
            node(5, "tanh", "max", 0.1, 0.5),
            node(0, "sigmoid", "mean", -0.2, 2),
        ],
        "connections": [
            link(-1, 5, 0.3),
            link(-2, 5, -1),
            link(5, 0, 1),
            link(-2, 0, 0.2),
        ],
    }


def oracle(export, xs, custom=None):
    """neat-python's evaluator, on an export whose nodes are in topological order."""
    activations, aggregations = (
        t | (custom or {}) for t in (ACTIVATIONS, AGGREGATIONS)
    )
    links = export["connections"]
    rules = [
        (
            n["id"],
            activations[n["activation"]["name"]],
            aggregations[n["aggregation"]["name"]],
            n["bias"],
            n["response"],
            [(c["from"], c["weight"]) for c in links if c["to"] == n["id"]],
        )
        for n in export["nodes"]
        if n["type"] != "input"
    ]
    keys = (export["topology"][f"{side}_keys"] for side in ("input", "output"))
    network = neat.nn.FeedForwardNetwork(*keys, rules)
    return np.array([network.activate(x) for x in xs.tolist()])


@pytest.fixture(scope="module")
def evolved():
    """200 mutated genomes, each with neat-python's network."""
    config = neat.Config(
        neat.DefaultGenome,
        neat.DefaultReproduction,
        neat.DefaultSpeciesSet,
        neat.DefaultStagnation,
        str(Path(__file__).parent / "files/neat.cfg"),
    )
    config.genome_config.innovation_tracker = neat.InnovationTracker()
    found = []
    for seed in range(200):
        random.seed(seed)
        genome = neat.DefaultGenome(seed)
        genome.configure_new(config.genome_config)
        for _ in range(5 + seed % 25):
            genome.mutate(config.genome_config)
        # No mutation links two outputs directly.
        if seed % 4 == 0 and not neat.graphs.creates_cycle(genome.connections, (0, 1)):
            genome.add_connection(config.genome_config, 0, 1, 0.8, True)
        found.append((genome, neat.nn.FeedForwardNetwork.create(genome, config)))
    return found


def whole_export(genome, network):
    """neat-python's export, and the dead ends and disabled links that it leaves out."""
    export = json.loads(neat.export.export_network_json(network))
    needed = {n["id"] for n in export["nodes"]}
    export["nodes"] += [
        node(key, gene.activation, gene.aggregation, gene.bias, gene.response)
        for key, gene in genome.nodes.items()
        if key not in needed
    ]
    export["connections"] += [
        link(*key, gene.weight, gene.enabled)
        for key, gene in genome.connections.items()
        if not gene.enabled or key[1] not in needed
    ]
    return export


def test_the_genomes_have_every_function_and_oddity(evolved):
    rules = [rule for _, network in evolved for rule in network.node_evals]
    assert {rule[1] for rule in rules} == {*ACTIVATIONS.values()}
    assert {rule[2] for rule in rules} == {*AGGREGATIONS.values()}
    assert {rule[2] for rule in rules if not rule[5]} == {*AGGREGATIONS.values()}
    assert {rule[0] < 3 for rule in rules if not rule[5]} == {True, False}
    assert any(0 <= source < 3 for r in rules if r[0] < 3 for source, _ in r[5])
    assert any(len(genome.nodes) > len(net.node_evals) for genome, net in evolved)
    assert any(
        not c.enabled for genome, _ in evolved for c in genome.connections.values()
    )


def test_200_genomes_match_neat_python(evolved):
    # Side by side as the nodes of one network, they are compiled once.
    nodes = {
        genome.key: (gffn.read_neat(whole_export(genome, network)), ["x"])
        for genome, network in evolved
    }
    xs = normal(0, 5, 3)
    expected = [[y for _, net in evolved for y in net.activate(x)] for x in xs.tolist()]
    actual = gffn.Network({"x": 3}, nodes)(xs)
    np.testing.assert_allclose(actual, expected, rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_activations_and_slopes_far_beyond_their_clips(dtype):
    z = np.concatenate([normal(0, 40), 30 * normal(1, 40), [0.0]]).astype(dtype)
    both = jax.jit(
        lambda z: {n: (t(z), t.slope(z, t(z))) for n, t in NEAT_TRANSFERS.items()}
    )
    rules, z = both(z), z.astype(float)
    assert rules.keys() == ACTIVATIONS.keys()
    tolerance = 1e-4 if dtype is np.float32 else 1e-6
    for name, (y, slope) in rules.items():
        f = np.vectorize(lambda z, name=name: ACTIVATIONS[name](float(z)))
        assert y.dtype == slope.dtype == dtype and np.isfinite(slope).all(), name
        np.testing.assert_allclose(y, f(z), tolerance**1.3 * 10, tolerance**1.3 * 10)
        expected = (f(z + 1e-6) - f(z - 1e-6)) / 2e-6
        np.testing.assert_allclose(
            slope[:-1], expected[:-1], tolerance, tolerance, name
        )


def test_gradients_move_weights_and_biases_and_are_written_back(tmp_path):
    xs, net = normal(0, 6, 2), gffn.read_neat(small())
    w = np.asarray(net.flat_params())
    assert w.tolist() == [0.3, -1, 0.1, 1, 0.2, -0.2]

    def written(w):
        gffn.write_neat(tmp_path / "n.json", net.with_flat_params(w), {"fitness": 2})
        return json.loads((tmp_path / "n.json").read_text())

    gradient = jax.jit(jax.grad(lambda net: net(xs).sum()))(net).flat_params()
    expected = [
        (oracle(written(w + step), xs) - oracle(written(w - step), xs)).sum() / 2e-6
        for step in 1e-6 * np.eye(6)
    ]
    np.testing.assert_allclose(gradient, expected, atol=1e-8)
    export = written(w + 1)
    assert validate_json(export) and export["metadata"] == {"fitness": 2}
    assert [n["response"] for n in export["nodes"][:2]] == [0.5, 2]


def test_written_genomes_give_the_same_outputs_in_neat_python(evolved, tmp_path):
    xs = normal(0, 3, 3)
    for genome, network in evolved[::10]:
        export = whole_export(genome, network)
        export["nodes"].reverse()
        gffn.write_neat(tmp_path / "n.json", gffn.read_neat(export))
        actual = oracle(json.loads((tmp_path / "n.json").read_text()), xs)
        assert actual.tolist() == [network.activate(x) for x in xs.tolist()]


def test_an_output_without_a_node_is_a_fixed_zero(float32):
    export = small()
    export["topology"]["output_keys"] = [1, 0]
    net, xs = perturbed(gffn.read_neat(export)), normal(0, 4, 2)
    assert net.dtype == np.float32 and len(net.flat_params()) == 6
    assert not np.asarray(net(xs))[:, 0].any()


def energy(terms):
    return (terms**2).sum()


def test_custom_functions_are_refused_by_name_until_supplied(tmp_path):
    export, xs = small(), normal(0, 4, 2)
    export["nodes"] = [node(5, "wave", "energy", 0.1, 0.5), node(0, "wave")]
    with pytest.raises(ValueError, match="custom activation 'wave'"):
        gffn.read_neat(export)
    with pytest.raises(ValueError, match="custom aggregation 'energy'"):
        gffn.read_neat(export, {"wave": jnp.cos})
    with pytest.raises(ValueError, match=r"'wave' must be written with `jax\.numpy`"):
        gffn.read_neat(export, {"wave": math.cos, "energy": energy})

    net = perturbed(gffn.read_neat(export, {"wave": jnp.cos, "energy": energy}))
    gffn.save(tmp_path / "n.npz", net)
    gffn.write_neat(tmp_path / "n.json", gffn.load(tmp_path / "n.npz", [energy]))
    export = json.loads((tmp_path / "n.json").read_text())
    plain = {"wave": math.cos, "energy": lambda terms: sum(t * t for t in terms)}
    np.testing.assert_allclose(net(xs), oracle(export, xs, plain), atol=1e-12)
    assert export["nodes"][0]["aggregation"] == {"name": "energy", "custom": True}
    assert export["nodes"][0]["response"] == 0.5


def test_a_custom_function_with_a_built_in_name_is_not_taken_for_it():
    export = small()
    export["nodes"][0]["activation"]["custom"] = True
    with pytest.raises(ValueError, match="custom activation 'tanh'"):
        gffn.read_neat(export)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda e: e.update(network_type="recurrent"), "'recurrent'"),
        (lambda e: e.update(format_version="2.0"), "format is '2.0'"),
        (lambda e: e["nodes"].append(node(5)), "node 5 twice"),
        (lambda e: e["nodes"].pop(), "Output 0 has connections"),
        (lambda e: e["nodes"][0].update(bias=math.nan), "'bias' of node 5"),
        (lambda e: e["connections"].append(link(7, 0, 1)), "7 -> 0"),
        (lambda e: e["connections"].append(link(0, 5, 1)), "cycle"),
        (lambda e: e["connections"].append(link(-1, -2, 1)), "inputs have edges"),
        (lambda e: e["connections"][0].update(enabled="false"), "'enabled'"),
    ],
)
def test_refusals(damage, cause):
    damage(export := small())
    with pytest.raises(ValueError, match=cause):
        gffn.read_neat(export)


def test_any_field_of_the_wrong_type_is_refused():
    for path, _ in jax.tree.leaves_with_path(small()):
        steps = [getattr(step, "key", getattr(step, "idx", None)) for step in path]
        for depth in range(len(steps)):
            for wrong in (None, [[]], {"a": 1}):
                holder = export = copy.deepcopy(small())
                for step in steps[:depth]:
                    holder = holder[step]
                holder[steps[depth]] = wrong
                with pytest.raises(ValueError, match=r"^Cannot read the export\. "):
                    gffn.read_neat(export)


@pytest.mark.parametrize(
    "text", ["", json.dumps(small())[:-9], "[" * 10**5, "[]"], ids=len
)
def test_a_damaged_file_is_refused(tmp_path, text):
    (tmp_path / "n.json").write_text(text)
    with pytest.raises(ValueError, match=r"not valid JSON|no 'format_version'"):
        gffn.read_neat(tmp_path / "n.json")


def test_write_neat_refuses_what_the_format_cannot_hold(tmp_path):
    net, path = gffn.read_neat(small()), tmp_path / "n.json"
    unit = gffn.Perceptron(weight=np.ones((1, 2)), bias=np.ones(1))
    for other, cause in [
        (net.with_neuron(5, unit), "Node 5 must be a `NeatNeuron`"),
        (net.add_input("x"), "integers, unlike 'x'"),
        (net.with_flat_params(np.full(6, np.nan)), "NaN"),
    ]:
        with pytest.raises(ValueError, match=cause):
            gffn.write_neat(path, other)
    assert not path.exists()


def test_the_published_winner_solves_xor(data):
    path, xs = (
        data / "neat/xor_winner.json",
        np.array([[0.0, 0], [0, 1], [1, 0], [1, 1]]),
    )
    ys = np.asarray(gffn.read_neat(path)(xs))
    np.testing.assert_allclose(ys, oracle(json.loads(path.read_text()), xs), atol=1e-12)
    assert ys.round().ravel().tolist() == [0, 1, 1, 0]


@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))]
)
def test_copies_equal_the_original_and_can_be_written(duplicate, tmp_path):
    neurons = [gffn.NeatNeuron(name) for name in ACTIVATIONS]
    assert duplicate(neurons) == neurons
    net = gffn.read_neat(small())
    assert eqx.tree_equal(duplicate(net), net)
    gffn.write_neat(tmp_path / "n.json", duplicate(net))
    assert eqx.tree_equal(gffn.read_neat(tmp_path / "n.json"), net)
