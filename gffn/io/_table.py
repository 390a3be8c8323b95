"""Tables with an edge on each line, as people save them."""

import io
import re
from collections.abc import Mapping
from typing import Any

import numpy as np
lazy import pandas as pd

from ..graph import Indices, check_limit, listing
from ..intake import ENDS, ONTOLOGY, as_title
from . import _doubts as doubts
from ._cells import are_placeholders, first_lines, is_comment, numbered_lines
from ._dialect import Dialect, readings_of, titled_dialect, untitled_dialect
from ._matrix import looks_like_matrix
from ._weights import are_numbers, parse_weights

# `networkx.write_edgelist` puts its separator and a Python dict behind the two names.
_ATTRIBUTES = re.compile(r"(.+?)([\s,;|:])(\{(?:['\"].*)?\})")
_WEIGHT = re.compile(r"""[{ ]['"]weight['"]: *(?:np\.\w+\()?['"]?([^,'")}]*)""")


def read_table(
    text: str, header: Any, separator: str | None, decimal: str | None, is_sure: bool
) -> tuple[pd.DataFrame, bool]:
    """The edges, and whether their titles fix their direction.

    Unless `is_sure`, a file that reads as well in another format is refused.
    """
    check_limit("edges", text.count("\n") - 1)
    top = first_lines(text)
    if not header and (found := _separator_before_attributes(top)):
        return _read_with_attributes(text, separator or found), False
    if isinstance(header, bool | None):
        headers = [] if header is False else ENDS
    else:
        headers = [(as_title(header[0]), as_title(header[1]))]
    readings = readings_of(top, separator)
    dialect = titled_dialect(readings, headers)
    if dialect is None:
        if not isinstance(header, bool | None):
            raise ValueError(f"No line near its top has the titles {listing(header)}.")
        if not is_sure and looks_like_matrix(top, separator):
            raise ValueError(
                'It could be a matrix or a table of edges. Pass `format="matrix"` or '
                '`format="table"`.'
            )
        dialect = untitled_dialect(readings)
        if not is_sure and not header:
            doubts.check_format(readings[dialect.separator], dialect)
    cells, lines = _read_cells(text, dialect)
    if (dialect.ends or header) and _lacks_corner(cells, lines, top, dialect.separator):
        cells[0] = np.roll(cells[0], 1)
    return _as_edges(cells, lines, dialect, header, decimal), dialect.ends == ONTOLOGY


def _with_attributes(line: str) -> re.Match[str] | None:
    # On a line with another ending the pattern would backtrack at every brace.
    line = line.rstrip()
    return _ATTRIBUTES.fullmatch(line) if line.endswith("}") else None


def _separator_before_attributes(top: Mapping[int, str]) -> str | None:
    rows = (line for line in top.values() if line.strip() and not is_comment(line))
    found = _with_attributes(next(rows, ""))
    return found[2] if found else None


def _read_with_attributes(text: str, separator: str) -> pd.DataFrame:
    rows = []
    for number, line in numbered_lines(text):
        if is_comment(line) or not line.strip():
            continue
        found = _with_attributes(line)
        names = found[1].split(separator.strip(" ") or None) if found else []
        if not found or len(names) != 2 or not all(map(str.strip, names)):
            raise ValueError(
                f"Line {number} needs two names and their attributes, as NetworkX "
                f"writes them. If a name holds {separator!r}, write the file with "
                "another delimiter."
            )
        weight = _WEIGHT.search(found[3])
        rows.append(
            (number, *map(str.strip, names), weight[1] if weight else "", found[3])
        )
    lines, source, target, weight, attributes = np.array(rows, object).T
    edges = pd.DataFrame({"source": source, "target": target})
    if weight.any():
        edges["weight"] = parse_weights(weight, lines.astype(int), separator, ".")
    if any(own.count(":") > bool(w) for own, w in zip(attributes, weight, strict=True)):
        edges["attributes"] = attributes
    return edges


def _read_cells(text: str, dialect: Dialect) -> tuple[np.ndarray, Indices]:
    """The table's rows without the empty ones and comments, and the line number of each."""
    above = dialect.start - 1
    table = text.split("\n", above)[-1]
    try:
        frame = pd.read_csv(
            # Blank lines in place of the titles keep the reader's line numbers true.
            io.StringIO("\n" * above + table.lstrip("# " * bool(dialect.ends))),
            sep=r"\s+" if dialect.separator == " " else dialect.separator,
            names=range(dialect.width + 1),
            skiprows=above,
            dtype=object,
            na_filter=False,
            skip_blank_lines=False,
            skipinitialspace=True,
        )
    except pd.errors.ParserError as error:
        raise ValueError(
            "A line has more cells than the first ones, or a quote is never closed "
            f"({str(error).split('error: ')[-1].strip()})."
        ) from None
    raw = frame.to_numpy()
    cells = np.fromiter(map(str.strip, raw.ravel("F")), object, raw.size)
    cells = cells.reshape(raw.shape, order="F")
    filled = cells.astype(bool)
    if "\n#" in table or "\n%" in table:
        filled[[*map(is_comment, cells[:, 0])]] = False
    rows = np.flatnonzero(filled.any(1))
    return cells[np.ix_(rows, np.flatnonzero(filled.any(0)))], above + 1 + rows


