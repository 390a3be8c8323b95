"""A network from an edge list."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import equinox as eqx
import jax.random as jr
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Key, PRNGKeyArray

from ..drafts import Declaration, Neuron, declare, give_weights
from ..graph import Graph, Name, Ragged, check_ordered, listing, several
from ..intake import as_edge_list
from ..network import Network, as_neuron, as_shape
from ..neurons import Perceptron
from ..parameters import node_vertices

HIDDEN, OUTPUT = Perceptron(1, "tanh"), Perceptron(1, "identity")


def from_edges(
    edges: Any,
    inputs: Iterable[Name] | Mapping[Any, int | Sequence[int]] | None = None,
    outputs: Iterable[Name] | None = None,
    neuron: Any = HIDDEN,
    output_neuron: Any = OUTPUT,
    dtype: DTypeLike | None = None,
    *,
    key: PRNGKeyArray | None = None,
) -> Network:
    """Builds a network from (source, target) pairs.

    Inputs, nodes and outputs come in order of first mention, and each node's
    predecessors in the order of its edges.

    **Arguments:**

    - `edges`: a list, an E x 2 array, a DataFrame or a NetworkX graph. A `weight`
      column or attribute, or a third item in each pair, gives initial weights.
    - `inputs`: names, or names with sizes. By default, the names that no edge leads
      to, each of size 1. Such a name that `inputs` leaves out is an error, unless a
      dict gives it a neuron, which makes it a constant.
    - `outputs`: by default, the nodes from which no edge leaves.
    - `neuron`: the neuron for hidden nodes, a function `key -> neuron`, or a dict with
      one of these for each name. A dict may name outputs too, and a hidden node that
      it leaves out is a tanh perceptron. Each node gets parameters of its own.
    - `output_neuron`: the same, for the outputs.

    >>> net = from_edges([("a", "h"), ("b", "h"), ("h", "y"), ("a", "y")], key=jr.key(0))
    >>> net.inputs, net.nodes, net.outputs
    (('a', 'b'), ('h', 'y'), ('y',))
    """
    check_ordered("the edges", edges)
    check_ordered("the inputs", inputs)
    given = as_edge_list(edges)
    if not len(given.source):
        raise ValueError("The edge list is empty.")
    number = {name: vertex for vertex, name in enumerate(given.names)}
    if inputs is None:
        unfed = np.flatnonzero(np.bincount(given.target, minlength=len(number)) == 0)
        inputs = [given.names[vertex] for vertex in unfed.tolist()]
    listed = several(inputs)
    sizes = inputs if isinstance(inputs, Mapping) else {}
    shapes = tuple(as_shape(n, sizes[n]) if n in sizes else (1,) for n in listed)
    place = np.array([number.get(name, -1) for name in listed], int)
    if listed and (place < 0).all():
        raise ValueError(f"None of the inputs {listing(listed)} is in the edge list.")

    nodes = np.flatnonzero(~np.isin(np.arange(len(number)), place))
    moved = np.empty(len(number), int)
    moved[place[place >= 0]] = np.flatnonzero(place >= 0)
    moved[nodes] = len(listed) + np.arange(len(nodes))
    names = (*listed, *map(given.names.__getitem__, nodes.tolist()))
    source, target = moved[given.source], moved[given.target]
    graph = Graph.of(
        names, len(listed), Ragged.grouped(target, source, len(names)), outputs
    )

    neurons, neuron_of = _assign(graph, neuron, output_neuron, key)
    draft = declare(Declaration(graph, shapes, neurons, neuron_of))
    if given.weight is not None:
        order = np.argsort(target, kind="stable")
        give_weights(draft, np.arange(len(order)), given.weight[order])
    return Network.of_draft(draft, dtype, key)


def _assign(
    graph: Graph, hidden: Any, output: Any, key: PRNGKeyArray | None
) -> tuple[list[Neuron], np.ndarray]:
    """The distinct neurons, and each node's place among them."""
    choices = [
        default if isinstance(given, Mapping) else given
        for given, default in [(hidden, HIDDEN), (output, OUTPUT)]
    ]
    choice = np.zeros(len(graph.names), int)
    choice[graph.output_indices] = 1
    places: dict[int, int] = {}
    for by_name in (given for given in (hidden, output) if isinstance(given, Mapping)):
        vertices = node_vertices(graph, [*by_name]).tolist()
        for vertex, neuron in zip(vertices, by_name.values(), strict=True):
            if id(neuron) not in places:
                places[id(neuron)] = len(choices)
                choices.append(neuron)
            choice[vertex] = places[id(neuron)]

    choice = choice[graph.n_inputs :]
    unfed = (graph.sources.lengths[graph.n_inputs :] == 0) & (choice < 2)
    if missing := graph.named(graph.n_inputs + np.flatnonzero(unfed)):
        raise ValueError(
            f"No edge leads to {listing(missing)}, but `inputs` leaves them out. Add "
            "them to it, drop their edges with `gffn.between`, or make them "
            "constants by naming them in a dict of neurons."
        )
    users = Ragged.grouped(choice, np.arange(len(choice)), len(choices))
    neurons, neuron_of = [], np.empty_like(choice)
    for index, neuron in enumerate(choices):
        if not len(nodes := users[index]):
            continue
        name, made = graph.nodes[nodes[0]], [neuron]
        if callable(neuron) and not isinstance(neuron, eqx.Module | type):
            if key is None:
                raise TypeError("A function that makes neurons needs a `key`.")
            # The network's own draws split `key` itself; these must differ from them.
            keys = jr.split(jr.fold_in(key, 2**30 + index), len(nodes))
            made = _made(neuron, keys)
        neuron_of[nodes] = len(neurons) + np.arange(len(made))
        neurons += [as_neuron(name, one) for one in made]
    return neurons, neuron_of


def _made(factory: Callable, keys: Key[Array, " nodes"]) -> list[Any]:
    try:
        return [*map(factory, keys)]
    except TypeError as error:
        error.add_note(
            "`from_edges` calls a function with a key, to make a neuron. To use the "
            "function itself as one, wrap it in `gffn.AutodiffNeuron`."
        )
        raise
