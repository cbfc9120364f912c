"""The module around a variational GP: BoTorch's model with its transforms, or a user's with a network before the GP.

An MLL holds only the inner GP, and that does not refer to its wrapper. So a fit leaves the wrapper on the MLL, where
copies and pickles take it along.
"""

import gc
import sys

from gpytorch.mlls import MarginalLogLikelihood
from torch.nn import Module

from safefit._core.errors import warn
from safefit._gp.upstream.caches import instances_of
from safefit._gp.upstream.private import ApproximateMLL

# A stored name. It is a plain attribute and no submodule, so that `state_dict` and `named_modules` do not see it.
_ATTRIBUTE = "_safefit_wrapper"
_TRANSFORMS = ("input_transform", "outcome_transform")
_BOTORCH_HOME = "botorch.models.approximate_gp"


def wrapper_for_fit(mll: MarginalLogLikelihood, given: Module | None) -> Module | None:
    """Choose the wrapper that a fit trains through: the one given, the last fit's, or BoTorch's."""
    if given is None:
        return _kept_by(mll) or _look_up(mll, "Pass it as model=", "Pass model=mll.model if there is none.")
    if given is mll.model:
        return None
    if not isinstance(mll, ApproximateMLL):
        raise ValueError(
            "model= is for the wrapper of a variational GP. An exact GP conditions on the inputs that it holds, so put "
            "the network inside its forward, and leave out model=."
        )
    return given


def wrapper_for_prediction(mll: MarginalLogLikelihood) -> Module | None:
    """Find the wrapper that the last fit trained through, or BoTorch's if safefit has not fitted `mll`."""
    if vars(mll).get(_ATTRIBUTE, mll) is None:
        return None
    return _kept_by(mll) or _look_up(
        mll, "Predict from it, not from the MLL", "Predict from mll.model if there is none."
    )


def warn_if_inside_transforms(model: Module) -> None:
    """Warn of the GP inside a `SingleTaskVariationalGP`, which is what `mll.model` is, if that has transforms."""
    is_inner = isinstance(model, getattr(sys.modules.get(_BOTORCH_HOME), "_SingleTaskVariationalGP", ()))
    if is_inner and any(hasattr(wrapper, name) for wrapper in _botorch_wrappers_of(model) for name in _TRANSFORMS):
        warn(
            "This is the GP inside a BoTorch model with transforms, so its inputs and predictions are in transformed "
            "units. For those of the data, predict from the MLL or from the BoTorch model."
        )


def keep_wrapper(mll: MarginalLogLikelihood, wrapper: Module | None) -> None:
    """Leave on `mll` the wrapper that it is fitted through, or None if its GP is given the data as it is."""
    vars(mll)[_ATTRIBUTE] = wrapper


def wraps(wrapper: object, model: Module) -> bool:
    return isinstance(wrapper, Module) and any(module is model for module in wrapper.modules())


def is_botorch_wrapper(wrapper: object) -> bool:
    """Tell BoTorch's wrapper, whose transforms are applied to the batches, from one that is called on them."""
    return isinstance(wrapper, getattr(sys.modules.get(_BOTORCH_HOME), "ApproximateGPyTorchModel", ()))


def _kept_by(mll: MarginalLogLikelihood) -> Module | None:
    kept = vars(mll).get(_ATTRIBUTE)
    return kept if wraps(kept, mll.model) else None


def _look_up(mll: MarginalLogLikelihood, remedy: str, otherwise: str) -> Module | None:
    """Ask the garbage collector for BoTorch's wrapper, and warn where its answer cannot be trusted."""
    home = sys.modules.get(_BOTORCH_HOME)
    if home is None or not isinstance(mll, ApproximateMLL):
        return None
    found = _botorch_wrappers_of(mll.model)
    found = [wrapper for wrapper in found if wrapper.likelihood is mll.likelihood] or found
    transforms = {tuple(id(getattr(w, name, None)) for name in _TRANSFORMS) for w in found}
    if len(transforms) > 1:
        warn(f"Several BoTorch models wrap mll.model, with different transforms, and one was picked. {remedy}.")
    elif not found and ((is_frozen := _is_frozen(mll.model)) or isinstance(mll.model, home._SingleTaskVariationalGP)):
        cause = "gc.freeze() hides it" if is_frozen else "it was dropped, or left out of a copy"
        warn(
            f"The BoTorch model that wraps mll.model was not found ({cause}), so any input or outcome transform that "
            f"it has is not applied. {remedy}. {otherwise}"
        )
    return found[0] if found else None


def _botorch_wrappers_of(model: Module) -> list[Module]:
    wrappers = instances_of(sys.modules[_BOTORCH_HOME].ApproximateGPyTorchModel)
    return [wrapper for wrapper in wrappers if vars(wrapper).get("_modules", {}).get("model") is model]


def _is_frozen(model: Module) -> bool:
    """A wrapper is made after its GP, so `gc.freeze()` can hide it only if it hides that too."""
    return gc.get_freeze_count() > 0 and not any(item is model for item in gc.get_referrers(type(model)))
