"""Matrix Market files, through SciPy."""

import io
import re

import numpy as np
lazy import pandas as pd
lazy from scipy import io as scipy_io
lazy from scipy import sparse

from ..graph import check_limit
from ._cells import numbered_lines

_VALUES = {
    "pattern": "",
    "integer": r"-?\d+",
    "real": r"-?(?:\d+(?:\.\d*)?|\.\d+)(?:[eE][-+]?\d+)?",
}


def read_mtx(text: str) -> pd.DataFrame:
    content = f"{text.strip()}\n".encode()
    try:
        rows, columns, count, layout, field, _ = scipy_io.mminfo(io.BytesIO(content))
        check_limit("edges", count)
        _check_entries(text, count, layout, field)
        matrix = sparse.coo_array(scipy_io.mmread(io.BytesIO(content), spmatrix=False))
    except (ValueError, OverflowError) as error:
        raise ValueError(f"It is not a Matrix Market file of edges. {error}") from None
    if not np.isfinite(matrix.data).all():
        raise ValueError("It has an entry that is too large for a float.")
    matrix.eliminate_zeros()
    source, target = matrix.row + 1, matrix.col + 1
    if rows != columns and len(both := np.intersect1d(source, target)):
        raise ValueError(
            f"It has {rows} rows and {columns} columns, so row {both[0]} and column "
            f"{both[0]} could be one node or two. If they are one, declare a square "
            "size. If they are two, save the matrix as text, with a line for each row, "
            'and pass `format="matrix"`.'
        )
    weight = {} if field == "pattern" else {"weight": matrix.data.astype(float)}
    ends = {"source": source.astype(str), "target": target.astype(str)}
    return pd.DataFrame(ends | weight)


def _check_entries(text: str, count: int, layout: str, field: str) -> None:
    """SciPy stops at the first character that does not fit: to it, `0,5` is 0."""
    if field not in _VALUES:
        raise ValueError(f"Its entries are {field}, but weights must be real.")
    # SciPy takes memory for all that is declared. A symmetric array lists about half.
    if count > 2 * len(text):
        raise ValueError(f"It declares {count:,} entries, but is too short for them.")
    place = [r"\d+", r"\d+"] if layout == "coordinate" else []
    fits = re.compile(r"\s+".join(filter(None, [*place, _VALUES[field]]))).fullmatch
    lines = ((number, line.strip()) for number, line in numbered_lines(text))
    entries = ((number, line) for number, line in lines if line and line[0] != "%")
    next(entries, None)  # the size
    for number, line in entries:
        if not fits(line):
            raise ValueError(
                f"Line {number}, {line!r:.60}, is no entry of a {field} {layout} matrix."
            )
