"""The gradient that edges would have, if they were added at weight 0.

An edge adds w x to its target's total, so by Theorem 2 the derivative by w is the
cotangent of that total times x, summed over the examples. Neither depends on the edge.
"""

from dataclasses import replace
from functools import lru_cache
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Float

from ..derivatives import chunk_size
from ..engine import backprop, route, values_and_totals
from ..graph import Indices, check_limit, offsets, ranges
from ..intake import as_edge_list
from ..network import Network, point_of, values_at
from ..parameters import family_of, jit_latest, jit_per_structure
from ._examples import working_dtype
from ._losses import Loss, is_built_in, mean_loss
from ._task import task_of

type Rows = Float[np.ndarray, "rows batch"]

_PRODUCTS_PER_GATHER = 32
"""How many entries of a matrix product take as long as one pair of gathered rows."""
_GATHERED = 2**17
"""The values that are gathered at once, which stay in the cache."""


def edge_gradients(
    net: Network,
    xs: Any,
    ys: Any,
    edges: Any,
    *,
    loss: str | Loss = "squared_error",
    weights: Any = None,
    class_weights: Any = None,
    output_weights: Any = None,
) -> Float[np.ndarray, " edges"]:
    """The derivative of `fit`'s loss by the weight that each edge would have, at 0.

    All come from one back-propagation, without dropout. An edge between vector nodes
    has the norm of its weights' derivatives, and an edge that exists has its own.

    **Arguments:**

    - `edges`: the candidates, in any form that `add_edges` takes. Each must lead into a
      weighted sum, and close no cycle by itself.
    - the others: as for `fit`.

    >>> import gffn
    >>> net = gffn.from_edges([("a", "y", 0.0)], inputs=["a", "b"], key=jax.random.key(0))
    >>> edge_gradients(net, [[1.0, 3.0]], [1.0], [("b", "y")]).tolist()
    [-6.0]
    """
    if not isinstance(net, Network):
        raise TypeError("The arguments are `edge_gradients(net, xs, ys, edges)`.")
    sources, targets, counts = _unit_pairs(net, edges)
    options = {"class_weights": class_weights, "output_weights": output_weights}
    task = task_of(net, xs, ys, weights, loss=loss, **options)
    examples, circuit, dtype = task.examples, net.structure.circuit, working_dtype(net)
    count = examples.count
    size = chunk_size(count, circuit.n_rows, least=32)
    columns = [np.asarray(column, dtype) for column in net._columns()]
    values, total_bars = values_and_totals(
        route(net.structure.blueprint), columns, size
    ) or (
        lambda x: np.asarray(values_at(net, x, None, "rows"), dtype).T,
        lambda x, y_bar: np.asarray(_total_bars(net, x, y_bar)).T,
    )

    # The last chunk is filled up with examples that are then left out.
    chunks = np.minimum(np.arange(count + -count % size), count - 1).reshape(-1, size)

    @lru_cache(maxsize=1)
    def at(chunk: int) -> tuple[np.ndarray, Rows]:
        x = np.asarray(examples.xs[chunks[chunk]], dtype)
        return x, values(x)

    y = np.concatenate([at(chunk)[1][circuit.exits].T for chunk in range(len(chunks))])
    # A user's loss may read a global that has changed since it was last traced.
    gradient = _jitted_gradient if is_built_in(task.loss) else _gradient
    arguments = y[:count], examples.without_inputs(), task.output_weights
    y_bar, found = (
        np.asarray(gradient(task.loss, *arguments)),
        np.zeros(len(sources), dtype),
    )
    for chunk, rows in enumerate(chunks):
        (x, own), real = at(chunk), slice(count - rows[0])
        bars = total_bars(x, y_bar[rows])
        found += _products(own[:, real], sources, bars[:, real], targets)
    if len(found) == len(counts):
        return found
    starts = offsets(counts)[:-1]
    return np.where(counts > 1, np.hypot.reduceat(found, starts), found[starts])


_gradient = jax.grad(mean_loss, 1)
_jitted_gradient = jit_latest(_gradient)


@jit_per_structure
def _total_bars(net: Network, x: Array, y_bar: Array) -> Float[Array, "batch rows"]:
    own = route(net.structure.blueprint, None, np.arange(net.structure.circuit.n_rows))
    return backprop(replace(own, at_totals=True), point_of(net, x)[0], y_bar)[1]


def _unit_pairs(net: Network, edges: Any) -> tuple[Indices, Indices, Indices]:
    """The rows that each weight would join, and how many weights each edge has."""
    graph, blueprint, circuit = (
        net.graph,
        net.structure.blueprint,
        net.structure.circuit,
    )
    given = as_edge_list(edges)
    vertices = graph.indices(given.names)
    source, target = vertices[given.source], vertices[given.target]
    families = [*map(family_of, blueprint.kinds)]
    sums = [
        bool(f and f.linear_field and f.neuron.reduction == "sum") for f in families
    ]
    is_sum = np.append(np.zeros(graph.n_inputs, bool), np.take(sums, blueprint.kind_of))
    if len(others := target[~is_sum[target]]):
        raise ValueError(
            f"An edge into {graph.names[others[0]]!r} has no gradient before it is there: "
            "only in a weighted sum, such as a `Perceptron`'s, is it as good as absent "
            "at weight 0."
        )
    if len(loops := np.flatnonzero(graph.leads_to(target, source))):
        ends = graph.named(np.array([source[loops[0]], target[loops[0]]]))
        raise ValueError(
            f"The edge {ends[0]!r} -> {ends[1]!r} would close a cycle ({len(loops):,} in "
            "all). Leave out the edges from a node to itself or to its ancestors."
        )
    # A node's own neuron is its first atom, whatever normalises it.
    atoms = np.searchsorted(circuit.atoms.vertex_of, np.arange(len(graph.names)))
    first, ports = circuit.row.take(atoms, mode="clip")[target], circuit.ports
    if (blueprint.sizes[vertices] == 1).all():
        return ports.values[ports.starts[:-1]][source], first, np.ones_like(first)
    widths = blueprint.sizes[source]
    counts = widths * blueprint.sizes[target]
    check_limit("connections between units", int(counts.sum()))
    edge = np.repeat(np.arange(len(counts)), counts)
    unit, place = np.divmod(ranges(0, counts), widths[edge])
    return ports.values[ports.starts[source][edge] + place], first[edge] + unit, counts


def _products(
    values: Rows, sources: Indices, bars: Rows, targets: Indices
) -> np.ndarray:
    """The inner product of each pair of rows, in memory of the order of their number."""
    used = [np.bincount(own, minlength=len(values)) > 0 for own in (sources, targets)]
    if used[0].sum() * used[1].sum() <= _PRODUCTS_PER_GATHER * len(sources):
        source_place, target_place = (np.cumsum(own) - 1 for own in used)
        product = values[used[0]] @ bars[used[1]].T
        return product[source_place[sources], target_place[targets]]
    step = max(_GATHERED // values.shape[1], 1)
    parts = (slice(start, start + step) for start in range(0, len(sources), step))
    return np.concatenate(
        [np.vecdot(values[sources[p]], bars[targets[p]]) for p in parts]
    )
