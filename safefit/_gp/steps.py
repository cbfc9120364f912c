"""The hand-written GPyTorch training loop."""

import numbers
from collections.abc import Generator, Iterable
from dataclasses import dataclass
from typing import Any

from linear_operator.utils.errors import NotPSDError
from torch import Tensor
from torch.optim import Optimizer

from safefit._gp.job import Job, team_for
from safefit._gp.keeper import Keeper
from safefit._gp.models import bounds_of
from safefit._gp.objectives import Objective
from safefit._gp.team import RankStopped
from safefit._memory.backoff import as_budget_error
from safefit._memory.checkpoint import CheckpointPath
from safefit._memory.errors import warn
from safefit._memory.sizes import MemoryLimit
from safefit._memory.tracebacks import unpinning
from safefit._tensors.descent import Descent, NotFinite
from safefit._tensors.solves import chunked_solves
from safefit._tensors.state import OptimizerState, plain


@dataclass(frozen=True)
class Step:
    """One finished step: its `index`, from 0, and the `loss` before its update."""

    index: int
    loss: float


@unpinning
def train_steps(
    mll: Any,
    optimizer: Optimizer,
    steps: int,
    data_loader: Iterable[Any] | None = None,
    memory_limit: MemoryLimit = None,
    *,
    checkpoint: CheckpointPath = None,
    checkpoint_every: int | None = None,
    process_group: Any = None,
) -> Generator[Step, None, None]:
    """Run `zero_grad`, forward, backward and `optimizer.step()`, and yield after each step.

    The model trains in place, on its own device. Memory is released when the loop ends, breaks or raises. It
    differs from a hand-written loop in these ways:

    1. Constraints that have no transform, such as BoTorch's defaults, are enforced after each step.
    2. Each step puts the model in training mode, so the loop's body may call `eval()` and predict.
    3. A NaN loss ends the loop with a warning, and the last parameters whose loss was finite.
    4. A float32 model whose covariance cannot be factorised goes on in float64, with a `FallbackWarning`.

    Args:
        mll: The marginal log likelihood of an exact or a variational GP.
        optimizer: Any torch optimiser over the model's parameters, `LBFGS` included.
        steps: How many steps to take. With a loader, each takes one batch, for as many epochs as that needs.
        data_loader: Batches of (X, y) for a variational GP. They may stay on the host.
        memory_limit: Extra working memory that the loop may take on the model's device.
        checkpoint: A file to save the progress in, after the loop's body. The same call goes on from the saved step to
            `steps` in total, and ends on the numbers of an unbroken run.
        checkpoint_every: Steps between saves. None saves by time, at about 1% of it.
        process_group: As for `fit_gpytorch_mll`. Every rank gets the same losses, and must leave at the same step.

    Example:
        for step in safefit.train_steps(mll, torch.optim.Adam(mll.parameters(), lr=0.1), 100):
            print(step.index, step.loss)
    """
    with (team := team_for(mll, process_group)).failing_together():
        job = Job(mll, data_loader, memory_limit, team=team)
        _check(mll, optimizer, steps)
        with as_budget_error(job.run.pool):
            job.plan()
            job.keeper = keeper = Keeper(
                job, "train_steps", checkpoint, checkpoint_every, lambda: {"optimiser": _outline(mll, optimizer)}
            )
        if keeper.saved_steps > steps:
            raise keeper.refusal(f"it has taken {keeper.saved_steps:,} steps, which is more than steps={steps}")
    return _loop(job, optimizer, int(steps))


def _outline(mll: Any, optimizer: Optimizer) -> list[str]:
    names = {id(parameter): name for name, parameter in mll.named_parameters()}
    groups = enumerate(optimizer.param_groups)
    held = [f"group {at}: {names.get(id(p), list(p.shape))}" for at, group in groups for p in group["params"]]
    return [type(optimizer).__name__, *held]


def _check(mll: Any, optimizer: Optimizer, steps: int) -> None:
    if not isinstance(optimizer, Optimizer):
        raise TypeError("optimizer must be a torch optimiser, such as torch.optim.Adam(mll.parameters(), lr=0.1).")
    if not isinstance(steps, numbers.Integral) or isinstance(steps, bool):
        raise TypeError(f"steps={steps!r} is not a whole number. Pass the number of steps to take.")
    if steps < 0:
        raise ValueError(f"steps={steps} is negative. Pass 0 or more.")
    held = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
    if not any(id(parameter) in held for parameter in mll.parameters()):
        raise ValueError("optimizer holds none of this model's parameters. Build it from mll.parameters().")


def _loop(job: Job, optimizer: Optimizer, steps: int) -> Generator[Step, None, None]:
    stepper = None
    try:
        with job.team.failing_together(), job.run as run, as_budget_error(run.pool):
            _resume(job, optimizer)
            stepper = _Stepper(job, job.objective(job.mll), optimizer)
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
                run.strategy = f"{stepper.objective.strategy}, {type(optimizer).__name__}"
                stepper = None
                optimizer.zero_grad()
    finally:
        del job, optimizer  # This frame is in the traceback of any error.


def _resume(job: Job, optimizer: Optimizer) -> None:
    def others() -> list[Tensor]:
        own = {id(parameter) for parameter in job.mll.parameters()}
        return [p for group in optimizer.param_groups for p in group["params"] if id(p) not in own]

    job.keeper.resume()
    job.prepare()
    state, saved = OptimizerState(optimizer), job.keeper.recall("optimizer")
    if saved is not None:
        state.restore(saved)
    job.keeper.track("optimizer", lambda: state.saved() | {"other parameters": others()})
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
    def __init__(self, job: Job, objective: Objective, optimizer: Optimizer) -> None:
        self.objective = objective
        self._job = job
        self._optimizer = optimizer
        self._descent = self._new_descent()

    def step(self) -> float:
        mll = self._job.mll
        if not all(module.training for module in (mll, mll.model, mll.likelihood)):
            mll.train()
        self.objective.next_batch()
        try:
            return self._evaluate_and_update()
        except NotPSDError:
            if not self._job.can_widen(mll):
                raise
        self._job.widen(mll, self._optimizer.state)
        self._descent = self._new_descent()
        return self._evaluate_and_update()

    def _evaluate_and_update(self) -> float:
        with chunked_solves(self._job.accelerated):
            loss = self._descent.evaluate(self._loss)
            self._descent.update(loss, self._loss)
        return self._descent.last_finite_loss

    def _loss(self) -> Tensor:
        self._optimizer.zero_grad()
        return self.objective.evaluate().sum()

    def _new_descent(self) -> Descent:
        parameters = dict(self._job.mll.named_parameters())
        bounds = bounds_of(self._job.mll)
        return Descent(self._optimizer, [(parameters[n], *bounds[n]) for n in bounds if parameters[n].requires_grad])
