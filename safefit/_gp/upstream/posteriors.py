"""Taking one of BoTorch's posteriors apart into a Gaussian and the transforms of its samples."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any

from gpytorch.distributions import MultivariateNormal
from gpytorch.models import ExactGP
from torch import Tensor


def gaussian_in(posterior: Any) -> tuple[MultivariateNormal | None, list[Callable[[Tensor], Tensor]]]:
    """Return the Gaussian that `rsample` draws from, or None, and the transforms that follow, the innermost first."""
    transforms: list[Callable[[Tensor], Tensor]] = []
    while type(posterior) is _loaded("transformed", "TransformedPosterior"):
        transforms.insert(0, posterior._sample_transform)
        posterior = posterior._posterior
    # The subclasses that sample in a way of their own hold a `distribution` with the marginals only.
    plain = _loaded("gpytorch", "GPyTorchPosterior"), _loaded("fully_bayesian", "GaussianMixturePosterior")
    return posterior.distribution if type(posterior) in plain else None, transforms


@contextlib.contextmanager
def strategy_set_aside(model: ExactGP) -> Iterator[None]:
    """Make GPyTorch factorise anew, and keep nothing. What it has cached may be from before a change of parameters."""
    own, model.prediction_strategy = model.prediction_strategy, None
    try:
        yield
    finally:
        model.prediction_strategy = own


def _loaded(module: str, name: str) -> Any:
    return getattr(sys.modules.get(f"botorch.posteriors.{module}"), name, None)
