"""`read_edges` on files that are no table of edges, and on compressed ones."""

import gzip
import importlib
import io
import itertools
import traceback

import numpy as np
import pandas as pd
import pytest
import scipy.io
import scipy.sparse
from hypothesis import given, settings
from hypothesis import strategies as st

import gffn

OBO = """format-version: 1.2
remark: is_a: nothing

[Term]
id: GO:1 ! a comment
def: "It says is_a: GO:9." []
is_a: GO:2 {source="x"} ! two
relationship: part_of GO:2 ! two again
relationship:  part_of  GO:3! three
relationship: regulates GO:4
intersection_of: part_of GO:4
is_a: GO:5
[Term]
id: GO:2

is_a: GO:3

[Term]
id: GO:5
is_a: GO:3
is_obsolete: true

[Typedef]
id: part_of
is_a: overlaps
"""


def gaf(*rows):
    return "!gaf-version: 2.2\n" + "".join(
        f'DB\tP1\t{gene}\t{qualifier}\t{term}\tPMID:1\tIDA\t\tP\t"5! end'
        + "\t" * 7
        + "\n"
        for gene, qualifier, term in rows
    )


def mtx(kind, *lines):
    return "\n".join([f"%%MatrixMarket matrix {kind}", "% a comment", *lines])


FILES = {
    "csv": ("source,target\na,h\n", [["a", "h"]]),
    "sif": (
        "a\tpp\th\tNA\nlone name\nh\tpd\tcell cycle\t\t\na\tpd\th\n",
        [["a", "h", "pp|pd"], ["a", "NA", "pp"], ["h", "cell cycle", "pd"]],
    ),
    "gmt": (
        'SET1\tna\tg1\t001\tg1\t\n"SET 2, b"\t\tg1\nEMPTY\tna\n',
        [["g1", "SET1", "na"], ["001", "SET1", "na"], ["g1", "SET 2, b", ""]],
    ),
    "obo": (
        OBO,
        [
            ["GO:1", "GO:2", "is_a|part_of"],
            ["GO:1", "GO:3", "part_of"],
            ["GO:2", "GO:3", "is_a"],
        ],
    ),
    "gaf": (
        gaf(
            ("NA", "enables", "GO:1"),
            ("TP53", "NOT|enables", "GO:1"),
            ("NA", "enables", "GO:1"),
            ("TP53", "NOT", "GO:2"),
            ("NOTCH1", "", "GO:2"),
        ),
        [["NA", "GO:1", "enables"], ["NOTCH1", "GO:2", ""]],
    ),
    "mtx": (
        mtx("coordinate real general", "3 3 3", "1 3 0.5", "1 2 0", "2 3 -2e-3"),
        [["1", "3", 0.5], ["2", "3", -0.002]],
    ),
}


@pytest.fixture
def read(tmp_path):
    def read(name, content, *args, **options):
        path = tmp_path / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return gffn.read_edges(path, *args, **options).to_numpy().tolist()

    return read


@pytest.mark.parametrize("suffix", FILES)
def test_each_format_however_it_is_saved(read, suffix):
    text, edges = FILES[suffix]
    assert read(f"a.{suffix}", text) == edges
    assert read(f"A.{suffix.upper()}", "\ufeff" + text.replace("\n", "\r\n")) == edges
    assert read(f"a.{suffix}", f"A title\n{text}\n\n", skip=1) == edges
    assert read(f"a.{suffix}", text, reverse=True) == [[t, s, *x] for s, t, *x in edges]
    for ending, method in dict(gz="gzip", bz2="bz2", xz="lzma", zst="zstd").items():
        packed = importlib.import_module(f"compression.{method}").compress(
            text.encode()
        )
        assert read(f"a.{suffix}.{ending}", packed) == edges
        with pytest.raises(ValueError, match="cut short"):
            read(f"a.{suffix}.{ending}", packed[:-9])


@pytest.mark.parametrize("format", ["sif", "gmt", "obo", "gaf", "mtx"])
def test_another_suffix_is_refused_with_the_format(read, format):
    text, edges = FILES[format]
    if format == "gmt":
        text, edges = "S\tna\tg1\tg2\n", [["g1", "S", "na"], ["g2", "S", "na"]]
    with pytest.raises(ValueError, match=f'format="{format}"'):
        read("a.txt", text)
    assert read("a.txt", text, format) == edges


