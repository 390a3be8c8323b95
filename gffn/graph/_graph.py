"""The ordered graph of Definitions 3 to 6, with its layers and closures."""

import difflib
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from itertools import islice, repeat

import numpy as np

from ._limits import check_limit
from ._ragged import Indices, Ragged, digest
from ._walks import depths, find_cycle, joined_by_paths, reachable

Name = str | int
Names = Name | Iterable[Name]


class UnknownNameError(KeyError, ValueError):
    """A `KeyError` to a mapping's user, and a `ValueError` to a builder's."""

    def __str__(self) -> str:
        return self.args[0]


def as_name(value: object) -> Name:
    if isinstance(value, str):
        return str.__str__(value)  # a subclass, such as an enum, may spell it otherwise
    if isinstance(value, int | np.integer) and not isinstance(value, bool):
        return int(value)
    raise TypeError(
        f"A node's name must be a string or an integer, but got {value!r} "
        f"({type(value).__name__})."
    )


def several(names: Name | Iterable[Name]) -> list[Name]:
    """One name, or a collection of them, as a list."""
    if isinstance(names, str | bytes) or not isinstance(names, Iterable):
        return [as_name(names)]
    return [*map(as_name, names)]


def check_ordered(what: str, items: object) -> None:
    """The order of a set of strings changes from one run of Python to the next."""
    if isinstance(items, set | frozenset):
        raise TypeError(f"The order of {what} matters, so pass a list and not a set.")


