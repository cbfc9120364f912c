"""Choosing the lengthscales that a fit starts from.

A lengthscale that is far too short or too long has no gradient, and the fit settles on a constant. So candidates over
several octaves are compared, each at its best signal and noise, by the collapsed bound of Titsias (2009) for a
Gaussian regression on the targets. It serves as a guide for other likelihoods too.
"""

import math
from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch
from gpytorch import kernels
from gpytorch.mlls import MarginalLogLikelihood
from torch import Tensor

from safefit._gp.variational.defaults import Defaults, log_prior, pooled
from safefit._gp.variational.latents import joint_prior, on_host, spread_of
from safefit._torch.accelerator import widest_dtype

# Multiples of the typical distance between two rows.
_OCTAVES = (1.0, 2.0, 0.5, 0.25, 2**-3, 2**-4, 2**-5, 2**-6)
_SIGNALS = (0.03, 0.1, 0.3, 1.0, 3.0)
_JITTER = 1e-4
_SHARE_OF_THE_REST = 0.05
_BOTORCH_FLOOR = 2.5e-2
# In nats a row.
_WORTH_CHANGING = 0.003


class Score(NamedTuple):
    """A regression's loss a row, and its signal and noise as shares of the targets' variance, for each latent."""

    loss: Tensor
    signal: Tensor
    noise: Tensor

    @property
    def beats_constant(self) -> Tensor:
        return self.loss < -_WORTH_CHANGING


class Regression:
    """Scores the model's kernel, as it is now, on standardised `targets`. A constant has a loss of zero.

    Args:
        parts: Gives the inputs, in parts that fit in memory.
        signal: The share of the variance that the kernel has, if that cannot change.
    """

    def __init__(
        self,
        mll: MarginalLogLikelihood,
        parts: Callable[[], Iterable[Tensor]],
        targets: Tensor,
        signal: Tensor | None = None,
    ) -> None:
        self._mll, self._parts = mll, parts
        self.targets = (targets - targets.mean(-1, keepdim=True)) / spread_of(targets).unsqueeze(-1)
        signals = targets.new_tensor(_SIGNALS) if signal is None else signal.unsqueeze(-1)
        noises = torch.logspace(-3, 0, 25, dtype=torch.float64, device="cpu")
        self._grid = [each.flatten(-2) for each in torch.broadcast_tensors(signals.unsqueeze(-1), noises)]

    def score(self, points: Tensor) -> Score:
        model, count = self._mll.model, points.size(-2)
        covariance = model.forward(points).lazy_covariance_matrix.to_dense().to(widest_dtype(points.device))
        scale = covariance.diagonal(dim1=-1, dim2=-2).mean(-1)[..., None, None]
        covariance = covariance / scale
        covariance.diagonal(dim1=-1, dim2=-2).add_(_JITTER)
        factor, failed = torch.linalg.cholesky_ex(covariance)
        gram, projection, trace, done = factor.new_zeros(()), factor.new_zeros(()), factor.new_zeros(()), 0
        for x in self._parts():
            joint = joint_prior(model, points, x).lazy_covariance_matrix
            cross = joint[..., :count, count:].to_dense().to(factor.dtype)
            whitened = torch.linalg.solve_triangular(factor, cross, upper=False).div_(scale)
            gram = gram + whitened @ whitened.mT
            projection = projection + whitened @ self.targets[..., done : (done := done + x.size(-2)), None].to(
                whitened
            )
            trace = trace + joint[..., count:, count:].diagonal(dim1=-1, dim2=-2).sum(-1) / scale[..., 0, 0]
            del cross, whitened
        broken = (failed.cpu() > 0) | ~on_host(gram).isfinite().all(-1).all(-1)
        values, vectors = torch.linalg.eigh(torch.where(broken[..., None, None], 0.0, on_host(gram)))
        best = self._best(values.clamp_min(0), (vectors.mT @ on_host(projection)).squeeze(-1), on_host(trace), done)
        loss = best.loss - log_prior(model) / (self._mll.num_data * best.loss.numel())
        return best._replace(loss=torch.where(broken | loss.isnan(), math.inf, loss))

    def _best(self, values: Tensor, projection: Tensor, trace: Tensor, rows: int) -> Score:
        """Find the best signal and noise.

        In the eigenbasis of the whitened Gram matrix, the bound is cheap on a whole grid of signals by noises.
        """
        signal, noise = self._grid
        ratio = signal / noise
        growth = 1 + ratio.unsqueeze(-1) * values.unsqueeze(-2)
        explained = ratio * (growth.reciprocal() @ projection.square().unsqueeze(-1)).squeeze(-1)
        slack = ratio * (trace - values.sum(-1)).clamp_min(0).unsqueeze(-1)
        total = (rows - explained).clamp_min(0) / noise + growth.log().sum(-1) + slack
        loss, at = ((total / rows + noise.log() - 1) / 2).min(-1, keepdim=True)
        signal, noise = (grid.expand(total.shape).gather(-1, at).squeeze(-1) for grid in (signal, noise))
        return Score(loss.squeeze(-1), signal, noise)


