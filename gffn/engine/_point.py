"""Where a network is evaluated, and what its derivatives need from the forward sweep."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from jaxtyping import Array, Float

from ..graph import Indices
from ._residuals import reads_arguments
from ._route import Route

Rows = Float[Array, "_rows batch"]


class Point(NamedTuple):
    """Where a network is evaluated, and what the forward sweep left there."""

    columns: Sequence[Array]
    x: Float[Array, "inputs batch"]
    scale: Rows | None
    """Dropout's factors, for the rows that have a rate."""
    values: Rows | None = None
    arguments: Rows | None = None


def with_baseline(
    route: Route, point: Point, baseline: Float[Array, " inputs"]
) -> tuple[Route, Point]:
    """The examples share it as they do the parameters, so it travels with those."""
    columns = [*point.columns, baseline]
    return replace(route, has_baseline=True), Point(columns, point.x, point.scale)


def needs_arguments(route: Route, point: Point) -> bool:
    """Dropout overwrites the values that slopes may use, and secants and jets need both."""
    return point.scale is not None or route.has_baseline or route.channels > 1


def argument_rows(route: Route, point: Point) -> Indices:
    """The rows that `arguments` holds under every plan, and then the added last one."""
    circuit, every = route.circuit, np.arange(route.circuit.n_rows + 1)
    if reads_arguments(circuit) or route.has_baseline or route.channels > 1:
        return every
    if point.scale is None:
        return every[:0]
    dropped = np.append(np.flatnonzero(circuit.dropout), circuit.n_rows)
    return dropped if 8 * len(dropped) < len(every) and not route.on_batch else every


def residual_rows(route: Route, point: Point) -> tuple[int, int]:
    """The lengths of `values` and `arguments`."""
    return route.circuit.n_rows + 1, len(argument_rows(route, point))
