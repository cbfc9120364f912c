"""Questions about a GP, answered without importing BoTorch."""

import sys
from typing import Any

import torch
from gpytorch import likelihoods
from gpytorch.likelihoods.noise_models import FixedGaussianNoise, HeteroskedasticNoise
from gpytorch.mlls import ExactMarginalLogLikelihood, MarginalLogLikelihood, SumMarginalLogLikelihood
from gpytorch.mlls._approximate_mll import _ApproximateMarginalLogLikelihood
from gpytorch.models import ExactGP, IndependentModelList
from torch import Tensor

from safefit._tensors.accelerator import computing_device
from safefit._tensors.caches import instances_of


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


def owner_of(mll: Any) -> Any:
    """The BoTorch model that wraps a variational `mll.model` and holds its transforms, or None.

    The inner GP does not refer to its wrapper, so only the garbage collector knows it.
    """
    home = sys.modules.get("botorch.models.approximate_gp")
    if home is None or not is_variational(mll):
        return None
    wrappers = instances_of(home.ApproximateGPyTorchModel)
    owners = [wrapper for wrapper in wrappers if vars(wrapper).get("_modules", {}).get("model") is mll.model]
    return max(owners, key=lambda owner: owner.likelihood is mll.likelihood, default=None)


def whole_of(mll: Any, owner: Any) -> torch.nn.Module:
    """One module that holds all the parameters and buffers of a fit, those of the owner's transforms included."""
    return torch.nn.ModuleDict({"mll": mll} | ({} if owner is None else {"owner": owner}))


def trainable(mll: Any) -> dict[str, Tensor]:
    return {name: parameter for name, parameter in mll.named_parameters() if parameter.requires_grad}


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
