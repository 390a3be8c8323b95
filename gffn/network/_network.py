"""`Network`: the Equinox module that users hold."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, Self

import equinox as eqx
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Float, PRNGKeyArray, Shaped
lazy import pandas as pd

from ..drafts import (
    add,
    declare,
    prune,
    refill,
    remove,
    rewire,
    with_batch_norm,
    with_dropout,
    with_outputs,
)
from ..graph import Graph, Name, Names, as_name
from ..intake import as_edge_list, as_floats
from ..neurons import Norm, Shape, evolve
from ..parameters import (
    FROZEN,
    Structure,
    join,
    leaf_mask,
    node_entries,
    node_vertex,
    on_device,
    regroup,
    select,
    take,
    tie_edges,
    tie_nodes,
)
from ._chunks import outputs_at
from ._data import read_inputs
from ._evaluate import values_at
from ._inference import InferenceField
from ._on_batch import on_batch
from ._packed import AbstractPacked
from ._parse import as_neighbours, as_neuron, as_shape, parse
from ._summary import edge_table, headline, summary
from ._values import NodeValues
lazy from ..viz import html  # The display hook is the one import that points up.


class Network(AbstractPacked):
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

    >>> import gffn, jax, jax.numpy as jnp
    >>> net = Network(
    ...     inputs={"x": 2},
    ...     nodes={
    ...         "hidden": (gffn.Perceptron(8, "tanh"), ["x"]),
    ...         "y": (gffn.Perceptron(1, "identity"), ["hidden", "x"]),
    ...     },
    ...     key=jax.random.key(0),
    ... )
    >>> net(jnp.ones((5, 2))).shape
    (5, 1)
    """

    params: dict[str, Array]
    frozen: dict[str, Array]
    structure: Structure = eqx.field(static=True, repr=False)
    inference: Any = InferenceField()
    """True once `eqx.nn.inference_mode` has turned dropout off. It is not a leaf."""

    def __init__(
        self,
        inputs: Mapping[Any, int | Sequence[int]],
        nodes: Mapping[Any, tuple[Any, Sequence[Any]]],
        outputs: Names | None = None,
        dtype: DTypeLike | None = None,
        *,
        key: PRNGKeyArray | None = None,
    ):
        draft = declare(parse(inputs, nodes, outputs))
        self.structure, columns = draft.complete(dtype, key)
        self.params, self.frozen = self.structure.store(columns)
        self.inference = False

    # Evaluation

    def __call__(
        self, x: Any, *, key: PRNGKeyArray | None = None
    ) -> Float[Array, "*batch outputs"]:
        """Evaluates the network. It is jitted, and `jax.vmap(net)` is as fast.

        **Arguments:**

        - `x`: an array of shape `[..., inputs]`, with the inputs flattened and joined
          in order; or a dict or a table, which is matched by name. A large array of
          small integers, a memory map or a sparse matrix is converted in chunks.
        - `key`: turns dropout on, unless the network is in `eqx.nn.inference_mode`.

        **Returns:** the outputs, flattened and joined in order, as `[..., outputs]`.
        """
        return outputs_at(self, x, key)

    def on_batch(
        self, xs: Any, key: PRNGKeyArray | None = None
    ) -> tuple[Float[Array, "*batch outputs"], Self]:
        """A training call, in which normalised nodes use the statistics of `xs`.

        **Returns:** the outputs, and the network with its running statistics moved.
        """
        return on_batch(self, xs, key)

    def node_outputs(self, x: Any, *, key: PRNGKeyArray | None = None) -> NodeValues:
        """The value of every input and node, by name, each as `[..., *shape]`."""
        blueprint = self.structure.blueprint
        x, rows = read_inputs(blueprint, x)
        return NodeValues(values_at(self, x, key, "nodes"), blueprint, examples=rows)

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

    def shape(self, name: Name) -> Shape:
        """The shape of an input, or of a node's output."""
        return self.structure.blueprint.shape_at(self.graph.index(name))

    def summary(self, platform: str | None = None) -> str:
        """The network's size and its plan for `"cpu"`, `"gpu"`, `"tpu"` or this machine.

        The CPU's plan is that for 16 or more examples.
        """
        return summary(self.structure, platform)

    def __repr__(self) -> str:
        return f"Network({headline(self.structure)})"

    def _repr_html_(self) -> str:
        return html(self)

    def edges(self) -> pd.DataFrame:
        """A table of `source`, `target` and `weight`, each node's edges in their order.

        An edge between vector nodes has the norm of its weights, and an edge into a
        neuron without weights has NaN.
        """
        return edge_table(self.expanded())

    # Parameters

    def neuron(self, name: Name) -> Any:
        """The node's neuron, carrying its parameters."""
        vertex = node_vertex(self.graph, name)
        own = node_entries(self.structure.blueprint, np.array([vertex]))
        return self._neuron(vertex, self._read(own))

    def unpack(self) -> dict[Name, tuple[Any, list[Name]]]:
        """The `nodes` argument again, with every neuron carrying its parameters.

        It does not hold this network's ties, frozen state or dropout. A normalised node
        comes as a network of that one node.
        """
        graph, values = self.graph, self.expanded().values
        starts = self.structure.blueprint.param_starts
        return {
            name: (
                self._node(vertex, values[starts[vertex] : starts[vertex + 1]]),
                [*graph.named(graph.sources[vertex])],
            )
            for vertex, name in enumerate(graph.nodes, graph.n_inputs)
        }

    def flat_params(self) -> Float[Array, " w"]:
        """The paper's w: the trainable parameters, node by node, tied ones once."""
        leaves = join([*map(self._array, self.structure.trainable)], self.dtype)
        return on_device(take(leaves, self.structure.flat_order))

    def with_flat_params(self, w: Shaped[Array | np.ndarray, " w"]) -> Self:
        """The network whose `flat_params()` is `w`."""
        count, places = len(self.structure.flat_positions), self.structure.flat_places
        w = as_floats(w, "`w`", self.dtype)
        if w.shape != (count,):
            raise ValueError(
                f"The network has {count:,} trainable parameters, but got an array of "
                f"shape {w.shape}."
            )
        params = {name: on_device(take(w, own)) for name, own in places.items()}
        return evolve(self, params=params)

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
        chosen = select(self.structure.blueprint, nodes, None, fields)
        params, frozen = leaf_mask(self.structure, chosen, trainable)
        return evolve(self, params=params, frozen=frozen)

    def separate(self, nodes: Names) -> Self:
        """Gives the nodes' parameters leaves of their own, so that `mask` can pick them."""
        return self._regrouped(self.structure.leaf_groups().max(initial=0) + 1, nodes)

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
        return self._regrouped(FROZEN, nodes, edges, fields)

    def unfreeze(
        self,
        nodes: Names | None = None,
        *,
        edges: Any = None,
        fields: str | Iterable[str] | None = None,
    ) -> Self:
        """Undoes `freeze`; with no arguments, for all parameters."""
        return self._regrouped(0, nodes, edges, fields)

    def _regrouped(
        self, leaf_group: int, nodes: Any, edges: Any = None, fields: Any = None
    ) -> Self:
        chosen = select(self.structure.blueprint, nodes, edges, fields)
        return self.successor(regroup(self.expanded(), chosen, leaf_group))

    def tie(self, *groups: Iterable[Name]) -> Self:
        """Makes the nodes of each group use one set of parameters: its first node's."""
        return self.successor(tie_nodes(self.expanded(), groups))

    def tie_edges(self, *groups: Any) -> Self:
        """Makes the edges of each group use one set of parameters: its first edge's."""
        return self.successor(tie_edges(self.expanded(), groups))

    def with_dropout(self, rates: float | Mapping[Any, float]) -> Self:
        """Sets one rate for all hidden nodes, or rates for named nodes and inputs.

        Given a key, each unit is then zeroed at its rate and scaled up otherwise.
        """
        return evolve(self, structure=with_dropout(self.structure, rates))

    def with_batch_norm(
        self,
        nodes: Names | None = None,
        position: Literal["after", "before"] = "after",
        momentum: float = 0.1,
        eps: float = 1e-5,
    ) -> Self:
        """Normalises each unit of the nodes, or of all hidden ones, as `BatchNorm1d` does.

        `position` is relative to the transfer function. Each unit gains a scale and a
        shift, which train, and a running mean and variance, which `on_batch` moves.
        """
        if momentum is None:
            raise ValueError("`momentum` must be a number from 0 to 1, but got None.")
        norm = Norm(position, momentum, eps)
        return self.successor(with_batch_norm(self.expanded(), nodes, norm))

    # Edits. Each keeps every surviving parameter, with its ties and frozen state.

    def with_neuron(
        self, name: Name, neuron: Any, *, key: PRNGKeyArray | None = None
    ) -> Self:
        """Replaces a node's neuron. One of the same kind stays tied or frozen."""
        graph, new = self.graph, as_neuron(name, neuron)
        if values := refill(self.structure.blueprint, node_vertex(graph, name), new):
            return self._written(values)
        origin = np.arange(len(graph.names))
        draft = rewire(self.expanded(), graph, origin, neurons={name: new})
        return self.successor(draft, key)

    def add_node(
        self,
        name: Name,
        neuron: Any,
        predecessors: Sequence[Name],
        successors: Sequence[Name] = (),
        *,
        key: PRNGKeyArray | None = None,
    ) -> Self:
        """Adds a node, but not as an output. Its edges into sums start at weight 0."""
        name = as_name(name)
        edges = [(source, name) for source in as_neighbours(name, predecessors)]
        edges += [(name, target) for target in as_neighbours(name, successors)]
        neurons = {name: as_neuron(name, neuron)}
        return self.successor(
            add(self.expanded(), {}, neurons, as_edge_list(edges)), key
        )

    def add_input(
        self,
        name: Name,
        size: int | Sequence[int] = 1,
        successors: Sequence[Name] = (),
        *,
        key: PRNGKeyArray | None = None,
    ) -> Self:
        """Adds an input, placed last. Its edges into sums start at weight 0."""
        shapes = {as_name(name): as_shape(name, size)}
        edges = as_edge_list(
            [(name, target) for target in as_neighbours(name, successors)]
        )
        return self.successor(add(self.expanded(), shapes, {}, edges), key)

    def add_edges(self, edges: Any, *, key: PRNGKeyArray | None = None) -> Self:
        """Adds edges, given as for `from_edges`, each last among its target's.

        Unless it is given, the weight of an edge into a sum is 0, which leaves the
        function unchanged. Other new parameters are drawn with `key`.
        """
        return self.successor(add(self.expanded(), {}, {}, as_edge_list(edges)), key)

    def remove_nodes(self, names: Names) -> Self:
        """Removes nodes or inputs with their edges."""
        return self.successor(remove(self.expanded(), names, []))

    def remove_edges(self, edges: Any) -> Self:
        """Removes edges. A node that loses all its predecessors becomes a constant."""
        return self.successor(remove(self.expanded(), [], edges))

    def prune(
        self, below: float | None = None, *, fraction: float | None = None
    ) -> Self:
        """Removes the edges whose effect is `below` a size, or the weakest `fraction`.

        An edge's effect is the most that it adds to a unit's sum for an input between -1
        and 1, or in a spline's span: for a perceptron, its largest weight. Edges stay if
        they have no weight, or if a zero would still count, as in a mean or a product. A
        `fraction` spares the strongest path to each output.

        `net.subnetwork(net.outputs)` then drops the nodes that reach no output.
        """
        return self.successor(prune(self.expanded(), below, fraction))

    def with_outputs(self, names: Names) -> Self:
        """The same graph with other outputs."""
        return self.successor(with_outputs(self.expanded(), names, trim=False))

    def subnetwork(self, outputs: Names) -> Self:
        """These nodes as outputs, with only the nodes that feed them. All inputs stay."""
        return self.successor(with_outputs(self.expanded(), outputs, trim=True))
