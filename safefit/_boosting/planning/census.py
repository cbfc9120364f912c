"""Counting what decides the size of XGBoost's structures in each column of a table, a chunk at a time."""

from collections.abc import Sequence

import numpy as np
import scipy.sparse

_MIXER = 0x2545F4914F6CDD1D  # Products with it wrap around, so that three numbers make one key.


class Census:
    """Counts values, runs of equal values, and distinct values up to `max_bin`.

    Args:
        categorical: The positions of the columns that hold codes.
        most_known: How many distinct values may be remembered. Beyond that, every column is taken to fill its bins.

    Attributes:
        levels: One more than the highest code of each categorical column.
        longest_row: The most values in one row.
    """

    def __init__(
        self, columns: int, max_bin: int, missing: float | None, categorical: Sequence[int], most_known: int
    ) -> None:
        self._max_bin, self._most_known, self._missing = max_bin, most_known, missing
        self._categorical = list(categorical)
        self._counts, self._runs = np.zeros(columns, np.int64), np.zeros(columns, np.int64)
        self.levels, self.longest_row = np.ones(len(categorical), np.int64), 0
        self._is_open = np.ones(columns, bool)  # Whether a numeric column has shown fewer values than it has bins.
        self._is_open[self._categorical] = False
        self._known = np.empty(0, np.int64)  # A column's position in the upper half, and a value's bits in the lower.

    def kinds_of_column(self) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        """Give the values, bins and runs of each kind of column, and how many columns are of that kind.

        A wide sparse table has few kinds, and the plan's arithmetic then takes neither time nor memory.
        """
        used = np.flatnonzero(self._counts)
        counts, is_open, owners = self._counts[used], self._is_open[used], self._known >> 32
        known = np.searchsorted(owners, used, "right") - np.searchsorted(owners, used)
        distinct = np.where(is_open, known, np.minimum(counts, self._max_bin)) * ~np.isin(used, self._categorical)
        runs = np.where(is_open, np.where(distinct > 1, self._runs[used], 1), counts)
        _, first, repeats = np.unique(
            (counts * _MIXER + runs) * _MIXER + distinct, return_index=True, return_counts=True
        )
        empty = len(self._counts) - len(used)
        return (
            np.append(counts[first], 0),
            np.append(distinct[first], 1),
            np.append(runs[first], 0),
            np.append(repeats, empty),
        )

    def add_dense(self, block: np.ndarray) -> None:
        """Count rows of float32."""
        absent = self._absent(block)
        if absent.any():
            self._counts += len(block) - absent.sum(0, np.int32)
            self.longest_row = max(self.longest_row, block.shape[1] - int(absent.sum(1, np.int32).min()))
        else:
            self._counts += len(block)
            self.longest_row = block.shape[1]
        if self._categorical:
            self._add_codes(np.where(absent[:, self._categorical], 0, block[:, self._categorical]).max(0))
        # Most columns of real numbers fill their bins in the first few rows, and need no further look.
        for rows in (slice(2 * self._max_bin), slice(2 * self._max_bin, None)):
            if len(block[rows]) and len(open_columns := np.flatnonzero(self._is_open)):
                part = block[rows] if self._is_open.all() else block[rows, open_columns]
                is_first = ~self._absent(part)
                is_first[1:] &= part[1:] != part[:-1]
                places = np.flatnonzero(is_first)
                self._add_runs(open_columns[places % len(open_columns)], part.ravel()[places])

    def add_sparse(self, block: scipy.sparse.csr_array) -> None:
        values = block.data.astype(np.float32, copy=False)
        present = ~self._absent(values)
        lengths = np.diff(block.indptr) - np.diff(np.searchsorted(np.flatnonzero(~present), block.indptr))
        self.longest_row = max(self.longest_row, int(lengths.max()))
        columns, values = block.indices[present], values[present]
        np.add.at(self._counts, columns, 1)
        if self._categorical:
            self._add_codes(np.nan_to_num(block[:, self._categorical].max(0).toarray().ravel()))
        is_open = self._is_open[columns]
        self._add_runs(columns[is_open], values[is_open])

    def _absent(self, values: np.ndarray) -> np.ndarray:
        is_null = np.isnan(values)
        return (
            is_null
            if self._missing is None or np.isnan(self._missing)
            else is_null | (values == np.float32(self._missing))
        )

    def _add_codes(self, highest: np.ndarray) -> None:
        # XGBoost refuses a code that float32 cannot count up to.
        self.levels = np.maximum(self.levels, np.where(highest < 2**24, highest, 0).astype(np.int64) + 1)

    def _add_runs(self, columns: np.ndarray, values: np.ndarray) -> None:
        np.add.at(self._runs, columns, 1)
        keys = np.concatenate([self._known, columns.astype(np.int64) << 32 | values.view(np.uint32)])
        keys.sort()
        keys = keys[np.append(keys[:-1] != keys[1:], True)] if len(keys) else keys
        owners = keys >> 32
        # In sorted keys, a column has filled its bins if it is still there `max_bin` - 1 places later.
        later = owners[self._max_bin - 1 :]
        self._is_open[later[later == owners[: len(later)]]] = False
        if len(keys := keys[self._is_open[owners]]) > self._most_known:
            self._is_open[:], keys = False, keys[:0]
        self._known = keys
