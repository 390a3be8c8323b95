"""Runs a walk on a GPU: hands the frame's arrays and the walk's tables to the kernels."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from ....compiler import Device
from ....compiler.native import Gpu, Walk, warps
from ..._frame import Frame
from .._local import field_name
from .._rules import rules_of
from . import _kernels as kernels
from ._ptx import Kernel, launch

# The rows that a level reads for so many examples stay in the second-level cache.
_PIECE = 1024
_BAR_THREADS = 128


def _lanes(frame: Frame) -> int:
    """A thread reads up to 16 bytes at once, if every row starts at a multiple."""
    return int(
        np.gcd(frame.values.shape[1], 16 // np.dtype(frame.values.dtype).itemsize)
    )


def _point(walk: Walk, frame: Frame) -> dict[str, Any]:
    """What every kernel may read."""
    units = walk.units
    table = np.zeros((units.row[-1] - units.row[0] + 1, 4), np.int32)
    own = units.body, units.transfer, units.place, units.sources.lengths
    table[units.row - units.row[0]] = np.stack(own, 1)
    tapes = {"values": frame.values, "arguments": frame.arguments, "scale": frame.scale}
    tapes |= {field_name("param", *own): frame.params[c] for *own, c in walk.columns}
    arrays = {name: tape.array() for name, tape in tapes.items() if tape is not None}
    if not len(arrays["arguments"]):
        del arrays["arguments"]
    return arrays | {"units": jnp.asarray(table)}


def _edges(walk: Walk, sums: warps.Sums) -> dict[str, Array]:
    tables = {"edges": np.stack([sums.edges.values, sums.place], 1)}
    tables |= {"bodies": sums.body} if len(walk.bodies) > 1 else {}
    return {name: jnp.asarray(table, np.int32) for name, table in tables.items()}


def _sweep(
    write: Callable,
    settings: tuple,
    walk: Walk,
    sums: warps.Sums,
    frame: Frame,
    device: Device,
    read: dict[str, Any],
    written: dict[str, Any],
) -> dict[str, Array]:
    assert isinstance(device.native, Gpu)
    batch, lanes = frame.values.shape[1], _lanes(frame)
    kernel = Kernel(
        write, (rules_of(walk, np.dtype(frame.values.dtype)), lanes, *settings)
    )
    for one in warps.launches(sums, batch // lanes, device.native) if batch else []:
        header = batch, one.slot_threads, one.parts, len(one.rounds), walk.units.row[0]
        own = {"header": np.int32(header), "rounds": one.rounds, "slots": one.slots}
        tiles = -(-batch // (lanes * one.slot_threads))
        written = launch(kernel, tiles * one.parts, one.threads, read | own, written)
    return written


def forward(walk: Walk, frame: Frame, device: Device) -> None:
    sums = warps.forward_sums(walk)
    read = _point(walk, frame) | _edges(walk, sums)
    written = {name: read.pop(name) for name in ("values", "arguments") if name in read}
    written = _sweep(kernels.forward, (), walk, sums, frame, device, read, written)
    for name, array in written.items():
        getattr(frame, name).reset(array)


def direct(walk: Walk, frame: Frame, device: Device) -> None:
    sums = warps.forward_sums(walk)
    read = _point(walk, frame) | _edges(walk, sums)
    for *own, column in walk.columns:
        if column in frame.d_params:
            read[field_name("dot", *own)] = frame.d_params[column].array()
    if frame.d_entries is not None:
        read["d_entries"] = frame.d_entries.array()
    written = {"d_values": frame.d_values.array()}
    written = _sweep(
        kernels.direct, (frame.local,), walk, sums, frame, device, read, written
    )
    frame.d_values.reset(written["d_values"])


def backprop(walk: Walk, frame: Frame, device: Device, to_inputs: bool) -> None:
    circuit, point, rows = walk.circuit, _point(walk, frame), walk.units.row
    sums = warps.backward_sums(walk, 0 if to_inputs else circuit.n_input_rows)
    read, d_values = point | _edges(walk, sums), frame.d_values.array()
    fresh = jax.ShapeDtypeStruct(d_values.shape, d_values.dtype)
    written = {"d_values": d_values, "total_bars": fresh}
    written = _sweep(
        kernels.backprop, (frame.local,), walk, sums, frame, device, read, written
    )
    frame.d_values.reset(written["d_values"])
    if frame.d_entries is not None:
        frame.d_entries.set(rows, frame.d_values.read(rows))  # A(l, k) of Theorem 4
    _parameter_bars(walk, frame, point | written)


def _parameter_bars(walk: Walk, frame: Frame, read: dict[str, Any]) -> None:
    circuit, sums = walk.circuit, warps.forward_sums(walk)
    batch, lanes, dtype = (
        frame.values.shape[1],
        _lanes(frame),
        np.dtype(frame.values.dtype),
    )
    columns = {
        field_name("bar", *own): column
        for *own, column in walk.columns
        if column in frame.d_params and circuit.columns[column].size
    }
    if not columns or not batch:
        return
    pieces, written = -(-batch // _PIECE), {}
    for name, column in columns.items():
        is_whole = np.isin(circuit.columns[column].atoms, walk.atoms).all()
        make = jax.ShapeDtypeStruct if is_whole else jnp.zeros
        written[name] = make((circuit.columns[column].size, pieces), dtype)
    targets = np.append(sums.row[sums.edges.owners], sums.row).astype(np.int32)
    turns = min(batch, _PIECE) // (lanes * warps.UNROLL)
    slot_threads = min(1 << max(turns // 2, 1).bit_length() - 1, warps.WARP)
    parts = -(-len(targets) * slot_threads // _BAR_THREADS)
    header = [batch, slot_threads, parts, _PIECE]
    header += [sums.row[0], len(sums.place), len(targets), 0]
    read = read | _edges(walk, sums) | {"header": np.int32(header), "targets": targets}
    kernel = Kernel(kernels.parameter_bars, (rules_of(walk, dtype), lanes))
    for name, bars in launch(
        kernel, parts * pieces, _BAR_THREADS, read, written
    ).items():
        frame.d_params[columns[name]].add(np.arange(len(bars)), bars.sum(1))
