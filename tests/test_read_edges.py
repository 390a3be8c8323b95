import csv
import io
import itertools
import subprocess
import sys
import traceback

import networkx as nx
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import gffn

EDGES = [
    ["NA", "hidden one", 0.5],
    ["001", "hidden one", -1.25],
    ["MARCH1", "Müller, J", 1234.5],
    ["hidden one", "y", 2.0],
    ["Müller, J", "y", 0.125],
    ["1e5", "y", 3e-20],
]


@pytest.fixture
def read(tmp_path):
    def read(content, *args, **options):
        path = tmp_path / "edges.csv"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        edges = gffn.read_edges(path, *args, **options)
        return edges.filter(["source", "target", "weight"]).to_numpy().tolist()

    return read


def saved(header, separator, newline, *, comma=False, pad="", above=(), gap=None):
    rows = [
        [f"{pad}{source}{pad}", f"{target}{pad}", repr(w).replace(".", ",."[not comma])]
        for source, target, w in EDGES
    ]
    if gap is not None:
        rows = [*rows[:2], gap, *rows[2:], gap]
    text = io.StringIO()
    writer = csv.writer(text, delimiter=separator, lineterminator=newline)
    writer.writerows([*above, *([header] if header else []), *rows])
    return text.getvalue()


@pytest.mark.parametrize("separator", ",;\t|")
@pytest.mark.parametrize(
    "header", [["source", "target", "weight"], [" FROM", "To ", "Weight"], None]
)
def test_every_way_of_saving_gives_the_same_edges(read, header, separator):
    titles = [(), [["Edges from genes to terms"], []], [["# made by a tool", "", ""]]]
    for newline, comma, pad, above, (gap, mark) in itertools.product(
        ["\n", "\r\n", "\r"],
        [False, True],
        ["", "  "],
        titles,
        [(None, ""), ([], "\ufeff"), (["", "", ""], "")],
    ):
        text = saved(
            header, separator, newline, comma=comma, pad=pad, above=above, gap=gap
        )
        assert read(mark + text) == EDGES, text


@pytest.mark.parametrize(
    "text",
    [
        "parent,child\nb,a\nc,b\n",
        "child,parent\na,b\nb,c\n",
        "target,kind,source\nb,x,a\nc,x,b\n",
        ",source,target\n0,a,b\n1,b,c\n",
        "source,target,\na,b,\nb,c,",
        '"source", "target"\n"a", "b"\n"b", "c"\n',
        "sep=;\nsource;target\na;b\nb;c\n",
        "My edges, second try\nsource,target\na,b\nb,c\n",
        "source,target\na,b\nsource,target\nb,c\n",
        "# source target\na b\n  b   c\n",
        "# Directed graph\n# FromNodeId\tToNodeId\na\tb\nb\tc\n",
        "a b\nb c\n",
        "% asym\na b\nb c\n",
        "a, b\nb, c\n",
        "a,\tb\nb,\tc\n",
        "a,b,x|y\nb,c,z\n",
        "a b x left\nb c x right\n",
        "id source target\n0 a b\n1 b c\n",
        # R's write.table: as it is, without quotes, and with tabs.
        '"from" "to"\n"1" "a" "b"\n"2" "b" "c"\n',
        "from to\n1 a b\n2 b c\n",
        '"to"\t"from"\n"3"\t"b"\t"a"\n"7"\t"c"\t"b"\n',
        "source,target\na,b\n# so far, so good\nb,c\n",
    ],
)
def test_layouts(read, text):
    assert read(text) == [["a", "b"], ["b", "c"]]


@pytest.mark.parametrize("names", [("a", "h", "y"), (1, 2, 3)])
@pytest.mark.parametrize("weights", [(), (0.5, np.float64(-2e-7))])
def test_what_pandas_and_networkx_write(read, tmp_path, names, weights):
    rows = [[*names[i : i + 2], *weights[i : i + 1]] for i in (0, 1)]
    expected = [[str(source), str(target), *w] for source, target, *w in rows]
    frame = pd.DataFrame(rows, columns=["source", "target", "weight"][: len(rows[0])])
    graph = nx.DiGraph()
    for source, target, *w in rows:
        graph.add_edge(source, target, **({"weight": w[0], "tag": "x, y"} if w else {}))
    for separator in " ,;\t|":
        for index in True, False:
            assert read(frame.to_csv(sep=separator, index=index)) == expected
            text = pd.DataFrame(rows).to_csv(sep=separator, index=index)
            assert read(text, header=True, format="table") == expected
        nx.write_edgelist(graph, tmp_path / "nx", delimiter=separator)
        assert read((tmp_path / "nx").read_text()) == expected


