"""A generation of 1,000 genomes, each with 8 inputs, 42 nodes and 150 links.

python -m benchmarks.population [evaluation] [genomes] [training] [--alone]

TensorNEAT (github.com/EMI-Group/tensorneat) is timed if its `src` folder is on PYTHONPATH.
Of its requirements it then needs only SymPy.
"""

import argparse
import importlib.util
from collections.abc import Callable, Iterator, Sequence
from itertools import count
from pathlib import Path

import jax
import jax.numpy as jnp
import neat
import numpy as np
import pandas as pd

import gffn

from .command import run
from .timing import ratio, seconds, side_by_side, steady, waiting

MEMBERS, INPUTS, NODES, LINKS = 1000, 8, 42, 150
OUTPUT = INPUTS + NODES - 1
KEY = jax.random.key(0)


def edge_table(seed: int) -> pd.DataFrame:
    """Every node reads an earlier one, and feeds the output. The rows are shuffled."""
    rng, nodes = np.random.default_rng(seed), np.arange(INPUTS, OUTPUT + 1)
    source, target = np.triu_indices(OUTPUT + 1, 1)
    rows = []
    for member in range(MEMBERS):
        order = np.where(target < INPUTS, 2, rng.random(len(source)))
        needed = np.zeros((OUTPUT + 1,) * 2, bool)
        needed[rng.integers(nodes), nodes] = True
        needed[nodes[:-1], rng.integers(nodes[:-1] + 1, OUTPUT + 1)] = True
        own = rng.permutation(np.argsort(order - needed[source, target])[:LINKS])
        rows.append(np.stack([np.full(LINKS, member), source[own], target[own]], 1))
    table = pd.DataFrame(np.concatenate(rows), columns=["member", "source", "target"])
    return table.assign(weight=rng.normal(0, 0.5, len(table)))


def from_table(table: pd.DataFrame) -> gffn.Population:
    return gffn.Population.from_edges(table, range(INPUTS), [OUTPUT], key=KEY)


def examples(options: argparse.Namespace) -> jax.Array:
    return jax.random.normal(KEY, (options.batch, INPUTS))


def tensorneat_call(table: pd.DataFrame, xs: jax.Array) -> Callable[[], object]:
    """Its own two steps for a generation, with room for just these nodes and links."""
    from tensorneat.common import ACT, State
    from tensorneat.genome import DefaultGenome, DefaultNode

    genome = DefaultGenome(
        INPUTS, 1, OUTPUT + 1, LINKS, DefaultNode(activation_options=ACT.tanh)
    )
    state = genome.setup(State())
    # Its outputs follow the inputs. A node is a key, a bias, a response and two choices.
    keys = np.array([*range(INPUTS), *range(INPUTS + 1, OUTPUT + 1), INPUTS])
    nodes = np.zeros((MEMBERS, OUTPUT + 1, 5), np.float32)
    nodes[..., 0], nodes[..., 2] = np.arange(OUTPUT + 1), 1
    links = np.stack([keys[table.source], keys[table.target], table.weight], 1)

    def one(nodes: jax.Array, links: jax.Array, xs: jax.Array) -> jax.Array:
        ready = genome.transform(state, nodes, links)
        return jax.vmap(genome.forward, (None, None, 0))(state, ready, xs)

    arrays = jnp.asarray(nodes), jnp.asarray(links.reshape(MEMBERS, LINKS, 3))
    call = waiting(jax.jit(jax.vmap(one, (0, 0, None))), *arrays, xs)
    np.testing.assert_allclose(call(), from_table(table)(xs), atol=1e-3)
    return call


