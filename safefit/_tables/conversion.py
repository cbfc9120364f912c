"""Whatever people pass for a table, as rows that can be sliced, or as numbers."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
import scipy.sparse
from narwhals.dependencies import get_pyarrow, is_pandas_series

from safefit._tables.frames import NUMERIC_KINDS, by_name, collected, frame_to_numpy, library_of, numbers_in

_TABLES = "Pass an array, a tensor or a DataFrame, with one row for each point"


def as_table(X: Any, what: str = "X", names: Sequence[str] | None = None) -> Any:
    """Make `X` something with a shape, whose rows can be sliced. What is that already is not read: it may be on disk.

    Args:
        what: What an error calls it.
        names: The columns to select, if it has names of its own.
    """
    X = collected(X)
    if isinstance(X, getattr(get_pyarrow(), "RecordBatch", ())):
        X = get_pyarrow().Table.from_batches([X])
    elif names and is_pandas_series(X) and X.index.dtype.kind == "O" and set(names) <= set(X.index):
        X = X.to_frame().T.infer_objects()  # One row of a frame.
    elif scipy.sparse.issparse(X):
        X = X.tocsr()
    if hasattr(X, "shape"):
        return by_name(X, names, what)
    if isinstance(X, Mapping):
        raise TypeError(f"{what} is a {type(X).__name__}. {_TABLES}: make a DataFrame of its columns.")
    if isinstance(X, Iterable) and not isinstance(X, Sequence) and not hasattr(X, "__array__"):
        raise TypeError(f"{what} is a {type(X).__name__}, and not one table. {_TABLES}, or each batch in turn.")
    try:
        array = np.asarray(X)
    except ValueError as error:
        raise ValueError(f"{what} has rows of unequal shapes. {_TABLES}.") from error
    if not array.ndim and array.dtype.kind not in NUMERIC_KINDS:
        raise TypeError(f"{what} is {'None' if X is None else f'a {type(X).__name__}'}. {_TABLES}.")
    return array


def as_column(vector: object, name: str | None) -> Any:
    """Make a vector a table of one column. A Series becomes a frame, to keep its categories."""
    if isinstance(series := nw.from_native(vector, series_only=True, pass_through=True), nw.Series):
        return series.alias(name or "0").to_frame().to_native()
    return to_numpy(vector, "X")[:, None]


def to_numpy(item: object, what: str) -> np.ndarray:
    """Convert a table or a column to an array of numbers, with NaN for nulls. It may share the item's memory.

    Raises:
        TypeError: If it holds anything else. The message calls it `what`.
    """
    table = as_table(item, what)
    try:
        if library_of(table):
            return frame_to_numpy(table)
        if isinstance(column := nw.from_native(table, series_only=True, pass_through=True), nw.Series):
            return numbers_in(column)
        if np.ma.isMaskedArray(table):
            return np.ma.filled(table.astype(np.float64), np.nan)
        array = table.toarray() if scipy.sparse.issparse(table) else np.asarray(table)
        if array.dtype.kind in "cmM":
            raise ValueError(f"its type is {array.dtype}")
        is_plain = array.dtype.kind in NUMERIC_KINDS and array.dtype.isnative and array.itemsize <= 8
        return array if is_plain else array.astype(np.float64)
    except (TypeError, ValueError) as error:
        raise TypeError(f"{what} must hold only numbers, but {error}. Encode such values, or drop them.") from None
