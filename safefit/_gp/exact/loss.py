"""The loss of an ExactMarginalLogLikelihood and its gradients, from a solver's factorisations."""

import math
from collections.abc import Callable, Iterator, Mapping

import torch
from gpytorch.mlls import ExactMarginalLogLikelihood
from gpytorch.models import ExactGP
from torch import Tensor

from safefit._core.run import Run
from safefit._gp.kernels.prior import Prior, Route
from safefit._gp.solvers.base import Factorization, Solver, System
from safefit._gp.upstream.models import likelihood_arguments
from safefit._gp.upstream.private import with_priors
from safefit._torch.descent import backward_where_needed
from safefit._torch.distributed import SINGLE_RANK, Ranks

# Stands in for a solver's `factorize`, and is also told which part of the flattened batch the system is.
Factorize = Callable[[slice, System], Factorization]


def prior_for(model: ExactGP, solver: Solver, ranks: Ranks) -> Prior:
    """Compute the prior at the training inputs, in the solver's tiles."""
    route, tiling = solver.model.route, solver.tiling
    if route is None or tiling is None:
        raise TypeError(f"{solver.name} leaves the algebra to GPyTorch.")
    whole = None if route is Route.FORWARD else model(*model.train_inputs)
    return Prior(model, model.train_inputs, route, tiling, whole, ranks if solver.is_distributed else SINGLE_RANK)


def noise_and_residual(
    mll: ExactMarginalLogLikelihood, prior: Prior, arguments: tuple[object, ...], kwargs: Mapping[str, object]
) -> list[Tensor]:
    """Compute the noise and the targets minus the mean, with the rows of each covariance matrix as their last axis."""
    mean, noise = prior.observed(mll.likelihood, arguments, kwargs)
    residual = mll.model.train_targets - mean
    dtype = torch.promote_types(noise.dtype, residual.dtype)
    return prior.by_matrix(noise.to(dtype), residual.to(dtype))


def systems_of(prior: Prior, noise: Tensor, residual: Tensor) -> Iterator[tuple[slice, System]]:
    """Split the flattened batch into the groups that are solved one after another."""
    flat_noise, flat_residual = (tensor.detach().reshape(-1, noise.size(-1)) for tensor in (noise, residual))
    for group, tiles in prior.groups(noise.shape[:-1], noise.dtype):
        yield group, System(tiles, flat_noise[group], flat_residual[group])


@torch.no_grad()
def forward_loss(mll: ExactMarginalLogLikelihood, prior: Prior, solver: Solver, run: Run) -> Tensor:
    """Compute the loss of each model of the batch, with no gradient."""
    arguments = likelihood_arguments(mll.model)
    noise, residual = noise_and_residual(mll, prior, arguments, {})
    parts = []
    for _, system in systems_of(prior, noise, residual):
        factorization = solver.factorize(system)
        parts.append(factorization.logdet(run) + (system.residual * factorization.alpha(system.residual, run)).sum(-1))
        del factorization
    return -_log_density(mll, prior, torch.cat(parts), noise.shape, arguments) / prior.event_shape.numel()


def backward_loss(
    mll: ExactMarginalLogLikelihood,
    prior: Prior,
    solver: Solver,
    run: Run,
    weight: float,
    kwargs: Mapping[str, object],
    factorize: Factorize | None = None,
) -> Tensor:
    """Compute the loss of each model of the batch, and add the gradients of `weight` times their sum to `.grad`."""
    arguments = likelihood_arguments(mll.model)
    noise, residual = noise_and_residual(mll, prior, arguments, kwargs)
    observations = prior.event_shape.numel()
    scale = weight / observations

    results, pending = [], []
    for group, system in systems_of(prior, noise, residual):
        with torch.no_grad():
            factorization = solver.factorize(system) if factorize is None else factorize(group, system)
            results.append((factorization.logdet(run), *factorization.backward(scale, run)))
        del factorization  # Before the next group's is made.
        pending += system.tiles.pending_gradients()
    logdet, inv_quad, alpha, precision = map(torch.cat, zip(*results, strict=True))

    log_density = _log_density(mll, prior, inv_quad + logdet, noise.shape, arguments)
    pending += [
        (log_density, torch.full_like(log_density, -scale)),
        (residual, (scale * alpha).view(residual.shape)),
        (noise, (scale / 2 * (precision - alpha.square())).view(noise.shape)),
    ]
    backward_where_needed(pending)
    return -log_density.detach() / observations


def _log_density(
    mll: ExactMarginalLogLikelihood, prior: Prior, terms: Tensor, shape: torch.Size, arguments: tuple[Tensor, ...]
) -> Tensor:
    """Turn rᵀA⁻¹r + log|A| for each matrix of the flattened batch into each model's log density, priors included."""
    deviance = terms.view(shape[:-1]) + shape[-1] * math.log(2 * math.pi)
    return with_priors(mll, -0.5 * prior.by_model(deviance), arguments)
