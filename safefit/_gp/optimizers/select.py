"""The table of optimisers, and one attempt at a fit by the first that applies."""

import contextlib
import math
import re
from collections.abc import Iterable, Iterator

from safefit._gp.optimizers.base import GiveWay, Optimizer, Outcome, Problem
from safefit._gp.optimizers.botorch_lbfgs import BoTorchLBFGS
from safefit._gp.optimizers.closed_form import ClosedForm
from safefit._gp.optimizers.large.optimizer import LargeNewton
from safefit._gp.optimizers.lbfgs import LBFGS
from safefit._gp.optimizers.newton.by_autograd import AutogradNewton
from safefit._gp.optimizers.newton.on_arrays import ArrayNewton
from safefit._gp.optimizers.scaled_lbfgs import ScaledLBFGS
from safefit._gp.optimizers.stochastic import Stochastic
from safefit._gp.optimizers.user_routine import UserRoutine
from safefit._torch.distributed import RankStopped
from safefit._torch.results import OptimizationResult, OptimizationStatus

# In order of preference. The last applies to any problem, and never gives way.
OPTIMIZERS: tuple[type[Optimizer], ...] = (
    UserRoutine,
    ClosedForm,
    Stochastic,
    ArrayNewton,
    AutogradNewton,
    LargeNewton,
    BoTorchLBFGS,
    LBFGS,
    ScaledLBFGS,
)


def applicable(problem: Problem) -> Iterator[Optimizer]:
    """Yield the optimisers for a problem. Each is asked only once the one before has given way."""
    return (
        optimizer for kind in OPTIMIZERS if kind not in problem.ruled_out and (optimizer := kind()).applies(problem)
    )


def optimize(problem: Problem, only: Optimizer | None = None) -> object:
    """Make one attempt, enter it in the report, and return the optimiser's result.

    Raises:
        GiveWay: If `only` does.
    """
    run, steps_before, outcome = problem.run, problem.run.steps, Outcome(None)
    # Each rank draws its own restart from the priors, and a timeout or a callback may stop only one.
    problem.training.share_state()
    try:
        outcome = _run_first(problem, applicable(problem) if only is None else [only])
        first, _ = problem.ranks.stop()
    except RankStopped as stopped:
        first = stopped.rank
    problem.training.share_state(first)
    result, resumed_steps = problem.ranks.broadcast(outcome, first)
    if hasattr(result, "status"):  # A routine of the user's need not return anything.
        run.steps, run.loss = steps_before - resumed_steps + int(result.step), float(result.fval)
        run.end(_status_of(result), _in_plain_words(result.message))
    return result


def _run_first(problem: Problem, optimizers: Iterable[Optimizer]) -> Outcome:
    for optimizer in optimizers:
        if optimizer.needs_autograd:
            problem.training.prepare()
        try:
            with contextlib.suppress(GiveWay):
                return optimizer.run(problem)
        finally:
            loss = optimizer.loss or ("your closure" if problem.objective is None else problem.objective.strategy)
            problem.run.strategy = f"{loss}, {optimizer.name}"
    raise GiveWay


def _status_of(result: OptimizationResult) -> str:
    if result.status != OptimizationStatus.FAILURE:
        return "stopped" if result.status == OptimizationStatus.STOPPED else "finished"
    # BoTorch says FAILURE of a batch whenever one member ends at `maxiter` or in a stalled line search.
    return "stopped" if str(result.message).startswith("Batched") and math.isfinite(result.fval) else "failed"


def _in_plain_words(message: str | None) -> str:
    text = re.sub(r"^(`torch_minimize` stopped )?(because |due to )?(after )?", "", message or "done").rstrip(". ")
    if text.startswith("CONVERGENCE"):
        return "the gradient vanished" if "GRADIENT" in text else "the loss stopped falling"
    return text.replace("`", "")
