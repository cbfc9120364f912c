"""The kinds of table that can be read in chunks: NumPy, SciPy sparse, pandas and polars."""

import sys
import zlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import scipy.sparse

from safefit._boosting.boosters import IS_XGBOOST_3
from safefit._memory.rows import mapping_of

# For each column, a pandas Index or a list. XGBoost insists on the Index's dtype when it predicts.
Categories = dict[Any, Any]


def is_pandas(table: Any) -> bool:
    return isinstance(table, getattr(sys.modules.get("pandas"), "DataFrame", ()))


def is_polars(table: Any) -> bool:
    return isinstance(table, getattr(sys.modules.get("polars"), "DataFrame", ()))


def is_dask(item: Any) -> bool:
    return hasattr(type(item), "__dask_graph__")


def is_readable(table: Any) -> bool:
    known = isinstance(table, np.ndarray) or scipy.sparse.issparse(table) or is_pandas(table)
    known = known or (is_polars(table) and IS_XGBOOST_3)
    return known and len(table.shape) == 2


def on_host(item: Any) -> Any:
    """A copy of a CuPy or cuDF object, or else the item itself."""
    library = type(item).__module__.partition(".")[0]
    return item.get() if library == "cupy" else item.to_pandas() if library == "cudf" else item


def split_qid(table: Any) -> tuple[Any, Any]:
    """XGBRanker reads the queries from a pandas column of this name."""
    return (table.drop(columns="qid"), table["qid"]) if is_pandas(table) and "qid" in table else (table, None)


def layout_of(table: Any) -> tuple[str, list[Any]]:
    """What has to be the same in every batch: the kind of table, its columns, and which of them are categorical."""
    if is_pandas(table) or is_polars(table):
        categorical = _categorical_names(table)
        names = [f"{name} (categorical)" if name in categorical else str(name) for name in table.columns]
        return f"a {type(table).__module__.partition('.')[0]} DataFrame", names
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
    if is_pandas(table):
        return int(4 * rows * sum(str(dtype) not in ("float32", "float64") for dtype in table.dtypes))
    if is_polars(table):
        return size_of(table)
    converted = table.dtype in (np.float16, np.bool_, object) or not table.flags.aligned
    return int(4 * rows * columns * converted + table.nbytes * (mapping_of(table) is not None))


def join(tables: Sequence[Any]) -> Any:
    first = tables[0]
    if len(tables) == 1:
        return first
    if is_pandas(first):
        return sys.modules["pandas"].concat(tables)
    if is_polars(first):
        return sys.modules["polars"].concat(tables, how="vertical_relaxed")
    return scipy.sparse.vstack(tables, "csr") if scipy.sparse.issparse(first) else np.concatenate(tables)


def categories_of(table: Any) -> Categories:
    if is_pandas(table):
        return {name: table[name].cat.categories for name in _categorical_names(table)}
    return {name: table[name].to_arrow().dictionary.to_pylist() for name in _categorical_names(table)}


def united(known: Any, found: Any) -> Any:
    if list(known) == list(found):
        return known
    return sorted({*known, *found}) if isinstance(known, list) else known.union(found)


def with_categories(table: Any, categories: Categories) -> Any:
    """XGBoost takes a code to mean the same in every chunk, and does not check it."""
    if not categories:
        return table
    if is_polars(table):
        polars = sys.modules["polars"]
        enums = (table[name].cast(polars.String).cast(polars.Enum(known)) for name, known in categories.items())
        return table.with_columns(enums)
    table = table.copy(deep=False)
    for name, known in categories.items():
        table[name] = table[name].cat.set_categories(known)
    return table


def columns_of(table: Any) -> Iterator[np.ndarray]:
    """The columns of a dense table as XGBoost sees them: float32, with codes for categories and NaN for nulls."""
    if isinstance(table, np.ndarray):
        yield from np.ascontiguousarray(table.T, np.float32)
        return
    categorical = _categorical_names(table)
    for name, column in table.items() if is_pandas(table) else table.to_dict().items():
        if is_polars(table):
            yield column.to_physical().cast(sys.modules["polars"].Float32).to_numpy()
        elif name in categorical:
            yield np.where(column.isna(), np.nan, column.cat.codes).astype(np.float32)
        else:
            try:
                yield column.to_numpy(np.float32, na_value=np.nan)
            except (TypeError, ValueError) as error:
                remedy = "Make it a category, and pass enable_categorical=True."
                raise ValueError(f"The column {name!r} is not numeric ({error}). {remedy}") from None


def checksum(table: Any, start: int = 0) -> int:
    """Of a table's values, row after row, so that it does not depend on where the chunks end."""
    if scipy.sparse.issparse(table):
        rows = np.repeat(np.diff(table.indptr), np.diff(table.indptr))
        return zlib.crc32(np.column_stack([rows, table.indices, table.data]).astype(np.float64).data, start)
    values = table if isinstance(table, np.ndarray) else np.column_stack(list(columns_of(table)))
    return zlib.crc32(np.ascontiguousarray(values, np.float32).data, start)


def _categorical_names(table: Any) -> list[Any]:
    if not (is_pandas(table) or is_polars(table)):
        return []
    kinds = zip(table.columns, table.dtypes, strict=True)
    return [name for name, dtype in kinds if type(dtype).__name__ in ("CategoricalDtype", "Categorical", "Enum")]
