"""Steps that hold whole units: all of a unit's inputs at once."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from ...graph import Indices, Ragged
from .._blocks import Blocks
from .._circuit import Circuit, Units, is_uniform
from .._kinds import Family, General
from .._skeleton import Skeleton
from ._padding import Turns, lookup
from ._steps import PAD, Block, Finish, Mapped, Step, Tables, Window


@dataclass
class UnitSteps:
    """Makes the steps of one stage. `number` names a body of the circuit."""

    circuit: Circuit
    turns: Turns
    turn_of_row: Indices

    def blocks(self, number: int, blocks: Blocks) -> Iterator[Step]:
        """One step for each bucket of sizes and fan-ins."""
        circuit = self.circuit
        units = circuit.units_of(blocks.atoms.values)
        # The units of a block that fall in different turns part ways.
        block = np.repeat(np.arange(len(blocks.size)), blocks.size)
        key = block * self.turns.count + self.turn_of_row[units.row]
        _, first, part = np.unique(key, return_index=True, return_inverse=True)
        members = Ragged.grouped(part, np.arange(len(part)), 0)
        leaders, turn = units.atom[first], self.turn_of_row[units.row[first]]
        fan_in = np.maximum(circuit.fan_in[leaders], 1)
        for size, alike in self.turns.buckets(turn, members.lengths, fan_in):
            sizes = np.full(len(alike), size)
            for slots, some in self.turns.buckets(turn[alike], fan_in[alike], sizes):
                own = alike[some]
                items = self.turns.deal(turn[own], min(size, slots))
                unit = lookup(members.take(own).padded(size, -1), items, -1)
                reads = circuit.sources.take(leaders[own]).padded(slots, PAD)
                slot = np.arange(slots, dtype=np.int32)
                edges = lookup(units.edge_start, unit)[..., None] + slot
                counts = lookup(circuit.fan_in[units.atom], unit, 0)
                edges[slot >= counts[..., None]] = PAD
                yield self._block(number, units, unit, lookup(reads, items), edges)

    def masked_block(self, number: int, atoms: Indices) -> Step:
        """One block over all that the atoms read, with a gap for each missing edge."""
        units = self.circuit.units_of(atoms)
        reads = self.circuit.sources.take(units.atom)
        sources, slot = np.unique(reads.values, return_inverse=True)
        edges = np.full((1, 1, len(reads), len(sources)), PAD, np.int32)
        edges[0, 0, reads.owners, slot] = (
            units.edge_start[reads.owners] + reads.positions
        )
        unit, masked = np.arange(len(reads))[None, None], edges.size > len(slot)
        sources = sources.astype(np.int32)[None, None]
        return self._block(number, units, unit, sources, edges, masked)

    def _block(
        self,
        number: int,
        units: Units,
        unit: np.ndarray,
        sources: np.ndarray,
        edges: np.ndarray,
        masked: bool = False,
    ) -> Step:
        family, columns = self.circuit.bodies[number], self.circuit.body_columns[number]
        assert isinstance(family, Family)
        params = {columns[name]: _window(edges) for name in family.edge_fields}
        fan_in = lookup(self.circuit.fan_in[units.atom], unit, 0)
        padded = bool((unit < 0).any() or (sources == PAD).any())
        rank = self.circuit.body_rank[units.atom[unit[..., 0]]]
        constants = {n: a[rank] for n, a in self.circuit.constants[number].items()}
        tables = Tables(lookup(units.row, unit), sources, params, fan_in, constants)
        return Step(Block(family, columns, padded, masked), tables)

    def mapped(self, number: int, atoms: Indices) -> Step:
        circuit, body = self.circuit, self.circuit.bodies[number]
        assert isinstance(body, General)
        size, columns = int(circuit.size[atoms[0]]), circuit.body_columns[number]
        items = self.turns.deal(self.turn_of_row[circuit.row[atoms]], size)
        sources = circuit.sources.take(atoms).values.reshape(len(atoms), body.fan_in)
        tables = Tables(
            lookup(circuit.row[atoms, None] + np.arange(size), items),
            lookup(sources, items),
            _slot_tables(body.skeleton, columns, circuit.body_rank[atoms], items),
        )
        return Step(Mapped(body, columns), tables)

    def finish(self, transfer: int, number: int | None, atoms: Indices) -> Step:
        """`number` is given if the body is edge-wise, and so has a `combine`."""
        circuit = self.circuit
        skeleton, width = circuit.transfers[transfer]
        units = circuit.units_of(atoms)
        # A function of a whole node waits for the last of its units.
        turn = self.turn_of_row[units.row].reshape(-1, width).max(1)
        items = self.turns.deal(turn, width)
        unit = lookup(np.arange(len(units.atom)).reshape(-1, width), items, -1)
        if is_uniform(skeleton):
            unit = unit[..., 0]  # with no axis to reshape, XLA can work in place
        own, ranks = circuit.transfer_columns[transfer], circuit.transfer_rank
        params = _slot_tables(skeleton, own, ranks[units.atom[::width]], items)
        family, columns, fan_in = None, {}, None
        if number is not None:
            family, columns = circuit.bodies[number], circuit.body_columns[number]
            assert isinstance(family, Family)
            places = lookup(units.place, unit)
            params |= {columns[name]: places for name in family.unit_fields}
            fan_in = lookup(circuit.fan_in[units.atom], unit, 1)
        tables = Tables(lookup(units.row, unit), None, params, fan_in)
        return Step(Finish(skeleton, own, family, columns), tables)


def _slot_tables(
    skeleton: Skeleton, columns: dict[str, int], ranks: Indices, items: np.ndarray
) -> dict[int, np.ndarray | Window]:
    tables = {}
    for slot in skeleton.slots:
        entries = ranks[:, None] * slot.size + np.arange(slot.size)
        entries = lookup(entries.reshape(len(ranks), *slot.shape), items)
        tables[columns[slot.name]] = _window(entries)
    return tables


def _window(table: np.ndarray) -> np.ndarray | Window:
    """A loop through like layers slices their weights, and needs no table of them."""
    flat = table.reshape(len(table), -1)
    if len(flat) == 1 or flat.shape[1] < 2 or (np.diff(flat) != 1).any():
        return table
    return Window(flat[:, 0].copy(), table.shape[1:])
