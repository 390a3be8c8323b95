"""`Network`: the Equinox module that users hold."""

import math
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.random as jr
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Float, PRNGKeyArray

from ..compiler import Blueprint
from ..engine import Point, evaluate, route
from ..graph import Graph, Name, Ragged, as_name, listing
from ..neurons import AbstractNeuron, AutodiffNeuron, Shape, evolve
from . import _edits, _sharing
from ._arrays import host, on_device, put
from ._data import as_inputs
from ._declare import Declaration, Draft, Neuron, as_dtype, as_shape, declare
from ._edge_lists import as_edge_list
from ._parameters import node_vertices, select, weight_entries
from ._rewire import rewire
from ._structure import FROZEN, Expanded, Structure
from ._summary import headline, summary
from ._values import NodeValues

if TYPE_CHECKING:
    import pandas as pd

Names = Name | Iterable[Name]


class Network(eqx.Module):
    """An acyclic graph of neurons, as an Equinox module.

    Its leaves are a few flat arrays, one for each field of each kind of neuron.
    `jax.jvp` runs the direct method on it, and `jax.grad` back-propagation.

    **Arguments:**

    - `inputs`: each input's name, with its size or shape.
    - `nodes`: each node's name, with its neuron and its ordered predecessors. The
      nodes may come in any order. A neuron may be another `Network`.
    - `outputs`: the names of the outputs; by default the nodes without successors.
    - `dtype`: that of the parameters; `None` follows JAX's x64 setting.
    - `key`: needed if some neuron has empty parameters.

    >>> import gffn
    >>> net = Network(
    ...     inputs={"x": 2},
    ...     nodes={
    ...         "hidden": (gffn.Perceptron(8, "tanh"), ["x"]),
    ...         "y": (gffn.Perceptron(1, "identity"), ["hidden", "x"]),
    ...     },
    ...     key=jr.key(0),
    ... )
    >>> net(jnp.ones((5, 2))).shape
    (5, 1)
    """

    params: dict[str, Array]
    frozen: dict[str, Array]
    structure: Structure = eqx.field(static=True)

    def __init__(
        self,
        inputs: Mapping[Any, int | Sequence[int]],
        nodes: Mapping[Any, tuple[Any, Sequence[Any]]],
        outputs: Names | None = None,
        dtype: DTypeLike | None = None,
        *,
        key: PRNGKeyArray | None = None,
    ):
        draft = declare(_declaration(inputs, nodes, outputs))
        self.structure, columns = draft.complete(dtype, key)
        self.params, self.frozen = self.structure.store(columns)

    @classmethod
    def _of_columns(cls, structure: Structure, columns: list[Any]) -> Self:
        params, frozen = structure.store(columns)
        net = object.__new__(cls)
        vars(net).update(params=params, frozen=frozen, structure=structure)
        return net

    @classmethod
    def of_draft(cls, draft: Draft, dtype: DTypeLike | None, key: Any) -> Self:
        return cls._of_columns(*draft.complete(dtype, key))

    @classmethod
    def of_expanded(cls, net: Expanded) -> Self:
        return cls._of_columns(net.structure, net.structure.to_columns(net.values))

    def columns(self) -> list[Any]:
        for leaf in jax.tree.leaves((self.params, self.frozen), lambda x: x is None):
            if leaf is None or jnp.ndim(leaf) != 1:
                raise ValueError(
                    "This network's arrays are missing or stacked. Rejoin a partitioned "
                    "network with `eqx.combine`, and call an ensemble under `jax.vmap`."
                )
        return self.structure.columns(self.params, self.frozen)

    def expanded(self) -> Expanded:
        return Expanded(
            self.structure, self.structure.to_full(self.columns(), self.dtype)
        )

    # Evaluation

    def __call__(
        self, x: Any, *, key: PRNGKeyArray | None = None
    ) -> Float[Array, "*batch outputs"]:
        """Evaluates the network. It is jitted, and `jax.vmap(net)` is as fast.

        **Arguments:**

        - `x`: an array of shape `[..., inputs]`, with the inputs flattened and joined
          in order; or a dict or DataFrame, which is matched by name.
        - `key`: turns dropout on.

        **Returns:** the outputs, flattened and joined in order, as `[..., outputs]`.
        """
        return _evaluate(self, as_inputs(self.structure.blueprint, x), key, False)

    def node_outputs(self, x: Any, *, key: PRNGKeyArray | None = None) -> NodeValues:
        """The value of every input and node, by name, each as `[..., *shape]`."""
        blueprint = self.structure.blueprint
        return NodeValues(
            _evaluate(self, as_inputs(blueprint, x), key, True), blueprint
        )

    # Description

    @property
    def graph(self) -> Graph:
        """The named graph, with its layers, ancestors and descendants."""
        return self.structure.blueprint.graph

    @property
    def inputs(self) -> tuple[Name, ...]:
        """The names of the inputs, in order."""
        return self.graph.inputs

    @property
    def nodes(self) -> tuple[Name, ...]:
        """The names of the neurons, in the order of the flat vector."""
        return self.graph.nodes

    @property
    def outputs(self) -> tuple[Name, ...]:
        """The names of the outputs, in order."""
        return self.graph.outputs

    @property
    def in_size(self) -> int:
        """The length of the last axis of `x`."""
        return self.structure.blueprint.input_size

    @property
    def out_size(self) -> int:
        """The length of the last axis of the result."""
        return self.structure.blueprint.size

    @property
    def dtype(self) -> np.dtype:
        """That of the parameters."""
        leaves = jax.tree.leaves((self.params, self.frozen))
        return np.dtype(jnp.result_type(*leaves)) if leaves else as_dtype(None)

    def shape(self, name: Name) -> Shape:
        """The shape of an input, or of a node's output."""
        return self.structure.blueprint.shape_at(self.graph.index(name))

    def summary(self, platform: str | None = None) -> str:
        """The network's size and its plan for `"cpu"`, `"gpu"`, `"tpu"` or this machine."""
        return summary(self.structure, platform)

    def __repr__(self) -> str:
        return f"Network({headline(self.structure)})"

    def _repr_html_(self) -> str:
        from ..viz import html  # The display hook is the one import that points up.

        return html(self)

    def edges(self) -> "pd.DataFrame":
        """A table of `source`, `target` and `weight`, each node's edges in their order.

        An edge between vector nodes has the norm of its weights, and an edge into a
        neuron without weights has NaN.
        """
        import pandas as pd

        sources, names = self.graph.sources, np.array(self.graph.names, object)
        positions, edge = weight_entries(self.structure.blueprint)
        values, count = (
            self.expanded().values[positions].astype(float),
            len(sources.values),
        )
        uses = np.bincount(edge, minlength=count)
        norm = np.sqrt(np.bincount(edge, values**2, count))
        weight = np.select(
            [uses == 1, uses > 1], [np.bincount(edge, values, count), norm], np.nan
        )
        ends = {"source": names[sources.values], "target": names[sources.owners]}
        return pd.DataFrame({**ends, "weight": weight})

    # Parameters

    def neuron(self, name: Name) -> Any:
        """The node's neuron, carrying its parameters."""
        (vertex,) = node_vertices(self.graph, name)
        return _neuron(self.expanded(), vertex)

    def unpack(self) -> dict[Name, tuple[Any, list[Name]]]:
        """The `nodes` argument again, with every neuron carrying its parameters."""
        net, graph = self.expanded(), self.graph
        return {
            name: (_neuron(net, vertex), [*graph.named(graph.sources[vertex])])
            for vertex, name in enumerate(graph.nodes, graph.n_inputs)
        }

    def flat_params(self) -> Float[Array, " w"]:
        """The paper's w: the trainable parameters, node by node, tied ones once."""
        values = self.expanded().values
        return on_device(
            values if self.structure.is_plain else values[self.structure.flat_positions]
        )

    def with_flat_params(self, w: Float[Array | np.ndarray, " w"]) -> Self:
        """The network whose `flat_params()` is `w`."""
        positions = self.structure.flat_positions
        if np.shape(w) != positions.shape:
            raise ValueError(
                f"The network has {len(positions):,} trainable parameters, but got an "
                f"array of shape {np.shape(w)}."
            )
        w, places = host(w).astype(self.dtype), self.structure.flat_places
        return evolve(
            self, params={name: on_device(w[own]) for name, own in places.items()}
        )

    def mask(
        self,
        nodes: Names | None = None,
        *,
        fields: str | Iterable[str] | None = None,
        trainable: bool | None = True,
    ) -> Self:
        """A network of booleans, for `eqx.partition` and `optax.masked`.

        A leaf is `True` if it meets all three conditions; `None` sets none. Nodes need
        leaves of their own to be told apart, which `separate` gives them.
        """
        structure = self.structure
        chosen = select(structure.blueprint, nodes, None, fields)
        chosen = put(np.zeros_like(chosen), structure.owners()[chosen], True)
        params, frozen = {}, {}
        for leaf in structure.leaves:
            own, is_frozen = chosen[structure.positions_of(leaf)], leaf.shelf == FROZEN
            own = own & (trainable != is_frozen)
            if own.any() != own.all() and len(own):
                raise ValueError(
                    f"The leaf {leaf.name!r} holds other nodes' parameters too. First "
                    "give these nodes leaves of their own: `net = net.separate(nodes)`."
                )
            (frozen if is_frozen else params)[leaf.name] = bool(own.any())
        return evolve(self, params=params, frozen=frozen)

    def separate(self, nodes: Names) -> Self:
        """Gives the nodes' parameters leaves of their own, so that `mask` can pick them."""
        return self._reshelved(
            max(self.structure.shelves().max(initial=0), 0) + 1, nodes
        )

    def freeze(
        self,
        nodes: Names | None = None,
        *,
        edges: Any = None,
        fields: str | Iterable[str] | None = None,
    ) -> Self:
        """Freezes the parameters of the nodes and edges, or of all, in the given fields.

        They move to `frozen`, get no gradient and leave the flat vector.
        """
        return self._reshelved(FROZEN, nodes, edges, fields)

    def unfreeze(
        self,
        nodes: Names | None = None,
        *,
        edges: Any = None,
        fields: str | Iterable[str] | None = None,
    ) -> Self:
        """Undoes `freeze`; with no arguments, for all parameters."""
        return self._reshelved(0, nodes, edges, fields)

    def _reshelved(
        self, shelf: int, nodes: Any, edges: Any = None, fields: Any = None
    ) -> Self:
        chosen = select(self.structure.blueprint, nodes, edges, fields)
        return self.of_expanded(_sharing.reshelve(self.expanded(), chosen, shelf))

    def tie(self, *groups: Iterable[Name]) -> Self:
        """Makes the nodes of each group use one set of parameters: its first node's."""
        if any(isinstance(group, str | int) for group in groups):
            raise TypeError('`tie` takes lists of nodes, as in `net.tie(["a", "b"])`.')
        return self.of_expanded(_sharing.tie_nodes(self.expanded(), groups))

    def tie_edges(self, *groups: Any) -> Self:
        """Makes the edges of each group share one value of each field, such as `weight`."""
        return self.of_expanded(_sharing.tie_edges(self.expanded(), groups))

    def with_dropout(self, rates: float | Mapping[Any, float]) -> Self:
        """Sets one rate for all hidden nodes, or rates for named nodes and inputs.

        Given a key, each unit is then zeroed at its rate and scaled up otherwise.
        """
        structure = _sharing.with_dropout(self.structure, rates)
        return self._of_columns(structure, self.columns())

    # Edits. Each keeps every surviving parameter, with its ties and frozen state.

    def with_neuron(self, name: Name, neuron: Any, *, key: Any = None) -> Self:
        """Replaces a node's neuron. One of the same kind stays tied or frozen."""
        node_vertices(self.graph, name)
        neurons = {name: as_neuron(name, neuron)}
        return self._edited(rewire(self.expanded(), self.graph, neurons=neurons), key)

    def add_node(
        self,
        name: Name,
        neuron: Any,
        predecessors: Sequence[Name],
        successors: Sequence[Name] = (),
        *,
        key: Any = None,
    ) -> Self:
        """Adds a node. Its edges into perceptrons start at weight 0."""
        name = as_name(name)
        edges = [(source, name) for source in _names(name, predecessors)]
        edges += [(name, target) for target in _names(name, successors)]
        neurons = {name: as_neuron(name, neuron)}
        return self._edited(
            _edits.add(self.expanded(), {}, neurons, as_edge_list(edges)), key
        )

    def add_input(
        self,
        name: Name,
        size: int | Sequence[int] = 1,
        successors: Sequence[Name] = (),
        *,
        key: Any = None,
    ) -> Self:
        """Adds an input, placed last. Its edges into perceptrons start at weight 0."""
        shapes = {as_name(name): as_shape(name, size)}
        edges = as_edge_list([(name, target) for target in _names(name, successors)])
        return self._edited(_edits.add(self.expanded(), shapes, {}, edges), key)

    def add_edges(self, edges: Any, *, key: Any = None) -> Self:
        """Adds edges, given as for `from_edges`, each last among its target's.

        Unless it is given, the weight of an edge into a sum is 0, which leaves the
        function unchanged. Other new parameters are drawn with `key`.
        """
        return self._edited(
            _edits.add(self.expanded(), {}, {}, as_edge_list(edges)), key
        )

    def remove_nodes(self, names: Names) -> Self:
        """Removes nodes or inputs with their edges."""
        return self._edited(_edits.remove(self.expanded(), names, []))

    def remove_edges(self, edges: Any) -> Self:
        """Removes edges. A node that loses all its predecessors becomes a constant."""
        return self._edited(_edits.remove(self.expanded(), [], edges))

    def prune(
        self, below: float | None = None, *, fraction: float | None = None
    ) -> Self:
        """Removes edges whose weights are all `below` a magnitude, or the weakest `fraction`.

        `net.subnetwork(net.outputs)` then drops the nodes that reach no output.
        """
        return self._edited(_edits.prune(self.expanded(), below, fraction))

    def with_outputs(self, names: Names) -> Self:
        """The same graph with other outputs."""
        return self._edited(_edits.with_outputs(self.expanded(), names, trim=False))

    def subnetwork(self, outputs: Names) -> Self:
        """These nodes as outputs, with only the nodes that feed them. All inputs stay."""
        return self._edited(_edits.with_outputs(self.expanded(), outputs, trim=True))

    def _edited(self, draft: Draft, key: Any = None) -> Self:
        return self.of_draft(draft, self.dtype, key)


