"""A roster from networks that are already compiled."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import jax.numpy as jnp
import numpy as np

from ..compiler import Atoms, Blueprint, Circuit, Kind
from ..compiler.members import Union
from ..graph import Indices, Name, Ragged, digest, distinct, offsets
from ..network import Network, as_neuron, looks_at_batch
from ..parameters import FROZEN, Expanded, Structure, join
from ._roster import Inputs, Leaves, Roster, blaming_member


@dataclass(frozen=True)
class Listed:
    structures: Sequence[Structure]

    def __getitem__(self, member: int) -> Structure:
        return self.structures[member]

    def wiring(self, member: int) -> tuple[Sequence[Name], Ragged]:
        graph = self.structures[member].blueprint.graph
        return graph.names, graph.sources

    def shared_inputs(self) -> Inputs | None:
        blueprints = (own.blueprint for own in self.structures)
        found = {(own.graph.inputs, own.input_shapes) for own in blueprints}
        return found.pop() if len(found) == 1 else None

    def interface_of(self) -> Indices:
        def interface(own: Blueprint) -> tuple:
            shapes = map(own.shape_at, own.graph.output_indices)
            return own.graph.inputs, own.input_shapes, own.graph.outputs, *shapes

        return distinct(interface(own.blueprint) for own in self.structures)[1]

    def fingerprint(self) -> bytes:
        @cache
        def of(kind: Kind | Blueprint) -> bytes:
            if isinstance(kind, Kind):
                return digest(kind.body.skeleton.build(), kind.shape)
            own = kind.graph.fingerprint, kind.input_shapes, kind.kind_of, kind.norms
            return digest(*own, *map(of, kind.kinds))

        return digest(*(digest(of(s.blueprint), s.leaf_group) for s in self.structures))


def _checked(net: Any, first: Any, seen: set[Kind]) -> Expanded:
    if not isinstance(net, Network):
        raise TypeError(
            f"A member must be a `Network`, but got a {type(net).__name__}."
        )
    if (net.in_size, net.out_size) != (first.in_size, first.out_size):
        raise ValueError(
            f"It maps {net.in_size:,} inputs to {net.out_size:,} outputs, but the first "
            f"member maps {first.in_size:,} to {first.out_size:,}."
        )
    if net.dropout_rates().any():
        raise ValueError(
            "It has dropout, which a population cannot draw. Pass "
            "`eqx.nn.inference_mode(network)`."
        )
    if looks_at_batch(net):
        raise ValueError(
            "It has batch normalisation, whose statistics a population cannot take. "
            "Pass `eqx.nn.inference_mode(network)`, which keeps the running ones."
        )
    own = as_neuron(0, net)
    assert isinstance(own, Expanded)
    atoms = own.structure.circuit.atoms
    for number, kind in enumerate(atoms.kinds):
        if kind not in seen:
            try:
                Union.check(kind)
            except ValueError as error:
                name = net.graph.names[
                    atoms.vertex_of[np.argmax(atoms.kind_of == number)]
                ]
                raise ValueError(
                    f"Node {name!r} cannot be in a population. {error}"
                ) from None
            seen.add(kind)
    return own


def _union(circuits: Sequence[Circuit]) -> Union:
    parts, n_inputs = [own.atoms for own in circuits], circuits[0].n_input_rows
    shifts = offsets([own.n_rows - n_inputs for own in circuits])
    Union.check_size("inputs and units", n_inputs + shifts[-1])
    Union.check_size("connections", sum(own.size @ own.fan_in for own in circuits))

    def moved(rows: list[np.ndarray]) -> np.ndarray:
        joined = np.concatenate(rows)
        return joined + (joined >= n_inputs) * np.repeat(shifts[:-1], [*map(len, rows)])

    kinds, place = distinct(kind for own in parts for kind in own.kinds)
    n_atoms = np.array([len(own.kind_of) for own in parts])
    first_kinds = np.repeat(offsets([len(own.kinds) for own in parts])[:-1], n_atoms)
    sources = Ragged.of_lengths(
        np.concatenate([own.fan_in for own in circuits]),
        moved([own.sources.values for own in parts]),
    )
    atoms = Atoms.plain(
        n_inputs,
        kinds,
        place[first_kinds + np.concatenate([own.kind_of for own in parts])],
        sources,
        moved([own.exits for own in parts]),
    )
    return Union(
        Circuit(atoms, np.concatenate([own.level for own in circuits])), n_atoms
    )


def from_networks(
    networks: Sequence[Network], labels: tuple[Hashable, ...]
) -> tuple[Roster, Leaves]:
    members, seen = [], set()
    for label, net in zip(labels, networks, strict=True):
        with blaming_member(label):
            members.append(_checked(net, networks[0], seen))
    structures = [own.structure for own in members]
    union, owner = _union([own.circuit for own in structures]), None
    if any(own.owner is not None for own in structures):
        starts = offsets([len(own.values) for own in members])
        owner = np.concatenate(
            [s.owners() + starts[i] for i, s in enumerate(structures)]
        )
    frozen = np.concatenate([own.leaf_groups() for own in structures]) == FROZEN
    is_frozen = [frozen[positions] for positions in union.circuit.positions]
    roster = Roster(union, Listed(structures), labels, is_frozen, owner).registered()
    dtypes = {own.values.dtype for own in members if len(own.values)}
    dtype = jnp.result_type(*dtypes or [networks[0].dtype])
    return roster, roster.of_full(join([own.values for own in members], dtype), dtype)
