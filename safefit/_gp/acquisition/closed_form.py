"""The everyday evaluation, qLogEI or qLogNEI at q = 1 on one smooth stationary GP, with its gradient worked by hand.

A search makes hundreds of these on a few points each, so their time is that of launching operations. This takes a
third as many as the general way and its backward pass.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from botorch.acquisition import IdentityMCObjective
from torch import Tensor

from safefit._gp.acquisition.kernels import StationaryCovariance
from safefit._gp.acquisition.posterior import DirectPosterior
from safefit._gp.acquisition.utility import log_mean_utility
from safefit._gp.upstream import monte_carlo


def qualifies(function: Any, parts: list[DirectPosterior] | None) -> bool:
    """Tell whether a log improvement is of one such GP's output, or of a multiple of that."""
    if parts is None or len(parts) > 1 or not monte_carlo.sampling_method(function):
        return False
    (part,), transform = parts, function.posterior_transform
    is_smooth = isinstance(part.kernel, StationaryCovariance) and part.kernel.active_dims is None
    is_plain = part.outputs == 1 and part.constant is not None and part.has_affine_inputs
    has_one_weight = transform is None or transform.weights.shape == (1,)
    return is_smooth and is_plain and has_one_weight and type(function.objective) is IdentityMCObjective


def log_improvement(
    function: Any, part: DirectPosterior, tau: float, X: Tensor, general: Callable[[Tensor], Tensor]
) -> Tensor:
    """Evaluate at `b × 1 × d` points. Unusual cases, failures and second derivatives are left to the `general` way."""
    with torch.no_grad():
        found = _value_and_gradient(function, part, tau, X)
    return general(X) if found is None else _Known.apply(X, *found, general)


def _value_and_gradient(function: Any, part: DirectPosterior, tau: float, X: Tensor) -> tuple[Tensor, Tensor] | None:
    baseline, kernel, n = monte_carlo.baseline_of(function), part.kernel, part.rows
    x, incumbents = part.inputs(X), monte_carlo.incumbents(function, X)
    if x is None or not monte_carlo.is_usual_baseline(baseline, X) or incumbents.shape[1:].numel() > 1:
        return None
    base = monte_carlo.base_samples(function, 1, 1, X)
    if base is None or (incumbents.numel() > 1 and incumbents.dim() != 3):
        return None
    assert isinstance(kernel, StationaryCovariance)
    assert part.constant is not None
    shift, spread = part.outcome_scale
    if (transform := function.posterior_transform) is not None:
        shift, spread = transform.offset + shift * (weight := transform.weights.to(x)), spread * weight
    given, squared = part.conditioning(baseline), spread * spread

    # All of these are `1 × b × ...`. The samples are mean + roots · base samples.
    features = kernel.features(x.flatten(0, 1))
    cross, cross_slope = kernel.cross_and_slope(features, given.columns)
    to_train = cross if baseline is None else cross[..., :n]
    projected, solved = torch.bmm(to_train, given.weights), part.inverse.solve(to_train)
    mean = torch.addcmul(shift, projected[..., :1] + part.constant, spread)
    variance = (kernel.variance - (to_train * solved).sum(-1, keepdim=True)).mul_(squared)
    if baseline is None:
        roots = corner = variance.sqrt_()
    else:
        factor, with_baseline = monte_carlo.baseline_root(function), (cross[..., n:] - projected[..., 1:]) * squared
        left = torch.linalg.solve_triangular(factor.mT, with_baseline, upper=True, left=False)
        roots = torch.cat([left, corner := variance.sub_((left * left).sum(-1, keepdim=True)).sqrt_()], -1)
    improvement = torch.baddbmm(mean.mT, base, roots.mT).sub_(incumbents.view(-1, 1))
    values, slope = log_mean_utility(improvement.view(-1, len(X), 1), tau, 0.0, with_slope=True)

    # Each `by_` is the derivative of the values by that quantity.
    assert slope is not None
    by_samples = slope.view(1, -1, len(X)).mT
    by_roots, by_projected = torch.bmm(by_samples, base), by_samples.sum(-1, keepdim=True).mul_(spread)
    by_corner = by_roots[..., -1:] / corner  # Twice the derivative by the variance.
    if baseline is not None:
        by_left = torch.addcmul(by_roots[..., :-1], by_corner, left, value=-1)
        by_baseline = torch.linalg.solve_triangular(factor, by_left, upper=False, left=False).mul_(squared)
        by_projected = torch.cat([by_projected, -by_baseline], -1)
    by_cross = torch.bmm(by_projected, given.weights.mT).addcmul_(by_corner * squared, solved, value=-1)
    if baseline is not None:
        by_cross = torch.cat([by_cross, by_baseline], -1)
    gradient = kernel.pull(by_cross.mul_(cross_slope), features, given.columns).view(X.shape)
    if part.affine is not None:
        gradient /= part.affine[1]
    return (values, gradient) if math.isfinite(values.sum() + gradient.sum()) else None


class _Known(torch.autograd.Function):
    """Puts values whose gradient is known into the graph."""

    @staticmethod
    def forward(ctx: Any, X: Tensor, values: Tensor, gradient: Tensor, general: Callable[[Tensor], Tensor]) -> Tensor:
        ctx.save_for_backward(X, gradient)
        ctx.general = general
        return values.clone()

    @staticmethod
    def backward(ctx: Any, *weights: Tensor) -> tuple[Tensor, None, None, None]:
        X, gradient = ctx.saved_tensors
        if torch.is_grad_enabled():  # A second derivative is to follow.
            return torch.autograd.grad(ctx.general(X), X, weights[0], create_graph=True)[0], None, None, None
        return weights[0].view(-1, 1, 1) * gradient, None, None, None