class Lengthscale(NamedTuple):
    """A lengthscale or a period that still has its default. It is in the units of a kernel's inputs.

    Attributes:
        shares: Of each column, in what the columns explain of the targets one by one.
    """

    kernel: kernels.Kernel
    name: str
    spread: Tensor
    shares: Tensor

    def even(self, octave: float) -> Tensor:
        """Propose a value under which each column counts alike, and distances do not grow with their number."""
        return octave * self.spread * math.sqrt(self.spread.size(-1))

    def screened(self, octave: float) -> Tensor:
        """Propose a value under which columns count by their shares.

        The rest are kept just within reach of the gradient.
        """
        return self.spread * (self.shares / octave**2 + _SHARE_OF_THE_REST / self.spread.size(-1)).rsqrt()


def lengthscales_of(inputs: dict[kernels.Kernel, Tensor], targets: Tensor, defaults: Defaults) -> list[Lengthscale]:
    """List those that may be chosen, given each kernel's `inputs` for the rows of the standardised `targets`."""
    lengths: list[Lengthscale] = []
    for kernel, x in inputs.items():
        periodic = isinstance(kernel, kernels.PeriodicKernel | kernels.CosineKernel | kernels.keops.PeriodicKernel)
        name = "raw_period_length" if periodic else "raw_lengthscale"
        if not defaults.has(kernel, name) or "Categorical" in type(kernel).__name__:
            continue
        shape, x = getattr(kernel, name).shape, on_host(x)
        if shape[-1] == x.size(-1):
            spread, relevance = spread_of(x, -2), _relevance(x, targets)
        else:
            spread = x.std(-2, correction=0).norm(dim=-1, keepdim=True)
            spread, relevance = torch.where(spread > 0, spread, 1.0), torch.ones_like(spread)
        spread = pooled(spread.unsqueeze(-2).log(), shape).exp()
        relevance = pooled(relevance.unsqueeze(-2), shape) + 1e-9
        # Equal terms of a sum have equal gradients, and would never part.
        while any(type(other.kernel) is type(kernel) and torch.equal(other.spread, spread) for other in lengths):
            spread = 3 * spread
        if (narrowest := float(spread.min())) < 0.1:
            defaults.lower_floor(kernel, name, _BOTORCH_FLOOR, narrowest)
        lengths.append(Lengthscale(kernel, name, spread, relevance / relevance.sum(-1, keepdim=True)))
    return lengths


def choose_lengthscales(
    lengths: list[Lengthscale], defaults: Defaults, regression: Regression, points: Tensor
) -> Score:
    """Leave the best candidate in the model: for each latent function its own, if they share no kernel."""
    candidates = [[length.even(octave) for length in lengths] for octave in _OCTAVES]
    if any(bool((length.shares != length.shares[..., :1]).any()) for length in lengths):
        candidates += [[length.screened(octave) for length in lengths] for octave in _OCTAVES]
    scores = []
    for values in candidates if lengths else [[]]:
        for length, value in zip(lengths, values, strict=True):
            defaults.replace(length.kernel, length.name, value)
        scores.append(regression.score(points))
    table = Score(*map(torch.stack, zip(*scores, strict=True)))
    losses = table.loss.clamp_max(-_WORTH_CHANGING)  # Among candidates that learn nothing, the first is taken.
    if not all(length.spread.shape[:-2] == losses.shape[1:] for length in lengths):
        losses = losses.reshape(len(losses), -1).mean(-1)
    best = losses.argmin(0)
    for length, tried in zip(lengths, zip(*candidates, strict=True), strict=True):
        chosen = torch.stack(tried).gather(0, best[None, ..., None, None].expand(1, *length.spread.shape))
        defaults.replace(length.kernel, length.name, chosen[0])
    return Score(*(column.gather(0, best.expand(1, *column.shape[1:]))[0] for column in table))


def _relevance(x: Tensor, targets: Tensor) -> Tensor:
    """Estimate the share of the targets' variance that each column explains: its correlation ratio, less chance's."""
    rows = x.size(-2)
    shares = [targets.new_zeros(x.size(-1))]
    # Coarse bins see a weak trend through the noise, and fine ones see a fast wave.
    for bins in (bins for bins in (4, 16, 64) if rows >= 8 * bins):
        columns = []
        for column in x.unbind(-1):
            values, order = torch.broadcast_tensors(targets, column.argsort(stable=True))
            means = values.gather(-1, order)[..., : rows - rows % bins].unflatten(-1, (bins, -1)).mean(-1)
            columns.append(means.square().mean(-1) - (bins + 3 * math.sqrt(2 * bins)) / rows)
        shares.append(torch.stack(columns, -1))
    return torch.stack(torch.broadcast_tensors(*shares)).amax(0)
