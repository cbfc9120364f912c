"""Coordinates in which one step size suits every hyperparameter.

A noise of 1e-4 and a lengthscale of 100 need steps in proportion to themselves, and inducing points need steps in
proportion to the spread of the data.
"""

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import NamedTuple

import torch
from gpytorch import Module as GPyTorchModule
from gpytorch.constraints import Interval
from gpytorch.means import ConstantMean, LinearMean, Mean
from gpytorch.mlls import MarginalLogLikelihood
from gpytorch.variational import UnwhitenedVariationalStrategy
from torch import Tensor
from torch.nn.functional import softplus

from safefit._gp.upstream.private import VariationalDistribution
from safefit._torch.minimize import Bounds

_VARIATIONAL_SCALE = 0.3
_NETWORK_SCALE = 0.1
_MIXING_SCALE = 0.5


class Chart(NamedTuple):
    """An increasing, elementwise map between a parameter and the coordinate that is optimised."""

    to_free: Callable[[Tensor], Tensor]
    to_raw: Callable[[Tensor], Tensor]
    logarithmic: bool = False


class Coordinates:
    """Free tensors that stand for the named parameters of `mll`.

    Args:
        target_spread: The scale of the targets or of each latent function, and so of the mean.
        inducing_scale: How far a unit step moves an inducing point, as a share of their spread.
    """

    def __init__(
        self,
        mll: MarginalLogLikelihood,
        parameters: dict[str, Tensor],
        target_spread: Tensor | float = 1.0,
        inducing_scale: float = 0.2,
    ) -> None:
        owners = {
            id(p): (module, name) for module in mll.modules() for name, p in module.named_parameters(recurse=False)
        }
        self.parameters = parameters
        self.charts: dict[str, Chart] = {}
        self.scales: dict[str, Tensor] = {}
        for name, parameter in parameters.items():
            module, own_name = owners.get(id(parameter), (None, name))
            if (chart := _logarithmic_chart(parameter, module, own_name)) is None:
                self.rescale(
                    {
                        name: _scale_of(
                            mll, parameter.detach(), module, own_name, torch.as_tensor(target_spread), inducing_scale
                        )
                    }
                )
            else:
                self.charts[name] = chart
        self.free = {name: torch.empty_like(parameter, requires_grad=False) for name, parameter in parameters.items()}
        self.read_values()

    def rescale(self, scales: Mapping[str, Tensor | float]) -> None:
        """Set how far a unit step moves these parameters. A resumed fit keeps the `scales` that it began with."""
        for name, scale in scales.items():
            like = self.parameters[name]
            self.scales[name] = torch.as_tensor(scale, dtype=like.dtype, device=like.device)
            self.charts[name] = Chart(partial(torch.div, other=self.scales[name]), self.scales[name].mul)

    def free_bounds(self, bounds: Bounds) -> Bounds:
        """Map bounds on the parameters to bounds on the free tensors."""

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


def _logarithmic_chart(parameter: Tensor, module: GPyTorchModule, name: str) -> Chart | None:
    constraint = module.constraint_for_parameter_name(name) if isinstance(module, GPyTorchModule) else None
    if constraint is not None and not constraint.enforced and bool((constraint.lower_bound > 0).all()):
        floor = constraint.lower_bound.to(parameter)
        return Chart(lambda raw: torch.maximum(raw, floor).log(), torch.exp, logarithmic=True)
    if constraint is not None and constraint.enforced and _is_softplus(constraint):
        return Chart(_log_softplus, _inverse_log_softplus, logarithmic=True)
    return None


def _scale_of(
    mll: MarginalLogLikelihood,
    parameter: Tensor,
    module: GPyTorchModule,
    name: str,
    target_spread: Tensor,
    inducing_scale: float,
) -> Tensor | float:
    """Choose how far a unit step moves a parameter that is not optimised as a logarithm."""
    if not isinstance(module, GPyTorchModule):
        return _NETWORK_SCALE
    if isinstance(module, VariationalDistribution):
        unwhitened = any(isinstance(part, UnwhitenedVariationalStrategy) for part in mll.modules())
        return _VARIATIONAL_SCALE * (float(target_spread.min()) if unwhitened else 1.0)
    if name == "inducing_points" and parameter.dim() > 1 and parameter.size(-2) > 1:
        spread = parameter.std(dim=-2, keepdim=True)
        return inducing_scale * torch.where(spread > 0, spread, 1.0)
    if name == "lmc_coefficients":
        return mixing_scale(parameter, module.latent_dim - 1) / _leverage(mll, parameter)
    if name == "task_noise_covar_factor":
        return _VARIATIONAL_SCALE * parameter.norm(dim=-1, keepdim=True).clamp_min(1e-30)
    if not isinstance(module, Mean) or module.constraint_for_parameter_name(name) is not None:
        return 1.0
    batch = target_spread.shape
    scale = target_spread if parameter.shape[: len(batch)] == batch else target_spread.min()
    scale = scale.reshape(scale.shape + (1,) * (parameter.dim() - scale.dim())).to(parameter)
    points = next((part.inducing_points for part in mll.modules() if hasattr(part, "inducing_points")), None)
    if isinstance(module, LinearMean) and name == "weights" and points is not None:
        size = points.detach().reshape(-1, points.size(-1)).abs().mean(0).unsqueeze(-1)
        return scale / torch.where(size > 0, size, 1.0) if len(size) == parameter.size(-2) else scale
    return scale


def mixing_scale(coefficients: Tensor, latent_dim: int) -> Tensor:
    """Choose how far a unit step moves the coefficients of an LMC: in proportion to their task."""
    size = coefficients.norm(dim=latent_dim, keepdim=True)
    return _MIXING_SCALE * torch.where(size > 0, size, 1.0)


def _leverage(mll: MarginalLogLikelihood, coefficients: Tensor) -> Tensor | float:
    """Compute how much further a coefficient moves its task because it also multiplies the latent's mean."""
    for module in mll.modules():
        if isinstance(module, ConstantMean) and module.raw_constant.shape in ((), coefficients.shape[:-1]):
            return (1 + module.constant.detach().square()).sqrt().unsqueeze(-1)
    return 1.0


def _is_softplus(constraint: Interval) -> bool:
    at_zero = constraint.transform(torch.zeros_like(constraint.lower_bound)) - constraint.lower_bound
    return bool(constraint.upper_bound.isinf().all() and ((at_zero - math.log(2)).abs() < 1e-3).all())


# Below this, log(softplus(x)) is x to rounding, and the formulas would underflow.
_LINEAR_BELOW = -30.0


def _log_softplus(raw: Tensor) -> Tensor:
    return torch.where(raw < _LINEAR_BELOW, raw, softplus(raw).log())


def _inverse_log_softplus(free: Tensor) -> Tensor:
    value = free.clamp_min(_LINEAR_BELOW).exp()
    return torch.where(free < _LINEAR_BELOW, free, value + torch.log(-torch.expm1(-value)))