def _lacks_corner(
    cells: np.ndarray, lines: Indices, top: Mapping[int, str], separator: str
) -> bool:
    """Whether the header is a cell short because rows start with an untitled number.

    R writes such tables, and so does pandas with spaces between the columns. The rows
    could instead have a last cell too many, which only some sign of an index rules out.
    """
    titles, rows = cells[0], cells[1:]
    if len(titles) < 3 or titles[-1] or not all(titles[:-1]) or not len(rows):
        return False
    if not all(map(str.isdecimal, rows[:, 0])):
        return False
    return (
        not are_numbers(rows[:, 1])
        or (separator != "," and as_title(titles[-2]) == "weight")
        # pandas leaves the corner empty, and R quotes the number as a name.
        or (top[lines[0]].startswith(" ") and are_placeholders(rows[:, 0].tolist()))
        or (top.get(lines[1], "")[:1] == '"' and len(set(rows[:, 0])) == len(rows))
    )


def _as_edges(
    cells: np.ndarray,
    lines: Indices,
    dialect: Dialect,
    header: object,
    decimal: str | None,
) -> pd.DataFrame:
    titles = [*map(as_title, cells[0])]
    if len(titles) < 2 or not set(dialect.ends or ()) <= set(titles):
        raise ValueError(f"A quote on line {lines[0]} is not closed on that line.")
    if dialect.ends:
        ends = [titles.index(end) for end in dialect.ends]
    else:  # a header leaves an index without a title
        ends = [1, 2] if header and not titles[0] and len(titles) > 2 else [0, 1]
    if header is None:
        doubts.check_first_row(cells, lines, ends, dialect)
    names = [f"column {place + 1}" for place in range(len(titles))]
    is_titled = bool(dialect.ends or header)
    if is_titled:
        _check_titles(titles, cells, lines)
        # Titles such as 0, 1, 2 say no more than none at all.
        is_titled = bool(dialect.ends) or not are_placeholders(titles[ends[0] :])
        names = [
            t if t == "weight" else c for t, c in zip(titles, cells[0], strict=True)
        ]
        # Files that were joined end to end repeat their header.
        is_edge = ~(cells == cells[0]).all(1) | doubts.are_nodes(cells, ends)
        is_edge[0] = False
        cells, lines = cells[is_edge], lines[is_edge]
    if not dialect.ends and header is not False and ends == [0, 1]:
        doubts.check_for_index(cells, has_header=bool(header))
    if not is_titled:
        if header is None:
            doubts.check_for_split_weights(cells, lines, dialect.separator)
        behind = ends[1] + 1
        if [*map(are_numbers, cells.T[behind : behind + 2])] in ([True], [True, False]):
            names[behind] = "weight"
    if not len(cells):
        raise ValueError("It has a header but no edges.")
    _check_names(cells[:, ends], lines)

    columns = {"source": cells[:, ends[0]], "target": cells[:, ends[1]]}
    for place in sorted(range(len(names)), key=lambda place: names[place] != "weight"):
        if place in ends or not (name := names[place]):
            continue
        if name == "weight":
            column = parse_weights(cells[:, place], lines, dialect.separator, decimal)
        else:
            column = cells[:, place]
        while name in columns:
            name += "'"
        columns[name] = column
    return pd.DataFrame(columns)


def _check_titles(titles: list[str], cells: np.ndarray, lines: Indices) -> None:
    known = {"weight", *(end for pair in ENDS for end in pair)}
    if repeated := sorted(title for title in known if titles.count(title) > 1):
        raise ValueError(f"Its header has the title {repeated[0]!r} twice.")
    # Only an index, which comes first, may go without a title.
    if not titles[-1]:
        raise ValueError(
            f"Line {lines[np.argmax(cells[:, -1] != '')]} has more cells than the "
            "header. Every column needs a title, and a name or a decimal comma that "
            "holds the separator needs quotes."
        )


def _check_names(pairs: np.ndarray, lines: Indices) -> None:
    for row in np.flatnonzero(~pairs.astype(bool).all(1)):
        raise ValueError(
            f"Line {lines[row]} needs a source and a target, but has "
            f"{listing([*pairs[row]])}."
        )
    if "\n" in "".join(pairs.ravel()):
        row = next(row for row, pair in enumerate(pairs) if "\n" in "".join(pair))
        raise ValueError(f"A quote on line {lines[row]} is not closed on that line.")
