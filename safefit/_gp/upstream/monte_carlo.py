"""The private steps by which BoTorch's Monte Carlo acquisition functions sample, and reduce their samples."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from botorch.acquisition import (
    MCAcquisitionFunction,
    qLogExpectedImprovement,
    qLogNoisyExpectedImprovement,
    qNoisyExpectedImprovement,
)
from botorch.acquisition.cached_cholesky import CachedCholeskyMCSamplerMixin
from botorch.posteriors import GPyTorchPosterior
from botorch.sampling import IIDNormalSampler, SobolQMCNormalSampler
from botorch.utils.multi_objective.hypervolume import NoisyExpectedHypervolumeMixin
from botorch.utils.safe_math import fatmax, logmeanexp
from gpytorch.distributions import MultitaskMultivariateNormal, MultivariateNormal
from linear_operator.operators import DiagLinearOperator
from linear_operator.utils.errors import NanError, NotPSDError
from torch import Tensor

from safefit._gp.upstream.single_task import has_method_of

REDUCTIONS = "_q_reduction", "_sample_reduction"
MAX_TRIES = 6  # Of jitter, when the baseline's factor is extended.

_OBJECTIVES, _HYPERVOLUME = "_get_samples_and_objectives", "_compute_posterior_samples_and_concat_pending"
_NOISY_STEPS = "get_posterior_samples", "_get_f_X_samples", "_set_sampler"
_SAMPLING = (
    (qLogNoisyExpectedImprovement, _OBJECTIVES, _NOISY_STEPS),
    (qNoisyExpectedImprovement, _OBJECTIVES, _NOISY_STEPS),
    (NoisyExpectedHypervolumeMixin, _HYPERVOLUME, _NOISY_STEPS),
    (MCAcquisitionFunction, _OBJECTIVES, ("get_posterior_samples",)),
)
_IMPROVEMENT_STEPS = "forward", "_non_reduced_forward", "_sample_forward", "_apply_constraints", "compute_best_f"
_SAMPLERS = (SobolQMCNormalSampler, IIDNormalSampler)


def sampling_method(function: Any) -> str | None:
    """Name the method by which it samples, if all the steps of that are BoTorch's own."""
    for kind, name, steps in _SAMPLING:
        if isinstance(function, kind):
            is_noisy = steps is _NOISY_STEPS
            if is_noisy != isinstance(function, CachedCholeskyMCSamplerMixin) or (
                is_noisy and not getattr(function, "_cache_root", False)
            ):
                return None
            is_own = hasattr(kind, name) and all(has_method_of(kind, function, step) for step in (name, *steps))
            return name if is_own and has_usual_sampler(function) else None
    return None


def has_usual_sampler(function: Any) -> bool:
    sampler = getattr(function, "sampler", False)  # Some subclasses skip the constructor that sets it.
    is_normal = type(sampler) in _SAMPLERS and not hasattr(sampler, "batch_range_override")
    return (sampler is None or is_normal) and len(function.sample_shape) == 1


def baseline_of(function: Any) -> Tensor | None:
    is_noisy = isinstance(function, CachedCholeskyMCSamplerMixin)
    return function.X_baseline if is_noisy else None


def is_usual_baseline(baseline: Tensor | None, X: Tensor) -> bool:
    return baseline is None or (baseline.dim() == 2 and len(baseline) > 0 and baseline.dtype == X.dtype)


def sample_by(sample: Callable[..., Tensor | None], name: str, function: Any, parts: Any, X: Tensor) -> Any:
    """Do the job of the method `name`, with the samples of `sample(function, parts, X)` unless it gives none."""
    own = functools.partial(getattr(type(function), name), function)
    joint = _with_uncached_pending(function, X) if name == _HYPERVOLUME else X
    try:
        samples = None if joint is None else sample(function, parts, joint)
    except (NanError, NotPSDError):
        # BoTorch has ways out, and its own warnings. They take more memory than the chunk was sized for.
        samples, others = zip(*map(own, X.split(1)), strict=True)  # type: ignore[assignment]
        return torch.cat(samples, 1), torch.cat(others, int(name == _OBJECTIVES))  # type: ignore[arg-type]
    if samples is None:
        return own(X)
    return samples, joint if name == _HYPERVOLUME else function.objective(samples, X=X)


