"""Building XGBoost's quantised matrix from chunks, in memory or on disk."""

import contextlib
import functools
import signal
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import xgboost

from safefit._boosting.coding import Coding
from safefit._boosting.pages import require_space
from safefit._boosting.sources import Batches, Chunk, Source
from safefit._core.memory.host import HOST
from safefit._tables.arrays import forget_pages


def matrix_from_chunks(
    source: Source,
    coding: Coding,
    rows: int,
    pages: tuple[Path, int] | None,
    settings: dict[str, Any],
    given: dict[str, Any],
) -> xgboost.DMatrix:
    """The cuts are those of the whole table, because the sketch meets the same rows in the same order.

    Args:
        rows: In a chunk.
        pages: The prefix of the files and the bytes of a page, to keep the matrix on disk.
        settings: For the matrix's constructor.
        given: What XGBoost's `fit` would have built its own matrix from.
    """
    if source.qid is not None and given["qid"] is not None:
        raise ValueError("There is both a `qid` column in X and a `qid` argument. Remove one of them.")
    qid, group, weight = source.qid if given["qid"] is None else given["qid"], given["group"], given["weight"]
    if isinstance(source, Batches) and weight is None:
        weight = source.query_weights
    row_weights = _row_weights(weight, group if qid is None or weight is None else _sizes_of(qid), source.rows)
    feature_types = coding.feature_types(given["feature_types"], source.columns)

    def chunks() -> Iterator[Chunk]:
        return (chunk._replace(X=coding.table(chunk.X)) for chunk in source.chunks(rows))

    with interrupts_deferred() as interrupted:
        feed = _Feed(chunks, row_weights, feature_types, pages, interrupted)
        kind = xgboost.QuantileDMatrix if pages is None else xgboost.ExtMemQuantileDMatrix
        try:
            matrix = kind(feed, missing=given["missing"], enable_categorical=given["enable_categorical"], **settings)
        except _Interrupted:
            raise KeyboardInterrupt from None
        finally:
            feed.close()
    # Given whole and afterwards, a query may span chunks.
    label = None if isinstance(source, Batches) else given["label"]
    extras = {name: given.get(name) for name in ("base_margin", "feature_weights")}
    matrix.set_info(label=label, weight=weight, qid=qid, group=group, **extras)
    forget_pages(label)
    return matrix


@contextlib.contextmanager
def interrupts_deferred() -> Iterator[list[Any]]:
    """Ctrl-C is lost when it lands in a callback from native code, and XGBoost then goes on with part of the data."""
    received: list[Any] = []
    previous = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(previous):
        yield received
        return
    signal.signal(signal.SIGINT, lambda number, _: received.append(number))
    try:
        yield received
    finally:
        signal.signal(signal.SIGINT, previous)
        if received:
            previous(signal.SIGINT, None)


def _sizes_of(qid: Any) -> np.ndarray:
    return np.unique(np.asarray(qid), return_counts=True)[1]


def _row_weights(weight: Any, query_sizes: Any, rows: int) -> np.ndarray | None:
    if weight is None:
        return None
    weight = np.asarray(weight, np.float32).ravel()
    count, unit = (rows, "rows") if query_sizes is None else (len(query_sizes), "queries")
    if len(weight) != count:
        raise ValueError(f"There are {len(weight):,} weights for {count:,} {unit}. Give one weight for each.")
    if query_sizes is None:
        return weight
    by_row = np.repeat(weight, np.asarray(query_sizes))
    return np.concatenate([by_row[:1], by_row[:-1]]) if _query_weights_lag() else by_row


@functools.cache
def _query_weights_lag() -> bool:
    """XGBoost 3.2 sketches the first row of a query with the weight of the query before, which moves its cuts."""
    X, weight = np.arange(64.0)[:, None], np.where(np.arange(64) % 16, 1.0, 100.0)
    by_row = xgboost.QuantileDMatrix(X, weight=weight, max_bin=4)
    by_query = xgboost.QuantileDMatrix(X, weight=weight, qid=np.arange(64), max_bin=4)
    return not np.array_equal(by_row.get_quantile_cut()[1], by_query.get_quantile_cut()[1])


class _Interrupted(Exception):
    """XGBoost passes on only an `Exception` from its callbacks."""


class _Feed(xgboost.DataIter):
    def __init__(
        self,
        chunks: Callable[[], Iterator[Chunk]],
        weights: np.ndarray | None,
        feature_types: Any,
        pages: tuple[Path, int] | None,
        interrupted: list[Any],
    ) -> None:
        super().__init__(cache_prefix=pages and str(pages[0]))
        self.on_host = False
        self._start, self._weights, self._feature_types = chunks, weights, feature_types
        self._pages, self._interrupted = pages, interrupted
        self._chunks: Iterator[Chunk] | None = None
        self._row = 0

    def reset(self) -> None:
        self._chunks, self._row = None, 0

    def close(self) -> None:
        """A paged matrix keeps its feed, which need not keep the data."""
        self._chunks = self._weights = self._temporary_data = None

    def next(self, input_data: Callable[..., None]) -> bool:
        if self._row == 0 or self._pages:
            HOST.trim()  # The last pass may have freed the sketches, and each page leaves holes.
        self._chunks = self._chunks or self._start()
        try:
            if self._interrupted:
                raise _Interrupted
            chunk = next(self._chunks, None)
        except KeyboardInterrupt:
            raise _Interrupted from None
        if chunk is None:
            return False
        if self._pages:
            require_space(self._pages[0].parent, 2 * self._pages[1])
        if chunk.weight is not None and self._weights is not None:
            raise ValueError("The batches carry weights, and weights were passed to fit too. Give only one of them.")
        rows = slice(self._row, self._row + chunk.X.shape[0])
        weight = chunk.weight if self._weights is None else self._weights[rows]
        input_data(data=chunk.X, label=chunk.y, weight=weight, feature_types=self._feature_types)
        self._row = rows.stop
        return True
