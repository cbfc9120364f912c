"""What a plan needs to know: of the estimator's parameters, and of the data from its shape or from one pass."""

import os

import numpy as np
from numpy.typing import ArrayLike

from safefit._boosting.data.sources import Source
from safefit._boosting.planning.footprint import Shape, TreeParams
from safefit._boosting.upstream import XGBClassifier, XGBModel, given_parameters, is_forest, tree_method
from safefit._tables.arrays import Table, is_on_device
from safefit._tables.values import columns_of, is_sparse

_MINIMA = {"max_bin": 2, "max_depth": 0, "max_leaves": 0, "num_parallel_tree": 1}
# One over the largest Hessian that a row can have, for the objectives that have one.
_ROWS_PER_HESSIAN = {"reg:squarederror": 1, "binary:logistic": 2, "multi:softprob": 2, "multi:softmax": 2}


def tree_params(estimator: XGBModel, labels: ArrayLike, targets: int, weighted: bool) -> TreeParams:
    """Read the parameters that bear on memory."""
    given = given_parameters(estimator)
    for name, least in _MINIMA.items():
        if int(given.get(name, least)) < least:
            raise ValueError(f"{name}={given[name]!r} is out of range. It must be at least {least}.")
    objective = given.get("objective", "")
    classes = _count_classes(labels) if isinstance(estimator, XGBClassifier) else 0
    outputs = max(targets, classes * (classes > 2), int(given.get("num_class", 1)))
    outputs *= np.size(given.get("quantile_alpha", 0.5))
    threads = int(given["n_jobs"] if "n_jobs" in given else given.get("nthread", 0))
    rows_per_hessian = 0 if weighted else _ROWS_PER_HESSIAN.get(str(objective), 0)
    return TreeParams(
        method=tree_method(estimator),
        max_depth=int(given.get("max_depth", 6)),
        max_leaves=int(given.get("max_leaves", 0)),
        loss_guided=given.get("grow_policy") in ("lossguide", 1),
        min_leaf_rows=max(1, float(given.get("min_child_weight", 1)) * rows_per_hessian),
        max_bin=int(given.get("max_bin", 256)),
        outputs=outputs,
        vector_leaves=given.get("multi_strategy") == "multi_output_tree",
        parallel=int(given.get("n_estimators", 100) if is_forest(estimator) else given.get("num_parallel_tree", 1)),
        rounds=int(estimator.get_num_boosting_rounds()),
        objective_bytes=_objective_bytes(objective, outputs) + 12 * outputs * (given.get("booster") == "dart"),
        weighted=weighted,
        may_stop="early_stopping_rounds" in given or bool(given.get("callbacks")),
        threads=threads if threads > 0 else os.cpu_count() or 1,
        given_cache=int(given["max_cached_hist_node"]) if "max_cached_hist_node" in given else None,
    )


def worst_case(source: Source, max_bin: int) -> Shape:
    """Bound a data set's values and bins without reading it. Most fits are well inside their budget even so."""
    return _shape(source, np.full(source.columns, source.rows), np.full(source.columns, max_bin), None)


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


def counted(source: Source, max_bin: int, missing: float | None, chunk_bytes: int) -> Shape:
    """Count each column's values and bins, and the values of the longest row, in one pass."""
    counts, longest_row = np.zeros(source.columns, np.int64), 0
    seen: dict[int | None, np.ndarray] = {}

    def meet(column: int | None, values: np.ndarray) -> np.ndarray:
        present = ~np.isnan(values) & (values != np.float32(np.nan if missing is None else missing))
        if len(known := seen.get(column, values[:0])) < max_bin:
            seen[column] = np.unique(np.concatenate([known, values[present]]))[:max_bin].copy()
        return present

    for chunk in source.chunks(max(1, chunk_bytes * source.rows // max(1, source.size))):
        if is_sparse(chunk.X):
            present = meet(None, chunk.X.data.astype(np.float32))  # No column has more distinct values than all.
            counts += np.bincount(chunk.X.indices[present], minlength=source.columns)
            lengths = np.diff(chunk.X.indptr) - np.diff(np.searchsorted(np.flatnonzero(~present), chunk.X.indptr))
        else:
            lengths = np.zeros(chunk.X.shape[0], np.int32)
            for column, values in enumerate(columns_of(chunk.X)):
                counts[column] += np.count_nonzero(present := meet(column, values))
                lengths += present
        longest_row = max(longest_row, int(lengths.max()))
    distinct = len(seen[None]) if None in seen else [len(seen.get(column, ())) for column in range(source.columns)]
    return _shape(source, counts, np.maximum(1, np.minimum(counts, distinct)), longest_row)


def _shape(source: Source, counts: np.ndarray, bins: np.ndarray, longest_row: int | None) -> Shape:
    levels = [len(known) for known in source.categories.values()]
    return Shape(
        rows=source.rows,
        counts=counts,
        bins=int(bins.sum()) + sum(levels),
        widest_column=max([int(bins.max(initial=1)), *levels]),
        longest_row=source.columns if longest_row is None else longest_row,
        counted=longest_row is not None,
        size=source.size,
        whole_bytes=source.whole_bytes,
        held_bytes=source.held_bytes,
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
        return 48 * outputs  # Copies of the labels, margins, gradients and Hessians, and a few temporaries.
    if str(objective).startswith(("rank:", "survival:")):
        return 48
    return 40 if objective in ("reg:absoluteerror", "reg:quantileerror") else 0
