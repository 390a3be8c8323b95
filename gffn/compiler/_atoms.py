"""A network once it is flat.

A row is one unit: one number for each example. An atom is a neuron that is not itself
a network.
"""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Float

from ..graph import Indices, Ragged
from ._kinds import Kind


@dataclass(frozen=True, eq=False)
class Atoms:
    """Atoms in the order of the flat vector. The inputs' rows come first, then theirs."""

    n_input_rows: int
    kinds: list[Kind]
    kind_of: Indices
    sources: Ragged
    """For each atom, the rows that it reads."""
    vertex_of: Indices
    """For each atom, the node of the outermost graph that it is part of."""
    ports: Ragged
    """For each vertex of the outermost graph, the rows of its output."""
    exits: Indices
    """The rows of the network's output."""
    dropout: Float[np.ndarray, " rows"]

    @staticmethod
    def plain(
        n_inputs: int,
        kinds: list[Kind],
        kind_of: Indices,
        sources: Ragged,
        exits: Indices,
    ) -> Atoms:
        """Atoms that belong to no graph, and have no dropout."""
        n_rows = n_inputs + np.bincount(kind_of) @ [kind.size for kind in kinds]
        vertices, ports = np.zeros_like(kind_of), Ragged.of_lengths([], [])
        own = sources, vertices, ports, exits, np.zeros(n_rows)
        return Atoms(n_inputs, kinds, kind_of, *own)
