"""BoTorch's machinery for fitting: its loop of attempts, and models that bring a routine or a loss of their own.

Since BoTorch 0.18 those are methods of the model. Before, they were registered with dispatchers.
"""

import functools
import sys
from collections.abc import Callable
from importlib import import_module

from gpytorch.mlls import MarginalLogLikelihood

Routine = Callable[..., object]


def custom_fit_of(mll: MarginalLogLikelihood) -> Routine | None:
    """Find the model's own fitting routine. It takes the keywords of `fit_gpytorch_mll`."""
    if hasattr(mll.model, "custom_fit"):
        return functools.partial(mll.model.custom_fit, mll=mll)
    registered = _registered("botorch.fit", "FitGPyTorchMLL", mll)
    return registered and functools.partial(registered, mll, type(mll.likelihood), type(mll.model))


def has_custom_loss(mll: MarginalLogLikelihood) -> bool:
    if hasattr(mll, "compute_custom_loss") or hasattr(mll.model, "compute_custom_loss"):
        return True
    return _registered("botorch.optim.closures.model_closures", "GetLossClosure", mll, type(None)) is not None


def botorch_takes_custom_losses() -> bool:
    return not hasattr(sys.modules.get("botorch.optim.closures.model_closures"), "GetLossClosure")


def fit_with_restarts(mll: MarginalLogLikelihood, **arguments: object) -> MarginalLogLikelihood:
    """Run BoTorch's loop of attempts. Its public function will not do: users assign safefit's over that name."""
    home = import_module("botorch.fit")
    if hasattr(home, "FitGPyTorchMLL"):
        return home._fit_fallback(mll, type(mll.likelihood), type(mll.model), **arguments)
    return home._fit_fallback(mll=mll, **arguments)


def _registered(home: str, name: str, mll: MarginalLogLikelihood, *further: type) -> Routine | None:
    """Find what the dispatcher would call for `mll`, unless that is one of its defaults."""
    if (dispatcher := getattr(sys.modules.get(home), name, None)) is None:
        return None
    found = dispatcher.dispatch(type(mll), type(mll.likelihood), type(mll.model), *further)
    return None if found is None or found.__module__ == home else found
