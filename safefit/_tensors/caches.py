"""GPyTorch's private caches, found by name so that GPyTorch need not be imported."""

import gc
import sys
from collections.abc import Iterable
from typing import Any

from torch.nn import Module

_STRATEGIES = "gpytorch.models.exact_prediction_strategies"


def drop_caches(module: Module) -> None:
    """Drop what `module` itself can compute again. Attributes are only rebound, so a shallow copy is safe here."""
    attributes = vars(module)
    if "_added_loss_terms" not in attributes:  # Not a GPyTorch module, though it may be BoTorch's wrapper of one.
        attributes.pop("_memoize_cache", None)
        return
    # Each forward pass in training mode makes these anew, graph and all.
    attributes["_added_loss_terms"] = type(attributes["_added_loss_terms"]).fromkeys(attributes["_added_loss_terms"])
    # The fantasy of a variational GP is this class, and its "cache" is the only record of its pseudo-observations.
    if type(module).__name__ == "_BaseExactGP":
        return
    module._clear_cache()  # type: ignore[operator]
    if "_memoize_cache" in attributes:
        attributes["_memoize_cache"] = {}


def free_orphaned_strategies() -> bool:
    """Empty the prediction strategies that no model holds any more, and say whether there were any.

    A strategy whose cache has a graph registers a hook on it that refers to the strategy. The graph is native, so
    the collector never sees the cycle (botorch#2728).
    """
    home = sys.modules.get(_STRATEGIES)
    hooked = [] if home is None else _hooked(instances_of(home.DefaultPredictionStrategy))
    return bool(hooked) and _empty_unless_held(hooked, instances_of(sys.modules["gpytorch.models"].GP))


def collect_young(models: Iterable[Any]) -> None:
    """The same among recent objects only, which takes milliseconds. `models` are those that are still in use."""
    kind = sys.modules[_STRATEGIES].DefaultPredictionStrategy
    young = (item for generation in (0, 1) for item in gc.get_objects(generation))
    _empty_unless_held(_hooked(item for item in young if issubclass(type(item), kind)), models)
    gc.collect(1)


def instances_of(base: type) -> list[Any]:
    kinds = [base]
    for kind in kinds:
        kinds += kind.__subclasses__()
    return [item for item in gc.get_referrers(*kinds) if issubclass(type(item), base)]


def _hooked(strategies: Iterable[Any]) -> list[Any]:
    caches = ((strategy, vars(strategy).get("_memoize_cache", {})) for strategy in strategies)
    return [strategy for strategy, cache in caches if any(getattr(value, "grad_fn", None) for value in cache.values())]


def _empty_unless_held(strategies: list[Any], models: Iterable[Any]) -> bool:
    in_use = {id(vars(model).get("prediction_strategy")) for model in models}
    orphans = [strategy for strategy in strategies if id(strategy) not in in_use]
    for strategy in orphans:
        # Only what it can compute again, in case somebody holds the strategy itself.
        strategy._memoize_cache = {}
        strategy.lik_train_train_covar._memoize_cache = {}
    return bool(orphans)
