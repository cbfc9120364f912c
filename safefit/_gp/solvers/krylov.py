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

# GPyTorch takes as many whatever the tolerance, so one that was chosen for it may be far too loose by itself.
_FEWEST_ITERATIONS, _ENOUGH_IN_FEWER = 11, 0.01
_MOST_LANCZOS_STEPS = 300  # Later ones no longer change the quadrature.
_TINY = 1e-30


class Iterates(NamedTuple):
    """A finished solve.

    Attributes:
        inv_quad: bᵀA⁻¹b for each right-hand side b. Its error is the square of the solution's.
        error: The largest relative residual of a column.
        squares: rᵀr before each iteration, with each right-hand side scaled to length 1.
        curvatures: pᵀAp in each iteration, or 0 for a column that had converged.
    """

    solution: Tensor
    inv_quad: Tensor
    error: float
    squares: list[Tensor]
    curvatures: list[Tensor]

    def mean_logarithms(self) -> Tensor:
        """Compute vᵀ log(A) v / vᵀv for each right-hand side v, in float64 on the host."""
        squares, curvatures = (torch.cat(each, 1).mT.cpu().double() for each in (self.squares, self.curvatures))
        means = map(_quadrature, squares.flatten(0, 1), curvatures.flatten(0, 1))
        return squares.new_tensor(list(means)).view(squares.shape[:2])


def conjugate_gradients(
    matmul: Callable[[Tensor], Tensor], rhs: Tensor, tolerance: float, most: int, known: Tensor | float = 0.0
) -> Iterates:
    """Solve A X = `rhs`, of shape (group, rows, columns), to a relative residual, in at `most` iterations.

    Args:
        known: Where `rhs` is what a start has left of a right-hand side, that start's part of its `inv_quad`, in the
            shape (group, 1, columns). It counts toward the result, and toward what the residual is relative to.

    Raises:
        NanError: If A or `rhs` is not finite.
    """
    norms = rhs.norm(dim=1, keepdim=True).clamp_min_(_TINY)
    residual = rhs / norms
    solution, direction = torch.zeros_like(residual), residual.clone()
    square, converged = residual.square().sum(1, keepdim=True), (100 * torch.finfo(rhs.dtype).eps) ** 2
    share_left, inv_quad = norms / torch.hypot(norms, (known + 0 * norms).sqrt()), torch.zeros_like(square)
    squares, curvatures, error = [], [], 1.0
    for iteration in range(1, max(1, most) + 1):
        product = matmul(direction)
        curvature = (direction * product).sum(1, keepdim=True)
        is_active = (square >= converged) & (curvature >= _TINY)
        step = torch.where(is_active, square / curvature, 0)
        solution.addcmul_(step, direction)
        residual.addcmul_(step, product, value=-1)
        del product
        inv_quad.addcmul_(step, square)
        squares.append(square)
        curvatures.append(torch.where(is_active, curvature, 0))
        square = residual.square().sum(1, keepdim=True)
        if not (error := float((square.sqrt() * share_left).max())) < torch.inf:
            raise NanError("The covariance matrix, or the targets minus the mean, have NaN entries.")
        if error < tolerance and (iteration >= _FEWEST_ITERATIONS or error < _ENOUGH_IN_FEWER):
            break
        direction.mul_(torch.where(is_active, square / squares[-1], 0)).add_(residual)
    return Iterates(solution.mul_(norms), (known + inv_quad * norms.square()).squeeze(1), error, squares, curvatures)


def _quadrature(squares: Tensor, curvatures: Tensor) -> float:
    """Compute e₁ᵀ log(T) e₁ for the Lanczos matrix T of one column."""
    if not (steps := min(int((curvatures > 0).cumprod(0).sum()), _MOST_LANCZOS_STEPS)):
        return 0.0
    inverse_steps, ratios = (curvatures / squares)[:steps], squares[1:steps] / squares[: steps - 1]
    diagonal = inverse_steps.clone()
    diagonal[1:] += ratios * inverse_steps[:-1]
    values, vectors = eigh_tridiagonal(diagonal.numpy(), (ratios.sqrt() * inverse_steps[:-1]).numpy())
    return float(torch.from_numpy(vectors[0] ** 2) @ torch.from_numpy(values).clamp_min(1e-12).log())
