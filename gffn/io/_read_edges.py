"""Edge lists, as people save them."""

import io
import re
from typing import TYPE_CHECKING

import numpy as np

from ..graph import Indices, check_limit, listing
from ._files import PathLike, read_text, reading
from ._layout import ENDS, ONTOLOGY, Layout, as_title, find_layout, is_comment
from ._weights import are_numbers, is_number, parse_weights

if TYPE_CHECKING:
    import pandas as pd

# Words that head a column of names, and that a node might bear as well.
_TITLE = re.compile(
    r"(source|target|from|to|child|parent|input|output|start|end|head|tail|in|out"
    r"|gene|term|pathway|neuron|name|id)s?"
)


def read_edges(
    path: PathLike,
    reverse: bool = False,
    *,
    header: bool | tuple[str, str] | None = None,
    separator: str | None = None,
    decimal: str | None = None,
    skip: int = 0,
    encoding: str = "utf-8-sig",
) -> "pd.DataFrame":
    """Reads an edge list into the table that `from_edges` takes.

    Names stay text, without the spaces around them. No edge is dropped or merged. The
    options are needed only where a file is ambiguous, and then the error names one.

    **Arguments:**

    - `reverse`: turns each edge round, for files that put the parent first. Under a
      header with `parent` and `child` the child feeds the parent either way.
    - `header`: whether the table starts with a row of titles, or the titles of the
      source and the target. Without known titles these are the first two columns.
    - `separator`: one character; `" "` stands for any run of white space.
    - `decimal`: `"."` or `","`.
    - `skip`: the number of lines to ignore at the top.

    **Returns:** a DataFrame of `source`, `target`, `weight` if the file has one, and
    its other columns as text.
    """
    if decimal not in (None, ".", ","):
        raise ValueError(f"`decimal` must be '.' or ',', but got {decimal!r}.")
    if separator is not None and (len(separator) != 1 or separator in '"\r\n'):
        raise ValueError(f"`separator` must be one character, but got {separator!r}.")
    headers = [] if header is False else ENDS
    if not isinstance(header, bool | None):
        if not isinstance(header, tuple | list) or len(header) != 2:
            raise TypeError(
                f"`header` must be True, False or two titles, but got {header!r}."
            )
        headers = [(as_title(header[0]), as_title(header[1]))]

    with reading(path):
        *skipped, text = read_text(path, encoding).split("\n", max(skip, 0))
        if not text.strip() or len(skipped) < skip:
            raise ValueError("It is empty.")
        if "\0" in text:
            raise ValueError('It is not text, or it needs `encoding="utf-16-le"`.')
        layout = find_layout(text, separator, headers)
        if layout.ends is None and not isinstance(header, bool | None):
            raise ValueError(f"No line near its top has the titles {listing(header)}.")
        cells, lines = _read_cells(text, layout, len(skipped))
        edges = _as_edges(cells, lines, layout, header, decimal)
    if reverse and layout.ends != ONTOLOGY:
        edges["source"], edges["target"] = edges["target"], edges["source"]
    return edges


