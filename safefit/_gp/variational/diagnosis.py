"""Telling the user when a variational GP has learned nothing from its data, or cannot represent it."""

import torch
from gpytorch.likelihoods import LaplaceLikelihood, Likelihood, StudentTLikelihood
from gpytorch.mlls import MarginalLogLikelihood
from gpytorch.models import ApproximateGP
from gpytorch.models.deep_gps import DeepGP
from gpytorch.variational import LMCVariationalStrategy
from torch import Tensor

from safefit._core.backoff import is_out_of_memory
from safefit._core.errors import warn
from safefit._gp.loaders.batches import Batch
from safefit._gp.loaders.targets import aligned_targets
from safefit._gp.upstream.caches import scratch_copy
from safefit._gp.upstream.models import device_of
from safefit._gp.upstream.private import GaussianLikelihoodBase
from safefit._gp.variational.latents import (
    independent_normal,
    inducing_strategy,
    on_host,
    prior_variance,
    spread_of,
    target_rows,
)
from safefit._gp.variational.objective import VariationalObjective
from safefit._torch.accelerator import preserved_random_state

# The targets of these are the latent function plus noise, so the two are in the same units.
ADDITIVE_NOISE = (GaussianLikelihoodBase, StudentTLikelihood, LaplaceLikelihood)
_ROWS, _PART_ROWS = 4096, 1024
_LEAST_GAIN = 0.002  # In nats a row.
_COARSEST = 0.02  # Of a column's standard deviation.
_OUT_OF_REACH = 400
_SCALES = ("raw_outputscale", "raw_variance", "lmc_coefficients", "weight", "weights")
_GENERAL_ADVICE = (
    "The inputs may say nothing about the targets. Otherwise standardise both, use more inducing points, or check the "
    "values that you set or froze."
)


def warn_if_constant(objective: VariationalObjective, sample: Batch) -> None:
    """Warn if the model predicts `sample`, or one of its outputs, no better than a constant does."""
    if sample.rows < 2 or objective.has_neighbours:
        return
    gains = objective.with_backoff(lambda: _gains_if_known(objective, sample.take(slice(0, _ROWS))))
    flat = [index for index, gain in enumerate(gains) if gain < _LEAST_GAIN]
    which = f" for output {', '.join(map(str, flat))}" if len(gains) > 1 else ""
    cause = _signal_out_of_reach(objective.mll, sample) or _means_out_of_reach(objective, sample)
    if flat:
        warn(f"The fit ended no better than a constant{which}. {cause or _GENERAL_ADVICE}")
    elif cause:
        warn(cause)


def warn_if_rounded(sample: Batch) -> None:
    """Warn if an offset leaves a column too few of its dtype's digits, as it does to timestamps in float32."""
    x, y = sample.inputs[0], sample.targets
    columns = {f"input column {index}": column for index, column in enumerate(x.unbind(-1))}
    by_output = y.unbind(-1) if y.dim() == 2 and len(y) == sample.rows else [y]
    columns |= {"the targets" if len(by_output) == 1 else f"target {at}": each for at, each in enumerate(by_output)}
    for label, column in columns.items():
        if not column.is_floating_point() or sample.rows < 2:
            continue
        values = on_host(column)
        size, spread = float(values.abs().max()), float(values.std())
        gap = size * torch.finfo(column.dtype).eps
        # Below a gap of 1, a column of one value is taken to be a constant.
        if gap > _COARSEST * spread and (gap >= 1 or spread > 1e-12 * size):
            name = str(column.dtype).removeprefix("torch.")
            warn(
                f"{name} cannot resolve {label}: its values are near {size:.3g}, where neighbouring numbers are about "
                f"{gap:.1g} apart, and vary by only {spread:.2g}. Subtract an offset before converting to {name}."
            )


