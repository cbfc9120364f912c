"""What safefit knows of XGBoost's estimators: their classes, their parameters, and what each version can do.

The classes are bound once, because a program may later assign safefit's over these names in `xgboost`.
"""

import os
from typing import Any, TypeAlias

import xgboost
from packaging.version import Version
from xgboost.sklearn import XGBClassifier, XGBModel, XGBRanker, XGBRegressor, XGBRFClassifier, XGBRFRegressor

__all__ = ["XGBClassifier", "XGBModel", "XGBRFClassifier", "XGBRFRegressor", "XGBRanker", "XGBRegressor"]

# The keyword arguments of an estimator's `fit` or of a matrix, and the attributes of a fitted estimator.
Keywords: TypeAlias = dict[str, Any]
# The `xgb_model` argument: the trees that a fit goes on from.
BaseModel: TypeAlias = xgboost.Booster | XGBModel | str | os.PathLike[str] | None

_RELEASE = Version(xgboost.__version__).release
# It brought `Booster.reset`, paged quantised matrices, and the Dask interface that safefit uses.
IS_XGBOOST_3 = _RELEASE >= (3, 0)
# Before, a booster keeps no names of categories, and trusts the codes of each frame.
RECODES_CATEGORIES = _RELEASE >= (3, 1)


def given_parameters(estimator: XGBModel) -> Keywords:
    """Collect the parameters that are set. `get_params()` would draw from a `random_state` that is a generator."""
    stated = vars(estimator) | getattr(estimator, "kwargs", {})
    return {name: value for name, value in stated.items() if value is not None}


def is_forest(estimator: XGBModel) -> bool:
    return isinstance(estimator, XGBRFClassifier | XGBRFRegressor)


def tree_method(estimator: XGBModel) -> str:
    """Name the algorithm that an estimator trains with: "hist", "approx", "exact" or "linear"."""
    if estimator.booster == "gblinear":
        return "linear"
    method = estimator.tree_method or "auto"
    return "hist" if method in ("auto", "hist", "gpu_hist") else "approx" if method == "approx" else "exact"


def names_accelerator(device: object) -> bool:
    return device is not None and str(device) != "cpu"


def booster_of(model: BaseModel) -> xgboost.Booster:
    """Return the booster that an `xgb_model` argument stands for, without copying one that is in memory."""
    model = model.get_booster() if isinstance(model, XGBModel) else model
    return model if isinstance(model, xgboost.Booster) else xgboost.Booster(model_file=model)
