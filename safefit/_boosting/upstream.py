"""What safefit knows of XGBoost's estimators: their classes, their parameters, and what each version can do.

The classes are bound once, because a program may later assign safefit's over these names in `xgboost`.
"""

import inspect
import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NoReturn, TypeAlias

import xgboost
from packaging.version import Version
from xgboost.sklearn import XGBClassifier, XGBModel, XGBRanker, XGBRegressor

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
# Before 3.4, the UTF-8 names of a pandas column are cut at offsets that are counted in characters.
CUTS_NAMES = _RELEASE < (3, 4)
# The objectives for which "approx" is known to sketch only once.
CONSTANT_HESSIANS = ("reg:squarederror", *("reg:absoluteerror", "reg:quantileerror") * (_RELEASE < (3, 3)))


class _Removed:
    """Stands for an estimator that XGBoost no longer has, so that only making one fails, and not importing any."""

    def __new__(cls, *args: object, **kwargs: object) -> NoReturn:
        raise ImportError(
            f"XGBoost {xgboost.__version__} has removed {cls.__name__}. Use XGBClassifier or XGBRegressor with "
            "n_estimators=1, learning_rate=1 and num_parallel_tree, or install an earlier XGBoost."
        )


def _bound(name: str, base: type) -> type:
    return getattr(xgboost.sklearn, name, None) or type(name, (_Removed, base), {})


# XGBoost 3.4 deprecates these two.
if TYPE_CHECKING:
    from xgboost.sklearn import XGBRFClassifier, XGBRFRegressor
else:
    XGBRFClassifier, XGBRFRegressor = _bound("XGBRFClassifier", XGBClassifier), _bound("XGBRFRegressor", XGBRegressor)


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
    if updater := given_parameters(estimator).get("updater"):  # It overrides the method.
        method = "approx" if "grow_histmaker" in updater else "hist" if "hist" in updater else "exact"
    return "hist" if method in ("auto", "hist", "gpu_hist") else "approx" if method == "approx" else "exact"


def device_parameter(estimator: XGBModel) -> str | None:
    """Read the device that an estimator asks for. XGBoost 2 also takes it from `tree_method` and `gpu_id`."""
    if not IS_XGBOOST_3 and (ordinal := int(given_parameters(estimator).get("gpu_id", -1))) >= 0:
        return f"cuda:{ordinal}"
    return estimator.device or ("cuda" if estimator.tree_method == "gpu_hist" else None)


def names_accelerator(device: object) -> bool:
    return device is not None and str(device) != "cpu"


def configure_fit(
    estimator: XGBModel, parameters: Keywords, feature_weights: object
) -> tuple[Callable[..., Any] | None, Keywords, Any]:
    """Give the custom metric, the native parameters and the feature weights, as XGBoost's own `fit` prepares them."""
    configure: Callable[..., Any] = estimator._configure_fit
    if "feature_weights" in inspect.signature(configure).parameters:
        _, metric, parameters, feature_weights = configure(None, parameters, feature_weights)
    else:  # From 3.5, `fit` has no such argument.
        (_, metric, parameters), feature_weights = configure(None, parameters), estimator.feature_weights
    return metric, parameters, feature_weights


def booster_of(model: BaseModel) -> xgboost.Booster:
    """Return the booster that an `xgb_model` argument stands for, without copying one that is in memory."""
    model = model.get_booster() if isinstance(model, XGBModel) else model
    return model if isinstance(model, xgboost.Booster) else xgboost.Booster(model_file=model)
