"""What the scheduler assumes of each device. Work is counted in edges per example."""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Tuning:
    unrolled_levels: int
    """The most levels that are written in line. A deeper graph runs in loops."""
    gathered_levels: int
    """The most of those that may be neither matrix products nor general neurons."""
    dense_above: float
    """The density from which a matrix product, zeros included, beats a gather."""
    least_product: int
    """The fewest edges for which a product replaces a gather or interrupts a walk."""
    turn_work: int
    """The most work in one turn, which bounds the size of its temporary arrays."""
    overhead: int
    """The fixed cost of an operation."""
    tile: int | None
    """How many examples of a large batch go through the plan at once."""
    multiplies_features: bool = True
    """Whether terms count as a product if they are linear only in their parameters."""

    def n_tiles(self, batch: int) -> int:
        # Tiles repeat the forward sweep, which two do not repay.
        if self.tile is None or batch <= 2 * self.tile:
            return 1
        return -(-batch // self.tile)


# A launch takes microseconds, in which a GPU does thousands of edges for a batch of
# hundreds, so turns are whole levels. These figures follow from that ratio and from
# the ratio of arithmetic to memory speed; they are not measured.
_GPU = Tuning(
    unrolled_levels=24,
    gathered_levels=12,
    dense_above=1 / 32,
    least_product=2**14,
    turn_work=2**16,
    overhead=2**12,
    tile=4096,
)

# Native code does the ragged levels, and is faster than a product with any gaps.
_CPU = Tuning(
    unrolled_levels=12,
    gathered_levels=3,
    dense_above=1,
    least_product=2**14,
    turn_work=2**11,
    overhead=2**7,
    tile=256,
)

TUNINGS = {
    "cpu": _CPU,
    "gpu": _GPU,
    "tpu": replace(_GPU, dense_above=1 / 256, least_product=2**8),
    # For derivatives of higher order, which JAX takes while the device is unknown.
    "portable": replace(_CPU, tile=None),
}
