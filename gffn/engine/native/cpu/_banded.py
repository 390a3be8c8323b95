"""Matrix products with features that are a `Band`, at a cost that ignores its zeros.

The units lie in the lanes here. For one source, a tile of units has its weights
transposed into scratch memory, where each example then picks a few whole rows.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from ....compiler.native import Cpu
from ....neurons import Band
from .._code import Buffer
from .._values import Value, at_least, at_most, fold, lane_sum
from ._compile import Job, Kernel, Target, host, launch
from ._threads import LINE, Needs
from ._tile import Packed

type Weights = Float[Array, "blocks units slots length"]
type Totals = Float[Array, "blocks units batch"]
type Sources = Float[Array, "blocks slots batch"]


class _Settings(NamedTuple):
    dtype: np.dtype
    width: int
    """Of the band."""
    tile: int
    """In units."""
    lanes: int


class _Product:
    """The code of one block. Its totals lie as `[tiles, batch, tile]`."""

    def __init__(self, job: Job, part: Value, scratch: Value, settings: _Settings):
        self.job, self.code, self.buffers = job, job.code, job.buffers
        self.part, self.settings = part, settings
        self.units, self.slots, self.length, self.batch = (
            job.buffers["sizes"][i].astype(np.int64) for i in range(4)
        )
        self.tiles = (self.units + (settings.tile - 1)) // settings.tile
        self.rows = Packed(job.code.at(scratch, settings.dtype), settings.tile)
        self.zero = job.code.value(0, settings.dtype).spread(settings.tile)

    def share(self, count: Value) -> Iterator[Value]:
        """A loop over this thread's part of so many items."""
        parts = self.job.parts
        return self.code.loop(
            count * self.part // parts, count * (self.part + 1) // parts
        )  # pyright: ignore

    def totals(self, tile: Value) -> Packed:
        size = self.settings.tile
        return Packed(self.buffers["totals"] + tile * self.batch * size, size)

    def clear(self, rows: Packed, count: Value) -> None:
        with self.code.loop(0, count) as row:
            rows[row] = self.zero

    @contextmanager
    def weights(self, tile: Value, slot: Value) -> Iterator[tuple[Buffer, Buffer]]:
        """A loop over the addresses of each weight, and of its copy among the rows."""
        first = tile * self.settings.tile
        with self.code.loop(0, at_most(self.units - first, self.settings.tile)) as unit:
            edge = (
                self.buffers["weights"]
                + ((first + unit) * self.slots + slot) * self.length
            )
            with self.code.loop(0, self.length) as entry:
                yield edge + entry, self.rows.at(entry) + unit

    def stage(self, tile: Value, slot: Value) -> None:
        self.clear(self.rows, self.length)
        with self.weights(tile, slot) as (weight, copy):
            copy.store(weight.load())

    def band(self, slot: Value, example: Value) -> list[tuple[Value, Value]]:
        """The rows that an example reads, each with its factor."""
        at, width = slot * self.batch + example, self.settings.width
        start = self.buffers["start"][at].astype(np.int64)
        start = at_most(at_least(start, 0), self.length - width)
        return [(start + i, self.buffers[f"value {i}"][at]) for i in range(width)]


def _times(job: Job, part: Value, scratch: Value, _: Value, own: _Settings) -> None:
    product, code = _Product(job, part, scratch, own), job.code
    with product.share(product.tiles) as tile:
        product.clear(totals := product.totals(tile), product.batch)
        with code.loop(0, product.slots) as slot:
            product.stage(tile, slot)
            with code.loop(0, product.batch) as example:
                band = product.band(slot, example)
                terms = (product.rows[row] * value for row, value in band)
                totals[example] = sum(terms, totals[example])


def _to_weights(
    job: Job, part: Value, scratch: Value, _: Value, own: _Settings
) -> None:
    product, code = _Product(job, part, scratch, own), job.code
    with product.share(product.slots) as slot, code.loop(0, product.tiles) as tile:
        product.clear(product.rows, product.length)
        with code.loop(0, product.batch) as example:
            bar = product.totals(tile)[example]
            for row, value in product.band(slot, example):
                product.rows[row] += bar * value
        with product.weights(tile, slot) as (weight, copy):
            weight.store(copy.load())


