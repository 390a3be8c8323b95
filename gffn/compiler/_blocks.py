"""Finds units that read the same rows, however the graph was declared."""

from typing import NamedTuple

import numpy as np

from ..graph import Indices, Ragged, distinct
from ._circuit import Circuit

# Fewer units than this gain too little from sharing a gather.
SMALLEST_BLOCK = 8


class Blocks(NamedTuple):
    atoms: Ragged
    size: Indices
    """The number of units in each block."""

    @property
    def leaders(self) -> Indices:
        return self.atoms.values[self.atoms.starts[:-1]]

    def take(self, blocks: Indices) -> Blocks:
        return Blocks(self.atoms.take(blocks), self.size[blocks])


def find_blocks(
    circuit: Circuit, atoms: Indices, smallest: int = SMALLEST_BLOCK
) -> Blocks:
    """Merges atoms with equal sources and constants, if they have `smallest` units."""
    sources, own = circuit.sources.take(atoms), np.arange(len(atoms))
    _, variant = distinct(kind.constants for kind in circuit.atoms.kinds)
    variant = variant[circuit.atoms.kind_of[atoms]]
    mixed = (sources.values * 2**32 + sources.positions + 1).astype(np.uint64)
    for _ in range(2):
        mixed = (mixed ^ (mixed >> np.uint64(31))) * np.uint64(0x9E3779B97F4A7C15)
    _, first, group = np.unique(
        sources.sum(mixed) + variant.astype(np.uint64),
        return_index=True,
        return_inverse=True,
    )
    # The hash only proposes a leader; the lists themselves decide.
    leader = np.where(
        sources.lengths[first[group]] == sources.lengths, first[group], own
    )
    differences = sources.sum(
        (sources.take(leader).values != sources.values).astype(int)
    )
    leader = np.where((differences == 0) & (variant[leader] == variant), leader, own)
    together = np.bincount(leader, circuit.size[atoms], len(atoms))
    _, block = np.unique(
        np.where(together[leader] >= smallest, leader, own), return_inverse=True
    )
    size = np.bincount(block, circuit.size[atoms]).astype(np.int64)
    return Blocks(Ragged.grouped(block, atoms, 0), size)
