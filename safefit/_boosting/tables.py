"""The kinds of table that XGBoost can be given in chunks: NumPy, SciPy sparse, pandas, polars and Arrow."""

import zlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import scipy.sparse

from safefit._boosting.boosters import IS_XGBOOST_3
from safefit._tables import frames
from safefit._tables.arrays import mapping_of
from safefit._tables.categories import Levels, categorical_labels, codes_of
from safefit._tables.frames import library_of


def is_dask(item: Any) -> bool:
    return hasattr(type(item), "__dask_graph__")


def is_readable(table: Any) -> bool:
    libraries = ("pandas", "polars", "pyarrow") if IS_XGBOOST_3 else ("pandas",)
    known = isinstance(table, np.ndarray) or scipy.sparse.issparse(table) or library_of(table) in libraries
    return known and len(table.shape) == 2


def on_host(item: Any) -> Any:
    """A copy of a CuPy or cuDF object, or else the item itself."""
    library = type(item).__module__.partition(".")[0]
    return item.get() if library == "cupy" else item.to_pandas() if library == "cudf" else item


def in_native_byte_order(table: Any) -> Any:
    """Convert an array of the other byte order, as from a FITS file. XGBoost would read its bytes as they are."""
    is_swapped = isinstance(table, np.ndarray) and not table.dtype.isnative
    return table.astype(table.dtype.newbyteorder()) if is_swapped else table


def split_qid(table: Any) -> tuple[Any, Any]:
    """XGBRanker reads the queries from a pandas column of this name."""
    has_queries = library_of(table) == "pandas" and "qid" in table
    return (table.drop(columns="qid"), table["qid"]) if has_queries else (table, None)


def layout_of(table: Any) -> tuple[str, list[Any]]:
    """What has to be the same in every batch: the kind of table, its columns, and which of them are categorical."""
    if library_of(table):
        categorical = categorical_labels(table)
        labels = frames.labels_of(table)
        return "a DataFrame", [f"{label} (categorical)" if label in categorical else str(label) for label in labels]
    return "a sparse matrix" if scipy.sparse.issparse(table) else "an array", [table.shape[1]]


def size_of(table: Any) -> int:
    if scipy.sparse.issparse(table):
        return int(table.nnz * (table.dtype.itemsize + 8) + 8 * table.shape[0])
    return int(table.nbytes if isinstance(table, np.ndarray) else 8 * table.shape[0] * table.shape[1])


def conversion_bytes(table: Any) -> int:
    """What XGBoost copies, or pages in, when it is handed the table whole."""
    rows, columns = table.shape
    if scipy.sparse.issparse(table):
        return int(8 * (table.nnz + rows) + (0 if table.format == "csr" else size_of(table)))
    if library_of(table) == "pandas":
        return int(4 * rows * sum(str(dtype) not in ("float32", "float64") for dtype in table.dtypes))
    if library_of(table):
        return size_of(table)
    converted = table.dtype in (np.float16, np.bool_, object) or not table.flags.aligned
    return int(4 * rows * columns * converted + table.nbytes * (mapping_of(table) is not None))


def join(tables: Sequence[Any]) -> Any:
    first = tables[0]
    if len(tables) == 1:
        return first
    if library_of(first):
        return frames.concatenate(tables)
    return scipy.sparse.vstack(tables, "csr") if scipy.sparse.issparse(first) else np.concatenate(tables)


def columns_of(table: Any, categories: Mapping[Any, Levels] | None = None) -> Iterator[np.ndarray]:
    """The columns of a dense table as XGBoost sees them: float32, with codes for categories and NaN for nulls.

    Args:
        categories: The levels to code by, in the place of each column's own.
    """
    if isinstance(table, np.ndarray):
        yield from np.ascontiguousarray(table.T, np.float32)
        return
    categorical = set(categorical_labels(table))
    for column in frames.columns_in(table):
        if column.name in categorical:
            yield codes_of(table, column.name, (categories or {}).get(column.name))
            continue
        try:
            yield frames.numbers_in(column).astype(np.float32)
        except ValueError as error:
            raise ValueError(f"In X, {error}. Make it a category, and pass enable_categorical=True.") from None


def checksum(table: Any, start: int = 0) -> int:
    """Of a table's values, row after row, so that it does not depend on where the chunks end."""
    if scipy.sparse.issparse(table):
        rows = np.repeat(np.diff(table.indptr), np.diff(table.indptr))
        return zlib.crc32(np.column_stack([rows, table.indices, table.data]).astype(np.float64).data, start)
    values = table if isinstance(table, np.ndarray) else np.column_stack(list(columns_of(table)))
    return zlib.crc32(np.ascontiguousarray(values, np.float32).data, start)
