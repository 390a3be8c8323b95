"""How a network's parameters are stored: which are tied, and which leaf holds each.

Three arrangements of the parameters meet here.

- The full vector has an entry for every parameter of every node, in node order.
- The engine's columns hold the same entries, packed by field.
- The leaves hold the columns' entries without tied copies, split by shelf.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from ..compiler import Blueprint, Circuit, circuit_of
from ..graph import Indices, digest
from ._arrays import host, is_traced, join, on_device, put

FROZEN = -1


class Leaf(NamedTuple):
    name: str
    column: int
    shelf: int
    entries: Indices | slice
    """The entries of the column that it holds."""


@dataclass(frozen=True, eq=False, repr=False)
class Structure:
    """Everything about a network but the values of its parameters."""

    blueprint: Blueprint
    owner: Indices | None = None
    """For each entry of the full vector, the first entry that it is tied to."""
    shelf: Indices | None = None
    """For each entry: 0, `FROZEN`, or the number of a group that has its own leaves."""

    @staticmethod
    def of(blueprint: Blueprint, label: Indices, shelf: Indices) -> "Structure":
        """Ties the entries of equal label. If one of them is frozen, all are."""
        owner = np.arange(len(label))
        if (label != owner).any():
            _, first, group = np.unique(label, return_index=True, return_inverse=True)
            owner, frozen = first[group], np.bincount(group, shelf == FROZEN) > 0
            shelf = np.where(frozen[group], FROZEN, shelf[owner])
        tied = (owner != np.arange(len(owner))).any()
        return Structure(
            blueprint, owner if tied else None, shelf if shelf.any() else None
        )

    @cached_property
    def _key(self) -> tuple[Blueprint, bytes]:
        return self.blueprint, digest(self.owner, self.shelf)

    @cached_property
    def _hash(self) -> int:
        return hash(self._key)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return self is other or (
            isinstance(other, Structure) and self._key == other._key
        )

    def __repr__(self) -> str:
        return f"Structure({self.blueprint.graph})"

    def __getstate__(self) -> dict[str, object]:
        return {"blueprint": self.blueprint, "owner": self.owner, "shelf": self.shelf}

    def __deepcopy__(self, memo: object) -> "Structure":
        return self

    @property
    def circuit(self) -> Circuit:
        return circuit_of(self.blueprint)

    @property
    def is_plain(self) -> bool:
        return self.owner is None and self.shelf is None

    def owners(self) -> Indices:
        return (
            np.arange(self.blueprint.n_params()) if self.owner is None else self.owner
        )

    def shelves(self) -> Indices:
        return (
            np.zeros(self.blueprint.n_params(), int)
            if self.shelf is None
            else self.shelf
        )

    @cached_property
    def flat_positions(self) -> Indices:
        """The entries of the full vector that make up the flat vector."""
        owners = self.owners()
        return np.flatnonzero(
            (owners == np.arange(len(owners))) & (self.shelves() != FROZEN)
        )

    @cached_property
    def leaves(self) -> list[Leaf]:
        columns = self.circuit.columns
        if self.is_plain:
            return [Leaf(c.name, i, 0, slice(None)) for i, c in enumerate(columns)]
        leaves, owners, shelves = [], self.owners(), self.shelves()
        for number, positions in enumerate(self.circuit.positions):
            owned, shelf = owners[positions] == positions, shelves[positions]
            for own in np.unique(shelf).tolist() or [0]:
                name = columns[number].name + (f"/{own}" if own > 0 else "")
                leaves.append(
                    Leaf(name, number, own, np.flatnonzero(owned & (shelf == own)))
                )
        return leaves

    @cached_property
    def flat_places(self) -> dict[str, Indices]:
        """For each trainable leaf, the places of its entries in the flat vector."""
        place = np.zeros(self.blueprint.n_params(), np.int32)
        place[self.flat_positions] = np.arange(len(self.flat_positions))
        trainable = (leaf for leaf in self.leaves if leaf.shelf != FROZEN)
        return {leaf.name: place[self.positions_of(leaf)] for leaf in trainable}

    def positions_of(self, leaf: Leaf) -> Indices:
        return self.circuit.positions[leaf.column][leaf.entries]

    @cached_property
    def _sources(self) -> list[tuple[list[Leaf], Indices | None]]:
        """For each column its leaves, and where its entries are in their concatenation."""
        groups: list[list[Leaf]] = [[] for _ in self.circuit.columns]
        for leaf in self.leaves:
            groups[leaf.column].append(leaf)
        if self.is_plain:
            return [(leaves, None) for leaves in groups]
        place, owners = np.empty(self.blueprint.n_params(), np.int32), self.owners()
        sources = []
        for leaves, positions in zip(groups, self.circuit.positions, strict=True):
            stored = np.concatenate([self.positions_of(leaf) for leaf in leaves])
            place[stored] = np.arange(len(stored))
            source = place[owners[positions]]
            in_order = (source == np.arange(len(source))).all()
            sources.append((leaves, None if in_order else source))
        return sources

    def columns(
        self, params: Mapping[str, Any], frozen: Mapping[str, Any]
    ) -> list[Any]:
        columns = []
        for leaves, source in self._sources:
            parts = [
                (frozen if leaf.shelf == FROZEN else params)[leaf.name]
                for leaf in leaves
            ]
            xp = jnp if is_traced(*parts) else np
            column = parts[0] if len(parts) == 1 else xp.concatenate(parts)
            columns.append(column if source is None else host(column)[source])
        return columns

    def store(self, columns: list[Any]) -> tuple[dict[str, Any], dict[str, Any]]:
        """The trainable and the frozen leaves."""
        params, frozen = {}, {}
        for leaf in self.leaves:
            entries = columns[leaf.column][leaf.entries]
            (frozen if leaf.shelf == FROZEN else params)[leaf.name] = on_device(entries)
        return params, frozen

    def to_columns(self, full: Any) -> list[Any]:
        return [host(full)[positions] for positions in self.circuit.positions]

    @cached_property
    def column_order(self) -> Indices:
        """For each entry of the full vector, its place in the joined columns."""
        positions = join(self.circuit.positions, np.int64)
        return put(positions, positions, np.arange(len(positions))).astype(np.int32)

    def to_full(self, columns: list[Any], dtype: DTypeLike) -> Any:
        return join(columns, dtype)[self.column_order]


class Expanded(NamedTuple):
    """A network in the form that edits and files use."""

    structure: Structure
    values: Any
    """The full vector."""
