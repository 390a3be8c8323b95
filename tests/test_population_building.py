"""Populations from an edge table and from neat-python's genomes."""

import copy
import random
from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.random as jr
import neat
import numpy as np
import pandas as pd
import polars as pl
import pytest

import gffn
from gffn import Perceptron, Population

from .graphs import normal, window_edges
from .oracle import assert_close

KEY = jr.key(0)
ROWS = [
    (7, "h", "y", 0.1),
    (2, "b", "y", 0.2),
    (7, "a", "h", 0.3),
    (7, "b", "y", 0.4),
    (2, "y", "g", 0.5),
    (2, "h", "y", 0.6),
    (2, "a", "h", 0.7),
]


def table(*extra):
    return pd.DataFrame(
        [*ROWS, *extra], columns=["member", "source", "target", "weight"]
    )


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"inputs": {"b": 2, "c": 1, "a": 1}, "neuron": Perceptron(3, "relu")},
        {"outputs": ["y", "a", "h"], "neuron": {"g": Perceptron(1, "logistic")}},
        {"output_neuron": lambda key: Perceptron(1, bias=np.ones(1))},
    ],
    ids=["defaults", "vectors", "names", "a function"],
)
def test_each_member_is_what_from_edges_gives(options):
    options = {"inputs": ["a", "b"], "outputs": ["y"], "key": KEY} | options
    population = Population.from_edges(table(), **options)
    assert population.labels == (2, 7)
    xs = normal(0, 4, population.in_size)
    for net, ys, (_, rows) in zip(
        population, population(xs), table().groupby("member"), strict=True
    ):
        if isinstance(options.get("neuron"), dict) and "g" not in {*rows.target}:
            del options["neuron"]
        assert eqx.tree_equal(net, gffn.from_edges(rows, **options))
        assert_close(ys, net(xs))


def test_other_tables_and_labels():
    frame = table().assign(member=lambda own: own.member.map({7: "z", 2: "k"}))
    expected = [*Population.from_edges(table(), ["a", "b"], "y", key=KEY)][::-1]
    for given in frame, frame.to_dict("list"), pl.DataFrame(frame.to_dict("list")):
        population = Population.from_edges(given, ["a", "b"], "y", key=KEY)
        assert population.labels == ("z", "k")
        assert eqx.tree_equal([*population], expected)


def test_deep_and_shallow_members_start_as_they_would_alone():
    chain = [(0, node, node + 1) for node in range(20)]
    shallow = [(number, *edge) for number in (1, 2) for edge in [(0, 5), (5, 20)]]
    frame = pd.DataFrame(chain + shallow, columns=["member", "source", "target"])
    options = {
        "inputs": [0],
        "outputs": [20],
        "neuron": Perceptron(1, "relu"),
        "key": KEY,
    }
    population = Population.from_edges(frame, **options)
    for net, (_, rows) in zip(population, frame.groupby("member"), strict=True):
        alone = gffn.from_edges(rows, **options)
        first = net.nodes[0]
        assert_close(net.neuron(first).bias, alone.neuron(first).bias)
    assert population[0].neuron(1).bias != population[1].neuron(5).bias
    assert population[1].neuron(5).weight != population[2].neuron(5).weight


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        ((7, "y", "h", 0), "In member 7: The graph has a cycle: 'h' -> 'y' -> 'h'"),
        ((7, "h", "h", 0), "In member 7: The edge 'h' -> 'h' is a self-loop"),
        ((7, "a", "h", 0), "In member 7: The edge 'a' -> 'h' is given more than once"),
        ((7, "g", "y", 0), "In member 7: No edge leads to 'g'"),
        ((7, "h", "b", 0), "In member 7: These inputs have edges into them: 'b'"),
        ((9, "a", "h", 0), "In member 9: No input or node is named 'y'"),
        ((7, 1.5, "h", 0), "In member 7: A node's name must be a string or an integer"),
        ((7, None, "h", 0), "In member 7: These rows lack a source or a target: 7"),
        ((None, "a", "y", 0), "These rows lack a member: 7"),
    ],
)
def test_a_fault_is_reported_with_its_member(extra, message):
    with pytest.raises((ValueError, TypeError), match=message):
        Population.from_edges(table(extra), ["a", "b"], ["y"], key=KEY)


