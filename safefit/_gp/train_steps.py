"""The hand-written GPyTorch training loop."""

import numbers
from collections.abc import Generator, Iterable, Sequence

from gpytorch.mlls import MarginalLogLikelihood
from linear_operator.utils.errors import NotPSDError
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.nn import Module
from torch.optim import Optimizer

from safefit._core.backoff import as_budget_error
from safefit._core.checkpoint.file import CheckpointPath
from safefit._core.errors import warn
from safefit._core.memory.sizes import MemoryLimit
from safefit._core.reporting.results import Step
from safefit._core.tracebacks import unpinning
from safefit._gp.checkpoint import names
from safefit._gp.checkpoint.checkpointer import Checkpointer, Saving
from safefit._gp.training import Training, ranks_for
from safefit._gp.upstream.view import ModelView, view_of
from safefit._torch.descent import Descent, NotFinite, held_by
from safefit._torch.distributed import RankStopped
from safefit._torch.state import OptimizerState, plain

_MOST_LISTED = 12


@unpinning
def train_steps(
    mll: MarginalLogLikelihood,
    optimizer: Optimizer | Sequence[Optimizer],
    steps: int,
    data_loader: Iterable[object] | None = None,
    memory_limit: MemoryLimit = None,
    *,
    checkpoint: CheckpointPath = None,
    checkpoint_every: int | None = None,
    process_group: ProcessGroup | None = None,
    model: Module | None = None,
) -> Generator[Step, None, None]:
    """Run `zero_grad`, forward, backward and `optimizer.step()`, and yield after each step.

    The model trains in place, on its own device. Memory is released when the loop ends, breaks or raises. It
    differs from a hand-written loop in these ways:

    1. Constraints that have no transform, such as BoTorch's defaults, are enforced after each step.
    2. Each step puts the model in training mode, so the loop's body may call `eval()` and predict.
    3. A NaN loss ends the loop with a warning, and the last parameters whose loss was finite.
    4. A float32 model whose covariance cannot be factorised goes on in float64, with a `FallbackWarning`.
    5. A trainable parameter in the optimiser that gets no gradient on the first step gives a warning.

    Args:
        mll: The marginal log likelihood of an exact or a variational GP.
        optimizer: Any torch optimiser over the model's parameters, `LBFGS` included. Or a list of them, such as
            natural gradients beside Adam, which all step on the same gradients.
        steps: How many steps to take. With a loader, each takes one batch, for as many epochs as that needs.
        data_loader: Batches of (X, y) for a variational GP. They may stay on the host.
        memory_limit: Extra working memory that the loop may take on the model's device.
        checkpoint: A file to save the progress in, after the loop's body. The same call goes on from the saved step to
            `steps` in total, and ends on the numbers of an unbroken run.
        checkpoint_every: Steps between saves. None saves by time, at about 1% of it.
        process_group: As for `fit_gpytorch_mll`. Every rank gets the same losses, and must leave at the same step.
        model: A module that wraps a variational `mll.model`, as for `fit_gpytorch_mll`.

    Yields:
        A `Step`, with its `index` and the `loss` before its update.

    Raises:
        MemoryBudgetError: At the call, if no way of taking a step stays inside the limit.
        ValueError: If the data is not finite or has the wrong shape, or the checkpoint is of another fit.

    Example:
        for step in safefit.train_steps(mll, torch.optim.Adam(mll.parameters(), lr=0.1), 100):
            print(step.index, step.loss)
    """
    with (ranks := ranks_for(mll, process_group)).failing_together():
        view = view_of(mll, model)
        optimizers = list(optimizer) if isinstance(optimizer, Sequence) else [optimizer]
        _check(view, optimizers, steps)
        saving = Saving(names.TRAIN_STEPS, checkpoint, checkpoint_every, lambda: _outline(mll, optimizers))
        training = Training(view, ranks, data_loader, memory_limit, saving, in_lockstep=True)
        _require_steps_left(training.checkpointer, optimizers, steps)
    return _loop(training, optimizers, int(steps))


def _check(view: ModelView, optimizers: list[Optimizer], steps: int) -> None:
    if not optimizers or not all(isinstance(optimizer, Optimizer) for optimizer in optimizers):
        raise TypeError(
            "optimizer must be a torch optimiser, such as torch.optim.Adam(mll.parameters(), lr=0.1), or a list."
        )
    if not isinstance(steps, numbers.Integral) or isinstance(steps, bool):
        raise TypeError(f"steps={steps!r} is not a whole number. Pass the number of steps to take.")
    if steps < 0:
        raise ValueError(f"steps={steps} is negative. Pass 0 or more.")
    if set(map(id, held_by(optimizers))).isdisjoint(map(id, view.modules().parameters())):
        raise ValueError("optimizer holds none of this model's parameters. Build it from mll.parameters().")


def _outline(mll: MarginalLogLikelihood, optimizers: list[Optimizer]) -> dict[str, list[str]]:
    """Say which optimiser holds what, for the checkpoint's identity."""
    known, lines = {id(parameter): name for name, parameter in mll.named_parameters()}, []
    for optimizer in optimizers:
        groups = enumerate(optimizer.param_groups)
        held = [f"group {at}: {known.get(id(p), list(p.shape))}" for at, group in groups for p in group["params"]]
        lines += [type(optimizer).__name__, *held]
    return {"optimiser": lines}


def _entry_of(index: int) -> str:
    return f"{names.OPTIMIZER} {index}" if index else names.OPTIMIZER


