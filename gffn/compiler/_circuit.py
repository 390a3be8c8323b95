"""Where every unit and parameter lives. This depends on the graph, never the device."""

from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple, TypeVar

import numpy as np
from jaxtyping import Bool

from ..graph import Indices, Ragged, depths, offsets, ranges, reachable
from ..neurons import Transfer
from ._inline import Atoms
from ._kinds import Body, Family
from ._skeleton import Skeleton

Item = TypeVar("Item")


class Column(NamedTuple):
    """One field of many like atoms, packed in one array, atom after atom."""

    name: str
    field: str
    scope: Literal["edge", "unit", "body", "transfer"]
    atoms: Indices
    lengths: Indices

    @property
    def size(self) -> int:
        return int(self.lengths.sum())


class TransferGroup(NamedTuple):
    skeleton: Skeleton
    width: int
    """The units that one call sees: 1 if it is elementwise, else a whole node."""


class Units(NamedTuple):
    """Units of edge-wise atoms."""

    atom: Indices
    row: Indices
    edge_start: Indices
    """Where the unit's edges start in its family's edge columns."""
    place: Indices
    """Its place in its family's unit columns."""


def _distinct(items: list[Item]) -> tuple[list[Item], Indices]:
    numbers: dict[Item, int] = {}
    places = [numbers.setdefault(item, len(numbers)) for item in items]
    return [*numbers], np.array(places, np.int64)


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
        atoms, kinds = self.atoms, self.atoms.kinds
        self.n_input_rows, self.n_rows = atoms.n_input_rows, len(atoms.dropout)
        self.size = np.array([kind.size for kind in kinds], np.int64)[atoms.kind_of]
        self.fan_in = atoms.sources.lengths

        bodies, body_of = _distinct([kind.body for kind in kinds])
        groups = [
            TransferGroup(k.transfer, 1 if is_uniform(k.transfer) else k.size)
            for k in kinds
        ]
        self.bodies: list[Body] = bodies
        self.transfers, transfer_of = _distinct(groups)
        self.body_of = body_of[atoms.kind_of]
        self.transfer_of = transfer_of[atoms.kind_of]

        order = np.lexsort((self.transfer_of, self.body_of, self.level))
        self.row = np.empty_like(self.size)
        self.row[order] = self.n_input_rows + offsets(self.size[order])[:-1]
        moved = np.append(np.arange(self.n_input_rows), ranges(self.row, self.size))
        self.sources, self.ports = atoms.sources.map(moved), atoms.ports.map(moved)
        self.exits = moved[atoms.exits]
        self.dropout = atoms.dropout[np.argsort(moved)]

        order = np.lexsort((self.level, self.transfer_of))
        self.by_body = Ragged.grouped(self.body_of[order], order, len(self.bodies))
        self.by_transfer = Ragged.grouped(self.transfer_of[order], order, 0)
        ones = np.ones_like(self.size)
        self.edge_start = _running(self.by_body, self.size * self.fan_in)
        self.unit_start = _running(self.by_body, self.size)
        self.body_rank = _running(self.by_body, ones)
        self.transfer_rank = _running(self.by_transfer, ones)
        self._lay_out_columns()

    def _lay_out_columns(self) -> None:
        self.columns: list[Column] = []
        seen: Counter[str] = Counter()

        def add(owner: object, atoms: Indices, fields: list[tuple]) -> dict[str, int]:
            title = type(owner).__name__
            seen[title] += bool(fields)
            title += f"#{seen[title]}" if seen[title] > 1 else ""
            numbers = {}
            for field, scope, lengths in fields:
                numbers[field] = len(self.columns)
                lengths = np.broadcast_to(lengths, atoms.shape)
                self.columns.append(
                    Column(f"{title}.{field}", field, scope, atoms, lengths)
                )
            return numbers

        self.body_columns: list[dict[str, int]] = []
        for number, body in enumerate(self.bodies):
            atoms = self.by_body[number]
            fields: list[tuple] = [
                (s.name, "body", s.size) for s in body.skeleton.slots
            ]
            if isinstance(body, Family):
                size, fan_in = self.size[atoms], self.fan_in[atoms]
                fields += [(name, "edge", size * fan_in) for name in body.edge_fields]
                fields += [(name, "unit", size) for name in body.unit_fields]
            self.body_columns.append(add(body.skeleton.build(), atoms, fields))
        self.transfer_columns = [
            add(
                skeleton.build(),
                self.by_transfer[number],
                [(slot.name, "transfer", slot.size) for slot in skeleton.slots],
            )
            for number, (skeleton, _) in enumerate(self.transfers)
        ]

    def family(self, number: int) -> Family | None:
        """The body, if it is edge-wise."""
        body = self.bodies[number]
        return body if isinstance(body, Family) else None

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
        cursor = offsets(self.n_params)[:-1]
        positions: list[Indices] = []
        for number, body in enumerate(self.bodies):
            if isinstance(body, Family):
                atoms = self.by_body[number]
                atom = np.repeat(atoms, self.size[atoms])
                fan_in = self.fan_in[atom]
                stride = body.params_per_unit(fan_in)
                start = cursor[atom] + ranges(0, self.size[atoms]) * stride
                for _ in body.edge_fields:
                    positions.append(ranges(start, fan_in))
                    start = start + fan_in
                positions += [start + i for i in range(len(body.unit_fields))]
                cursor[atoms] += self.size[atoms] * body.params_per_unit(
                    self.fan_in[atoms]
                )
            else:
                positions += self._advance(cursor, self.body_columns[number])
        for columns in self.transfer_columns:
            positions += self._advance(cursor, columns)
        return positions

    def _advance(self, cursor: Indices, columns: dict[str, int]) -> list[Indices]:
        positions = []
        for column in map(self.columns.__getitem__, columns.values()):
            positions.append(ranges(cursor[column.atoms], column.lengths))
            cursor[column.atoms] += column.lengths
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

    def downstream(self, rows: Indices) -> Bool[np.ndarray, " atoms"]:
        """The atoms that depend on the rows, their own included."""
        marked = np.zeros(self.n_rows, np.int64)
        marked[rows] = 1
        own = self.atom_of_row[rows]
        readers = np.flatnonzero(self.sources.sum(marked[self.sources.values]))
        successors = self.predecessors.transpose(len(self.size))
        return reachable(successors, np.append(own[own >= 0], readers))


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
