"""The paper's cost model, for a network."""

from dataclasses import dataclass

import numpy as np

from ..compiler import Family, Kind
from ..graph import count_operations
from ..network import Network, require_network
from ..neurons import has_slope
from ..parameters import FROZEN


@dataclass(frozen=True, repr=False)
class Cost:
    """Additions and multiplications for the Jacobian in the parameters, per example."""

    direct: int
    backprop: int

    def __repr__(self) -> str:
        least = min(self.direct, self.backprop)
        rows = [("method", "operations", "ratio")] + [
            (name, f"{count:,}", f"{count / least:.2f}" if least else "-")
            for name, count in vars(self).items()
        ]
        width = max(len(row[1]) for row in rows)
        return "\n".join(f"{a:<8}  {b:>{width}}  {c:>7}" for a, b, c in rows)


def cost(
    net: Network, output_dim: int | None = None, *, structured: bool = False
) -> Cost:
    """The exact operation counts of the direct method and of back-propagation.

    These are Theorems 6 and 7, or with an output function Corollary 1 and Theorem 8.
    Named inputs are not nodes, and a nested network is one node. Nodes that reach no
    output and frozen parameters cost nothing. A tied parameter is counted at each of
    its nodes, with one addition per row for each copy.

    **Arguments:**

    - `output_dim`: the size of the output function's value, if there is one.
    - `structured`: uses the fact that each parameter of an edge-wise neuron affects one
      unit, and skips zero blocks in the product with the output function's Jacobian.

    >>> import gffn, jax
    >>> cost(gffn.mlp([1, 16, 1, 64], key=jax.random.key(0)))
    method    operations    ratio
    direct         4,128     1.00
    backprop      65,600    15.89
    """
    require_network(net)
    if output_dim is not None and not (output_dim == int(output_dim) >= 1):
        raise ValueError(
            f"`output_dim` must be a positive integer, but got {output_dim}."
        )
    structure, blueprint = net.structure, net.structure.blueprint
    n_params, copies = blueprint.node_params, 0
    if not structure.is_plain:
        trainable = structure.leaf_groups() != FROZEN
        n_params = np.diff(np.append(0, np.cumsum(trainable))[blueprint.param_starts])
        copies = int(trainable.sum()) - len(structure.flat_positions)
    sparse = np.zeros(len(n_params), bool)
    for kind, vertices in blueprint.by_kind():
        if isinstance(kind, Kind) and isinstance(kind.body, Family):
            sparse[vertices] = has_slope(kind.transfer.build())
    output_dim = output_dim and int(output_dim)
    counts = count_operations(
        blueprint.graph,
        blueprint.sizes,
        n_params,
        sparse if structured else None,
        output_dim,
    )
    return Cost(*(count + copies * (output_dim or net.out_size) for count in counts))
