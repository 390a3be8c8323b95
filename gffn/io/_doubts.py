"""Refuses a table that has a second reading, and names the option that settles it."""

import re

import numpy as np

from ..graph import Indices, listing
from ..intake import as_title
from ._cells import are_placeholders, is_comment
from ._dialect import Dialect, Rows
from ._weights import are_numbers, is_missing, is_number

# Words that head a column of names, and that a node might bear as well.
_TITLE = re.compile(
    r"(source|target|from|to|child|parent|input|output|start|end|head|tail|in|out"
    r"|gene|term|pathway|neuron|name|id)s?"
)
_RELATIONS = {"pp", "pd", "pr", "rc", "cr", "gl", "pm", "mp", "interacts with"}


def check_format(lines: Rows, dialect: Dialect) -> None:
    """SIF, GMT and adjacency lists have targets past the second column."""
    rows = [
        cells
        for number, cells in lines.items()
        if number >= dialect.start and any(cells[1:]) and not is_comment(cells[0])
    ]
    first, second = ({cells[place] for cells in rows} for place in (0, 1))
    further = {cell for cells in rows for cell in cells[2:] if not is_missing(cell)}
    if not further:
        return
    # Each of these formats has one line for a node, however many neighbours it has.
    widths = {sum(map(bool, cells[2:])) for cells in rows}
    are_lists = len(widths) > 1 and len(first) == len(rows)
    are_names = not any(map(is_number, further))
    if not first.isdisjoint(second):
        if are_lists and not further.isdisjoint(first | second):
            raise ValueError(
                "Its lines seem to list several targets each. Write one edge on each "
                'line, or pass `format="table"` if only the second column has targets.'
            )
        return
    if all(is_missing(cell) or cell.startswith("http") for cell in second):
        format = "gmt"
    elif second <= _RELATIONS or (are_names and not first.isdisjoint(further)):
        format = "sif"
    elif are_lists and max(widths) > 1 and dialect.separator == "\t":
        format = "gmt"
    else:
        return
    raise ValueError(
        f"Its second column, {listing(sorted(second))}, may not hold the targets. Pass "
        f'`format="{format}"`, or `format="table"` if it does.'
    )


def are_nodes(cells: np.ndarray, ends: list[int]) -> bool:
    """Whether an end of the first row is an end in a row that differs from it."""
    others = cells[~(cells == cells[0]).all(1)]
    return not set(cells[0, ends]).isdisjoint(others[:, ends].ravel())


def _is_clear(cells: np.ndarray, ends: list[int], dialect: Dialect) -> bool:
    """Titles occur once in a file, and the names of nodes recur."""
    first, rest = cells[0], cells[1:]
    if dialect.ends:
        return "weight" in map(as_title, first) or not are_nodes(cells, ends)
    if not all(first[ends]) or all(_TITLE.fullmatch(as_title(c)) for c in first[ends]):
        return False
    if len(rest) and are_placeholders(titles := [cell for cell in first if cell]):
        # Lists of numbered nodes often start with 0, 1 or 1, 2, and then go on alike.
        is_usual = len(titles) == 2 or titles[0] == "1"
        is_alike = all(
            are_numbers(rest[:, end]) == is_number(first[end]) for end in ends
        )
        is_repeated = (rest[:, ends] == first[ends]).all(1).any()
        return is_usual and is_alike and not is_repeated and are_nodes(cells, ends)
    return are_nodes(cells, ends) or any(
        (place > 1 and cell and cell in rest[:, place])
        or (is_number(cell) and (not len(rest) or are_numbers(rest[:, place])))
        for place, cell in enumerate(first)
    )


def check_first_row(
    cells: np.ndarray, lines: Indices, ends: list[int], dialect: Dialect
) -> None:
    if not _is_clear(cells, ends, dialect):
        raise ValueError(
            f"Line {lines[0]}, {listing([*cells[0]])}, could be a header or an edge. "
            "Pass `header=True` or `header=False`, or the titles of the source and the "
            f"target as `header=(..., ...)`; if it is neither, pass `skip={lines[0]}`."
        )
    names = set(cells[:, ends].ravel()) if dialect.above else set()
    for number, above in reversed(dialect.above.items()):
        if any(cell and cell in names for cell in above[:2]):
            raise ValueError(
                f"Line {number} names a node, but stands above the table. If it is a "
                f"title, pass `skip={lines[0] - 1}`; if the file has no header, pass "
                "`header=False`."
            )


def check_for_index(cells: np.ndarray, has_header: bool) -> None:
    if cells.shape[1] < 3 or not are_numbers(cells[:, 0]):
        return
    first, second, third = map(set, cells.T[:3])
    has_path = not second.isdisjoint(third) and (cells[:, 1] != cells[:, 2]).all()
    counts = len(third) > 1 and are_placeholders(cells[:, 0].tolist())
    if (has_path and (counts or second.isdisjoint(first))) or (
        counts and not are_numbers(cells[:, 2])
    ):
        advice = (
            "Pass the titles of the source and the target as `header=(..., ...)`."
            if has_header
            else "Add a header with `source` and `target`, or pass `header=False` if "
            "that column holds the sources."
        )
        raise ValueError(f"Its first column seems to number the rows. {advice}")


def check_for_split_weights(cells: np.ndarray, lines: Indices, separator: str) -> None:
    if separator != "," or cells.shape[1] != 4:
        return
    whole, fraction = cells[:, 2], cells[:, 3]
    if all(cell.lstrip("-").isdecimal() for cell in whole) and all(
        map(str.isdecimal, filter(None, fraction))
    ):
        row = np.argmax(fraction != "")
        raise ValueError(
            f"On line {lines[row]}, {whole[row]},{fraction[row]} could be one weight or "
            "two columns. A decimal comma needs quotes or another separator; for two "
            "columns of text, pass `header=False`."
        )
