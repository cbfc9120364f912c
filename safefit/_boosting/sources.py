"""Training or evaluation data, as a table or as batches, read in chunks of a chosen size."""

import itertools
import zlib
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse

from safefit._boosting import tables
from safefit._tables.arrays import forget_pages, rows_of
from safefit._tables.batches import ColumnOrder, swap_hint
from safefit._tables.categories import Levels, categories_of, united, with_categories
from safefit._tables.conversion import to_numpy
from safefit._tables.frames import Library, in_library, library_of

_BATCHES = "a list of (X, y) batches, or an object whose __iter__ starts afresh"


class Chunk(NamedTuple):
    X: Any
    y: Any = None
    weight: Any = None


class Table:
    """X as it was given. Its targets and weights go to XGBoost whole."""

    def __init__(self, X: Any, y: Any, ranking: bool) -> None:
        self.X, self.y = X, y
        self.qid: Any
        self._table, self.qid = tables.split_qid(X) if ranking else (X, None)
        self.rows, self.columns = self._table.shape
        self.size, self.whole_bytes = tables.size_of(self._table), tables.conversion_bytes(self._table)
        self.held_bytes = 0 if getattr(X, "format", None) == "csr" or not scipy.sparse.issparse(X) else self.size
        self.targets = int(np.prod(np.shape(y)[1:]))

    @property
    def categories(self) -> dict[Any, Levels]:
        return categories_of(self._table)

    def chunks(self, rows: int) -> Iterator[Chunk]:
        table = self._table.tocsr() if self.held_bytes else self._table
        recoded = {} if library_of(table) == "pandas" else self.categories  # Other slices may code their own values.
        for start in range(0, self.rows, rows):
            yield Chunk(with_categories(rows_of(table, start, start + rows), recoded))
            forget_pages(table)


