"""The one way in for files of edges, whatever their format."""

import re
from typing import Literal

lazy import pandas as pd

from ..graph import listing
from ._biology import read_gaf, read_gmt, read_obo, read_sif
from ._files import PathLike, read_text, reading, suffix_of
from ._matrix import read_matrix
from ._matrix_market import read_mtx
from ._table import read_table

Format = Literal["table", "matrix", "sif", "gmt", "obo", "gaf", "mtx"]

# These formats leave nothing open, and each is named after its suffix.
_STANDARD = {
    "sif": read_sif,
    "gmt": read_gmt,
    "obo": read_obo,
    "gaf": read_gaf,
    "mtx": read_mtx,
}
FORMATS = ("table", "matrix", *_STANDARD)
_SIGNATURE = re.compile(
    r"^(?:(?P<mtx>%%MatrixMarket)|(?P<obo>format-version:|\[Term\]\s*$)"
    r"|(?P<gaf>!gaf-version|(?:[^\t\n]*\t){4}GO:\d+(?:\t[^\t\n]*){10}))",
    re.MULTILINE,
)


def read_edges(
    path: PathLike,
    format: Format | None = None,
    *,
    reverse: bool = False,
    header: bool | tuple[str, str] | None = None,
    separator: str | None = None,
    decimal: str | None = None,
    skip: int = 0,
    encoding: str = "utf-8-sig",
) -> pd.DataFrame:
    """Reads a file of edges into the table that `from_edges` takes.

    Names stay text, without the spaces around them. The options are needed only where
    a file is ambiguous, and then the error names one.

    **Arguments:**

    - `path`: the file. It is decompressed if it ends in `.gz`, `.bz2`, `.xz` or `.zst`.
    - `format`: `"table"`, `"matrix"`, `"sif"`, `"gmt"`, `"obo"`, `"gaf"` or `"mtx"`. By
      default it is the suffix if that is one of the last five, and else a table.
    - `reverse`: turns each edge round, for files that put the parent first. Under a
      header with `parent` and `child` the child feeds the parent either way.
    - `header`: whether a table or matrix starts with a row of titles, or the titles of
      a table's source and target. Without known titles these are its first two columns.
    - `separator`: one character, for a table or matrix; `" "` is any run of white space.
    - `decimal`: `"."` or `","`, for a table or matrix.
    - `skip`: the number of lines to ignore at the top.

    **Returns:** a DataFrame of `source`, `target`, `weight` if the file has one, and
    its other columns as text.
    """
    if not isinstance(format, str | None):
        raise TypeError(
            f"`format` must be text, but got {format!r}. To turn the edges round, pass "
            "`reverse=True`."
        )
    if format not in (None, *FORMATS):
        raise ValueError(f"`format` must be one of {listing(FORMATS)}, not {format!r}.")
    suffix = suffix_of(path)
    chosen = format or (suffix if suffix in _STANDARD else None)
    _check_options(chosen, header, separator, decimal)

    with reading(path):
        *skipped, text = read_text(path, encoding).split("\n", max(skip, 0))
        if not text.strip() or len(skipped) < skip:
            raise ValueError("It is empty.")
        if chosen is None and (found := _SIGNATURE.search(text, 0, 100_000)):
            raise ValueError(
                f"Its content is in another format than its suffix says. Pass "
                f'`format="{found.lastgroup}"`.'
            )
        # Blank lines in place of the skipped ones keep the numbers in errors true.
        text, is_directed = "\n" * len(skipped) + text, False
        if chosen in _STANDARD:
            edges = _STANDARD[chosen](text)
        elif chosen == "matrix":
            edges = read_matrix(text, header, separator, decimal)
        else:
            edges, is_directed = read_table(
                text, header, separator, decimal, is_sure=chosen == "table"
            )
        if edges.empty:
            raise ValueError("It has no edges.")
    if reverse and not is_directed:
        edges["source"], edges["target"] = edges["target"], edges["source"]
    return edges


def _check_options(
    format: str | None, header: object, separator: str | None, decimal: str | None
) -> None:
    if decimal not in (None, ".", ","):
        raise ValueError(f"`decimal` must be '.' or ',', but got {decimal!r}.")
    if separator is not None and (len(separator) != 1 or separator in '"\r\n'):
        raise ValueError(f"`separator` must be one character, but got {separator!r}.")
    if not isinstance(header, bool | None):
        if not isinstance(header, tuple | list) or len(header) != 2:
            raise TypeError(
                f"`header` must be True, False or two titles, but got {header!r}."
            )
        if format == "matrix":
            raise ValueError("A matrix takes only `header=True` or `header=False`.")
    if format in _STANDARD and (header, separator, decimal) != (None, None, None):
        raise ValueError(
            f"`header`, `separator` and `decimal` do not apply to the format {format!r}."
            ' If the file is a table of edges, pass `format="table"`.'
        )