def as_neuron(name: Name, neuron: Any) -> Neuron:
    if isinstance(neuron, Network):
        return neuron.expanded()
    if isinstance(neuron, AbstractNeuron):
        return neuron
    if isinstance(neuron, eqx.Module) and callable(neuron):
        return AutodiffNeuron(neuron)
    raise TypeError(
        f"Node {name!r} needs a neuron, such as `gffn.Perceptron(4)`, but got "
        f"{neuron!r}. Wrap a function in `gffn.AutodiffNeuron`."
    )


def _names(node: Name, names: Any) -> list[Name]:
    if isinstance(names, str | set | frozenset) or not isinstance(names, Iterable):
        raise TypeError(f"Node {node!r} needs a list of names, but got {names!r}.")
    return [*names]


def _declaration(inputs: Any, nodes: Any, outputs: Names | None) -> Declaration:
    if not isinstance(inputs, Mapping) or not isinstance(nodes, Mapping):
        raise TypeError(
            "`inputs` and `nodes` must be dicts, as in "
            '`Network({"x": 2}, {"y": (Perceptron(1), ["x"])}, key=key)`.'
        )
    names = tuple(map(as_name, [*inputs, *nodes]))
    number = {name: vertex for vertex, name in enumerate(names)}
    neurons: dict[int, Neuron] = {}
    ids, lengths, sources = [], [0] * len(inputs), []
    for name, entry in nodes.items():
        if not isinstance(entry, tuple | list) or len(entry) != 2:
            raise TypeError(
                f"Node {name!r} must be a pair (neuron, predecessors), but got {entry!r}."
            )
        if id(entry[0]) not in neurons:
            neurons[id(entry[0])] = as_neuron(name, entry[0])
        own = _names(name, entry[1])
        if unknown := [source for source in own if source not in number]:
            raise ValueError(
                f"Node {name!r} reads {listing(unknown)}, but no input or node has such a name."
            )
        ids.append(id(entry[0]))
        lengths.append(len(own))
        sources += map(number.__getitem__, own)
    place = {identity: index for index, identity in enumerate(neurons)}
    return Declaration(
        Graph.of(names, len(inputs), Ragged.of_lengths(lengths, sources), outputs),
        tuple(as_shape(name, size) for name, size in inputs.items()),
        [*neurons.values()],
        np.array([place[identity] for identity in ids], int),
    )


