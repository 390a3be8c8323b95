"""Where every unit and parameter lives. This depends on the graph, never the device."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from ..graph import (
    Indices,
    Ragged,
    depths,
    distinct,
    offsets,
    ranges,
    reachable,
    stable_order,
)
from ..neurons import STATISTICS, BatchNorm, Shape, Transfer, takes_batch
from ._atoms import Atoms
from ._kinds import Body, Family
from ._layout import Layout, Scope, fields_of
from ._skeleton import Skeleton


class Column(NamedTuple):
    """One field of many like atoms, packed in one flat array, atom after atom.

    If an edge or unit has k numbers, its number j is the entry `place * k + j`.
    """

    name: str
    field: str
    scope: Scope
    shape: Shape
    """That of the numbers which one edge, unit, body or transfer function has."""
    atoms: Indices
    lengths: Indices

    @property
    def size(self) -> int:
        return int(self.lengths.sum())

    @property
    def by_place(self) -> Shape:
        """The shape in which the first axis counts an edge-wise neuron's places."""
        own = self.shape if self.scope in ("edge", "unit") else ()
        return self.size // math.prod(own), *own


class TransferGroup(NamedTuple):
    skeleton: Skeleton
    width: int
    """The units that one call sees: 1 if it is elementwise, else a whole node."""


class Units(NamedTuple):
    """Units of edge-wise atoms."""

    atom: Indices
    row: Indices
    edge_start: Indices
    """The place of the unit's first edge among its family's edges."""
    place: Indices
    """Its place among its family's units."""


def _running(groups: Ragged, lengths: Indices) -> Indices:
    """For each member, the total length of those before it in its group."""
    totals = offsets(lengths[groups.values])
    before = np.empty_like(lengths)
    before[groups.values] = totals[:-1] - totals[groups.starts[groups.owners]]
    return before


