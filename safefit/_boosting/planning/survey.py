"""What a plan needs to know: of the estimator's parameters, and of the data from its shape or from one pass."""

import json
import math
import os
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike
from xgboost import Booster

from safefit._boosting.data.sources import BatchSource, Source
from safefit._boosting.planning.census import Census
from safefit._boosting.planning.footprint import SPARSE_BELOW, Shape
from safefit._boosting.planning.trees import Bytes, TreeParams, bytes_of_file
from safefit._boosting.upstream import (
    CONSTANT_HESSIANS,
    BaseModel,
    Keywords,
    XGBClassifier,
    XGBModel,
    booster_of,
    given_parameters,
    is_forest,
    tree_method,
)
from safefit._core.memory.sizes import MIB
from safefit._tables.arrays import Table, is_on_device
from safefit._tables.frames import labels_of
from safefit._tables.values import as_float32, is_sparse

_MINIMA = {"max_bin": 2, "max_depth": 0, "max_leaves": 0, "num_parallel_tree": 1}
# One over the largest Hessian that a row can have, for the objectives that have one.
_ROWS_PER_HESSIAN = {"reg:squarederror": 1, "binary:logistic": 2, "multi:softprob": 2, "multi:softmax": 2}
_INHERITED = "max_depth", "max_leaves", "max_bin", "grow_policy", "min_child_weight", "num_parallel_tree", "num_class"
_PART_BYTES = 4 * MIB
_LEAST_SPARSE_BYTES = 9  # For each value, in the size of a source.


def tree_params(
    estimator: XGBModel, labels: ArrayLike, targets: int, weighted: bool, base: BaseModel = None
) -> TreeParams:
    """Read the parameters that bear on memory. `base` is the fit's `xgb_model`."""
    given, method = _inherited(base) | given_parameters(estimator), tree_method(estimator)
    for name, least in _MINIMA.items():
        if int(given.get(name, least)) < least:
            raise ValueError(f"{name}={given[name]!r} is out of range. It must be at least {least}.")
    objective = given.get("objective", "")
    classes = _count_classes(labels) if isinstance(estimator, XGBClassifier) else 0
    outputs = max(targets, classes * (classes > 2), int(given.get("num_class", 1)))
    outputs *= np.size(given.get("quantile_alpha", 0.5))
    threads = int(given["n_jobs"] if "n_jobs" in given else given.get("nthread", 0))
    rows_per_hessian = 0 if weighted else _ROWS_PER_HESSIAN.get(str(objective), 0)
    leaf_rows = (
        float(given.get("min_child_weight", 1)) * rows_per_hessian / max(1, float(given.get("scale_pos_weight", 1)))
    )
    # Beside a function, XGBoost goes by the objective that is named, or else by the estimator's default.
    default = "binary:logistic" if isinstance(estimator, XGBClassifier) else "reg:squarederror"
    named_objective = objective if isinstance(objective, str) and objective else given.get("named_objective", default)
    trees = TreeParams(
        method=method,
        max_depth=int(given.get("max_depth", 6)),
        max_leaves=0 if method == "exact" else int(given.get("max_leaves", 0)),
        loss_guided=given.get("grow_policy") in ("lossguide", 1),
        min_leaf_rows=max(1, leaf_rows),
        max_bin=int(given.get("max_bin", 256)),
        targets=targets,
        outputs=outputs,
        vector_leaves=given.get("multi_strategy") == "multi_output_tree",
        parallel=int(given.get("n_estimators", 100) if is_forest(estimator) else given.get("num_parallel_tree", 1)),
        rounds=int(estimator.get_num_boosting_rounds()),
        objective_bytes=_objective_bytes(objective, outputs) + 12 * outputs * (given.get("booster") == "dart"),
        weighted=weighted,
        may_stop="early_stopping_rounds" in given or bool(given.get("callbacks")),
        threads=threads if threads > 0 else _default_threads(),
        given_cache=int(given["max_cached_hist_node"]) if "max_cached_hist_node" in given else None,
        constant_hessian=named_objective in CONSTANT_HESSIANS,
        shared_hessian=leaf_rows >= 1 and (str(objective).startswith("multi:") or classes > 2),
        count_name="num_parallel_tree"
        if estimator.get_num_boosting_rounds() == 1 and not is_forest(estimator)
        else "n_estimators",
    )
    return trees._replace(base=_bytes_of(base, trees))


