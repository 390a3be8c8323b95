"""How a network's parameters are stored: which are tied, and which leaf holds each.

Three arrangements of the parameters meet here.

- The full vector has an entry for every parameter of every node, in node order.
- The engine's columns hold the same entries, packed by field.
- The leaves hold the columns' entries without tied copies, split by leaf group.
"""

from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from jax.typing import DTypeLike

from ..compiler import Blueprint, Circuit, circuit_of
from ..graph import Indices, Ragged, digest, offsets
from ._arrays import join, on_device, take
from ._programs import Alias, keeper_of

FROZEN = -1


def _inverse(permutation: Indices) -> Indices:
    inverse = np.empty(len(permutation), np.int32)
    inverse[permutation] = np.arange(len(permutation))
    return inverse


class Leaf(NamedTuple):
    name: str
    column: int
    leaf_group: int
    entries: Indices | slice
    """The entries of the column that it holds."""
    size: int


@dataclass(frozen=True, eq=False, repr=False)
class Structure:
    """Everything about a network but the values of its parameters."""

    blueprint: Blueprint
    owner: Indices | None = None
    """For each entry of the full vector, the first entry that it is tied to."""
    leaf_group: Indices | None = None
    """For each entry: 0, `FROZEN`, or the number that `separate` gave it.

    Entries of different groups never share a leaf.
    """

    def __post_init__(self) -> None:
        # Tied nodes see different values, so each keeps statistics of its own.
        if self.owner is not None and len(statistics := self.blueprint.statistics):
            owner = self.owner.copy()
            owner[statistics] = statistics
            object.__setattr__(self, "owner", owner)
        # Statistics never train. Nor does a network inside a neuron give its frozen
        # parameters a gradient, whatever this one says.
        if len(frozen := self.blueprint.frozen):
            owners = self.owners()
            leaf_group = np.where(
                np.isin(owners, owners[frozen]), FROZEN, self.leaf_groups()
            )
            object.__setattr__(self, "leaf_group", leaf_group)

    @staticmethod
    def of(blueprint: Blueprint, label: Indices, leaf_group: Indices) -> Structure:
        """Ties the entries of equal label. If one of them is frozen, all are."""
        owner = np.arange(len(label))
        if (label != owner).any():
            _, first, tie = np.unique(label, return_index=True, return_inverse=True)
            owner, frozen = first[tie], np.bincount(tie, leaf_group == FROZEN) > 0
            leaf_group = np.where(frozen[tie], FROZEN, leaf_group[owner])
        tied = (owner != np.arange(len(owner))).any()
        return Structure(
            blueprint, owner if tied else None, leaf_group if leaf_group.any() else None
        )

    @cached_property
    def key(self) -> tuple[Hashable, bytes]:
        return self.blueprint.key, digest(self.owner, self.leaf_group)

    @cached_property
    def _hash(self) -> int:
        return hash((self.blueprint, self.key[1]))

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return self is other or (
            isinstance(other, Structure | Alias) and self.key == other.key
        )

    def __repr__(self) -> str:
        return f"Structure({self.blueprint.graph})"

    def __getstate__(self) -> dict[str, object]:
        return {
            "blueprint": self.blueprint,
            "owner": self.owner,
            "leaf_group": self.leaf_group,
        }

    def __deepcopy__(self, memo: object) -> Structure:
        return self

    @property
    def circuit(self) -> Circuit:
        return circuit_of(self.blueprint)

    @cached_property
    def _keeper(self) -> Structure | None:
        """`None` if this is it."""
        return None if (keeper := keeper_of(self)) is self else keeper

    @cached_property
    def programs(self) -> dict[Callable, Callable]:
        """The jitted functions, which all equal structures share."""
        return {} if self._keeper is None else self._keeper.programs

    @cached_property
    def alias(self) -> Alias:
        return Alias(self._keeper or self)

    def with_blueprint(self, blueprint: Blueprint) -> Structure:
        """For one that has the same parameters."""
        return replace(self, blueprint=blueprint)

    @property
    def is_plain(self) -> bool:
        return self.owner is None and self.leaf_group is None

    def owners(self) -> Indices:
        return (
            np.arange(self.blueprint.n_params()) if self.owner is None else self.owner
        )

    def leaf_groups(self) -> Indices:
        return (
            np.zeros(self.blueprint.n_params(), int)
            if self.leaf_group is None
            else self.leaf_group
        )

    def nested(self, vertex: int, inner: Blueprint) -> Structure:
        """That of the network at a vertex, with the ties and groups that lie in it."""
        if self.is_plain:
            return Structure(inner)
        first = int(self.blueprint.param_starts[vertex])
        own = slice(first, first + inner.n_params())
        label = (
            np.arange(own.start, own.stop) if self.owner is None else self.owner[own]
        )
        leaf_group = (
            np.zeros_like(label) if self.leaf_group is None else self.leaf_group[own]
        )
        return Structure.of(inner, label, leaf_group)

    @cached_property
    def flat_positions(self) -> Indices:
        """The entries of the full vector that make up the flat vector."""
        owners = self.owners()
        return np.flatnonzero(
            (owners == np.arange(len(owners))) & (self.leaf_groups() != FROZEN)
        )

    @cached_property
    def leaves(self) -> list[Leaf]:
        """None is empty, since Orbax cannot save an empty array."""
        columns = self.circuit.columns
        if self.is_plain:
            return [
                Leaf(column.name, number, 0, slice(None), column.size)
                for number, column in enumerate(columns)
                if column.size
            ]
        leaves, owners, leaf_groups = [], self.owners(), self.leaf_groups()
        for number, positions in enumerate(self.circuit.positions):
            owned, leaf_group = owners[positions] == positions, leaf_groups[positions]
            for own in np.unique(leaf_group[owned]).tolist():
                name = columns[number].name + (f"/{own}" if own > 0 else "")
                entries = np.flatnonzero(owned & (leaf_group == own))
                leaves.append(Leaf(name, number, own, entries, len(entries)))
        return leaves

    @cached_property
    def trainable(self) -> list[Leaf]:
        return [leaf for leaf in self.leaves if leaf.leaf_group != FROZEN]

    def positions_of(self, leaf: Leaf) -> Indices:
        return self.circuit.positions[leaf.column][leaf.entries]

    def _places_in(self, leaves: list[Leaf]) -> Indices:
        """For each entry of the full vector that these hold, its place in them, joined."""
        stored = join([*map(self.positions_of, leaves)], np.int64)
        place = np.zeros(self.blueprint.n_params(), np.int32)
        place[stored] = np.arange(len(stored))
        return place if self.owner is None else place[self.owner]

    @cached_property
    def flat_order(self) -> Indices:
        """For each entry of the flat vector, its place in the joined trainable leaves."""
        return self._places_in(self.trainable)[self.flat_positions]

    @cached_property
    def flat_places(self) -> dict[str, Indices]:
        """For each trainable leaf, the places of its entries in the flat vector."""
        places = _inverse(self.flat_order)
        starts = offsets([leaf.size for leaf in self.trainable])
        return {
            leaf.name: places[start : start + leaf.size]
            for leaf, start in zip(self.trainable, starts[:-1], strict=True)
        }

    @cached_property
    def _addresses(self) -> tuple[Indices, Indices]:
        """Each entry's place in all the leaves, joined, and where each leaf starts."""
        return self._places_in(self.leaves), offsets(
            [leaf.size for leaf in self.leaves]
        )

    def locate(self, positions: Indices) -> Iterator[tuple[Leaf, Indices, Indices]]:
        """Each leaf that holds some of the positions, which they are, and where in it."""
        addresses, starts = self._addresses
        address = addresses[positions]
        holder = np.searchsorted(starts, address, "right") - 1
        by_leaf = Ragged.grouped(holder, np.arange(len(positions)), 0)
        for number in np.flatnonzero(by_leaf.lengths).tolist():
            which = by_leaf[number]
            yield self.leaves[number], which, address[which] - starts[number]

    def read(
        self, array_of: Callable[[Leaf], Any], positions: Indices, dtype: DTypeLike
    ) -> Any:
        """Some entries of the full vector, in time that the others do not add to."""
        found = [*self.locate(positions)]
        values = join([take(array_of(leaf), at) for leaf, _, at in found], dtype)
        return take(values, _inverse(join([which for _, which, _ in found], np.int64)))

    @cached_property
    def sources(self) -> list[tuple[list[Leaf], Indices | None]]:
        """For each column the leaves that it draws on, and its places in them, joined."""
        if self.is_plain:
            held = {leaf.column: [leaf] for leaf in self.leaves}
            return [(held.get(c, []), None) for c in range(len(self.circuit.columns))]
        sources = []
        for positions in self.circuit.positions:
            leaves, place, start = [], np.empty(len(positions), np.int32), 0
            for leaf, which, entries in self.locate(positions):
                leaves.append(leaf)
                place[which], start = start + entries, start + leaf.size
            in_order = np.array_equal(place, np.arange(start))
            sources.append((leaves, None if in_order else place))
        return sources

    def columns(self, array_of: Callable[[Leaf], Any], dtype: DTypeLike) -> list[Any]:
        columns = []
        for leaves, source in self.sources:
            parts = [*map(array_of, leaves)]
            column = parts[0] if len(parts) == 1 else join(parts, dtype)
            columns.append(column if source is None else take(column, source))
        return columns

    def store(self, columns: list[Any]) -> tuple[dict[str, Any], dict[str, Any]]:
        """The trainable and the frozen leaves."""
        params, frozen = {}, {}
        for leaf in self.leaves:
            entries = columns[leaf.column][leaf.entries]
            (frozen if leaf.leaf_group == FROZEN else params)[leaf.name] = on_device(
                entries
            )
        return params, frozen

    def to_columns(self, full: Any) -> list[Any]:
        return [take(full, positions) for positions in self.circuit.positions]

    @cached_property
    def column_order(self) -> Indices:
        """For each entry of the full vector, its place in the joined columns."""
        return _inverse(join(self.circuit.positions, np.int64))

    def to_full(self, columns: list[Any], dtype: DTypeLike) -> Any:
        return take(join(columns, dtype), self.column_order)


class Expanded(NamedTuple):
    """A network in the form that edits and files use."""

    structure: Structure
    values: Any
    """The full vector."""
