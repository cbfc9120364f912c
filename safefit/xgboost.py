"""XGBoost's public names, with a `train`, a `cv` and estimators that stay inside a memory budget.

`import safefit.xgboost as xgb` takes the place of `import xgboost as xgb`. Every other name is XGBoost's own.
"""

from importlib import import_module as _import_module
from typing import Any as _Any

import xgboost as _upstream
from xgboost import *  # noqa: F403

from safefit._boosting.estimators import (
    XGBClassifier,
    XGBRanker,
    XGBRegressor,
    XGBRFClassifier,
    XGBRFRegressor,
)
from safefit._boosting.native.cv import cv
from safefit._boosting.native.train import train

__all__ = ["XGBClassifier", "XGBRFClassifier", "XGBRFRegressor", "XGBRanker", "XGBRegressor", "cv", "train"]
__all__ += [name for name in _upstream.__all__ if name not in __all__]
__version__ = _upstream.__version__

cv.__module__ = train.__module__ = __name__  # So that their pickles name no private module.


def __getattr__(name: str) -> _Any:
    """Give XGBoost's modules, such as `callback`, and what it has beside `__all__`."""
    if name.startswith("__"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return _import_module("xgboost.dask") if name == "dask" else getattr(_upstream, name)


def __dir__() -> list[str]:
    return sorted({*__all__, "__version__", *(name for name in dir(_upstream) if not name.startswith("_"))})
