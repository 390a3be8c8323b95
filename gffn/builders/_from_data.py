"""Initialisation from the values that each node really receives."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import jax
import jax.random as jr
import numpy as np
from jaxtyping import PRNGKeyArray

from ..compiler import Circuit, Kind
from ..graph import Indices, Ragged, offsets, ranges
from ..intake import as_floats, at_least_float32, is_traced
from ..network import Network, as_inputs, values_at
from ..parameters import FROZEN, Expanded, family_of

_MOST_EXAMPLES = 2048


def init_from_data(net: Network, xs: Any, *, key: PRNGKeyArray) -> Network:
    """Places centres, translations and thresholds among the data, and scales to it.

    Level by level, each neuron's `adapt` sees what that node receives when the nodes
    before it have been adapted; this includes the nodes of nested networks. Frozen
    parameters stay, and tied ones follow the first of their nodes to be reached. At
    most 2,048 examples of `xs`, drawn with `key`, are used.
    """
    if is_traced(key, xs, *jax.tree.leaves(net)):
        raise TypeError(
            "`init_from_data` works in NumPy, and cannot run under `jit` or `vmap`. For "
            "an ensemble, call it for each member and stack them with `jax.tree.map`."
        )
    structure, circuit = net.structure, net.structure.circuit
    rng = np.random.default_rng(np.asarray(jr.bits(key, (4,), np.uint32)))
    xs = as_floats(
        as_inputs(structure.blueprint, xs), "`xs`", at_least_float32(net.dtype)
    )
    xs = xs.reshape(math.prod(xs.shape[:-1]), net.in_size)
    if not len(xs) or not np.isfinite(xs).all():
        raise ValueError("`xs` must have at least one example, and only finite values.")
    xs = xs[rng.permutation(len(xs))[:_MOST_EXAMPLES]]

    values, owners = net.expanded().values.copy(), structure.owners()
    is_open, starts = structure.leaf_groups() != FROZEN, offsets(circuit.n_params)
    atoms = np.flatnonzero((circuit.n_params > 0) & (circuit.fan_in > 0))
    by_level = Ragged.grouped(circuit.level[atoms], atoms, 0)
    for level in np.flatnonzero(by_level.lengths):
        rows = np.asarray(values_at(net, xs, None, "rows"))
        for kind, members in _layers(circuit, by_level[level]):
            own = owners[ranges(starts[members], circuit.n_params[members])]
            received = rows[:, circuit.sources[members[0]]].astype(float)
            neuron = kind.neuron(values[own].astype(float), received.shape[1])
            places, _ = kind.split(own, received.shape[1])
            for field, new in neuron.adapt(received, rng).items():
                place = places[field]
                values[place] = np.where(is_open[place], new, values[place])
            is_open[own] = False
        net = net.successor(Expanded(structure, values))
    return net


def _layers(circuit: Circuit, atoms: Indices) -> Iterator[tuple[Kind, Indices]]:
    """Joins like edge-wise atoms that read the same rows, to share the data out.

    Their parameters, one after another, are those of a single larger neuron.
    """
    kinds, layers = circuit.atoms.kinds, {}
    for atom, number in zip(atoms, circuit.atoms.kind_of[atoms], strict=True):
        joins = family_of(kinds[number]) and not kinds[number].transfer.n_params
        reads = circuit.sources[atom].tobytes() if joins else atom
        layers.setdefault((number, reads), []).append(atom)
    for (number, _), members in layers.items():
        kind = kinds[number]
        if len(members) > 1:
            kind = replace(kind, shape=(kind.size * len(members),))
        yield kind, np.array(members)
