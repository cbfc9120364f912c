"""The columns of a scan as float32, with codes for categories and NaN for nulls."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from safefit._core.errors import MemoryBudgetError
from safefit._tables.categories import Levels, UnknownCategoryError, as_list
from safefit._tables.frames import listed
from safefit._tables.scans.base import Scan, is_text, release_pool

# A level as a Python object, in Arrow's hash table and in XGBoost's copies, besides its text.
_LEVEL_BYTES = 250


class LevelCollector:
    """Finds the levels of a column across batches. Those that a dictionary lists count even if no row has them."""

    def __init__(self, scan: Scan, column: str, budget: int) -> None:
        self._scan, self._column, self._budget = scan, column, budget
        self._known = pa.array([], values_type(scan.types[column]))

    @property
    def size(self) -> int:
        return int(_LEVEL_BYTES * len(self._known) + 4 * self._known.nbytes)

    def add(self, column: pa.ChunkedArray) -> None:
        parts = [part.dictionary for part in column.chunks] if pa.types.is_dictionary(column.type) else column.chunks
        self._known = pc.unique(pa.chunked_array([self._known, *parts]))
        if self.size > self._budget // 2:
            raise MemoryBudgetError(
                4 * self.size,
                self._budget,
                f"The column {self._column!r} of {self._scan.name} has {len(self._known):,} categories or more. If it "
                "names the rows, leave it out; otherwise raise memory_limit.",
            )

    def levels(self) -> Levels:
        return sorted(level for level in self._known.to_pylist() if level is not None and level == level)


def values_type(kind: pa.DataType) -> pa.DataType:
    return kind.value_type if pa.types.is_dictionary(kind) else kind


def is_number(kind: pa.DataType) -> bool:
    tests = pa.types.is_integer, pa.types.is_floating, pa.types.is_boolean, pa.types.is_null
    return any(test(kind) for test in tests)


def is_category(kind: pa.DataType) -> bool:
    """Tell text, and the dictionaries that XGBoost can take for categories."""
    return is_text(values_type(kind)) or (pa.types.is_dictionary(kind) and pa.types.is_integer(kind.value_type))


def wrong_type(scan: Scan, column: str, remedy: str) -> ValueError:
    return ValueError(f"The column {column!r} of {scan.name} has the type {scan.types[column]}, {remedy}")


def levels_in(scan: Scan, columns: Sequence[str], budget: int) -> dict[str, Levels]:
    """Find the sorted levels of these columns, in one pass."""
    collectors = {column: LevelCollector(scan, column, budget) for column in columns}
    for _, batch in scan.batches(columns, scan.batch_rows(columns, budget)):
        for column, collector in collectors.items():
            collector.add(batch[column])
    return {column: collector.levels() for column, collector in collectors.items()}


def numbers_of(column: pa.ChunkedArray) -> np.ndarray:
    """Convert a column of numbers or booleans, without a copy where there are no nulls."""
    if pa.types.is_dictionary(column.type) or (column.null_count and not pa.types.is_floating(column.type)):
        column = column.cast(values_type(column.type)).cast(pa.float64(), safe=False)
    return np.asarray(column.to_numpy())


def matrices(
    scan: Scan, columns: Sequence[str], categories: Mapping[str, Levels], rows: int, budget: int
) -> Iterator[np.ndarray]:
    """Yield the table as arrays of this many rows, in Fortran order. Only small batches are ever in Arrow's memory.

    Raises:
        UnknownCategoryError: If a row holds a value that is not among its column's levels.
    """
    levels = {column: pa.array(as_list(known)) for column, known in categories.items()}
    left, filled = scan.count_rows(), 0
    values = np.empty((min(rows, left), len(columns)), np.float32, order="F")
    for origin, batch in scan.batches(columns, scan.batch_rows(columns, budget), list(levels)):
        if (left := left - len(batch)) < 0:
            break
        parts = [
            numbers_of(_codes(part, levels[column], column, origin) if column in levels else part)
            for column, part in zip(columns, batch.columns, strict=True)
        ]
        start = 0
        while start < len(batch):
            count = min(len(batch) - start, len(values) - filled)
            for at, part in enumerate(parts):
                values[filled : filled + count, at] = part[start : start + count]
            start, filled = start + count, filled + count
            if filled == len(values):
                yield values
                shape = min(rows, left + len(batch) - start), len(columns)
                values, filled = np.empty(shape, np.float32, order="F"), 0
    batch, parts = None, []
    release_pool()
    if left:
        raise ValueError(f"{scan.name} gave other rows when it was read again. It must not change while it is read.")


def _codes(column: pa.ChunkedArray, levels: pa.Array, name: str, origin: str) -> pa.ChunkedArray:
    if column.null_count == len(column):
        return pa.chunked_array([pa.nulls(len(column), pa.int32())])
    kind = values_type(column.type)
    common = pa.large_string() if is_text(kind) else pa.int64() if pa.types.is_integer(kind) else pa.float64()
    levels = levels.cast(common)
    if pa.types.is_dictionary(column.type):
        parts = [pc.index_in(part.dictionary.cast(common), levels).take(part.indices) for part in column.chunks]
        codes = pa.chunked_array(parts)
    else:
        codes = pc.index_in(column.cast(common), levels)
    if codes.null_count > column.null_count:
        values = column.cast(kind)
        is_unknown = pc.and_not(codes.is_null(), pc.is_null(values, nan_is_null=True))
        if unknown := pc.unique(values.filter(is_unknown)).to_pylist():
            raise UnknownCategoryError(
                f"Found a category not in the training set: the column {name!r} of {origin} holds {listed(unknown)}. "
                "Make those values null, or train with them among the column's categories."
            )
    return codes
