"""Masks and adjacency matrices: rows are sources, and columns are targets."""

import math
import sys
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
from jaxtyping import Float
lazy import pandas as pd

from ..graph import Indices, check_limit, listing
from ._cells import (
    SEPARATORS,
    are_placeholders,
    first_lines,
    is_comment,
    numbered_lines,
    split_cells,
)
from ._weights import is_missing, is_number, parse_weights

_TRUTH = {"true": "1", "false": "0"}


def read_matrix(
    text: str, header: object, separator: str | None, decimal: str | None
) -> pd.DataFrame:
    separator = separator or _separator(first_lines(text))
    cells, lines = _grid(numbered_lines(text), separator)
    has_header = _has_header(cells, lines[0]) if header is None else bool(header)
    has_labels = _has_labels(cells, has_header, is_sure=header is not None)
    top, left = int(has_header), int(has_labels)
    if not cells[top:, left:].size:
        raise ValueError("It has names but no entries.")
    weights = _weights(cells[top:, left:], lines[top:], separator, decimal)
    rows, columns = _names(
        cells[top:, 0].tolist() if has_labels else None,
        cells[0, left:].tolist() if has_header else None,
        weights,
    )
    _check_for_totals(rows[-1], weights, "row")
    _check_for_totals(columns[-1], weights.T, "column")
    source, target = np.nonzero(weights)
    check_limit("edges", len(source))
    return pd.DataFrame(
        {
            "source": np.array(rows, object)[source],
            "target": np.array(columns, object)[target],
            "weight": weights[source, target],
        }
    )


def looks_like_matrix(lines: Mapping[int, str], separator: str | None) -> bool:
    """Whether the first lines make at least as much sense as a matrix as of edges."""
    try:
        cells, _ = _grid(lines.items(), separator or _separator(lines))
    except ValueError:
        return False
    top = int(_has_text(cells[0, 1:]) or _is_framed(cells))
    left = int(_has_text(cells[top:, 0]) or _is_framed(cells))
    block = cells[top:, left:]
    if min(block.shape) < 2 or _has_text(block.flat):
        return False
    values = np.vectorize(_as_float)(block)
    rows, columns = values.shape
    ends = values[:, : 2 - left]
    return bool(
        np.isin(values, (0, 1)).all()
        or (rows == columns and not values.diagonal().any())
        or ((columns > 2 or (top and left)) and np.mean(values == 0) > 0.4)
        or columns > 5
        or (not cells[0, 0] and top and _has_text(cells[1:, 0]))
        # Codes such as 250.01 do name nodes, but other fractions hardly ever.
        or ((ends % 1 > 0).any() and (columns > 2 or top or (ends < 1).any()))
    )


def _as_float(cell: str) -> float:
    try:
        value = float(_TRUTH.get(cell.lower(), cell).replace(",", "."))
    except ValueError:
        return 0.0 if is_missing(cell) else np.nan
    return value if math.isfinite(value) else 0.0


def _is_text(cell: str) -> bool:
    return not (is_number(cell) or is_missing(cell) or cell.lower() in _TRUTH)


def _has_text(cells: Iterable[str]) -> bool:
    return any(map(_is_text, set(cells)))


def _split(lines: Iterable[tuple[int, str]], separator: str) -> dict[int, list[str]]:
    """The rows by line number, without comments and the titles above them."""
    rows = {}
    for number, line in lines:
        cells = split_cells(line, separator)
        if len(cells) < 2 and not any(cells):
            continue
        is_title = not rows and _is_text(cells[0]) and not any(cells[1:])
        if not (is_title or is_comment(line)):
            # One string for each spelling, or a mask would take 50 bytes a cell.
            rows[number] = [*map(sys.intern, cells)]
    return rows


def _separator(lines: Mapping[int, str]) -> str:
    """Entries hold no separator but a decimal comma, so the first that fits is right."""

    def n_rows(separator: str) -> int:
        rows = _split(lines.items(), separator).values()
        return sum(len(cells) > 1 and not _has_text(cells[1:]) for cells in rows)

    if not n_rows(best := max(SEPARATORS, key=n_rows)):
        raise ValueError(
            f"Its first lines are not numbers separated by {listing(SEPARATORS)}. If it "
            "is a matrix, pass its `separator`."
        )
    return best


def _grid(
    lines: Iterable[tuple[int, str]], separator: str
) -> tuple[np.ndarray, Indices]:
    rows = _split(lines, separator)
    if not rows:
        raise ValueError("It has no rows of numbers.")
    first, *rest = rows.values()
    # R writes no corner above the names of the rows.
    if rest and len(first) == len(rest[0]) - 1 and _are_distinct(first):
        first.insert(0, "")
    for place, (number, cells) in enumerate(rows.items()):
        if len(cells) != len(first):
            raise ValueError(
                f"Line {number} has {len(cells)} cells, but the row above it has "
                f"{len(first)}."
                + (place == 1)
                * f" If that is a title, pass `skip={number - 1}`."
            )
    cells, numbers = np.array([*rows.values()], object), np.array([*rows])
    # An empty row or column is padding if names or zeros would have been written in it.
    filled = cells.astype(bool)
    used = np.ix_(filled.any(1), filled.any(0))
    core = cells[used]
    is_named = core.size and _has_text(core[0, 1:]) and _has_text(core[1:, 0])
    has_zeros = all(core.flat[1:]) and any(_as_float(c) == 0 for c in core.flat[1:])
    loses_square = len(cells) == len(first) and core.shape[0] != core.shape[1]
    if is_named or (has_zeros and not loses_square):
        return core, numbers[filled.any(1)]
    return cells, numbers


