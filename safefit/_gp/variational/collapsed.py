"""The collapsed bound of Titsias (2009): the ELBO at the best q(u), streamed over any number of rows.

With L Lᵀ the inducing covariance, A = L⁻¹ K(u, f), Λ the noise precisions times the weight of a row and r the
residuals, the best whitened q(u) has precision B = I + A Λ Aᵀ and mean B⁻¹ A Λ r. One pass over the rows finds it.
The bound's gradient is the ELBO's with q(u) held there, which takes a second pass.
"""

import math
from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch
from linear_operator.utils.cholesky import psd_safe_cholesky
from torch import Tensor

from safefit._gp.kernels.tiles import spans
from safefit._gp.loaders.batches import Batch
from safefit._gp.upstream.private import unchecked_log_prob
from safefit._gp.variational.jitter import jitter_of
from safefit._gp.variational.sparse import Rows, SparseGP
from safefit._torch.descent import backward_where_needed
from safefit._torch.distributed import Ranks

_PANELS = 4


class Data(NamedTuple):
    """Rows that can be read again and again. With those of the other ranks, they stand for `population` rows."""

    chunks: Callable[[], Iterable[Batch]]
    population: float
    ranks: Ranks


class Optimum(NamedTuple):
    """The best q(u), and what it achieves.

    Attributes:
        reversed_root: The Cholesky factor of B with its rows and columns in reverse order.
        loss: Minus the ELBO a row, without priors, summed over the latent functions.
        slack: The trace term, which is the part of `loss` that better inducing points could at most remove.
        weight: Of one row against the KL term.
    """

    mean: Tensor
    reversed_root: Tensor
    loss: Tensor
    slack: Tensor
    weight: float
    rows: int

    def covariance_root(self) -> Tensor:
        """Compute the lower Cholesky factor of B⁻¹."""
        identity = torch.eye(self.mean.size(-1), dtype=self.mean.dtype, device=self.mean.device)
        return torch.linalg.solve_triangular(self.reversed_root.mT, identity, upper=True).flip(-1, -2)


