"""The hand-written GPyTorch training loop."""

import numbers
from collections.abc import Generator, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from linear_operator.utils.errors import NotPSDError
from torch import Tensor
from torch.nn import Module
from torch.optim import Optimizer

from safefit._gp.job import Job, team_for
from safefit._gp.keeper import Keeper
from safefit._gp.models import bounds_of, parameters_of
from safefit._gp.objectives import Objective
from safefit._gp.team import RankStopped
from safefit._memory.backoff import as_budget_error
from safefit._memory.checkpoint import CheckpointPath
from safefit._memory.errors import warn
from safefit._memory.sizes import MemoryLimit
from safefit._memory.tracebacks import unpinning
from safefit._tensors.descent import Descent, NotFinite, held_by
from safefit._tensors.solves import chunked_solves
from safefit._tensors.state import OptimizerState, plain

_MOST_LISTED = 12


@dataclass(frozen=True)
class Step:
    """One finished step: its `index`, from 0, and the `loss` before its update."""

    index: int
    loss: float


@unpinning
def train_steps(
    mll: Any,
    optimizer: Optimizer | Sequence[Optimizer],
    steps: int,
    data_loader: Iterable[Any] | None = None,
    memory_limit: MemoryLimit = None,
    *,
    checkpoint: CheckpointPath = None,
    checkpoint_every: int | None = None,
    process_group: Any = None,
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

    Example:
        for step in safefit.train_steps(mll, torch.optim.Adam(mll.parameters(), lr=0.1), 100):
            print(step.index, step.loss)
    """
    with (team := team_for(mll, process_group)).failing_together():
        job = Job(mll, data_loader, memory_limit, team=team, model=model)
        optimizers: list[Any] = list(optimizer) if isinstance(optimizer, list | tuple) else [optimizer]
        _check(job, optimizers, steps)
        with as_budget_error(job.run.pool):
            job.plan()
            job.keeper = Keeper(
                job, "train_steps", checkpoint, checkpoint_every, lambda: {"optimiser": _outline(mll, optimizers)}
            )
        _require_steps_left(job.keeper, optimizers, steps)
    return _loop(job, optimizers, int(steps))


def _outline(mll: Any, optimizers: list[Optimizer]) -> list[str]:
    names = {id(parameter): name for name, parameter in mll.named_parameters()}
    lines = []
    for optimizer in optimizers:
        groups = enumerate(optimizer.param_groups)
        lines += [type(optimizer).__name__]
        lines += [f"group {at}: {names.get(id(p), list(p.shape))}" for at, group in groups for p in group["params"]]
    return lines


def _entry_of(index: int) -> str:
    return f"optimizer {index}" if index else "optimizer"


def _check(job: Job, optimizers: list[Any], steps: int) -> None:
    if not optimizers or not all(isinstance(optimizer, Optimizer) for optimizer in optimizers):
        raise TypeError(
            "optimizer must be a torch optimiser, such as torch.optim.Adam(mll.parameters(), lr=0.1), or a list."
        )
    if not isinstance(steps, numbers.Integral) or isinstance(steps, bool):
        raise TypeError(f"steps={steps!r} is not a whole number. Pass the number of steps to take.")
    if steps < 0:
        raise ValueError(f"steps={steps} is negative. Pass 0 or more.")
    if set(map(id, held_by(optimizers))).isdisjoint(map(id, job.modules.parameters())):
        raise ValueError("optimizer holds none of this model's parameters. Build it from mll.parameters().")


def _require_steps_left(keeper: Keeper, optimizers: list[Optimizer], steps: int) -> None:
    """With no step left to take, the saved result would pass for that of other settings."""
    if keeper.saved_steps > steps:
        raise keeper.refusal(f"it has taken {keeper.saved_steps:,} steps, which is more than steps={steps}")
    for index, optimizer in enumerate(optimizers if 0 < keeper.saved_steps == steps else ()):
        if (saved := keeper.recall(_entry_of(index))) and (changed := OptimizerState(optimizer).differs_from(saved)):
            raise keeper.refusal(f"it took all {steps:,} steps with another {changed[0]}; raise steps to go on from it")


def _loop(job: Job, optimizers: list[Optimizer], steps: int) -> Generator[Step, None, None]:
    stepper = None
    try:
        with job.team.failing_together(), job.run as run, as_budget_error(run.pool):
            _resume(job, optimizers)
            stepper = _Stepper(job, job.objective(job.mll), optimizers)
            try:
                for index in range(run.steps, steps):
                    run.advance(loss := stepper.step())
                    yield Step(index, loss)
                    job.keeper.offer()
                _leave(job)
                run.end("finished", "all steps were taken")
            except GeneratorExit:
                _leave(job)
                raise
            except RankStopped as stopped:
                job.team.disband()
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
        del job, optimizers  # This frame is in the traceback of any error.


def _resume(job: Job, optimizers: list[Optimizer]) -> None:
    def others() -> list[Tensor]:
        own = {id(parameter) for parameter in parameters_of(job.mll, *job.networks).values()}
        return [parameter for parameter in held_by(optimizers) if id(parameter) not in own]

    job.keeper.resume()
    job.prepare()
    states, saved = list(map(OptimizerState, optimizers)), job.keeper.recall(_entry_of(0))
    for index, state in enumerate(states):
        if (own := job.keeper.recall(_entry_of(index))) is not None:
            state.restore(own)
        job.keeper.track(_entry_of(index), state.saved)
    job.keeper.track(_entry_of(0), lambda: states[0].saved() | {"other parameters": others()})
    job.share_state()
    job.objective(job.mll).include(others())
    if saved is not None or job.is_shared:
        values = job.team.broadcast(plain(others()) if saved is None else saved["other parameters"])
        for parameter, value in zip(others(), values, strict=True):
            parameter.detach().copy_(value)


def _leave(job: Job) -> None:
    _, all_are_leaving = job.team.stop()
    if all_are_leaving:
        job.share_state()  # Buffers, such as the statistics of batch normalisation, follow each rank's own shard.
        job.keeper.save()
    else:
        job.team.disband()


class _Stepper:
    def __init__(self, job: Job, objective: Objective, optimizers: list[Optimizer]) -> None:
        self.objective = objective
        self._job = job
        self._optimizers = optimizers
        self._descent = self._new_descent()
        self._is_first = True

    def step(self) -> float:
        mll = self._job.mll
        self._job.ensure_training()
        self.objective.next_batch()
        try:
            return self._evaluate_and_update()
        except NotPSDError:
            if not self._job.can_widen(mll):
                raise
        self._job.widen(mll, *(optimizer.state for optimizer in self._optimizers))
        self._descent = self._new_descent()
        return self._evaluate_and_update()

    def zero_grad(self) -> None:
        for optimizer in self._optimizers:
            optimizer.zero_grad()

    def _evaluate_and_update(self) -> float:
        with chunked_solves(self._job.accelerated):
            loss = self._descent.evaluate(self._loss)
            if self._is_first:
                self._is_first = False
                self._warn_of_unused_parameters()
            self._descent.update(loss, self._loss)
        return self._descent.last_finite_loss

    def _loss(self) -> Tensor:
        self.zero_grad()
        return self.objective.evaluate().sum()

    def _warn_of_unused_parameters(self) -> None:
        names = {id(p): name for name, p in parameters_of(self._job.mll, *self._job.wrappers.values()).items()}
        unused = [
            names.get(id(parameter))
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

    def _new_descent(self) -> Descent:
        parameters = dict(self._job.mll.named_parameters())
        bounds = bounds_of(self._job.mll)
        return Descent(self._optimizers, [(parameters[n], *bounds[n]) for n in bounds if parameters[n].requires_grad])
