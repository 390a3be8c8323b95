"""The members' graphs as a few flat arrays, from which no network is made until asked."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ..compiler import Atoms, Blueprint, Circuit, Kind
from ..compiler.members import Union
from ..graph import (
    Graph,
    Indices,
    Name,
    Ragged,
    depths,
    digest,
    distinct,
    offsets,
    ranges,
)
from ..neurons import Shape
from ..parameters import FROZEN, Structure, select
from ._roster import Inputs, Roster, blaming_member


@dataclass(frozen=True, eq=False)
class Graphs:
    """The vertices are the inputs, and then each member's nodes. All are edge-wise."""

    inputs: tuple[Name, ...]
    input_shapes: tuple[Shape, ...]
    first_nodes: Indices
    """Where each member's nodes start, and then where the last one's end."""
    names: Sequence[Name]
    name_of: Indices
    kinds: list[Kind]
    """Also those that no node has, but a later generation may."""
    kind_of: Indices
    sources: Ragged
    """For each node."""
    outputs: np.ndarray
    """For each member."""
    frozen_field: str | None = None

    def _local(self, member: int, vertices: Indices) -> Indices:
        return vertices - (vertices >= len(self.inputs)) * self.first_nodes[member]

    def wiring(self, member: int) -> tuple[tuple[Name, ...], Ragged]:
        first, stop = self.first_nodes[member : member + 2]
        names = map(self.names.__getitem__, self.name_of[first:stop].tolist())
        starts = self.sources.starts[first : stop + 1]
        sources = self._local(member, self.sources.values[starts[0] : starts[-1]])
        starts = np.append(np.zeros(len(self.inputs), int), starts - starts[0])
        return (*self.inputs, *names), Ragged(starts, sources)

    def graph(self, member: int) -> Graph:
        names, sources = self.wiring(member)
        outputs = self._local(member, self.outputs[member])
        return Graph(names, len(self.inputs), sources, outputs)

    def __getitem__(self, member: int) -> Structure:
        graph, own = self.graph(member), slice(*self.first_nodes[member : member + 2])
        used, kind_of = distinct(self.kind_of[own].tolist())
        kinds, dropout = (
            (*map(self.kinds.__getitem__, used),),
            np.zeros(len(graph.names)),
        )
        blueprint = Blueprint(graph, self.input_shapes, kinds, kind_of, dropout)
        if self.frozen_field is None:
            return Structure(blueprint)
        is_frozen = select(blueprint, None, None, self.frozen_field)
        return Structure(blueprint, None, FROZEN * is_frozen)

    def shared_inputs(self) -> Inputs:
        return self.inputs, self.input_shapes

    def interface_of(self) -> Indices:
        return np.zeros(len(self.outputs), int)

    def fingerprint(self) -> bytes:
        kinds = [(kind.name, kind.shape) for kind in self.kinds]
        own = self.first_nodes, self.name_of, self.kind_of, self.outputs
        own = (
            a.astype(np.int32) for a in (*own, self.sources.starts, self.sources.values)
        )
        return digest(self.inputs, self.input_shapes, self.names, kinds, *own)

    @cached_property
    def member_of(self) -> Indices:
        return Ragged(self.first_nodes, self.kind_of).owners

    @cached_property
    def sizes(self) -> Indices:
        """For each vertex, the number of its units."""
        nodes = np.array([kind.size for kind in self.kinds], int)[self.kind_of]
        return np.append(np.array([*map(np.prod, self.input_shapes)], int), nodes)

    def _levels(self, labels: Sequence[Hashable]) -> Indices:
        """A cycle or a repeated edge is left to its member's graph to describe."""
        n_inputs, n_nodes = len(self.inputs), len(self.kind_of)
        codes = self.sources.values << 32
        codes |= self.sources.owners
        codes.sort()
        inner = codes[np.searchsorted(codes, n_inputs << 32) :]
        counts = np.bincount(self.sources.values, minlength=n_inputs + n_nodes)
        level = depths(Ragged.of_lengths(counts[n_inputs:], inner & 2**32 - 1))
        repeated = codes[1:][codes[1:] == codes[:-1]] & 2**32 - 1
        if len(faulty := np.append(np.flatnonzero(level < 0), repeated)):
            member = self.member_of[faulty.min()]
            with blaming_member(labels[member]):
                self.graph(member)
        return level

    def roster(self, labels: tuple[Hashable, ...]) -> Roster:
        sizes, sources, exits = self.sizes, self.sources, self.outputs.ravel()
        Union.check_size("inputs and units", sizes.sum(dtype=float))
        if (sizes != 1).any():
            fan_in = sources.sum(sizes[sources.values])
            Union.check_size(
                "connections", (sizes[len(self.inputs) :] * fan_in).sum(dtype=float)
            )
            ports = Ragged.of_lengths(sizes, ranges(offsets(sizes)[:-1], sizes))
            sources, exits = sources.expand(ports), ports.take(exits).values
        used = np.bincount(self.kind_of, minlength=len(self.kinds)) > 0
        atoms = Atoms.plain(
            int(sizes[: len(self.inputs)].sum()),
            [kind for kind, is_used in zip(self.kinds, used, strict=True) if is_used],
            (np.cumsum(used) - 1)[self.kind_of],
            sources,
            exits,
        )
        circuit = Circuit(atoms, self._levels(labels))
        is_frozen = [
            np.full(c.size, c.field == self.frozen_field) for c in circuit.columns
        ]
        union = Union(circuit, np.diff(self.first_nodes), self.kinds)
        return Roster(union, self, labels, is_frozen).registered()

    def by_edge(
        self, values: np.ndarray, circuit: Circuit, atoms: Indices
    ) -> np.ndarray:
        """A column of the atoms' edges, from one value for each of `sources.values`."""
        if (self.sizes != 1).any():
            values = np.repeat(values, self.sizes[self.sources.values])
            atoms = np.repeat(atoms, circuit.size[atoms])
        return values[ranges(circuit.sources.starts[atoms], circuit.fan_in[atoms])]
