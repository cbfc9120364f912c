"""Training or evaluation data, as a table or as batches, read in chunks of a chosen size."""

import itertools
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from safefit._boosting.upstream import IS_XGBOOST_3
from safefit._tables import values
from safefit._tables.arrays import Table, forget_pages, mapping_of, on_host, rows_of
from safefit._tables.batches import ColumnOrder, swap_hint
from safefit._tables.categories import Levels, categories_of, united, with_categories
from safefit._tables.conversion import to_numpy
from safefit._tables.frames import Frame, Label, Library, in_library, library_of

_BATCHES = "a list of (X, y) batches, or an object whose __iter__ starts afresh"


class Chunk(NamedTuple):
    X: Any
    y: Any = None
    weight: Any = None


class _Source:
    """What only a file has.

    Attributes:
        feature_names: With `feature_types`, where the chunks do not show them.
        kept_bytes: What it holds until the fit ends.
        most_held: As in a plan's `Shape`.
        warning: The `FallbackWarning` that is due, if reading it passed the budget.
    """

    feature_names: list[str] | None = None
    feature_types: list[str] | None = None
    kept_bytes = 0
    most_held: Callable[[int], int] | None = None
    warning: str | None = None


class TableSource(_Source):
    """One table, as it was given. Its targets and weights go to XGBoost whole.

    Attributes:
        size: Its bytes. `whole_bytes` and `held_bytes` are as in a plan's `Shape`.
    """

    whole_bytes: int | None
    query_weights = None

    def __init__(self, X: Table, y: ArrayLike, ranking: bool) -> None:
        self.X, self.y, self.targets = X, y, int(np.prod(np.shape(y)[1:]))
        self._table, self.qid = split_qid(X, ranking)
        self.rows, self.columns = self._table.shape
        self.size, self.categories = values.size_of(self._table), categories_of(self._table)
        self.held_bytes = self.size if values.is_sparse(X) and X.format != "csr" else 0
        self.whole_bytes = self.held_bytes + _conversion_bytes(self._table)

    def chunks(self, rows: int) -> Iterator[Chunk]:
        table = self._table.tocsr() if self.held_bytes else self._table
        recoded = {} if library_of(table) == "pandas" else self.categories  # Other slices may code their own values.
        for start in range(0, self.rows, rows):
            yield Chunk(with_categories(rows_of(table, start, start + rows), recoded))
            forget_pages(table)


