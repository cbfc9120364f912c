"""GPyTorch's private caches: dropping them, keeping our own among them, and copying a model without them."""

import gc
from collections.abc import Iterable
from typing import Any, TypeVar

import torch
from gpytorch.models import GP
from gpytorch.models.exact_prediction_strategies import DefaultPredictionStrategy
from torch.nn import Module

from safefit._core.graph import rewrite
from safefit._torch.moving import Borrow, Cast, DropGradients, TensorRule, ToCpu

T = TypeVar("T")


class DropCaches(TensorRule):
    """Drops what each module can compute again, and nothing else: the user may be in the middle of a training step."""

    def tidy(self, item: object) -> None:
        if not isinstance(item, Module):
            return
        attributes = vars(item)
        if "_added_loss_terms" not in attributes:  # Not a GPyTorch module, though it may be BoTorch's wrapper of one.
            attributes.pop("_memoize_cache", None)
            return
        # Each forward pass in training mode makes these anew, graph and all.
        terms = attributes["_added_loss_terms"]
        attributes["_added_loss_terms"] = type(terms).fromkeys(terms)
        if not is_variational_fantasy(item):
            item._clear_cache()  # type: ignore[operator]
            if "_memoize_cache" in attributes:
                attributes["_memoize_cache"] = {}


def drop_caches(model: object, and_gradients: bool = False) -> None:
    rewrite(model, [DropGradients(), DropCaches()] if and_gradients else [DropCaches()])


def scratch_copy(model: T) -> T:
    """Make a copy that may be run without changing the original's statistics, caches or mode. It shares bulk data."""
    return rewrite(model, [Borrow(), DropCaches()], copy=True)


def cpu_copy(model: T) -> T:
    return rewrite(model, [ToCpu(copy=True), DropCaches()], copy=True)


def cast(models: object, source: torch.dtype, target: torch.dtype) -> None:
    """Convert every `source` tensor in place. Parameters stay the objects that optimisers know."""
    rewrite(models, [Cast(source, target), DropCaches()])


def cache_of(model: Module) -> dict[str, Any]:
    """Return the dict that GPyTorch empties when the model's mode changes, as `DropCaches` does."""
    return vars(model).setdefault("_memoize_cache", {})


def is_variational_fantasy(model: Module) -> bool:
    """Tell the exact GP that a variational one is conditioned into. Its "cache" is the only record of its data."""
    return type(model).__name__ == "_BaseExactGP"


def free_orphaned_strategies() -> bool:
    """Empty the prediction strategies that no model holds any more, and say whether there were any.

    A strategy whose cache has a graph registers a hook on it that refers to the strategy. The graph is native, so
    the collector never sees the cycle (botorch#2728).
    """
    hooked = _hooked(instances_of(DefaultPredictionStrategy))
    return bool(hooked) and _empty_unless_held(hooked, instances_of(GP))


def collect_young(models: Iterable[Module]) -> None:
    """Free orphaned strategies and garbage among recent objects only, in milliseconds. `models` are still in use."""
    young = (item for generation in (0, 1) for item in gc.get_objects(generation))
    _empty_unless_held(_hooked(item for item in young if issubclass(type(item), DefaultPredictionStrategy)), models)
    gc.collect(1)


def instances_of(base: type[T]) -> list[T]:
    """Find every instance of a class that the collector can see."""
    kinds = [base]
    for kind in kinds:
        kinds += kind.__subclasses__()
    return [item for item in gc.get_referrers(*kinds) if issubclass(type(item), base)]


def _hooked(strategies: Iterable[DefaultPredictionStrategy]) -> list[DefaultPredictionStrategy]:
    caches = ((strategy, vars(strategy).get("_memoize_cache", {})) for strategy in strategies)
    return [strategy for strategy, cache in caches if any(getattr(value, "grad_fn", None) for value in cache.values())]


def _empty_unless_held(strategies: list[DefaultPredictionStrategy], models: Iterable[Module]) -> bool:
    in_use = {id(vars(model).get("prediction_strategy")) for model in models}
    orphans = [strategy for strategy in strategies if id(strategy) not in in_use]
    for strategy in orphans:
        # Only what it can compute again, in case somebody holds the strategy itself.
        strategy._memoize_cache = {}
        strategy.lik_train_train_covar._memoize_cache = {}
    return bool(orphans)
