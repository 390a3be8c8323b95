"""What the scheduler assumes of each device. Work is counted in edges per example."""

from dataclasses import dataclass, replace

import jax

# Values and cotangents of this many entries stay under 32 MiB, above which glibc pages
# a program's temporary arrays in afresh on every call.
_MOST_ENTRIES_WHOLE = 3 * 2**20


@dataclass(frozen=True)
class Tuning:
    lockstep: bool
    """Whether loops need static trip counts; see `Pass`."""
    unrolled_levels: int
    """A graph with more levels than this runs its middle as one loop."""
    unrolls_sparse: bool
    """Whether levels that are not dense get a stage each in a shallow graph."""
    dense_above: float
    """The density from which a matrix product, zeros included, beats a gather."""
    step_work: int
    """The most work in one step of a loop."""
    step_rows: int
    """The most rows in a step's temporary arrays, where it writes out what it gathers."""
    step_overhead: int
    """The fixed cost of a step."""
    wide_steps: int
    """How many times larger a step may be if the cores share it; 0 if they always do."""
    tile: int | None
    """How many examples go through a loop at once."""
    least_product: int = 2**14
    """The fewest edges for which a matrix product interrupts a walk."""

    def n_tiles(self, n_rows: int, batch: int) -> int:
        if self.tile is None:
            return 1
        # A small network takes more, which spreads the fixed cost of its steps.
        tile = self.tile * max(min(1024 // n_rows, 8), 1)
        # Tiles repeat the forward sweep, which two do not repay unless memory is short.
        is_whole = batch <= 2 * tile and n_rows * batch <= _MOST_ENTRIES_WHOLE
        return 1 if is_whole else -(-batch // tile)


# Steps whose gathered rows stay in the first two cache levels; measured on x86.
_CPU = Tuning(
    lockstep=False,
    unrolled_levels=12,
    unrolls_sparse=False,
    dense_above=0.2,
    step_work=1280,
    step_rows=128,
    # From JAX 0.12 a loop of small steps is one kernel. Before, each operation is one.
    step_overhead=4 if jax.__version_info__ >= (0, 12) else 100,
    wide_steps=32,
    tile=256,
)

# A launch takes microseconds, in which a GPU does thousands of edges for a batch of
# hundreds, so steps are whole levels. These figures follow from that ratio and from
# the ratio of arithmetic to memory speed; they are not measured.
_GPU = Tuning(
    lockstep=True,
    unrolled_levels=32,
    unrolls_sparse=True,
    dense_above=1 / 48,
    step_work=2**16,
    step_rows=2**16,
    step_overhead=2**12,
    wide_steps=0,
    tile=8192,
)

TUNINGS = {
    "cpu": _CPU,
    "gpu": _GPU,
    "cuda": replace(_GPU, dense_above=1 / 8),
    "tpu": replace(_GPU, dense_above=1 / 1024),
    # For derivatives of higher order, which JAX takes while the device is unknown.
    "portable": replace(
        _CPU,
        lockstep=True,
        step_work=1024,
        step_rows=1024,
        step_overhead=64,
        wide_steps=0,
        tile=None,
    ),
}
