"""The drop-in for `botorch.fit.fit_gpytorch_mll`."""

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch

from safefit._gp.arguments import Request, check_request
from safefit._gp.job import Job
from safefit._gp.models import is_botorch, trainable
from safefit._gp.retries import fit_with_retries
from safefit._gp.routines import Routine
from safefit._memory.errors import warn
from safefit._memory.sizes import MemoryLimit
from safefit._memory.tracebacks import unpinning
from safefit._tensors.moving import cpu_copy
from safefit._tensors.solves import chunked_solves

Mll = TypeVar("Mll")


@unpinning
def fit_gpytorch_mll(
    mll: Mll,
    closure: Callable[..., Any] | None = None,
    optimizer: Callable[..., Any] | None = None,
    closure_kwargs: dict[str, Any] | None = None,
    optimizer_kwargs: dict[str, Any] | None = None,
    *,
    data_loader: Iterable[Any] | None = None,
    memory_limit: MemoryLimit = None,
    to_cpu: bool = True,
    progress: bool | str = "auto",
    **kwargs: Any,
) -> Mll:
    """Fit a BoTorch or plain GPyTorch model in place, and release the memory that it took.

    It differs from BoTorch's function of this name in these ways:

    1. Plain GPyTorch models are fitted too, without importing BoTorch.
    2. A loader's batches are checked, moved to the model's device and dtype, and put through its transforms. The
       default step size and stopping rule for them converge.
    3. A misspelt or misplaced argument is an error, and an unknown one warns.
    4. Ctrl-C keeps the progress made. A NaN loss stops the fit with the last finite parameters and a warning.
    5. A float32 fit that breaks down numerically is done again in float64, with a `FallbackWarning`.
    6. From an accelerator, it returns a copy on the CPU.

    Args:
        mll: The marginal log likelihood to maximise.
        closure: Returns the loss and its gradients, in place of the model's own.
        optimizer: A fitting routine, such as BoTorch's `fit_gpytorch_mll_torch`.
        closure_kwargs: Passed to the closure.
        optimizer_kwargs: Passed to the routine.
        data_loader: Batches of (X, y) for a variational GP. They may stay on the host.
        memory_limit: Extra working memory that the fit may take on the model's device: bytes, a string such as
            "512MiB", or a float in (0, 1] as a share of what is free. None is a safe share of what is free.
        to_cpu: Pass False to get `mll` itself back from an accelerator.
        progress: Whether to show a progress bar. "auto" shows it in terminals and notebooks, for long fits.
        **kwargs: BoTorch's retry options, or the arguments of the model's `custom_fit`.

    Returns:
        `mll` in evaluation mode; or, from an accelerator, an independent CPU copy of it.
    """
    job = Job(mll, data_loader, memory_limit, progress)
    request = Request(closure, optimizer, closure_kwargs, optimizer_kwargs, data_loader, kwargs)
    check_request(mll, request)
    if closure is None:
        job.plan()
    with job.run as run, chunked_solves(job.accelerated), torch.enable_grad():
        job.prepare()
        fitted = _fit(job, mll, request)
    if run.status == "failed":
        warn(f"The fit stopped early: {run.stop_reason}. Check the data's scale and the step size.", RuntimeWarning)
    return _cpu_copy_or_same(fitted) if to_cpu and job.accelerated else fitted


def _fit(job: Job, mll: Any, request: Request) -> Any:
    if hasattr(mll.model, "custom_fit"):
        return _fit_by_models_own_routine(job, mll, request)
    if hasattr(mll, "mlls") and (is_botorch(mll.model) or job.loader is not None or _are_independent(mll, request)):
        failure = None
        for part in mll.mlls:
            _fit(job, part, request)
            failure = job.run.stop_reason if job.run.status == "failed" else failure
        if failure is not None:
            job.run.end("failed", failure)
        return mll if any(part.training for part in mll.mlls) else mll.eval()
    if not trainable(mll):
        job.run.end("finished", "no parameter requires a gradient")
        return mll.eval()

    return fit_with_retries(job, mll, Routine(job, mll, request), request)


def _fit_by_models_own_routine(job: Job, mll: Any, request: Request) -> Any:
    job.run.strategy = f"{type(mll.model).__name__}.custom_fit"
    given = {"optimizer": request.optimizer, "data_loader": request.data_loader}
    return mll.model.custom_fit(
        mll=mll,
        closure=request.closure,
        closure_kwargs=request.closure_kwargs,
        optimizer_kwargs=request.optimizer_kwargs,
        **{name: value for name, value in given.items() if value is not None},
        **request.extras,
    )


def _are_independent(mll: Any, request: Request) -> bool:
    """Whether the parts of a plain list can be fitted one by one, which takes less memory and fewer steps."""
    unshared = sum(len(trainable(part)) for part in mll.mlls) == len(trainable(mll))
    return unshared and request.closure is None and request.optimizer is None and not request.optimizer_kwargs


def _cpu_copy_or_same(mll: Mll) -> Mll:
    try:
        return cpu_copy(mll)
    except Exception as error:
        warn(f"The fit is done, but a CPU copy could not be made, so the model is returned on its device: {error}")
        return mll