def counted(number: int, noun: str) -> str:
    """Such as "1 edge" or "2,000 edges"."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def listing(names: Sequence[object], most: int = 10, separator: str = ", ") -> str:
    """The first few names, for a message."""
    shown = separator.join(map(repr, names[:most]))
    return shown if len(names) <= most else f"{shown} and {len(names) - most:,} more"


@dataclass(frozen=True, eq=False, repr=False)
class Graph:
    """A named acyclic graph whose nodes have ordered predecessors.

    Vertices are numbered as in `names`: the `n_inputs` inputs first, then the nodes.
    """

    names: tuple[Name, ...]
    n_inputs: int
    sources: Ragged
    """For each vertex, the numbers of its predecessors."""
    output_indices: Indices

    @staticmethod
    def of(
        names: tuple[Name, ...],
        n_inputs: int,
        sources: Ragged,
        outputs: Name | Iterable[Name] | None,
    ) -> Graph:
        """By default the outputs are the nodes without successors."""
        if len(names) == n_inputs:
            raise ValueError("A network needs at least one node.")
        check_ordered("the outputs", outputs)
        # The last vertex stands in, so that a cycle is reported as what it is.
        graph = Graph(names, n_inputs, sources, np.array([len(names) - 1]))
        ends = n_inputs + np.flatnonzero(graph.targets.lengths[n_inputs:] == 0)
        object.__setattr__(
            graph, "output_indices", ends if outputs is None else graph.indices(outputs)
        )
        graph._check_outputs()
        return graph

    def __post_init__(self) -> None:
        check_limit("nodes", len(self.names))
        check_limit("edges", len(self.sources.values))
        if len(self._index) < len(self.names):
            repeated = [name for name, n in Counter(self.names).items() if n > 1]
            raise ValueError(
                f"These names stand for more than one input or node: "
                f"{listing(repeated)}."
            )
        self._check_edges()
        if (self.depth < 0).any():
            cycle = self.named(np.array(find_cycle(self.sources, self.depth < 0)))
            raise ValueError(
                f"The graph has a cycle: {listing(cycle, 20, ' -> ')}. No neuron may "
                "depend on its own output; remove or reverse one of these edges, or "
                "use `gffn.unroll`."
            )
        if len(fed := np.flatnonzero(self.sources.lengths[: self.n_inputs])):
            raise ValueError(
                f"These inputs have edges into them: {listing(self.named(fed))}."
            )
        self._check_outputs()

    def _check_outputs(self) -> None:
        if not len(self.output_indices):
            raise ValueError("A network needs at least one output.")
        if len(np.unique(self.output_indices)) < len(self.output_indices):
            repeated = [name for name, n in Counter(self.outputs).items() if n > 1]
            raise ValueError(f"These outputs are listed twice: {listing(repeated)}.")

    def _check_edges(self) -> None:
        sources, targets = self.sources.values, self.sources.owners
        if len(loops := np.unique(sources[sources == targets])):
            name = self.names[loops[0]]
            raise ValueError(
                f"The edge {name!r} -> {name!r} is a self-loop, the shortest cycle "
                f"({len(loops):,} in all). No neuron may depend on its own output; "
                "remove the edge, or use `gffn.unroll`."
            )
        codes = np.sort(self._code(sources, targets))
        repeated = codes[1:][codes[1:] == codes[:-1]]
        if len(repeated):
            target, source = self.named(np.array(divmod(repeated[0], len(self.names))))
            raise ValueError(
                f"The edge {source!r} -> {target!r} is given more than once "
                f"({len(repeated):,} repeats in all). A node reads each predecessor "
                "once; `gffn.merge_repeated` merges the repeats in an edge list."
            )

    def _code(self, sources: Indices, targets: Indices) -> Indices:
        return targets * len(self.names) + sources

    @cached_property
    def _sorted_edges(self) -> tuple[Indices, Indices]:
        """The edges' codes in order, then one beyond them all; and their places."""
        codes = self._code(self.sources.values, self.sources.owners)
        codes = np.append(codes, len(self.names) ** 2)
        order = np.argsort(codes, kind="stable")
        return codes[order], order

    def find_edges(self, sources: Indices, targets: Indices) -> Indices:
        """The places of edges in `self.sources.values`, and -1 for those it lacks."""
        (codes, places), wanted = self._sorted_edges, self._code(sources, targets)
        found = np.searchsorted(codes, wanted)
        exists = (codes[found] == wanted) & (sources >= 0) & (targets >= 0)
        return np.where(exists, places[found], -1)

    @cached_property
    def fingerprint(self) -> bytes:
        arrays = self.sources.starts, self.sources.values, self.output_indices
        return digest(self.names, self.n_inputs, *arrays)

    @cached_property
    def _index(self) -> dict[Name, int]:
        return {name: index for index, name in enumerate(self.names)}

    @cached_property
    def inputs(self) -> tuple[Name, ...]:
        return self.names[: self.n_inputs]

    @cached_property
    def nodes(self) -> tuple[Name, ...]:
        return self.names[self.n_inputs :]

    @cached_property
    def outputs(self) -> tuple[Name, ...]:
        return self.named(self.output_indices)

    @cached_property
    def targets(self) -> Ragged:
        """For each vertex, the numbers of its successors."""
        return self.sources.transpose(len(self.names))

    @cached_property
    def depth(self) -> Indices:
        """For each vertex, the number of edges on the longest path to it."""
        return depths(self.targets)

    def __contains__(self, name: object) -> bool:
        # As keys, 1.0 and True would pass for the name 1.
        is_name = isinstance(name, str | int | np.integer) and type(name) is not bool
        return is_name and name in self._index

    def __getstate__(self) -> dict[str, object]:
        return {field.name: getattr(self, field.name) for field in fields(self)}

    def __repr__(self) -> str:
        return (
            f"Graph({self.n_inputs:,} inputs, {len(self.nodes):,} nodes, "
            f"{len(self.sources.values):,} edges)"
        )

    def index(self, name: Name) -> int:
        """The number of a named input or node."""
        if name in self:
            return self._index[name]
        spelt = {str(known): known for known in islice(self.names, 20_000)}
        close = difflib.get_close_matches(str(name), spelt, 1)
        hint = f" Did you mean {spelt[close[0]]!r}?" if close else ""
        raise UnknownNameError(f"No input or node is named {name!r}.{hint}")

    def indices(self, names: Name | Iterable[Name]) -> Indices:
        """The numbers of one name or of several."""
        found = self.find(own := several(names))
        if (found < 0).any():
            self.index(own[np.argmin(found)])  # says what is wrong
        return found

    def find(self, names: Iterable[Name]) -> Indices:
        """The numbers of the names, and -1 for those it lacks."""
        return np.fromiter(map(self._index.get, names, repeat(-1)), np.int64)

    def named(self, indices: Indices) -> tuple[Name, ...]:
        return tuple(map(self.names.__getitem__, indices.tolist()))

    def predecessors(self, name: Name) -> tuple[Name, ...]:
        """P(k), in order."""
        return self.named(self.sources[self.index(name)])

    def successors(self, name: Name) -> tuple[Name, ...]:
        """S(k)."""
        return self.named(self.targets[self.index(name)])

    def ancestors(self, name: Name) -> tuple[Name, ...]:
        """P+(k): the inputs and nodes from which a path leads to `name`."""
        return self._closure(self.sources, name)

    def descendants(self, name: Name) -> tuple[Name, ...]:
        """S+(k): the nodes to which a path leads from `name`."""
        return self._closure(self.targets, name)

    def leads_to(self, starts: Indices, ends: Indices) -> np.ndarray:
        """For each pair of vertices, whether they are one or a path joins them."""
        return joined_by_paths(self.sources, self.depth, starts, ends)

    def _closure(self, neighbours: Ragged, name: Name) -> tuple[Name, ...]:
        closure = reachable(neighbours, neighbours[self.index(name)])
        return self.named(np.flatnonzero(closure))

    def layers(self) -> tuple[tuple[Name, ...], ...]:
        """The nodes by depth (Property 1). The first layer reads inputs only."""
        vertices = np.arange(self.n_inputs, len(self.names))
        layers = Ragged.grouped(self.layer_of[vertices] - 1, vertices, 0)
        return tuple(self.named(layers[layer]) for layer in range(len(layers)))

    @cached_property
    def layer_of(self) -> Indices:
        """For each vertex its layer: 0 for inputs, and 1 for a constant node too."""
        is_node = np.arange(len(self.names)) >= self.n_inputs
        if (self.depth[is_node] > 0).all():
            return self.depth
        keep = is_node[self.sources.values]
        inner = Ragged.grouped(
            self.sources.values[keep], self.sources.owners[keep], len(self.names)
        )
        return depths(inner) + is_node
