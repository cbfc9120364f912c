"""The training covariance of an exact GP, made ready for solves by the engines that fit it."""

from typing import Any

import torch
from gpytorch import settings
from torch import Tensor

from safefit._gp.exact.cholesky import factorised
from safefit._gp.exact.iterative import ConjugateGradients, report_divergence
from safefit._gp.exact.system import System
from safefit._memory.run import Run

_DEFAULT_TOLERANCE = 0.01
# The error of a variance is the square of that of its solve, so that solve needs fewer digits.
_WEIGHT_TOLERANCE = {torch.float32: 1e-4, torch.float64: 1e-9}
_VARIANCE_TOLERANCE = {torch.float32: 1e-4, torch.float64: 1e-6}


class Factorised:
    """`weights` is A⁻¹ times the residuals, for a group of GPs."""

    def __init__(self, system: System) -> None:
        self._factor = factorised(system)
        self.weights = self._factor.solve_upper_(self._factor.solve_lower_(system.residual.unsqueeze(-1).clone()))

    def explained(self, columns: Tensor, run: Run) -> Tensor:
        """kᵀA⁻¹k for each column k."""
        return self._factor.solve_lower_(columns.clone(memory_format=torch.contiguous_format)).square_().sum(1)


class Iterated:
    """As `Factorised`, by conjugate gradients on `width` columns at a time."""

    def __init__(self, system: System, rank: int, width: int, run: Run) -> None:
        self._solver, self._width = ConjugateGradients(system, rank), width
        _, solved = self._solve(system.residual.unsqueeze(-1), _WEIGHT_TOLERANCE, run)
        self.weights = self._solver.preconditioner.whiten_transposed(solved)

    def explained(self, columns: Tensor, run: Run) -> Tensor:
        parts = columns.split(self._width, dim=-1)
        return torch.cat([torch.mul(*self._solve(part, _VARIANCE_TOLERANCE, run)).sum(1) for part in parts], -1)

    def _solve(self, columns: Tensor, tolerances: dict[Any, float], run: Run) -> tuple[Tensor, Tensor]:
        tolerance = settings.eval_cg_tolerance.value()
        tolerance = tolerances[columns.dtype] if tolerance == _DEFAULT_TOLERANCE else tolerance
        right = self._solver.preconditioner.whiten(columns)
        solved, convergence = self._solver.solve_whitened(right, tolerance)
        report_divergence(convergence, run)
        run.show_progress()
        return right, solved
