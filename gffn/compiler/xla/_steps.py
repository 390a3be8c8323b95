"""The operations that XLA runs, and their index tables.

The engine keeps one array of shape `[rows + 1, batch]`. In each turn of a stage,
`Sparse`, `Block` and `Mapped` steps fill some rows of one level, and `Finish` steps then
apply the transfer functions in place. No step writes a row or an entry twice in a turn.
"""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Int

from .._kinds import Family, General
from .._skeleton import Skeleton

# The index in a padded slot. Writes to it are dropped, and a read from it is clamped to
# the last row, which holds zeros.
PAD = 2**30 - 1


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Window:
    """Consecutive indices from `start`, arranged in `shape`: a slice, not a gather."""

    start: Any
    shape: tuple[int, ...] = field(metadata={"static": True})


Index = Int[np.ndarray | Array, "..."] | Window


class Tables(NamedTuple):
    """The indices for one turn. In a `Step` each has a leading axis over the turns."""

    rows: Any
    """The rows to write."""
    sources: Any
    """The rows to read, unless they are `rows`."""
    params: dict[int, Any]
    """The entries to read, by column: tables or `Window`s."""
    fan_in: Any = None
    constants: Any = None
    """For a `Block`, the values of its family's constants in each block, by name."""


class Sparse(NamedTuple):
    """Linear edges one by one: `rows[r] += sum over k of w[r, k] * sources[r, k]`.

    `sources` is a list with a table for each bucket of like fan-ins. The rows and the
    weights of all buckets follow each other in one flat table each. A unit with many
    edges may take several turns.
    """

    weights: int | None
    """Their column, or `None` if every weight is 1."""


class Block(NamedTuple):
    """Blocks of edge-wise units: `rows[r, :]` all read `sources[r, :]`, and no more."""

    family: Family
    columns: dict[str, int]
    padded: bool
    """Whether some blocks have fewer units or sources than the tables have room for."""
    masked: bool
    """Whether some units lack an edge from some of the block's sources."""


class Mapped(NamedTuple):
    """General neurons of one shape: `rows[r, :]` is a function of `sources[r, :]`."""

    body: General
    columns: dict[str, int]


class Finish(NamedTuple):
    """A transfer function on `rows[r, :]`, after `combine` if there is a family."""

    transfer: Skeleton
    transfer_columns: dict[str, int]
    family: Family | None
    columns: dict[str, int]


class Step(NamedTuple):
    operation: Sparse | Block | Mapped | Finish
    tables: Tables
