"""Initialisation from the values that each node really receives."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, cast

import jax
import jax.random as jr
import numpy as np
from jaxtyping import Float, PRNGKeyArray

from ..compiler import Circuit, Kind
from ..graph import Indices, Ragged, offsets, ranges
from ..intake import as_floats, at_least_float32, is_traced
from ..network import Network, as_inputs, require_network, values_at
from ..parameters import FROZEN, Expanded, family_of

_MOST_EXAMPLES = 2048


def init_from_data(net: Network, xs: Any, *, key: PRNGKeyArray) -> Network:
    """Places centres, thresholds and spans among the data, and scales to it.

    Level by level, each neuron's `adapt` sees what that node receives when the nodes
    before it have been adapted; this includes the nodes of nested networks. Frozen
    parameters stay, and tied ones follow the first of their nodes to be reached. At
    most 2,048 examples of `xs`, drawn with `key`, are used.
    """
    require_network(net)
    if is_traced(key, xs, *jax.tree.leaves(net)):
        raise TypeError(
            "`init_from_data` works in NumPy, and cannot run under `jit` or `vmap`. For "
            "an ensemble, call it for each member and stack them with `jax.tree.map`."
        )
    structure, circuit = net.structure, net.structure.circuit
    rng = np.random.default_rng(np.asarray(jr.bits(key, (4,), np.uint32)))
    xs = finite_examples(net, xs)
    xs = xs[rng.permutation(len(xs))[:_MOST_EXAMPLES]]

    values, owners = net.expanded().values.copy(), structure.owners()
    is_open, starts = structure.leaf_groups() != FROZEN, offsets(circuit.n_params)
    atoms = np.flatnonzero((circuit.n_params > 0) & (circuit.fan_in > 0))
    by_level = Ragged.grouped(circuit.level[atoms], atoms, 0)
    kinds = [circuit.atoms.kinds[number] for number in circuit.atoms.kind_of]
    settled_by = np.full(len(values), -1)
    for level in np.flatnonzero(by_level.lengths):
        rows, before = np.asarray(values_at(net, xs, None, "rows")), [*kinds]
        for kind, members in _layers(circuit, by_level[level]):
            own = owners[ranges(starts[members], circuit.n_params[members])]
            received = rows[:, circuit.sources[members[0]]].astype(float)
            neuron = kind.neuron(values[own].astype(float), received.shape[1])
            places, _ = kind.split(own, received.shape[1])
            for field, new in neuron.adapt(received, rng).items():
                if field not in kind.constants:
                    place = places[field]
                    values[place] = np.where(is_open[place], new, values[place])
                    continue
                # A constant goes with the parameter to which it gives its meaning.
                place = places[cast(Any, neuron).constants()[field]]
                for atom, own_place in zip(
                    members, np.split(place, len(members)), strict=True
                ):
                    if (leader := settled_by[own_place].max()) >= 0:
                        constants = kinds[leader].constants
                    elif is_open[own_place].all():
                        constants = kinds[atom].constants | {field: new}
                    else:
                        continue
                    kinds[atom] = replace(kinds[atom], constants=constants)
            atom_of = np.repeat(members, circuit.n_params[members])
            settled_by[own] = np.where(is_open[own], atom_of, settled_by[own])
            is_open[own] = False
        if kinds != before:
            blueprint = structure.blueprint.with_constants(
                k for k in kinds if k.constants
            )
            structure = structure.with_blueprint(blueprint)
        net = net.successor(Expanded(structure, values))
    return net


def finite_examples(net: Network, xs: Any) -> Float[np.ndarray, "examples inputs"]:
    dtype = at_least_float32(net.dtype)
    xs = as_floats(as_inputs(net.structure.blueprint, xs), "`xs`", dtype)
    xs = xs.reshape(math.prod(xs.shape[:-1]), net.in_size)
    if not len(xs) or not np.isfinite(xs).all():
        raise ValueError("`xs` must have at least one example, and only finite values.")
    return xs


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