def test_other_faults():
    for frame, options, message in [
        (table().drop(columns="member"), {}, "needs one column `member`"),
        (table()[:0], {}, "is empty"),
        (table(), {"key": None}, "pass a `key`"),
        (table(), {"neuron": {"q": Perceptron()}}, "No member has a node named 'q'"),
        (
            table(),
            {"neuron": gffn.RBF(1)},
            "In member 2: The edges into 'g' come with weights",
        ),
        (table(), {"outputs": ["y", "y"]}, "listed twice"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            Population.from_edges(
                frame, **{"inputs": ["a", "b"], "outputs": ["y"], "key": KEY} | options
            )


def test_memory_follows_the_edges_that_exist():
    rows = [(0, *edge) for edge in window_edges(1, 2000, 1, 1000)]
    rows += [(number, 0, 2000) for number in range(1, 1000)]
    frame = pd.DataFrame(rows, columns=["member", "source", "target"])
    population = Population.from_edges(frame, [0], [2000], key=KEY)
    assert sum(leaf.nbytes for leaf in jax.tree.leaves(population)) < 150 * len(rows)


@pytest.fixture
def config():
    kinds = neat.DefaultReproduction, neat.DefaultSpeciesSet, neat.DefaultStagnation
    path = str(Path(__file__).parent / "files/neat.cfg")
    config = neat.Config(neat.DefaultGenome, *kinds, path)
    config.genome_config.innovation_tracker = neat.InnovationTracker()
    return config


def evolved(config, count, mutations):
    genomes = {}
    for seed in range(1, count + 1):
        random.seed(seed)
        genomes[seed] = genome = neat.DefaultGenome(seed)
        genome.configure_new(config.genome_config)
        for _ in range(mutations):
            genome.mutate(config.genome_config)
    return genomes


def activated(genomes, config, xs):
    nets = [neat.nn.FeedForwardNetwork.create(own, config) for own in genomes.values()]
    return np.array([[net.activate(x) for x in xs] for net in nets])


def test_genomes_agree_with_neat_python_before_and_after_training(config):
    genomes, xs = evolved(config, 40, 15), normal(0, 2, 3)
    population = gffn.from_genomes([*genomes.items()], config)
    assert population.labels == (*genomes,)
    assert_close(population(xs), activated(genomes, config, xs), 1e-8)
    assert [*population[3].frozen] and "response" not in population.params
    earlier = gffn.from_genomes(evolved(config, 40, 8), config)
    assert jax.tree.structure(earlier) == jax.tree.structure(population)

    params = jax.tree.map(lambda a: a + 0.1 * normal(1, len(a)), population.params)
    trained = eqx.tree_at(lambda own: own.params, population, params)
    gffn.write_genomes(dict(reversed(genomes.items())), trained)
    assert_close(trained(xs), activated(genomes, config, xs), 1e-8)
    assert not np.allclose(trained(xs), population(xs))


def test_nothing_is_written_unless_all_fits(config):
    genomes = evolved(config, 3, 8)
    population, before = gffn.from_genomes(genomes, config), str(genomes[1])
    doubled = jax.tree.map(lambda a: 2 * a, population.params)
    changed = copy.deepcopy(genomes[3])
    next(own for own in changed.connections.values() if own.enabled).enabled = False
    with pytest.raises(ValueError, match="In member 3: Its genome lacks"):
        gffn.write_genomes(
            genomes | {3: changed}, eqx.tree_at(lambda p: p.params, population, doubled)
        )
    doubled["bias"] *= np.nan
    with pytest.raises(ValueError, match="NaN or infinite parameters: 1, 2, 3"):
        gffn.write_genomes(
            genomes, eqx.tree_at(lambda p: p.params, population, doubled)
        )
    assert str(genomes[1]) == before


def test_faulty_and_custom_genomes(config):
    own = config.genome_config
    own.activation_options, own.aggregation_options = ["tanh"], ["sum"]
    genomes = evolved(config, 2, 0)
    for gene in (*genomes[1].nodes.values(), *genomes[2].nodes.values()):
        gene.activation = "sin"
    own.add_activation("sin", lambda z: np.sin(z))
    with pytest.raises(
        ValueError, match="In member 1: It uses the custom activation 'sin'"
    ):
        gffn.from_genomes(genomes, config)
    population, xs = (
        gffn.from_genomes(genomes, config, {"sin": jnp.sin}),
        normal(0, 2, 3),
    )
    assert_close(population(xs), activated(genomes, config, xs))
    for ends in (0, 1), (1, 0):
        genomes[2].add_connection(own, *ends, 1.0, True)
    with pytest.raises(ValueError, match="In member 2: The graph has a cycle"):
        gffn.from_genomes(genomes, config, {"sin": jnp.sin})
    del genomes[2].nodes[1]
    with pytest.raises(ValueError, match="In member 2: It needs the node 1"):
        gffn.from_genomes(genomes, config, {"sin": jnp.sin})
