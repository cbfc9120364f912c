"""Steps on the coefficients of an LMC that leave the means of its tasks where they are."""

from collections.abc import Collection
from typing import NamedTuple

import torch
from gpytorch.means import ConstantMean
from gpytorch.mlls import MarginalLogLikelihood
from gpytorch.variational import LMCVariationalStrategy
from torch import Tensor


class TaskMeans(NamedTuple):
    """The tasks have the means Cᵀm, for `coefficients` C and latent `means` m.

    Raw targets make m large, and then the least step on C throws the tasks' means far off. So C is moved as if Cᵀm
    were the other parameter. That takes as many latents as there are tasks.
    """

    coefficients: Tensor
    means: Tensor

    def correct_gradient(self) -> None:
        """Make the gradient for C the one at fixed Cᵀm."""
        if self.coefficients.grad is not None and self.means.grad is not None:
            by_task = self._inverse() @ self.means.grad
            self.coefficients.grad = self.coefficients.grad - torch.outer(self.means, by_task)

    def make_up_for(self, before: "TaskMeans") -> None:
        """Undo, through m, what the step on C since `before` did to the tasks' means."""
        self.means.add_(before.means @ (before.coefficients - self.coefficients) @ self._inverse())

    def copy(self) -> "TaskMeans":
        return TaskMeans(self.coefficients.clone(), self.means.clone())

    def _inverse(self) -> Tensor:
        size = self.coefficients.norm(dim=0).clamp_min(1e-30)
        return torch.linalg.pinv(self.coefficients / size, rtol=1e-3) / size.unsqueeze(-1)


def task_means_of(mll: MarginalLogLikelihood, trained: Collection[int]) -> TaskMeans | None:
    """None unless the model is such an LMC, and the ids of both parameters are among the `trained`."""
    strategy = getattr(mll.model, "variational_strategy", None)
    means = [module for module in mll.model.modules() if isinstance(module, ConstantMean)]
    if not isinstance(strategy, LMCVariationalStrategy) or len(means) != 1 or any(True for _ in means[0].constraints()):
        return None
    found = TaskMeans(strategy.lmc_coefficients, means[0].raw_constant)
    *latents, tasks = found.coefficients.shape
    fits = len(latents) == 1 and latents[0] >= tasks and list(found.means.shape) == latents
    return found if fits and all(id(parameter) in trained for parameter in found) else None
