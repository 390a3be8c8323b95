"""Finds an edge list's separator and header from its first lines."""

import csv
from collections.abc import Sequence
from typing import NamedTuple

from ..graph import listing

# Titles that say which end is which. A child feeds its parent, as in an ontology.
ONTOLOGY = ("child", "parent")
ENDS = [("source", "target"), ("from", "to"), ONTOLOGY, ("src", "dst"), ("pre", "post")]

_SEPARATORS = ("\t", ";", "|", ",", " ")
_SAMPLE = 200


class Layout(NamedTuple):
    separator: str
    """A space stands for any run of white space."""
    start: int
    """The number of lines above the table's first row."""
    width: int
    ends: tuple[str, str] | None
    """The titles of the source and the target, if the first row has them."""
    above: list[list[str]]
    """The cells of the lines that were passed over."""


def as_title(cell: str) -> str:
    """`numpy.savetxt` writes a `#` before the header."""
    return cell.lstrip("# ").strip().lower()


def _cells(line: str, separator: str) -> list[str]:
    if separator == " ":
        line = " ".join(line.split())
    try:
        cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
    except csv.Error as error:
        raise ValueError(f"It is not a table of edges: {error}.") from None
    return [cell.strip() for cell in cells]


def _filled(cells: list[str]) -> int:
    return sum(map(bool, cells))


def is_comment(first_cell: str) -> bool:
    """A name may start with `#`, but not with `#` and a space."""
    return first_cell[:2] in ("#", "# ")


def _is_row(cells: list[str]) -> bool:
    return _filled(cells) >= 2 and not is_comment(cells[0])


def _only_separator(tables: dict[str, list[list[str]]]) -> str:
    """The separator that splits most lines, for a file without a known header."""
    widths = {}
    for separator, table in tables.items():
        counts = [_filled(cells) for cells in table if _is_row(cells)]
        others = sum(_filled(cells) == 1 and cells[0][:1] != "#" for cells in table)
        if len(counts) >= max(others, 1):
            widths[separator] = sorted(counts)[(len(counts) - 1) // 2]
    # Names hold spaces and commas far more often than tabs, and prose is no table.
    if len(tables) > 1 and " " in widths and (len(widths) > 1 or widths[" "] > 3):
        del widths[" "]
    if "\t" in widths:
        return "\t"
    best = [s for s, width in widths.items() if width == max(widths.values())]
    if not best:
        raise ValueError(
            f"Its first lines do not have two columns separated by {listing([*tables])}."
            " If it is an edge list, pass its `separator`."
        )
    if len(best) > 1:
        raise ValueError(
            f"Its columns could be separated by any of {listing(best)}. Pass `separator`."
        )
    return best[0]


def find_layout(
    text: str, separator: str | None, headers: Sequence[tuple[str, str]]
) -> Layout:
    """`headers` are the pairs of titles that mark a line as the header."""
    lines = text.split("\n", _SAMPLE)[:_SAMPLE]
    tables = {
        option: [_cells(line, option) for line in lines]
        for option in ([separator] if separator else _SEPARATORS)
    }

    def layout(separator: str, start: int, ends: tuple[str, str] | None) -> Layout:
        table = tables[separator]
        width = max(map(len, table[start:]))
        return Layout(separator, start, width, ends, table[:start])

    for option, table in tables.items():
        # "Edges from genes to terms" is a title; it is no header of five columns.
        if option == " " and _only_separator(tables) != " ":
            break
        for start, cells in enumerate(table):
            titles = [title for title in map(as_title, cells) if title or option != " "]
            ends = next((pair for pair in headers if set(pair) <= set(titles)), None)
            if ends and (option != " " or set(ends) == set(titles[:2])):
                return layout(option, start, ends)
    separator = _only_separator(tables)
    return layout(separator, [*map(_is_row, tables[separator])].index(True), None)
