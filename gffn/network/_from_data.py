"""Initialisation from the values that each node really receives."""

from typing import Any

import jax.random as jr
import numpy as np
from jaxtyping import PRNGKeyArray

from ..engine import evaluate, route
from ..graph import Ragged, offsets
from ._data import as_inputs
from ._network import Network, point_of
from ._structure import FROZEN, Expanded

_MOST_EXAMPLES = 2048


def init_from_data(net: Network, xs: Any, *, key: PRNGKeyArray) -> Network:
    """Places centres, translations and thresholds among the data, and scales to it.

    Level by level, each neuron's `adapt` sees what that node receives when the nodes
    before it have been adapted; this includes the nodes of nested networks. Frozen
    parameters stay, and tied ones follow the first of their nodes to be reached. At
    most 2,048 examples of `xs`, drawn with `key`, are used.
    """
    structure, circuit = net.structure, net.structure.circuit
    rng = np.random.default_rng(np.asarray(jr.bits(key, (4,), np.uint32)))
    xs = np.asarray(as_inputs(structure.blueprint, xs), net.dtype).reshape(
        -1, net.in_size
    )
    if not len(xs) or not np.isfinite(xs).all():
        raise ValueError("`xs` must have at least one example, and only finite values.")
    xs = xs[rng.permutation(len(xs))[:_MOST_EXAMPLES]]

    values, owners = net.expanded().values.copy(), structure.owners()
    is_open = structure.shelves() != FROZEN
    starts, everything = (
        offsets(circuit.n_params),
        route(structure.blueprint, np.arange(circuit.n_rows)),
    )
    atoms = np.flatnonzero((circuit.n_params > 0) & (circuit.fan_in > 0))
    by_level = Ragged.grouped(circuit.level[atoms], atoms, 0)
    for level in np.flatnonzero(by_level.lengths):
        rows = np.asarray(evaluate(everything, point_of(net, xs)[0])).T  # pyright: ignore
        for atom in by_level[level]:
            kind, fan_in = (
                circuit.atoms.kinds[circuit.atoms.kind_of[atom]],
                int(circuit.fan_in[atom]),
            )
            own = owners[starts[atom] : starts[atom + 1]]
            neuron = kind.neuron(values[own].astype(float), fan_in)
            places, _ = kind.split(own, fan_in)
            received = rows[circuit.sources[atom]].T.astype(float)
            for field, new in neuron.adapt(received, rng).items():
                place = places[field]
                values[place] = np.where(is_open[place], new, values[place])
            is_open[own] = False
        net = Network.of_expanded(Expanded(structure, values))
    return net
