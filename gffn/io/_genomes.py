"""neat-python's genome objects as a population, and its parameters back in them."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import chain, compress
from operator import attrgetter
from typing import Any

import numpy as np
from jax.typing import DTypeLike

from ..compiler import Kind
from ..compiler.members import Union
from ..drafts import classified
from ..graph import Indices, Ragged, distinct, listing, offsets
from ..intake import as_dtype
from ..neurons import NEAT_TRANSFERS, REDUCTIONS, NeatNeuron
from ..population import Graphs, Population, blaming_member
from ._read_neat import supplied


def _by_label(genomes: Any) -> dict[Hashable, Any]:
    items = [*genomes.items()] if isinstance(genomes, Mapping) else genomes
    items = [*items] if isinstance(items, Iterable) else [None]
    pairs = [
        own if isinstance(own, tuple) else (getattr(own, "key", None), own)
        for own in items
    ]
    if not all(len(own) == 2 and hasattr(own[1], "connections") for own in pairs):
        raise TypeError(
            "`genomes` must be a list of neat-python's genomes or of (key, genome) pairs, "
            "or a dict of them."
        )
    if not pairs:
        raise ValueError("A population needs at least one member.")
    # Copies of a genome keep its key.
    found: dict[Hashable, Any] = dict(pairs)
    return found if len(found) == len(pairs) else dict(enumerate(g for _, g in pairs))


def _numbers(genes: Sequence[Any], name: str, dtype: DTypeLike = float) -> np.ndarray:
    return np.fromiter(map(attrgetter(name), genes), dtype, len(genes))


class _Genes:
    """Those of all genomes, one after another, without the disabled links."""

    def __init__(self, genomes: Any):
        by_label = _by_label(genomes)
        self.labels = (*by_label,)
        nodes, links = (
            [*map(attrgetter(name), by_label.values())]
            for name in ("nodes", "connections")
        )
        self.first_nodes = offsets([*map(len, nodes)])
        self.node_member = np.repeat(np.arange(len(nodes)), np.diff(self.first_nodes))
        self.keys: list[int] = [*chain.from_iterable(nodes)]
        self.nodes = [*chain.from_iterable(own.values() for own in nodes)]
        genes = [*chain.from_iterable(own.values() for own in links)]
        enabled = [*map(attrgetter("enabled"), genes)]
        self.links = [*compress(genes, enabled)]
        ends = chain.from_iterable(compress(chain.from_iterable(links), enabled))
        self.ends = np.fromiter(ends, np.int64, 2 * len(self.links)).reshape(-1, 2)
        members = np.repeat(np.arange(len(links)), [*map(len, links)])
        self.link_member = members[np.array(enabled, bool)]

    def refuse(self, member: int | np.integer, message: str) -> None:
        with blaming_member(self.labels[member]):
            raise ValueError(message)

    def vertices(
        self, inputs: Sequence[int], outputs: Sequence[int]
    ) -> tuple[Any, Any]:
        """Those of the links' ends, and of each member's outputs."""
        keys, n_members = np.array(self.keys, np.int64), len(self.labels)
        members = np.arange(n_members)[:, None]
        # neat-python numbers all nodes of a run, so the keys are spread too thinly
        # for a table of members times keys.
        own = np.append(
            members << 40 | np.array(inputs, int) % 2**40,
            self.node_member << 40 | keys % 2**40,
        )
        vertex = np.append(
            np.tile(np.arange(len(inputs)), n_members),
            len(inputs) + np.arange(len(keys)),
        )
        order = np.argsort(own)
        own, vertex = own[order], vertex[order]

        def found(member: Indices, keys: np.ndarray) -> np.ndarray:
            wanted = member << 40 | keys % 2**40
            places = np.minimum(np.searchsorted(own, wanted), len(own) - 1)
            for row, column in np.argwhere(own[places] != wanted)[:1]:
                key = np.broadcast_to(keys, wanted.shape)[row, column]
                self.refuse(
                    member[row, 0], f"It needs the node {key}, but has none such."
                )
            return vertex[places]

        return found(self.link_member[:, None], self.ends), found(
            members, np.array([outputs])
        )


def _is_built_in(functions: Any, name: str, known: Mapping[str, object]) -> bool:
    """A user may have registered a function of their own under a usual name."""
    module = getattr(functions.functions.get(name), "__module__", "")
    return name in known and module.startswith("neat.")


def _kind(
    activation: str, aggregation: str, config: Any, custom: Mapping[str, Callable]
) -> Kind:
    if not _is_built_in(config.aggregation_function_defs, aggregation, REDUCTIONS):
        raise ValueError(
            f"It uses the custom aggregation {aggregation!r}, and a population has only "
            "neat-python's own. `gffn.read_neat` reads such a network by itself."
        )
    if _is_built_in(config.activation_defs, activation, NEAT_TRANSFERS):
        transfer = NEAT_TRANSFERS[activation]
    else:
        transfer = supplied("activation", activation, custom, 1)
    return _neat_kind(transfer, aggregation)


@lru_cache(maxsize=1024)
def _neat_kind(transfer: Callable, aggregation: str) -> Kind:
    Union.check(kind := classified(NeatNeuron(transfer, aggregation), ()).kind)
    return kind


def _kinds(
    genes: _Genes, config: Any, custom: Mapping[str, Callable]
) -> tuple[list[Kind], Indices]:
    """Those in use, and enough to have each function that a mutation could bring."""
    uses, kind_of = distinct(map(attrgetter("activation", "aggregation"), genes.nodes))
    kinds = []
    for number, use in enumerate(uses):
        with blaming_member(
            genes.labels[genes.node_member[np.argmax(kind_of == number)]]
        ):
            kinds.append(_kind(*use, config, custom))
    (activation, aggregation), *_ = uses
    spare = [
        (own, aggregation)
        for own in {*config.activation_options} - {a for a, _ in uses}
    ]
    spare += [
        (activation, own)
        for own in {*config.aggregation_options} - {a for _, a in uses}
    ]
    for use in sorted(spare):
        with suppress(ValueError):  # it is reported once a genome has it
            kinds.append(_kind(*use, config, custom))
    return kinds, kind_of


def from_genomes(
    genomes: Any,
    config: Any,
    custom: Mapping[str, Callable] | None = None,
    dtype: DTypeLike | None = None,
) -> Population:
    """A population of neat-python's genomes, in their order and with their keys as labels.

    As in `read_neat`, the names are the nodes' keys, weights and biases train, each
    `response` is frozen, and disabled links are dropped.

    **Arguments:**

    - `genomes`: the pairs that a fitness function gets, a list, or a dict by key.
    - `config`: the `neat.Config`.
    - `custom`: an elementwise JAX function for each custom activation, by name.
    """
    if not isinstance(custom, Mapping | None):
        raise TypeError("`custom` must be a dict from names to JAX functions.")
    genes, config = _Genes(genomes), getattr(config, "genome_config", config)
    if not hasattr(config, "input_keys"):
        raise TypeError(f"`config` must be a `neat.Config`, but got {config!r}.")
    inputs = (*config.input_keys,)
    ends, outputs = genes.vertices(inputs, config.output_keys)
    for link in np.flatnonzero(ends[:, 1] < len(inputs))[:1]:
        genes.refuse(
            int(genes.link_member[link]),
            f"A link leads to the input {genes.ends[link, 1]}.",
        )
    n_nodes = len(genes.nodes)
    by_target = Ragged.grouped(ends[:, 1] - len(inputs), np.arange(len(ends)), n_nodes)
    graphs = Graphs(
        inputs,
        ((1,),) * len(inputs),
        genes.first_nodes,
        genes.keys,
        np.arange(n_nodes),
        *_kinds(genes, config, custom or {}),
        by_target.map(ends[:, 0]),
        outputs,
        frozen_field="response",
    )
    roster = graphs.roster(genes.labels)
    weights, circuit = (
        _numbers(genes.links, "weight")[by_target.values],
        roster.union.circuit,
    )
    by_node = {name: _numbers(genes.nodes, name) for name in ("bias", "response")}
    columns = [
        graphs.by_edge(weights, circuit, own.atoms)
        if own.scope == "edge"
        else by_node[own.field][own.atoms]
        for own in circuit.columns
    ]
    return Population.of(roster, roster.store(columns, as_dtype(dtype)))


def write_genomes(genomes: Any, population: Population) -> None:
    """Puts a population's trained parameters in the genomes that it was made from.

    Member i goes to genome i. If any differs in its nodes or its enabled links, or a
    parameter is not finite, no genome is changed.
    """
    if not isinstance(population, Population):
        raise TypeError(
            "`write_genomes` takes the genomes first, and then a `Population`."
        )
    by_label, roster = _by_label(genomes), population.roster
    if len(by_label) != len(population):
        raise ValueError(
            f"There are {len(by_label):,} genomes, but {len(population):,} members."
        )
    if (*by_label,) != population.labels and {*by_label} == {*population.labels}:
        by_label = {label: by_label[label] for label in population.labels}
    if not all(
        family and type(family.neuron) is NeatNeuron
        for family in roster.capacity.families
    ):
        raise ValueError(
            "Only a population of `NeatNeuron`s can be written to genomes."
        )
    genes = []
    for member, (label, genome) in enumerate(by_label.items()):
        with blaming_member(label):
            genes += _in_full_order(
                genome, *roster.structures.wiring(member), population.in_size
            )
    values = np.asarray(roster.full(population.leaves(), population.dtype), float)
    if len(odd := np.flatnonzero(~np.isfinite(values))):
        members = np.unique(np.searchsorted(roster.param_starts, odd, "right") - 1)
        labels = [*map([*by_label].__getitem__, members)]
        raise ValueError(
            f"These members have NaN or infinite parameters: {listing(labels)}."
        )
    for (gene, name), value in zip(genes, values.tolist(), strict=True):
        # A frozen value would only be rounded.
        if name in population.params:
            setattr(gene, name, value)


def _in_full_order(
    genome: Any, names: Sequence[Any], sources: Ragged, n_inputs: int
) -> list[tuple]:
    """The gene and the attribute of each entry of the full vector."""
    links = {key: own for key, own in genome.connections.items() if own.enabled}
    starts, reads = (
        sources.starts.tolist(),
        [*map(names.__getitem__, sources.values.tolist())],
    )
    genes = []
    try:
        for vertex, name in enumerate(names[n_inputs:], n_inputs):
            own = reads[starts[vertex] : starts[vertex + 1]]
            genes += [(links.pop((source, name)), "weight") for source in own]
            genes += (genome.nodes[name], "bias"), (genome.nodes[name], "response")
    except KeyError as error:
        raise ValueError(
            f"Its genome lacks the node or the enabled link {error}."
        ) from None
    if links:
        raise ValueError(f"It lacks its genome's links {listing([*links])}.")
    return genes
