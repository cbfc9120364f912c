"""An estimator's own `predict`, `predict_proba` and `apply`, inside its `memory_limit`. They never refuse."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from safefit._boosting.boosters import beside_booster, with_own_booster
from safefit._boosting.data.encoding import for_prediction
from safefit._boosting.predict.chunks import chunked, is_on_passing_thread, passing_thread, predicted
from safefit._boosting.predict.inputs import Chunked, Features
from safefit._boosting.predict.predictor import Predictor
from safefit._boosting.upstream import Keywords, XGBModel
from safefit._core.memory.host import HOST
from safefit._core.memory.pool import budget_in
from safefit._core.memory.sizes import MIB, parse_limit
from safefit._tables.arrays import in_native_byte_order, is_batches, is_dask, is_on_device, is_scan, rows_of
from safefit._tables.frames import by_name, labels_of, library_of
from safefit._tables.slicing import Allowance, head_of, length_of, slices
from safefit._tables.values import is_sparse

# A buffer of this many values is smaller than one tree, and freeing it would double the time of a small prediction.
_NEGLIGIBLE_VALUES = 256
# With no limit given, less than this is not worth asking the system how much is free.
_PLAINLY_FREE = 16 * MIB

UpstreamMethod = Callable[..., np.ndarray]


def own_prediction(estimator: XGBModel, method: UpstreamMethod, X: Any, options: Keywords) -> Any:
    """Give what XGBoost's `method` gives for these arguments."""
    name = method.__name__
    if is_on_passing_thread():
        return _whole(estimator, method, X, options)
    if is_dask(X):
        from safefit._boosting.dask.prediction import mapped

        margin, each = options.pop("base_margin", None), functools.partial(_call, name, options)
        example = Predictor(estimator, name, method, options).empty()
        return mapped(with_own_booster(estimator), each, X, margin, example)
    limit = parse_limit(getattr(estimator, "memory_limit", None))
    rest = {key: value for key, value in options.items() if key != "base_margin"}
    if is_scan(X) or (is_batches(X) and not hasattr(X, "__array__") and X != []):
        predictor = Predictor(estimator, name, method, rest, limit.size)
        allowance = Allowance(budget_in(HOST, limit), False)
        return predicted(chunked(X, predictor, None, allowance, options.get("base_margin")), predictor)

    X = _in_trained_order(estimator, X) if options.get("validate_features", True) else X
    is_table = isinstance(X, np.ndarray | list | tuple) or library_of(X) or is_sparse(X) or is_on_device(X)
    rows = length_of(X) if is_table and len(getattr(X, "shape", (0, 0))) == 2 else None
    is_few = rows is not None and rows * max(1, vars(estimator).get("n_classes_", 0) - 1) <= _NEGLIGIBLE_VALUES
    if is_few and not is_sparse(X):
        return _whole(estimator, method, X, options)
    margin = options.get("base_margin")
    # A DMatrix may lack the last columns, and a margin may be flat. Such calls go to XGBoost whole.
    is_narrow = rows and hasattr(X, "shape") and X.shape[1] < estimator.get_booster().num_features()
    if rows and not is_narrow and (margin is None or np.shape(margin)[:1] == (rows,)):
        predictor = Predictor(estimator, name, method, rest, limit.size)
        cost = predictor.cost(X)
        is_small = cost.of(X) <= min(_PLAINLY_FREE, (limit.size or 0) // 2 if limit.given else _PLAINLY_FREE)
        is_wide = is_sparse(X) and predictor.needs_matrix(X) and X.shape[1] == predictor.columns
        if (is_wide or not is_small or rows > cost.most_rows) and (predictor.is_on_host or not is_on_device(X)):
            if not is_wide:  # XGBoost checks the columns, in its own words.
                _whole(estimator, method, head_of(X, 1), rest)
            (features := Features(predictor, None)).learn(X)
            chunks = slices(X, features.cost(X), Allowance(budget_in(HOST, limit), False))
            return predicted(Chunked(rows, _with_margins(map(features, chunks), margin, estimator)), predictor)
    if is_few:
        return _whole(estimator, method, X, options)
    if estimator.booster == "gblinear":  # It keeps its results whichever thread asked.
        return _whole(with_own_booster(estimator), method, X, options)
    with passing_thread() as call:
        return call(_whole, estimator, method, X.tocsr() if is_sparse(X) else X, options)


def _whole(estimator: XGBModel, method: UpstreamMethod, X: Any, options: Keywords) -> np.ndarray:
    options = {name: beside_booster(value, estimator) for name, value in options.items()}
    X = in_native_byte_order(beside_booster(X, estimator))
    X = for_prediction(estimator, X, method.__name__ != "apply", options.get("validate_features", True))
    return method(estimator, X, **options)


def _in_trained_order(estimator: XGBModel, X: Any) -> Any:
    """Match the columns of polars and Arrow by name. XGBoost checks only those of pandas, and misreads these."""
    if library_of(X) not in ("polars", "pyarrow") or not estimator.__sklearn_is_fitted__():
        return X
    names = estimator.get_booster().feature_names
    return by_name(X, names, "X") if names and sorted(names) == sorted(labels_of(X)) else X


def _with_margins(chunks: Iterator[Any], margin: Any, estimator: XGBModel) -> Iterator[tuple[Any, Any]]:
    start = 0
    for chunk in chunks:
        stop = start + length_of(chunk)
        yield chunk, None if margin is None else beside_booster(rows_of(margin, start, stop), estimator)
        start = stop


def _call(name: str, options: Keywords, estimator: XGBModel, X: Any, **more: Any) -> np.ndarray:
    return getattr(estimator, name)(X, **options, **more)
