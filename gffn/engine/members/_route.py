"""What the primitive knows of a population."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from jaxtyping import Array, Float

from ...compiler.members import Capacity
from ...graph import Indices


@dataclass(frozen=True, eq=False)
class MemberRoute:
    """Stands in for a `Route`. To the primitive, a population is one network with all
    its members' outputs. Its last two columns are its tables and its stamp.
    """

    capacity: Capacity
    is_shared: bool
    """Whether the members share their inputs."""
    entries: Indices | range = range(0)
    """All inputs, or none."""
    columns: tuple[int, ...] = ()
    on_batch: ClassVar[bool] = False
    channels: ClassVar[int] = 1

    @property
    def exits(self) -> range:
        return range(self.capacity.n_members * self.capacity.n_outputs)

    def _key(self) -> tuple:
        return self.capacity, self.is_shared, len(self.entries), self.columns

    def __hash__(self) -> int:
        return hash(self._key())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, MemberRoute) and self._key() == other._key()


type Rows = Float[Array, "members batch _width"] | Float[Array, "batch _width"]


class Members(NamedTuple):
    """A population at its inputs, as the back ends get it."""

    capacity: Capacity
    words: Array
    columns: Sequence[Array]
    x: Rows


type Columns = Mapping[int, Array]
"""Tangents or cotangents, by the number of their column."""
