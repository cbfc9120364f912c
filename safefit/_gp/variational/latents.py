"""The targets of a variational GP, as its latent functions see them."""

import torch
from gpytorch import likelihoods, variational
from gpytorch.distributions import MultitaskMultivariateNormal, MultivariateNormal
from gpytorch.mlls import MarginalLogLikelihood
from gpytorch.models import ApproximateGP
from linear_operator.operators import DiagLinearOperator
from torch import Tensor
from torch.nn.functional import one_hot

from safefit._gp.loaders.batches import Batch
from safefit._gp.upstream.caches import scratch_copy
from safefit._gp.upstream.private import GaussianLikelihoodBase, VariationalStrategyBase
from safefit._torch.accelerator import preserved_random_state

_WITH_INDUCING_POINTS = (
    variational.VariationalStrategy,
    variational.UnwhitenedVariationalStrategy,
    variational.CiqVariationalStrategy,
)
_MOST_CLASSES = 16
_TAIL = 0.02


def inducing_strategy(mll: MarginalLogLikelihood) -> VariationalStrategyBase:
    """Find the one strategy that evaluates the model's prior at inducing points, or None."""
    found = [module for module in mll.modules() if type(module) in _WITH_INDUCING_POINTS]
    return found[0] if len(found) == 1 and found[0].model is mll.model else None


@torch.no_grad()
def prior_variance(strategy: VariationalStrategyBase) -> Tensor | None:
    """Compute the prior variance of each latent function, on the host.

    It is None if the model's `forward` takes further arguments.
    """
    points = strategy.inducing_points[..., :64, :]
    try:
        with preserved_random_state(points.device):
            prior = scratch_copy(strategy.model).eval().forward(points)
            return on_host(prior.lazy_covariance_matrix.diagonal(dim1=-1, dim2=-2)).mean(-1)
    except TypeError:
        return None


def joint_prior(model: ApproximateGP, points: Tensor, x: Tensor) -> MultivariateNormal:
    """Evaluate the prior at the inducing points followed by the rows, as a strategy does."""
    shape = torch.broadcast_shapes(points.shape[:-2], x.shape[:-2])
    return model.forward(torch.cat([points.expand(*shape, -1, -1), x.expand(*shape, -1, -1)], -2))


def independent_normal(mean: Tensor, variance: Tensor, multitask: bool) -> MultivariateNormal:
    kind = MultitaskMultivariateNormal if multitask else MultivariateNormal
    return kind(mean, DiagLinearOperator(variance.flatten(-2 if multitask else -1)))


def on_host(tensor: Tensor) -> Tensor:
    """Copy a tensor to the CPU, in float64. Statistics are taken in float64, which not every device has."""
    return tensor.detach().cpu().double()


def target_rows(mll: MarginalLogLikelihood, sample: Batch) -> Tensor | None:
    """Arrange the targets as outputs by rows, or return None if their shape is not one that is understood.

    Missing ones are filled in, labels become indicators, and tails are clipped unless the noise is Gaussian.
    """
    targets, rows = on_host(sample.targets), sample.rows
    if isinstance(mll.likelihood, likelihoods.SoftmaxLikelihood):
        return one_hot(targets.flatten().unique(return_inverse=True)[1] % _MOST_CLASSES).T.double()
    has_tasks = hasattr(mll.model.variational_strategy, "num_tasks")
    if targets.shape[-2:] == (rows, 1) and not has_tasks:
        targets = targets.squeeze(-1)
    elif has_tasks and targets.dim() > 1:
        targets = targets.mT
    if targets.shape[-1:] != (rows,):
        return None
    targets = torch.where(targets.isnan(), targets.nanmean(-1, keepdim=True).nan_to_num(), targets)
    if isinstance(mll.likelihood, GaussianLikelihoodBase):
        return targets
    clipped = targets.clamp(*(targets.quantile(share, -1, keepdim=True) for share in (_TAIL, 1 - _TAIL)))
    return torch.where(clipped.std(-1, keepdim=True) > 0, clipped, targets)


def spread_of(values: Tensor, dim: int = -1) -> Tensor:
    """Compute the standard deviation, or 1 where there is none."""
    spread = values.std(dim, correction=0)
    return torch.where(spread > 1e-14 * values.abs().amax(dim), spread, 1.0)


def mixing_for(targets: Tensor, drawn: Tensor) -> Tensor:
    """Choose an LMC's coefficients, latents by tasks, with which latents of unit variance make up the `targets`.

    With latents enough, each task starts with its own. Otherwise they are the principal components of the tasks.
    """
    (latents, tasks), spread = drawn.shape, spread_of(targets)
    if latents >= tasks:
        return torch.cat([torch.diag(spread), 0.3 * drawn[tasks:] * spread])
    offset = targets.mean(-1) / spread
    centred = targets / spread[:, None] - offset[:, None]
    covariance = centred @ centred.T / centred.size(-1)
    # The tasks' means are mixed by the same coefficients, so their direction counts too.
    directions = torch.linalg.eigh(covariance + torch.outer(offset, offset)).eigenvectors[:, -latents:]
    variances, rotation = torch.linalg.eigh(directions.T @ covariance @ directions)
    return (directions @ rotation * variances.clamp_min(0.01).sqrt()).T.flip(0) * spread


def unmixed(targets: Tensor, mixing: Tensor) -> Tensor:
    """Solve for the values of the latent functions that come nearest to `targets`."""
    spread = spread_of(targets)
    return torch.linalg.pinv((mixing / spread).T) @ (targets / spread[:, None])
