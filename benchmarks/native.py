"""`safefit.xgboost.train` and `cv` beside XGBoost's own. The matrix is built before the measurement."""

import zlib
from typing import Any

import xgboost

import safefit.xgboost
from benchmarks.boosting import synthetic
from benchmarks.harness import Cost, Rows, fresh, measured

# What it is, the function, rows and columns, parameters, rounds, other arguments, and safefit's limit.
CASES: list[tuple[str, str, tuple[int, int], dict[str, Any], int, dict[str, Any], str | None]] = [
    ("depth 6", "train", (200_000, 30), {}, 50, {}, None),
    ("depth 12", "train", (20_000, 100), {"max_depth": 12}, 3, {}, "300MiB"),
    ("5 folds", "cv", (200_000, 20), {}, 10, {"nfold": 5}, "128MiB"),
    ("5 folds with early stopping", "cv", (200_000, 20), {}, 10, {"nfold": 5, "early_stopping_rounds": 5}, None),
]


def rows() -> Rows:
    for case in CASES:
        what, function, (count, columns), *_, limit = case
        (theirs, expected), (ours, found) = (fresh(run_case, case, is_ours) for is_ours in (False, True))
        inside = f", inside {limit.replace('MiB', ' MiB')}" if limit else ""
        result = f"{'the same' if found == expected else 'OTHER'} {'trees' if function == 'train' else 'scores'}"
        yield f"`{function}`, {count:,} × {columns}, {what}", str(theirs), f"{ours}{inside}; {result}"


def run_case(case: tuple[Any, ...], is_ours: bool) -> tuple[Cost, int]:
    _, function, shape, parameters, rounds, options, limit = case
    call = getattr(safefit.xgboost if is_ours else xgboost, function)
    options = options | ({"memory_limit": limit} if is_ours else {})
    call(parameters, xgboost.DMatrix(*synthetic(500, shape[1])), 2, **options)
    matrix = xgboost.DMatrix(*synthetic(*shape))
    with measured() as cost:
        result = call(parameters, matrix, rounds, **options)
    return cost, zlib.crc32("".join(result.get_dump()).encode() if function == "train" else result.to_numpy().tobytes())
