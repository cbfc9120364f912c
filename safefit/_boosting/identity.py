"""What makes a boosting fit the same one: the parameters that shape its trees, and its data."""

import json
import zlib
from typing import Any

import numpy as np
import xgboost
from xgboost.callback import EarlyStopping, EvaluationMonitor, TrainingCheckPoint

from safefit._boosting import tables, upstream
from safefit._boosting.data import Data
from safefit._boosting.parameters import is_forest
from safefit._boosting.sources import Source
from safefit._core.checkpoint.identity import described, signature_of
from safefit._core.memory.sizes import MIB

# A fit may go on with other values of these.
_FREE = {"n_jobs", "nthread", "device", "verbosity", "validate_parameters", "importance_type", "callbacks"}
_FREE |= {"memory_limit", "to_cpu", "max_cached_hist_node", "kwargs"}
# Two only watch, and what any EarlyStopping would have done follows from the saved scores.
_NOT_SHAPING = EvaluationMonitor, TrainingCheckPoint, EarlyStopping
_NOT_DATA = {"X", "y", "eval_set", "verbose", "xgb_model"}
_CHUNK_BYTES = MIB


def model_identity(estimator: Any, continued: Any) -> dict[str, Any]:
    """`continued` is the `xgb_model` argument."""
    named, others = _shaping_parameters(estimator)
    if named["objective"] == "multi:softprob":  # A fit on several classes puts that in the place of any other.
        del named["objective"]
    kind = next(base.__name__ for base in type(estimator).__mro__ if base.__module__ == "xgboost.sklearn")
    found = {"estimator": kind, **{name: described(value) for name, value in named.items()}}
    found["other parameters"] = [f"{name}={described(value)}" for name, value in sorted(others.items())]
    if isinstance(continued, upstream.XGBModel):
        continued = continued.get_booster()
    trees = [] if continued is None else xgboost.Booster(model_file=continued).get_dump()
    return found | {"checksum of xgb_model": zlib.crc32("".join(trees).encode())}


def signatures_of(estimator: upstream.XGBModel) -> dict[str, str]:
    """Digest what `model_identity` knows only by name, such as a custom objective, and the callbacks."""
    named, others = _shaping_parameters(estimator)
    found = {name: signature_of(value) for name, value in (named | others).items() if not _is_plain(value)}
    callbacks = [each for each in estimator.callbacks or () if type(each) not in _NOT_SHAPING]
    return found | {"callbacks": signature_of(callbacks)}


def _shaping_parameters(estimator: upstream.XGBModel) -> tuple[dict[str, object], dict[str, object]]:
    """Those that the estimator has attributes for, and those that it passes on as `kwargs`."""
    free = _FREE if is_forest(estimator) else _FREE | {"n_estimators"}
    named = {name: value for name, value in vars(estimator).items() if name.strip("_") == name and name not in free}
    return named, {name: value for name, value in getattr(estimator, "kwargs", {}).items() if name not in free}


def _is_plain(value: object) -> bool:
    if isinstance(value, list | tuple | dict):
        return all(map(_is_plain, value.values() if isinstance(value, dict) else value))
    return value is None or isinstance(value, int | float | str | np.ndarray | np.generic)


def data_identity(data: Data, arguments: dict[str, Any]) -> dict[str, Any]:
    found: dict[str, Any] = {"order of the evaluation sets": data.order[1:]}
    for index, source in enumerate(data.sources):
        name = f"evaluation set {index}" if index else "the training set"
        found |= {f"shape of {name}": [source.rows, source.columns], f"checksum of {name}": checksum_of(source)}
    given = {name: value for name, value in arguments.items() if name not in _NOT_DATA and value is not None}
    found["arguments"] = sorted(given)
    return found | {f"checksum of {name}": _checksum_of_values(value) for name, value in given.items()}


def checksum_of(source: Source) -> list[int]:
    """It does not depend on where batches end, and a table has that of its batches."""
    features = targets = weights = 0
    for chunk in source.chunks(max(1, _CHUNK_BYTES * source.rows // max(1, source.size))):
        features = tables.checksum(chunk.X, features)
        targets = _checksum_of_values(chunk.y, targets)
        weights = _checksum_of_values(chunk.weight, weights)
    if source.whole_bytes is not None:
        targets = _checksum_of_values(source.y)
    categories = json.dumps([list(map(str, known)) for known in source.categories.values()])
    return [features, targets, weights, _checksum_of_values(source.qid), zlib.crc32(categories.encode())]


def _checksum_of_values(values: Any, start: int = 0) -> int:
    if values is None:
        return start
    if isinstance(values, list | tuple) and any(item is None or np.ndim(item) for item in values[:1]):
        for item in values:
            start = _checksum_of_values(item, start)
        return start
    array = np.atleast_1d(np.asarray(tables.on_host(values)))
    for first in range(0, len(array), _CHUNK_BYTES // 8):
        start = zlib.crc32(np.ascontiguousarray(array[first : first + _CHUNK_BYTES // 8], np.float64).data, start)
    return start
