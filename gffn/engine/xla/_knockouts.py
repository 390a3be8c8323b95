"""Knock-outs in XLA. A plan is code, so many vertices must share one."""

from collections.abc import Callable
from dataclasses import replace

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from ...compiler import Device, plan_of
from ...compiler.xla import Stage
from ...graph import Indices, Ragged
from .._frame import Frame
from .._route import Route
from .._segmented import SegmentedArray
from ._run import forward

_MOST_BANDS = 4
_WIDTH = 256
"""Knock-outs times examples that go through a plan at once."""


def knock_out(
    route: Route, device: Device, frame: Frame
) -> Float[Array, "vertices exits batch"]:
    """The layers are cut into a few bands, and each band's descendants get one plan."""
    layer = route.blueprint.graph.layer_of
    band = -(-layer * (_MOST_BANDS - 1) // max(layer.max(), 1))
    bands = Ragged.grouped(band, np.arange(len(band)), 0)
    parts = [
        _map(_exits_without(route, device, frame, bands[i]), bands[i], frame.x.shape[1])
        for i in np.flatnonzero(bands.lengths)
    ]
    return jnp.concatenate(parts)[np.argsort(bands.values)]


def _map(exits_without: Callable, vertices: Indices, batch: int) -> Array:
    # The same code without a knock-out rounds alike, so no effect comes out as 0.
    cases = np.append(-1, vertices).astype(np.int32)
    size = min(max(_WIDTH // max(batch, 1), 1), len(cases))
    # With whole groups, `map` needs no second copy of the code for a remainder.
    padded = np.pad(cases, (0, -len(cases) % size), constant_values=-1)
    y = lax.map(exits_without, padded, batch_size=size if size > 1 else None)
    return y[:1] - y[1 : len(cases)]


def _exits_without(
    route: Route, device: Device, whole: Frame, vertices: Indices
) -> Callable[[Array], Array]:
    circuit, values = route.circuit, whole.values.array()
    owner = np.full((circuit.n_rows + 1, 1), -2, np.int32)
    owner[circuit.ports.values, 0] = circuit.ports.owners
    visit = route.needed & circuit.descendants(circuit.ports.take(vertices).values)
    kept = np.flatnonzero(~np.append(visit, False)[circuit.atom_of_row])

    def exits_without(vertex: Array) -> Array:
        frame = replace(
            whole,
            values=SegmentedArray(values.shape, values.dtype),
            arguments=SegmentedArray(whole.arguments.shape, values.dtype),
            held=SegmentedArray.of(owner == vertex),
        )
        frame.values.set(
            kept, frame.holding(kept, SegmentedArray.of(values).read(kept))
        )
        for stage in plan_of(route.blueprint, visit, device):
            assert isinstance(stage, Stage)
            forward(stage, frame)
        return frame.values.read(route.exits)

    return exits_without
