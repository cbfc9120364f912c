"""The loss of an ExactMarginalLogLikelihood and its gradients, from a solver's factorisations."""

import math
from collections.abc import Iterator, Mapping

import torch
from gpytorch.mlls import ExactMarginalLogLikelihood
from linear_operator.operators import DiagLinearOperator
from torch import Tensor

from safefit._core.run import Run
from safefit._gp.kernels.prior import Prior
from safefit._gp.solvers.base import Solver, System
from safefit._gp.upstream.models import likelihood_arguments
from safefit._gp.upstream.private import with_priors
from safefit._torch.descent import backward_where_needed


def noise_and_residual(
    mll: ExactMarginalLogLikelihood, prior: Prior, arguments: tuple[object, ...], kwargs: Mapping[str, object]
) -> list[Tensor]:
    """Compute the noise and the targets minus the mean, with the rows of each covariance matrix as their last axis."""
    marginal = mll.likelihood(prior.without_covariance(), *arguments, **kwargs)
    covariance = marginal.lazy_covariance_matrix
    if not isinstance(covariance, DiagLinearOperator):
        raise NotImplementedError("the likelihood's noise is correlated")
    noise, residual = prior.as_targets(covariance.diagonal()), mll.model.train_targets - marginal.mean
    dtype = torch.promote_types(noise.dtype, residual.dtype)
    return prior.by_matrix(noise.to(dtype), residual.to(dtype))


def systems_of(prior: Prior, noise: Tensor, residual: Tensor) -> Iterator[tuple[slice, System]]:
    """Split the flattened batch into the groups that are solved one after another."""
    flat_noise, flat_residual = (tensor.detach().reshape(-1, noise.size(-1)) for tensor in (noise, residual))
    for group, tiles in prior.groups(noise.shape[:-1], noise.dtype):
        yield group, System(tiles, flat_noise[group], flat_residual[group])


def backward_loss(
    mll: ExactMarginalLogLikelihood, prior: Prior, solver: Solver, run: Run, weight: float, kwargs: Mapping[str, object]
) -> Tensor:
    """Compute the loss of each model of the batch, and add the gradients of `weight` times their sum to `.grad`."""
    arguments = likelihood_arguments(mll.model)
    noise, residual = noise_and_residual(mll, prior, arguments, kwargs)
    observations = prior.event_shape.numel()
    scale = weight / observations

    results, pending = [], []
    for _, system in systems_of(prior, noise, residual):
        with torch.no_grad():
            factorization = solver.factorize(system)
            results.append((factorization.logdet(run), *factorization.backward(scale, run)))
        del factorization  # Before the next group's is made.
        pending += system.tiles.pending_gradients()
    logdet, inv_quad, alpha, precision = map(torch.cat, zip(*results, strict=True))

    deviance = (inv_quad + logdet).view(noise.shape[:-1]) + noise.size(-1) * math.log(2 * math.pi)
    log_density = with_priors(mll, -0.5 * prior.by_model(deviance), arguments)
    pending += [
        (log_density, torch.full_like(log_density, -scale)),
        (residual, (scale * alpha).view(residual.shape)),
        (noise, (scale / 2 * (precision - alpha.square())).view(noise.shape)),
    ]
    backward_where_needed(pending)
    return -log_density.detach() / observations
