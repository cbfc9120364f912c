"""What makes a boosting fit the same one: the parameters that shape its trees, and its data."""

import json
import zlib
from collections.abc import Sequence

import numpy as np
from xgboost.callback import EarlyStopping, EvaluationMonitor, TrainingCheckPoint

from safefit._boosting.data import datasets, sources
from safefit._boosting.upstream import BaseModel, Keywords, XGBModel, booster_of, is_forest
from safefit._core.checkpoint.identity import described, signature_of
from safefit._core.memory.sizes import MIB
from safefit._tables import arrays, values

# These kinds of fit and labels are part of the file format. A label that is reworded turns its check off.
LOCAL_FIT, DASK_FIT = "XGBoost fit", "XGBoost fit on Dask"
_ESTIMATOR, _OTHER_PARAMETERS, _CALLBACKS = "estimator", "other parameters", "callbacks"
_EVALUATED, _ARGUMENTS, _FEATURE_WEIGHTS = "order of the evaluation sets", "arguments", "feature_weights"
_SHAPE, _CHECKSUM = "shape of {}", "checksum of {}"
_TRAINING_SET, _EVALUATION_SET, _PARTITIONS = "the training set", "evaluation set {}", "the partitions of set {}"

# A fit may go on with other values of these.
_FREE = {
    "n_jobs",
    "nthread",
    "device",
    "verbosity",
    "validate_parameters",
    "importance_type",
    "callbacks",
    "memory_limit",
    "to_cpu",
    "max_cached_hist_node",
    "kwargs",
    "enable_categorical",  # It only admits data, which has its own checksums, and XGBoost 3.5 changed its default.
}
# Two only watch, and what any EarlyStopping would have done follows from the saved scores.
_NOT_SHAPING = EvaluationMonitor, TrainingCheckPoint, EarlyStopping
_NOT_DATA = {"X", "y", "eval_set", "verbose", "xgb_model"}
_CHUNK_BYTES = MIB


def model_identity(estimator: XGBModel, base: BaseModel) -> Keywords:
    """Describe the parameters that shape the trees, and the `xgb_model` that they are added to."""
    named, others = _shaping_parameters(estimator)
    if named["objective"] == "multi:softprob":  # A fit on several classes puts that in the place of any other.
        del named["objective"]
    kind = next(each.__name__ for each in type(estimator).__mro__ if each.__module__ == "xgboost.sklearn")
    found = {_ESTIMATOR: kind, **{name: described(value) for name, value in named.items()}}
    found[_OTHER_PARAMETERS] = [f"{name}={described(value)}" for name, value in sorted(others.items())]
    trees = [] if base is None else booster_of(base).get_dump()
    return found | {_CHECKSUM.format("xgb_model"): zlib.crc32("".join(trees).encode())}


def signatures_of(estimator: XGBModel) -> dict[str, str]:
    """Digest what `model_identity` knows only by name, such as a custom objective, and the callbacks."""
    named, others = _shaping_parameters(estimator)
    found = {name: signature_of(value) for name, value in (named | others).items() if not _is_plain(value)}
    callbacks = [each for each in estimator.callbacks or () if type(each) not in _NOT_SHAPING]
    return found | {_CALLBACKS: signature_of(callbacks)}


def _shaping_parameters(estimator: XGBModel) -> tuple[dict[str, object], dict[str, object]]:
    """Collect those that the estimator has attributes for, and those that it passes on as `kwargs`."""
    free = _FREE if is_forest(estimator) else _FREE | {"n_estimators"}
    named = {name: value for name, value in vars(estimator).items() if name.strip("_") == name and name not in free}
    return named, {name: value for name, value in getattr(estimator, "kwargs", {}).items() if name not in free}


def _is_plain(value: object) -> bool:
    if isinstance(value, list | tuple | dict):
        return all(map(_is_plain, value.values() if isinstance(value, dict) else value))
    return value is None or isinstance(value, int | float | str | np.ndarray | np.generic)


def data_identity(data: datasets.Datasets, arguments: Keywords) -> Keywords:
    """Describe the data sets of a local fit, and its other arguments."""
    found: Keywords = {_EVALUATED: data.evaluated}
    for index, source in enumerate(data.sources):
        name = _EVALUATION_SET.format(index) if index else _TRAINING_SET
        found |= {_SHAPE.format(name): [source.rows, source.columns], _CHECKSUM.format(name): checksum_of(source)}
    given = {name: value for name, value in arguments.items() if name not in _NOT_DATA and value is not None}
    found[_ARGUMENTS] = sorted(given)
    return found | {_CHECKSUM.format(name): checksum_of_values(value) for name, value in given.items()}


def partitions_identity(checksums: Sequence[list[list[int]]], evaluated: list[int], weights: object) -> Keywords:
    """Describe the data of a fit on Dask, from the checksums of each set's partitions and its `feature_weights`."""
    sets = {_CHECKSUM.format(_PARTITIONS.format(index)): sorted(each) for index, each in enumerate(checksums)}
    return {_EVALUATED: evaluated, **sets, _FEATURE_WEIGHTS: described(np.asarray(weights))}


def checksum_of(source: sources.Source) -> list[int]:
    """Hash a data set, so that it does not matter where batches end, and a table has the sums of its batches."""
    features, targets, weights = 0, checksum_of_values(source.y) if isinstance(source, sources.TableSource) else 0, 0
    for chunk in source.chunks(max(1, _CHUNK_BYTES * source.rows // max(1, source.size))):
        features = values.checksum(chunk.X, features)
        targets = checksum_of_values(chunk.y, targets)
        weights = checksum_of_values(chunk.weight, weights)
    categories = json.dumps([list(map(str, known)) for known in source.categories.values()])
    return [features, targets, weights, checksum_of_values(source.qid), zlib.crc32(categories.encode())]


def checksum_of_values(item: object, start: int = 0) -> int:
    """Hash a column of numbers, or a list of such, as float64."""
    if item is None:
        return start
    if isinstance(item, list | tuple) and any(each is None or np.ndim(each) for each in item[:1]):
        for each in item:
            start = checksum_of_values(each, start)
        return start
    array = np.atleast_1d(np.asarray(arrays.on_host(item)))
    for first in range(0, len(array), _CHUNK_BYTES // 8):
        start = zlib.crc32(np.ascontiguousarray(array[first : first + _CHUNK_BYTES // 8], np.float64).data, start)
    return start
