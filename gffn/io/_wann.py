"""Weight-agnostic networks, as Gaier and Ha's tools save them."""

import os
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from ..drafts import Declaration
from ..graph import Graph, Ragged, offsets
from ..intake import as_floats
from ..network import Network
from ..neurons import WANN_TRANSFERS, Perceptron
from ..parameters import FROZEN
from ._assemble import assemble
from ._files import PathLike, parse_json, read_text, reading


def read_wann(
    path: PathLike,
    n_inputs: int,
    n_outputs: int,
    weights: float | PathLike | Sequence[float] | np.ndarray | Array | None = None,
    offset: float = 0.0,
    dtype: DTypeLike | None = None,
    *,
    encoding: str = "utf-8-sig",
) -> Network:
    """Reads a weight-agnostic network's `.out` file.

    The names are the rows' numbers: node 0 is the constant 1, the inputs follow it, and
    the outputs come last. Only weights train; the perceptrons' biases are frozen.

    **Arguments:**

    - `n_inputs`, `n_outputs`: the file holds neither, but a count that its links speak
      against is refused. The constant is not an input.
    - `weights`: by default the file's own. A number is one parameter that all edges
      share. A `.wann.json` file or a list gives one weight for each link, row by row.
    - `offset`: added to every weight.
    """
    with reading(path):
        table = _table(read_text(path, encoding))
        links = np.nan_to_num(table[:, :-1])
        source, target = np.nonzero(links)
        _check_roles(source, target, len(table), n_inputs, n_outputs)
        _check_for_more(table, n_inputs, n_outputs)
        rows = np.array([0, *range(n_inputs + 1, len(table))])
        activations = np.append(1, table[rows[1:], -1])
        for place in np.flatnonzero(~np.isin(activations, [*WANN_TRANSFERS])):
            raise ValueError(
                f"Node {rows[place]} has the activation id {activations[place]:g}; the "
                f"known ones are 1 to {len(WANN_TRANSFERS)}."
            )
    if weights is None:
        given = links[source, target]
    elif isinstance(weights, str | os.PathLike):
        with reading(weights):
            given = _tuned(parse_json(read_text(weights, encoding)), len(source))
    else:
        given = _as_weights(weights, len(source))

    if not np.isfinite(offset):
        raise ValueError(f"`offset` must be a finite number, but got {offset}.")

    # Inputs come first in a graph, so the constant moves behind them.
    names = (*range(1, n_inputs + 1), *rows.tolist())
    vertex = np.argsort(names)
    sources = Ragged.grouped(vertex[target], vertex[source], len(names))
    graph = Graph.of(
        names, n_inputs, sources, range(len(table) - n_outputs, len(table))
    )
    neurons = [Perceptron(1, transfer) for transfer in WANN_TRANSFERS.values()]

    # Each node has its weights and then its bias.
    is_weight = np.ones(len(source) + len(rows), bool)
    is_weight[offsets(sources.lengths[n_inputs:] + 1)[1:] - 1] = False
    values, label = np.zeros(len(is_weight)), np.arange(len(is_weight))
    values[0] = 1
    order = np.argsort(target, stable=True)
    values[is_weight] = np.broadcast_to(given + offset, order.shape)[order]
    if given.ndim == 0:
        label[is_weight] = np.argmax(is_weight)
    return assemble(
        Declaration(graph, ((1,),) * n_inputs, neurons, activations.astype(int) - 1),
        values,
        dtype,
        (label, np.where(is_weight, 0, FROZEN)),
    )


def _table(text: str) -> Float[np.ndarray, "nodes nodes+1"]:
    expected = "It must be a comma-separated matrix with N rows of N + 1 numbers"
    lines = [re.sub("[;\t]", ",", line).rstrip(", ") for line in text.splitlines()]
    lines = [line for line in lines if line and not line.startswith("#")]
    if not lines:
        raise ValueError("It is empty.")
    try:
        table = np.loadtxt(lines, delimiter=",", ndmin=2, quotechar='"', comments=None)
    except ValueError as error:
        raise ValueError(f"{expected}: {str(error).split(';')[0]}") from None
    if table.shape[1] != len(table) + 1:
        raise ValueError(f"{expected}, but has {len(table)} rows of {table.shape[1]}.")
    for row, column in np.argwhere(np.isinf(table)):
        raise ValueError(f"Its entry [{row}, {column}] is infinite.")
    return table


def _check_roles(
    source: np.ndarray, target: np.ndarray, count: int, n_inputs: int, n_outputs: int
) -> None:
    if not all(isinstance(n, int | np.integer) for n in (n_inputs, n_outputs)):
        raise TypeError("`n_inputs` and `n_outputs` must be integers.")
    if min(n_inputs, n_outputs) < 1 or 1 + n_inputs + n_outputs > count:
        raise ValueError(
            f"Its {count} nodes cannot hold a constant, {n_inputs} inputs and "
            f"{n_outputs} outputs."
        )
    for link in np.flatnonzero(source >= target):
        raise ValueError(
            f"It has a link from node {source[link]} back to node {target[link]}, but "
            "entry [source, target] may only lead to a later node."
        )
    if (target <= n_inputs).any():
        raise ValueError(
            f"Node {target.min()} has links into it, so there are at most "
            f"{target.min() - 1} inputs, not {n_inputs}."
        )


def _check_for_more(table: np.ndarray, n_inputs: int, n_outputs: int) -> None:
    """A hidden node is made by splitting a link, so it has one in and one out.

    These may have been disabled since, which leaves a NaN.
    """
    is_link, activation = table[:, :-1] != 0, table[:, -1]
    hidden = np.arange(n_inputs + 1, len(table) - n_outputs)
    like_input = ~is_link[:, hidden].any(0)
    if (activation[: n_inputs + 1] == activation[0]).all():  # only hidden ones mutate
        like_input &= activation[hidden] == activation[0]
    if more := int(like_input.cumprod().sum()):
        raise ValueError(
            f"Node {hidden[0]} has no link into it, as an input has none. The network "
            f"seems to have {n_inputs + more} inputs, not {n_inputs}: pass "
            f"`n_inputs={n_inputs + more}`."
        )
    if more := int((~is_link[hidden[::-1]].any(1)).cumprod().sum()):
        raise ValueError(
            f"Node {hidden[-1]} has no link out of it, as an output has none. The "
            f"network seems to have {n_outputs + more} outputs, not {n_outputs}: pass "
            f"`n_outputs={n_outputs + more}`."
        )


def _tuned(parsed: Any, count: int) -> Float[np.ndarray, " links"]:
    if not (isinstance(parsed, list) and parsed and isinstance(parsed[0], list)):
        raise ValueError("It must be a list whose first element lists the weights.")
    return _as_weights(parsed[0], count)


def _as_weights(weights: Any, count: int) -> Float[np.ndarray, " *links"]:
    array = np.asarray(as_floats(weights, "The list of weights"))
    if not np.isfinite(array).all():
        raise ValueError("The weights must be finite numbers.")
    if array.shape not in [(), (count,)]:
        raise ValueError(
            f"The network has {count} links, but the weights have shape {array.shape}."
        )
    return array
