"""A roster from one table of all members' edges, with no loop over the members."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

import jax.random as jr
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import PRNGKeyArray
lazy import pandas as pd

from ..builders import HIDDEN, OUTPUT, from_edges
from ..compiler import Circuit, Kind, Skeleton
from ..compiler.members import Union
from ..drafts import classified, initial_columns
from ..graph import Indices, Name, Ragged, check_ordered, distinct, listing, several
from ..intake import EdgeList, as_dtype, as_edge_list, as_pandas, as_title, is_table
from ..network import Network, as_shape
from ..neurons import AbstractEdgewiseNeuron
from ..parameters import weight_field
from ._from_networks import from_networks
from ._graphs import Graphs
from ._roster import Leaves, Roster, blaming_member


def _read(table: Any) -> tuple[EdgeList, Ragged, tuple[Hashable, ...]]:
    """The edges, each member's rows, and the members' labels."""
    if not (is_table(table) or isinstance(table, Mapping)):
        raise TypeError(
            "A population's edges come as a table or a dict, with the columns `member`, "
            f"`source` and `target`, but got a {type(table).__name__}."
        )
    frame = as_pandas(table, "The table") if is_table(table) else pd.DataFrame(table)
    titles = [*map(as_title, frame.columns)]
    if titles.count("member") != 1:
        raise ValueError(
            f"The table needs one column `member`, but has {listing([*frame.columns])}."
        )
    if not len(frame):
        raise ValueError("The table is empty.")
    column = frame.iloc[:, titles.index("member")]
    member, labels = pd.factorize(
        column, pd.api.types.is_numeric_dtype(column), size_hint=1
    )
    if len(gaps := frame.index[member < 0]):
        raise ValueError(f"These rows lack a member: {listing([*gaps])}.")
    labels = (*labels.tolist(),)
    try:
        edges = as_edge_list(frame)
    except (TypeError, ValueError) as error:
        # If some member's rows pass, the fault lies in those of another.
        faults = [_fault(rows) for _, rows in frame.groupby(member)]
        if not any(faults) or (all(faults) and len(set(map(str, faults))) == 1):
            raise
        number, fault = next(pair for pair in enumerate(faults) if pair[1])
        with blaming_member(labels[number]):
            raise fault or error from None
    return edges, Ragged.grouped(member, np.arange(len(member)), 0), labels


def _fault(rows: Any) -> Exception | None:
    try:
        as_edge_list(rows)
    except (TypeError, ValueError) as error:
        return error
    return None


def _plain_kind(neuron: Any) -> Kind | None:
    """`None` unless its nodes need nothing but their kind, whatever they read."""
    if not isinstance(neuron, AbstractEdgewiseNeuron):
        return None
    try:
        return _kind_of(Skeleton.of(neuron)[0])
    except TypeError, ValueError:
        return None


@lru_cache(maxsize=256)
def _kind_of(skeleton: Skeleton) -> Kind | None:
    if skeleton.slots:
        return None
    Union.check((found := classified(skeleton.build(), ())).kind)
    return None if found.body else found.kind


@dataclass
class _Table:
    edges: EdgeList
    rows: Ragged
    labels: tuple[Hashable, ...]
    inputs: Any
    outputs: list[Name]
    neurons: tuple[Any, Any]
    """Those for the hidden nodes and for the outputs, or dicts by name."""
    dtype: DTypeLike | None
    key: PRNGKeyArray | None

    def network(self, member: int) -> Network:
        """It raises the errors of `gffn.from_edges`."""
        (names, source, target, weight), own = self.edges, self.rows[member]
        used, ends = distinct(np.stack([source[own], target[own]], 1).ravel().tolist())
        names = tuple(map(names.__getitem__, used))
        edges = EdgeList(
            names, ends[::2], ends[1::2], None if weight is None else weight[own]
        )
        hidden, output = (
            {name: given[name] for name in names if name in given}
            if isinstance(given, Mapping)
            else given
            for given in self.neurons
        )
        key = jr.fold_in(self.key, member) if hasattr(self.key, "dtype") else None  # pyright: ignore
        with blaming_member(self.labels[member]):
            return from_edges(
                edges, self.inputs, self.outputs, hidden, output, self.dtype, key=key
            )

    def refuse(self, members: Indices) -> None:
        if len(members):
            self.network(members.min())

    @cached_property
    def _numbers(self) -> dict[Name, int]:
        return {name: number for number, name in enumerate(self.edges.names)}

    def choices(self) -> tuple[list[Any], Indices]:
        """The two default neurons and those that are named, and each name's place."""
        pairs = zip(self.neurons, (HIDDEN, OUTPUT), strict=True)
        neurons = [plain if isinstance(own, Mapping) else own for own, plain in pairs]
        choice, places, numbers = (
            np.zeros(len(self.edges.names), int),
            {},
            self._numbers,
        )
        choice[[numbers[name] for name in self.outputs if name in numbers]] = 1
        for by_name in (own for own in self.neurons if isinstance(own, Mapping)):
            if unknown := by_name.keys() - (numbers.keys() - set(several(self.inputs))):
                raise ValueError(f"No member has a node named {listing([*unknown])}.")
            for name, neuron in by_name.items():
                if id(neuron) not in places:
                    places[id(neuron)] = len(neurons)
                    neurons.append(neuron)
                choice[numbers[name]] = places[id(neuron)]
        return neurons, choice

    def graphs(self, kinds: list[Kind], choice: Indices) -> tuple[Graphs, Indices]:
        """Also gives the table's row for each of their edges."""
        inputs, numbers, member = several(self.inputs), self._numbers, self.rows.owners
        n_names, n_members = len(numbers), len(self.labels)
        input_of = np.full(n_names, -1)
        for vertex, name in enumerate(inputs):
            input_of[numbers.get(name, [])] = vertex
        mentions = np.stack(
            [own[self.rows.values] for own in self.edges[1:3]], 1
        ).ravel()
        vertex = input_of[mentions]
        self.refuse(member[vertex[1::2] >= 0])

        # A member's nodes come in order of first mention.
        own = np.flatnonzero(vertex < 0)
        mentions += np.repeat(np.arange(n_members) * n_names, 2 * self.rows.lengths)
        node, codes = pd.factorize(mentions[own], size_hint=len(own) // 8)
        vertex[own], (member_of, name_of) = (
            len(inputs) + node,
            np.divmod(codes, n_names),
        )
        by_target = Ragged.grouped(
            vertex[1::2] - len(inputs), np.arange(len(member)), len(codes)
        )
        self.refuse(member_of[(by_target.lengths == 0) & (choice[name_of] < 2)])

        outputs = np.full((n_members, len(self.outputs)), -1)
        output_of = np.full(n_names, -1)
        for place, name in enumerate(self.outputs):
            output_of[numbers.get(name, [])] = place
            if name in inputs:
                outputs[:, place] = inputs.index(name)
        ends = np.flatnonzero(output_of[name_of] >= 0)
        outputs[member_of[ends], output_of[name_of[ends]]] = len(inputs) + ends
        self.refuse(np.flatnonzero((outputs < 0).any(1)))
        if (
            not self.outputs
            or len({*inputs}) < len(inputs)
            or not {*inputs} & {*numbers}
        ):
            self.network(0)

        sizes = self.inputs if isinstance(self.inputs, Mapping) else {}
        kinds, place = distinct(kinds)
        graphs = Graphs(
            inputs=(*inputs,),
            input_shapes=tuple(as_shape(name, sizes.get(name, 1)) for name in inputs),
            first_nodes=np.searchsorted(member_of, np.arange(n_members + 1)),
            names=self.edges.names,
            name_of=name_of,
            kinds=kinds,
            kind_of=place[choice[name_of]],
            sources=by_target.map(vertex[::2]),
            outputs=outputs,
        )
        return graphs, self.rows.values[by_target.values]

    def _given(
        self, graphs: Graphs, circuit: Circuit, rows: Indices
    ) -> list[np.ndarray]:
        """The circuit's columns, with NaN for what the table leaves open."""
        columns = [np.full(column.size, np.nan) for column in circuit.columns]
        if self.edges.weight is None:
            return columns
        for number, own in enumerate(circuit.body_columns):
            atoms, family = circuit.by_body[number], circuit.family(number)
            weights = graphs.by_edge(self.edges.weight[rows], circuit, atoms)
            if family and (field := weight_field(family)):
                columns[own[field]] = weights
            else:
                members = np.repeat(
                    graphs.member_of[atoms], (circuit.size * circuit.fan_in)[atoms]
                )
                self.refuse(members[~np.isnan(weights)])
        return columns

    def columns(self, graphs: Graphs, circuit: Circuit, rows: Indices) -> list[Any]:
        given, dtype = self._given(graphs, circuit, rows), as_dtype(self.dtype)
        known = [~np.isnan(column) for column in given]
        if all(own.all() for own in known):
            return given
        if self.key is None or not hasattr(self.key, "dtype"):
            raise TypeError(
                "The members have parameters to initialise, so pass a `key`, such as "
                "`key=jax.random.key(0)`."
            )
        return initial_columns(circuit, given, known, dtype, self.key, graphs.member_of)


def from_table(
    table: Any,
    inputs: Any,
    outputs: Any,
    neurons: tuple[Any, Any],
    dtype: DTypeLike | None,
    key: PRNGKeyArray | None,
) -> tuple[Roster, Leaves]:
    check_ordered("the inputs", inputs)
    check_ordered("the outputs", outputs)
    inputs = inputs if isinstance(inputs, Mapping) else several(inputs)
    own = _Table(*_read(table), inputs, several(outputs), neurons, dtype, key)
    choices, choice = own.choices()
    kinds = [kind for neuron in choices if (kind := _plain_kind(neuron))]
    if len(kinds) < len(choices):
        return from_networks([*map(own.network, range(len(own.labels)))], own.labels)
    graphs, rows = own.graphs(kinds, choice)
    roster = graphs.roster(own.labels)
    columns = own.columns(graphs, roster.union.circuit, rows)
    return roster, roster.store(columns, as_dtype(dtype))
