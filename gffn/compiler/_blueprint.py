"""A network as it was declared, without its parameters."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
from jaxtyping import Float, Int

from ..graph import (
    Graph,
    Indices,
    Ragged,
    check_limit,
    digest,
    distinct,
    offsets,
    ranges,
)
from ..neurons import NORM_STARTS, STATISTICS, Norm, Shape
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
    norms: frozendict[int, Norm] = frozendict()
    """Those of the normalised vertices, in order."""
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
        for what in ("nodes", "units", "connections between units"):
            totals[what] += sizes[self.normalised].sum()
        depth = 0.0
        for kind, uses in zip(self.kinds, np.bincount(self.kind_of), strict=True):
            if isinstance(kind, Blueprint):
                depth = max(depth, 1 + kind._totals["levels of nesting"])
                for what in ("nodes", "units", "connections between units"):
                    totals[what] += uses * kind._totals[what]
        return {**totals, "levels of nesting": depth}

    @cached_property
    def key(self) -> tuple[bytes, object]:
        own = digest(
            self.graph.fingerprint, self.input_shapes, self.kind_of, self.dropout
        )
        return own, (self.kinds, self.norms)

    def __hash__(self) -> int:
        return hash(self.key[0])

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Blueprint) and self.key == other.key)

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
    def normalised(self) -> Indices:
        return np.fromiter(self.norms, np.int64)

    @cached_property
    def neuron_params(self) -> Indices:
        """For each vertex, its neuron's number of parameters, tied and frozen included."""
        counts = np.zeros_like(self.sizes)
        for kind, vertices in self.by_kind():
            counts[vertices] = kind.n_params(self.fan_in[vertices])
        return counts

    @cached_property
    def node_params(self) -> Indices:
        """After its neuron's, a normalised node has `NORM_STARTS` for unit after unit."""
        counts = self.neuron_params.copy()
        counts[self.normalised] += len(NORM_STARTS) * self.sizes[self.normalised]
        return counts

    @cached_property
    def param_starts(self) -> Indices:
        """Where each vertex starts in the full vector, which omits no parameter."""
        return offsets(self.node_params)

    def neuron_entries(self, vertices: Indices) -> Indices:
        return ranges(self.param_starts[vertices], self.neuron_params[vertices])

    def norm_entries(self, vertices: Indices) -> Int[np.ndarray, "units fields"]:
        """Those of normalised vertices, with a row for each unit."""
        counts = len(NORM_STARTS) * self.sizes[vertices]
        entries = ranges(self.param_starts[vertices + 1] - counts, counts)
        return entries.reshape(-1, len(NORM_STARTS))

    @cached_property
    def all_norm_entries(self) -> Int[np.ndarray, "units fields"]:
        """Likewise for all normalised units, nested ones included."""
        found = [self.norm_entries(self.normalised)]
        for kind, vertices in self.by_kind():
            if isinstance(kind, Blueprint):
                own = self.param_starts[vertices, None, None] + kind.all_norm_entries
                found.append(own.reshape(-1, len(NORM_STARTS)))
        return np.concatenate(found)

    @property
    def statistics(self) -> Indices:
        """The entries of the running means and variances."""
        return self.all_norm_entries[:, -len(STATISTICS) :].ravel()

    @cached_property
    def frozen(self) -> Indices:
        """Those, and the entries that are frozen in a network inside a neuron."""
        found, ends = [self.statistics], self.param_starts[:-1] + self.neuron_params
        for kind, vertices in self.by_kind():
            if isinstance(kind, Blueprint):
                from_end = kind.frozen - kind.n_params()
            else:
                body, transfer = kind.body.skeleton, kind.transfer
                from_end = np.append(body.frozen - body.n_params, transfer.frozen)
                from_end -= transfer.n_params
            found.append((ends[vertices, None] + from_end).ravel())
        return np.concatenate(found)

    def for_inference(self) -> Blueprint:
        kinds, place = distinct(kind.for_inference() for kind in self.kinds)
        return replace(
            self,
            kinds=(*kinds,),
            kind_of=place[self.kind_of],
            dropout=np.zeros_like(self.dropout),
            norms=frozendict(
                (v, replace(norm, momentum=None)) for v, norm in self.norms.items()
            ),
        )

    def with_constants(self, new: Iterator[Kind]) -> Blueprint:
        """Gives the nodes that have constants, nested ones included, these kinds in order."""

        def replaced(kind: Kind | Blueprint) -> Kind | Blueprint:
            if isinstance(kind, Blueprint):
                return kind.with_constants(new)
            return next(new) if kind.constants else kind

        kinds, kind_of = distinct(
            replaced(self.kinds[k]) for k in self.kind_of.tolist()
        )
        return replace(self, kinds=(*kinds,), kind_of=kind_of)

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
