"""Measuring, joining and hashing the values of arrays, sparse matrices and frames."""

import zlib
from collections.abc import Iterator, Mapping, Sequence
from typing import TypeGuard, cast

import numpy as np
import scipy.sparse

from safefit._tables import frames
from safefit._tables.arrays import Table
from safefit._tables.categories import Levels, categorical_labels, codes_of


def is_sparse(table: object) -> TypeGuard[scipy.sparse.csr_array]:
    return scipy.sparse.issparse(table)


def layout_of(table: Table) -> tuple[str, Sequence[object]]:
    """Describe what every batch must share: the kind of table, its columns, and which of them are categorical."""
    if frames.library_of(table):
        categorical = categorical_labels(table)
        labels = frames.labels_of(table)
        return "a DataFrame", [f"{label} (categorical)" if label in categorical else str(label) for label in labels]
    return "a sparse matrix" if is_sparse(table) else "an array", [table.shape[1]]


def size_of(table: Table) -> int:
    """Estimate a table's bytes."""
    if is_sparse(table):
        return int(table.nnz * (table.dtype.itemsize + 8) + 8 * table.shape[0])
    return int(table.nbytes if isinstance(table, np.ndarray) else 8 * table.shape[0] * table.shape[1])


def join(tables: Sequence[Table]) -> Table:
    """Stack tables of one kind by rows."""
    first = tables[0]
    if len(tables) == 1:
        return first
    if frames.library_of(first):
        return frames.concatenate(tables)
    return scipy.sparse.vstack(tables, "csr") if is_sparse(first) else np.concatenate(tables)  # type: ignore[arg-type]


def columns_of(table: Table, categories: Mapping[frames.Label, Levels] | None = None) -> Iterator[np.ndarray]:
    """Yield the columns of a dense table as float32, with codes for categories and NaN for nulls.

    Args:
        categories: The levels to code by, in the place of each column's own.
    """
    if isinstance(table, np.ndarray):
        yield from np.ascontiguousarray(table.T, np.float32)
        return
    categorical = {*categorical_labels(table), *(categories or ())}
    for column in frames.wrapped(table).iter_columns():
        if column.name in categorical:
            yield codes_of(table, column.name, (categories or {}).get(column.name))
            continue
        try:
            yield frames.numbers_in(column).astype(np.float32)
        except ValueError as error:
            raise ValueError(f"In X, {error}. Make it a category, and pass enable_categorical=True.") from None


def as_float32(table: Table, categories: Mapping[frames.Label, Levels] | None = None) -> np.ndarray:
    """Convert a dense table to one array of the values of `columns_of`."""
    if isinstance(table, np.ndarray):
        return np.asarray(table, np.float32)
    block, frame = np.empty(table.shape, np.float32, order="F"), cast(frames.Frame, table)
    others = np.arange(block.shape[1])
    if frames.library_of(frame) == "pandas":  # It converts its plain numbers together, far faster than one by one.
        is_plain = np.array([isinstance(kind, np.dtype) and kind.kind in "biuf" for kind in frame.dtypes])
        is_plain &= [label not in (categories or ()) for label in frame.columns]
        block[:, is_plain] = frame.iloc[:, is_plain].to_numpy(np.float32)
        frame = frame.iloc[:, others := others[~is_plain]]
    for position, column in zip(others, columns_of(frame, categories), strict=True):
        block[:, position] = column
    return block


def checksum(table: Table, start: int = 0) -> int:
    """Hash a table's values row after row, so that the result does not depend on where the chunks end."""
    if is_sparse(table):
        rows = np.repeat(np.diff(table.indptr), np.diff(table.indptr))
        return zlib.crc32(np.column_stack([rows, table.indices, table.data]).astype(np.float64).data, start)
    values = table if isinstance(table, np.ndarray) else np.column_stack(list(columns_of(table)))
    return zlib.crc32(np.ascontiguousarray(values, np.float32).data, start)
