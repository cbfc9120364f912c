"""Conjugate gradients on several right-hand sides at once, and the Lanczos quadrature that its coefficients give.

References: Hestenes and Stiefel (1952); Gardner et al. (2018) for reading the Lanczos matrices off a batched solve;
Ubaru, Chen and Saad (2017) for the quadrature.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from linear_operator.utils.errors import NanError
from scipy.linalg import eigh_tridiagonal
from torch import Tensor

# GPyTorch takes as many. With fewer, the iteration at which a solve stops would show as a step in the loss.
_FEWEST_ITERATIONS = 11
_MOST_LANCZOS_STEPS = 300  # Later ones no longer change the quadrature.
_TINY = 1e-30


class Iterates(NamedTuple):
    """A finished solve.

    Attributes:
        error: The relative residual, as a mean over the columns.
        squares: rᵀr before each iteration, with each right-hand side scaled to length 1.
        curvatures: pᵀAp in each iteration, or 0 for a column that had converged.
    """

    solution: Tensor
    error: float
    squares: list[Tensor]
    curvatures: list[Tensor]

    def mean_logarithms(self) -> Tensor:
        """Compute vᵀ log(A) v / vᵀv for each right-hand side v, in float64 on the host."""
        squares, curvatures = (torch.cat(each, 1).mT.cpu().double() for each in (self.squares, self.curvatures))
        means = map(_quadrature, squares.flatten(0, 1), curvatures.flatten(0, 1))
        return squares.new_tensor(list(means)).view(squares.shape[:2])


def conjugate_gradients(matmul: Callable[[Tensor], Tensor], rhs: Tensor, tolerance: float, most: int) -> Iterates:
    """Solve A X = `rhs`, of shape (group, rows, columns), to a mean relative residual, in at `most` iterations.

    Raises:
        NanError: If A or `rhs` is not finite.
    """
    norms = rhs.norm(dim=1, keepdim=True).clamp_min_(_TINY)
    residual = rhs / norms
    solution, direction = torch.zeros_like(residual), residual.clone()
    square, converged = residual.square().sum(1, keepdim=True), (100 * torch.finfo(rhs.dtype).eps) ** 2
    squares, curvatures, error = [], [], 1.0
    for iteration in range(1, max(1, most) + 1):
        product = matmul(direction)
        curvature = (direction * product).sum(1, keepdim=True)
        is_active = (square >= converged) & (curvature >= _TINY)
        step = torch.where(is_active, square / curvature, 0)
        solution.addcmul_(step, direction)
        residual.addcmul_(step, product, value=-1)
        del product
        squares.append(square)
        curvatures.append(torch.where(is_active, curvature, 0))
        square = residual.square().sum(1, keepdim=True)
        if not (error := float(square.sqrt().mean())) < torch.inf:
            raise NanError("The covariance matrix, or the targets minus the mean, have NaN entries.")
        if iteration >= _FEWEST_ITERATIONS and error < tolerance:
            break
        direction.mul_(torch.where(is_active, square / squares[-1], 0)).add_(residual)
    return Iterates(solution.mul_(norms), error, squares, curvatures)


def _quadrature(squares: Tensor, curvatures: Tensor) -> float:
    """Compute e₁ᵀ log(T) e₁ for the Lanczos matrix T of one column."""
    if not (steps := min(int((curvatures > 0).cumprod(0).sum()), _MOST_LANCZOS_STEPS)):
        return 0.0
    inverse_steps, ratios = (curvatures / squares)[:steps], squares[1:steps] / squares[: steps - 1]
    diagonal = inverse_steps.clone()
    diagonal[1:] += ratios * inverse_steps[:-1]
    values, vectors = eigh_tridiagonal(diagonal.numpy(), (ratios.sqrt() * inverse_steps[:-1]).numpy())
    return float(torch.from_numpy(vectors[0] ** 2) @ torch.from_numpy(values).clamp_min(1e-12).log())
