"""The drop-in for `botorch.fit.fit_gpytorch_mll`."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

import torch

from safefit._gp.arguments import Request, check_request
from safefit._gp.job import Job, team_for
from safefit._gp.keeper import Keeper
from safefit._gp.models import is_botorch, parameters_of, trainable
from safefit._gp.own_routines import own_fit
from safefit._gp.questions import Question, changes_between, changes_by_name, question_of, summary_of
from safefit._gp.retries import fit_with_retries
from safefit._gp.routines import Routine
from safefit._gp.turns import process_settings_kept
from safefit._gp.variational.jitter import resume_jitter
from safefit._memory.backoff import as_budget_error
from safefit._memory.checkpoint import CheckpointPath
from safefit._memory.errors import warn
from safefit._memory.sizes import MemoryLimit
from safefit._memory.tracebacks import unpinning
from safefit._tensors.descent import clamp_
from safefit._tensors.moving import cpu_copy
from safefit._tensors.solves import chunked_solves

Mll = TypeVar("Mll")


@unpinning
@process_settings_kept()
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
    checkpoint: CheckpointPath = None,
    checkpoint_every: int | None = None,
    process_group: Any = None,
    model: torch.nn.Module | None = None,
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
            "512MiB" or "4G", or a share of what is free such as "50%" or 0.5. None is a safe share of what is free.
        to_cpu: Pass False to get `mll` itself back from an accelerator.
        progress: Whether to show a progress bar. "auto" shows it in terminals and notebooks, for long fits.
        checkpoint: A file to save the progress in. The same call resumes from it.
        checkpoint_every: Steps between saves. None saves by time, at about 1% of it.
        process_group: A torch.distributed group, all of whose ranks make this call. For a variational GP each passes
            its own shard, and for an exact one each holds all the data.
        model: A module that wraps a variational `mll.model`. It is called on the batches and trained with the GP, and
            stays with the MLL for `predict`. BoTorch's own wrapper lends its transforms, and is usually found unasked.
        **kwargs: BoTorch's retry options, or the arguments of the model's `custom_fit`.

    Returns:
        `mll` in evaluation mode; or, from an accelerator, an independent CPU copy of it.
    """
    with (team := team_for(mll, process_group)).failing_together():
        job = Job(mll, data_loader, memory_limit, progress, team, model)
        request = Request(closure, optimizer, closure_kwargs, optimizer_kwargs, data_loader, kwargs)
        check_request(mll, request)
        _require_own_loop(mll, request, checkpoint is not None, job.is_shared)
        with as_budget_error(job.run.pool):
            if closure is None:
                job.plan()
            job.keeper = Keeper(job, "fit_gpytorch_mll", checkpoint, checkpoint_every)
        with job.run as run, as_budget_error(run.pool), chunked_solves(job.accelerated), torch.enable_grad():
            job.keeper.resume()
            job.prepare()
            question = question_of(request, job.modules) if job.keeper.is_on else {}
            try:
                fitted = _fit(job, mll, request, question)
            finally:
                for network in job.networks if not job.mll.training else ():
                    network.eval()
            team.meet()
    if run.status == "failed":
        warn(f"The fit stopped early: {run.stop_reason}. Check the data's scale and the step size.", RuntimeWarning)
    return _cpu_copy_or_same(fitted) if to_cpu and job.accelerated else fitted


def _require_own_loop(mll: Any, request: Request, saves: bool, is_shared: bool) -> None:
    if (saves or is_shared) and any(map(own_fit, [mll, *getattr(mll, "mlls", ())])):
        raise ValueError(
            "This model is fitted by its own custom_fit, which safefit can neither resume nor share out. Leave out "
            "checkpoint and process_group."
        )
    if is_shared and request.closure is not None:
        raise ValueError("safefit cannot share out a closure of yours. Leave out closure or process_group.")


def _fit(job: Job, mll: Any, request: Request, question: Question) -> Any:
    if (routine := own_fit(mll)) is not None:
        job.run.strategy = f"{type(mll.model).__name__}.custom_fit"
        return _fit_by(routine, request)
    if hasattr(mll, "mlls") and (is_botorch(mll.model) or job.loader is not None or _are_independent(mll, request)):
        failure = None
        for part in mll.mlls:
            _fit(job, part, request, question)
            failure = job.run.stop_reason if job.run.status == "failed" else failure
        if failure is not None:
            job.run.end("failed", failure)
        return mll if any(part.training for part in mll.mlls) else mll.eval()
    if not trainable(mll, *job.networks) and not (request.optimizer or request.optimizer_kwargs or request.closure):
        job.run.end("finished", "no parameter requires a gradient")
        return mll.eval()

    return _fit_unless_saved(job, mll, request, question)


def _fit_unless_saved(job: Job, mll: Any, request: Request, question: Question) -> Any:
    """Return a finished fit from the checkpoint if this is the same question. With any other, go on from there."""
    run, name, asked = job.run, f"outcome of {job.name_of(mll)}", summary_of(request)
    if job.keeper.is_on and request.closure is None:
        question = question | {"is an estimate": str(job.objective(mll).noisy)}
    saved = job.keeper.recall(name) or {}
    # Ranks may have callbacks of their own, and must agree on whether to go on.
    job.changes = job.team.broadcast(changes_between(saved.get("question", question), question, "asked" in saved))
    if saved.get("asked") == asked and not job.changes:
        resume_jitter(mll, job.keeper, job.name_of(mll))
        run.strategy = saved["strategy"]
        run.end(saved["status"], saved["reason"])
        return mll.eval()
    if "asked" in saved and "question" not in saved:
        job.changes = changes_by_name(saved["asked"], asked)
    if job.changes:
        job.keeper.forget(f"stages of {job.name_of(mll)}")
    _, settings = request.optimizer_and_settings()
    if run.resumed_at is not None and isinstance(bounds := settings.get("bounds"), Mapping):
        named = parameters_of(mll, *job.networks) | (settings.get("parameters") or {})
        clamp_((named[label], lower, upper) for label, (lower, upper) in bounds.items() if label in named)
    if job.networks and settings.get("parameters") is None:
        request = dataclasses.replace(
            request, optimizer_kwargs=(request.optimizer_kwargs or {}) | {"parameters": trainable(mll, *job.networks)}
        )
    outcome: dict[str, Any] = {"question": question}
    job.keeper.track(name, outcome.copy)
    fitted = fit_with_retries(job, mll, Routine(job, mll, request), request)
    if run.status == "finished" or (run.status == "stopped" and settings.get("timeout_sec") is None):
        outcome.update(asked=asked, strategy=run.strategy, status=run.status, reason=run.stop_reason)
    if run.status != "failed":
        job.keeper.save()
    return fitted


def _fit_by(routine: Callable[..., Any], request: Request) -> Any:
    given = {"optimizer": request.optimizer, "data_loader": request.data_loader}
    return routine(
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
