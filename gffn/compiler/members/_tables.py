"""The members' units and edges, one member after another."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ...graph import Indices, Ragged, ranges
from . import words
from ._capacity import Capacity, Sizes


@dataclass(frozen=True, eq=False)
class MemberTables:
    """`words.Sections` describes them."""

    first_units: Indices
    live_units: Indices
    exits: np.ndarray
    kinds: Indices
    levels: Indices
    sources: Ragged

    @cached_property
    def first_edges(self) -> Indices:
        """Of each member."""
        return self.sources.starts[self.first_units]

    def sizes(self) -> Sizes:
        most = np.diff(self.first_units), np.diff(self.first_edges)
        most += self.sources.lengths, self.levels + 1
        totals = len(self.kinds), len(self.sources.values)
        return Sizes(*totals, *(int(own.max()) for own in most))

    def encoded(self, capacity: Capacity) -> np.ndarray:
        tables = self.first_units, self.live_units, self.exits.ravel()
        tables += self.sources.starts, self.kinds, self.levels, self.sources.values
        numbers = np.zeros(sum(words.lengths(capacity)), np.int32)
        for start, own in zip(words.starts(capacity)[1:], tables, strict=True):
            numbers[start : start + len(own)] = own
        return words.with_canary(numbers)

    def apart(self, members: Indices, whole: Capacity) -> tuple[Capacity, np.ndarray]:
        """Some members as populations of one: their capacity, and a row of words each."""
        first, counts = self.first_units[members], np.diff(self.first_units)[members]
        first_edges, n_edges = (
            self.first_edges[members],
            np.diff(self.first_edges)[members],
        )
        units, most = ranges(first, counts), (int(counts.max()), int(n_edges.max()))
        fan_in, levels = self.sources.lengths[units].max(), self.levels[units].max() + 1
        capacity = whole.for_one(Sizes(*most, *most, int(fan_in), int(levels)))
        lengths = words.lengths(capacity)

        def padded(table: Indices, first: Indices, counts: Indices, width: int):
            return Ragged.of_lengths(counts, table[ranges(first, counts)]).padded(
                width, 0
            )

        ends = padded(self.sources.starts, first, counts + 1, lengths.first_edges)
        sections = words.Sections(
            canary=np.zeros((len(members), lengths.canary), int),
            first_units=counts[:, None] * np.arange(2),
            live_units=self.live_units[members, None],
            exits=self.exits[members],
            first_edges=np.maximum(ends - first_edges[:, None], 0),
            kinds=padded(self.kinds, first, counts, lengths.kinds),
            levels=padded(self.levels, first, counts, lengths.levels),
            sources=padded(self.sources.values, first_edges, n_edges, lengths.sources),
        )
        return capacity, words.with_canary(np.concatenate(sections, 1, dtype=np.int32))

    def entries(self, capacity: Capacity, column: int) -> Indices:
        """Where each member's part of a column starts, and then where the last ends."""
        field = capacity.fields[column]
        places = self.first_edges if field.scope == "edge" else self.first_units
        return places * field.n_numbers
