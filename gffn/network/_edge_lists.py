"""Reads the forms in which users hand over edges."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from ..graph import Indices, Name, as_name, check_limit, listing
from ._titles import ENDS, as_title

_ROWS = (tuple, list, np.ndarray)


class EdgeList(NamedTuple):
    names: tuple[Name, ...]
    """In order of first mention."""
    source: Indices
    target: Indices
    weight: Float[np.ndarray, " edges"] | None = None


def as_edge_list(edges: Any) -> EdgeList:
    """Takes pairs or weighted triples, an array, a DataFrame or a NetworkX graph."""
    if isinstance(edges, EdgeList):
        return edges
    if isinstance(edges, str) or hasattr(edges, "__fspath__"):
        raise TypeError(
            "Expected edges, but got a path. Read it with `gffn.read_edges`."
        )
    if hasattr(edges, "is_directed"):
        return _of_networkx(edges)
    if hasattr(edges, "columns"):
        return _numbered(*_frame_columns(edges))
    if hasattr(edges, "shape"):
        edges = np.asarray(edges)
        if edges.ndim != 2 or edges.shape[1] != 2:
            raise ValueError(
                f"An array of edges has shape (E, 2), but got {edges.shape}."
            )
        return _numbered(edges, None)
    if isinstance(edges, dict) or not isinstance(edges, Iterable):
        raise TypeError(
            "Edges come as a list of (source, target) pairs, an array, a DataFrame or "
            f"a NetworkX graph, but got a {type(edges).__name__}."
        )
    rows = [*edges]
    # A string, a set or a dict would unpack too, but not as a source and a target.
    are_rows = all(issubclass(kind, _ROWS) for kind in set(map(type, rows)))
    widths = set(map(len, rows)) if are_rows else {0}
    if not (widths <= {2} or widths == {3}):
        odd = next(row for row in rows if not isinstance(row, _ROWS) or len(row) != 2)
        raise ValueError(
            "Edges are all (source, target) pairs or all (source, target, weight) "
            f"triples, but one is {odd!r}."
        )
    table = np.empty((len(rows), max(widths, default=2)), object)
    for index, column in enumerate(zip(*rows, strict=True)):
        table[:, index] = np.fromiter(column, object, len(rows))
    return _numbered(table[:, :2], table[:, 2] if widths == {3} else None)


def _frame_columns(frame: Any) -> tuple[np.ndarray, Any]:
    titles = [*map(as_title, frame.columns)]
    ends = next((pair for pair in ENDS if set(pair) <= set(titles)), None)
    named = {title for pair in ENDS for title in pair} & set(titles)
    if ends is None and (len(titles) != 2 or named or "weight" in titles):
        raise ValueError(
            "A table of edges needs columns `source` and `target`, but has "
            f"{listing([*frame.columns])}."
        )
    places = [0, 1] if ends is None else [titles.index(end) for end in ends]
    pairs = frame.iloc[:, places]
    if len(gaps := frame.index[pairs.isna().any(axis=1)]):
        raise ValueError(f"These rows lack a source or a target: {listing([*gaps])}.")
    if "weight" not in titles:
        return pairs.to_numpy(), None
    weight = frame.iloc[:, titles.index("weight")]
    return pairs.to_numpy(), weight.to_numpy(object, na_value=np.nan)


def _of_networkx(graph: Any) -> EdgeList:
    if not graph.is_directed():
        raise ValueError("The NetworkX graph is undirected; pass a `DiGraph`.")
    # `in_edges` keeps each node's predecessors in the order in which they were added.
    rows = [*graph.in_edges(data="weight")]
    names = tuple(map(as_name, graph.nodes))
    number = {name: index for index, name in enumerate(names)}
    source, target = (
        np.array([number[row[end]] for row in rows], int) for end in (0, 1)
    )
    weights = [row[2] for row in rows]
    given = any(weight is not None for weight in weights)
    return EdgeList(names, source, target, _weights(weights) if given else None)


def _numbered(pairs: np.ndarray, weight: Any) -> EdgeList:
    check_limit("edges", len(pairs))
    mentions = pairs.ravel()
    if mentions.dtype.kind in "iu":
        distinct, first, codes = np.unique(
            mentions, return_index=True, return_inverse=True
        )
        order = np.argsort(first)
        names, codes = tuple(distinct[order].tolist()), np.argsort(order)[codes]
    else:
        listed = mentions.tolist()
        # 1.0 and True equal 1 as keys, so the check of types must come first.
        for example in dict(zip(map(type, listed), listed, strict=True)).values():
            as_name(example)
        number = {name: index for index, name in enumerate(dict.fromkeys(listed))}
        names = tuple(map(as_name, number))
        codes = np.fromiter(map(number.__getitem__, listed), np.int64, len(listed))
    return EdgeList(
        names, codes[0::2], codes[1::2], None if weight is None else _weights(weight)
    )


def _weights(values: Any) -> np.ndarray:
    """NaN stands for a weight that is not given."""
    try:
        weights = np.asarray(values, float).reshape(len(values))
    except (ValueError, TypeError) as error:
        raise ValueError(f"The edges' weights must be numbers: {error}") from error
    if np.isinf(weights).any():
        raise ValueError(
            f"The weight of edge {np.argmax(np.isinf(weights))} is infinite."
        )
    return weights
