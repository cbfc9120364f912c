"""Building XGBoost's quantised matrix from chunks, in memory or on disk."""

import contextlib
import functools
import signal
import threading
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import xgboost
from numpy.typing import ArrayLike

from safefit._boosting.data import datasets, pages, sources
from safefit._boosting.upstream import Keywords
from safefit._core.memory.host import HOST
from safefit._tables.arrays import forget_pages


def matrix_from_chunks(
    data: datasets.Datasets, index: int, rows: int, paging: tuple[Path, int] | None, settings: Keywords, given: Keywords
) -> xgboost.DMatrix:
    """Build the matrix of one of the sources.

    Its cuts are those of the whole table, because the sketch meets the same rows in the same order.

    Args:
        rows: In a chunk.
        paging: The prefix of the files and the bytes of a page, to keep the matrix on disk.
        settings: For the matrix's constructor.
        given: What XGBoost's `fit` would have built its own matrix from.
    """
    source, encoder = data.sources[index], data.encoder
    if source.qid is not None and given["qid"] is not None:
        raise ValueError("There is both a `qid` column in X and a `qid` argument. Remove one of them.")
    qid, group = source.qid if given["qid"] is None else given["qid"], given["group"]
    if data.ranking and group is None and qid is None:
        raise ValueError("Ranking needs the queries. Pass `qid` or `group`, or give X a `qid` column.")
    weight = source.query_weights if given["weight"] is None else given["weight"]
    row_weights = None if weight is None else _row_weights(weight, qid, group, source.rows)
    description = data.description(source, given)

    def batches() -> Iterator[Keywords]:
        start = 0
        for X, y, own in source.chunks(rows):
            if own is not None and row_weights is not None:
                raise ValueError(
                    "The batches carry weights, and weights were passed to fit too. Give only one of them."
                )
            weights = own if row_weights is None else row_weights[start : start + X.shape[0]]
            yield {"data": encoder.encode(X), "label": y, "weight": weights, **description}
            start += X.shape[0]

    with interrupts_deferred() as interrupted, contextlib.closing(_Iterator(batches, paging, interrupted)) as iterator:
        kind = xgboost.QuantileDMatrix if paging is None else xgboost.ExtMemQuantileDMatrix
        try:
            matrix = kind(
                iterator, missing=given["missing"], enable_categorical=given["enable_categorical"], **settings
            )
        except _Interrupted:
            raise KeyboardInterrupt from None
    # Given whole and afterwards, a query may span chunks.
    label = None if isinstance(source, sources.BatchSource) else given["label"]
    extras = {name: given.get(name) for name in ("base_margin", "feature_weights")}
    matrix.set_info(label=label, weight=weight, qid=qid, group=group, **extras)
    forget_pages(label)
    return matrix


@contextlib.contextmanager
def interrupts_deferred() -> Iterator[list[int]]:
    """Hold Ctrl-C back. It is lost when it lands in a callback from native code, and part of the data with it."""
    received: list[int] = []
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


def _row_weights(weights: ArrayLike, qid: ArrayLike | None, group: ArrayLike | None, rows: int) -> np.ndarray:
    """Spread the weights of queries over their rows, as XGBoost's sketch would. Those of rows are only checked."""
    weight = np.asarray(weights, np.float32).ravel()
    query_sizes = group if qid is None else np.unique(np.asarray(qid), return_counts=True)[1]
    count, unit = (rows, "rows") if query_sizes is None else (np.size(query_sizes), "queries")
    if len(weight) != count:
        raise ValueError(f"There are {len(weight):,} weights for {count:,} {unit}. Give one weight for each.")
    if query_sizes is None:
        return weight
    by_row = np.repeat(weight, np.asarray(query_sizes))
    return np.concatenate([by_row[:1], by_row[:-1]]) if _query_weights_lag() else by_row


@functools.cache
def _query_weights_lag() -> bool:
    """Tell whether XGBoost, as 3.2 does, sketches the first row of a query with the weight of the query before."""
    X, weight = np.arange(64.0)[:, None], np.where(np.arange(64) % 16, 1.0, 100.0)
    by_row = xgboost.QuantileDMatrix(X, weight=weight, max_bin=4)
    by_query = xgboost.QuantileDMatrix(X, weight=weight, qid=np.arange(64), max_bin=4)
    return not np.array_equal(by_row.get_quantile_cut()[1], by_query.get_quantile_cut()[1])


class _Interrupted(Exception):
    """Stands for Ctrl-C, since XGBoost passes on only an `Exception` from its callbacks."""


class _Iterator(xgboost.DataIter):
    """Hands XGBoost the keywords of each chunk, from a new call of `start` for each pass."""

    def __init__(
        self, start: Callable[[], Iterator[Keywords]], paging: tuple[Path, int] | None, interrupted: list[int]
    ) -> None:
        super().__init__(cache_prefix=paging and str(paging[0]))
        self.on_host = False
        self._start, self._paging, self._interrupted = start, paging, interrupted
        self._batches: Iterator[Keywords] | None = None

    def reset(self) -> None:
        self._batches = None

    def close(self) -> None:
        """Let go of the data, since a paged matrix keeps its iterator."""
        self._batches, self._temporary_data, self._start = None, None, lambda: iter(())

    def next(self, input_data: Callable[..., None]) -> bool:
        if self._batches is None or self._paging:
            HOST.trim()  # The last pass may have freed the sketches, and each page leaves holes.
        self._batches = self._batches or self._start()
        if self._interrupted:
            raise _Interrupted
        try:
            batch = next(self._batches, None)
        except KeyboardInterrupt:
            raise _Interrupted from None
        if batch is None:
            return False
        if self._paging:
            pages.require_space(self._paging[0].parent, 2 * self._paging[1])
        input_data(**batch)
        return True
