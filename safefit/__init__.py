"""Gaussian process and XGBoost fits that stay inside a memory budget and leave nothing behind.

Names load on first use, so that importing safefit imports no framework.
"""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING as _TYPE_CHECKING

if _TYPE_CHECKING:
    from safefit._boosting.estimators import XGBClassifier, XGBRanker, XGBRegressor, XGBRFClassifier, XGBRFRegressor
    from safefit._gp.acquisition import optimize_acqf
    from safefit._gp.fit import fit_gpytorch_mll
    from safefit._gp.steps import train_steps
    from safefit._isolation.call import isolated
    from safefit._memory.errors import FallbackWarning, MemoryBudgetError
    from safefit._memory.report import report
    from safefit._models import release, to_cpu
    from safefit._planning import plan
    from safefit._prediction import predict
    from safefit._scope import scope
    from safefit._tensors.minimize import torch_minimize

__version__ = "0.1.0"

__all__ = [
    "FallbackWarning",
    "MemoryBudgetError",
    "XGBClassifier",
    "XGBRFClassifier",
    "XGBRFRegressor",
    "XGBRanker",
    "XGBRegressor",
    "fit_gpytorch_mll",
    "isolated",
    "optimize_acqf",
    "plan",
    "predict",
    "release",
    "report",
    "scope",
    "to_cpu",
    "torch_minimize",
    "train_steps",
]

_HOMES = {
    "FallbackWarning": "_memory.errors",
    "MemoryBudgetError": "_memory.errors",
    "XGBClassifier": "_boosting.estimators",
    "XGBRFClassifier": "_boosting.estimators",
    "XGBRFRegressor": "_boosting.estimators",
    "XGBRanker": "_boosting.estimators",
    "XGBRegressor": "_boosting.estimators",
    "fit_gpytorch_mll": "_gp.fit",
    "isolated": "_isolation.call",
    "optimize_acqf": "_gp.acquisition",
    "plan": "_planning",
    "predict": "_prediction",
    "release": "_models",
    "report": "_memory.report",
    "scope": "_scope",
    "to_cpu": "_models",
    "torch_minimize": "_tensors.minimize",
    "train_steps": "_gp.steps",
}

if not _TYPE_CHECKING:  # A module-level __getattr__ would hide users' typos from their type checker.

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'safefit' has no attribute {name!r}")
        globals()[name] = value = getattr(_import_module(f"safefit.{_HOMES[name]}"), name)
        return value


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
