"""Free networks (Definition 8) and sharing functions (Definition 11)."""

from collections.abc import Callable, Sequence

import numpy as np

from ..drafts import Neuron, blaming, classified, rewire
from ..graph import Graph, Name, Ragged, as_name, offsets
from ..network import Network, as_shape, require_network
from ..neurons import AutodiffNeuron, Select
from ..parameters import node_vertex


def _unused(name: str, graph: Graph) -> str:
    while name in graph:
        name += "'"
    return name


def free(net: Network, node: Name) -> Network:
    """Replaces a node's output by one more input, placed last (Definition 8).

    The input takes the node's name. The neuron stays in its place as `"<name> (cut)"`
    and feeds nothing, so the flat vector is the same.
    """
    require_network(net)
    old, node = net.graph, as_name(node)
    vertex, count = node_vertex(old, node), old.n_inputs
    names = [*old.inputs, node, *old.nodes]
    names[vertex + 1] = _unused(f"{node} (cut)", old)
    moved = np.arange(len(old.names))
    moved[count:] += 1
    moved[vertex] = count
    sources = Ragged.of_lengths(
        np.insert(old.sources.lengths, count, 0), moved[old.sources.values]
    )
    graph = Graph(tuple(names), count + 1, sources, moved[old.output_indices])
    before = np.arange(len(old.names))
    draft = rewire(
        net.expanded(),
        graph,
        np.insert(before, count, -1),
        shapes={node: net.shape(node)},
        stands_for=np.insert(before, count, vertex),
    )
    return net.successor(draft)


def share(
    net: Network, function: Callable, size: int | Sequence[int], name: Name = "input"
) -> Network:
    """The network `y -> net(function(y))` (Definition 11).

    The old inputs stay as nodes of the same names. If `function` is a module, its
    arrays become parameters, first in the flat vector.

    **Arguments:**

    - `function`: maps one example of the new input to the network's inputs.
    - `size`, `name`: the size or shape, and the name, of the new input.
    """
    require_network(net)
    old, blueprint, name = net.graph, net.structure.blueprint, as_name(name)
    if name in old:
        raise ValueError(
            f"The network already has the name {name!r}; pass another `name`."
        )
    shared, count = _unused(f"{name} (shared)", old), old.n_inputs
    lengths = np.concatenate([[0, 1], np.ones(count, int), old.sources.lengths[count:]])
    sources = np.concatenate([[0], np.ones(count, int), old.sources.values + 2])
    graph = Graph(
        (name, shared, *old.names),
        1,
        Ragged.of_lengths(lengths, sources),
        old.output_indices + 2,
    )
    starts = offsets(blueprint.sizes[:count])
    sharing = AutodiffNeuron(function)
    neurons: dict[Name, Neuron] = {shared: sharing}
    for vertex, shape in enumerate(blueprint.input_shapes):
        units = np.arange(starts[vertex], starts[vertex + 1])
        neurons[old.names[vertex]] = Select(units.reshape(shape))
    shape = as_shape(name, size)
    with blaming(shared):
        given = classified(sharing, (shape,)).kind.size
    if given != net.in_size:
        raise ValueError(
            f"The sharing function gives {given} values, but the network takes {net.in_size}."
        )
    origin = old.find(graph.names)
    draft = rewire(net.expanded(), graph, origin, neurons=neurons, shapes={name: shape})
    return net.successor(draft)
