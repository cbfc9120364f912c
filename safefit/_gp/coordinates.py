"""Coordinates in which one step size suits every hyperparameter.

A noise of 1e-4 and a lengthscale of 100 need steps in proportion to themselves, and inducing points need steps in
proportion to the spread of the data.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from gpytorch import Module as GPyTorchModule
from gpytorch.means import Mean
from gpytorch.variational import _VariationalDistribution
from torch import Tensor
from torch.nn.functional import softplus

from safefit._tensors.minimize import Bounds

_VARIATIONAL_SCALE = 0.3
_NETWORK_SCALE = 0.1


class Chart(NamedTuple):
    """An increasing, elementwise map between a parameter and the coordinate that is optimised."""

    to_free: Callable[[Tensor], Tensor]
    to_raw: Callable[[Tensor], Tensor]
    logarithmic: bool = False


class Coordinates:
    """Free tensors that stand for the named parameters of `mll`.

    Args:
        target_spread: The scale of the targets, and so of the mean.
        inducing_scale: How far a unit step moves an inducing point, as a share of their spread.
    """

    def __init__(
        self, mll: Any, parameters: dict[str, Tensor], target_spread: float = 1.0, inducing_scale: float = 0.2
    ) -> None:
        owners = {
            id(p): (module, name) for module in mll.modules() for name, p in module.named_parameters(recurse=False)
        }
        self.parameters = parameters
        self.charts = {}
        for name, parameter in parameters.items():
            module, own_name = owners.get(id(parameter), (None, name))
            self.charts[name] = _chart_for(parameter, module, own_name, target_spread, inducing_scale)
        self.free = {name: torch.empty_like(parameter, requires_grad=False) for name, parameter in parameters.items()}
        self.read_values()

    def free_bounds(self, bounds: Bounds) -> Bounds:
        def mapped(name: str, bound: Tensor | float | None) -> Tensor | None:
            like = self.parameters[name]
            return None if bound is None else self.charts[name].to_free(torch.as_tensor(bound).to(like))

        return {
            name: (mapped(name, bounds[name][0]), mapped(name, bounds[name][1])) for name in self.free if name in bounds
        }

    @torch.no_grad()
    def read_values(self) -> None:
        for name, parameter in self.parameters.items():
            self.free[name].copy_(self.charts[name].to_free(parameter))

    @torch.no_grad()
    def write_values(self) -> None:
        for name, parameter in self.parameters.items():
            parameter.copy_(self.charts[name].to_raw(self.free[name]))

    @torch.enable_grad()
    def read_gradients(self) -> None:
        """Carry the parameters' gradients over to the free tensors."""
        for name, parameter in self.parameters.items():
            free = self.free[name].detach().requires_grad_()
            self.free[name].grad = (
                None
                if parameter.grad is None
                else torch.autograd.grad(self.charts[name].to_raw(free), free, parameter.grad)[0]
            )


def _chart_for(parameter: Tensor, module: Any, name: str, target_spread: float, inducing_scale: float) -> Chart:
    if not isinstance(module, GPyTorchModule):
        return _linear(_NETWORK_SCALE)
    if isinstance(module, _VariationalDistribution):
        return _linear(_VARIATIONAL_SCALE)
    if name == "inducing_points" and parameter.dim() > 1 and parameter.size(-2) > 1:
        spread = parameter.detach().std(dim=-2, keepdim=True)
        return _linear(inducing_scale * torch.where(spread > 0, spread, 1.0))
    constraint = module.constraint_for_parameter_name(name)
    if constraint is not None and not constraint.enforced and bool((constraint.lower_bound > 0).all()):
        floor = constraint.lower_bound.to(parameter)
        return Chart(lambda raw: torch.maximum(raw, floor).log(), torch.exp, logarithmic=True)
    if constraint is not None and constraint.enforced and _is_softplus(constraint):
        return Chart(_log_softplus, _inverse_log_softplus, logarithmic=True)
    return _linear(target_spread if isinstance(module, Mean) and constraint is None else 1.0)


def _linear(scale: Tensor | float) -> Chart:
    return Chart(lambda raw: raw / scale, lambda free: free * scale)


def _is_softplus(constraint: Any) -> bool:
    at_zero = constraint.transform(torch.zeros_like(constraint.lower_bound)) - constraint.lower_bound
    return bool(constraint.upper_bound.isinf().all() and ((at_zero - math.log(2)).abs() < 1e-3).all())


# Below this, log(softplus(x)) is x to rounding, and the formulas would underflow.
_LINEAR_BELOW = -30.0


def _log_softplus(raw: Tensor) -> Tensor:
    return torch.where(raw < _LINEAR_BELOW, raw, softplus(raw).log())


def _inverse_log_softplus(free: Tensor) -> Tensor:
    value = free.clamp_min(_LINEAR_BELOW).exp()
    return torch.where(free < _LINEAR_BELOW, free, value + torch.log(-torch.expm1(-value)))
