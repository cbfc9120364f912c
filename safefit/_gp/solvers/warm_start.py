"""Starting a solve from the best combination of earlier solutions (Fischer 1998).

A fit's last solutions are α and nearly its derivatives by the hyperparameters, so they span the next α up to the
square of the step. The combination is the nearest in the norm of A, so a poor guess is never worse than none.
"""

import torch
from torch import Tensor

from safefit._gp.solvers.preconditioner import eigenpairs


class WarmStart:
    """The projection onto what `guesses` span, of which there may be none. `images` are A `guesses`."""

    def __init__(self, guesses: Tensor, images: Tensor) -> None:
        self._guesses, self._images = guesses, images
        # The guesses times this are orthonormal under A. Those that repeat others, up to rounding, are left out.
        self._mixing = gram = (guesses.mT @ images).nan_to_num_(0, 0, 0)
        if gram.numel():
            scales = gram.diagonal(dim1=1, dim2=2).rsqrt().nan_to_num_(0, 0).unsqueeze(-1)
            values, vectors = eigenpairs(scales * gram * scales.mT, gram.dtype)
            is_kept = values > torch.finfo(gram.dtype).eps ** 0.5
            self._mixing = scales * vectors * torch.where(is_kept, values.rsqrt(), 0).unsqueeze(1)

    def solution(self, rhs: Tensor) -> Tensor:
        """Compute the start x for A x = `rhs`."""
        return self._guesses @ (self._mixing @ self._coordinates(rhs))

    def remainder(self, rhs: Tensor) -> tuple[Tensor, Tensor]:
        """Compute `rhs` − A x, and xᵀ A x for each column. Their parts of rhsᵀ A⁻¹ rhs add up."""
        coordinates = self._coordinates(rhs)
        return rhs - self._images @ (self._mixing @ coordinates), coordinates.square().sum(1, keepdim=True)

    def _coordinates(self, rhs: Tensor) -> Tensor:
        return self._mixing.mT @ (self._guesses.mT @ rhs)
