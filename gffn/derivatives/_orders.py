"""The orders in which the chain rule can be taken, and what each would cost.

All of them give the sensitivities A(l, k) of some exits l to some rows k. A Jacobian in
the parameters is then one product with each dN_w, whichever order was taken.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ..compiler import Blueprint, Device, Family, Routing, circuit_of
from ..compiler.xla import Block, Stage
from ..engine import Route, plan_for, route
from ..graph import Indices, Ragged, ranges, reachable

# Nanoseconds per example and seed, measured on two x86 cores. Only ratios matter.
_DENSE_EDGE, _SPARSE_EDGE, _OTHER_EDGE = 0.015, 0.07, 0.4
_VISITED_ROW, _SEED_ROW, _PRODUCT = 0.8, 0.8, 0.03
# Each sweep is more code to compile, so a split must save this share of the time.
_LEAST_GAIN = 0.3
_MOST_CUTS = 24


class Direct(NamedTuple):
    """Theorem 1: a tangent for each entry, which visits only its descendants."""

    routes: list[Route]
    identity: Indices
    """Exits that feed nothing, whose block is the identity by equation (22)."""
    time: float


class Backprop(NamedTuple):
    """Theorems 2 to 4: a cotangent for each exit, which visits only its ancestors."""

    routes: list[Route]
    time: float


class Mixed(NamedTuple):
    """A(l, k) = A(l, cut) A(cut, k), for the rows k whose every path crosses the cut."""

    cut: Indices
    after: Direct | Backprop
    before: Backprop
    time: float


Order = Direct | Backprop | Mixed


def _is_linear(body: object) -> bool:
    is_weighted = isinstance(body, Family) and body.linear_field is not None
    return is_weighted or isinstance(body, Routing)


@dataclass(eq=False)
class Planner:
    """Orders for the sensitivities of `exits`, or of `output_dim` functions of them."""

    blueprint: Blueprint
    exits: Indices
    output_dim: int | None
    device: Device

    def __post_init__(self) -> None:
        self.circuit = circuit_of(self.blueprint)
        self.needed = route(self.blueprint, self.exits).needed
        self.n_seeds = self.output_dim or len(self.exits)

    @cached_property
    def _atom_time(self) -> np.ndarray:
        """What each atom costs in the device's plan for a full batch."""
        circuit = self.circuit
        is_linear = np.array([*map(_is_linear, circuit.bodies)])[circuit.body_of]
        is_dense = np.zeros(circuit.n_rows + 1, bool)
        for stage in plan_for(route(self.blueprint), self.needed, self.device):
            for op, tables in stage.steps if isinstance(stage, Stage) else []:
                if isinstance(op, Block):
                    is_dense[np.minimum(tables.rows, circuit.n_rows)] = True
        linear_edge = np.where(is_dense[circuit.row], _DENSE_EDGE, _SPARSE_EDGE)
        per_edge = np.where(is_linear, linear_edge, _OTHER_EDGE)
        return circuit.size * (circuit.fan_in * per_edge + _VISITED_ROW)

    def _time(self, own: Route, seeds: int) -> float:
        ends = len(own.entries) + len(own.exits)
        return seeds * (self._atom_time[own.visited].sum() + _SEED_ROW * ends)

    def _split(
        self, seeds: Indices, make: Callable[[Indices], Route]
    ) -> tuple[list[Route], float]:
        """Groups of seeds each skip their own zero blocks, if that saves enough."""
        best: tuple[list[Route], float] = [], np.inf if len(seeds) else 0.0
        for count in (1, 2, 4)[: len(seeds)]:
            groups = np.array_split(seeds, min(count, len(seeds)))
            routes = [*map(make, groups)]
            time = sum(map(self._time, routes, map(len, groups), strict=True))
            if time < best[1] * (1 - _LEAST_GAIN):
                best = routes, time
        return best

    def direct(self, rows: Indices) -> Direct:
        read = self.circuit.sources.take(np.flatnonzero(self.needed)).values
        is_end = np.isin(rows, self.exits) & ~np.isin(rows, read)
        routes, time = self._split(
            rows[~is_end], lambda own: route(self.blueprint, self.exits, own)
        )
        if self.output_dim is not None:
            time += _PRODUCT * self.output_dim * len(self.exits) * len(rows)
        return Direct(routes, rows[is_end], time)

    def backprop(self, rows: Indices) -> Backprop:
        if self.output_dim is not None:
            whole = route(self.blueprint, self.exits, rows)
            return Backprop([whole], self._time(whole, self.output_dim))
        return Backprop(
            *self._split(self.exits, lambda own: route(self.blueprint, own, rows))
        )

    def mixed(self, rows: Indices) -> Mixed | None:
        """The best order that meets at a cut, if the graph has one."""
        circuit, orders = self.circuit, []
        for atoms in self._cuts():
            cut = circuit.rows_of(atoms)
            hidden = self._behind(atoms)[rows]
            if not hidden.any():
                continue
            rest = np.union1d(rows[~hidden], cut)
            after = min(self.direct(rest), self.backprop(rest), key=lambda o: o.time)
            behind = route(self.blueprint, cut, rows[hidden])
            before = Backprop([behind], self._time(behind, len(cut)))
            product = (
                self.n_seeds * hidden.sum() * (_PRODUCT * len(cut) + _SEED_ROW / 4)
            )
            orders.append(Mixed(cut, after, before, after.time + before.time + product))
        return min(orders, key=lambda order: order.time, default=None)

    def _cuts(self) -> list[Indices]:
        """The narrowest inner levels, and in a small graph the narrowest nodes too."""
        circuit = self.circuit
        atoms = np.flatnonzero(self.needed)
        atoms = atoms[circuit.level[atoms] < circuit.level[atoms].max(initial=0)]
        levels = Ragged.grouped(circuit.level[atoms], atoms, 0)
        cuts = [levels[level] for level in np.flatnonzero(levels.lengths)]
        if len(atoms) <= 4 * _MOST_CUTS:
            cuts += [*atoms[levels.lengths[circuit.level[atoms]] > 1, None]]
        cuts.sort(key=lambda own: (circuit.size[own].sum(), -circuit.level[own[0]]))
        return cuts[: _MOST_CUTS if len(levels) <= 64 else 2]

    def _behind(self, cut: Indices) -> np.ndarray:
        """For each row, whether it reaches the exits only through these atoms."""
        circuit = self.circuit
        is_open = np.ones(len(circuit.size), bool)
        is_open[cut] = False
        predecessors = circuit.predecessors
        lengths = predecessors.lengths * is_open
        kept = Ragged.of_lengths(
            lengths, predecessors.values[ranges(predecessors.starts[:-1], lengths)]
        )
        ends = circuit.atom_of_row[self.exits]
        seen = reachable(kept, ends[ends >= 0])
        visible = np.zeros(circuit.n_rows, bool)
        visible[self.exits] = visible[circuit.rows_of(np.flatnonzero(seen))] = True
        visible[circuit.sources.take(np.flatnonzero(seen & is_open)).values] = True
        return ~visible

    def orders(self, rows: Indices, method: str) -> dict[str, Order]:
        """The named order, or for `"auto"` all that could win."""
        if method == "mixed":  # with no cut, the two halves meet at the outputs
            return {method: self.mixed(rows) or self.backprop(rows)}
        names = ("backprop", "direct") if method == "auto" else (method,)
        orders: dict[str, Order] = {name: getattr(self, name)(rows) for name in names}
        if method == "auto" and self.n_seeds > 2 and (mixed := self.mixed(rows)):
            orders["mixed"] = mixed
        return orders
