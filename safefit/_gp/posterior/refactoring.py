"""Exact predictions where each factor fits, as it did in the fit, but not all of them together."""

import dataclasses

from torch import Tensor

from safefit._core.run import Run
from safefit._gp.kernels.sizing import Survey
from safefit._gp.solvers.base import Factorization, Solution, System
from safefit._gp.solvers.cholesky import Cholesky, CholeskyFactor


class Refactoring(Cholesky):
    """The lean Cholesky, with one group's factor in memory at a time.

    Each is made again for every chunk of variances, which still takes less than conjugate gradients on that chunk.
    """

    @classmethod
    def within(cls, model: Survey, budget: int) -> "Refactoring | None":
        sizes = cls.candidates(dataclasses.replace(model, predicting=False), budget)
        return next((each for each in sizes if isinstance(each, cls) and each.bytes <= budget), None)

    def factorize(self, system: System) -> Factorization:
        return _OnDemand(system)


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
