"""Measured peaks of the XGBoost estimators against `memory_limit`, down to the least that each fit accepts."""

import sys
import tempfile
import zlib
from typing import Any

import numpy as np
import pandas as pd
import scipy.sparse

import safefit
from benchmarks.boosting import synthetic
from benchmarks.harness import MIB, Rows, fresh, measured

# The form of the data, its rows and columns, the estimator, and its parameters.
CASES: list[tuple[str, int, int, str, dict[str, Any]]] = [
    ("dense", 600_000, 30, "Regressor", {}),
    ("dense", 30_000, 100, "Regressor", {"max_depth": 12}),
    ("dense", 3_000, 1_000, "Classifier", {}),
    ("dense", 200_000, 10, "Regressor", {"max_depth": 16}),
    ("dense", 200_000, 20, "Regressor", {"max_bin": 1024}),
    ("dense", 100_000, 40, "Regressor", {"grow_policy": "lossguide", "max_depth": 0, "max_leaves": 300}),
    ("dense", 500_000, 5, "Regressor", {"objective": "reg:absoluteerror"}),
    ("dense", 200_000, 20, "Regressor", {"tree_method": "approx"}),
    ("dense", 200_000, 20, "Regressor", {"tree_method": "exact"}),
    ("dense", 200_000, 20, "RFRegressor", {"max_depth": 8}),
    ("classes", 300_000, 10, "Classifier", {}),
    ("classes", 100_000, 30, "Classifier", {"multi_strategy": "multi_output_tree"}),
    ("missing", 300_000, 30, "Regressor", {}),
    ("sparse", 200_000, 2_000, "Classifier", {}),
    ("frame", 400_000, 30, "Regressor", {"enable_categorical": True}),
    ("evaluated", 400_000, 20, "Classifier", {"eval_metric": "auc"}),
    ("queries", 400_000, 20, "Ranker", {}),
    ("dense", 1_000_000, 60, "Regressor", {"max_depth": 4, "max_bin": 64}),
    ("memmap", 500_000, 40, "Regressor", {}),
    ("batches", 500_000, 40, "Regressor", {}),
]


def rows() -> Rows:
    results = []
    for case in CASES:
        ample = fresh(run_case, case, None)
        for result in (ample, *(fresh(run_case, case, share) for share in (0.8, 0.0))):
            results.append((result[0], result[1], result[2] == ample[2]))
            print(case, result, file=sys.stderr)
    highest, same = max(share for share, _, _ in results), sum(same for _, _, same in results)
    paged = sum("paged" in strategy for _, strategy, _ in results)
    job = f"Highest peak over {len(results)} XGBoost cases, {paged} of them paged"
    yield job, "no budget", f"{highest:.0%} of `memory_limit`; same predictions in {same}"


def run_case(case: tuple[str, int, int, str, dict[str, Any]], share: float | None) -> tuple[float, str, int, str]:
    """The limit is the plan's own estimate, or lies `share` of the way up to that from the least limit."""
    form, count, columns, kind, parameters = case
    with tempfile.TemporaryDirectory() as folder:
        model = getattr(safefit, f"XGB{kind}")(n_estimators=3, **parameters)
        X, y, test, options = _data(form, 500, min(columns, 10), kind, folder)
        model.fit(X, y, **options).predict(test)
        X, y, test, options = _data(form, count, columns, kind, folder)
        limit = safefit.plan(model, X, y, eval_set=options.get("eval_set")).estimated_bytes
        if share is not None:
            limit = int(share * limit + (1 - share) * _least_limit(model, X, y, options.get("eval_set"), limit))
        model.set_params(memory_limit=limit)
        with measured() as cost:
            model.fit(X, y, **options)
        mark = zlib.crc32(model.predict(test, output_margin=True))
    return cost.peak / limit, safefit.report(model).strategy, mark, f"{cost} of {limit / MIB:.0f}"


def _least_limit(model: Any, X: Any, y: Any, eval_set: Any, ample: int) -> int:
    """Find the least limit that has room for trees of the likely size. Below that, the estimate is the limit."""
    refused, accepted = 0, ample
    for _ in range(7):
        limit = (refused + accepted) // 2
        try:
            is_enough = safefit.plan(model, X, y, limit, eval_set=eval_set).estimated_bytes < limit
        except safefit.MemoryBudgetError:
            is_enough = False
        refused, accepted = (refused, limit) if is_enough else (limit, accepted)
    return accepted


def _data(form: str, count: int, columns: int, kind: str, folder: str) -> tuple[Any, Any, Any, dict[str, Any]]:
    X, y = synthetic(count, 20 if form == "sparse" else columns)
    options: dict[str, Any] = {"verbose": False}
    if kind in ("Classifier", "Ranker"):
        y = np.digitize(y, np.linspace(-1, 1, 7) if form == "classes" else [0])
    if form == "missing":
        X[np.linspace(-1.5, 2, columns) < X] = np.nan
    elif form == "sparse":
        places = np.random.default_rng(0).integers(columns, size=X.size)
        X = scipy.sparse.csr_array((X.ravel(), (np.arange(X.size) // 20, places)), (count, columns))
    elif form == "frame":
        X = pd.DataFrame({f"c{i}": (x * 20).astype(int) if i % 2 else x for i, x in enumerate(X.T)})
        X["c1"] = X["c1"].astype("category")
    elif form == "evaluated":
        options["eval_set"] = [(X, y), (-X, y)]
    elif form == "queries":
        options["qid"] = np.arange(count) // 50
    test = X[:2000]
    if form == "memmap":
        np.save(f"{folder}/{count}.npy", X)
        X = np.load(f"{folder}/{count}.npy", "r")
    elif form == "batches":
        X, y = [(X[start : start + 7000], y[start : start + 7000]) for start in range(0, count, 7000)], None
    return X, y, test, options
