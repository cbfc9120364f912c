"""Models that bring a fitting routine or a loss of their own.

Since BoTorch 0.18 those are methods of the model. Before, they were registered with dispatchers.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any


def own_fit(mll: Any) -> Callable[..., Any] | None:
    """It takes the keywords of `fit_gpytorch_mll`."""
    if hasattr(mll.model, "custom_fit"):
        return functools.partial(mll.model.custom_fit, mll=mll)
    registered = _registered("botorch.fit", "FitGPyTorchMLL", mll)
    return registered and functools.partial(registered, mll, type(mll.likelihood), type(mll.model))


def has_custom_loss(mll: Any) -> bool:
    if hasattr(mll, "compute_custom_loss") or hasattr(mll.model, "compute_custom_loss"):
        return True
    return _registered("botorch.optim.closures.model_closures", "GetLossClosure", mll, type(None)) is not None


def botorch_takes_custom_losses() -> bool:
    return not hasattr(sys.modules.get("botorch.optim.closures.model_closures"), "GetLossClosure")


def fit_by_botorchs_retries(mll: Any, **arguments: Any) -> Any:
    """Run BoTorch's loop of attempts. Its public function will not do: users assign safefit's over that name."""
    from botorch.fit import _fit_fallback

    if hasattr(sys.modules["botorch.fit"], "FitGPyTorchMLL"):
        return _fit_fallback(mll, type(mll.likelihood), type(mll.model), **arguments)
    return _fit_fallback(mll=mll, **arguments)


def _registered(home: str, name: str, mll: Any, *further: type) -> Callable[..., Any] | None:
    """What the dispatcher would call for `mll`, unless that is one of its defaults."""
    if (dispatcher := getattr(sys.modules.get(home), name, None)) is None:
        return None
    found = dispatcher.dispatch(type(mll), type(mll.likelihood), type(mll.model), *further)
    return None if found is None or found.__module__ == home else found
