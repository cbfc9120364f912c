"""A fitting routine that the user passed as `optimizer=`."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from safefit._gp.optimizers.base import GiveWay, Optimizer, Outcome, Problem
from safefit._gp.optimizers.best import BestPoint
from safefit._gp.optimizers.closure import Closure
from safefit._gp.upstream.fitting import botorch_takes_custom_losses
from safefit._torch.solves import chunked_solves


class UserRoutine(Optimizer):
    name, accepts = "your optimiser", None

    def applies(self, problem: Problem) -> bool:
        return problem.request.routine is not None and problem.request.method is None

    def run(self, problem: Problem) -> Outcome:
        routine = problem.request.routine
        assert routine is not None
        self.name = getattr(routine, "__name__", self.name)
        with chunked_solves(problem.view.device.type != "cpu"):  # It may evaluate the model by itself.
            return call_routine(routine, problem, builds_own_closure=problem.view.is_botorch)


def call_routine(
    routine: Callable[..., object], problem: Problem, builds_own_closure: bool, needs_exact_loss: bool = False
) -> Outcome:
    """Call a routine as BoTorch would, on safefit's loss. If it is interrupted, go back to its best point.

    Args:
        builds_own_closure: Whether it can do without one, where BoTorch would pass it None.
    """
    view, request, has_loader = problem.view, problem.request, problem.training.loader is not None
    parameters = list(problem.parameters.values())

    @torch.no_grad()
    def write(values: list[Tensor]) -> None:
        for parameter, value in zip(parameters, values, strict=True):
            parameter.copy_(value)

    def on_loss(loss: float) -> None:
        # The losses of different batches cannot be compared, so there the latest point stands.
        if math.isfinite(loss) if has_loader else best.offer(loss):
            problem.checkpointer.save_if_due()

    best = BestPoint(lambda: [parameter.detach().clone() for parameter in parameters], write)
    closure = Closure(problem, on_loss, needs_exact_loss)
    settings = problem.settings | ({"parameters": closure.parameters} if view.network is not None else {})
    is_passed = request.closure or request.closure_kwargs is not None or has_loader or view.network is not None
    try:
        if is_passed or not (builds_own_closure and botorch_takes_custom_losses()):
            return Outcome(routine(view.mll, closure=closure, **settings))
        with chunked_solves(view.device.type != "cpu") if view.has_custom_loss else closure.as_custom_loss():
            return Outcome(routine(view.mll, closure=None, **settings))
    except (KeyboardInterrupt, GiveWay):
        best.restore()
        raise