class BatchSource(_Source):
    """A re-iterable of (X, y) or (X, y, weight). It is read once here, to learn what holds for all of its batches.

    `X` and `y` stand in for it where XGBoost's `fit` wants to look at the data: a first row, and the classes.

    Args:
        names: The order of the columns, where that of the first batch is not to count.
    """

    whole_bytes = None

    def __init__(
        self,
        batches: Iterable[object],
        name: str,
        *,
        ranking: bool = False,
        classes: bool = False,
        names: list[str] | None = None,
    ) -> None:
        if isinstance(batches, Iterator):
            raise TypeError(f"{name} is a generator or an iterator, which can be read only once. Pass {_BATCHES}.")
        self._batches, self._name, self._ranking = batches, name, ranking
        self.rows = self.size = self.held_bytes = 0
        self.categories: dict[Label, Levels] = {}
        self.y = np.empty(0)
        self._fingerprints: list[int] = []
        self._layout: Any = None
        self._library: Library | None = None
        self._order = ColumnOrder(names)
        queries: list[Chunk] = []
        for batch, qid in self._read():
            if not self._fingerprints:
                self.X, self.columns = _copy_of(rows_of(batch.X, 0, 1)), batch.X.shape[1]
                self.targets = batch.y[0].size
            self._fingerprints.append(_fingerprint(batch))
            self.rows += len(batch.y)
            self.size += (size := values.size_of(batch.X))
            self.held_bytes = max(self.held_bytes, 2 * size)  # The next batch is made while this one is held.
            self.y = np.union1d(self.y, batch.y) if classes else self.y
            for column, found in categories_of(batch.X).items():
                self.categories[column] = united(self.categories.get(column, found), found)
            if ranking:
                queries.append(Chunk(None, qid, batch.weight))
        if not self._fingerprints:
            raise ValueError(f"{name} yields no rows. Pass {_BATCHES}.")
        self.qid, self.query_weights = _joined_queries(queries)

    def chunks(self, rows: int) -> Iterator[Chunk]:
        """Yield chunks of this many rows: large batches are cut, and small ones joined."""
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
        X = values.join([with_categories(part.X, self.categories) for part in parts])
        weight = None if parts[0].weight is None else values.join([part.weight for part in parts])
        chunk = Chunk(X, values.join([part.y for part in parts]), weight)
        parts.clear()
        return chunk

    def _read_again(self) -> Iterator[Chunk]:
        """Read the batches, and refuse another order: XGBoost takes features and labels from different passes."""
        fingerprints = iter(self._fingerprints)
        for batch, _ in self._read():
            if _fingerprint(batch) != next(fingerprints, None):
                raise ValueError(
                    f"{self._name} gave other batches when it was read again. It must give the same rows in the same "
                    "order each time: turn shuffling off."
                )
            yield batch._replace(weight=None) if self._ranking else batch
        if next(fingerprints, None) is not None:
            raise ValueError(
                f"{self._name} ended early when it was read again, as a spent generator does. Pass {_BATCHES}."
            )

    def _read(self) -> Iterator[tuple[Chunk, Any]]:
        for position, raw in enumerate(self._batches):
            where = f"Batch {position} of {self._name}"
            if not isinstance(raw, tuple | list) or len(raw) not in (2, 3):
                raise TypeError(f"{where} is not (X, y) or (X, y, weight). If {self._name} is a table, pass y as well.")
            X, qid = split_qid(on_host(raw[0]), self._ranking)
            weight = None if len(raw) == 2 or raw[2] is None else self._numbers(raw[2], 2, f"{where}: its weight")
            batch = Chunk(self._features(X, f"{where}: its X"), self._numbers(raw[1], 1, f"{where}: its y"), weight)
            self._check(batch, where)
            if len(batch.y):
                yield batch, None if qid is None else np.array(qid)
                forget_pages(batch.X)

    def _features(self, X: object, what: str) -> Table:
        """Convert X to a frame of the first one's library, a sparse matrix, or else an array of numbers."""
        if library := library_of(table := self._order.table(X, 0, what)):
            self._library = self._library or (library if is_readable(table) else "pandas")
            return in_library(table, self._library)
        return table if values.is_sparse(table) else to_numpy(table, what)

    def _numbers(self, item: object, place: int, what: str) -> np.ndarray:
        return to_numpy(self._order.table(on_host(item), place, what), what)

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
        kind, columns = values.layout_of(batch.X)
        layout = {"kind": kind, "columns": columns, "targets": batch.y.shape[1:], "weights": batch.weight is not None}
        self._layout = self._layout or layout
        for what, found in layout.items():
            if found != self._layout[what]:
                raise ValueError(
                    f"{where} differs from the first in its {what}: {found} against {self._layout[what]}. Give every "
                    "batch the same layout."
                )


Source = TableSource | BatchSource


def is_readable(table: Table) -> bool:
    """Tell whether XGBoost can be given this table in chunks."""
    libraries = ("pandas", "polars", "pyarrow") if IS_XGBOOST_3 else ("pandas",)
    known = isinstance(table, np.ndarray) or values.is_sparse(table) or library_of(table) in libraries
    return known and len(table.shape) == 2


def split_qid(table: Frame, ranking: bool) -> tuple[Frame, Any]:
    """Part the features from the queries, which XGBRanker reads from a pandas column of this name."""
    has_queries = ranking and library_of(table) == "pandas" and "qid" in table
    return (table.drop(columns="qid"), table["qid"]) if has_queries else (table, None)


def _conversion_bytes(table: Frame) -> int:
    """Estimate what XGBoost copies, or pages in, when it is handed the table whole."""
    rows, columns = table.shape
    if values.is_sparse(table):
        return int(8 * (table.nnz + rows))
    if library_of(table) == "pandas":
        return int(4 * rows * sum(str(dtype) not in ("float32", "float64") for dtype in table.dtypes))
    if library_of(table):
        return values.size_of(table)
    converted = table.dtype in (np.float16, np.bool_, object) or not table.flags.aligned
    return int(4 * rows * columns * converted + table.nbytes * (mapping_of(table) is not None))


def _copy_of(item: object) -> Any:
    return item.copy() if hasattr(item, "copy") else item


def _fingerprint(batch: Chunk) -> int:
    rows = len(batch.y)
    ends = values.checksum(rows_of(batch.X, 0, 1), values.checksum(rows_of(batch.X, rows - 1, rows), rows))
    return zlib.crc32(batch.y.tobytes(), ends)


def _joined_queries(batches: list[Chunk]) -> tuple[Any, Any]:
    """Find each row's query and each query's weight. A query that goes on in the next batch is counted once."""
    qid = None if not batches or batches[0].y is None else np.concatenate([batch.y for batch in batches])
    if not batches or batches[0].weight is None:
        return qid, None
    goes_on = [False] + [qid is not None and a.y[-1] == b.y[0] for a, b in itertools.pairwise(batches)]
    return qid, np.concatenate([batch.weight[int(skip) :] for batch, skip in zip(batches, goes_on, strict=True)])