def _signal_out_of_reach(mll: MarginalLogLikelihood, sample: Batch) -> str | None:
    """Say what to do if the kernel has no variance to fit, and the targets need a far larger one."""
    strategy = inducing_strategy(mll)
    can_scale = any(name.endswith(_SCALES) for name, _ in mll.named_parameters())
    if strategy is None or can_scale or not isinstance(mll.likelihood, GaussianLikelihoodBase):
        return None
    targets, prior = target_rows(mll, sample), prior_variance(strategy)
    if targets is None or prior is None or (variance := float(targets.var(-1).max())) < _OUT_OF_REACH * prior.max():
        return None
    return (
        f"The targets have a variance of {variance:.3g}, but the kernel's is fixed at {prior.max():.3g}. Standardise "
        "the targets (in BoTorch, with outcome_transform=Standardize), or wrap the kernel in a ScaleKernel."
    )


def _means_out_of_reach(objective: VariationalObjective, sample: Batch) -> str | None:
    """Say what to do if an LMC has to spend one of too few latents on the offsets of its tasks."""
    mll, lmc = objective.mll, getattr(objective.mll.model, "variational_strategy", None)
    if type(objective.module).__call__ is not ApproximateGP.__call__ or not isinstance(lmc, LMCVariationalStrategy):
        return None
    targets, spare = target_rows(mll, sample), lmc.num_tasks - lmc.num_latents
    if spare <= 0 or targets is None or targets.shape[:-1] != (lmc.num_tasks,):
        return None
    targets = targets / spread_of(targets).unsqueeze(-1)
    raw, centred = (torch.linalg.eigvalsh(m)[:spare].sum() for m in (targets @ targets.T / sample.rows, targets.cov()))
    if not isinstance(mll.likelihood, ADDITIVE_NOISE) or raw < 1.5 * centred + 0.02:
        return None
    return (
        f"An LMC mixes the means of its latents too, and {lmc.num_latents} cannot give both the means and the "
        f"variation of these {lmc.num_tasks} targets. Subtract each target's mean, or add a latent."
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
    """Measure how much better than a constant each output is predicted, in nats a row."""
    mll, module = scratch_copy((objective.mll, objective.module))
    mll.eval(), module.eval()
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
        power = 2 if isinstance(mll.likelihood, GaussianLikelihoodBase) else 1
        gains = _gain_in_error(mean, torch.cat(targets, axis).to(mean.dtype), axis, power)
    else:
        level = mean.mean(axis, keepdim=True)
        spread = (torch.cat(variances, axis) + (mean - level).square()).mean(axis, keepdim=True)
        gains = mean.new_zeros(())
        for part, own_mean, own_variance, observed in zip(parts, means, variances, targets, strict=True):
            own = _log_density(mll.likelihood, own_mean, own_variance, axis, observed, part)
            flat = level.expand_as(own_mean), spread.expand_as(own_mean)
            gains += (own - _log_density(mll.likelihood, *flat, axis, observed, part)).mean() * part.rows / sample.rows
    divergence = mll.model.variational_strategy.kl_divergence().sum() / (mll.num_data * gains.numel())
    # The rows are those of the fit. On them, a fit to pure noise gains about twice its KL term, which is small.
    return gains - (2.5 * divergence).clamp(0, min(0.15, max(0.03, 20 / mll.num_data)))


def _gain_in_error(mean: Tensor, targets: Tensor, axis: int, power: int) -> Tensor:
    """Compute the gain with the noise at its best scale.

    It is Gaussian for `power` 2, and Laplace for 1. Constant targets give infinity.
    """
    level = targets.nanmean(axis, keepdim=True) if power == 2 else targets.nanmedian(axis, keepdim=True).values
    own, constant = ((targets - guess).abs().pow(power).nanmean(axis) for guess in (mean, level))
    varies = (targets - targets.nanmedian(axis, keepdim=True).values).abs().nansum(axis) > 0
    return torch.where(varies, (constant / own).log() / power, torch.inf)


def _log_density(
    likelihood: Likelihood, mean: Tensor, variance: Tensor, axis: int, targets: Tensor, part: Batch
) -> Tensor:
    with preserved_random_state(mean.device, seed=0):  # Equal draws cancel in the comparison.
        latent = independent_normal(mean, variance, multitask=axis == -2)
        return likelihood.log_marginal(targets, latent, *part.arguments, **part.keywords)
