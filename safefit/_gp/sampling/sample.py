"""`sample`: joint draws from a GP's posterior."""

import numbers

import torch
from gpytorch import Module as GPyTorchModule
from gpytorch.mlls import MarginalLogLikelihood
from torch import Tensor
from torch.nn import Module

from safefit._core.memory.sizes import MemoryLimit, parse_limit
from safefit._core.tracebacks import unpinning
from safefit._gp.loaders.layout import has_rows_first
from safefit._gp.posterior.inputs import Inputs
from safefit._gp.posterior.lending import evaluating
from safefit._gp.posterior.predictor import predictor_of
from safefit._gp.sampling.joint import Joint
from safefit._gp.sampling.sampler import sampling
from safefit._gp.upstream.models import device_of, dtype_of
from safefit._gp.upstream.wrappers import warn_if_inside_transforms


@unpinning
def sample(
    model: Module,
    X: object,
    n_samples: int = 1,
    *,
    observation_noise: bool = False,
    generator: torch.Generator | None = None,
    memory_limit: MemoryLimit = None,
) -> Tensor:
    """Draw joint samples from the posterior at any number of points, through the model's transforms and with no graph.

    They are exact wherever one triangle of the covariance fits. Beyond that, time and memory are linear in the number
    of points, and one `FallbackWarning` states the error, as measured on this posterior.

    Args:
        model: A BoTorch or GPyTorch model, its MLL, or a module that wraps a GP.
        X: A tensor on any device, an array or a DataFrame. A tuple, for a GP with several inputs.
        n_samples: How many samples to draw.
        observation_noise: Whether to draw observations, with the likelihood's noise.
        generator: The source of randomness, on any device. None is torch's global one.
        memory_limit: Extra working memory that the call may take, besides the result.

    Returns:
        A CPU tensor in the shape of `model.posterior(X).rsample(torch.Size([n_samples]))`, or else of `model(X)`'s.

    Raises:
        MemoryBudgetError: If no route fits in the limit.
        TypeError: If `model` is no GP, or an argument is of the wrong kind.
        ValueError: If X is empty, lacks a column of the model's, or is not finite.

    Example:
        draws = safefit.sample(model, X, 4, generator=torch.Generator().manual_seed(0), memory_limit="256M")
    """
    limit = parse_limit(memory_limit)
    _check(model, n_samples, observation_noise, generator)
    inner, likelihood = None, getattr(model, "likelihood", None)
    if isinstance(model, MarginalLogLikelihood):
        inner, model = model.model, predictor_of(model)
    else:
        warn_if_inside_transforms(model)
    if observation_noise and likelihood is None and not hasattr(model, "posterior"):
        raise ValueError("This model does not hold its likelihood. For observation_noise=True, pass its MLL instead.")
    device, dtype = device_of(model), dtype_of(model)
    inputs = Inputs(X, model, device, dtype)
    if not inputs.rows or 0 in inputs.batch_shape:
        raise ValueError("X has no rows. Pass one row for each point to draw at.")
    is_in_place = isinstance(X, Tensor) and (X.device, X.dtype) == (device, dtype)
    copied = 0 if is_in_place else inputs.rows * sum(x.numel() * x.element_size() for x in inputs.trial(1))
    with evaluating(model, inner, likelihood), sampling([model], device, limit, generator) as sampler:
        sampler.take(copied, f"Pass X as a {dtype} tensor on {device}, which needs no copy, or raise memory_limit.")
        points = inputs.chunk(0, inputs.rows)
        joint = Joint(model, likelihood, points, observation_noise, axis=0 if has_rows_first(model) else -2)
        return sampler.draw(joint, int(n_samples))


def is_gp(model: object) -> bool:
    return isinstance(model, Module) and any(isinstance(part, GPyTorchModule) for part in model.modules())


def _check(model: object, n_samples: object, noisy: object, generator: object) -> None:
    if not (is_gp(model) or (isinstance(model, Module) and hasattr(model, "posterior"))):
        raise TypeError(f"safefit.sample takes a GP or its MLL, not a {type(model).__name__}.")
    if not isinstance(n_samples, numbers.Integral) or isinstance(n_samples, bool):
        raise TypeError(f"n_samples must be a whole number, not {n_samples!r}.")
    if n_samples < 1:
        raise ValueError(f"n_samples={n_samples} draws nothing. Pass 1 or more.")
    if not isinstance(noisy, bool):
        raise TypeError("observation_noise must be True or False. Add a noise of your own to the samples afterwards.")
    if not isinstance(generator, torch.Generator | None):
        raise TypeError(f"generator must be like torch.Generator().manual_seed(0), not a {type(generator).__name__}.")
