"""Turns what users pass as numbers into arrays, without changing any value in silence.

Left to themselves, NumPy reads `None` as NaN, dates as counts and a masked array without
its mask, and JAX wraps 64-bit integers round to 32 bits.
"""

import math
from types import NoneType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer
from jax.dtypes import canonicalize_dtype
from jax.typing import DTypeLike
lazy import pandas as pd

from ._tables import has_labels, is_pandas

# NumPy would cast each of these to a float.
_NOT_REAL = (NoneType, complex, np.complexfloating, np.datetime64, np.timedelta64)
_MOST_AT_ONCE = 2**24


def is_traced(*arrays: object) -> bool:
    return any(isinstance(array, Tracer) for array in arrays)


def is_sparse(values: object) -> bool:
    """Whether it is one of SciPy's. Importing that to ask would be slow."""
    return hasattr(type(values), "tocsr")


def is_bulky(values: Any) -> bool:
    """Whether it is a large batch that would take far more memory as an array of floats."""
    if isinstance(values, np.ndarray):
        is_compact = values.itemsize < 4 or isinstance(values, np.memmap)
    else:
        is_compact = is_sparse(values)
    return is_compact and values.ndim > 1 and math.prod(values.shape) > _MOST_AT_ONCE


def as_numbers(values: Any, what: str) -> Any:
    """An array of a type that JAX holds. Integers stay integers if they fit it."""
    array = _real(values, what)
    if isinstance(array, jax.Array) or array.dtype == np.float32:
        return array
    if array.dtype.kind in "iub":
        narrow = array.astype(canonicalize_dtype(array.dtype), copy=False)
        if narrow is array or (narrow == array).all():
            return narrow
    elif array.itemsize < 8:
        return array
    return _cast(array, what, canonicalize_dtype(float))


def as_floats(
    values: Any, what: str, dtype: DTypeLike = float, *, optional: bool = False
) -> Any:
    """A NumPy array of this type, unless JAX is tracing.

    If the values are `optional`, `None` stands for a missing one and becomes NaN.
    """
    array = _real(values, what, optional)
    if is_traced(array):
        return array.astype(canonicalize_dtype(dtype))
    return _cast(np.asarray(array), what, dtype)


def _cast(array: np.ndarray, what: str, dtype: DTypeLike) -> np.ndarray:
    if array.dtype == dtype:
        return array
    try:
        with np.errstate(over="raise"):
            return array.astype(dtype)
    except FloatingPointError:
        finite = array[np.isfinite(array)]
        raise ValueError(
            f"{what} must be finite in {np.dtype(dtype)}, but has "
            f"{finite[np.argmax(abs(finite))]:g}. Scale it, or use a wider type."
        ) from None


def _real(values: Any, what: str, optional: bool = False) -> Any:
    try:
        array = values if isinstance(values, jax.Array) else _array(values, optional)
        if array.dtype.kind in "cMm" or array.dtype.names:
            raise TypeError(f"its type is {array.dtype}")
    except jax.errors.TracerArrayConversionError:
        return _real(jnp.asarray(values), what)
    except (ValueError, TypeError, OverflowError) as error:
        raise ValueError(f"{what} must hold real numbers only: {error}") from error
    return array


def _array(values: Any, optional: bool) -> np.ndarray:
    """What its container marks as missing becomes NaN."""
    if type(values) is not np.ndarray:
        values = _unpacked(values)
    array = np.asarray(values)
    if array.dtype.kind == "O":
        if optional:
            array = np.where(pd.isna(array), np.nan, array)
        for kind in set(map(type, array.flat)):
            if issubclass(kind, _NOT_REAL):
                hint = ". For a missing value, write NaN" * (kind is NoneType)
                raise TypeError(f"one is of the type {kind.__name__}{hint}.")
    if array.dtype.kind in "OUST":
        return array.astype(float)
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder())


def _unpacked(values: Any) -> Any:
    if is_sparse(values):
        return values.toarray()
    if isinstance(values, np.ma.MaskedArray) and np.ma.is_masked(values):
        return np.where(values.mask, np.nan, _array(values.filled(0), False))
    if is_pandas(values):
        return _of_pandas(values)
    if isinstance(values, list | tuple) and any(
        issubclass(kind, (list, tuple, np.ma.MaskedArray)) or is_pandas(kind)
        for kind in set(map(type, values))
    ):
        if any(is_pandas(row) and has_labels(row.axes[-1]) for row in values):
            raise TypeError("it lists rows with labels. Join them in a DataFrame.")
        return [*map(_unpacked, values)]
    return values


def _of_pandas(data: Any) -> np.ndarray:
    dtypes = set(data.dtypes) if data.ndim == 2 else {data.dtype}
    if wrong := [dtype for dtype in dtypes if dtype.kind in "cMm"]:
        raise TypeError(f"a column has the type {wrong[0]}")
    if any(isinstance(dtype, np.dtypes.ObjectDType) for dtype in dtypes):
        if data.ndim == 1:
            return data.to_numpy()
        return np.stack([_array(column, False) for _, column in data.items()], 1)
    # Of several types or a nullable one, pandas would make an array of objects.
    if len(dtypes) == 1 and (array := data.to_numpy()).dtype != object:
        return array
    return data.astype(float).to_numpy()
