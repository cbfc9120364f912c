"""A variational GP that is proven to be sparse Gaussian regression, and the matrices that its ELBO is made of."""

from typing import Any, NamedTuple

import gpytorch
import torch
from gpytorch import likelihoods, variational
from gpytorch.distributions import MultivariateNormal
from gpytorch.mlls import MarginalLogLikelihood, VariationalELBO
from gpytorch.models import ApproximateGP
from torch import Tensor
from torch.nn import Module

from safefit._gp.kernels.prior import lazy_kernel
from safefit._gp.kernels.stationary import Stationary, StationaryTiles, recognise
from safefit._gp.kernels.tiles import Tiling
from safefit._gp.loaders.batches import Batch, nan_policy_is_set
from safefit._gp.loaders.targets import aligned_targets
from safefit._gp.upstream.models import device_of
from safefit._gp.upstream.private import VariationalStrategyBase, has_added_loss, noise_variances, own_priors, q_of
from safefit._gp.variational.jitter import jitter_of
from safefit._gp.variational.latents import independent_normal, joint_prior
from safefit._gp.variational.noise import noise_applied

_GAUSSIAN = (
    likelihoods.GaussianLikelihood,
    likelihoods.FixedNoiseGaussianLikelihood,
    likelihoods.MultitaskGaussianLikelihood,
)


class Rows(NamedTuple):
    """The prior and the data at some rows.

    All are in float64, with the latent functions in front and the rows last. `cross` is inducing points by rows.
    """

    cross: Tensor
    residual: Tensor
    variance: Tensor
    noise: Tensor


