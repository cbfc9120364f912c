"""Steps on the coefficients of an LMC that leave the means of its tasks where they are."""

import contextlib
from collections.abc import Collection, Iterator
from typing import NamedTuple

import torch
from gpytorch.means import ConstantMean
from gpytorch.mlls import MarginalLogLikelihood
from gpytorch.variational import LMCVariationalStrategy
from torch import Tensor


class TaskMeans(NamedTuple):
    """The means Cᵀm of an LMC's tasks, for `coefficients` C and latent `means` m.

    Raw targets make m large, and then the least step on C throws the tasks' means far off. So C is moved as if Cᵀm
    were the other parameter. That takes as many latents as there are tasks.
    """

    coefficients: Tensor
    means: Tensor

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        """Make the gradient for C the one at fixed Cᵀm, and then undo through m what a step on C does to Cᵀm."""
        coefficients, means = self
        if coefficients.grad is not None and means.grad is not None:
            coefficients.grad = coefficients.grad - torch.outer(means, self._inverse() @ means.grad)
        old_coefficients, old_means = coefficients.clone(), means.clone()
        yield
        means.add_(old_means @ (old_coefficients - coefficients) @ self._inverse())

    def _inverse(self) -> Tensor:
        size = self.coefficients.norm(dim=0).clamp_min(1e-30)
        return torch.linalg.pinv(self.coefficients / size, rtol=1e-3) / size.unsqueeze(-1)


def task_means_of(mll: MarginalLogLikelihood, trained: Collection[int]) -> TaskMeans | None:
    """Return the TaskMeans if the model is such an LMC, and the ids of both parameters are among the `trained`."""
    strategy = getattr(mll.model, "variational_strategy", None)
    means = [module for module in mll.model.modules() if isinstance(module, ConstantMean)]
    if not isinstance(strategy, LMCVariationalStrategy) or len(means) != 1 or any(True for _ in means[0].constraints()):
        return None
    found = TaskMeans(strategy.lmc_coefficients, means[0].raw_constant)
    *latents, tasks = found.coefficients.shape
    fits = len(latents) == 1 and latents[0] >= tasks and list(found.means.shape) == latents
    return found if fits and all(id(parameter) in trained for parameter in found) else None
