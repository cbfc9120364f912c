"""Telling the values that a library gave a model from those that its user chose, and replacing the former."""

from collections.abc import Iterable

import torch
from gpytorch import Module
from gpytorch.mlls import MarginalLogLikelihood
from torch import Tensor
from torch.distributions import Gamma, LogNormal

from safefit._gp.upstream.private import own_priors


class Defaults:
    """Those of `parameters` that still have the values which they were constructed with."""

    def __init__(self, mll: MarginalLogLikelihood, parameters: Iterable[Tensor]) -> None:
        self._trained = {id(parameter) for parameter in parameters}
        self._ids = {
            id(parameter)
            for module in mll.modules()
            if hasattr(module, "constraint_for_parameter_name")
            for name, parameter in module.named_parameters(recurse=False)
            if self.trains(parameter) and _is_default(module, name)
        }

    def trains(self, parameter: Tensor | None) -> bool:
        return id(parameter) in self._trained

    def has(self, module: object, name: str) -> bool:
        """Tell whether a parameter of `module` is trained, and still has its default value."""
        return id(getattr(module, name, None)) in self._ids

    def drew(self, parameter: Tensor | None) -> bool:
        """Tell whether a parameter looks like its first draw from N(0, 1). People choose round numbers."""
        if parameter is None or not self.trains(parameter):
            return False
        values = parameter.detach().cpu().double()
        is_round = (values - values.round(decimals=3)).abs() < 1e-6
        distinct = len(values.unique()) == values.numel()
        return distinct and float(is_round.double().mean()) < 0.3 and 0.001 < float(values.abs().max()) < 6

    def replace(self, module: Module, name: str, value: Tensor) -> None:
        """Give a default the nearest value that its constraint allows, unless a prior rules that out."""
        if not self.has(module, name):
            return
        raw, constraint = getattr(module, name), module.constraint_for_parameter_name(name)
        before, value = raw.clone(), value.to(raw)
        if constraint is not None:
            low, high = constraint.lower_bound.to(raw), constraint.upper_bound.to(raw)
            margin = torch.minimum(0.01 * (high - low), 0.1 * torch.minimum(low.abs(), high.abs()))
            value = constraint.inverse_transform(value.clamp(low + margin, high - margin))
        raw.copy_(value)
        if not bool(raw.isfinite().all() & log_prior(module).isfinite()):
            raw.copy_(before)

    def lower_floor(self, module: Module, name: str, usual: float, factor: float) -> bool:
        """Scale a default's lower bound, if that is the `usual` one, which was meant for data of unit scale."""
        constraint = module.constraint_for_parameter_name(name) if self.has(module, name) else None
        if constraint is None or not bool(constraint.upper_bound.isinf().all()):
            return False
        if is_usual := bool(((constraint.lower_bound / usual - 1).abs() < 1e-5).all()):
            constraint.lower_bound.mul_(factor)
        return is_usual


def log_prior(module: Module) -> Tensor:
    """Compute the log density of the priors in `module`, on the CPU."""
    try:
        terms = [float(prior.log_prob(value(owner)).sum()) for _, owner, prior, value, _ in module.named_priors()]
    except ValueError:  # The value is outside a prior's support.
        terms = [-torch.inf]
    return torch.tensor(sum(terms), dtype=torch.float64, device="cpu")


def pooled(values: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Bring `values` to the batch `shape` of a parameter, averaging over the members that share an entry of it."""
    values = values.expand(torch.broadcast_shapes(values.shape, shape))
    return values.sum_to_size(shape) * (torch.Size(shape).numel() / values.numel())


def _is_default(module: Module, name: str) -> bool:
    """Tell whether a parameter is as it was constructed.

    GPyTorch starts raw values at zero, and BoTorch starts values at the modes of their priors.
    """
    raw, constraint = getattr(module, name), module.constraint_for_parameter_name(name)
    if constraint is None or constraint.initial_value is None:
        return not bool(raw.any())
    if constraint.enforced or not torch.allclose(raw, constraint.initial_value.to(raw), rtol=1e-5):
        return False
    modes = (prior.mode for prior in own_priors(module) if isinstance(prior, LogNormal | Gamma))
    return any(mode.numel() == 1 and torch.allclose(raw, mode.to(raw), rtol=1e-5) for mode in modes)
