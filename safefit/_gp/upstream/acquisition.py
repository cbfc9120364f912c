"""What BoTorch's acquisition functions keep privately: pending points, baselines and their samples."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

from botorch.acquisition import AcquisitionFunction
from botorch.models.model import Model
from botorch.utils.multi_objective.hypervolume import SubsetIndexCachingMixin
from gpytorch.likelihoods import FixedNoiseGaussianLikelihood
from gpytorch.models import ExactGP
from torch import Tensor
from torch.nn import Module

from safefit._core.graph import rewrite
from safefit._gp.upstream.caches import DropCaches
from safefit._gp.upstream.standins import StandIn, withdraw
from safefit._torch.moving import Borrow

_LARGEST_COUNTER = 1024  # A larger tensor is taken to be data or samples, which no evaluation changes in place.


def is_module(function: object) -> bool:
    """Tell whether it is a Module whose `__init__` has run."""
    return "_forward_pre_hooks" in getattr(function, "__dict__", ())


def parts_of(function: Any) -> list[Any]:
    """List the function and the acquisition functions that it wraps."""
    inner = [child for child in function.children() if not isinstance(child, Model)] if is_module(function) else []
    wrapped = [part for child in inner for part in parts_of(child) if isinstance(part, AcquisitionFunction)]
    return [function, *wrapped]


def extent_of(parts: list[Any]) -> tuple[int, ...]:
    """Count the pending points and the baseline of each part, which are what a search changes."""
    held = (_attribute(part, name) for part in parts for name in ("X_pending", "X_baseline"))
    return tuple(points.size(-2) if isinstance(points, Tensor) and points.dim() > 1 else 0 for points in held)


def appended_pending(function: Any) -> int | None:
    """Count the pending points that it appends to each t-batch. None if such points join its baseline instead."""
    if any(getattr(part, "incremental", False) or getattr(part, "cache_pending", False) for part in parts_of(function)):
        return None
    return max(extent_of(parts_of(function))[::2]) if hasattr(function, "set_X_pending") else None


def forget_pending(function: Any) -> None:
    for part in parts_of(function):
        if _attribute(part, "X_pending") is not None:
            part.X_pending = None


def _attribute(function: Any, name: str) -> object:
    try:
        return getattr(function, name, None)
    except ValueError:  # A wrapper raises this if the function inside has none.
        return None


def enumerates_subsets(function: Any) -> bool:
    """Tell whether it sums over all subsets of a t-batch's points, as the hypervolume improvements do."""
    return any(isinstance(part, SubsetIndexCachingMixin) for part in parts_of(function))


def is_conditioned(model: ExactGP) -> bool:
    """Tell an exact GP that was conditioned on further points. Their noise may be on record in its caches alone."""
    caches = getattr(model.prediction_strategy, "__dict__", {}).get("_memoize_cache", ())
    return any(key[:2] == ("mean_cache", ()) for key in caches)


@contextlib.contextmanager
def twin_of(function: Any, shared: list[Module]) -> Iterator[Any]:
    """Lend a copy that may be run without changing the function. It shares some GPs, and so their factors."""
    rule = _ShareModels(shared)
    try:
        yield rewrite(function, [rule, Borrow(), DropCaches()], copy=True)
    finally:
        for attributes, name in rule.rebound:  # These refer to the copy, and would keep it until a collection.
            del attributes[name]


def drop_own_caches(functions: list[Any]) -> None:
    """Drop the caches that can be made again."""
    rewrite(functions, [_DropCachesUnlessConditioned()])


class _ShareModels(Borrow):
    """A stand-in that is a partial function goes over to the copy, with the copy among its arguments."""

    def __init__(self, shared: list[Module]) -> None:
        self._shared = set(map(id, shared))
        self.rebound: list[tuple[dict[str, Any], str]] = []

    def replaces(self, item: object) -> bool:
        is_samples = isinstance(item, Tensor) and item.numel() > _LARGEST_COUNTER and not item.requires_grad
        return id(item) in self._shared or is_samples

    def replace(self, item: object) -> object:
        return item

    def tidy(self, item: object) -> None:
        for name, value in list(vars(item).items()):
            while isinstance(value, StandIn):
                withdraw(vars(item), name, value)
                if isinstance(value.replacement, functools.partial):
                    vars(item)[name] = value.replacement
                    self.rebound.append((vars(item), name))
                value = vars(item).get(name)


class _DropCachesUnlessConditioned(DropCaches):
    def replaces(self, item: object) -> bool:
        return super().replaces(item) or (isinstance(item, ExactGP) and is_conditioned(item))


def changed_by_a_search(functions: list[Any]) -> list[Module]:
    """List the modules that hold pending candidates, and what follows from those."""
    modules = [part for function in functions for part in parts_of(function) if is_module(part)]
    return modules + [part.sampler for part in modules if is_module(getattr(part, "sampler", None))]


def changed_by_an_evaluation(models: list[Module]) -> list[Module]:
    """List the modules that GPyTorch takes apart, to make a fantasy or evaluate a kernel, with no `finally`."""
    parts = [part for model in models for part in model.modules()]
    kernels = [part for part in parts if getattr(part, "active_dims", None) is not None]
    return models + kernels + [part for part in parts if isinstance(part, FixedNoiseGaussianLikelihood)]


@contextlib.contextmanager
def restored_after(kind: type[BaseException], modules: list[Module]) -> Iterator[None]:
    """After such an error, give the modules the attributes back that they had."""
    tables: list[Any] = [table for module in modules for table in (vars(module), module._buffers, module._modules)]
    saved = [dict(table) for table in tables]
    try:
        yield
    except kind:
        for table, entries in zip(tables, saved, strict=True):
            table.clear()
            table.update(entries)
        raise
