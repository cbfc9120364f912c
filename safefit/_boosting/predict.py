"""An XGBoost estimator's predictions: in chunks, and with no buffer left behind."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import xgboost

from safefit._boosting.boosters import beside_booster, with_own_booster
from safefit._boosting.data import encoding, sources
from safefit._boosting.upstream import XGBModel, XGBRanker
from safefit._core.backoff import Chunks
from safefit._core.memory.host import HOST
from safefit._core.memory.sizes import MIB, Limit
from safefit._core.reporting.results import Prediction
from safefit._core.run import Run
from safefit._tables.arrays import forget_pages, in_native_byte_order, is_batches, is_dask, rows_of
from safefit._tables.conversion import as_column, as_table, to_numpy
from safefit._tables.frames import Frame, library_of
from safefit._tables.values import is_sparse

# A chunk may be converted twice on its way in, and its margins are copied on their way out.
_BYTES_PER_VALUE = 24
_LARGEST_CHUNK = 64 * MIB
# A buffer of this many values is smaller than one tree, and freeing it would double the time of a small prediction.
_NEGLIGIBLE_VALUES = 256
# A thread's heap keeps what it has freed. From here on that matters, and copying the model is quick beside predicting.
_WORTH_A_COPY = 2**18


def without_buffers(estimator: XGBModel, X: Frame, predict: Callable[[XGBModel, Frame], np.ndarray]) -> np.ndarray:
    """Call `predict(estimator, X)` on a thread or a booster that then ends.

    A booster keeps its last result for each thread. `Booster.reset` would free that too, but is not safe beside
    other threads.
    """
    _require_one_table(X)
    X = in_native_byte_order(X)
    rows = X.shape[0] if getattr(X, "shape", None) else len(X) if isinstance(X, list | tuple) else _WORTH_A_COPY
    values = rows * max(1, vars(estimator).get("n_classes_", 0) - 1)
    if values <= _NEGLIGIBLE_VALUES:
        return predict(estimator, X)
    if values > _WORTH_A_COPY or estimator.booster == "gblinear":
        return predict(with_own_booster(estimator), X)
    config = xgboost.get_config()  # It belongs to the thread, too.
    with ThreadPoolExecutor(1, "safefit-predict", lambda: xgboost.set_config(**config)) as thread:
        return thread.submit(predict, estimator, X.tocsr() if is_sparse(X) else X).result()


def predict_in_chunks(model: XGBModel, X: object, limit: Limit, progress: bool | str) -> Prediction:
    """Predict inside the limit, from the model's columns of `X`: by name where both have names."""
    if is_dask(X):
        return Prediction(model.predict(X), None)
    _require_one_table(X)
    booster = model.get_booster()
    table = sources.split_qid(as_table(X, names=(names := booster.feature_names)), isinstance(model, XGBRanker))[0]
    table = as_column(table, names[0] if names else None) if len(table.shape) == 1 else table
    if len(table.shape) != 2 or table.shape[1] != booster.num_features():
        raise ValueError(f"X has shape {tuple(table.shape)}, but the model takes {booster.num_features()} columns.")
    categories = encoding.categories_for(model, table)

    def predict_rows(start: int, stop: int) -> np.ndarray:
        rows = in_native_byte_order(beside_booster(rows_of(table, start, stop), model))
        if library_of(rows) and not sources.is_readable(rows):  # Before 3.0, XGBoost reads only pandas' names.
            rows = to_numpy(rows, "X")
        return model.predict(encoding.to_codes(rows, categories) if categories else rows)

    classes = getattr(model, "n_classes_", 1)
    row = _BYTES_PER_VALUE * (table.shape[1] + classes)
    with Run(HOST, limit, progress=progress) as run:
        assert run.budget is not None
        chunks, mean = Chunks(run, min(min(run.budget, _LARGEST_CHUNK) // row, _WORTH_A_COPY // classes), row), None
        for start, part in chunks.map(table.shape[0], predict_rows):
            mean = np.empty((table.shape[0], *part.shape[1:]), part.dtype) if mean is None else mean
            mean[start : start + len(part)] = part
            forget_pages(table)
        if mean is None:
            mean = model.predict(np.zeros((1, table.shape[1]), np.float32), validate_features=False)[:0]
    return Prediction(mean, None)


def _require_one_table(X: object) -> None:
    if isinstance(X, list | tuple) and X and is_batches(X):
        raise TypeError("Predictions take one table. Call predict on the X of each batch.")