def worst_case(source: Source, max_bin: int, values: int | None = None) -> Shape:
    """Bound a data set's values and bins without reading it. Most fits are well inside their budget even so.

    Args:
        values: How many are not missing, if that is known.
    """
    rows, columns, levels = source.rows, source.columns, dict(enumerate(map(len, source.categories.values())))
    if values is None:
        values = source.size // _LEAST_SPARSE_BYTES if is_sparse(source.X) else rows * columns
    counts, repeats = [rows], [columns]
    if (full := int(values / (SPARSE_BELOW * max(1, rows))) + 1) < columns:
        # They take most where they are spread evenly, or just fill some columns enough to be stored densely.
        counts, repeats = [math.ceil(SPARSE_BELOW * rows), values // (columns - full) + 1], [full, columns - full]
    shape = _shape(source, np.array(counts), min(values + columns, columns * min(rows, max_bin)), max_bin, levels)
    return shape._replace(repeats=np.array(repeats))


def unread(table: Table, max_bin: int) -> Shape:
    """Bound the values and bins of a table that only XGBoost can read, such as one on a GPU."""
    rows, columns = table.shape
    return Shape(
        rows=rows,
        counts=np.full(columns, rows),
        bins=max(1, columns * min(rows, max_bin)),
        widest_column=max_bin,
        longest_row=columns,
        counted=False,
        size=4 * rows * columns,
        whole_bytes=0,
        held_bytes=0,
        chunkable=False,
        device_values=rows * columns * is_on_device(table),
    )


def counted(
    source: Source, max_bin: int, missing: float | None, chunk_bytes: int, types: Sequence[str] | None = None
) -> Shape:
    """Count each column's values and bins, and the values of the longest row, in one pass.

    Args:
        types: The `feature_types`, if any, which may say that a column of numbers holds codes.
    """
    census, named = None, {}
    size = (
        source.size
        if source.size < source.rows * source.columns
        else max(source.size, 8 * source.rows * source.columns)
    )
    for chunk in source.chunks(max(1, chunk_bytes * source.rows // max(1, size))):
        if census is None:
            labels = labels_of(chunk.X) if source.categories else []
            named = {at: len(source.categories[label]) for at, label in enumerate(labels) if label in source.categories}
            categorical = sorted(
                {*named, *(at for at, kind in enumerate(types or ()) if kind == "c" and at < source.columns)}
            )
            census = Census(source.columns, max_bin, missing, categorical, chunk_bytes // 4)
        if is_sparse(chunk.X):
            census.add_sparse(chunk.X)
        else:
            census.add_dense(as_float32(chunk.X))
    assert census is not None
    counts, distinct, runs, repeats = census.kinds_of_column()
    levels = dict(zip(categorical, census.levels.tolist(), strict=True)) | named
    shape = _shape(source, counts, int(distinct @ repeats), int(distinct.max()), levels)
    return shape._replace(longest_row=census.longest_row, counted=True, distinct=distinct, runs=runs, repeats=repeats)


def bytes_by_columns(shape: Shape) -> int:
    """Bound what `counted` holds for the columns of a data set."""
    return 24 * shape.columns + 96 * min(shape.columns, shape.values)


def _shape(source: Source, counts: np.ndarray, bins: int, widest_column: int, levels: dict[int, int]) -> Shape:
    return Shape(
        rows=source.rows,
        counts=counts,
        bins=max(1, bins + sum(levels.values())),
        widest_column=max([widest_column, *levels.values()]),
        longest_row=source.columns,
        counted=False,
        size=source.size,
        whole_bytes=source.whole_bytes,
        held_bytes=source.held_bytes,
        most_held=source.most_held,
        kept_bytes=source.kept_bytes,
        levels=levels,
        in_batches=isinstance(source, BatchSource),
    )


def _inherited(base: BaseModel) -> Keywords:
    """Read the parameters that a booster in memory passes on to a fit that does not set them."""
    found: Keywords = {}
    if isinstance(base, Booster | XGBModel):
        json.loads(booster_of(base).save_config(), object_hook=found.update)
    return {name: found[name] for name in _INHERITED if name in found}


def _bytes_of(base: BaseModel, trees: TreeParams) -> Bytes:
    """Size the trees that a fit goes on from. Those of a booster are saved for that, a few at a time."""
    if base is None or not trees.per_round:
        return Bytes()
    if not isinstance(base, Booster | XGBModel):
        return bytes_of_file(len(base) if isinstance(base, bytearray) else os.path.getsize(base))
    booster, size = booster_of(base), Bytes()
    rounds, first, step = booster.num_boosted_rounds(), 0, 1
    while first < rounds:
        part = trees.measured(booster[first : min(rounds, first + step)].save_raw("ubj"), 0)[0]
        size, first, step = size.plus(part), first + step, max(1, min(8 * step, step * _PART_BYTES // part.total))
    return size


def _default_threads() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return (
        min(cores, int(asked)) if (asked := os.environ.get("OMP_NUM_THREADS", "")).isdigit() and int(asked) else cores
    )


def _count_classes(y: ArrayLike) -> int:
    """Count classes that are numbered from 0. XGBoost's own check refuses other labels, so those need no count."""
    try:
        labels = np.asarray(y)
        highest = int(labels.max())
        return highest + 1 if highest < 2 or (labels.min() == 0 and highest < labels.size) else 0
    except (TypeError, ValueError, OverflowError):
        return 0


def _objective_bytes(objective: object, outputs: int) -> int:
    if callable(objective):
        return 40 * outputs  # Copies of the labels, margins, gradients and Hessians, and a few temporaries.
    if str(objective).startswith(("rank:", "survival:")):
        return 48
    return 40 if objective in ("reg:absoluteerror", "reg:quantileerror") else 0
