"""What any GP holds and computes on, read without importing BoTorch."""

import torch
from gpytorch import Module as GPyTorchModule
from gpytorch import likelihoods
from gpytorch.likelihoods.noise_models import FixedGaussianNoise, HeteroskedasticNoise
from gpytorch.mlls import ExactMarginalLogLikelihood, SumMarginalLogLikelihood
from gpytorch.models import ExactGP, IndependentModelList
from torch import Tensor
from torch.nn import Module

from safefit._torch.accelerator import computing_device


def device_of(module: Module) -> torch.device:
    return computing_device(module.parameters())


def dtype_of(module: Module) -> torch.dtype:
    """Find the precision that a GP computes in. GPyTorch lets float32 parameters meet float64 data."""
    held = [*module.parameters(), *training_tensors(getattr(module, "model", module))]
    dtypes = {tensor.dtype for tensor in held if tensor.is_floating_point()}
    return max(dtypes, key=lambda dtype: dtype.itemsize, default=torch.get_default_dtype())


def training_tensors(model: object) -> list[Tensor]:
    """List the inputs and then the targets that the model itself holds, if any."""
    held = [*(getattr(model, "train_inputs", None) or ()), getattr(model, "train_targets", None)]
    return [tensor for tensor in held if isinstance(tensor, Tensor)]


def mll_for(model: GPyTorchModule) -> GPyTorchModule:
    """Wrap an exact GP, or a list of them, in its usual MLL. Anything else is returned as it is."""
    if isinstance(model, IndependentModelList):
        return SumMarginalLogLikelihood(model.likelihood, model)
    return ExactMarginalLogLikelihood(model.likelihood, model) if isinstance(model, ExactGP) else model


def likelihood_arguments(model: ExactGP) -> tuple[Tensor, ...]:
    """List what an exact GP's MLL is given after the targets."""
    if hasattr(model, "transform_inputs"):
        return tuple(model.transform_inputs(X=inputs) for inputs in model.train_inputs)
    # A plain model's own added loss terms may take no arguments, so the inputs go only where they are needed.
    if isinstance(model.likelihood, getattr(likelihoods, "HadamardGaussianLikelihood", ())):  # New after 1.14.
        return (model.train_inputs[-1],)
    noise_is_a_model = isinstance(getattr(model.likelihood, "noise_covar", None), HeteroskedasticNoise)
    return tuple(model.train_inputs) if noise_is_a_model else ()


def stored_noise(likelihood: Module) -> Tensor | None:
    """Return the likelihood's fixed noise for each row, if it has that."""
    noise = getattr(likelihood, "noise_covar", None)
    return noise.noise if isinstance(noise, FixedGaussianNoise) else None
