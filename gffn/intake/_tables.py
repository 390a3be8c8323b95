"""Tables of any library, and the labels of their rows."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
lazy import narwhals.stable.v2 as nw
lazy import pandas as pd

from ..graph import Indices, listing

type _Index = pd.Index  # a class evaluates its fields' types, but not through an alias


def is_pandas(data: object) -> bool:
    """Whether it is a DataFrame or a Series. Importing pandas to ask would be slow."""
    return hasattr(data, "iloc")


def is_series(data: Any) -> bool:
    return is_pandas(data) and data.ndim == 1


def is_table(data: object) -> bool:
    # The type is asked first, since a lazy table would work to answer.
    owners = () if is_series(data) else (type(data), data)
    return any(hasattr(owner, "columns") for owner in owners)


def as_pandas(data: Any, what: str) -> Any:
    """A table or column of Polars or Arrow as that of pandas; anything else as it is."""
    is_arrow = hasattr(type(data), "__arrow_c_stream__")
    if is_pandas(data) or not (is_table(data) or is_arrow):
        return data

    def column(series: Any) -> np.ndarray:
        is_wide = series.dtype in (nw.Int128, nw.UInt128)  # NumPy has no such integers
        array = (series.cast(nw.Float64) if is_wide else series).to_numpy()
        if array.ndim > 1:  # a vector in each cell
            return np.fromiter(array, object)
        # A null comes as `None` among booleans, and as another value in Arrow's categories.
        if series.null_count() and array.dtype.kind in "biufO":
            return np.where(series.is_null().to_numpy(), np.nan, array)
        return array

    found: Any = nw.from_native(data, pass_through=True, allow_series=True)
    if isinstance(found, nw.Series):
        is_flat = found.dtype != nw.Array
        return pd.Series(column(found), name=found.name) if is_flat else data
    if found is data and is_arrow:
        found = nw.from_arrow(data, backend="pyarrow")
    if not isinstance(found, nw.DataFrame):
        raise TypeError(
            f"{what} is a table, but not one of pandas, Polars or Arrow that is in "
            "memory. Collect it, or pass a dict of its columns."
        )
    return pd.DataFrame({own.name: column(own) for own in found.iter_columns()})


def as_dict(data: Any, what: str) -> Any:
    """A Series as a dict by its labels; anything else as it is."""
    if not is_series(data):
        return data
    if len(repeated := data.index[data.index.duplicated()].unique()):
        raise ValueError(f"{what} has more than one entry for {listing([*repeated])}.")
    return data.to_dict()


def has_labels(index: pd.Index | None) -> bool:
    """The default index, 0, 1, 2 and so on, only counts."""
    if index is None:
        return False
    return not index.equals(pd.RangeIndex(len(index)))


@dataclass(frozen=True, eq=False)
class RowLabels:
    """An index that JAX can hash and compare, as the static part of a result."""

    index: _Index

    def __hash__(self) -> int:
        return len(self.index)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, RowLabels) and self.index.identical(other.index)


class Labelled(NamedTuple):
    """An array, with the labels that its first axis came with."""

    array: Any
    rows: RowLabels | None = None


def rows_of(data: Any) -> RowLabels | None:
    return RowLabels(data.index) if is_pandas(data) else None


def shared_rows(parts: Mapping[str, RowLabels | None]) -> RowLabels | None:
    """The labels of parts that must agree, since none of them sets the order."""
    given = {what: rows for what, rows in parts.items() if rows is not None}
    if not given:
        return None
    first = max(given, key=lambda what: has_labels(given[what].index))
    for what, rows in given.items():
        if _order(given[first].index, rows.index, first, what) is not None:
            raise _disorder(first, what)
    return given[first]


def paired(lead: RowLabels | None, title: str, **parts: Labelled) -> list[Any]:
    """The parts' arrays, with their rows in the order of the argument `title`."""
    if lead is None or not has_labels(lead.index):
        shared_rows({f"`{title}`": lead} | {f"`{k}`": v.rows for k, v in parts.items()})
        return [part.array for part in parts.values()]
    arrays = []
    for what, (array, rows) in parts.items():
        order = rows and _order(lead.index, rows.index, f"`{title}`", f"`{what}`")
        arrays.append(array if order is None else array[order])
    return arrays


def _order(wanted: Any, index: Any, first: str, second: str) -> Indices | None:
    """Where `index` has each wanted label; `None` if the rows pair by position."""
    names = {*wanted.names} - {None}
    if len(names) == wanted.nlevels == index.nlevels > 1 and names == {*index.names}:
        index = index.reorder_levels(wanted.names)
    if len(index) != len(wanted) or index.equals(wanted):
        return None  # the caller knows which shapes fit
    both_labelled = has_labels(wanted) and has_labels(index)
    if wanted.is_unique and index.is_unique:
        if ((order := index.get_indexer(wanted)) >= 0).all():
            if both_labelled:
                return order
            # Either one was shuffled without the other, or the other was numbered anew.
            raise _disorder(first, second)
        cause = f"{second} lacks {listing([*wanted[order < 0]], 5)}"
    else:
        cause = "some of them repeat"
    if both_labelled:
        raise ValueError(
            f"{first} and {second} differ in their row labels, and {cause}. Give them "
            "one index, or pass `.to_numpy()` to pair the rows by position."
        )
    return None


def _disorder(first: str, second: str) -> ValueError:
    return ValueError(
        f"{first} and {second} have the same row labels in different orders. Reorder one "
        "with `.loc[other.index]` to pair them by label, or pass `.to_numpy()` to pair "
        "them by position."
    )