def _with_uncached_pending(function: Any, X: Tensor) -> Tensor | None:
    if (pending := function.X_pending) is None:
        return X
    if pending.dim() > 2:
        return None
    in_baseline = len(function.X_baseline) - len(function._X_baseline) if function.cache_pending else 0
    rest = pending[in_baseline:]
    return torch.cat([X, rest.expand(*X.shape[:-2], *rest.shape)], -2)


def baseline_root(function: Any) -> Tensor:
    """Fetch the Cholesky factors of the baseline's covariance, `t × m × m`."""
    return function._baseline_L.detach().reshape(-1, *function._baseline_L.shape[-2:])


def base_samples(function: Any, outputs: int, q: int, like: Tensor) -> Tensor | None:
    """Fetch the base samples of the baseline and q more points, `t × s × (m + q)`, or None if they are unusual.

    The sampler is brought up to date as BoTorch would.
    """
    baseline, tasks = baseline_of(function), (outputs,) * (outputs > 1)
    size = q if baseline is None else len(baseline) + q

    def current() -> Tensor | None:
        base = getattr(function.sampler, "base_samples", None)
        shape = (*function.sample_shape, 1, size, *tasks)
        return (
            base
            if base is not None and (base.shape, base.dtype, base.device) == (shape, like.dtype, like.device)
            else None
        )

    if baseline is None:
        if current() is None:
            function.get_posterior_samples(_posterior_of_shape(size, outputs, like))
    elif getattr(getattr(function, "_baseline_L", None), "shape", None) != (*tasks, size - q, size - q):
        return None
    elif function.q_in != q:
        function._set_sampler(q_in=q, posterior=_posterior_of_shape(size, outputs, like))
    return None if (base := current()) is None else base.view(-1, size, outputs).permute(2, 0, 1)


def _posterior_of_shape(points: int, outputs: int, like: Tensor) -> GPyTorchPosterior:
    mean, covariance = like.new_zeros(1, points, outputs), DiagLinearOperator(like.new_ones(1, points * outputs))
    if outputs == 1:
        return GPyTorchPosterior(MultivariateNormal(mean.squeeze(-1), covariance))
    return GPyTorchPosterior(MultitaskMultivariateNormal(mean, covariance, interleaved=False))


def has_constraints(function: Any) -> bool:
    return getattr(function, "_constraints", None) is not None


def log_improvement_temperatures(function: Any) -> tuple[float, float] | None:
    """Give τ of the soft clamp and of the maximum, if it is BoTorch's fat-tailed qLogEI or qLogNEI, unconstrained."""
    kinds = (qLogExpectedImprovement, qLogNoisyExpectedImprovement)
    if (kind := next((kind for kind in kinds if isinstance(function, kind)), None)) is None:
        return None
    if has_constraints(function) or getattr(function, "_fat", None) is not True:
        return None
    over_q, over_samples = (
        (getattr(each, "func", None), getattr(each, "keywords", {}))
        for each in (function._q_reduction, function._sample_reduction)
    )
    taus: Any = getattr(function, "tau_relu", None), over_q[1].get("tau")
    if not all(isinstance(tau, float) for tau in taus) or not all(
        has_method_of(kind, function, step) for step in _IMPROVEMENT_STEPS
    ):
        return None
    return (
        taus if (over_q, over_samples) == ((fatmax, {"tau": taus[1], "dim": -1}), (logmeanexp, {"dim": (0,)})) else None
    )


def sampled_objectives(function: Any, X: Tensor) -> Tensor:
    return function._get_samples_and_objectives(X)[1]


def incumbents(function: Any, like: Tensor) -> Tensor:
    """Give the values that a log improvement is over. They broadcast against sampled objectives `like` these."""
    is_noisy = isinstance(function, qLogNoisyExpectedImprovement)
    return (function.compute_best_f(like) if is_noisy else function.best_f).unsqueeze(-1).to(like)