def evaluation(options: argparse.Namespace) -> Iterator[Sequence]:
    yield ["all members", "ms", "times as fast as TensorNEAT"]
    tables, xs, turns = [*map(edge_table, (0, 1))], examples(options), count()
    population, peer = from_table(tables[0]), None
    if "tensorneat" in options.peers and importlib.util.find_spec("tensorneat"):
        peer = steady(tensorneat_call(tables[0], xs), budget=0)
    yield ["TensorNEAT", peer and 1000 * peer, ""]
    gradient = jax.jit(jax.grad(lambda own, xs: jnp.mean(own(xs) ** 2)))
    evaluated, built, differentiated = side_by_side(
        waiting(population, xs),
        waiting(lambda: from_table(tables[next(turns) % 2])(xs)),
        waiting(gradient, population, xs),
    )
    yield ["evaluated", 1000 * evaluated, ratio(peer, evaluated)]
    yield ["built from a table and evaluated", 1000 * built, ratio(peer, built)]
    yield ["gradient", 1000 * differentiated, ""]

    @jax.jit
    def roll_out(population: gffn.Population, states: jax.Array) -> jax.Array:
        def step(states: jax.Array, _: None) -> tuple[jax.Array, None]:
            return 0.9 * states + 0.1 * jnp.tanh(population(states)), None

        return jax.lax.scan(step, states, length=100)[0]

    states = jax.random.normal(KEY, (MEMBERS, 1, INPUTS))
    step = steady(waiting(roll_out, population, states)) / 100
    yield ["a step of `lax.scan`, one example each", 1000 * step, ""]


def neat_genomes(table: pd.DataFrame) -> tuple[dict, neat.Config]:
    kinds = neat.DefaultReproduction, neat.DefaultSpeciesSet, neat.DefaultStagnation
    path = Path(__file__).parents[1] / "tests/files/neat.cfg"
    config = neat.Config(neat.DefaultGenome, *kinds, str(path))
    own = config.genome_config
    own.input_keys, own.output_keys = [*range(-1, -INPUTS - 1, -1)], [0]
    own.activation_options, own.aggregation_options = ["tanh"], ["sum"]
    own.innovation_tracker = neat.InnovationTracker()
    keys, genomes = [*own.input_keys, *range(1, NODES), 0], {}
    for member, rows in table.groupby("member"):
        genome = genomes[member] = neat.DefaultGenome(member)
        genome.nodes = {key: genome.create_node(own, key) for key in keys[INPUTS:]}
        for _, source, target, weight in rows.itertuples(index=False):
            genome.add_connection(own, keys[source], keys[target], weight, True)
    return genomes, config


def genomes(options: argparse.Namespace) -> Iterator[Sequence]:
    yield ["from genome objects to outputs", "ms", "times as fast as neat-python"]
    (own, config), xs = neat_genomes(edge_table(0)), examples(options)
    rows, found, peer = xs.tolist(), [], None

    def activate() -> None:
        for genome in own.values():
            net = neat.nn.FeedForwardNetwork.create(genome, config)
            found.append([*map(net.activate, rows)])

    call = waiting(lambda: gffn.from_genomes(own, config)(xs))
    if "neat-python" in options.peers:
        peer = seconds(activate)
        assert np.median(abs(call() - np.array(found))) < 1e-5
    time, population = steady(call), gffn.from_genomes(own, config)
    yield ["neat-python", peer and 1000 * peer, ""]
    yield ["gffn", 1000 * time, ratio(peer, time)]
    yield [
        "`write_genomes`",
        1000 * steady(lambda: gffn.write_genomes(own, population)),
        "",
    ]


def training(options: argparse.Namespace) -> Iterator[Sequence]:
    yield ["`fit` with Adam", "ms"]
    population, xs = from_table(edge_table(0)), examples(options)

    def fit(epochs: int) -> Callable[[], object]:
        return lambda: gffn.fit(population, xs, xs[:, 0], epochs=epochs, progress=False)

    yield ["the first call, with one epoch", 1000 * seconds(fit(1))]
    short, long = side_by_side(fit(1), fit(21))
    yield ["a later call, with one epoch", 1000 * short]
    yield ["each further epoch", 1000 * (long - short) / 20]


if __name__ == "__main__":
    peers = ["tensorneat", "neat-python"]
    run(__doc__, [evaluation, genomes, training], batch=256, peers=peers)
