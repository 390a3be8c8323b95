"""Reads the forms in which users hand over edges."""

import re
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float
lazy import pandas as pd
lazy from networkx.classes import reportviews as views

from ..graph import Indices, Name, as_name, check_limit, distinct, listing
from ._numbers import as_floats
from ._tables import as_pandas, is_table
from ._titles import ENDS, as_title

_ROWS = (tuple, list, np.ndarray)
_UNDIRECTED = "The NetworkX graph is undirected; pass a `DiGraph`."


class EdgeList(NamedTuple):
    names: tuple[Name, ...]
    """In order of first mention."""
    source: Indices
    target: Indices
    weight: Float[np.ndarray, " edges"] | None = None


def as_edge_list(edges: Any) -> EdgeList:
    """Takes pairs or weighted triples, an array, a table or a NetworkX graph."""
    if isinstance(edges, EdgeList):
        return edges
    if isinstance(edges, str) or hasattr(edges, "__fspath__"):
        raise TypeError(
            "Expected edges, but got a path. Read it with `gffn.read_edges`."
        )
    if hasattr(edges, "is_directed"):
        return _of_networkx(edges)
    if type(edges).__module__.startswith("networkx."):
        edges = _of_view(edges)
    if is_table(edges):
        return _of_frame(*_frame_columns(as_pandas(edges, "The edge list")))
    if hasattr(edges, "shape"):
        if isinstance(edges, np.ma.MaskedArray) and np.ma.is_masked(edges):
            raise ValueError("Some edges lack a source or a target: these are masked.")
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
    kinds = set(map(type, rows))
    are_rows = all(issubclass(kind, _ROWS) for kind in kinds)
    for fields in (getattr(kind, "_fields", ()) for kind in kinds):
        if fields[:1] == ("Index",) or _misplaces_an_end(fields):
            raise ValueError(
                f"The edges have the fields {listing(fields)}, which do not start with "
                "the source and the target. Pass them as a DataFrame."
            )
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


def _misplaces_an_end(titles: Iterable[object]) -> bool:
    """Whether a title such as `parent_id` or `Targets` stands in another's place."""
    for place, title in enumerate(titles):
        words = re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", str(title))
        words = {word.lower().removesuffix("s") for word in words}
        sides = {side for pair in ENDS for side in (0, 1) if pair[side] in words}
        if sides and place not in sides:
            return True
    return False


def _frame_columns(frame: Any) -> tuple[Any, Any]:
    titles = [*map(as_title, frame.columns)]
    ends = next((pair for pair in ENDS if set(pair) <= set(titles)), None)
    known = {"weight", *(title for pair in ENDS for title in pair)} & set(titles)
    if ends is None and (len(titles) != 2 or known or _misplaces_an_end(frame.columns)):
        raise ValueError(
            "A table of edges needs columns `source` and `target`, but has "
            f"{listing([*frame.columns])}."
        )
    if twice := [
        title for title in (*(ends or ()), "weight") if titles.count(title) > 1
    ]:
        raise ValueError(f"The table of edges has the title {twice[0]!r} twice.")
    places = [0, 1] if ends is None else [titles.index(end) for end in ends]
    pairs = [frame.iloc[:, place] for place in places]
    if len(gaps := frame.index[np.logical_or(*(own.array.isna() for own in pairs))]):
        raise ValueError(f"These rows lack a source or a target: {listing([*gaps])}.")
    return pairs, frame.iloc[:, titles.index("weight")] if "weight" in titles else None


def _of_frame(pairs: Any, weight: Any) -> EdgeList:
    """pandas numbers a column far sooner than Python does, which then sees each name once."""
    check_limit("edges", count := len(pairs[0]))
    # Among objects of several types, it would take 1.0 and True for 1.
    if not {*map(pd.api.types.infer_dtype, pairs)} <= {
        "integer",
        "string",
        "categorical",
    }:
        return _numbered(np.stack([own.to_numpy(object) for own in pairs], 1), weight)
    (source, first), (target, second) = (
        pd.factorize(own, size_hint=1) for own in pairs
    )
    names, places = distinct(map(as_name, [*first.tolist(), *second.tolist()]))
    columns = (source, places[: len(first)]), (target, places[len(first) :])
    mention = np.full(len(names), 2 * count)
    for side, (codes, own) in enumerate(columns):
        # Each column's numbers come in order of first mention.
        rows = np.searchsorted(np.maximum.accumulate(codes), np.arange(len(own)))
        np.minimum.at(mention, own, 2 * rows + side)
    place = np.argsort(order := np.argsort(mention))
    return EdgeList(
        tuple(map(names.__getitem__, order.tolist())),
        place[columns[0][1]][source],
        place[columns[1][1]][target],
        None if weight is None else _weights(weight),
    )


def _of_view(view: Any) -> Any:
    """The rows of `graph.edges` and its like, without the keys of a multigraph."""
    undirected = views.EdgeView, views.EdgeDataView
    if isinstance(view, (*undirected, views.MultiEdgeView, views.MultiEdgeDataView)):
        raise ValueError(_UNDIRECTED)
    if isinstance(view, views.OutMultiEdgeView) or getattr(view, "keys", None) is True:
        return [row[:2] + row[3:] for row in view]
    return view


def _of_networkx(graph: Any) -> EdgeList:
    if not graph.is_directed():
        raise ValueError(_UNDIRECTED)
    default = graph.graph.get("edge_default", {}).get("weight")  # GraphML's
    # `in_edges` keeps each node's predecessors in the order in which they were added.
    rows = [*graph.in_edges(data="weight", default=default)]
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
        if len(mentions) and 0 <= mentions.min() <= mentions.max() < len(mentions):
            own, codes = np.arange(int(mentions.max()) + 1), mentions  # needs no sort
        else:
            own, codes = np.unique(mentions, return_inverse=True)
        first = np.full(len(own), len(codes))
        np.minimum.at(first, codes, np.arange(len(codes)))
        order = np.argsort(first)
        named = own[order[: np.count_nonzero(first < len(codes))]]
        names, codes = tuple(named.tolist()), np.argsort(order)[codes]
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
        weights = as_floats(values, "A weight", optional=True).reshape(len(values))
    except ValueError as error:
        cause = error.__cause__ or error
        raise ValueError(f"The edges' weights must be numbers: {cause}") from error
    if np.isinf(weights).any():
        raise ValueError(
            f"The weight of edge {np.argmax(np.isinf(weights))} is infinite."
        )
    return weights
