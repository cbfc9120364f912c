"""Gaussian process and XGBoost fits that stay inside a memory budget and leave nothing behind.

Names load on first use, so that importing safefit imports no framework.
"""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING as _TYPE_CHECKING

from safefit import _moved  # noqa: F401

if _TYPE_CHECKING:
    from safefit._api.models import release, to_cpu
    from safefit._api.plan import plan
    from safefit._api.predict import predict
    from safefit._api.scope import scope
    from safefit._boosting.estimators import XGBClassifier, XGBRanker, XGBRegressor, XGBRFClassifier, XGBRFRegressor
    from safefit._core.errors import FallbackWarning, MemoryBudgetError
    from safefit._core.reporting.plan import Plan
    from safefit._core.reporting.report import Report, report
    from safefit._core.reporting.results import Prediction, Step
    from safefit._gp.acquisition import (
        optimize_acqf,
        optimize_acqf_discrete,
        optimize_acqf_list,
        optimize_acqf_mixed,
        optimize_acqf_mixed_alternating,
    )
    from safefit._gp.fit import fit_gpytorch_mll
    from safefit._gp.sampling.sample import sample
    from safefit._gp.sampling.thompson import ConstrainedMaxPosteriorSampling, MaxPosteriorSampling
    from safefit._gp.train_steps import train_steps
    from safefit._install.api import install, uninstall
    from safefit._isolation.call import isolated
    from safefit._torch.minimize import torch_minimize

__version__ = "0.2.0"

__all__ = [
    "ConstrainedMaxPosteriorSampling",
    "FallbackWarning",
    "MaxPosteriorSampling",
    "MemoryBudgetError",
    "Plan",
    "Prediction",
    "Report",
    "Step",
    "XGBClassifier",
    "XGBRFClassifier",
    "XGBRFRegressor",
    "XGBRanker",
    "XGBRegressor",
    "fit_gpytorch_mll",
    "install",
    "isolated",
    "optimize_acqf",
    "optimize_acqf_discrete",
    "optimize_acqf_list",
    "optimize_acqf_mixed",
    "optimize_acqf_mixed_alternating",
    "plan",
    "predict",
    "release",
    "report",
    "sample",
    "scope",
    "to_cpu",
    "torch_minimize",
    "train_steps",
    "uninstall",
]

_HOMES = {
    "ConstrainedMaxPosteriorSampling": "_gp.sampling.thompson",
    "FallbackWarning": "_core.errors",
    "MaxPosteriorSampling": "_gp.sampling.thompson",
    "MemoryBudgetError": "_core.errors",
    "Plan": "_core.reporting.plan",
    "Prediction": "_core.reporting.results",
    "Report": "_core.reporting.report",
    "Step": "_core.reporting.results",
    "XGBClassifier": "_boosting.estimators",
    "XGBRFClassifier": "_boosting.estimators",
    "XGBRFRegressor": "_boosting.estimators",
    "XGBRanker": "_boosting.estimators",
    "XGBRegressor": "_boosting.estimators",
    "fit_gpytorch_mll": "_gp.fit",
    "install": "_install.api",
    "isolated": "_isolation.call",
    "optimize_acqf": "_gp.acquisition",
    "optimize_acqf_discrete": "_gp.acquisition",
    "optimize_acqf_list": "_gp.acquisition",
    "optimize_acqf_mixed": "_gp.acquisition",
    "optimize_acqf_mixed_alternating": "_gp.acquisition",
    "plan": "_api.plan",
    "predict": "_api.predict",
    "release": "_api.models",
    "report": "_core.reporting.report",
    "sample": "_gp.sampling.sample",
    "scope": "_api.scope",
    "to_cpu": "_api.models",
    "torch_minimize": "_torch.minimize",
    "train_steps": "_gp.train_steps",
    "uninstall": "_install.api",
}

if not _TYPE_CHECKING:  # A module-level __getattr__ would hide users' typos from their type checker.

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'safefit' has no attribute {name!r}")
        _import_module("safefit._api.frameworks")  # A release asks the frameworks about their cycles.
        globals()[name] = value = getattr(_import_module(f"safefit.{_HOMES[name]}"), name)
        value.__module__ = __name__  # So that its pickle names no private module.
        return value


def __dir__() -> list[str]:
    return [*__all__, "__version__"]


def load_ipython_extension(ipython: object) -> None:
    """Serve upstream's names through safefit from now on: `%load_ext safefit`."""
    _import_module(__name__).install()


def unload_ipython_extension(ipython: object) -> None:
    """Restore upstream's names: `%unload_ext safefit`."""
    _import_module(__name__).uninstall()
