"""Takes edges out of an edge list, and says which went."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from jaxtyping import Bool
lazy import pandas as pd

from ..graph import Indices, Name, Names, Ragged, as_name, counted, listing, reachable
from ._edge_lists import EdgeList, as_edge_list
from ._tables import as_pandas, is_table
from ._titles import as_title

type _Frame = pd.DataFrame  # so that making `Removed` does not load pandas


@dataclass(frozen=True, repr=False)
class Removed:
    """What a cleaning step took away."""

    edges: _Frame
    """The rows that went, with their index in the table that was given."""
    nodes: tuple[Name, ...]
    """The names, given inputs among them, that no remaining edge mentions."""

    def __repr__(self) -> str:
        names = f": {listing(self.nodes)}" if self.nodes else ""
        counts = counted(len(self.edges), "edge"), counted(len(self.nodes), "node")
        return f"Removed({', '.join(counts)}{names})"


def _as_frame(edges: Any, given: EdgeList) -> pd.DataFrame:
    if is_table(edges):
        return as_pandas(edges, "The edge list")
    names = np.array(given.names, object)
    weight = {} if given.weight is None else {"weight": given.weight}
    ends = {"source": names[given.source], "target": names[given.target]}
    return pd.DataFrame(ends | weight)


def as_names(names: Names) -> list[Name]:
    single = isinstance(names, str | int | np.integer)
    return [*map(as_name, [names] if single else names)]  # pyright: ignore


def marked_names(
    given: EdgeList, names: Names, role: str
) -> Bool[np.ndarray, " names"]:
    """Inputs may be absent from the edges, as a data set's columns often are."""
    wanted = dict.fromkeys(as_names(names))
    marked = np.fromiter(map(wanted.__contains__, given.names), bool, len(given.names))
    if not marked.any() or (role == "outputs" and marked.sum() < len(wanted)):
        known = set(given.names)
        absent = listing([name for name in wanted if name not in known]) or "none given"
        raise ValueError(f"These {role} are not in the edge list: {absent}.")
    return marked


def removal(
    edges: Any, given: EdgeList, kept: np.ndarray, inputs: Iterable[Name] = ()
) -> Removed:
    stay = np.union1d(given.source[kept], given.target[kept]).tolist()
    staying = set(map(given.names.__getitem__, stay))
    names = dict.fromkeys([*given.names, *inputs])
    gone = tuple(name for name in names if name not in staying)
    return Removed(_as_frame(edges, given).loc[~kept], gone)


def between(
    edges: Any, inputs: Names | None = None, outputs: Names | None = None
) -> tuple[pd.DataFrame, Removed]:
    """Keeps the edges that lie on a path from one of the inputs to one of the outputs.

    Edges into inputs go too. `None` sets no condition on that side.

    >>> kept, removed = between([("a", "h"), ("b", "h"), ("h", "y")], ["a"], ["y"])
    >>> removed
    Removed(1 edge, 1 node: 'b')
    """
    given = as_edge_list(edges)
    source, target, count = given.source, given.target, len(given.names)
    kept, listed = (
        np.ones(len(source), bool),
        [] if inputs is None else as_names(inputs),
    )

    def closure(starts: Indices, ends: Indices, seeds: np.ndarray) -> np.ndarray:
        neighbours = Ragged.grouped(starts[kept], ends[kept], count)
        return reachable(neighbours, np.flatnonzero(seeds))

    if inputs is not None:
        is_input = marked_names(given, listed, "inputs")
        kept &= ~is_input[target]
        kept &= closure(source, target, is_input)[source]
    if outputs is not None:
        kept &= closure(target, source, marked_names(given, outputs, "outputs"))[target]
    if not kept.any():
        raise ValueError(
            "No path leads from these inputs to these outputs. If the file puts the "
            "parent first, read it with `reverse=True`."
        )
    frame = _as_frame(edges, given)
    return frame.loc[kept], removal(frame, given, kept, listed)


def merge_repeated(
    edges: Any, weight: Literal["sum", "mean", "max", "min", "first"] = "sum"
) -> tuple[pd.DataFrame, Removed]:
    """Keeps the first row of each (source, target) pair, with their joint weight.

    >>> merged, removed = merge_repeated([("a", "b", 1.0), ("a", "b", 2.0)])
    >>> merged["weight"].tolist()
    [3.0]
    """
    if weight not in (ways := ("sum", "mean", "max", "min", "first")):
        raise ValueError(f"`weight` must be one of {listing(ways)}, not {weight!r}.")
    given = as_edge_list(edges)
    frame = _as_frame(edges, given)
    pairs = given.source * len(given.names) + given.target
    kept = ~pd.Index(pairs).duplicated()
    merged = frame.loc[kept].copy()
    if given.weight is not None:
        groups = pd.Series(given.weight).groupby(pairs, sort=False)
        title = next(t for t in frame.columns if as_title(t) == "weight")
        # A sum of weights that were all left out must stay left out, and not be 0.
        merged[title] = np.where(groups.count() > 0, groups.agg(weight), np.nan)
    return merged, Removed(frame.loc[~kept], ())
