"""Finds a table's separator and header from its first lines."""

from collections.abc import Mapping, Sequence
from statistics import median_low
from typing import NamedTuple

from ..graph import listing
from ..intake import as_title
from ._cells import SEPARATORS, is_comment, split_cells
from ._weights import is_missing, is_number

Rows = dict[int, list[str]]
"""The cells of some lines, by their numbers."""


class Dialect(NamedTuple):
    separator: str
    start: int
    """The number of the table's first line."""
    width: int
    ends: tuple[str, str] | None
    """The titles of the source and the target, if the first row has them."""
    above: Rows
    """The lines that were passed over."""


def readings_of(lines: Mapping[int, str], separator: str | None) -> dict[str, Rows]:
    """What each possible separator makes of the lines."""
    return {
        option: {number: split_cells(line, option) for number, line in lines.items()}
        for option in ([separator] if separator else SEPARATORS)
    }


def titled_dialect(
    readings: dict[str, Rows], headers: Sequence[tuple[str, str]]
) -> Dialect | None:
    """The dialect under the first line that has one of these pairs of titles."""
    for separator, lines in readings.items():
        if separator == " " and " " not in _fitting(readings):
            break
        for number, cells in lines.items():
            titles = [title for title in map(as_title, cells) if title]
            ends = next((pair for pair in headers if set(pair) <= set(titles)), None)
            # "Edges from genes to terms" is a title; it is no header of five columns.
            is_prose = separator == " " and len(titles) > _usual_width(_rows(lines))
            if ends and (not is_prose or set(ends) == set(titles[:2])):
                return _dialect(lines, separator, number, ends)
    return None


def untitled_dialect(readings: dict[str, Rows]) -> Dialect:
    fitting = _fitting(readings)
    if not fitting:
        raise ValueError(
            "Its first lines do not have two columns separated by "
            f"{listing([*readings])}. If it is an edge list, pass its `separator`."
        )
    if len(fitting) > 1:
        raise ValueError(
            f"Its columns could be separated by any of {listing(fitting)}. Pass "
            "`separator`."
        )
    lines = readings[fitting[0]]
    return _dialect(lines, fitting[0], min(_rows(lines)), None)


def _dialect(
    lines: Rows, separator: str, start: int, ends: tuple[str, str] | None
) -> Dialect:
    width = max(len(cells) for number, cells in lines.items() if number >= start)
    above = {number: cells for number, cells in lines.items() if number < start}
    return Dialect(separator, start, width, ends, above)


def _filled(cells: list[str]) -> int:
    return sum(map(bool, cells))


def _rows(lines: Rows) -> Rows:
    """The lines that could be edges."""
    return {
        number: cells
        for number, cells in lines.items()
        if _filled(cells) >= 2 and not is_comment(cells[0])
    }


def _usual_width(rows: Rows) -> int:
    return median_low(map(len, rows.values()))


def _fitting(readings: dict[str, Rows]) -> list[str]:
    """The separators that split most lines, less those that the file speaks against."""
    tables = {}
    for separator, lines in readings.items():
        rows = _rows(lines)
        whole = sum(_filled(c) == 1 and c[0][:1] not in "#%" for c in lines.values())
        if len(rows) >= max(whole, 1):
            tables[separator] = rows
    if len(readings) == 1:
        return [*tables]
    marks = [separator for separator in tables if not separator.isspace()]
    for blank in {"\t", " "} & tables.keys():
        if any(_pads(tables[blank], mark) for mark in marks):
            del tables[blank]
    if "\t" in tables:  # no name holds a tab
        return ["\t"]
    if "," in marks and any(_has_decimal_commas(tables[m]) for m in marks if m != ","):
        marks.remove(",")
    # A separator splits every line of its table, so one that skips a line gives way.
    marks = [
        mark
        for mark in marks
        if not any(_skips(tables[mark], tables[other]) for other in marks)
    ] or marks
    if " " in tables and _spaces_fit(tables[" "], {m: tables[m] for m in marks}):
        return [*marks, " "]
    return marks


def _pads(rows: Rows, mark: str) -> bool:
    """Whether the white space only stands beside the mark, as in `a, b`."""
    padded = sum(c[0].endswith(mark) or c[1].startswith(mark) for c in rows.values())
    return 2 * padded > len(rows)


def _has_decimal_commas(rows: Rows) -> bool:
    """Whether most rows have commas in numbers behind the two names, and only there."""
    decimal = sum(
        all(
            place > 1 and is_number(cell)
            for place, cell in enumerate(row)
            if "," in cell
        )
        for row in rows.values()
    )
    return 2 * decimal > len(rows)


def _skips(rows: Rows, other: Rows) -> bool:
    first = min(rows)
    return any(number > first and number not in rows for number in other)


def _spaces_fit(rows: Rows, marks: dict[str, Rows]) -> bool:
    """Names and prose hold spaces too, but those seldom make columns of a table."""
    disputed = {number for table in marks.values() for number in table}
    if disputed:
        rows = {number: cells for number, cells in rows.items() if number in disputed}
    if not rows:
        return False
    width = _usual_width(rows)
    even = [cells for cells in rows.values() if len(cells) == width]
    if not marks:
        return width <= 3 or len(even) >= len(rows) - 1  # all but a header or a title
    if any(len(rows.get(number, ())) != width for number in sorted(disputed)[1:]):
        return False
    has_path = not {cells[0] for cells in even}.isdisjoint(cells[1] for cells in even)
    if has_path or ("," in marks and _has_decimal_commas(rows)):
        return True
    # Identifiers often hold a bar, as `TP53|7157` does, and now and then a semicolon.
    return all(
        all(is_number(cell) or is_missing(cell) for cell in rest)
        and ("|" in marks or (";" in source and ";" in target))
        for source, target, *rest in even
    )
