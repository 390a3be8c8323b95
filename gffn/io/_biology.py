"""SIF, GMT, OBO and GAF. Signal flows from gene to set, and from child to parent."""

import io
import re
from collections.abc import Iterable, Iterator

lazy import obonet
lazy import pandas as pd

from ..graph import check_limit
from ..intake import ENDS, as_title
from ._cells import is_comment, numbered_lines, split_cells

Statement = tuple[str, str, str]
"""A source, a target, and what the file says of the pair."""

_OBO_LINE = re.compile(
    r"^[ \t]*(\[\w+\]|(?:id:|is_a:|is_obsolete:|relationship:[ \t]*part_of[ \t])"
    r"[^!{\n]*)",
    re.MULTILINE,
)


def read_sif(text: str) -> pd.DataFrame:
    """Each line has a source, a relation, and any number of targets."""
    rows = [*_rows(text, "\t" if "\t" in text else " ")]
    if rows and tuple(map(as_title, rows[0][1][:3:2])) in ENDS:
        del rows[0]
    relations = {cells[1] for _, cells in rows if len(cells) > 2}
    for number, (source, *rest) in rows:
        # A lone name has no edge, but a whole line without its tabs would lose one.
        if len(rest) == 1 or not source or (not rest and _holds(source, relations)):
            raise ValueError(
                f"Line {number} needs a source, a relation and a target, or a lone "
                "name. If any line has tabs, only tabs separate them."
            )
    return _each_pair_once(
        "relation",
        ((cells[0], target, cells[1]) for _, cells in rows for target in cells[2:]),
    )


def _holds(name: str, relations: set[str]) -> bool:
    return not relations.isdisjoint(name.split()[1:-1])


def read_gmt(text: str) -> pd.DataFrame:
    """Each line has the name of a set, its description, and its genes."""

    if "\t" not in text:
        raise ValueError("It has no tabs, which must separate the cells of a GMT file.")

    def statements() -> Iterator[Statement]:
        lines = text.split("\n")
        for number, (name, *rest) in _rows(text, "\t"):
            if not name or ("\t" not in lines[number - 1] and len(name.split()) > 2):
                raise ValueError(
                    f"Line {number} needs the name of a set, a description and genes, "
                    f"with tabs between them. If it is a title, pass `skip={number}`."
                )
            for gene in rest[1:]:
                yield gene, name, rest[0]

    return _each_pair_once("description", statements())


def read_gaf(text: str) -> pd.DataFrame:
    """Each line annotates the gene in column 3 with the term in column 5."""

    def statements() -> Iterator[Statement]:
        for number, line in numbered_lines(text):
            if line.lstrip(' "').startswith("!") or not line.strip():
                continue
            cells = [cell.strip(' "') for cell in line.split("\t", 5)]
            if len(cells) < 5 or not all(cells[2:5:2]) or cells[3].startswith("GO:"):
                raise ValueError(
                    f"Line {number} needs a gene in column 3, its qualifiers in column "
                    "4 and a term in column 5, with tabs between the columns."
                )
            if "NOT" not in re.split(r"[|\s]+", cells[3].upper()):
                yield cells[2], cells[4], cells[3]

    return _each_pair_once("qualifier", statements())


def read_obo(text: str) -> pd.DataFrame:
    """Follows `is_a` and `part_of`, as the other relations can close cycles."""
    # obonet tells stanzas apart by blank lines alone, takes exactly one space between
    # words, and logs a warning if the ontology has no name. It gets what bears on edges.
    lines = (" ".join(line.split()) for line in _OBO_LINE.findall(text))
    stanzas = "\n".join(["ontology: edges", *lines]).split("\n[")
    stanzas = "\n\n[".join(stanzas[:1] + [s for s in stanzas if s.startswith("Term]")])
    try:
        terms = obonet.read_obo(io.StringIO(stanzas), ignore_obsolete=False)
    except KeyError:
        raise ValueError("One of its terms has no `id`.") from None
    except ValueError:
        raise ValueError(
            "Each `relationship` must have one relation and one term before its `!`."
        ) from None
    if odd := [term for term in terms if len(term.split()) != 1]:
        raise ValueError(f"{odd[0]!r:.60} is no term's id; a comment starts with `!`.")
    obsolete = {
        term for term, flag in terms.nodes(data="is_obsolete") if flag == "true"
    }
    return _each_pair_once(
        "relation",
        (
            (child, parent, relation)
            for child, parent, relation in terms.edges(keys=True)
            if obsolete.isdisjoint((child, parent))
        ),
    )


def _rows(text: str, separator: str) -> Iterator[tuple[int, list[str]]]:
    """Each line's cells, without the empty ones with which a spreadsheet pads it."""
    for number, line in numbered_lines(text):
        # These formats have no quoting, so a quote counts only around a whole cell.
        if separator == "\t":
            cells = [_unquoted(cell.strip()) for cell in line.split("\t")]
        else:
            cells = split_cells(line, separator)
        while cells and not cells[-1]:
            cells.pop()
        if cells and not is_comment(line):
            yield number, cells


def _unquoted(cell: str) -> str:
    is_quoted = len(cell) > 1 and cell[0] == cell[-1] == '"'
    return cell[1:-1].replace('""', '"').strip() if is_quoted else cell


def _each_pair_once(title: str, statements: Iterable[Statement]) -> pd.DataFrame:
    """A pair that is stated in several ways is one edge, with bars between the ways."""
    pairs: dict[tuple[str, str], str] = {}
    for source, target, label in dict.fromkeys(statements):
        if source and target:
            known = pairs.get((source, target))
            pairs[source, target] = (
                f"{known}|{label}" if known and label else known or label
            )
    check_limit("edges", len(pairs))
    edges = pd.DataFrame([*pairs], columns=["source", "target"])
    edges[title] = [*pairs.values()]
    return edges
