"""Checking the arguments of `fit_gpytorch_mll`. BoTorch ignores unknown names, and fits something else."""

import difflib
import functools
import inspect
import sys
from collections.abc import Callable, Iterable
from typing import Any

from torch.optim import Optimizer

from safefit._core.errors import warn
from safefit._gp.upstream.view import ModelView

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
_STEP_SETTINGS = ("step_limit", "stopping_criterion", "scheduler")
_METHODS = ("scipy", "torch")
TORCH_ONLY_SETTINGS = (*_STEP_SETTINGS, "optimizer")
TORCH_SETTINGS, SCIPY_SETTINGS = (*_SHARED_SETTINGS, *TORCH_ONLY_SETTINGS), (*_SHARED_SETTINGS, "method", "options")
_RIGHT_PLACE = {
    **{name: f"optimizer_kwargs={{{name!r}: ...}}" for name in (*SCIPY_SETTINGS, *_STEP_SETTINGS)},
    **dict.fromkeys(("lr", "learning_rate"), _STEP_SIZE),
    **dict.fromkeys(("maxiter", "max_iter"), "optimizer_kwargs={'options': {'maxiter': ...}}"),
    **dict.fromkeys(
        ("steps", "max_steps", "num_steps", "epochs", "num_epochs"), "optimizer_kwargs={'step_limit': ...}"
    ),
    **dict.fromkeys(("loader", "train_loader"), "data_loader=..."),
    "batch_size": "data_loader=DataLoader(dataset, batch_size=...)",
}


class Request:
    """The arguments of one call, as BoTorch would take them.

    Attributes:
        routine: `optimizer`, with any `functools.partial` taken off so that BoTorch's own can be recognised.
        settings: `optimizer_kwargs`, and the keywords of that partial.
        method: "scipy" or "torch" if the routine is BoTorch's own of that kind.
    """

    def __init__(
        self,
        closure: Callable[..., Any] | None,
        optimizer: Callable[..., object] | None,
        closure_kwargs: dict[str, Any] | None,
        optimizer_kwargs: dict[str, Any] | None,
        data_loader: Iterable[object] | None,
        extras: dict[str, Any],
    ) -> None:
        self.closure, self.closure_kwargs, self.data_loader, self.extras = closure, closure_kwargs, data_loader, extras
        self.routine, self.settings = optimizer, dict(optimizer_kwargs or {})
        if isinstance(optimizer, functools.partial) and not optimizer.args:
            self.routine, self.settings = optimizer.func, optimizer.keywords | self.settings
        own = {
            kind: getattr(sys.modules.get("botorch.optim.fit"), f"fit_gpytorch_mll_{kind}", ...) for kind in _METHODS
        }
        self.method = next((kind for kind, routine in own.items() if routine is self.routine), None)
        self.retry_options = {name: value for name, value in extras.items() if name in _RETRY}
        self.full_batch_limit = extras.get(_FULL_BATCH_LIMIT, 1024)
        optional = {k: v for k, v in {"optimizer": optimizer, "data_loader": data_loader}.items() if v is not None}
        self.for_custom_fit = dict(
            closure=closure, closure_kwargs=closure_kwargs, optimizer_kwargs=optimizer_kwargs, **optional, **extras
        )


def check_request(view: ModelView, request: Request) -> None:
    """Refuse arguments that are misspelt, misplaced or at odds, and warn of those that will not be used."""
    optimizer = request.routine
    if isinstance(optimizer, Optimizer) or (isinstance(optimizer, type) and issubclass(optimizer, Optimizer)):
        raise TypeError(
            "optimizer= takes a whole fitting routine, such as BoTorch's fit_gpytorch_mll_torch. A torch optimiser "
            "goes in optimizer_kwargs={'optimizer': ...}, or to safefit.train_steps."
        )
    if request.closure_kwargs is not None and not (request.closure is None or callable(request.closure)):
        raise TypeError(f"closure must be a function that returns the loss and its gradients, not {request.closure!r}.")
    if request.closure is not None and request.data_loader is not None and any(p.is_variational for p in view.parts):
        errors = sys.modules.get("botorch.exceptions.errors")
        raise (errors.UnsupportedError if errors else ValueError)(
            "Only one of `data_loader` or `closure` may be passed."
        )

    custom = [inspect.signature(each.custom_fit).parameters for each in (view, *view.members) if each.custom_fit]
    if any(p.kind is p.VAR_KEYWORD for parameters in custom for p in parameters.values()):
        return  # The model's own routine takes any name, so none can be called wrong.
    known = {*_RETRY, _FULL_BATCH_LIMIT, *(name for parameters in custom for name in parameters)}
    for name in request.extras:
        if name not in known:
            _reject_or_warn(name, known)
        elif name in _RETRY and not any(part.is_botorch for part in view.parts):
            warn(f"{name} has no effect: retries from the priors are BoTorch's, and this is a plain GPyTorch model.")


def check_settings(settings: dict[str, Any], accepted: tuple[str, ...] | None, optimizer_name: str) -> None:
    """Refuse `optimizer_kwargs` that the optimiser does not take, before any work is done."""
    for name in settings.keys() - (accepted or settings):
        advice = f"Pass {_STEP_SIZE}." if name in ("lr", "learning_rate") else f"It takes {', '.join(accepted or ())}."
        raise TypeError(f"optimizer_kwargs has {name!r}, which the fit by {optimizer_name} does not take. {advice}")


def _reject_or_warn(name: str, known: set[str]) -> None:
    unexpected = f"fit_gpytorch_mll() got an unexpected keyword argument {name!r}."
    if name in _RIGHT_PLACE:
        raise TypeError(f"{unexpected} Pass {_RIGHT_PLACE[name]} instead.")
    if close := difflib.get_close_matches(name.lower(), [*_OWN, *known], n=1, cutoff=0.85):
        raise TypeError(f"{unexpected} Did you mean {close[0]!r}?")
    warn(f"{unexpected} It is ignored.")
