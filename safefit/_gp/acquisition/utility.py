"""qLogEI and qLogNEI from their sampled improvements, in one pass that also gives the gradient.

With u the improvement over τ₀, each sample's utility is τ₀ (softplus(u) + 0.1 / (1 + u²)). Its logarithm goes through
a fat-tailed maximum over the q points, and the result is the logarithm of the mean (Ament et al. 2023). As τ₀ is tiny,
the softplus is max(u, 0) for all but a few samples, and at q = 1 no logarithm is needed before the mean.
"""

import math

import torch
from torch import Tensor

_TAIL = 0.1  # The weight of the Cauchy tail.
_CURVED_WITHIN = 50  # Beyond this |u|, the softplus differs from max(u, 0) by less than the tail's rounding.


def log_mean_utility(
    improvement: Tensor, tau_relu: float, tau_max: float, with_slope: bool
) -> tuple[Tensor, Tensor | None]:
    """Reduce `s × b × q` improvements to b values. If asked, give the derivative by each improvement too."""
    utility, slope = _utility(improvement.contiguous() / tau_relu, with_slope)
    if improvement.size(-1) > 1:
        utility, slope = _fat_maximum(utility, slope, tau_max)
    total = utility.sum(0)
    values = total.squeeze(-1).log().add_(math.log(tau_relu / len(improvement)))
    return values, None if slope is None else slope.div_(total.mul_(tau_relu))


def _utility(u: Tensor, with_slope: bool) -> tuple[Tensor, Tensor | None]:
    """Compute the utility in units of τ₀, and its derivative."""
    tail = u * u
    curved = None
    if tail.amin() < _CURVED_WITHIN**2:
        curved = (tail.view(-1) < _CURVED_WITHIN**2).nonzero().squeeze(1)
    tail.add_(1).reciprocal_()
    utility = u.clamp_min(0)
    slope = utility.sign() if with_slope else None
    if curved is not None:
        near = u.view(-1)[curved]
        utility.view(-1)[curved] = torch.nn.functional.softplus(near)
        if slope is not None:
            slope.view(-1)[curved] = torch.where(near > 20, 1, near.sigmoid())  # torch's softplus is linear from 20.
    if slope is not None:
        slope.addcmul_(u.mul_(tail), tail, value=-2 * _TAIL)
    return utility.add_(tail, alpha=_TAIL), slope


def _fat_maximum(utility: Tensor, slope: Tensor | None, tau: float) -> tuple[Tensor, Tensor | None]:
    """Compute exp(fatmax(log(utility))) over the last axis, and carry the derivative on."""
    # Reductions over a short last axis are slow, so the q points become the first.
    logs = utility.movedim(-1, 0).contiguous().log()
    largest = logs.amax(0)
    gaps = (largest - logs).div_(tau).add_(1)
    shares = (gaps * gaps).add_(1).reciprocal_()
    total = shares.sum(0)
    best = (2 * total).log_().mul_(tau).add_(largest).exp_()
    if slope is not None:
        pull = gaps.mul_(shares).mul_(shares).mul_(2 / total)
        is_largest = (logs == largest).to(pull.dtype)
        pull.addcmul_(is_largest, (1 - pull.sum(0)) / is_largest.sum(0))
        slope.div_(utility).mul_(pull.mul_(best).movedim(0, -1))
    return best.unsqueeze(-1), slope
