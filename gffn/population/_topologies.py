"""The part of a population that changes from one generation to the next, as a pytree
whose structure does not.

Compiled code needs only the tables, which are leaves. `population[i]` also needs the
roster, with its names and neurons. That cannot be static, for the same reason, nor ride
along in the treedef: `jit` would give back that of the call which it traced. So a *stamp*
among the leaves identifies it, and it is looked up whenever the leaves are arrays again.
The stamp lies in signs alone, so a gradient can carry a faint copy.
"""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import equinox as eqx
import jax
import numpy as np

from ..compiler.members import Capacity, words
from ..intake import is_traced
from ._roster import Roster

STAMP = 129
"""The length of a stamp."""


class Tables(NamedTuple):
    words: Any
    origins: dict[str, Any]
    stamp: Any
    """A positive entry, and then one for each bit."""

    @staticmethod
    def of(roster: Roster) -> Tables:
        bits = np.insert(np.unpackbits(np.frombuffer(roster.stamp, np.uint8)), 0, 1)
        origins = {name: words.encoded(own) for name, own in roster.origins.items()}
        stamp = np.where(bits, words.LOUD, -words.LOUD).astype(words.DTYPE)
        own = roster.union.tables.encoded(roster.capacity)
        return jax.device_put(Tables(own, origins, stamp))


@dataclass(frozen=True)
class _Static:
    capacity: Capacity
    roster: Roster | None = field(compare=False, repr=False)

    def roster_for(self, stamp: Any) -> Roster | None:
        """Its own is right only for new leaves that no compiled code has handed back,
        such as the zeros or the noise of a `tree.map`. Tracing drops it.
        """
        if not eqx.is_array(stamp) or is_traced(stamp):
            return None
        is_gone = isinstance(stamp, jax.Array) and stamp.is_deleted()
        if is_gone or stamp.shape != (STAMP,) or stamp.dtype.kind not in "fV":
            return self.roster
        signs = np.asarray(stamp).astype(np.float32)
        found = Roster.find(
            self.capacity, np.packbits((signs[1:] > 0) == (signs[0] > 0)).tobytes()
        )
        return found or (None if (abs(signs) == words.LOUD).all() else self.roster)


@jax.tree_util.register_pytree_with_keys_class
@dataclass(frozen=True, eq=False)
class Topologies:
    capacity: Capacity
    tables: Tables
    roster: Roster | None = field(repr=False)

    def tree_flatten_with_keys(self) -> tuple[list, _Static]:
        names = map(jax.tree_util.GetAttrKey, Tables._fields)
        return [*zip(names, self.tables, strict=True)], _Static(
            self.capacity, self.roster
        )

    @classmethod
    def tree_unflatten(cls, static: _Static, children: Any) -> Topologies:
        tables = Tables(*children)
        return cls(static.capacity, tables, static.roster_for(tables.stamp))
