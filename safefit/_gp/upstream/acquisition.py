"""What BoTorch's acquisition functions keep privately: pending points, baselines and their samples."""

import contextlib
from collections.abc import Iterator
from typing import Any

from botorch.acquisition import AcquisitionFunction
from botorch.models.model import Model
from botorch.utils.multi_objective.hypervolume import SubsetIndexCachingMixin
from gpytorch.models import ExactGP
from torch import Tensor

from safefit._core.graph import rewrite
from safefit._gp.upstream.caches import DropCaches
from safefit._gp.upstream.standins import StandIn, withdraw
from safefit._torch.moving import Borrow


def is_module(function: object) -> bool:
    """Tell whether it is a Module whose `__init__` has run."""
    return "_forward_pre_hooks" in getattr(function, "__dict__", ())


def parts_of(function: Any) -> list[Any]:
    """List the function and the acquisition functions that it wraps."""
    inner = [child for child in function.children() if not isinstance(child, Model)] if is_module(function) else []
    wrapped = [part for child in inner for part in parts_of(child) if isinstance(part, AcquisitionFunction)]
    return [function, *wrapped]


def extent_of(function: Any) -> tuple[int, ...]:
    """Count its pending points and its baseline, which are what a search changes."""
    held = (_attribute(part, name) for part in parts_of(function) for name in ("X_pending", "X_baseline"))
    return tuple(points.size(-2) if isinstance(points, Tensor) and points.dim() > 1 else 0 for points in held)


def appended_pending(function: Any) -> int | None:
    """Count the pending points that it appends to each t-batch. None if such points join its baseline instead."""
    if any(getattr(part, "incremental", False) or getattr(part, "cache_pending", False) for part in parts_of(function)):
        return None
    return max(extent_of(function)[::2]) if hasattr(function, "set_X_pending") else None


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


def twin_of(function: Any) -> Any:
    """Make a copy that may be run without changing the function. It shares the exact GPs, and so their factors."""
    return rewrite(function, [_ShareModels(), Borrow(), DropCaches()], copy=True)


def drop_own_caches(functions: list[Any]) -> None:
    """Drop the caches that can be made again."""
    rewrite(functions, [_DropCachesUnlessConditioned()])


class _ShareModels(Borrow):
    def replaces(self, item: object) -> bool:
        return isinstance(item, ExactGP)

    def replace(self, item: object) -> object:
        return item

    def tidy(self, item: object) -> None:
        for name, value in list(vars(item).items()):
            if isinstance(value, StandIn):
                withdraw(vars(item), name, value)
                if hasattr(value.replacement, "__self__") and value.replacement.__self__ is not item:
                    vars(item)[name] = value.replacement  # A bound method, which the walk binds to the copy.


class _DropCachesUnlessConditioned(DropCaches):
    def replaces(self, item: object) -> bool:
        return super().replaces(item) or (isinstance(item, ExactGP) and is_conditioned(item))


@contextlib.contextmanager
def state_restored_on(kind: type[BaseException], functions: list[Any]) -> Iterator[None]:
    """After such an error, take back the candidates that a search has left pending, and what they changed."""
    modules = [part for function in functions for part in parts_of(function) if hasattr(part, "__dict__")]
    modules += [part.sampler for part in modules if is_module(getattr(part, "sampler", None))]
    tables = [vars(module) for module in modules if is_module(module)]
    tables += [table[name] for table in tables for name in ("_buffers", "_modules")]
    saved = [dict(table) for table in tables]
    try:
        yield
    except kind:
        for table, entries in zip(tables, saved, strict=True):
            table.clear()
            table.update(entries)
        raise
