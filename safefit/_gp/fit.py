"""The drop-in for `botorch.fit.fit_gpytorch_mll`."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

import torch
from gpytorch.mlls import MarginalLogLikelihood
from torch.distributed import ProcessGroup

from safefit._core.backoff import as_budget_error
from safefit._core.checkpoint.file import CheckpointPath
from safefit._core.errors import warn
from safefit._core.memory.sizes import MemoryLimit
from safefit._core.tracebacks import unpinning
from safefit._gp.arguments import Request, check_request
from safefit._gp.checkpoint import names
from safefit._gp.checkpoint.checkpointer import Saving
from safefit._gp.checkpoint.questions import Question, changes_since, question_of, summary_of
from safefit._gp.optimizers.base import Problem
from safefit._gp.optimizers.retries import fit_with_retries
from safefit._gp.training import Training, ranks_for
from safefit._gp.upstream.caches import cpu_copy
from safefit._gp.upstream.threads import process_settings_kept
from safefit._gp.upstream.view import ModelView, view_of
from safefit._gp.variational.jitter import resume_jitter
from safefit._torch.descent import clamp_
from safefit._torch.solves import chunked_solves

Mll = TypeVar("Mll", bound=MarginalLogLikelihood)


@unpinning
@process_settings_kept()
def fit_gpytorch_mll(
    mll: Mll,
    closure: Callable[..., Any] | None = None,
    optimizer: Callable[..., Any] | None = None,
    closure_kwargs: dict[str, Any] | None = None,
    optimizer_kwargs: dict[str, Any] | None = None,
    *,
    data_loader: Iterable[object] | None = None,
    memory_limit: MemoryLimit = None,
    to_cpu: bool = True,
    progress: bool | str = "auto",
    checkpoint: CheckpointPath = None,
    checkpoint_every: int | None = None,
    process_group: ProcessGroup | None = None,
    model: torch.nn.Module | None = None,
    **kwargs: object,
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

    Raises:
        MemoryBudgetError: If no way of fitting it stays inside the limit. The model is as it was.
        TypeError: If an argument is misspelt or misplaced.
        ValueError: If the data is not finite or has the wrong shape, or the checkpoint is of another fit.
        ModelFittingError: BoTorch's, if all its attempts fail.

    Example:
        model = SingleTaskGP(X, Y)
        safefit.fit_gpytorch_mll(ExactMarginalLogLikelihood(model.likelihood, model), memory_limit="1G")
    """
    with (ranks := ranks_for(mll, process_group)).failing_together():
        view = view_of(mll, model)
        request = Request(closure, optimizer, closure_kwargs, optimizer_kwargs, data_loader, kwargs)
        check_request(view, request)
        _require_own_loop(view, request, checkpoint is not None, ranks.size > 1)
        saving = Saving(names.FIT, checkpoint, checkpoint_every)
        training = Training(
            view, ranks, data_loader, memory_limit, saving, progress=progress, has_closure=closure is not None
        )
        with training.run as run, as_budget_error(run.pool), torch.enable_grad():
            training.start(prepared=False)
            fitted = _fit(view, training, request, question_of(request, view) if training.checkpointer.is_on else {})
            ranks.barrier()
    if run.status == "failed":
        warn(f"The fit stopped early: {run.stop_reason}. Check the data's scale and the step size.", RuntimeWarning)
    return _cpu_copy_or_same(fitted) if to_cpu and view.device.type != "cpu" else fitted


def _require_own_loop(view: ModelView, request: Request, saves: bool, is_distributed: bool) -> None:
    if (saves or is_distributed) and any(each.custom_fit for each in (view, *view.members)):
        raise ValueError(
            "This model is fitted by its own custom_fit, which safefit can neither resume nor share out. Leave out "
            "checkpoint and process_group."
        )
    if is_distributed and request.closure is not None:
        raise ValueError("safefit cannot share out a closure of yours. Leave out closure or process_group.")


def _fit(view: ModelView, training: Training, request: Request, question: Question) -> MarginalLogLikelihood:
    run, is_default = training.run, not (request.routine or request.settings or request.closure)
    if view.custom_fit is not None:
        run.strategy = f"{type(view.model).__name__}.custom_fit"
        training.prepare()
        with chunked_solves(view.device.type != "cpu"):
            return view.custom_fit(**request.for_custom_fit)
    # One by one, members take less memory and fewer steps. A plain list's may share parameters, and then cannot be.
    are_independent = view.members and sum(len(each.trainable()) for each in view.members) == len(view.trainable())
    if view.members and (view.is_botorch or training.loader is not None or (is_default and are_independent)):
        failures = []
        for member in view.members:
            _fit(member, training, request, question)
            failures += [run.stop_reason] * (run.status == "failed")
        if failures:
            run.end("failed", failures[-1])
        return view.mll if any(member.mll.training for member in view.members) else view.mll.eval()
    if is_default and not view.trainable():
        run.end("finished", "no parameter requires a gradient")
    else:
        _fit_unless_saved(view, training, request, question)
    view.modules().eval()
    return view.mll


def _fit_unless_saved(view: ModelView, training: Training, request: Request, question: Question) -> None:
    """Take a finished fit from the checkpoint if this is the same question. With any other, go on from there."""
    run, checkpointer, entry = training.run, training.checkpointer, names.OUTCOME.format(view.name)
    if view in training.objectives:
        question = question | {"is an estimate": str(training.objectives[view].is_estimate)}
    saved, asked = checkpointer.recall(entry) or {}, summary_of(request) if checkpointer.is_on else ""
    # Ranks may have callbacks of their own, and must agree on whether to go on.
    changes = training.ranks.broadcast(changes_since(saved, question, asked))
    if "asked" in saved and not changes:
        resume_jitter(view, checkpointer)
        run.strategy = saved["strategy"]
        return run.end(saved["status"], saved["reason"])
    problem = Problem(view, training, request, changes)
    if changes:
        checkpointer.forget(names.STAGES.format(view.name))
    if run.resumed_at is not None and isinstance(bounds := request.settings.get("bounds"), Mapping):
        named = problem.parameters
        clamp_((named[name], lower, upper) for name, (lower, upper) in bounds.items() if name in named)
    outcome: dict[str, object] = {"question": question}
    checkpointer.track(entry, outcome.copy)
    fit_with_retries(problem)
    if run.status == "finished" or (run.status == "stopped" and request.settings.get("timeout_sec") is None):
        outcome.update(asked=asked, strategy=run.strategy, status=run.status, reason=run.stop_reason)
    if run.status != "failed":
        checkpointer.save()


def _cpu_copy_or_same(mll: Mll) -> Mll:
    try:
        return cpu_copy(mll)
    except Exception as error:
        warn(f"The fit is done, but a CPU copy could not be made, so the model is returned on its device: {error}")
        return mll
