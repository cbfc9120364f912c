"""The matrix-free engine: preconditioned conjugate gradients and a stochastic log-determinant."""

from typing import NamedTuple

import torch
from linear_operator import settings
from linear_operator.utils.errors import NanError
from linear_operator.utils.linear_cg import linear_cg
from torch import Tensor

from safefit._gp.exact.preconditioner import Preconditioner
from safefit._gp.exact.solver_settings import training_tolerance
from safefit._gp.exact.system import Solution, System
from safefit._gp.team import Team
from safefit._memory.host import HOST
from safefit._memory.run import Run
from safefit._memory.sizes import MIB


class Convergence(NamedTuple):
    iterations: int
    residual: float
    tolerance: float


def report_divergence(convergence: Convergence, run: Run) -> None:
    if convergence.residual > convergence.tolerance:
        run.fall_back(
            f"Conjugate gradients did not converge to {convergence.tolerance:g} in {convergence.iterations} "
            "iterations, so the result is rough. Raise gpytorch.settings.max_cg_iterations or memory_limit, allow "
            "more noise, or use float64."
        )


@torch.no_grad()
def solve_iteratively(system: System, scale: float, rank: int, run: Run, team: Team) -> Solution:
    """Also sends the covariance's gradient, times `scale`, into the system's tiles."""
    system.tiles.team = team
    solver = ConjugateGradients(system, rank)
    preconditioner, count = solver.preconditioner, settings.num_trace_samples.value()
    # The same signs at every step, from a generator of our own.
    generator = torch.Generator().manual_seed(1)
    signs = torch.randint(2, (system.noise.size(1), count), generator=generator, dtype=torch.int8, device="cpu")
    signs = signs.to(system.noise).mul_(2).sub_(1).expand(len(system.noise), -1, -1)
    right = torch.cat([preconditioner.whiten(system.residual.unsqueeze(-1)), signs], -1)
    del signs
    solved, convergence = solver.solve_whitened(right, training_tolerance())
    report_divergence(convergence, run)
    quadratic = (right[..., 0] * solved[..., 0]).sum(-1)
    known = preconditioner.log_determinant
    log_determinant = known + right.size(1) * solver.mean_logarithms()[:, 1:].mean(-1).to(known.dtype).to(known.device)

    # On average, left @ right.mT is now A⁻¹ − ααᵀ.
    left, right = preconditioner.whiten_transposed(solved), preconditioner.whiten_transposed(right).div_(count)
    del solved, solver, preconditioner
    alpha = left[..., 0].clone()
    right[..., 0] = -alpha
    precision = (left[..., 1:] * right[..., 1:]).sum(-1)

    def weights_of(rows: slice, columns: slice) -> Tensor:
        return torch.cat([left[:, rows], right[:, rows]], -1) @ torch.cat([right[:, columns], left[:, columns]], -1).mT

    system.tiles.add_symmetric_gradient(weights_of, team.size * scale / 4)  # The ranks' gradients are averaged.
    return Solution(quadratic + log_determinant.to(quadratic.dtype), alpha, precision)


class ConjugateGradients:
    """Solves with R⁻¹ A R⁻ᵀ, where R is the root of the preconditioner.

    linear_cg builds Lanczos matrices only for a number of iterations fixed in advance, and then always runs that many.
    So its coefficients are read off the vectors that it hands to our two callbacks instead.
    """

    def __init__(self, system: System, rank: int) -> None:
        self.preconditioner = Preconditioner(system, rank)
        self._system = system
        self._residuals: list[Tensor] = []
        self._curvatures: list[Tensor] = []
        self._negligible = 100 * torch.finfo(system.noise.dtype).eps

    def solve_whitened(self, right: Tensor, tolerance: float) -> tuple[Tensor, Convergence]:
        if not bool(right.sum().isfinite()):
            raise NanError("The targets minus the mean have NaN entries.")
        self._residuals, self._curvatures = [], []
        solved = linear_cg(
            self._multiply,
            right,
            tolerance=tolerance,
            eps=1e-30,
            stop_updating_after=self._negligible,
            max_tridiag_iter=0,
            preconditioner=self._note_residual,
        )
        residual = float(self._residuals[-1].sqrt().mean()) if self._residuals else 0.0
        return solved, Convergence(len(self._curvatures), residual, tolerance)

    def mean_logarithms(self) -> Tensor:
        """For each vector v of the last solve, vᵀ log(R⁻¹ A R⁻ᵀ) v / vᵀv, by Lanczos quadrature."""
        squares = torch.stack(self._residuals, -1).cpu().double()[..., : len(self._curvatures)]
        curvatures = torch.stack(self._curvatures, -1).cpu().double()
        means = torch.zeros_like(squares[..., 0])
        for index, (square, curvature) in enumerate(zip(squares.flatten(0, 1), curvatures.flatten(0, 1), strict=True)):
            steps = int(((square > self._negligible**2) & (curvature > 0)).cumprod(0).sum())
            means.view(-1)[index] = _quadrature(square[:steps], curvature[:steps]) if steps else 0.0
        return means

    def _multiply(self, vectors: Tensor) -> Tensor:
        if not self._residuals:  # The first call is for the starting guess, which is zero.
            return torch.zeros_like(vectors)
        if vectors.is_cpu and vectors.nbytes > MIB:
            HOST.trim()  # glibc seldom reuses the holes that aligned arrays of one size leave.
        spread = self.preconditioner.whiten_transposed(vectors)
        self._system.tiles.team.sum_(product := self._system.tiles.multiply(spread))
        product.addcmul_(self._system.noise.unsqueeze(-1), spread)
        del spread
        product = self.preconditioner.whiten(product)
        self._curvatures.append(curvature := (vectors * product).sum(1))
        if not bool(curvature.isfinite().all()):
            raise NanError("The covariance matrix has NaN entries.")
        return product

    def _note_residual(self, residual: Tensor) -> Tensor:
        self._residuals.append(residual.square().sum(1))
        # linear_cg goes on to overwrite the first of these as its search direction.
        return residual.clone() if len(self._residuals) == 1 else residual


def _quadrature(squares: Tensor, curvatures: Tensor) -> float:
    """e₁ᵀ log(T) e₁ for the Lanczos matrix T of one CG run. Later iterations no longer change it."""
    from scipy.linalg import eigh_tridiagonal

    inverse_steps, ratios = (curvatures / squares)[:300], (squares[1:] / squares[:-1])[:299]
    diagonal = inverse_steps.clone()
    diagonal[1:] += ratios * inverse_steps[:-1]
    values, vectors = eigh_tridiagonal(diagonal.numpy(), (ratios.sqrt() * inverse_steps[:-1]).numpy())
    return float(torch.from_numpy(vectors[0] ** 2) @ torch.from_numpy(values).clamp_min(1e-12).log())