@pytest.mark.parametrize(
    ("text", "first"),
    [
        ("0,1\n1,2\n0,2\n", ["0", "1"]),
        ("0,1,0.5\n1,2,0.7\n0,2,0.1\n", ["0", "1", 0.5]),
        ("1 2 3\n2 3 5\n1 3 4\n", ["1", "2", 3]),
        ("gene 1,set 1\ngene 2,set 1\n", ["gene 1", "set 1"]),
        ("TP53,cell cycle,0.5\nATM,DNA repair,1\n", ["TP53", "cell cycle", 0.5]),
        ("a;h;0,5\nh;y;1,5\n", ["a", "h", 0.5]),
        ("from to weight\na h 0,5\nh y 1,5\n", ["a", "h", 0.5]),
        ("from,to\nA|1,B|2\n", ["A|1", "B|2"]),
    ],
)
def test_a_table_with_one_good_reading_needs_no_option(read, text, first):
    assert read(text)[0] == first


def test_reverse_turns_edges_unless_the_header_names_the_parent(read):
    assert read("b\ta\tgene\nd\tc\tgene\n", reverse=True) == [["a", "b"], ["c", "d"]]
    assert read("source,target\nb,a\n", reverse=True) == [["a", "b"]]
    assert read("parent,child\nb,a\n", reverse=True) == [["a", "b"]]


def test_a_node_may_be_named_like_a_title_or_start_with_a_hash(read):
    assert read("source,target,weight\n#1,target,2\n") == [["#1", "target", 2.0]]


def test_other_columns_stay_as_text(tmp_path):
    (tmp_path / "c.csv").write_text(
        "Source,Target,Type,Weight\n A ,A,007,3\nA,A,gap,\n"
    )
    edges = gffn.read_edges(tmp_path / "c.csv")
    assert [*edges.columns] == ["source", "target", "weight", "Type"]
    assert edges["Type"].tolist() == ["007", "gap"]
    np.testing.assert_array_equal(edges["weight"], [3, np.nan])


def test_weights_start_the_network(tmp_path, key):
    (tmp_path / "w.csv").write_text("from;to;weight\na;y;0,5\nb;y;-2\n")
    net = gffn.from_edges(gffn.read_edges(tmp_path / "w.csv"), key=key)
    assert net.neuron("y").weight.tolist() == [[0.5, -2.0]]


