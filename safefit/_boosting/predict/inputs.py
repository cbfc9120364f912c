"""Tables and batches as chunks that a `Predictor` takes."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import xgboost

from safefit._boosting.data import encoding, sources
from safefit._boosting.predict.predictor import Predictor
from safefit._boosting.upstream import XGBRanker
from safefit._tables.arrays import in_native_byte_order, is_on_device, on_host, rows_of
from safefit._tables.categories import Levels
from safefit._tables.conversion import as_column, as_table, to_numpy
from safefit._tables.frames import NUMERIC_KINDS, Label, by_name, labels_of, library_of
from safefit._tables.pipelines import SAMPLE_ROWS, Transformers
from safefit._tables.slicing import Allowance, Cost, head_of, length_of, slices
from safefit._tables.values import is_sparse


class Chunked(NamedTuple):
    """The number of rows, and each chunk of them with its base margin, if there is one."""

    rows: int
    chunks: Iterator[tuple[Any, Any]]


class Features:
    """Makes chunks into what XGBoost reads rightly: the model's columns in its order, with codes for categories.

    Args:
        names: The columns to select, or None to take all by position.
    """

    def __init__(self, predictor: Predictor, names: Sequence[str] | None) -> None:
        self._predictor, self._names = predictor, names
        self._categories: dict[Label, Levels] | None = None
        self._is_ordered = self._is_numeric = False

    def __call__(self, chunk: Any) -> Any:
        if not self._is_ordered:
            chunk = self._selected(on_host(chunk) if self._predictor.is_on_host else chunk)
        if self._is_numeric:
            return chunk.to_numpy(np.float32)  # XGBoost converts column by column, which is slow for a short chunk.
        if not library_of(chunk):
            return in_native_byte_order(chunk)
        if self._categories is None:
            self._categories = encoding.categories_for(self._predictor.booster, chunk, self._names is not None)
        # XGBoost would match all levels by name for each chunk, and in a DART model for each tree.
        keeps_names = library_of(chunk) == "pandas" and self._predictor.is_customised
        if self._categories and not (keeps_names and encoding.is_read_rightly(chunk, self._categories)):
            return encoding.to_codes(chunk, self._categories)
        return chunk if sources.is_readable(chunk) else to_numpy(chunk, "X")  # Before 3.0, XGBoost reads only pandas.

    def learn(self, table: Any) -> None:
        """Check a whole table's columns before any work is done. A chunk may lack some of its levels."""
        selected = self._selected(
            head := table if is_sparse(table) else rows_of(table, 0, 0 if hasattr(table, "shape") else 1), table
        )
        if library_of(table):
            self._categories = encoding.categories_for(
                self._predictor.booster, selected, self._names is not None, table
            )
        if library_of(head) == "pandas":
            self._is_ordered, predictor = selected is head, self._predictor
            is_plain = all(isinstance(kind, np.dtype) and kind.kind in NUMERIC_KINDS for kind in set(selected.dtypes))
            is_checked = predictor.names in (None, list(map(str, selected.columns)))
            self._is_numeric = is_plain and is_checked and not predictor.is_customised

    def cost(self, table: Any) -> Cost:
        cost, is_copied = self._predictor.cost(table), library_of(table) and (self._categories or not self._is_ordered)
        return cost._replace(row=cost.row + 8 * self._predictor.columns) if is_copied else cost

    def _selected(self, chunk: Any, whole: Any = None) -> Any:
        if not is_sparse(chunk) and not (is_on_device(chunk) and len(chunk.shape) == 2):
            chunk = as_table(chunk, names=self._names)
            chunk = sources.split_qid(chunk, isinstance(self._predictor.model, XGBRanker))[0]
        if len(chunk.shape) == 1:
            chunk = as_column(chunk, self._predictor.names[0] if self._predictor.names else None)
        if len(chunk.shape) != 2 or chunk.shape[1] != self._predictor.columns:
            shape = (length_of(chunk if whole is None else whole), *chunk.shape[1:])
            raise ValueError(f"X has shape {shape}, but the model takes {self._predictor.columns} columns.")
        return chunk


def from_table(X: Any, predictor: Predictor, steps: Transformers | None, allowance: Allowance) -> Chunked:
    """Match a table's columns by name, where both sides have names: chunk by chunk, since selecting may copy."""
    features = Features(predictor, predictor.names)
    if not (is_sparse(X) or library_of(X) or (steps and isinstance(X, list | tuple))):
        X = as_table(X, names=steps.names if steps else predictor.names)
    if not getattr(X, "shape", True):
        raise ValueError("X is a single number. Pass a table, with one row for each point.")
    if steps is None:
        features.learn(X)
        return Chunked(length_of(X), ((features(chunk), None) for chunk in slices(X, features.cost(X), allowance)))
    names = steps.columns_among(labels_of(X)) if library_of(X) else None
    if not (rows := length_of(X)):
        return Chunked(0, iter(()))
    cost = steps.cost(by_name(head_of(X, SAMPLE_ROWS), names, "X"), predictor.cost) if rows > SAMPLE_ROWS else Cost(1)
    return Chunked(rows, ((features(steps(by_name(chunk, names, "X"))), None) for chunk in slices(X, cost, allowance)))


def from_matrix(X: xgboost.DMatrix, predictor: Predictor, allowance: Allowance) -> Chunked:
    """Slice a Booster's own kind of input. The slices keep its base margin and its categories."""
    cost, rows = predictor.cost(X), X.num_row()
    if type(X) is not xgboost.DMatrix:
        cost = Cost(predictor.result_bytes, indivisible=f"A {type(X).__name__} cannot be sliced.")
    size = allowance.rows(cost, rows)
    parts = (X if size >= rows else X.slice(np.arange(at, min(rows, at + size))) for at in range(0, rows, size))
    return Chunked(rows, ((part, None) for part in parts))


def from_batches(X: Iterable[Any], predictor: Predictor, steps: Transformers | None, allowance: Allowance) -> Chunked:
    """Read batches twice: the size of the result has to be known first, or joining its parts would double it."""
    if isinstance(X, Iterator):
        raise TypeError(
            f"X is a {type(X).__name__}, which can be read only once. Pass a list of batches, or an object whose "
            "__iter__ starts afresh, or call predict on each batch."
        )

    def tables() -> Iterator[Any]:
        for position, batch in enumerate(X):
            if not isinstance(batch, tuple | list) or len(batch) not in (1, 2, 3):
                raise TypeError(f"Batch {position} of X is not (X,), (X, y) or (X, y, weight).")
            yield batch[0]

    chunks = (chunk for table in tables() for chunk in from_table(table, predictor, steps, allowance).chunks)
    return Chunked(sum(map(length_of, tables())), chunks)
