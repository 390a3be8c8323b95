"""Output heads on many nodes at once."""

from collections.abc import Mapping, Sequence
from typing import Any

from jaxtyping import PRNGKeyArray

from ..drafts import add, classified
from ..graph import Name, Names, as_name, check_ordered, several
from ..intake import as_edge_list
from ..network import Network, as_neighbours, as_neuron, require_network
from ..neurons import AbstractEdgewiseNeuron, Perceptron

_LINEAR = Perceptron(1, "identity")


def add_heads(
    net: Network,
    nodes: Names | Mapping[Any, Sequence[Name]] | None = None,
    neuron: Any = _LINEAR,
    *,
    key: PRNGKeyArray | None = None,
) -> Network:
    """Adds nodes that read others and become outputs, after those that `net` has.

    **Arguments:**

    - `nodes`: each gets a head named `"<node> head"`; by default every node that is
      not an output. A dict gives each head's name with the nodes that it reads.
    - `neuron`: that of every head, each with parameters of its own.

    >>> import gffn, jax
    >>> key = jax.random.key(0)
    >>> add_heads(gffn.mlp([2, 4, 4, 1], key=key), key=key).outputs
    ('y', 'h1 head', 'h2 head')
    """
    require_network(net)
    if nodes is None:
        outputs = {*net.outputs}
        nodes = [name for name in net.nodes if name not in outputs]
    if isinstance(nodes, Mapping):
        heads = [
            (as_name(name), as_neighbours(name, own)) for name, own in nodes.items()
        ]
    else:
        check_ordered("the nodes", nodes)
        heads = [(f"{name} head", [name]) for name in several(nodes)]
    if not heads:
        raise ValueError("There are no nodes to put a head on.")
    neuron = as_neuron(heads[0][0], neuron)
    if isinstance(neuron, AbstractEdgewiseNeuron):  # once, whatever each head reads
        neuron = classified(neuron, ())
    edges = as_edge_list([(source, name) for name, own in heads for source in own])
    neurons = {name: neuron for name, _ in heads}
    return net.successor(add(net.expanded(), {}, neurons, edges, as_outputs=True), key)
