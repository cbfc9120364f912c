"""Exact predictions where each factor fits, as it did in the fit, but not all of them together."""

from dataclasses import replace

from torch import Tensor

from safefit._core.errors import MemoryBudgetError
from safefit._core.run import Run
from safefit._gp.exact.planner import Planner
from safefit._gp.exact.survey import survey
from safefit._gp.solvers.base import Factorization, Solution, Solver, System
from safefit._gp.solvers.cholesky import Cholesky, CholeskyFactor


class Refactoring(Cholesky):
    """The lean Cholesky, with one group's factor in memory at a time.

    Each is made again for every chunk of variances, which still takes less than conjugate gradients on that chunk.
    """

    def factorize(self, system: System) -> Factorization:
        return _OnDemand(system)


class RefactoringPlanner(Planner):
    """Plans a Refactoring or nothing."""

    def replan(self) -> Solver:
        self._survey = model = replace(survey(self._view, self._budget, predicting=True), predicting=False)
        sizes = list(Refactoring.candidates(model, self._budget))
        if (fitting := next((each for each in sizes if each.bytes <= self._budget), None)) is None:
            raise MemoryBudgetError(min((each.bytes for each in sizes), default=0), self._budget, "Raise memory_limit.")
        self._solver = fitting
        return fitting


class _OnDemand(Factorization):
    def __init__(self, system: System) -> None:
        self._system = system

    def solve(self, rhs: Tensor, run: Run) -> Tensor:
        return CholeskyFactor(self._system).solve(rhs, run)

    def inv_quad(self, rhs: Tensor, run: Run) -> Tensor:
        return CholeskyFactor(self._system).inv_quad(rhs, run)

    def logdet(self, run: Run) -> Tensor:
        return CholeskyFactor(self._system).logdet(run)

    def backward(self, scale: float, run: Run) -> Solution:
        return CholeskyFactor(self._system).backward(scale, run)
