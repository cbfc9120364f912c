"""The loss of an ExactMarginalLogLikelihood and its gradients, from an engine's solutions."""

import math
from collections.abc import Callable
from typing import Any

import torch
from linear_operator.operators import DiagLinearOperator
from torch import Tensor

from safefit._gp.exact.priors import Prior
from safefit._gp.exact.stationary import Product
from safefit._gp.exact.system import Solution, System
from safefit._gp.models import likelihood_arguments
from safefit._tensors.descent import backward_where_needed

Solver = Callable[[System, float], Solution]


def noise_and_residual(mll: Any, prior: Prior, arguments: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor]:
    marginal = mll.likelihood(prior.without_covariance(), *arguments, **kwargs)
    covariance = marginal.lazy_covariance_matrix
    if not isinstance(covariance, DiagLinearOperator):
        raise NotImplementedError("the likelihood's noise is correlated")
    noise, residual = prior.as_targets(covariance.diagonal()), mll.model.train_targets - marginal.mean
    dtype = torch.promote_types(noise.dtype, residual.dtype)
    return prior.by_matrix(noise.to(dtype), residual.to(dtype))


def backward_loss(
    mll: Any, prior: Prior, solve: Solver, product: Product | None, weight: float, kwargs: dict[str, Any]
) -> Tensor:
    """The loss of each model of the batch. The gradients of `weight` times their sum are added to `.grad`."""
    arguments = likelihood_arguments(mll.model)
    noise, residual = noise_and_residual(mll, prior, arguments, kwargs)
    flat_noise, flat_residual = (tensor.detach().reshape(-1, noise.size(-1)) for tensor in (noise, residual))
    observations = prior.event_shape.numel()
    scale = weight / observations

    solutions, pending = [], []
    for members, tiles in prior.groups(noise.shape[:-1], noise.dtype, product):
        solutions.append(solve(System(tiles, flat_noise[members], flat_residual[members]), scale))
        pending += tiles.pending_gradients()
    deviance, alpha, precision = map(torch.cat, zip(*solutions, strict=True))

    log_density = -0.5 * prior.by_model(deviance.view(noise.shape[:-1]) + noise.size(-1) * math.log(2 * math.pi))
    with_priors = mll._add_other_terms(log_density.clone(), arguments)
    pending += [
        (with_priors, torch.full_like(with_priors, -scale)),
        (residual, (scale * alpha).view(residual.shape)),
        (noise, (scale / 2 * (precision - alpha.square())).view(noise.shape)),
    ]
    backward_where_needed(pending)
    return -with_priors.detach() / observations
