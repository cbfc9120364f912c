"""A Monte Carlo acquisition function's samples, from direct posteriors and its own base samples.

A noisy function's are joint with its samples at a baseline. BoTorch keeps the Cholesky factor of the baseline's
covariance and extends it by the new points (Daulton, Balandat and Bakshy 2021), but to find the new rows it computes
the posterior of baseline and new points for every t-batch. This computes the new rows alone.
"""

import contextlib
import functools
import math
from collections.abc import Iterator
from typing import Any

import torch
from botorch.acquisition.objective import ScalarizedPosteriorTransform
from linear_operator.utils.cholesky import psd_safe_cholesky
from linear_operator.utils.errors import NanError
from torch import Tensor
from torch.nn import Module

from safefit._gp.acquisition.inverse import gram
from safefit._gp.acquisition.posterior import DirectPosterior, Moments
from safefit._gp.upstream import monte_carlo
from safefit._gp.upstream.single_task import members_of
from safefit._gp.upstream.standins import standing_in


def direct_parts(function: Any, posteriors: dict[Module, DirectPosterior]) -> list[DirectPosterior] | None:
    """List the posteriors that make up the function's, if all are direct and it is a linear function of them."""
    model, transform = getattr(function, "model", None), getattr(function, "posterior_transform", None)
    members = members_of(model) if isinstance(model, Module) else []
    parts = [posteriors[member] for member in members if member in posteriors]
    is_linear = transform is None or type(transform) is ScalarizedPosteriorTransform
    is_whole = parts and len(parts) == len(members) and all(part.has_pointwise_inputs for part in parts)
    return parts if is_linear and is_whole else None


@contextlib.contextmanager
def sampling_directly(function: Any, parts: list[DirectPosterior] | None) -> Iterator[None]:
    """Stand in for the function's own sampling, if that is BoTorch's."""
    name = monte_carlo.sampling_method(function)
    if name is None or parts is None:
        yield
        return
    with standing_in(function, name, functools.partial(monte_carlo.sample_by, _samples, name, function, parts)):
        yield


def _samples(function: Any, parts: list[DirectPosterior], X: Tensor) -> Tensor | None:
    """Sample at `b × q × d` points, as `s × b × q × t`. None leaves an unusual case to BoTorch.

    Raises:
        NanError, NotPSDError: If a covariance cannot be factorised.
    """
    baseline, transform = monte_carlo.baseline_of(function), getattr(function, "posterior_transform", None)
    if X.dim() != 3 or not monte_carlo.is_usual_baseline(baseline, X):
        return None
    inputs = [x for part in parts if (x := part.inputs(X)) is not None and x.shape[:-1] == X.shape[:-1]]
    outputs, (batches, q, _) = sum(part.outputs for part in parts), X.shape
    if len(inputs) < len(parts) or (transform is not None and transform.weights.shape != (outputs,)):
        return None
    outputs = outputs if transform is None else 1
    if (base := monte_carlo.base_samples(function, outputs, q, X)) is None:
        return None
    each = [part.moments(x, baseline) for part, x in zip(parts, inputs, strict=True)]
    moments = each[0] if len(each) == 1 else Moments(*map(torch.cat, zip(*each, strict=True)))
    mean, covariance, with_baseline = moments if transform is None else _scalarized(moments, transform)

    if baseline is None:
        weights = _root(covariance, None)
    else:
        root = monte_carlo.baseline_root(function)
        left = torch.linalg.solve_triangular(root.mT, with_baseline, upper=True, left=False)
        weights = torch.cat([left, _root(covariance - gram(left, q), monte_carlo.MAX_TRIES)], -1)
    if not math.isfinite(weights.detach().sum() + mean.detach().sum()):
        raise NanError("The samples are not finite.")
    samples = torch.baddbmm(mean.view(outputs, 1, -1), base, weights.mT)
    return samples.permute(1, 2, 0).reshape(-1, batches, q, outputs).contiguous()


def _root(covariance: Tensor, max_tries: int | None) -> Tensor:
    """Factorise each block, and give the rows of all the factors."""
    if covariance.size(-1) == 1 and (max_tries is None or bool(covariance.detach().min() > 0)):
        return covariance.sqrt().flatten(1, 2)  # With no baseline, GPyTorch adds no jitter to a single variance.
    return psd_safe_cholesky(covariance, max_tries=max_tries).flatten(1, 2)


def _scalarized(moments: Moments, transform: ScalarizedPosteriorTransform) -> Moments:
    """Combine independent outputs into one."""

    def combined(weights: Tensor, values: Tensor) -> Tensor:
        return (weights.to(values).view(-1, *[1] * (values.dim() - 1)) * values).sum(0, keepdim=True)

    weights: Any = transform.weights
    mean, squares = combined(weights, moments.mean) + transform.offset, weights.square()
    return Moments(mean, combined(squares, moments.covariance), combined(squares, moments.with_baseline))
