"""What gffn's own code sees of a network: a structure, and the leaves that it lays out."""

from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, PRNGKeyArray

from ..compiler import Blueprint
from ..drafts import Draft
from ..graph import Graph, Indices, Ragged
from ..intake import as_dtype
from ..neurons import AbstractNetwork, evolve
from ..parameters import FROZEN, Expanded, Leaf, Structure, join, on_device, put, take
from ._inference import Inference


class AbstractPacked(AbstractNetwork):
    """Converts between a network's leaves and the other forms of its parameters."""

    params: eqx.AbstractVar[dict[str, Array]]
    structure: eqx.AbstractVar[Structure]

    @classmethod
    def of_fields(
        cls, structure: Structure, params: dict, frozen: dict, inference: Any
    ) -> Self:
        net = object.__new__(cls)
        vars(net).update(
            params=params, frozen=frozen, inference=inference, structure=structure
        )
        return net

    @classmethod
    def _of_columns(cls, structure: Structure, columns: list[Any]) -> Self:
        return cls.of_fields(structure, *structure.store(columns), Inference())

    @classmethod
    def of_draft(
        cls, draft: Draft, dtype: DTypeLike | None, key: PRNGKeyArray | None
    ) -> Self:
        return cls._of_columns(*draft.complete(dtype, key))

    @classmethod
    def of_expanded(cls, net: Expanded) -> Self:
        return cls._of_columns(net.structure, net.structure.to_columns(net.values))

    def successor(self, net: Draft | Expanded, key: PRNGKeyArray | None = None) -> Self:
        """What an edit has made of this network, with its dtype and its mode."""
        is_draft = isinstance(net, Draft)
        new = self.of_draft(net, self.dtype, key) if is_draft else self.of_expanded(net)
        return evolve(new, inference=self.inference)

    def dropout_rates(self) -> np.ndarray:
        rates = self.structure.circuit.dropout
        return np.zeros_like(rates) if self.inference else rates

    @property
    def dtype(self) -> np.dtype:
        """That of the parameters."""
        leaves = jax.tree.leaves((self.params, self.frozen))
        return np.dtype(jnp.result_type(*leaves)) if leaves else as_dtype(None)

    def _array(self, leaf: Leaf) -> Any:
        array = (self.frozen if leaf.leaf_group == FROZEN else self.params)[leaf.name]
        if getattr(array, "shape", None) != (leaf.size,):
            raise ValueError(
                f"The leaf {leaf.name!r} must have shape {(leaf.size,)}, but is "
                f"{eqx.tree_pformat(array)}. Rejoin a partitioned network with "
                "`eqx.combine`, and use an ensemble under `jax.vmap`."
            )
        return array

    def _columns(self) -> list[Any]:
        return self.structure.columns(self._array, self.dtype)

    def expanded(self) -> Expanded:
        structure = self.structure
        return Expanded(structure, structure.to_full(self._columns(), self.dtype))

    def _read(self, positions: Indices) -> Any:
        return self.structure.read(self._array, positions, self.dtype)

    def _written(self, draft: Draft) -> Self:
        """The same structure, with the values that a draft of it gives."""
        positions, values = join(draft.positions, int), join(draft.values, self.dtype)
        params, frozen = dict(self.params), dict(self.frozen)
        for leaf, which, entries in self.structure.locate(positions):
            array = put(self._array(leaf), entries, take(values, which))
            (frozen if leaf.leaf_group == FROZEN else params)[leaf.name] = on_device(
                array
            )
        return evolve(self, params=params, frozen=frozen)

    def _neuron(self, vertex: int, values: Any) -> Any:
        """The neuron of a vertex, carrying `values`, its part of the full vector."""
        blueprint = self.structure.blueprint
        kind, values = (
            blueprint.kind_at(vertex),
            values[: blueprint.neuron_params[vertex]],
        )
        if not isinstance(kind, Blueprint):
            return kind.neuron(values, int(blueprint.fan_in[vertex]), on_device)
        return self.successor(Expanded(self.structure.nested(vertex, kind), values))

    def _node(self, vertex: int, values: Any) -> Any:
        """Likewise, but a normalised node is a network of that one node."""
        blueprint, graph = self.structure.blueprint, self.structure.blueprint.graph
        if vertex not in blueprint.norms:
            return self._neuron(vertex, values)
        sources = graph.sources[vertex]
        count, names = len(sources), graph.named(np.append(sources, vertex))
        reads = Ragged.of_lengths([0] * count + [count], np.arange(count))
        alone = Blueprint(
            Graph(names, count, reads, np.array([count])),
            tuple(map(blueprint.shape_at, sources.tolist())),
            (blueprint.kind_at(vertex),),
            np.zeros(1, np.int64),
            np.zeros(count + 1),
            frozendict({count: blueprint.norms[vertex]}),
        )
        return self.successor(Expanded(Structure(alone), values))