def test_sif_with_spaces_or_a_header(read):
    edges = [["a", "h", "pp"], ["a", "y", "pp"]]
    assert read("a.sif", "a  pp h y\nlone\n") == edges
    assert read("a.sif", "Source\tKind\tTarget\na\tpp\th\ty\n") == edges


@pytest.mark.parametrize("sparse", [scipy.sparse.coo_array, np.asarray])
def test_what_scipy_writes(read, sparse):
    file = io.BytesIO()
    scipy.io.mmwrite(file, sparse([[0, 2, 0], [0, 0, -1], [0, 0, 0]]))
    assert read("a.mtx", file.getvalue()) == [["1", "2", 2], ["2", "3", -1]]


def test_a_symmetric_pattern_has_both_directions_and_no_weight(read):
    text = mtx("coordinate pattern symmetric", "2 2 1", "2 1")
    assert sorted(read("a.mtx", text)) == [["1", "2"], ["2", "1"]]


@pytest.mark.parametrize(
    ("rows", "columns", "index", "header"),
    [
        (["x1", "x2", "x3"], ["h1", "h 2"], True, True),
        (["NA", "001", "b"], ["NA", "001", "b"], True, True),
        (["a", "b", "c"], ["c", "a", "b"], True, True),
        (["7157", "472", "1"], ["p", "q"], True, True),
        (["a", "b", "c"], ["a", "b", "c"], False, True),
        (["a", "b", "c"], ["a", "b", "c"], True, False),
        (["0", "1", "2"], ["0", "1", "2"], True, True),
        (["0", "1", "2"], ["0", "1", "2"], False, False),
        (["row 0", "row 1", "row 2"], ["column 0", "column 1"], False, False),
    ],
)
def test_matrices_as_pandas_writes_them(read, rows, columns, index, header):
    values = np.array([[0, 1.5, 1.5], [0, 0, -2], [0, 0, 0]])[:, : len(columns)]
    frame = pd.DataFrame(values, rows, columns)
    edges = [[s, t, w] for (s, t), w in frame.stack().items() if w]
    for separator, decimal, is_blank in itertools.product(",;\t ", ".,", [False, True]):
        if separator == " " and is_blank:
            continue
        text = frame.where((frame != 0) | (not is_blank)).to_csv(
            sep=separator, decimal=decimal, index=index, header=header
        )
        assert read("a.csv", text, "matrix") == edges, text
        with pytest.raises(ValueError, match='format="matrix"'):
            read("a.csv", text)


@pytest.mark.parametrize(
    "text",
    [
        '"a" "b"\n"a" FALSE TRUE\n"b" FALSE FALSE\n',
        '"","a","b"\n"1",0,1\n"2",NA,0\n',
        "A title\n\nnode;a;b;\na;0;1;\n;;;\nb;0;0;\n",
    ],
)
def test_matrices_from_r_and_spreadsheets(read, text):
    assert read("a.csv", text, "matrix") == [["a", "b", 1]]


@pytest.mark.parametrize(
    ("text", "edges"),
    [
        ("0,1,2\n0,0,1\n0,0,0\n0,0,0\n", [["0", "2", 1]]),
        ("gene,p,q\n7157,1,0\n472,0,0\n", [["7157", "p", 1]]),
        ("gene,10,20\na,1,0\nb,0,0\n", [["a", "10", 1]]),
    ],
)
def test_numbers_that_could_be_names_need_header(read, text, edges):
    with pytest.raises(ValueError, match="header=True"):
        read("a.csv", text, "matrix")
    assert read("a.csv", text, "matrix", header=True) == edges