def _to_sources(
    job: Job, part: Value, scratch: Value, _: Value, own: _Settings
) -> None:
    product, code = _Product(job, part, scratch, own), job.code
    with product.share(product.slots) as slot:
        bars = job.buffers["sources"] + slot * product.batch
        with code.loop(0, product.batch) as example:
            bars[example] = 0
        with code.loop(0, product.tiles) as tile:
            product.stage(tile, slot)
            with code.loop(0, product.batch) as example:
                band = product.band(slot, example)
                first, *others = (product.rows[row] * value for row, value in band)
                owed = sum(others, first) * product.totals(tile)[example]
                bars[example] += lane_sum(fold(owed, min(own.lanes, own.tile)))


@dataclass
class Banded:
    """The form `sum of bar * weight * band * scale`, and its derivatives by three."""

    cpu: Cpu
    band: Band
    """Its arrays have the shape `[blocks, slots, batch]`."""
    length: int

    def times(self, weight: Weights, scale: Sources | None = None) -> Totals:
        band, units = self.band, weight.shape[1]
        if scale is not None:
            band = band._replace(values=tuple(value * scale for value in band.values))
        tile, batch = self._settings(units).tile, band.start.shape[2]
        shape = -(-units // tile), batch, tile
        totals = self._run(_times, band, units, {"weights": weight}, "totals", shape)
        return jax.lax.collapse(totals.mT, 1, 3)[:, :units]

    def to_weights(self, bar: Totals) -> Weights:
        units, given = bar.shape[1], {"totals": self._in_tiles(bar)}
        shape = units, self.band.start.shape[1], self.length
        return self._run(_to_weights, self.band, units, given, "weights", shape)

    def to_sources(self, weight: Weights, bar: Totals) -> Sources:
        given = {"weights": weight, "totals": self._in_tiles(bar)}
        shape = self.band.start.shape[1:]
        return self._run(_to_sources, self.band, bar.shape[1], given, "sources", shape)

    @property
    def _target(self) -> Target:
        return Target(*self.cpu.target) if self.cpu.target else host()

    def _settings(self, units: int) -> _Settings:
        dtype = np.dtype(self.band.values[0].dtype)
        lanes = (self.cpu.vector_bytes or self._target.vector_bytes) // dtype.itemsize
        tile = min(self.cpu.row_registers * lanes, 1 << (units - 1).bit_length())
        return _Settings(dtype, len(self.band.values), tile, lanes)

    def _in_tiles(self, bar: Totals) -> Array:
        blocks, units, batch = bar.shape
        tile = self._settings(units).tile
        padded = jnp.pad(bar, ((0, 0), (0, -units % tile), (0, 0)))
        return padded.reshape(blocks, -(-units // tile), tile, batch).mT

    def _run(
        self,
        write: Callable,
        band: Band,
        units: int,
        given: dict[str, Array],
        name: str,
        shape: tuple[int, ...],
    ) -> Array:
        settings, (blocks, slots, batch) = self._settings(units), band.start.shape
        if not slots * batch:
            return jnp.zeros((blocks, *shape), settings.dtype)
        needs = Needs(
            tiles=shape[0] if write is _times else slots,
            work=min(
                1000 * units * slots * batch * settings.width // self.cpu.shared_work,
                2**30,
            ),
            scratch=-(-self.length * settings.tile * settings.dtype.itemsize // LINE),
            sums=0,
        )
        sizes = np.array([units, slots, self.length, batch], np.int32)
        result = {name: jax.ShapeDtypeStruct(shape, settings.dtype)}

        def block(operands: dict[str, Array]) -> Array:
            kernel = Kernel(write, None, settings, "")
            return launch(
                kernel, self._target, needs, operands | {"sizes": sizes}, result
            )[name]

        values = {f"value {i}": value for i, value in enumerate(band.values)}
        return jax.vmap(block)(given | values | {"start": band.start.astype(np.int32)})
