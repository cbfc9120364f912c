"""The inverse of a GP's training covariance A, as an evaluation needs it. Tensors have the outputs as first axis."""

from collections.abc import Callable
from typing import Any, Protocol

import torch
from linear_operator.utils.cholesky import psd_safe_cholesky
from torch import Tensor

from safefit._core.run import Run
from safefit._gp.posterior.tiled import TiledFactors

Solve = Callable[[Tensor], Tensor]


class Inverse(Protocol):
    """Applies A⁻¹.

    Attributes:
        alpha: A⁻¹ times the residuals, `t × n × 1`.
    """

    alpha: Tensor

    def solve(self, rows: Tensor) -> Tensor:
        """Multiply `t × p × n` rows by A⁻¹."""

    def explained(self, rows: Tensor, q: int) -> Tensor:
        """Compute K A⁻¹ Kᵀ for each run K of q rows, with all its derivatives."""


class DenseInverse(Inverse):
    """The inverse of the Cholesky factor, as GPyTorch keeps it. For a few hundred rows, planning would take longer."""

    def __init__(self, covariance: Tensor, residual: Tensor) -> None:
        factor = psd_safe_cholesky(covariance)
        identity = torch.eye(factor.size(-1), dtype=factor.dtype, device=factor.device)
        self.alpha = torch.cholesky_solve(residual, factor)
        self._root = torch.linalg.solve_triangular(factor, identity, upper=False).mT

    def solve(self, rows: Tensor) -> Tensor:
        return rows @ self._root @ self._root.mT

    def explained(self, rows: Tensor, q: int) -> Tensor:
        return gram(torch.bmm(rows, self._root), q)


class LentInverse(Inverse):
    """The lean factors that `predict` uses."""

    def __init__(self, factors: TiledFactors, run: Run) -> None:
        self._groups, self._run = factors.groups, run
        self.alpha = torch.cat([alpha for _, _, alpha in self._groups])

    def solve(self, rows: Tensor) -> Tensor:
        solved = [factor.solve(rows[group].mT, self._run).mT for group, factor, _ in self._groups]
        return solved[0] if len(solved) == 1 else torch.cat(solved)

    def explained(self, rows: Tensor, q: int) -> Tensor:
        if q > 1 or rows.requires_grad:
            return _Explained.apply(rows.unflatten(1, (-1, q)), self.solve)
        # That takes one triangular solve, and not two.
        parts = [factor.inv_quad(rows[group].mT, self._run) for group, factor, _ in self._groups]
        return torch.cat(parts)[..., None, None]


def gram(rows: Tensor, q: int) -> Tensor:
    """Compute V Vᵀ for each run V of q rows."""
    runs = rows.unflatten(1, (-1, q))
    return runs.square().sum(-1, keepdim=True) if q == 1 else runs @ runs.mT


class _Explained(torch.autograd.Function):
    """K A⁻¹ Kᵀ for each `q × n` block K. The first derivative takes no further solve."""

    @staticmethod
    def forward(ctx: Any, blocks: Tensor, solve: Solve) -> Tensor:
        ctx.solve, solved = solve, solve(blocks.flatten(1, 2)).unflatten(1, blocks.shape[1:3])
        ctx.save_for_backward(blocks, solved)
        product = blocks @ solved.mT
        return (product + product.mT).div_(2)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        (gradient,), (blocks, solved) = gradients, ctx.saved_tensors
        if torch.is_grad_enabled():  # A second derivative is to follow.
            solved = _Solved.apply(blocks.flatten(1, 2), ctx.solve).unflatten(1, blocks.shape[1:3])
        return (gradient + gradient.mT) @ solved, None


class _Solved(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, solve: Solve) -> Tensor:
        ctx.solve = solve
        return solve(rows)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        return _Solved.apply(gradients[0], ctx.solve), None
