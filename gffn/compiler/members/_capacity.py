"""All that a compiled program knows of a population: its kinds, and bounds on its size."""

from collections.abc import Iterable
from dataclasses import dataclass, fields, replace
from functools import cached_property, lru_cache
from typing import NamedTuple
from weakref import WeakSet

import numpy as np

from .._circuit import TransferGroup
from .._kinds import Family
from .._layout import Field


class Sizes(NamedTuple):
    units: int
    edges: int
    member_units: int
    """This and the rest are the most that one member has."""
    member_edges: int
    fan_in: int
    levels: int


_LEAST = 32, 128, 16, 32
"""Of the maxima. The first generations of an evolution stay below them."""


def _roomy(sizes: Sizes, n_members: int) -> Sizes:
    """Powers of two with room to grow. Maxima vary more than totals, and cost less."""
    own = [max(n + n // 2, least) for n, least in zip(sizes[2:], _LEAST, strict=True)]
    totals = [
        max(n + n // 4, one, least * n_members // 8)
        for n, one, least in zip(sizes[:2], own, _LEAST, strict=False)
    ]
    return Sizes(*(1 << (n - 1).bit_length() for n in (*totals, *own)))


@lru_cache(maxsize=1024)
def _title(kind: Family | TransferGroup | None) -> str:
    return "" if kind is None else repr(kind.skeleton.build())


@dataclass(frozen=True, repr=False)
class Capacity:
    n_members: int
    n_inputs: int
    n_outputs: int
    families: tuple[Family | None, ...]
    """`None` is any routing neuron."""
    transfers: tuple[TransferGroup, ...]
    sizes: Sizes

    @staticmethod
    def around(
        shape: tuple[int, int, int],
        families: Iterable[Family | None],
        transfers: Iterable[TransferGroup],
        sizes: Sizes,
    ) -> Capacity:
        """One with room for these kinds and sizes.

        It is one that is in use, if any fits well. Else a size near a bucket's edge, or a
        rare kind, would make the generations alternate between programs.
        """
        families, transfers = dict.fromkeys(families), dict.fromkeys(transfers)
        kinds = (*sorted(families, key=_title),), (*sorted(transfers, key=_title),)
        fresh = Capacity(*shape, *kinds, _roomy(sizes, shape[0]))
        least, most = np.array(sizes), 4 * np.array(fresh.sizes)
        fitting = [
            old
            for old in [*_in_use]
            if ((least <= old.sizes) & (old.sizes <= most)).all()
            and fresh._is_most_of(old)
        ]
        _in_use.add(found := max(fitting, key=lambda old: old.sizes, default=fresh))
        return found

    def _is_most_of(self, other: Capacity) -> bool:
        own, theirs = ({*c.families, *c.transfers} for c in (self, other))
        is_alike = (self.shape, self.fields) == (other.shape, other.fields)
        return is_alike and own <= theirs and len(theirs) <= 2 * len(own)

    def for_one(self, sizes: Sizes) -> Capacity:
        """That of a population of one, for some of its members.

        It follows this one unless they are far smaller, and so changes as seldom.
        """
        pairs = zip(self.sizes[2:], _roomy(sizes, 1)[2:], strict=True)
        most = [whole if whole <= 2 * own else own for whole, own in pairs]
        return replace(self, n_members=1, sizes=Sizes(*most[:2], *most))

    def __getstate__(self) -> dict[str, object]:
        return {field.name: getattr(self, field.name) for field in fields(self)}

    def __hash__(self) -> int:
        return hash((self.shape, self.sizes))

    def __repr__(self) -> str:
        return f"Capacity({self.n_members:,} members, {self.sizes})"

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.n_members, self.n_inputs, self.n_outputs

    @cached_property
    def fields(self) -> tuple[Field, ...]:
        """Each is a column, with an entry for every edge or unit, whatever its family."""
        return (*sorted({own for f in self.families if f for own in f.fields}),)

    @cached_property
    def names(self) -> tuple[str, ...]:
        """Those of the columns."""
        plain = [field.name for field in self.fields]
        counts = (plain[:place].count(name) for place, name in enumerate(plain))
        pairs = zip(plain, counts, strict=True)
        return tuple(f"{name}#{n + 1}" if n else name for name, n in pairs)

    @cached_property
    def body_columns(self) -> list[dict[str, int]]:
        """For each family, the column of each of its fields."""
        return [
            {own.name: self.fields.index(own) for own in family.fields}
            if family
            else {}
            for family in self.families
        ]

    def length(self, column: int) -> int:
        field = self.fields[column]
        count = self.sizes.edges if field.scope == "edge" else self.sizes.units
        return count * field.n_numbers


_in_use: WeakSet[Capacity] = WeakSet()
"""By a population, or by a program that JAX has compiled for one."""
