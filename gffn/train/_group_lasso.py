"""A penalty that switches off whole edges or nodes."""

from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from ..network import Network, require_network
from ..parameters import jit_per_structure, weight_entries
from ._precision import widened


def group_lasso(
    net: Network, by: Literal["edge", "node", "source"] = "edge"
) -> Float[Array, ""]:
    """The sum over groups of trainable weights of `sqrt(size) * norm` (Yuan and Lin 2006).

    A group has the weights of one `"edge"`, of all edges into a `"node"`, or of all edges
    that leave a `"source"`, which may be an input. These are the weights that
    `net.edges()` shows. A tied one counts once, and a group of zeros has gradient 0.

    >>> import gffn
    >>> net = gffn.from_edges([("a", "y", 3.0), ("b", "y", -4.0)], key=jax.random.key(0))
    >>> float(group_lasso(net)), round(float(group_lasso(net, "node")) / 2**0.5, 4)
    (7.0, 5.0)
    """
    require_network(net)
    if by not in ("edge", "node", "source"):
        raise ValueError(f'`by` must be "edge", "node" or "source", but got {by!r}.')
    return _group_lasso(net, by)


def _sum_of_norms(net: Network, by: str) -> Float[Array, ""]:
    structure, sources = net.structure, net.graph.sources
    positions, edges = weight_entries(structure.blueprint)
    of_edge = {
        "edge": edges,
        "node": sources.owners[edges],
        "source": sources.values[edges],
    }
    group = np.full(structure.blueprint.n_params(), -1, np.int32)
    group[positions] = of_edge[by]
    sizes = np.bincount(group[structure.flat_positions] + 1, minlength=1)[1:]
    if not sizes.any():
        raise ValueError(
            "Group lasso needs edges with trainable weights, and finds none."
        )
    params, squares = widened(net.params), 0
    for leaf in structure.trainable:
        # The sum leaves out what is in group -1.
        if ((own := group[structure.positions_of(leaf)]) >= 0).any():
            squares += jax.ops.segment_sum(params[leaf.name] ** 2, own, len(sizes))
    squares = jnp.asarray(squares)
    # The root's slope at 0 is infinite, and would meet a factor of 0.
    is_zero = squares == 0
    norms = jnp.where(is_zero, 0, jnp.sqrt(jnp.where(is_zero, 1, squares)))
    return (norms * np.sqrt(sizes).astype(norms.dtype)).sum()


_group_lasso = jit_per_structure(_sum_of_norms, static_argnums=1)