def _neuron(net: Expanded, vertex: int) -> Any:
    structure = net.structure
    blueprint = structure.blueprint
    own, kind = (
        slice(*blueprint.param_starts[vertex : vertex + 2]),
        blueprint.kind_at(vertex),
    )
    if not isinstance(kind, Blueprint):
        return kind.neuron(net.values[own], int(blueprint.fan_in[vertex]), on_device)
    inner = Structure(kind)
    if not structure.is_plain:
        inner = Structure.of(kind, structure.owners()[own], structure.shelves()[own])
    return Network.of_expanded(Expanded(inner, net.values[own]))


def point_of(
    net: Network, x: Array, key: PRNGKeyArray | None = None
) -> tuple[Point, Any]:
    """The engine's operands for `x` of shape `[..., inputs]`, and the result's dtype."""
    if jnp.iscomplexobj(x):
        raise TypeError("The network takes real numbers, but got complex ones.")
    has_params = bool(net.params or net.frozen)
    x_dtype = x.dtype if jnp.issubdtype(x.dtype, jnp.floating) else None
    weak = jax.typeof(x).weak_type or x_dtype is None
    dtype = (
        net.dtype
        if weak
        else jnp.promote_types(net.dtype if has_params else x.dtype, x.dtype)
    )
    # Half precision is for storage; sums and deep chains need float32.
    working = jnp.promote_types(dtype, jnp.float32)
    net = evolve(net, frozen=jax.lax.stop_gradient(net.frozen))
    columns = [jnp.asarray(column).astype(working) for column in net.columns()]
    x = x.reshape(math.prod(x.shape[:-1]), x.shape[-1]).astype(working)
    rates = net.structure.circuit.dropout
    if key is None or not rates.any():
        return Point(columns, x, None), dtype
    keep = np.append(1 - rates, 1).astype(working)[None]
    scale = jr.bernoulli(key, keep, (len(x), keep.size)).astype(working) / keep
    return Point(columns, x * scale[:, : x.shape[1]], scale), dtype


@partial(jax.jit, static_argnums=3)
@jax.named_scope("gffn.Network")
def _evaluate(
    net: Network, x: Array, key: PRNGKeyArray | None, everything: bool
) -> Array:
    blueprint = net.structure.blueprint
    point, dtype = point_of(net, x, key)
    y = evaluate(
        route(blueprint, net.structure.circuit.ports.values if everything else None),
        point,
    )
    return y.reshape(*x.shape[:-1], y.shape[-1]).astype(dtype)
