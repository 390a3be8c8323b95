"""Reads a column of weights, with a decimal point or a decimal comma."""

import re

import numpy as np
from jaxtyping import Float

from ..graph import Indices

_MISSING = {"", "na", "n/a", "#n/a", "nan", "null", "none"}
_NUMBER = re.compile(r"[-+\N{MINUS SIGN}]?[.,]?\d[\d.,]*([eE][-+]?\d+)?")


def is_number(cell: str) -> bool:
    return bool(_NUMBER.fullmatch(cell))


def is_missing(cell: str) -> bool:
    return cell.lower() in _MISSING


def are_numbers(cells: np.ndarray) -> bool:
    """Whether most of the first cells that hold anything hold numbers."""
    given = [cell for cell in cells[:1000] if not is_missing(cell)]
    return 2 * sum(map(is_number, given)) > len(given)


def _grouped(mark: str) -> re.Pattern[str]:
    """Matches a number whose thousands are set off by `mark`."""
    return re.compile(rf"[-+]?[1-9]\d{{0,2}}(\{mark}\d{{3}})+([^\d{mark}]\d*)?")


def _decimal_mark(cells: list[str], lines: Indices, separator: str) -> str:
    marked = {mark: [cell for cell in cells if mark in cell] for mark in ".,"}
    mark = "," if marked[","] else "."
    # 1,234 may always be a thousand. 1.234 may be one among whole numbers where
    # semicolons separate the columns, as they do in countries with decimal commas.
    may_group = mark == "," or (separator == ";" and any(map(str.isdigit, cells)))
    own = marked[mark]
    if all(marked.values()) or (
        own and may_group and all(map(_grouped(mark).fullmatch, own))
    ):
        raise ValueError(
            f"In the weight {own[0]!r} on line {lines[cells.index(own[0])]}, {mark!r} "
            'could mark decimals or thousands. Pass `decimal=","` or `decimal="."`.'
        )
    return mark


def parse_weights(
    column: np.ndarray, lines: Indices, separator: str, decimal: str | None
) -> Float[np.ndarray, " edges"]:
    """NaN stands for a weight that is left out."""
    cells = [cell.replace("\N{MINUS SIGN}", "-") for cell in column.tolist()]
    decimal = decimal or _decimal_mark(cells, lines, separator)
    thousands = "," if decimal == "." else "."
    grouped = _grouped(thousands)

    def parse(cell: str) -> float:
        if thousands in cell:
            if not grouped.fullmatch(cell):
                return np.inf
            cell = cell.replace(thousands, "")
        try:
            return float(cell.replace(",", "."))
        except ValueError:
            return np.nan if is_missing(cell) else np.inf

    weights = np.fromiter(map(parse, cells), float, len(cells))
    for row in np.flatnonzero(np.isinf(weights)):
        raise ValueError(
            f"The weight {column[row]!r} on line {lines[row]} is not a finite number "
            f"with the decimal mark {decimal!r}."
        )
    return weights