class SparseGP:
    """Evaluates the terms of the collapsed bound for a model that `as_sparse_gp` has accepted."""

    def __init__(self, mll: MarginalLogLikelihood, strategy: VariationalStrategyBase) -> None:
        self.mll, self.strategy = mll, strategy
        self.q = q_of(strategy)
        self.multitask = strategy is not mll.model.variational_strategy

    def inducing_covariance(self, points: Tensor, as_model: bool = False) -> Tensor:
        """Compute K(u, u) with the strategy's jitter, in float64.

        The model's own float32 rounding is too rough for a line search, so it is kept only `as_model`.
        """
        prior = self.strategy.model.forward(points)
        whole = slice(0, points.size(-2))
        if as_model or (tuned := _tuned(prior)) is None:
            return prior.lazy_covariance_matrix.add_jitter(self.strategy.jitter_val).to_dense().double()
        covariance = _tuned_block(tuned, lazy_kernel(prior).x1, whole, whole)
        return covariance + torch.diag_embed(jitter_of(self.strategy) * covariance.new_ones(whole.stop))

    def rows(self, points: Tensor, batch: Batch) -> Rows:
        x, count = batch.inputs[0], points.size(-2)
        prior = joint_prior(self.strategy.model, points, x)
        if (tuned := _tuned(prior)) is not None:
            cross = _tuned_block(tuned, lazy_kernel(prior).x1, slice(0, count), slice(count, count + batch.rows))
            variance = tuned.variance().unsqueeze(-1)
        else:
            covariance = prior.lazy_covariance_matrix
            cross = covariance[..., :count, count:].to_dense().double()
            variance = covariance[..., count:, count:].diagonal(dim1=-1, dim2=-2)
        mean = prior.mean[..., count:].expand(*self.q.batch_shape, -1)
        targets, noise = self._observations(mean.detach(), batch)
        variance = (variance.double() + jitter_of(self.strategy)).expand_as(mean)
        return Rows(cross, targets.double() - mean.double(), variance, noise.double().expand_as(mean))

    def signal_variance(self) -> Tensor:
        """Compute the prior's variance for each latent function, as a mean over a few inducing points."""
        prior = self.strategy.model.forward(self.strategy.inducing_points[..., :8, :])
        if (tuned := _tuned(prior)) is not None:
            return tuned.variance().expand(prior.batch_shape)
        return prior.lazy_covariance_matrix.diagonal().mean(-1)

    def describes(self, batch: Batch) -> bool:
        """Tell whether the data has the shapes of q(u), and the prior of the inducing points does not depend on it."""
        points, x = self.strategy.inducing_points[..., :16, :], batch.inputs[0][..., :16, :]
        alone = self.strategy.model.forward(points)
        if torch.broadcast_shapes(alone.batch_shape, x.shape[:-2], self.q.batch_shape) != self.q.batch_shape:
            return False
        joint = joint_prior(self.strategy.model, points, x)
        expected, count = alone.lazy_covariance_matrix.to_dense(), points.size(-2)
        difference = joint.lazy_covariance_matrix.to_dense()[..., :count, :count] - expected
        return bool(difference.abs().max() <= 1e-2 * expected.abs().max())

    def _observations(self, mean: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        likelihood, seen = self.mll.likelihood, mean.mT if self.multitask else mean
        targets = aligned_targets(
            batch.targets, independent_normal(seen, torch.ones_like(seen), self.multitask), likelihood
        )
        with noise_applied(batch, likelihood) as keywords:
            noise = noise_variances(likelihood, seen.shape, keywords)
        return (targets.mT, noise.unflatten(-1, seen.shape[-2:]).mT) if self.multitask else (targets, noise)


def as_sparse_gp(mll: MarginalLogLikelihood) -> SparseGP | None:
    """Return a SparseGP if the optimal q(u) has the closed form, and nothing in the model is better left to Adam."""
    model = mll.model
    strategy: VariationalStrategyBase = getattr(model, "variational_strategy", None)
    multitask = type(strategy) is variational.IndependentMultitaskVariationalStrategy and strategy.task_dim == -1
    strategy = model.variational_strategy.base_variational_strategy if multitask else strategy
    if type(strategy) is not variational.VariationalStrategy or strategy.model is not model:
        return None
    q = q_of(strategy)
    qualifies = (
        type(mll) is VariationalELBO
        and mll.beta > 0
        and type(model).__call__ is ApproximateGP.__call__
        and type(mll.likelihood) in _GAUSSIAN
        and multitask == (type(mll.likelihood) is likelihoods.MultitaskGaussianLikelihood)
        and (not multitask or q.batch_shape[-1:] == (model.variational_strategy.num_tasks,))
        and type(q) is variational.CholeskyVariationalDistribution
        and all(parameter.requires_grad for parameter in q.parameters())
        and not own_priors(q)
        and bool(strategy.updated_strategy)
        and not any(_is_network(module) or has_added_loss(module) for module in mll.modules())
        and not nan_policy_is_set()
        and device_of(mll).type != "mps"  # It has no float64.
    )
    return SparseGP(mll, strategy) if qualifies else None


def _is_network(module: Module) -> bool:
    if isinstance(module, gpytorch.Module | gpytorch.constraints.Interval | gpytorch.priors.Prior):
        return False
    return bool(module._parameters or module._buffers) or "Dropout" in type(module).__name__


def _tuned(prior: MultivariateNormal) -> Stationary | None:
    lazy = lazy_kernel(prior)
    return None if lazy is None or lazy.params else recognise(lazy.kernel)


def _tuned_block(kernel: Stationary, features: Tensor, rows: slice, columns: slice) -> Tensor:
    scaled, variance = kernel.scaled(features.double()), kernel.variance().double()
    shape = torch.broadcast_shapes(scaled.shape[:-2], variance.shape)
    members = scaled.expand(*shape, -1, -1).reshape(-1, *scaled.shape[-2:]), variance.expand(shape).reshape(-1)
    blocks = [_TunedBlock.apply(z, v, kernel.smoothness, rows, columns) for z, v in zip(*members, strict=True)]
    return (blocks[0] if len(blocks) == 1 else torch.cat(blocks)).view(*shape, *blocks[0].shape[1:])


class _TunedBlock(torch.autograd.Function):
    """One tuned tile, as a step of autograd that saves nothing of the tile's size."""

    @staticmethod
    def forward(ctx: Any, scaled: Tensor, variance: Tensor, smoothness: float, rows: slice, columns: slice) -> Tensor:
        ctx.tiles = StationaryTiles(smoothness, scaled.detach(), variance.detach(), Tiling(0, 0))
        ctx.where = rows, columns
        return ctx.tiles.block(rows, columns)

    @staticmethod
    def backward(ctx: Any, weights: Tensor) -> tuple[Tensor | None, ...]:
        ctx.tiles.add_gradient(*ctx.where, weights.contiguous())
        return *(gradient for _, gradient in ctx.tiles.pending_gradients()), None, None, None