@pytest.mark.parametrize(
    ("format", "text", "cause"),
    [
        ("sif", "a pp h\nh y\n", "Line 2 needs"),
        ("sif", "a\tpp\th\nh pp y\n", "Line 2 needs"),
        ("sif", "a\nb\n", "no edges"),
        ("gmt", "S,na,g1\n", "no tabs"),
        ("gmt", "S\tna\tg1\nT na g2\n", "Line 2 needs"),
        ("gaf", "!x\nDB\tP1\tTP53\tGO:1\tPMID:1\n", "Line 2 needs"),
        ("obo", "[Term]\nis_a: GO:1\n", "no `id`"),
        ("obo", "[Term]\nid: GO:2\nis_a: GO:1 one\n", "no term's id"),
        ("mtx", mtx("coordinate real general", "2 2 1", "1 2 0,5"), "Line 4"),
        ("mtx", mtx("coordinate integer general", "2 2 1", "1 2 1.5"), "Line 4"),
        ("mtx", mtx("coordinate real general", "2 2 2", "1 2 1"), "Truncated"),
        ("mtx", mtx("coordinate complex general", "2 2 1", "1 2 1 1"), "real"),
        ("mtx", mtx("array real general", "9000 9000", "1"), "too short"),
        ("mtx", mtx("array real general", "90000 90000", "1"), "limit"),
        ("mtx", mtx("coordinate real general", "3 2 1", "1 1 1"), "one node or two"),
        ("matrix", ",a,b\na,0,x\nb,0,0\n", "'x' on line 2"),
        ("matrix", "0,1,1\n0,0,1\n0,0\n", "Line 3 has 2 cells"),
        ("matrix", ",a,a\nx,0,1\ny,1,1\n", "'a' occurs 2 times"),
        ("matrix", ",p,q\na,1,0\nb,1,1\nAll,2,1\n", "adds up"),
        ("matrix", ",0,1\na,1,0\nb,1,1\n", "Name both sides"),
        ("table", gzip.compress(b"a,b\n", mtime=0), r"must end in one of \.gz"),
    ],
    ids=lambda value: repr(value)[-20:],
)
def test_refusals(read, format, text, cause):
    with pytest.raises(ValueError, match=f"Cannot read .*{cause}"):
        read("a.txt", text, format)


def test_wrong_options(read):
    with pytest.raises(ValueError, match="must be one of"):
        read("a.csv", "a,b", "csv")
    with pytest.raises(TypeError, match="reverse=True"):
        read("a.csv", "a,b", True)
    with pytest.raises(ValueError, match="do not apply"):
        read("a.sif", "a,pp,b", separator=",")


PIECES = [*'ab012,,;\t\t "\n\n\n#!', "[Term]\n", "id: ", "is_a: ", "0.5"]


@settings(max_examples=400)
@given(
    st.sampled_from([None, "matrix", "sif", "gmt", "obo", "gaf", "mtx"]),
    st.lists(st.sampled_from(PIECES), max_size=20),
)
def test_any_text_gives_edges_or_a_refusal(tmp_path_factory, format, pieces):
    path = tmp_path_factory.getbasetemp() / "any.txt"
    start = mtx("coordinate real general", "") if format == "mtx" else ""
    path.write_text(start + "".join(pieces))
    try:
        edges = gffn.read_edges(path, format)
    except ValueError as error:
        frames = traceback.extract_tb(error.__context__.__traceback__)
        assert "gffn/io" in frames[-1].filename.replace("\\", "/")
    else:
        assert all(edges["source"]) and all(edges["target"]) and len(edges)


def test_reactome_gene_sets_join_its_relations(data):
    path = data / "reactome/ReactomePathways.gmt.gz"
    with gzip.open(path, "rt") as file:
        rows = [line.rstrip("\n").split("\t") for line in file]
    edges = gffn.read_edges(path)
    expected = {(gene, name.strip(), id) for name, id, *genes in rows for gene in genes}
    assert {*edges.itertuples(index=False, name=None)} == expected


def test_a_real_mask_matches_numpy(data):
    path = data / "nest/cell2mutation.txt.gz"
    edges = gffn.read_edges(path, "matrix")
    places = np.argwhere(np.loadtxt(path, delimiter=","))
    assert edges["source"].tolist() == [f"row {row}" for row in places[:, 0]]
    assert edges["target"].tolist() == [f"column {column}" for column in places[:, 1]]
