"""Tasks whose steps hold whole units: all of a unit's inputs at once."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from ...graph import Indices, Ragged
from .._cells import Cells
from .._circuit import Circuit, Units, is_uniform
from .._kinds import Family, General
from .._skeleton import Skeleton
from ._packing import LEAST_ROWS, buckets, lookup, pack
from ._plan import PAD, Block, Finish, Mapped, Step, Task
from ._tuning import Tuning


class Rounds:
    """Makes the tasks for some levels, each of which is a round."""

    def __init__(self, circuit: Circuit, levels: range, device: Tuning):
        self.circuit, self.levels, self.device = circuit, levels, device

    def _pack(self, atoms: Indices, work: int, rows: int) -> tuple[np.ndarray, Indices]:
        rounds = self.circuit.level[atoms] - self.levels.start
        least = LEAST_ROWS if rows == 1 and len(self.levels) > 1 else 1
        device = replace(self.device, step_work=self.device.step_rows)
        return pack(rounds, len(self.levels), work, device, least)

    def blocks(self, number: int, cells: Cells) -> Iterator[Task]:
        """One task for each bucket of sizes and fan-ins."""
        fan_in = np.maximum(self.circuit.fan_in[cells.leaders], 1)
        least_gain = self.device.step_rows / 2  # a further bucket must save half a step
        sizes = buckets(cells.size, fan_in, least_gain)
        for size in np.unique(sizes):
            alike = np.flatnonzero(sizes == size)
            slots = buckets(fan_in[alike], np.full(len(alike), size), least_gain)
            for count in np.unique(slots):
                yield self.block(number, cells.take(alike[slots == count]), size, count)

    def block(self, number: int, cells: Cells, size: int, slots: int) -> Task:
        circuit, family = self.circuit, self.circuit.bodies[number]
        assert isinstance(family, Family)
        units = circuit.units_of(cells.atoms.values)
        work = slots * (1 + size // 8)  # a matrix product does eight units per gather
        if family.linear_field is None:
            # Every term is written out, so a large cell is done a few units at a time.
            pieces = -(-size * slots // self.device.step_rows)
            size = -(-size // pieces)
            work = size * slots
        members = Ragged.of_lengths(cells.size, np.arange(len(units.atom)))
        members, owners = members.split(size)
        leaders = cells.leaders[owners]
        items, bounds = self._pack(leaders, work, min(size, slots))
        unit = lookup(members.padded(size, -1), items, -1)
        sources = lookup(circuit.sources.take(leaders).padded(slots, PAD), items)
        fan_in = lookup(circuit.fan_in[units.atom], unit, 0)
        slot = np.arange(slots, dtype=np.int32)
        edges = lookup(units.edge_start, unit)[..., None] + slot
        edges[slot >= fan_in[..., None]] = PAD
        return self._block_task(number, units, unit, sources, edges, bounds, False)

    def masked_block(self, number: int, atoms: Indices) -> Task:
        """One cell over all that the atoms read, with a gap for each missing edge."""
        units = self.circuit.units_of(atoms)
        reads = self.circuit.sources.take(units.atom)
        sources, slot = np.unique(reads.values, return_inverse=True)
        edges = np.full((1, 1, len(reads), len(sources)), PAD, np.int32)
        edges[0, 0, reads.owners, slot] = (
            units.edge_start[reads.owners] + reads.positions
        )
        unit, masked = np.arange(len(reads))[None, None], edges.size > len(slot)
        sources = sources.astype(np.int32)[None, None]
        return self._block_task(
            number, units, unit, sources, edges, np.arange(2), masked
        )

    def _block_task(
        self,
        number: int,
        units: Units,
        unit: np.ndarray,
        sources: np.ndarray,
        edges: np.ndarray,
        bounds: Indices,
        masked: bool,
    ) -> Task:
        family, columns = self.circuit.bodies[number], self.circuit.body_columns[number]
        assert isinstance(family, Family)
        step = self._unit_step(family, columns, units, unit)
        params = {columns[name]: edges for name in family.edge_fields}
        step = step._replace(sources=sources, params=params)
        padded = bool((unit < 0).any() or (sources == PAD).any())
        return Task(Block(family, columns, padded, masked), step, bounds)

    def _unit_step(
        self, family: Family, columns: dict[str, int], units: Units, unit: np.ndarray
    ) -> Step:
        """The tables that `combine` needs."""
        params = {
            columns[name]: lookup(units.place, unit) for name in family.unit_fields
        }
        fan_in = lookup(self.circuit.fan_in[units.atom], unit, 1)
        return Step(lookup(units.row, unit), None, {**params}, fan_in)

    def mapped(self, number: int, atoms: Indices) -> Task:
        circuit, body = self.circuit, self.circuit.bodies[number]
        assert isinstance(body, General)
        size, columns = int(circuit.size[atoms[0]]), circuit.body_columns[number]
        work = body.fan_in + size + body.skeleton.n_params
        items, bounds = self._pack(atoms, work, min(size, body.fan_in))
        sources = circuit.sources.take(atoms).values.reshape(len(atoms), body.fan_in)
        step = Step(
            lookup(circuit.row[atoms, None] + np.arange(size), items),
            lookup(sources, items),
            _slot_tables(body.skeleton, columns, circuit.body_rank[atoms], items),
        )
        return Task(Mapped(body, columns), step, bounds)

    def finish(self, transfer: int, number: int | None, atoms: Indices) -> Task:
        """`number` names the atoms' body if it is edge-wise, and so has a `combine`."""
        circuit = self.circuit
        skeleton, width = circuit.transfers[transfer]
        units = circuit.units_of(atoms[np.argsort(circuit.row[atoms])])
        owners = units.atom[::width]
        items, bounds = self._pack(owners, width, width)
        unit = lookup(np.arange(len(units.atom)).reshape(-1, width), items, -1)
        if is_uniform(skeleton):
            unit = unit[..., 0]  # with no axis to reshape, XLA can work in place
        family, columns, step = None, {}, Step(lookup(units.row, unit), None, {})
        if number is not None:
            family, columns = circuit.bodies[number], circuit.body_columns[number]
            assert isinstance(family, Family)
            step = self._unit_step(family, columns, units, unit)
        own = circuit.transfer_columns[transfer]
        step.params.update(
            _slot_tables(skeleton, own, circuit.transfer_rank[owners], items)
        )
        return Task(Finish(skeleton, own, family, columns), step, bounds)


def _slot_tables(
    skeleton: Skeleton, columns: dict[str, int], ranks: Indices, items: np.ndarray
) -> dict:
    return {
        columns[slot.name]: lookup(
            (ranks[:, None] * slot.size + np.arange(slot.size)).reshape(
                len(ranks), *slot.shape
            ),
            items,
        )
        for slot in skeleton.slots
    }
