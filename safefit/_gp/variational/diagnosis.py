"""Telling the user when a variational GP has learned nothing from its data."""

from typing import Any

import torch
from gpytorch.distributions import MultitaskMultivariateNormal, MultivariateNormal
from gpytorch.likelihoods import LaplaceLikelihood, StudentTLikelihood, _GaussianLikelihoodBase
from gpytorch.models.deep_gps import DeepGP
from gpytorch.variational import NNVariationalStrategy
from linear_operator.operators import DiagLinearOperator
from torch import Tensor

from safefit._gp.batches import Batch
from safefit._gp.models import device_of
from safefit._gp.shapes import aligned_targets
from safefit._gp.variational.objective import VariationalObjective
from safefit._memory.backoff import is_out_of_memory
from safefit._memory.errors import warn
from safefit._tensors.accelerator import preserved_random_state
from safefit._tensors.probing import scratch_copy

# The targets of these are the latent function plus noise, so the two are in the same units.
ADDITIVE_NOISE = (_GaussianLikelihoodBase, StudentTLikelihood, LaplaceLikelihood)
_ROWS, _PART_ROWS = 4096, 1024
# In nats a row. The rows are those of the fit, so up to `_OVERFIT` more is asked of a model that is far from its prior.
_LEAST_GAIN, _OVERFIT = 0.002, 0.03


def warn_if_constant(objective: VariationalObjective, sample: Batch) -> None:
    """Warn if the model predicts `sample`, or one of its outputs, no better than a constant does."""
    if any(isinstance(module, NNVariationalStrategy) for module in objective.mll.modules()):
        return
    gains = objective.guarded(lambda: _gains_if_known(objective, sample.take(slice(0, _ROWS))))
    flat = [index for index, gain in enumerate(gains) if gain < _LEAST_GAIN]
    if flat:
        which = f" for output {', '.join(map(str, flat))}" if len(gains) > 1 else ""
        warn(
            f"The fit ended no better than a constant{which}. The inputs may say nothing about the targets. Otherwise "
            "standardise both, use more inducing points, or check the values that you set or froze."
        )


def _gains_if_known(objective: VariationalObjective, sample: Batch) -> list[float]:
    try:
        with torch.no_grad(), preserved_random_state(device_of(objective.mll), seed=0):
            return _gains(objective, sample).flatten().tolist()
    except Exception as error:  # A finished fit is not to be lost over a model that needs more to predict.
        if is_out_of_memory(error):
            raise
        return []


def _gains(objective: VariationalObjective, sample: Batch) -> Tensor:
    """For each output, how much better than a constant it is predicted, in nats a row."""
    mll, module = (each.eval() for each in scratch_copy((objective.mll, objective.module)))
    parts = list(objective.parts_of(sample, _PART_ROWS))
    means, variances, targets = [], [], []
    for part in parts:
        output = module(*part.inputs)
        axis = -len(output.event_shape)
        means.append(output.mean)
        targets.append(aligned_targets(part.targets, output, mll.likelihood))
        variances += [] if isinstance(mll.likelihood, ADDITIVE_NOISE) else [output.variance]
        del output
    mean = torch.cat(means, axis)
    if isinstance(mll.likelihood, ADDITIVE_NOISE):
        mean = mean.mean(0) if isinstance(mll.model, DeepGP) else mean
        power = 2 if isinstance(mll.likelihood, _GaussianLikelihoodBase) else 1
        gains = _gain_in_error(mean, torch.cat(targets, axis).to(mean.dtype), axis, power)
    else:
        level = mean.mean(axis, keepdim=True)
        spread = (torch.cat(variances, axis) + (mean - level).square()).mean(axis, keepdim=True)
        gains = mean.new_zeros(())
        for part, *own, observed in zip(parts, means, variances, targets, strict=True):
            constant = level.expand_as(own[0]), spread.expand_as(own[0])
            better, worse = (_log_density(mll.likelihood, *each, axis, observed, part) for each in (own, constant))
            gains += (better - worse).mean() * part.rows / sample.rows
    divergence = mll.model.variational_strategy.kl_divergence().sum() / (mll.num_data * gains.numel())
    return gains - divergence.clamp(0, _OVERFIT)


def _gain_in_error(mean: Tensor, targets: Tensor, axis: int, power: int) -> Tensor:
    """With noise at its best scale: Gaussian for `power` 2, and Laplace for 1. Constant targets give infinity."""
    level = targets.nanmean(axis, keepdim=True) if power == 2 else targets.nanmedian(axis, keepdim=True).values
    own, constant = ((targets - guess).abs().pow(power).nanmean(axis) for guess in (mean, level))
    varies = (targets - targets.nanmedian(axis, keepdim=True).values).abs().nansum(axis) > 0
    return torch.where(varies, (constant / own).log() / power, torch.inf)


def _log_density(likelihood: Any, mean: Tensor, variance: Tensor, axis: int, targets: Tensor, part: Batch) -> Tensor:
    kind = MultitaskMultivariateNormal if axis == -2 else MultivariateNormal
    with preserved_random_state(mean.device, seed=0):  # Equal draws cancel in the comparison.
        latent = kind(mean, DiagLinearOperator(variance.flatten(axis)))
        return likelihood.log_marginal(targets, latent, *part.arguments, **part.keywords)