@dataclass(eq=False, repr=False)
class Circuit:
    """Atoms with their final rows and packed columns.

    Rows are sorted by level and then by kind, and columns likewise within a transfer
    function, so that a dense layer reads and writes contiguous slices.
    """

    atoms: Atoms
    level: Indices
    """For each atom, the length of the longest chain of atoms before it."""

    def __post_init__(self) -> None:
        self.identity = object()
        """A key for caches that must not keep the circuit alive."""
        atoms, kinds = self.atoms, self.atoms.kinds
        self.n_input_rows, self.n_rows = atoms.n_input_rows, len(atoms.dropout)
        self.size = np.array([kind.size for kind in kinds], np.int64)[atoms.kind_of]
        self.fan_in = atoms.sources.lengths

        bodies, body_of = distinct([kind.body for kind in kinds])
        groups = [
            TransferGroup(k.transfer, 1 if is_uniform(k.transfer) else k.size)
            for k in kinds
        ]
        self.bodies: list[Body] = bodies
        self.transfers, transfer_of = distinct(groups)
        self.body_of = body_of[atoms.kind_of]
        self.transfer_of = transfer_of[atoms.kind_of]

        order = stable_order(self.level, self.body_of, self.transfer_of)
        self.row = np.empty_like(self.size)
        self.row[order] = self.n_input_rows + offsets(self.size[order])[:-1]
        moved = np.append(np.arange(self.n_input_rows), ranges(self.row, self.size))
        self.sources, self.ports = atoms.sources.map(moved), atoms.ports.map(moved)
        self.exits = moved[atoms.exits]
        self.dropout = np.empty_like(atoms.dropout)
        self.dropout[moved] = atoms.dropout

        order = stable_order(self.transfer_of, self.level)
        self.by_body = Ragged.grouped(self.body_of[order], order, len(self.bodies))
        self.by_transfer = Ragged.grouped(self.transfer_of[order], order, 0)
        ones = np.ones_like(self.size)
        self.edge_start = _running(self.by_body, self.size * self.fan_in)
        self.unit_start = _running(self.by_body, self.size)
        self.body_rank = _running(self.by_body, ones)
        self.transfer_rank = _running(self.by_transfer, ones)
        self._lay_out_columns()

    def _parts(self) -> Iterator[tuple[Skeleton, Indices, Layout]]:
        """Each body and then each transfer function, with the atoms that have it."""
        parts = [
            (body.skeleton, body.fields, self.by_body[number])
            for number, body in enumerate(self.bodies)
        ] + [
            (skeleton, fields_of(skeleton, "transfer"), self.by_transfer[number])
            for number, (skeleton, _) in enumerate(self.transfers)
        ]
        for skeleton, fields, atoms in parts:
            yield skeleton, atoms, Layout(fields, self.size[atoms], self.fan_in[atoms])

    def _lay_out_columns(self) -> None:
        self.columns: list[Column] = []
        numbers: list[dict[str, int]] = []
        seen: Counter[str] = Counter()
        for skeleton, atoms, layout in self._parts():
            title = type(skeleton.build()).__name__
            seen[title] += bool(layout.fields)
            title += f"#{seen[title]}" if seen[title] > 1 else ""
            numbers.append({})
            for field, length in zip(layout.fields, layout.lengths, strict=True):
                numbers[-1][field.name] = len(self.columns)
                lengths = layout.n_rows * length
                self.columns.append(
                    Column(f"{title}.{field.name}", *field, atoms, lengths)
                )
        self.body_columns = numbers[: len(self.bodies)]
        self.transfer_columns = numbers[len(self.bodies) :]

    def family(self, number: int) -> Family | None:
        """The body, if it is edge-wise."""
        body = self.bodies[number]
        return body if isinstance(body, Family) else None

    @cached_property
    def batch_norms(self) -> dict[int, BatchNorm]:
        """The bodies that take their statistics from the batch in `on_batch`."""
        return {
            number: body.neuron
            for number, body in enumerate(self.bodies)
            if isinstance(body, Family) and takes_batch(body.neuron)
        }

    @property
    def statistics(self) -> tuple[int, ...]:
        """The columns of their running means and variances."""
        own = [self.body_columns[number] for number in self.batch_norms]
        return tuple(columns[field] for columns in own for field in STATISTICS)

    @cached_property
    def constants(self) -> list[dict[str, Float[np.ndarray, "atoms ..."]]]:
        """For each body, the constants of its atoms, in the order of `body_rank`."""
        found = []
        for number in range(len(self.bodies)):
            own, place = np.unique(
                self.atoms.kind_of[self.by_body[number]], return_inverse=True
            )
            values = [self.atoms.kinds[kind].constants for kind in own]
            found.append(
                {n: np.array([v[n] for v in values], float)[place] for n in values[0]}
            )
        return found

    def edge_constants(self, number: int) -> dict[str, Float[np.ndarray, "edges ..."]]:
        """A family's constants, laid out as its edge columns are."""
        counts = (self.size * self.fan_in)[self.by_body[number]]
        return {n: np.repeat(a, counts, 0) for n, a in self.constants[number].items()}

    @cached_property
    def pairings(self) -> list[tuple[int, int]]:
        """The numbers of each transfer function and body that occur together."""
        codes = np.unique(self.transfer_of * len(self.bodies) + self.body_of)
        return [divmod(code, len(self.bodies)) for code in codes.tolist()]

    def rows_of(self, atoms: Indices) -> Indices:
        return ranges(self.row[atoms], self.size[atoms])

    def units_of(self, atoms: Indices) -> Units:
        atom = np.repeat(atoms, self.size[atoms])
        unit = ranges(0, self.size[atoms])
        edge_start = self.edge_start[atom] + unit * self.fan_in[atom]
        return Units(
            atom, self.row[atom] + unit, edge_start, self.unit_start[atom] + unit
        )

    @cached_property
    def scale_places(self) -> Indices:
        """For each row its place among those with dropout, and else their number."""
        drops = np.append(self.dropout > 0, False)
        return np.where(drops, np.cumsum(drops) - 1, drops.sum())

    @cached_property
    def atom_of_row(self) -> Indices:
        """For each row its atom, and -1 for the inputs."""
        everything = np.arange(len(self.size))
        atoms = np.full(self.n_rows, -1)
        atoms[self.rows_of(everything)] = np.repeat(everything, self.size)
        return atoms

    @cached_property
    def n_params(self) -> Indices:
        """For each atom, its number of parameters."""
        counts = np.zeros_like(self.size)
        for column in self.columns:
            counts[column.atoms] += column.lengths
        return counts

    @cached_property
    def positions(self) -> list[Indices]:
        """For each entry of each column, its place in the full vector."""
        cursor, positions = offsets(self.n_params)[:-1], []
        for _, atoms, layout in self._parts():
            positions += layout.positions(cursor[atoms])
            cursor[atoms] += layout.n_params
        return positions

    @cached_property
    def predecessors(self) -> Ragged:
        """For each atom, the atoms that it reads, with repeats."""
        return _between_atoms(self.sources, self.atom_of_row)

    def upstream(self, rows: Indices) -> Bool[np.ndarray, " atoms"]:
        """The atoms on which the rows depend, their own included."""
        seeds = self.atom_of_row[rows]
        needed = np.zeros(len(self.size), bool)
        needed[seeds[seeds >= 0]] = needed[self.predecessors.values] = True
        # With no dead end, every path leads on to a seed.
        return (
            needed if needed.all() else reachable(self.predecessors, seeds[seeds >= 0])
        )

    def descendants(self, rows: Indices) -> Bool[np.ndarray, " atoms"]:
        """The atoms that read the rows, directly or through others."""
        marked = np.zeros(self.n_rows, np.int64)
        marked[rows] = 1
        readers = np.flatnonzero(self.sources.sum(marked[self.sources.values]))
        return reachable(self.predecessors.transpose(len(self.size)), readers)

    def downstream(self, rows: Indices) -> Bool[np.ndarray, " atoms"]:
        """The atoms that depend on the rows, their own included."""
        own = self.atom_of_row[rows]
        own = own[own >= 0]
        found = self.descendants(np.append(rows, self.rows_of(np.unique(own))))
        found[own] = True
        return found


def is_uniform(transfer: Skeleton) -> bool:
    """Whether it is one elementwise function for all units."""
    return isinstance(transfer.build(), Transfer)


def _between_atoms(sources: Ragged, atom_of_row: Indices) -> Ragged:
    atoms = atom_of_row[sources.values]
    return Ragged.of_lengths(sources.sum((atoms >= 0).astype(int)), atoms[atoms >= 0])


def levels(atoms: Atoms) -> Indices:
    sizes = np.array([kind.size for kind in atoms.kinds], np.int64)[atoms.kind_of]
    owners = np.repeat(np.arange(-1, len(sizes)), np.append(atoms.n_input_rows, sizes))
    return depths(_between_atoms(atoms.sources, owners).transpose(len(sizes)))
