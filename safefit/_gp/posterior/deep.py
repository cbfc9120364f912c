"""A deep GP's predictions, a sample at a time. GPyTorch copies each layer's inducing matrices for every sample."""

from collections.abc import Callable

import torch
from gpytorch.likelihoods import GaussianLikelihood, Likelihood, MultitaskGaussianLikelihood
from gpytorch.models.deep_gps import DeepGP, DeepGPLayer
from gpytorch.settings import num_likelihood_samples
from torch import Tensor
from torch.nn import Module

_CLOSED = (GaussianLikelihood, MultitaskGaussianLikelihood, type(None))
_BYTES_PER_ENTRY = 100  # Of an inducing matrix while it is factorised, roughly.


def needs_single_samples(model: Module, likelihood: Likelihood | None, budget: int) -> bool:
    """Tell whether all the samples' matrices would take most of the budget, and the samples may be drawn apart."""
    if not isinstance(model, DeepGP) or hasattr(model, "posterior"):
        return False
    layers = [module for module in model.modules() if isinstance(module, DeepGPLayer)]
    # Sigma points are not drawn, and a likelihood without a closed marginal draws samples of its own.
    if any(hasattr(layer, "num_quad_sites") for layer in layers) or not isinstance(likelihood, _CLOSED):
        return False
    inducing = [getattr(layer.variational_strategy, "inducing_points", None) for layer in layers]
    entries = sum(
        (layer.output_dims or 1) * points.size(-2) ** 2
        for layer, points in zip(layers, inducing, strict=True)
        if points is not None
    )
    return num_likelihood_samples.value() * entries * _BYTES_PER_ENTRY > budget / 2


def sample_by_sample(moments: Callable[[], list[Tensor]]) -> list[Tensor]:
    samples = num_likelihood_samples.value()
    with num_likelihood_samples(1):
        return [torch.cat(parts) for parts in zip(*(moments() for _ in range(samples)), strict=True)]
