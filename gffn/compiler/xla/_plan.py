"""What the compiler hands to the engine.

The engine keeps one array of shape `[rows + 1, batch]`. A level is computed in two
phases. First `Sparse`, `Block` and `Mapped` tasks fill the level's rows; then
`Finish` tasks apply the transfer functions in place. A task is an operation with the
index tables for a number of equal steps.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, NamedTuple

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


class Step(NamedTuple):
    """The tables of one step. In a `Task` each has a leading axis over the steps."""

    rows: Any
    """The rows to write."""
    sources: Any
    """The rows to read, unless they are `rows`."""
    params: dict[int, Any]
    """The entries to read, by column: tables or `Window`s."""
    fan_in: Any = None


class Sparse(NamedTuple):
    """Linear edges in chunks: `rows[r] += sum over k of w[r, k] * sources[r, k]`.

    A wide unit takes many chunks, so one shape serves any mix of fan-ins.
    """

    weights: int | None
    """Their column, or `None` if every weight is 1."""


class Pull(NamedTuple):
    """The edges of a `Sparse` task, sorted by source: equation (24) as a gather."""

    weights: int | None


class Block(NamedTuple):
    """Cells of edge-wise units: `rows[r, :]` all read `sources[r, :]`, and no more."""

    family: Family
    columns: dict[str, int]
    padded: bool
    """Whether some cells have fewer units or sources than the tables have room for."""
    masked: bool
    """Whether some units lack an edge from some of the cell's sources."""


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


Operation = Sparse | Pull | Block | Mapped | Finish


class Task(NamedTuple):
    operation: Operation
    steps: Step
    bounds: Int[np.ndarray, " rounds+1"]
    """Round `i`, which is one level, takes the steps from `bounds[i]` to the next."""

    @property
    def n_steps(self) -> int:
        return int(self.bounds[-1])


class Pass(NamedTuple):
    """Tasks, and the order in which their steps run.

    - `"unrolled"`: each task has one step, whose tables are constants of the program.
    - `"nested"`: in round `i`, task `j` loops over the steps in `range(*order[i, j])`.
    - `"lockstep"`: in round `i`, task `j` takes the step `order[i, j]`, which may be an
      idle one. Trip counts are static, as accelerators and JAX's own reverse mode need.
    """

    mode: Literal["unrolled", "nested", "lockstep"]
    tasks: Sequence[Task]
    order: np.ndarray | None


@dataclass(eq=False)
class Stage:
    """Consecutive levels that run as one pass. Its reverse is built when first used.

    A stage may also just sum edges ahead of the next one, whose levels it then names.
    """

    levels: range
    forward: Pass
    make_backward: Callable[[bool], list[Pass]]

    @cached_property
    def backward_to_nodes(self) -> list[Pass]:
        return self.make_backward(False)

    @cached_property
    def backward_to_inputs(self) -> list[Pass]:
        return self.make_backward(True)
