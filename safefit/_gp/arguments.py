"""Checking the arguments of `fit_gpytorch_mll`. BoTorch ignores unknown names, and fits something else."""

import difflib
import functools
import inspect
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from torch.optim import Optimizer

from safefit._gp.models import is_botorch, is_variational, parts_of
from safefit._gp.own_routines import own_fit
from safefit._memory.errors import warn

_OWN = (
    "closure",
    "optimizer",
    "closure_kwargs",
    "optimizer_kwargs",
    "data_loader",
    "memory_limit",
    "to_cpu",
    "progress",
    "checkpoint",
    "checkpoint_every",
    "process_group",
    "model",
)
_RETRY = ("max_attempts", "pick_best_of_all_attempts", "warning_handler", "caught_exception_types")
_FULL_BATCH_LIMIT = "full_batch_limit"

_STEP_SIZE = "optimizer_kwargs={'optimizer': functools.partial(torch.optim.Adam, lr=...)}"
_SHARED_SETTINGS = ("parameters", "bounds", "callback", "timeout_sec")
_TORCH_SETTINGS = ("step_limit", "stopping_criterion", "scheduler")
_RIGHT_PLACE = {
    **{
        name: f"optimizer_kwargs={{{name!r}: ...}}"
        for name in (*_SHARED_SETTINGS, *_TORCH_SETTINGS, "method", "options")
    },
    **dict.fromkeys(("lr", "learning_rate"), _STEP_SIZE),
    **dict.fromkeys(("maxiter", "max_iter"), "optimizer_kwargs={'options': {'maxiter': ...}}"),
    **dict.fromkeys(
        ("steps", "max_steps", "num_steps", "epochs", "num_epochs"), "optimizer_kwargs={'step_limit': ...}"
    ),
    **dict.fromkeys(("loader", "train_loader"), "data_loader=..."),
    "batch_size": "data_loader=DataLoader(dataset, batch_size=...)",
}


@dataclass(frozen=True)
class Request:
    """The arguments of one call, as BoTorch would take them."""

    closure: Callable[..., Any] | None
    optimizer: Callable[..., Any] | None
    closure_kwargs: dict[str, Any] | None
    optimizer_kwargs: dict[str, Any] | None
    data_loader: Iterable[Any] | None
    extras: dict[str, Any]

    @property
    def retry_options(self) -> dict[str, Any]:
        return {name: value for name, value in self.extras.items() if name in _RETRY}

    @property
    def full_batch_limit(self) -> int:
        return self.extras.get(_FULL_BATCH_LIMIT, 1024)

    def optimizer_and_settings(self) -> tuple[Callable[..., Any] | None, dict[str, Any]]:
        """The optimiser with any `functools.partial` taken off, so that BoTorch's own can be recognised."""
        optimizer, settings = self.optimizer, dict(self.optimizer_kwargs or {})
        if isinstance(optimizer, functools.partial) and not optimizer.args:
            return optimizer.func, optimizer.keywords | settings
        return optimizer, settings


def check_request(mll: Any, request: Request) -> None:
    optimizer, _ = request.optimizer_and_settings()
    if isinstance(optimizer, Optimizer) or (isinstance(optimizer, type) and issubclass(optimizer, Optimizer)):
        raise TypeError(
            "optimizer= takes a whole fitting routine, such as BoTorch's fit_gpytorch_mll_torch. A torch optimiser "
            "goes in optimizer_kwargs={'optimizer': ...}, or to safefit.train_steps."
        )
    if request.closure is not None and request.data_loader is not None and any(map(is_variational, parts_of(mll))):
        errors = sys.modules.get("botorch.exceptions.errors")
        raise (errors.UnsupportedError if errors else ValueError)(
            "Only one of `data_loader` or `closure` may be passed."
        )

    models = list(getattr(mll.model, "models", ())) or [mll.model]
    custom = [inspect.signature(fit).parameters for fit in map(own_fit, [mll, *getattr(mll, "mlls", ())]) if fit]
    if any(p.kind is p.VAR_KEYWORD for parameters in custom for p in parameters.values()):
        return  # The model's own routine takes any name, so none can be called wrong.
    known = {*_RETRY, _FULL_BATCH_LIMIT, *(name for parameters in custom for name in parameters)}
    for name in request.extras:
        if name not in known:
            _reject_or_warn(name, known)
        elif name in _RETRY and not any(map(is_botorch, models)):
            warn(f"{name} has no effect: retries from the priors are BoTorch's, and this is a plain GPyTorch model.")


def check_settings(routine: Callable[..., Any], settings: dict[str, Any], routine_name: str) -> None:
    """Refuse `optimizer_kwargs` that the routine does not take, before any work is done."""
    accepted = [name for name in inspect.signature(routine).parameters if name not in ("self", "mll", "closure")]
    for name in settings.keys() - {*accepted, "closure_kwargs"}:
        advice = f"Pass {_STEP_SIZE}." if name in ("lr", "learning_rate") else f"It takes {', '.join(accepted)}."
        raise TypeError(f"optimizer_kwargs has {name!r}, which {routine_name} does not take. {advice}")


def wants_torch_optimizer(settings: dict[str, Any]) -> bool:
    return any(name in settings for name in (*_TORCH_SETTINGS, "optimizer"))


def _reject_or_warn(name: str, known: set[str]) -> None:
    unexpected = f"fit_gpytorch_mll() got an unexpected keyword argument {name!r}."
    if name in _RIGHT_PLACE:
        raise TypeError(f"{unexpected} Pass {_RIGHT_PLACE[name]} instead.")
    if close := difflib.get_close_matches(name.lower(), [*_OWN, *known], n=1, cutoff=0.85):
        raise TypeError(f"{unexpected} Did you mean {close[0]!r}?")
    warn(f"{unexpected} It is ignored.")
