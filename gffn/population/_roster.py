"""What stays on the host of a population: who its members are, and where their
parameters lie in its leaves.
"""

from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Protocol
from weakref import WeakValueDictionary

import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Bool

from ..compiler.members import Capacity, Union
from ..graph import Indices, Name, Ragged, digest, offsets
from ..neurons import Shape
from ..parameters import Expanded, Structure, join, on_device, put, take

type Inputs = tuple[tuple[Name, ...], tuple[Shape, ...]]


@contextmanager
def blaming_member(label: Hashable) -> Iterator[None]:
    try:
        yield
    except (ValueError, TypeError) as error:
        kind = TypeError if isinstance(error, TypeError) else ValueError
        raise kind(f"In member {label!r}: {error}") from error


class Structures(Protocol):
    """Those of the members, which need not exist until they are asked for."""

    def __getitem__(self, member: int, /) -> Structure: ...

    def wiring(self, member: int, /) -> tuple[Sequence[Name], Ragged]:
        """The names and the sources of its graph."""
        ...

    def shared_inputs(self) -> Inputs | None:
        """`None` if the members differ in them."""
        ...

    def interface_of(self) -> Indices:
        """Equal, from 0 up, for members with the same inputs and outputs."""
        ...

    def fingerprint(self) -> bytes:
        """Of all but the kinds of the units, which the tables have."""
        ...


class Leaves(NamedTuple):
    """By the name of a column. One that is partly frozen is in both."""

    params: dict[str, Any]
    frozen: dict[str, Any]


@dataclass(eq=False)
class Roster:
    """The members' full vectors, joined, are that of the union."""

    union: Union
    structures: Structures
    labels: tuple[Hashable, ...]
    is_frozen: Sequence[Bool[np.ndarray, " entries"]]
    """For each column of the union's circuit."""
    owner: Indices | None = None
    """For each entry of the full vector, the first that it is tied to."""

    def __reduce__(self) -> tuple:
        fields = self.union, self.structures, self.labels, self.is_frozen, self.owner
        return _unpickled, fields

    def registered(self) -> Roster:
        """The one roster that `find` gives for this stamp."""
        return _by_stamp.setdefault((self.capacity, self.stamp), self)

    @staticmethod
    def find(capacity: Capacity, stamp: bytes) -> Roster | None:
        return _by_stamp.get((capacity, stamp))

    @property
    def capacity(self) -> Capacity:
        return self.union.capacity

    @cached_property
    def stamp(self) -> bytes:
        own = self.union.tables.kinds, self.labels, self.owner, *self.is_frozen
        return digest(self.structures.fingerprint(), *own)[:16]

    @cached_property
    def _entries(self) -> list[tuple[int, Indices]]:
        return [*map(self.union.entries, range(len(self.union.circuit.columns)))]

    @cached_property
    def _addresses(self) -> tuple[Indices, Indices]:
        """For each entry of the full vector its leaf, and its place there. Column `c`
        has the leaves `2 * c` and, if frozen, `2 * c + 1`.
        """
        circuit = self.union.circuit
        leaf, place = np.empty((2, circuit.n_params.sum()), np.int32)
        for positions, (column, entries), is_frozen in zip(
            circuit.positions, self._entries, self.is_frozen, strict=True
        ):
            leaf[positions], place[positions] = 2 * column + is_frozen, entries
        return leaf, place if self.owner is None else place[self.owner]

    @cached_property
    def _holders(self) -> list[set[bool]]:
        """For each column, the values that `is_frozen` takes in it."""
        found: list[set[bool]] = [set() for _ in self.capacity.fields]
        for (column, _), own in zip(self._entries, self.is_frozen, strict=True):
            found[column] |= {bool(own.any()), bool(own.all())} if len(own) else set()
        return [own or {False} for own in found]

    @cached_property
    def origins(self) -> dict[str, Indices]:
        """For a column with ties, or that is partly frozen, whence each entry comes:
        twice its place in the leaves, and one more if that is the frozen one.
        """
        found = {}
        for number, (column, entries) in enumerate(self._entries):
            if self.owner is None and len(self._holders[column]) == 1:
                continue
            positions, (leaf, place) = (
                self.union.circuit.positions[number],
                self._addresses,
            )
            name, length = self.capacity.names[column], self.capacity.length(column)
            Union.check_size(f"words to tie or freeze `{name}`", 2 * length)
            own = found.setdefault(name, 2 * np.arange(length))
            own[entries] = 2 * place[positions] + leaf[positions] % 2
        return found

    def store(self, columns: Sequence[Any], dtype: DTypeLike) -> Leaves:
        """The leaves, from the columns of the union's circuit. Unused entries are 0."""
        leaves = Leaves({}, {})
        for column, name in enumerate(self.capacity.names):
            own = [n for n, (c, _) in enumerate(self._entries) if c == column]
            entries = join([self._entries[n][1] for n in own], np.int64)
            values = join([columns[n] for n in own], dtype)
            for is_frozen in self._holders[column]:
                held = slice(None)
                if name in self.origins:
                    origins = self.origins[name][entries]
                    held = np.flatnonzero(origins == 2 * entries + is_frozen)
                zeros = np.zeros(self.capacity.length(column), dtype)
                leaves[is_frozen][name] = on_device(
                    put(zeros, entries[held], values[held])
                )
        return leaves

    def of_full(self, values: Any, dtype: DTypeLike) -> Leaves:
        return self.store(
            [take(values, own) for own in self.union.circuit.positions], dtype
        )

    @cached_property
    def param_starts(self) -> Indices:
        """Where each member starts in the full vector, and then where the last ends."""
        return offsets(self.union.circuit.n_params)[self.union.first_atoms]

    def full(self, leaves: Leaves, dtype: DTypeLike, part: slice = slice(None)) -> Any:
        """The full vector, or a part in time that the rest does not add to."""
        leaf, place = (own[part] for own in self._addresses)
        by_leaf = Ragged.grouped(leaf, np.arange(len(leaf)), 0)
        values = [
            take(leaves[own % 2][self.capacity.names[own // 2]], place[by_leaf[own]])
            for own in np.flatnonzero(by_leaf.lengths).tolist()
        ]
        return put(np.zeros(len(leaf), dtype), by_leaf.values, join(values, dtype))

    def member(self, number: int, leaves: Leaves, dtype: DTypeLike) -> Expanded:
        part = slice(*self.param_starts[number : number + 2])
        return Expanded(self.structures[number], self.full(leaves, dtype, part))


_by_stamp: WeakValueDictionary[tuple[Capacity, bytes], Roster] = WeakValueDictionary()


def _unpickled(*fields: Any) -> Roster:
    return Roster(*fields).registered()
