"""What the scheduler assumes of a CPU. Work is counted in edges times examples."""

from dataclasses import dataclass

import numpy as np

EDGES_PER_UNIT = 8
"""A unit's transfer function and bookkeeping, as edges."""


@dataclass(frozen=True)
class Cpu:
    target: tuple[str, str, str] | None = None
    """LLVM's triple, processor and features; by default this machine's."""
    vector_bytes: int | None = None
    """Of a register; by default the target's."""
    row_registers: int = 4
    """In a tile's row. Back-propagation holds three rows at once."""
    cache_bytes: int = 2**21
    """Rows that outgrow this are no longer than two cache lines."""
    shared_work: int = 2**19
    """The least that repays waking another thread."""
    most_kept_bytes: int = 2**24
    """Above this, residuals take longer to page in than the forward sweep to repeat."""
    most_tile_bytes: int = 2**26

    def most_fan_in(self, reduction: str) -> float:
        """A median compares all pairs of terms, which a sort beats in the end."""
        return 1024 if reduction == "median" else np.inf

    def work(self, n_units: int, n_edges: int, batch: int) -> int:
        """In thousandths of `shared_work`. A lone example takes as long as a register."""
        edges = n_edges + EDGES_PER_UNIT * n_units
        return min(1000 * edges * max(batch, 16) // self.shared_work, 2**30)

    def tile(
        self, n_rows: int, work: int, batch: int, itemsize: int, lanes: int, cores: int
    ) -> int:
        """A long tile spreads the cost of reading the tables over more examples."""
        threads = max(min(cores, work // 1000), 1)
        example_bytes = n_rows * itemsize
        cached = min(self.row_registers * lanes, self.cache_bytes // example_bytes)
        most = min(max(cached, 128 // itemsize), self.most_tile_bytes // example_bytes)
        sizes = 2 ** np.arange(min(max(most, 8), batch).bit_length())
        turns = -(-batch // (sizes * threads))
        return int(sizes[np.argmin(turns * (np.maximum(sizes, lanes) + 2 * lanes))])
