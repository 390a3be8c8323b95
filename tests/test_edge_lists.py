"""The forms in which edges are handed over."""

from collections import namedtuple

import networkx as nx
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from gffn.intake import as_edge_list


def rows(edges):
    names, source, target, weight = as_edge_list(edges)
    ends = [(names[s], names[t]) for s, t in zip(source, target, strict=True)]
    return ends, None if weight is None else weight.tolist()


@pytest.mark.parametrize(
    "make", [pd.DataFrame, pl.DataFrame, pa.table, pa.record_batch]
)
def test_a_table_is_read_by_its_titles(make):
    for target, source in [("dst", "src"), ("Post", " pre"), ("parent", "child")]:
        table = make({target: ["h"], "Weight": [2], source: ["a"]})
        assert rows(table) == ([("a", "h")], [2])
    assert rows(make({"gene": ["a"], "term": ["h"]})) == ([("a", "h")], None)
    with pytest.raises(ValueError, match="rows lack a source"):
        rows(make({"source": [1, None], "target": [2, 3]}))


def test_columns_of_other_types():
    weight = pd.array([None, 2])
    table = pd.DataFrame({"from": np.array([1, 2], "u8"), "to": 3, "weight": weight})
    np.testing.assert_equal(rows(table), ([(1, 3), (2, 3)], [np.nan, 2]))


def test_the_keys_of_a_multigraph_are_no_weights():
    graph = nx.MultiDiGraph([("a", "h", {"weight": 3})])
    for view in graph.edges, graph.in_edges, graph.edges(), graph.edges("a", keys=True):
        assert rows(view) == ([("a", "h")], None)
    for keys in False, True:
        assert rows(graph.edges(data="weight", keys=keys)) == ([("a", "h")], [3])


@pytest.mark.parametrize(
    ("edges", "message"),
    [
        (nx.path_graph(2).edges, "undirected"),
        (nx.path_graph(2, nx.MultiGraph).edges(data="weight"), "undirected"),
        (pd.DataFrame({"target_id": [1], "source_id": [2]}), "needs columns"),
        (pd.DataFrame({"ParentID": [1], "gene": [2]}), "needs columns"),
        (pd.DataFrame({"src": [1], "dst": [2], "SRC": [3]}), "'src' twice"),
        (pd.DataFrame({"u": [1], "v": [2]}).itertuples(), "'Index', 'u', 'v'"),
        ([namedtuple("Edge", "dst src")(1, 2)], "'dst', 'src'"),
        (np.ma.masked_equal([[1, -1]], -1), "masked"),
        ([(1, 2, np.datetime64("2020"))], "must be numbers"),
    ],
)
def test_what_would_be_misread_is_refused(edges, message):
    with pytest.raises(ValueError, match=message):
        as_edge_list(edges)