class Batches:
    """A re-iterable of (X, y) or (X, y, weight). It is read once here, to learn what holds for all of its batches.

    `X` and `y` stand in for it where XGBoost's `fit` wants to look at the data: a first row, and the classes.

    Args:
        names: The order of the columns, where that of the first batch is not to count.
    """

    whole_bytes = None

    def __init__(
        self, batches: Iterable[Any], name: str, ranking: bool, classes: bool, names: list[str] | None = None
    ) -> None:
        if isinstance(batches, Iterator):
            raise TypeError(f"{name} is a generator or an iterator, which can be read only once. Pass {_BATCHES}.")
        self._batches, self._name, self._ranking = batches, name, ranking
        self.rows = self.size = self.held_bytes = 0
        self.categories: dict[Any, Levels] = {}
        self.y = np.empty(0)
        self._marks: list[int] = []
        self._layout: Any = None
        self._library: Library | None = None
        self._order = ColumnOrder()
        self._order.names = {0: names} if names else {}
        queries: list[Chunk] = []
        for batch, qid in self._read():
            if not self._marks:
                self.X, self.columns = _copy_of(rows_of(batch.X, 0, 1)), batch.X.shape[1]
                self.targets = batch.y[0].size
            self._marks.append(_mark_of(batch))
            self.rows += len(batch.y)
            self.size += (size := tables.size_of(batch.X))
            self.held_bytes = max(self.held_bytes, 2 * size)  # The next batch is made while this one is held.
            self.y = np.union1d(self.y, batch.y) if classes else self.y
            for column, found in categories_of(batch.X).items():
                known = self.categories.setdefault(column, found)
                self.categories[column] = united(known, found)
            if ranking:
                queries.append(Chunk(None, qid, batch.weight))
        if not self._marks:
            raise ValueError(f"{name} yields no rows. Pass {_BATCHES}.")
        self.qid, self.query_weights = _joined_queries(queries)

    def chunks(self, rows: int) -> Iterator[Chunk]:
        """Large batches are cut, and small ones joined."""
        parts: list[Chunk] = []
        wanted = rows
        for batch in self._read_again():
            start = 0
            while start < len(batch.y):
                part = Chunk(*(None if item is None else rows_of(item, start, start + wanted) for item in batch))
                start, wanted = start + len(part.y), wanted - len(part.y)
                # A reader may fill the same buffer again for its next batch.
                parts.append(Chunk(*map(_copy_of, part)) if wanted else part)
                if not wanted:
                    yield self._joined(parts)
                    wanted = rows
                forget_pages(batch.X)
        if parts:
            yield self._joined(parts)

    def _joined(self, parts: list[Chunk]) -> Chunk:
        X = tables.join([with_categories(part.X, self.categories) for part in parts])
        weight = None if parts[0].weight is None else tables.join([part.weight for part in parts])
        chunk = Chunk(X, tables.join([part.y for part in parts]), weight)
        parts.clear()
        return chunk

    def _read_again(self) -> Iterator[Chunk]:
        """XGBoost takes features and labels from different passes, so another order would silently mismatch them."""
        marks = iter(self._marks)
        for batch, _ in self._read():
            if _mark_of(batch) != next(marks, None):
                raise ValueError(
                    f"{self._name} gave other batches when it was read again. It must give the same rows in the same "
                    "order each time: turn shuffling off."
                )
            yield batch._replace(weight=None) if self._ranking else batch
        if next(marks, None) is not None:
            raise ValueError(
                f"{self._name} ended early when it was read again, as a spent generator does. Pass {_BATCHES}."
            )

    def _read(self) -> Iterator[tuple[Chunk, Any]]:
        for position, raw in enumerate(self._batches):
            where = f"Batch {position} of {self._name}"
            if not isinstance(raw, tuple | list) or len(raw) not in (2, 3):
                raise TypeError(f"{where} is not (X, y) or (X, y, weight). If {self._name} is a table, pass y as well.")
            X, qid = tables.split_qid(tables.on_host(raw[0])) if self._ranking else (tables.on_host(raw[0]), None)
            X = self._features(X, f"{where}: its X")
            weight = None if len(raw) == 2 or raw[2] is None else self._numbers(raw[2], 2, f"{where}: its weight")
            batch = Chunk(X, self._numbers(raw[1], 1, f"{where}: its y"), weight)
            self._check(batch, where)
            if X.shape[0]:
                yield batch, None if qid is None else np.array(qid)
                forget_pages(X)

    def _features(self, X: Any, what: str) -> Any:
        """A frame, in the library of the first one, or a sparse matrix, or else an array of numbers."""
        X = self._order.table(X, 0, what)
        if library := library_of(X):
            self._library = self._library or (library if tables.is_readable(X) else "pandas")
            return in_library(X, self._library)
        return X if scipy.sparse.issparse(X) else to_numpy(X, what)

    def _numbers(self, item: Any, place: int, what: str) -> np.ndarray:
        return to_numpy(self._order.table(tables.on_host(item), place, what), what)

    def _check(self, batch: Chunk, where: str) -> None:
        if len(batch.X.shape) != 2:
            hint = swap_hint([batch.X.shape, batch.y.shape])
            raise ValueError(f"{where} has an X of shape {batch.X.shape}. It must have rows and columns.{hint}")
        for label, item in (
            ("y", batch.y),
            ("weight", batch.y if self._ranking or batch.weight is None else batch.weight),
        ):
            if np.shape(item)[:1] != batch.X.shape[:1]:
                raise ValueError(f"{where} has {batch.X.shape[0]} rows, but its {label} has shape {np.shape(item)}.")
        kind, columns = tables.layout_of(batch.X)
        layout = {"kind": kind, "columns": columns, "targets": batch.y.shape[1:], "weights": batch.weight is not None}
        self._layout = self._layout or layout
        for what, found in layout.items():
            if found != self._layout[what]:
                raise ValueError(
                    f"{where} differs from the first in its {what}: {found} against {self._layout[what]}. Give every "
                    "batch the same layout."
                )


Source = Table | Batches


def is_batches(item: Any) -> bool:
    """Whether `item` is batches, as opposed to a table or to one (X, y) pair."""
    if isinstance(item, tuple | list):
        first = item[0] if item else None
        # Either element may be the table, so that (y, X) gets the error that says so.
        return not item or (isinstance(first, tuple | list) and any(len(np.shape(part)) == 2 for part in first[:2]))
    return isinstance(item, Iterable) and not isinstance(item, str | dict) and not hasattr(item, "shape")


def _copy_of(item: Any) -> Any:
    return item.copy() if hasattr(item, "copy") else item


def _mark_of(batch: Chunk) -> int:
    rows = len(batch.y)
    ends = tables.checksum(rows_of(batch.X, 0, 1), tables.checksum(rows_of(batch.X, rows - 1, rows), rows))
    return zlib.crc32(batch.y.tobytes(), ends)


def _joined_queries(batches: list[Chunk]) -> tuple[Any, Any]:
    """Each row's query and each query's weight. A query that goes on in the next batch is counted once."""
    if not batches:
        return None, None
    qid = None if batches[0].y is None else np.concatenate([batch.y for batch in batches])
    if batches[0].weight is None:
        return qid, None
    goes_on = [False] + [qid is not None and a.y[-1] == b.y[0] for a, b in itertools.pairwise(batches)]
    return qid, np.concatenate([batch.weight[int(skip) :] for batch, skip in zip(batches, goes_on, strict=True)])
