"""Standing in for the `forward` of qLogEI and qLogNEI."""

import contextlib
import functools
import math
from collections.abc import Iterator
from typing import Any

import torch
from botorch.utils.safe_math import fatmax, log_fatplus, logmeanexp
from botorch.utils.transforms import match_batch_shape
from torch import Tensor

from safefit._gp.acquisition import closed_form
from safefit._gp.acquisition.posterior import DirectPosterior
from safefit._gp.acquisition.utility import log_mean_utility
from safefit._gp.upstream.monte_carlo import incumbents, log_improvement_temperatures, sampled_objectives
from safefit._gp.upstream.standins import standing_in

Temperatures = tuple[float, float]  # Of the soft clamp, and of the maximum.


@contextlib.contextmanager
def improving_directly(function: Any, parts: list[DirectPosterior] | None) -> Iterator[None]:
    """Stand in for the function's `forward`, if that is BoTorch's log improvement. Nothing stands in for it yet."""
    if (taus := log_improvement_temperatures(function)) is None:
        yield
        return
    part = parts[0] if parts and closed_form.qualifies(function, parts) else None
    with standing_in(function, "forward", functools.partial(_forward, function, part, taus)):
        yield


def _forward(function: Any, part: DirectPosterior | None, taus: Temperatures, X: Tensor) -> Tensor:
    if not isinstance(X, Tensor) or X.dim() != 3:
        return type(function).forward(function, X)
    if function.X_pending is not None:
        X = torch.cat([X, match_batch_shape(function.X_pending, X)], -2)
    if part is not None and X.requires_grad and torch.is_grad_enabled() and X.shape[1:-1] == (1,):
        return closed_form.log_improvement(function, part, taus[0], X, functools.partial(_from_samples, function, taus))
    return _from_samples(function, taus, X)


def _from_samples(function: Any, taus: Temperatures, X: Tensor) -> Tensor:
    objectives = sampled_objectives(function, X)
    improvement = objectives - incumbents(function, objectives)
    if improvement.dim() == 3 and improvement.numel():
        values = _LogImprovement.apply(improvement, taus)
        if math.isfinite(values.detach().sum()):
            return values
    return _as_botorch(improvement, *taus)


def _as_botorch(improvement: Tensor, tau_relu: float, tau_max: float) -> Tensor:
    return logmeanexp(fatmax(log_fatplus(improvement, tau=tau_relu), dim=-1, tau=tau_max), dim=0)


class _LogImprovement(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, improvement: Tensor, taus: Temperatures) -> Tensor:
        values, slope = log_mean_utility(improvement, *taus, with_slope=ctx.needs_input_grad[0])
        ctx.taus = taus
        ctx.save_for_backward(improvement, slope)
        return values

    @staticmethod
    def backward(ctx: Any, *weights: Tensor) -> tuple[Tensor, None]:
        improvement, slope = ctx.saved_tensors
        if torch.is_grad_enabled():  # A second derivative is to follow.
            values = _as_botorch(improvement, *ctx.taus)
            return torch.autograd.grad(values, improvement, weights[0], create_graph=True)[0], None
        return slope * weights[0].unsqueeze(-1), None
