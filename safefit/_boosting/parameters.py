"""Reading from an estimator what bears on its memory."""

import os
from typing import Any

import numpy as np

from safefit._boosting import upstream
from safefit._boosting.footprint import Trees

_LEAST = {"max_bin": 2, "max_depth": 0, "max_leaves": 0, "num_parallel_tree": 1}


def given_parameters(estimator: Any) -> dict[str, Any]:
    """Not `get_params()`: each call of that draws from a `random_state` that is a generator."""
    stated = vars(estimator) | getattr(estimator, "kwargs", {})
    return {name: value for name, value in stated.items() if value is not None}


def is_forest(estimator: Any) -> bool:
    return isinstance(estimator, upstream.XGBRFClassifier | upstream.XGBRFRegressor)


def trees_of(estimator: Any, labels: Any, targets: int, weighted: bool) -> Trees:
    given = given_parameters(estimator)
    for name, least in _LEAST.items():
        if int(given.get(name, least)) < least:
            raise ValueError(f"{name}={given[name]!r} is out of range. It must be at least {least}.")
    objective = given.get("objective", "")
    classes = _classes_in(labels) if isinstance(estimator, upstream.XGBClassifier) else 0
    outputs = max(targets, classes * (classes > 2), int(given.get("num_class", 1)))
    outputs *= np.size(given.get("quantile_alpha", 0.5))
    threads = int(given.get("n_jobs", given.get("nthread", 0)))
    return Trees(
        method=method_of(given),
        max_depth=int(given.get("max_depth", 6)),
        max_leaves=int(given.get("max_leaves", 0)),
        loss_guided=given.get("grow_policy") in ("lossguide", 1),
        least_leaf_rows=1 if weighted else max(1, float(given.get("min_child_weight", 1)) * _rows_a_unit(objective)),
        max_bin=int(given.get("max_bin", 256)),
        outputs=outputs,
        vector_leaves=given.get("multi_strategy") == "multi_output_tree",
        parallel=int(given.get("n_estimators", 100) if is_forest(estimator) else given.get("num_parallel_tree", 1)),
        rounds=int(estimator.get_num_boosting_rounds()),
        objective_bytes=_objective_bytes(objective, outputs) + 12 * outputs * (given.get("booster") == "dart"),
        may_stop="early_stopping_rounds" in given or bool(given.get("callbacks")),
        threads=threads if threads > 0 else os.cpu_count() or 1,
        given_cache=int(given["max_cached_hist_node"]) if "max_cached_hist_node" in given else None,
    )


def method_of(given: dict[str, Any]) -> str:
    if given.get("booster") == "gblinear":
        return "linear"
    method = given.get("tree_method", "auto")
    return "hist" if method in ("auto", "hist", "gpu_hist") else "approx" if method == "approx" else "exact"


def _classes_in(y: Any) -> int:
    """They are numbered from 0. XGBoost's own check refuses labels that are not, so those need no count."""
    try:
        labels = np.asarray(y)
        highest = int(labels.max())
        return highest + 1 if highest < 2 or labels.min() == 0 and highest < labels.size else 0  # noqa: RUF021
    except (TypeError, ValueError, OverflowError):
        return 0


def _rows_a_unit(objective: Any) -> float:
    """One over the largest Hessian that a row can have, where the objective has one."""
    return {"reg:squarederror": 1, "binary:logistic": 2, "multi:softprob": 2, "multi:softmax": 2}.get(str(objective), 0)


def _objective_bytes(objective: Any, outputs: int) -> int:
    if callable(objective):
        return 48 * outputs  # Copies of the labels, margins, gradients and Hessians, and a few temporaries.
    if str(objective).startswith(("rank:", "survival:")):
        return 48
    return 40 if objective in ("reg:absoluteerror", "reg:quantileerror") else 0