def _require_steps_left(checkpointer: Checkpointer, optimizers: list[Optimizer], steps: int) -> None:
    """Refuse a checkpoint that has no step left to take, if its result would pass for that of other settings."""
    if (taken := checkpointer.saved_steps) > steps:
        raise checkpointer.refusal(f"it has taken {taken:,} steps, which is more than steps={steps}")
    for index, optimizer in enumerate(optimizers if 0 < taken == steps else ()):
        for setting in OptimizerState(optimizer).differs_from(checkpointer.recall(_entry_of(index)) or {}):
            raise checkpointer.refusal(f"it took all {steps:,} steps with another {setting}; raise steps to go on")


def _loop(training: Training, optimizers: list[Optimizer], steps: int) -> Generator[Step, None, None]:
    stepper = None
    try:
        with training.ranks.failing_together(), training.run as run, as_budget_error(run.pool):
            training.start()
            stepper = _Stepper(training, optimizers)
            try:
                for index in range(run.steps, steps):
                    run.advance(loss := stepper.step())
                    yield Step(index, loss)
                    training.checkpointer.save_if_due()
                _leave(training)
                run.end("finished", "all steps were taken")
            except GeneratorExit:
                _leave(training)
                raise
            except RankStopped as stopped:
                training.ranks.disband()
                raise RuntimeError(
                    f"Rank {stopped.rank} left the loop after {run.steps:,} steps, by an error, a break or a lower "
                    "`steps`, so it has ended on every rank. To stop early, break on all ranks at the same step."
                ) from None
            except NotFinite as cause:
                run.end("failed", f"{cause}; the last finite parameters were kept")
                warn(
                    f"train_steps stopped at step {run.steps}: {run.stop_reason}. Lower the step size.", RuntimeWarning
                )
            finally:
                run.strategy = f"{stepper.objective.strategy}, {' and '.join(type(o).__name__ for o in optimizers)}"
                stepper.zero_grad()
                stepper = None
    finally:
        del training, optimizers  # This frame is in the traceback of any error.


def _leave(training: Training) -> None:
    _, all_are_leaving = training.ranks.stop()
    if all_are_leaving:
        training.share_state()  # Buffers, such as the statistics of batch normalisation, follow each rank's own shard.
        training.checkpointer.save()
    else:
        training.ranks.disband()


class _Stepper:
    """Takes the user's optimisers up from any checkpoint, and steps them."""

    def __init__(self, training: Training, optimizers: list[Optimizer]) -> None:
        view, checkpointer = training.view, training.checkpointer
        self.objective, self._training, self._optimizers = training.objectives[view], training, optimizers
        named, bounds = view.parameters(), view.bounds()
        self._descent = Descent(optimizers, [(named[n], *bounds[n]) for n in bounds if named[n].requires_grad])
        self._own, saved = set(map(id, named.values())), checkpointer.recall(_entry_of(0))
        for index, state in enumerate(states := list(map(OptimizerState, optimizers))):
            if (own := checkpointer.recall(_entry_of(index))) is not None:
                state.restore(own)
            checkpointer.track(_entry_of(index), state.saved)
        checkpointer.track(_entry_of(0), lambda: states[0].saved() | {"other parameters": self._others()})
        training.share_state()
        if saved is not None or training.ranks.size > 1:
            values = training.ranks.broadcast(plain(self._others()) if saved is None else saved["other parameters"])
            for parameter, value in zip(self._others(), values, strict=True):
                parameter.detach().copy_(value)

    def step(self) -> float:
        """Take one step, and return the loss before it."""
        view = self._training.view
        self._training.ensure_training_mode()
        self.objective.next_batch()
        try:
            return self._advance()
        except NotPSDError:
            if not view.can_upcast:
                raise
        self._training.upcast(view, *(optimizer.state for optimizer in self._optimizers))
        return self._advance()

    def zero_grad(self) -> None:
        for optimizer in self._optimizers:
            optimizer.zero_grad()

    def _advance(self) -> float:
        self._descent.advance(self._loss, self._loss, stops=self._warn_of_unused_parameters)
        return self._descent.last_finite_loss

    def _loss(self) -> Tensor:
        self.zero_grad()
        return self.objective.evaluate({}, self._others()).sum()

    def _others(self) -> list[Tensor]:
        """List what the optimisers hold besides the model's parameters. The loop's body may add a group."""
        return [parameter for parameter in held_by(self._optimizers) if id(parameter) not in self._own]

    def _warn_of_unused_parameters(self, _: Tensor) -> None:
        if self._descent.taken:
            return
        view = self._training.view
        modules = [*(part.wrapper for part in view.parts if part.wrapper is not None), view.mll]
        known = {id(parameter): name for module in modules for name, parameter in module.named_parameters()}
        unused = [
            known.get(id(parameter))
            or f"one of shape {tuple(parameter.shape)} in group {at}"
            + f" of {type(optimizer).__name__}" * (len(self._optimizers) > 1)
            for optimizer in self._optimizers
            for at, group in enumerate(optimizer.param_groups)
            for parameter in group["params"]
            if parameter.requires_grad and parameter.grad is None
        ]
        if unused:
            listed = "; ".join(unused[:_MOST_LISTED]) + "; and more" * (len(unused) > _MOST_LISTED)
            warn(
                f"{len(unused)} parameter(s) in the optimiser got no gradient on the first step, and will not be "
                f"trained: {listed}. If they belong to a module that wraps mll.model, pass that as model=. Otherwise "
                "freeze them, or leave them out of the optimiser."
            )
