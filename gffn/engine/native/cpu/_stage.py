"""A walk as one stage among others, which hand it their rows through the frame."""

import jax.numpy as jnp
import numpy as np

from ....graph import Indices
from ..._frame import Frame
from ._sweeps import Port, Walker


def _outer(walker: Walker, frame: Frame, with_inputs: bool) -> Indices:
    rows = walker.walk.outer_rows[: 0 if frame.local else None]
    return rows if with_inputs else rows[rows >= len(frame.x)]


def direct(walker: Walker, frame: Frame) -> None:
    has_inputs = not frame.d_values.is_zero(np.arange(len(frame.x)))
    rows, own = _outer(walker, frame, has_inputs), walker.walk.units.row
    seeds = frame.d_values.read(rows)
    if frame.d_entries is not None:
        rows, seeds = (
            np.append(rows, own),
            jnp.concatenate([seeds, frame.d_entries.read(own)]),
        )
    dots = {column: dot.array().ravel() for column, dot in frame.d_params.items()}
    found = walker.direct(Port(rows, False), seeds, dots, Port(own, False), frame.local)
    frame.d_values.set(own, found)


def backprop(walker: Walker, frame: Frame, to_inputs: bool) -> None:
    outer, own = _outer(walker, frame, to_inputs), walker.walk.units.row
    wanted = Port(outer if frame.d_entries is None else np.append(outer, own), False)
    bars, found = walker.backprop(
        Port(own, False),
        frame.d_values.read(own),
        (*frame.d_params,),
        wanted,
        frame.local,
    )
    frame.d_values.add(outer, found[: len(outer)])
    if frame.d_entries is not None:
        frame.d_entries.set(own, found[len(outer) :])  # A(l, k) of Theorem 4
    for column, bar in bars.items():
        own = frame.d_params[column]
        own.add(np.arange(own.shape[0]), bar.reshape(own.shape))
