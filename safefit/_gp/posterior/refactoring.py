"""Predictions where each factor fits, as it did in the fit, but not all of them together."""

from collections.abc import Iterator
from dataclasses import replace

from torch import Tensor

from safefit._core.errors import MemoryBudgetError
from safefit._core.run import Run
from safefit._gp.exact.planner import Planner
from safefit._gp.exact.survey import survey
from safefit._gp.kernels.sizing import Survey
from safefit._gp.solvers.base import Factorization, Solution, Solver, System
from safefit._gp.solvers.cg import ConjugateGradients
from safefit._gp.solvers.cholesky import Cholesky

_SHARE = 0.75  # The rest is for test points: with few of them in a chunk, the factors are made too often.


class Refactoring(Solver):
    """One of the fit's solvers, with one group's factor in memory at a time.

    Each is made again for every chunk of variances. For a Cholesky factor, that still takes less than conjugate
    gradients on the chunk would.
    """

    def __init__(self, solver: Solver) -> None:
        self._solver, self.name, self.model, self.tiling = solver, solver.name, solver.model, solver.tiling
        self.bytes, self.is_exact = solver.bytes, solver.is_exact

    @classmethod
    def candidates(cls, model: Survey, budget: int) -> Iterator[Solver]:
        return (cls(each) for kind in (Cholesky, ConjugateGradients) for each in kind.candidates(model, budget))

    def factorize(self, system: System) -> Factorization:
        return _OnDemand(self._solver, system)


class RefactoringPlanner(Planner):
    """Plans a Refactoring or nothing."""

    def replan(self) -> Solver:
        self._survey = model = replace(survey(self._view, self._budget, predicting=True), predicting=False)
        share = int(_SHARE * self._budget)
        sizes = list(Refactoring.candidates(model, share))
        leanest = min(sizes, key=lambda each: each.bytes, default=None)
        if leanest is None or leanest.bytes > self._budget:
            raise MemoryBudgetError(leanest.bytes if leanest else 0, self._budget, "Raise memory_limit.")
        self._solver = next((each for each in sizes if each.bytes <= share), leanest)
        return self._solver


class _OnDemand(Factorization):
    def __init__(self, solver: Solver, system: System) -> None:
        self._solver, self._system = solver, system

    def solve(self, rhs: Tensor, run: Run) -> Tensor:
        return self._solver.factorize(self._system).solve(rhs, run)

    def inv_quad(self, rhs: Tensor, run: Run) -> Tensor:
        return self._solver.factorize(self._system).inv_quad(rhs, run)

    def logdet(self, run: Run) -> Tensor:
        return self._solver.factorize(self._system).logdet(run)

    def backward(self, scale: float, run: Run) -> Solution:
        return self._solver.factorize(self._system).backward(scale, run)