@torch.no_grad()
def best_q(gp: SparseGP, factor: Tensor, points: Tensor, data: Data) -> Optimum:
    """Find the optimal q(u) in one pass over the rows. `factor` is L, for the inducing `points`."""
    shape, count, jitter = gp.q.batch_shape, factor.size(-1), jitter_of(gp.strategy)
    gram, projection = factor.new_zeros(*shape, count, count), factor.new_zeros(*shape, count, 1)
    data_fit, prior_variance, rows = factor.new_zeros(()), factor.new_zeros(()), 0
    for batch in data.chunks():
        part = gp.rows(points, batch)
        scales = part.noise.rsqrt()
        # Whitening before the outer product keeps its rounding error below the identity that it is added to.
        whitened = torch.linalg.solve_triangular(factor, part.cross, upper=False) * scales.unsqueeze(-2)
        for panel in spans(0, count, max(64, count // _PANELS)):
            gram[..., : panel.stop, panel] += whitened[..., : panel.stop, :] @ whitened[..., panel, :].mT
        projection += whitened @ (part.residual * scales).unsqueeze(-1)
        data_fit += ((part.residual.square() + jitter) / part.noise + (2 * math.pi * part.noise).log()).sum()
        prior_variance += ((part.variance - jitter) / part.noise).sum()
        rows += part.residual.size(-1)
        del part, whitened
    data.ranks.all_reduce_(gram, projection, data_fit, prior_variance)
    rows = data.ranks.sum(rows)
    weight = data.population / (gp.mll.beta * rows)
    slack = prior_variance - gram.diagonal(dim1=-1, dim2=-2).sum()
    gram.mul_(weight).diagonal(dim1=-1, dim2=-2).add_(1)
    gram = gram.flip(-1, -2)  # The upper triangle, which is the one that was filled, becomes the lower.
    root = psd_safe_cholesky(gram)
    del gram
    half_solved = torch.linalg.solve_triangular(root, weight * projection.flip(-2), upper=False)
    mean = torch.linalg.solve_triangular(root.mT, half_solved, upper=True).flip(-2).squeeze(-1)
    complexity = 2 * root.diagonal(dim1=-1, dim2=-2).log().sum() - half_solved.square().sum()
    loss = (data_fit + slack + complexity / weight) / (2 * rows)
    return Optimum(mean, root, loss, slack / (2 * rows), weight, rows)


def backward_bound(gp: SparseGP, points: Callable[[], Tensor], data: Data) -> tuple[Tensor, Tensor]:
    """Compute the loss as the MLL would give it at the best q(u), and its slack.

    Gradients are added to `.grad`, and are right as a mean over the ranks.
    """
    covariance = gp.inducing_covariance(points())
    factor = psd_safe_cholesky(covariance.detach())
    with torch.no_grad():
        best = best_q(gp, factor, points(), data)
        coefficients, shrinkage, covariance_gradient = _in_kernel_basis(best, factor)
    del factor
    backward_where_needed([(covariance, covariance_gradient.sum_to_size(covariance.shape))])
    del covariance, covariance_gradient
    for batch in data.chunks():
        _backward_rows(gp.rows(points(), batch), coefficients, shrinkage, data.ranks.size / best.rows)
    prior = prior_loss(gp, data.population)
    backward_where_needed([(prior, torch.ones_like(prior))])
    return best.loss + prior.detach(), best.slack


def prior_loss(gp: SparseGP, population: float) -> Tensor:
    """Compute the priors' part of the loss a row. GPyTorch adds every prior to each model of a batch."""
    terms = [unchecked_log_prob(prior, closure(module)).sum() for _, module, prior, closure, _ in gp.mll.named_priors()]
    models = gp.q.batch_shape[: -1 if gp.multitask else None].numel()
    return -sum(terms, gp.q.variational_mean.new_zeros(())) * models / population


def _in_kernel_basis(best: Optimum, factor: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Unwhiten q(u), and compute the gradient for the inducing covariance.

    With k = K(u, x), q(f(x)) has the mean kᵀ`coefficients` and the prior's variance less kᵀ`shrinkage` k.
    """

    def unwhitened(matrix: Tensor) -> Tensor:
        half = torch.linalg.solve_triangular(factor.mT, matrix, upper=True)
        return torch.linalg.solve_triangular(factor, half, upper=False, left=False)

    coefficients = torch.linalg.solve_triangular(factor.mT, best.mean.unsqueeze(-1), upper=True)
    explained = torch.cholesky_inverse(best.reversed_root).flip(-1, -2).neg_()
    explained.diagonal(dim1=-1, dim2=-2).add_(1)  # I − B⁻¹
    excess = (best.reversed_root @ best.reversed_root.mT).flip(-1, -2).sub_(explained)
    excess.diagonal(dim1=-1, dim2=-2).sub_(1)  # B − 2I + B⁻¹
    explained = unwhitened(explained)
    excess = unwhitened(excess).addcmul_(coefficients, coefficients.mT)
    return coefficients, explained, excess.div_(2 * best.weight * best.rows)


def _backward_rows(part: Rows, coefficients: Tensor, shrinkage: Tensor, scale: float) -> None:
    with torch.no_grad():
        shrunk = shrinkage @ part.cross
        predicted = (coefficients.mT @ part.cross).squeeze(-2)
        explained = torch.linalg.vecdot(shrunk, part.cross, dim=-2)
        shrunk.addcmul_(coefficients, (part.residual - predicted).unsqueeze(-2))
        shrunk.mul_((-scale / part.noise).unsqueeze(-2))
    squared_error = (part.residual - predicted).square() + part.variance - explained
    loss = (squared_error / part.noise + part.noise.log()).sum() * (scale / 2)
    backward_where_needed([(loss, torch.ones_like(loss)), (part.cross, shrunk.sum_to_size(part.cross.shape))])
