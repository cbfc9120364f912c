"""The drop-ins for BoTorch's Thompson sampling. BoTorch still picks the points, from samples that safefit draws."""

import copy
import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from botorch.acquisition.objective import MCAcquisitionObjective, PosteriorTransform
from botorch.generation import sampling as upstream
from botorch.models.model import Model
from torch import Tensor

from safefit._core.memory.sizes import MemoryLimit, parse_limit
from safefit._core.serving import left_to_upstream, original
from safefit._core.tracebacks import unpinning
from safefit._gp.sampling.joint import Joint
from safefit._gp.sampling.sample import is_gp
from safefit._gp.sampling.sampler import Sampler, sampling

_DIFFERENCES = """

    It takes every argument of BoTorch's class of this name, and draws as `safefit.sample` does: exactly wherever one
    triangle of the covariance fits, and else in linear time, with one `FallbackWarning`.

    Args:
        memory_limit: Extra working memory that each call may take, besides the samples.

    Raises:
        MemoryBudgetError: From a call, if no route fits in the limit.

    Example:
        chosen = safefit.{name}(model, {more}replacement=False, memory_limit="256M")(X, num_samples=4)
    """


@unpinning
def choose(
    forward: Callable[..., Tensor],
    strategy: upstream.MaxPosteriorSampling,
    X: Tensor,
    num_samples: int = 1,
    observation_noise: bool = False,
    *,
    memory_limit: MemoryLimit = None,
) -> Tensor:
    """Run BoTorch's `forward` on a copy of the strategy whose models draw inside the budget."""
    limit = parse_limit(memory_limit)
    models = {name: getattr(strategy, name) for name in ("model", "constraint_model") if hasattr(strategy, name)}
    if obstacle := _obstacle(list(models.values()), X, num_samples, observation_noise):
        left_to_upstream(obstacle)
        return forward(strategy, X, num_samples, observation_noise)
    # As after BoTorch's `posterior`, they stay in evaluation mode.
    evaluated = [model.eval() if model.training else model for model in models.values()]
    # The choice is a gather from X, through which gradients may flow.
    maximize = (torch.enable_grad if torch.is_grad_enabled() else torch.no_grad)()(strategy.maximize_samples)
    with sampling(evaluated, X.device, limit, None) as sampler:
        twin = copy.copy(strategy)
        vars(twin).update({name: _Drawing(sampler, Joint(each, None, [], False)) for name, each in models.items()})
        vars(twin)["maximize_samples"] = maximize
        return forward(twin, X, num_samples, observation_noise)


def _obstacle(models: list[Any], X: object, num_samples: object, noise: object) -> str | None:
    if stranger := next((type(model).__name__ for model in models if not is_gp(model)), None):
        return f"a {stranger} is no GP"
    if not isinstance(noise, bool):
        return "the observation noise is given point by point"
    if not (isinstance(X, Tensor) and X.dim() > 1 and X.numel() and num_samples):
        return "X is no table of points, or there is nothing to draw"
    return None


@dataclasses.dataclass(frozen=True)
class _Drawing:
    """Stands for a model, and for the posterior that it returns."""

    sampler: Sampler
    joint: Joint

    def posterior(self, X: Tensor, observation_noise: bool, posterior_transform: object = None) -> "_Drawing":
        joint = Joint(self.joint.model, None, [X.detach()], observation_noise, posterior_transform)
        return _Drawing(self.sampler, joint)

    def rsample(self, sample_shape: torch.Size) -> Tensor:
        return self.sampler.draw(self.joint, sample_shape.numel()).to(self.joint.points[0].device)


class MaxPosteriorSampling(upstream.MaxPosteriorSampling):
    __doc__ = "Thompson sampling among any number of candidates, inside a memory budget." + _DIFFERENCES.format(
        name="MaxPosteriorSampling", more=""
    )
    __module__ = "safefit"  # Pickles name only public names.

    def __init__(
        self,
        model: Model,
        objective: MCAcquisitionObjective | None = None,
        posterior_transform: PosteriorTransform | None = None,
        replacement: bool = True,
        *,
        memory_limit: MemoryLimit = None,
    ) -> None:
        parse_limit(memory_limit)
        super().__init__(model, objective, posterior_transform, replacement)
        self.memory_limit = memory_limit

    def forward(self, X: Tensor, num_samples: int = 1, observation_noise: bool = False) -> Tensor:
        """Pick, for each of `num_samples` joint draws at the rows of X, the row at which it is largest."""
        forward = original(upstream.MaxPosteriorSampling.forward)
        return choose(forward, self, X, num_samples, observation_noise, memory_limit=self.memory_limit)


class ConstrainedMaxPosteriorSampling(upstream.ConstrainedMaxPosteriorSampling, MaxPosteriorSampling):
    __doc__ = "Thompson sampling under modelled constraints, inside a memory budget." + _DIFFERENCES.format(
        name="ConstrainedMaxPosteriorSampling", more="constraint_model, "
    )
    __module__ = "safefit"

    def __init__(
        self,
        model: Model,
        constraint_model: Any,
        objective: MCAcquisitionObjective | None = None,
        posterior_transform: PosteriorTransform | None = None,
        replacement: bool = True,
        *,
        memory_limit: MemoryLimit = None,
    ) -> None:
        parse_limit(memory_limit)
        super().__init__(model, constraint_model, objective, posterior_transform, replacement)
        self.memory_limit = memory_limit

    def forward(self, X: Tensor, num_samples: int = 1, observation_noise: bool = False) -> Tensor:
        """Pick, for each joint draw, the best row of X that is feasible in it, or else the nearest to feasible."""
        forward = original(upstream.ConstrainedMaxPosteriorSampling.forward)
        return choose(forward, self, X, num_samples, observation_noise, memory_limit=self.memory_limit)
