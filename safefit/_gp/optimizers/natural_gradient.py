"""Natural-gradient steps for q(u), taken on the mean and Cholesky factor that the user's model already has."""

import torch
from torch import Tensor

from safefit._torch.accelerator import widest_dtype

_MAX_HALVINGS = 20


@torch.no_grad()
def natural_step(mean: Tensor, root: Tensor, rate: float, radius: float) -> None:
    """Update q = N(mean, root rootᵀ) in place, from the gradients in `.grad` (Hensman et al. 2013).

    With G the gradient for the covariance S, the step is S⁻¹ ← S⁻¹ + 2·rate·G, and then mean ← mean − rate·S·g.
    It is worked in the basis of `root`, where it needs no inverse.

    Args:
        rate: The step size, for a loss in which the KL term has weight 1.
        radius: The furthest that the mean may move. The step is Newton's, and can overshoot as far.
    """
    if mean.grad is None or root.grad is None:
        return
    # The curvature spans the number of rows over the noise, which is more than float32 resolves.
    precise = widest_dtype(mean.device)
    lower = root.to(precise).tril()
    curvature = (lower.mT @ root.grad.to(precise).tril()).tril_()  # The lower triangle of 2·rootᵀ G root.
    curvature = curvature + curvature.tril(-1).mT
    for _ in range(_MAX_HALVINGS):
        # Factorising in reverse order gives an upper factor, whose inverse keeps the new root lower triangular.
        precision = curvature.flip(-1, -2).mul_(rate)
        precision.diagonal(dim1=-1, dim2=-2).add_(1)
        factor, failed = torch.linalg.cholesky_ex(precision)
        # A likelihood that is not log-concave can ask for a negative variance, or for a huge one.
        if not bool(failed.any() | (factor.diagonal(dim1=-1, dim2=-2) < 0.5).any()):
            break
        rate /= 2
    else:
        return
    del curvature, precision
    lower = torch.linalg.solve_triangular(factor.flip(-1, -2).mT, lower, upper=False, left=False)
    move = rate * (lower @ (lower.mT @ mean.grad.to(precise).unsqueeze(-1))).squeeze(-1)
    move *= (radius / move.norm(dim=-1, keepdim=True)).clamp_(max=1)
    mean.sub_(move.to(mean.dtype))
    root.copy_(lower)
