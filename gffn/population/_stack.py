"""Some members as stacked populations of one, over which `vmap` can map."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from ..compiler.members import words
from ..graph import Indices, ranges
from ..neurons import evolve
from ._population import Population
from ._topologies import STAMP, Tables, Topologies


class Stack:
    def __init__(self, population: Population, members: Indices):
        roster, (params, frozen) = population.roster, population.leaves()
        tables, self._places, origins = roster.union.tables, {}, {}
        capacity, own_words = tables.apart(members, roster.capacity)
        for column, name in enumerate(capacity.names):
            starts = tables.entries(capacity, column)
            first, counts = starts[members], np.diff(starts)[members]
            is_used = np.arange(capacity.length(column)) < counts[:, None]
            self._places[name] = is_used, ranges(first, counts)
            if name in roster.origins:
                own = self._taken(name, roster.origins[name]) - 2 * first[:, None]
                origins[name] = words.encoded(own * is_used)
        stamp = np.full((len(members), STAMP), words.LOUD, words.DTYPE)
        params, frozen, own_tables = jax.device_put(
            (
                {name: self._taken(name, own) for name, own in params.items()},
                {name: self._taken(name, own) for name, own in frozen.items()},
                Tables(own_words, origins, stamp),
            )
        )
        topologies = Topologies(capacity, own_tables, None)
        self.members = evolve(
            population,
            params=params,
            frozen=frozen,
            topologies=topologies,
            shared_inputs=None,
        )

    def _taken(self, name: str, column: Any) -> np.ndarray:
        (is_used, entries), column = self._places[name], np.asarray(column)
        rows = np.zeros(is_used.shape, column.dtype)
        rows[is_used] = column[entries]
        return rows

    def put(
        self, stacked: Mapping[str, Any], columns: Mapping[str, np.ndarray]
    ) -> None:
        """Writes the stack's parameters into the columns of the whole population."""
        for name, rows in stacked.items():
            is_used, entries = self._places[name]
            columns[name][entries] = np.asarray(rows)[is_used]
