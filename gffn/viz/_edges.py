"""Plots of the functions on a node's edges."""

from typing import Any

import numpy as np
lazy from matplotlib.axes import Axes

from ..graph import Name, listing
from ..network import Network, require_network
from ..neurons import AbstractEdgewiseNeuron
from ..parameters import jit_latest
from ._matplotlib import pyplot

_POINTS, _MOST_IN_LEGEND = 257, 12


def plot_edges(
    net: Network,
    name: Name,
    *,
    unit: int | None = None,
    span: tuple[float, float] | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Plots what each edge into an edge-wise node contributes, against what it carries.

    **Arguments:**

    - `unit`: the one of the node's units whose edges to plot; by default all.
    - `span`: the range of inputs; by default a spline's own, and else -1 to 1.
    - `ax`: where to plot; by default in a new figure.

    **Returns:** the axes, with a line for each unit of the node and each of its inputs.
    """
    require_network(net)
    neuron = net.neuron(name)
    if not isinstance(neuron, AbstractEdgewiseNeuron):
        raise TypeError(
            f"{name!r} is a {type(neuron).__name__}, which has no function for each edge."
        )
    units = range(neuron.size)
    if unit is not None and unit not in units:
        raise ValueError(f"{name!r} has the units {listing(units)}, but not {unit!r}.")
    grid = neuron.grid()
    grid = np.array([-1, 1]) if grid is None else grid.ravel()
    low, high = (grid.min(), grid.max()) if span is None else span
    x = np.linspace(low, high, max(_POINTS, len(grid)))
    sources = [
        str(source) if size == 1 else f"{source}[{i}]"
        for source in net.graph.predecessors(name)
        for size in [np.prod(net.shape(source))]
        for i in range(size)
    ]
    y = np.broadcast_to(_terms(neuron, x), (len(x), neuron.size, len(sources)))

    axes = ax or pyplot().subplots(figsize=(5, 3), layout="constrained")[1]
    lines = [
        axes.plot(x, y[:, own, i], label=source + f" → {own}" * (neuron.size > 1))[0]
        for own in (units if unit is None else [unit])
        for i, source in enumerate(sources)
    ]
    axes.set_xlabel("input")
    axes.set_ylabel(f"term of {name}", parse_math=False)
    axes.spines[["top", "right"]].set_visible(False)
    if 0 < len(lines) <= _MOST_IN_LEGEND:
        labels = [str(line.get_label()) for line in lines]
        for text in axes.legend(lines, labels, frameon=False).get_texts():
            text.set_parse_math(False)
    return axes


@jit_latest
def _terms(neuron: AbstractEdgewiseNeuron, x: Any) -> Any:
    return neuron.term(x[:, None, None])
