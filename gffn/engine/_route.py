"""The part of a network that a sweep visits, and where derivatives enter and leave."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from jaxtyping import Bool

from ..compiler import Blueprint, Circuit, circuit_of
from ..graph import Indices, digest


@dataclass(frozen=True, eq=False, repr=False)
class Route:
    """Names a linear map: from the tangents of some columns and of the rows `entries`,
    to the tangents of the rows `exits`. A tangent that enters at a node adds to that
    node's output, as the free variable does in Definition 8.
    """

    blueprint: Blueprint
    exits: Indices
    entries: Indices
    columns: tuple[int, ...]
    local: bool = False
    """Keeps each node's derivative from its neighbours, which leaves dN_w alone."""
    has_baseline: bool = False
    """Whether the point has a baseline's inputs as one more column. Back-propagation
    is then DeepLIFT: it takes secants from there in place of slopes, and multiplies each
    entry's cotangent by its difference from there.
    """
    on_batch: bool = False
    """Whether normalising units take the statistics of the batch, which then stays whole."""
    channels: int = 1
    """With more than one, each row carries a *jet*: its value, its slopes in some
    directions, and the sum of its second derivatives in these. An example then has its
    rows once for each channel. Only inputs can be entries, and there is no dropout.
    If a jet has a direction for each input, the inputs' derivatives must be constants
    that all examples share.
    """
    at_totals: bool = False
    """Whether an entry is the sum of a unit's terms, in place of its output. This is for
    back-propagation alone.
    """

    @cached_property
    def _key(self) -> tuple[Blueprint, bytes]:
        return self.blueprint, digest(
            self.exits,
            self.entries,
            self.columns,
            self.local,
            self.has_baseline,
            self.on_batch,
            self.channels,
            self.at_totals,
        )

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Route) and self._key == other._key

    def __repr__(self) -> str:
        return f"Route({len(self.entries)} entries, {len(self.exits)} exits)"

    @property
    def circuit(self) -> Circuit:
        return circuit_of(self.blueprint)

    @cached_property
    def upstream(self) -> Bool[np.ndarray, " atoms"]:
        """The atoms that the exits depend on: all others are zero by equation (23)."""
        key = "needed", digest(self.exits)
        if key not in self.blueprint.compiled:
            self.blueprint.compiled[key] = self.circuit.upstream(self.exits)
        return self.blueprint.compiled[key]

    @cached_property
    def needed(self) -> Bool[np.ndarray, " atoms"]:
        """Those that the forward sweep visits. Statistics move even at a dead end."""
        if not self.on_batch or self.upstream.all():
            return self.upstream
        circuit = self.circuit
        rows = circuit.row[np.isin(circuit.body_of, [*circuit.batch_norms])]
        return circuit.upstream(np.append(self.exits, rows))

    @cached_property
    def visited(self) -> Bool[np.ndarray, " atoms"]:
        """Those upstream that depend on an entry or a column: others are zero by Property 2."""
        if self.has_baseline:
            return self.upstream
        owns = np.zeros_like(self.upstream)
        for column in self.columns:
            owns[self.circuit.columns[column].atoms] = True
        if self.local or owns[self.upstream].all():
            return self.upstream & owns
        moving = np.append(self.entries, self.circuit.row[owns])
        return self.upstream & self.circuit.downstream(moving)


def route(
    blueprint: Blueprint,
    exits: Indices | None = None,
    entries: Indices | None = None,
    columns: tuple[int, ...] = (),
    local: bool = False,
) -> Route:
    """By default the exits are the network's outputs, and nothing enters."""
    exits = circuit_of(blueprint).exits if exits is None else exits
    entries = np.zeros(0, int) if entries is None else entries
    return Route(blueprint, exits, entries, columns, local)
