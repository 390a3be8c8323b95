"""A network as it was declared, without its parameters."""

import math
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
from jaxtyping import Float

from ..graph import Graph, Indices, Ragged, check_limit, digest, distinct, offsets
from ..neurons import Shape
from ._kinds import Kind


@dataclass(frozen=True, eq=False, repr=False)
class Blueprint:
    """Equal blueprints share compiled code. A nested network is a kind of node."""

    graph: Graph
    input_shapes: tuple[Shape, ...]
    kinds: tuple[Kind | Blueprint, ...]
    """Distinct, in order of first use."""
    kind_of: Indices
    """For each node, its place in `kinds`."""
    dropout: Float[np.ndarray, " vertices"]
    compiled: dict[object, Any] = field(default_factory=dict, init=False)
    """What the passes have made of this blueprint so far."""

    def __post_init__(self) -> None:
        for what, count in self._totals.items():
            check_limit(what, count)

    @cached_property
    def _totals(self) -> dict[str, float]:
        """Sizes after inlining, in floats, which an absurd declaration cannot wrap."""
        own = np.array([*map(math.prod, self.input_shapes), 0], float)[:-1]
        sizes = np.append(
            own, np.array([k.size for k in self.kinds], float)[self.kind_of]
        )
        check_limit("units", sizes.sum())
        totals = {
            "nodes": len(self.graph.names),
            "units": sizes.sum(),
            "connections between units": self.fan_in.sum(dtype=float),
            "parameters": self.node_params.sum(dtype=float),
        }
        depth = 0.0
        for kind, uses in zip(self.kinds, np.bincount(self.kind_of), strict=True):
            if isinstance(kind, Blueprint):
                depth = max(depth, 1 + kind._totals["levels of nesting"])
                for what in ("nodes", "units", "connections between units"):
                    totals[what] += uses * kind._totals[what]
        return {**totals, "levels of nesting": depth}

    @cached_property
    def _key(self) -> tuple[bytes, object]:
        own = digest(
            self.graph.fingerprint, self.input_shapes, self.kind_of, self.dropout
        )
        return own, self.kinds

    def __hash__(self) -> int:
        return hash(self._key[0])

    def __eq__(self, other: object) -> bool:
        return self is other or (
            isinstance(other, Blueprint) and self._key == other._key
        )

    def __repr__(self) -> str:
        return f"Blueprint({self.graph})"

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "compiled": {}}

    name = "Network"

    def kind_at(self, vertex: int) -> Kind | Blueprint:
        return self.kinds[self.kind_of[vertex - self.graph.n_inputs]]

    def shape_at(self, vertex: int) -> Shape:
        is_input = vertex < self.graph.n_inputs
        return self.input_shapes[vertex] if is_input else self.kind_at(vertex).shape

    @cached_property
    def sizes(self) -> Indices:
        """For each vertex, the number of its units."""
        inputs = np.fromiter(map(math.prod, self.input_shapes), np.int64)
        nodes = np.fromiter((kind.size for kind in self.kinds), np.int64)[self.kind_of]
        return np.concatenate([inputs, nodes])

    @cached_property
    def fan_in(self) -> Indices:
        """For each vertex, the number of units that it reads."""
        sources = self.graph.sources
        return sources.sum(self.sizes[sources.values])

    @cached_property
    def node_params(self) -> Indices:
        """For each vertex, its number of parameters, tied and frozen ones included."""
        counts = np.zeros_like(self.sizes)
        for kind, vertices in self.by_kind():
            counts[vertices] = kind.n_params(self.fan_in[vertices])
        return counts

    @cached_property
    def param_starts(self) -> Indices:
        """Where each vertex starts in the full vector, which omits no parameter."""
        return offsets(self.node_params)

    @cached_property
    def frozen(self) -> Indices:
        """The entries of the full vector that are frozen in a network inside a neuron."""
        found = [np.zeros(0, int)]
        for kind, vertices in self.by_kind():
            if isinstance(kind, Blueprint):
                from_end = kind.frozen - kind.n_params()
            else:
                body, transfer = kind.body.skeleton, kind.transfer
                from_end = np.append(body.frozen - body.n_params, transfer.frozen)
                from_end -= transfer.n_params
            found.append((self.param_starts[vertices + 1, None] + from_end).ravel())
        return np.concatenate(found)

    def without_dropout(self) -> Blueprint:
        kinds, place = distinct(kind.without_dropout() for kind in self.kinds)
        return replace(
            self,
            kinds=(*kinds,),
            kind_of=place[self.kind_of],
            dropout=np.zeros_like(self.dropout),
        )

    def by_kind(self) -> list[tuple[Kind | Blueprint, Indices]]:
        vertices = self.graph.n_inputs + np.arange(len(self.kind_of))
        members = Ragged.grouped(self.kind_of, vertices, len(self.kinds))
        return [(kind, members[i]) for i, kind in enumerate(self.kinds)]

    @cached_property
    def input_size(self) -> int:
        return int(self.sizes[: self.graph.n_inputs].sum())

    @cached_property
    def shape(self) -> Shape:
        """The shape of the output, when the network is a node."""
        first, *others = self.graph.output_indices
        return (self.size,) if others else self.shape_at(first)

    @cached_property
    def size(self) -> int:
        return int(self.sizes[self.graph.output_indices].sum())

    def n_params(self, fan_in: object = None) -> int:
        return int(self.param_starts[-1])
