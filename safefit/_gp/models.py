"""Questions about a GP, answered without importing BoTorch."""

from typing import Any

import torch
from gpytorch import likelihoods
from gpytorch.likelihoods.noise_models import FixedGaussianNoise, HeteroskedasticNoise
from gpytorch.mlls import ExactMarginalLogLikelihood, MarginalLogLikelihood, SumMarginalLogLikelihood
from gpytorch.mlls._approximate_mll import _ApproximateMarginalLogLikelihood
from gpytorch.models import ExactGP, IndependentModelList
from torch import Tensor

from safefit._tensors.accelerator import computing_device


def require_mll(mll: object) -> None:
    if not isinstance(mll, MarginalLogLikelihood):
        raise TypeError(
            f"Expected a marginal log likelihood, not a {type(mll).__name__}. Wrap the model first, as in "
            "ExactMarginalLogLikelihood(model.likelihood, model) or VariationalELBO(likelihood, model, num_data)."
        )


def is_botorch(model: object) -> bool:
    return any(kind.__module__.startswith("botorch.") for kind in type(model).__mro__)


def is_variational(mll: object) -> bool:
    return isinstance(mll, _ApproximateMarginalLogLikelihood)


def parts_of(mll: Any) -> list[Any]:
    """The MLLs that a list of models sums, or else `mll` alone."""
    return list(getattr(mll, "mlls", [mll]))


def whole_of(mll: Any, *wrappers: torch.nn.Module | None) -> torch.nn.Module:
    """One module that holds all the parameters and buffers of a fit. Checkpoints store them under its names."""
    named = {f"owner{index or ''}": wrapper for index, wrapper in enumerate(wrappers) if wrapper is not None}
    return torch.nn.ModuleDict({"mll": mll} | named)


def parameters_of(mll: Any, *wrappers: torch.nn.Module | None) -> dict[str, Tensor]:
    """The MLL's parameters, and then those that only a wrapper has, under the wrapper's names for them."""
    named: dict[str, Tensor] = dict(mll.named_parameters())
    for wrapper in filter(None, wrappers):
        known = set(map(id, named.values()))
        named |= {"wrapper." * (n in named) + n: p for n, p in wrapper.named_parameters() if id(p) not in known}
    return named


def trainable(mll: Any, *wrappers: torch.nn.Module | None) -> dict[str, Tensor]:
    return {name: parameter for name, parameter in parameters_of(mll, *wrappers).items() if parameter.requires_grad}


def bounds_of(mll: Any) -> dict[str, tuple[Tensor, Tensor]]:
    """The constraints that have no transform, BoTorch's defaults among them. An optimiser must enforce them."""
    return {
        name: (constraint.lower_bound.to(parameter), constraint.upper_bound.to(parameter))
        for name, parameter, constraint in mll.named_parameters_and_constraints()
        if constraint is not None and not constraint.enforced
    }


def device_of(module: Any) -> torch.device:
    return computing_device(module.parameters())


def dtype_of(module: Any) -> torch.dtype:
    """The precision that the GP computes in. GPyTorch lets float32 parameters meet float64 data."""
    held = [*module.parameters(), *training_tensors(getattr(module, "model", module))]
    dtypes = {tensor.dtype for tensor in held if tensor.is_floating_point()}
    return max(dtypes, key=lambda dtype: dtype.itemsize, default=torch.get_default_dtype())


def training_tensors(model: Any) -> list[Tensor]:
    """The inputs and then the targets that the model itself holds, if any."""
    held = [*(getattr(model, "train_inputs", None) or ()), getattr(model, "train_targets", None)]
    return [tensor for tensor in held if isinstance(tensor, Tensor)]


def mll_for(model: Any) -> Any:
    """`model` if it is an MLL, or the usual one for an exact GP or a list of them."""
    if isinstance(model, IndependentModelList):
        return SumMarginalLogLikelihood(model.likelihood, model)
    return ExactMarginalLogLikelihood(model.likelihood, model) if isinstance(model, ExactGP) else model


def likelihood_arguments(model: Any) -> tuple[Tensor, ...]:
    """What an exact GP's MLL is given after the targets."""
    if hasattr(model, "transform_inputs"):
        return tuple(model.transform_inputs(X=inputs) for inputs in model.train_inputs)
    # A plain model's own added loss terms may take no arguments, so the inputs go only where they are needed.
    if isinstance(model.likelihood, getattr(likelihoods, "HadamardGaussianLikelihood", ())):  # New after 1.14.
        return (model.train_inputs[-1],)
    noise_is_a_model = isinstance(getattr(model.likelihood, "noise_covar", None), HeteroskedasticNoise)
    return tuple(model.train_inputs) if noise_is_a_model else ()


def stored_noise(likelihood: Any) -> Tensor | None:
    """The likelihood's fixed noise for each row, if it has that."""
    noise = getattr(likelihood, "noise_covar", None)
    return noise.noise if isinstance(noise, FixedGaussianNoise) else None