@pytest.mark.parametrize(
    ("text", "named", "options", "first"),
    [
        ("regulator,gene\na,b\nb,c\n", "header=", {"header": True}, ["a", "b"]),
        ("v,u\nb,a\nc,b\n", "header=", {"header": ("U", "V")}, ["a", "b"]),
        (",u,v\n0,a,b\n1,b,c\n", "header=", {"header": True}, ["a", "b"]),
        ("p,q\na,b\nb,c\n", "header=", {"header": False}, ["p", "q"]),
        ("0,1\na,b\nb,c\n", "header=", {"header": True}, ["a", "b"]),
        ("input,output\nx,output\n", "header=", {"header": True}, ["x", "output"]),
        ("from,to\nto,a\n", "header=", {"header": False}, ["from", "to"]),
        ("from,to\nto,a\n", "header=", {"header": True}, ["to", "a"]),
        ("a,b\nfrom,to\nb,c\n", "header=False", {"header": False}, ["a", "b"]),
        ("Edges, v2\na,b\nb,c\n", "skip=1", {"skip": 1}, ["a", "b"]),
        ("a\na,b\nb,c\n", "skip=1", {"skip": 1}, ["a", "b"]),
        ("a;b,c\nb;d,c\n", "separator", {"separator": ","}, ["a;b", "c"]),
        ("A|1,B|2\nC|3,A|1\n", "separator", {"separator": ","}, ["A|1", "B|2"]),
        (
            "A|1 B|2\nC|3 D|4\n",
            "separator",
            {"separator": " ", "header": False},
            ["A|1", "B|2"],
        ),
        (
            "s|P|A;GO:1\ns|Q|B;GO:1\n",
            "separator",
            {"separator": ";"},
            ["s|P|A", "GO:1"],
        ),
        ("A|1 GO:1\nB|2 GO:1\n", "separator", {"separator": " "}, ["A|1", "GO:1"]),
        ("a h 0,5 x\nb h 1,5 y\n", "separator", {"separator": " "}, ["a", "h", 0.5]),
        ("a h 0,5\nh y 1,5\n", "separator", {"separator": " "}, ["a", "h", 0.5]),
        ("a,h,0,5\nh,y,1,5\n", "header=False", {"header": False}, ["a", "h"]),
        ("0,1,2\na,h,0.5\nh,y,2.0\n", "header=", {"header": True}, ["a", "h", 0.5]),
        ("0,1,2\n0,2,0.5\n1,2,0.7\n", "header=", {"header": True}, ["0", "2", 0.5]),
        ("0,1\n0,1\n1,2\n", "header=", {"header": True}, ["0", "1"]),
        ('"V1" "V2"\n"1" "a" "h"\n', "header=", {"header": True}, ["a", "h"]),
        ("0,5,6,0.5\n1,6,7,2\n", "number the rows", {"header": False}, ["0", "5"]),
        ("0,1,1\n0,0,1\n0,0,0\n", '"matrix"', {"format": "matrix"}, ["0", "1", 1]),
        ("0,1,1\n0,0,1\n0,0,0\n", '"table"', {"format": "table"}, ["0", "1", 1]),
        ("a b c\nb d\nc d\n", "several targets", {"format": "table"}, ["a", "b"]),
        ("a:b\nb:c\n", "separator", {"separator": ":"}, ["a", "b"]),
        ("from;to;weight\na;b;1,234\n", "decimal", {"decimal": ","}, ["a", "b", 1.234]),
        ("from;to;weight\na;b;1,234\n", "decimal", {"decimal": "."}, ["a", "b", 1234]),
        ("a;b;1.234\nb;c;7\n", "decimal", {"decimal": ","}, ["a", "b", 1234]),
        ("a;b;1.234,5\n", "decimal", {"decimal": ","}, ["a", "b", 1234.5]),
        (
            "from,to\né,b\n".encode("cp1252"),
            "encoding",
            {"encoding": "cp1252"},
            ["é", "b"],
        ),
        (
            "from,to\na,b\n".encode("utf-16"),
            "encoding",
            {"encoding": "utf-16"},
            ["a", "b"],
        ),
    ],
)
def test_ambiguity_names_the_option_that_settles_it(read, text, named, options, first):
    with pytest.raises(ValueError, match=named):
        read(text)
    assert read(text, **options)[0] == first


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("\n \n", "empty"),
        ("source,target\n", "no edges"),
        ("a\nb\nc\n", "two columns"),
        ("Title\n\nsource,target\na,b\n\nc\n", "Line 6 needs a source and a target"),
        ("source,target,weight\na,b,0,5\n", "Line 2 has more cells"),
        ("Title\nfrom,to\n" + "a,b\n" * 300 + "a,b,c,d,e\n", "more cells.*line 303"),
        ("a,b\n" * 300 + "a,b,c\nd\n", "Line 302"),
        ("source,target,weight\na,b,1\nb,c,heavy\n", "'heavy' on line 3"),
        ("a,b,1\nb,c,#DIV/0!\nc,d,2\n", "'#DIV/0!' on line 2"),
        ("source,target,weight\na,b,inf\n", "not a finite number"),
        ("source,target,source\na,b,c\n", "'source' twice"),
        ('source,target\n"a,b\nb,c\n', "quote"),
        ('source,target\n"a,b\n"b,c\n', "quote on line 2"),
        ("source,target,weight\n1,2,0,5\n2,3,1,5\n", "Line 2 has more cells"),
        ("a b {}\nb c d {}\n", "Line 2 needs two names"),
        ("0,a,b\n1,b,c\n", "number the rows"),
        (b"PK\x03\x04\x00\x00", "not text"),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_a_damaged_file_is_refused_with_the_cause(read, text, cause):
    with pytest.raises(ValueError, match=f"Cannot read .*edges.csv.*{cause}"):
        read(text)


@settings(max_examples=400)
@given(
    st.lists(
        st.sampled_from([*'ab1,,;\t "\n\n#.', "from", "to", "weight"]), max_size=16
    )
)
def test_any_text_gives_edges_or_a_refusal(tmp_path_factory, pieces):
    path = tmp_path_factory.getbasetemp() / "any.csv"
    path.write_text("".join(pieces))
    try:
        edges = gffn.read_edges(path)
    except ValueError as error:
        frames = traceback.extract_tb(error.__context__.__traceback__)
        assert "gffn/io" in frames[-1].filename.replace("\\", "/")
    else:
        assert all(edges["source"]) and all(edges["target"]) and len(edges)


def test_real_ontologies_match_a_plain_split(data):
    for path in [data / "drugcell/drugcell_ont.txt", *data.glob("reactome/*.txt")]:
        expected = [line.split("\t")[1::-1] for line in path.read_text().splitlines()]
        edges = gffn.read_edges(path, reverse=True)
        assert edges[["source", "target"]].to_numpy().tolist() == expected
        assert "weight" not in edges


def test_importing_gffn_imports_no_optional_library():
    code = (
        "import gffn, sys; print({'pandas', 'networkx', 'matplotlib'} & {*sys.modules})"
    )
    assert subprocess.check_output([sys.executable, "-c", code]).strip() == b"set()"