def _are_distinct(cells: Sequence[str] | np.ndarray) -> bool:
    return all(cells) and len(set(cells)) == len(cells)


def _could_be_names(cells: np.ndarray) -> bool:
    return _are_distinct(cells) and not any(_as_float(cell) % 1 > 0 for cell in cells)


def _is_framed(cells: np.ndarray) -> bool:
    """Whether the first row and column hold names, even if these are numbers."""
    corner, across, down = cells[0, 0], cells[0, 1:], cells[1:, 0]
    if not (len(across) and _could_be_names(across) and _could_be_names(down)):
        return False
    if corner:
        return _is_text(corner) and not _has_text(down) and set(across) == set(down)
    # Where no edge is written as 0, an empty corner is no entry.
    return _has_text([*across, *down]) or across[0] == "0" or all(cells[1:].flat)


def _has_header(cells: np.ndarray, line: int) -> bool:
    corner, across, down = cells[0, 0], cells[0, 1:], cells[1:, 0]
    if _has_text(across) or _is_framed(cells):
        return True
    if not corner or _is_text(corner):
        is_open = _could_be_names(across) and _could_be_names(down)
        is_open &= not set(map(_as_float, across)) <= {0, 1} or not _has_text(down)
    else:  # a square is whole as it is
        is_open = len(cells) != len(cells[0]) and _could_be_names(cells[0])
        is_open &= len(across) > 1 or len(cells) == 3
        is_open &= _counts(cells[0].tolist())
    if is_open:
        raise ValueError(
            f"Line {line}, {listing([*cells[0]])}, could hold names or weights. Pass "
            "`header=True` or `header=False`."
        )
    return False


def _has_labels(cells: np.ndarray, has_header: bool, is_sure: bool) -> bool:
    """Whether the first column names the rows."""
    down = cells[int(has_header) :, 0]
    if _has_text(down) or (has_header and not cells[0, 0]):
        return True
    if not has_header or not _could_be_names(down) or set(down) <= {"0", "1"}:
        return False
    if not (is_sure or _is_framed(cells)):
        raise ValueError(
            f"Its first column, {listing([*down])}, could hold names or weights. Pass "
            "`header=True` if they are names; if not, add a column of names."
        )
    return True


def _weights(
    cells: np.ndarray, lines: Indices, separator: str, decimal: str | None
) -> Float[np.ndarray, "rows columns"]:
    # A mask has millions of cells but few spellings, which come in order of first use.
    codes, spellings = pd.factorize(cells.ravel())
    first_use = np.searchsorted(np.maximum.accumulate(codes), range(len(spellings)))
    numbers = np.array([_TRUTH.get(cell.lower(), cell) for cell in spellings], object)
    where = lines[first_use // cells.shape[1]]
    weights = parse_weights(numbers, where, separator, decimal)
    return np.nan_to_num(weights)[codes].reshape(cells.shape)


def _check_for_totals(name: str, weights: np.ndarray, role: str) -> None:
    is_title = name.lower() in ("total", "totals", "grand total", "sum", "all")
    if is_title and np.allclose(weights[-1], weights[:-1].sum(0), rtol=1e-3):
        raise ValueError(
            f"Its last {role}, {name!r}, adds up the others. Remove it, or rename it if "
            "it is a node."
        )


def _counts(labels: list[str] | None) -> bool:
    """Whether there are no names but the places, as pandas and R number them."""
    return not labels or (are_placeholders(labels) and labels[0] in ("0", "1", "V1"))


def _names(
    rows: list[str] | None, columns: list[str] | None, weights: np.ndarray
) -> tuple[list[str], list[str]]:
    """A square matrix has the same nodes on both sides, unless it names both."""
    for role, names in ("row", rows), ("column", columns):
        for name, count in Counter(names).items():
            if not name or count > 1:
                raise ValueError(
                    f"Its {role}s seem to have names, {listing(names or ())}, but "
                    + (f"{name!r} occurs {count} times." if name else "one is missing.")
                )
    down, across = (
        names or [*map(str, range(size))]
        for names, size in zip((rows, columns), weights.shape, strict=True)
    )
    if len(down) == len(across) and (_counts(rows) or _counts(columns)):
        if (
            rows
            and columns
            and _counts(rows) != _counts(columns)
            and weights.diagonal().any()
        ):
            raise ValueError(
                "One side has names and the other is numbered, so its diagonal could "
                "hold self-loops or edges between two layers. Name both sides."
            )
        names = across if _counts(rows) and not _counts(columns) else down
        return names, names
    if not rows or (_counts(rows) and _counts(columns)):
        down = [f"row {name}" for name in down]
    if not columns or (_counts(rows) and _counts(columns)):
        across = [f"column {name}" for name in across]
    return down, across