def _read_cells(text: str, layout: Layout, skip: int) -> tuple[np.ndarray, Indices]:
    """The table's rows without the empty ones and comments, and the line number of each."""
    import pandas as pd

    check_limit("edges", text.count("\n") - layout.start - 1)
    above, table = skip + layout.start, text.split("\n", layout.start)[-1]
    try:
        frame = pd.read_csv(
            # Blank lines in place of the titles keep the reader's line numbers true.
            io.StringIO("\n" * above + table.lstrip("# " * bool(layout.ends))),
            sep=r"\s+" if layout.separator == " " else layout.separator,
            names=range(layout.width + 1),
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
    if "\n#" in table:
        filled[[*map(is_comment, cells[:, 0])]] = False
    rows = np.flatnonzero(filled.any(1))
    return cells[np.ix_(rows, np.flatnonzero(filled.any(0)))], above + 1 + rows


def _as_edges(
    cells: np.ndarray,
    lines: Indices,
    layout: Layout,
    header: object,
    decimal: str | None,
) -> "pd.DataFrame":
    import pandas as pd

    titles = [*map(as_title, cells[0])]
    if len(titles) < 2 or not set(layout.ends or ()) <= set(titles):
        raise ValueError(f"A quote on line {lines[0]} is not closed on that line.")
    if layout.ends:
        ends = [titles.index(end) for end in layout.ends]
    else:  # a header leaves an index without a title
        ends = [1, 2] if header and not titles[0] and len(titles) > 2 else [0, 1]
    if header is None:
        _check_first_row(cells, lines, ends, layout)
    if layout.ends or header:
        _check_titles(titles, cells, lines)
        names = [
            t if t == "weight" else c for t, c in zip(titles, cells[0], strict=True)
        ]
        # Files that were joined end to end repeat their header.
        is_edge = ~(cells == cells[0]).all(1) | _are_nodes(cells[0, ends], cells, ends)
        is_edge[0] = False
        cells, lines = cells[is_edge], lines[is_edge]
    else:
        names = [f"column {place + 1}" for place in range(len(titles))]
        if [*map(are_numbers, cells.T[2:4])] in ([True], [True, False]):
            names[2] = "weight"
        elif header is None:
            _check_for_index(cells)
    if not len(cells):
        raise ValueError("It has a header but no edges.")
    _check_names(cells[:, ends], lines)

    columns = {"source": cells[:, ends[0]], "target": cells[:, ends[1]]}
    for place in sorted(range(len(names)), key=lambda place: names[place] != "weight"):
        if place in ends or not (name := names[place]):
            continue
        if name == "weight":
            column = parse_weights(cells[:, place], lines, layout.separator, decimal)
        else:
            column = cells[:, place]
        while name in columns:
            name += "'"
        columns[name] = column
    return pd.DataFrame(columns)


def _are_nodes(names: object, cells: np.ndarray, ends: list[int]) -> bool:
    """Whether one of the names is an end in a row that differs from the first."""
    others = cells[~(cells == cells[0]).all(1)]
    return not set(names).isdisjoint(others[:, ends].ravel())  # pyright: ignore


def _check_first_row(
    cells: np.ndarray, lines: Indices, ends: list[int], layout: Layout
) -> None:
    """Refuses to guess. Titles occur once in a file, and the names of nodes recur."""
    first, rest = cells[0], cells[1:]
    if layout.ends:
        has_weight = "weight" in map(as_title, first)
        is_clear = has_weight or not _are_nodes(first[ends], cells, ends)
    elif all(_TITLE.fullmatch(as_title(cell)) for cell in first[ends]):
        is_clear = False
    else:
        is_clear = _are_nodes(first[ends], cells, ends) or any(
            (place > 1 and cell and cell in rest[:, place])
            or (is_number(cell) and (not len(rest) or are_numbers(rest[:, place])))
            for place, cell in enumerate(first)
        )
    if not is_clear:
        raise ValueError(
            f"Line {lines[0]}, {listing([*first])}, could be a header or an edge. Pass "
            "`header=True` or `header=False`, or the titles of the source and the "
            f"target as `header=(..., ...)`; if it is neither, pass `skip={lines[0]}`."
        )
    for back, above in enumerate(reversed(layout.above), 1):
        if any(cell and cell in cells[:, ends] for cell in above[:2]):
            raise ValueError(
                f"Line {lines[0] - back} names a node, but stands above the table. If "
                f"it is a title, pass `skip={lines[0] - 1}`; if the file has no header, "
                "pass `header=False`."
            )


def _check_for_index(cells: np.ndarray) -> None:
    if cells.shape[1] > 2 and are_numbers(cells[:, 0]):
        first, second, third = map(set, cells.T[:3])
        if second.isdisjoint(first) and not second.isdisjoint(third):
            raise ValueError(
                "Its first column seems to number the rows. Add a header with `source` "
                "and `target`, or pass `header=False` if that column holds the sources."
            )


def _check_titles(titles: list[str], cells: np.ndarray, lines: Indices) -> None:
    known = {"weight", *(end for pair in ENDS for end in pair)}
    if repeated := sorted(title for title in known if titles.count(title) > 1):
        raise ValueError(f"Its header has the title {repeated[0]!r} twice.")
    # Only an index, which comes first, may go without a title.
    if not titles[-1]:
        raise ValueError(
            f"Line {lines[np.argmax(cells[:, -1] != '')]} has more cells than the "
            "header. A name or a decimal comma that holds the separator needs quotes."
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
