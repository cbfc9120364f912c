"""The default optimiser for minibatches: natural gradients for q(u), and well-scaled Adam for the rest."""

import contextlib
import math
from typing import Any

import torch
from gpytorch.mlls import MarginalLogLikelihood
from gpytorch.models.deep_gps import DeepGP
from gpytorch.variational import (
    CholeskyVariationalDistribution,
    NaturalVariationalDistribution,
    TrilNaturalVariationalDistribution,
    UnwhitenedVariationalStrategy,
    VariationalStrategy,
)
from torch import Tensor
from torch.optim import Adam, Optimizer

from safefit._gp.optimizers.coordinates import Coordinates, mixing_scale
from safefit._gp.optimizers.natural_gradient import natural_step
from safefit._gp.optimizers.task_means import task_means_of
from safefit._gp.upstream.private import q_of
from safefit._gp.upstream.view import ModelView
from safefit._gp.variational.latents import inducing_strategy, prior_variance

_ADAM_RATE = 0.05
_NATURAL_RATE = 0.2
_DECAY = 0.3
# Inducing points often belong well outside the rows that they start on. Shorter steps look like a plateau on the way.
_INDUCING_SCALE = 0.5
# GPyTorch's own natural parameters have no guard against a step that is too long.
_UNGUARDED_SHARE = 0.25


class ScaledAdam(Optimizer):
    """Adam (Kingma and Ba 2015) in `Coordinates`, beside natural gradients (Salimbeni et al. 2018).

    Its `lr` is Adam's. The natural step follows it, so that a scheduler slows both.
    """

    def __init__(self, view: ModelView, parameters: dict[str, Tensor]) -> None:
        mll = view.mll
        super().__init__(list(parameters.values()), {"lr": _ADAM_RATE})
        wanted = {id(parameter) for parameter in parameters.values()}
        spread = _prior_spread(mll)
        self._gaussians: list[tuple[Tensor, Tensor, float]] = []
        self._already_natural: list[Tensor] = []
        for strategy in mll.modules() if view.is_variational else ():
            q = q_of(strategy)
            if q is None or not all(id(parameter) in wanted for parameter in q.parameters()):
                continue
            if isinstance(q, NaturalVariationalDistribution | TrilNaturalVariationalDistribution):
                self._already_natural += q.parameters()
            elif type(q) is CholeskyVariationalDistribution and not isinstance(mll.model, DeepGP):
                # Whitened, a move of length 1 changes the function by at most one prior standard deviation.
                radius = 1.0 if isinstance(strategy, VariationalStrategy) else math.sqrt(q.num_inducing_points)
                radius *= float(spread.min()) if isinstance(strategy, UnwhitenedVariationalStrategy) else 1.0
                self._gaussians.append((q.variational_mean, q.chol_variational_covar, radius))
        natural = {id(p) for p in self._already_natural} | {id(p) for *pair, _ in self._gaussians for p in pair}
        self.name = "natural gradients and Adam" if natural else "Adam"
        self._loss_scale = mll.num_data / mll.beta if natural else 1.0
        self._coordinates = Coordinates(
            mll, {name: p for name, p in parameters.items() if id(p) not in natural}, spread, _INDUCING_SCALE
        )
        self._task_means = task_means_of(mll, wanted)
        if self._task_means is not None:
            coefficients = self._task_means.coefficients
            name = next(name for name, parameter in parameters.items() if parameter is coefficients)
            self._coordinates.rescale({name: mixing_scale(coefficients.detach(), -2)})
        self._adam = Adam([{"params": list(self._coordinates.free.values())}], lr=_ADAM_RATE, betas=(0.9, 0.99))

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {
            "adam": self._adam.state_dict(),
            "scales": self._coordinates.scales,
        }

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self.param_groups[0].update({key: value for key, value in saved["param_groups"][0].items() if key != "params"})
        self._coordinates.rescale(saved.get("scales", {}))
        if saved["adam"]:  # Format 1 has None where there is only q(u) to fit.
            self._adam.load_state_dict(saved["adam"])

    def slow_down(self) -> None:
        """Lower both step sizes."""
        self.param_groups[0]["lr"] *= _DECAY

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        lr = self.param_groups[0]["lr"]
        rate = _NATURAL_RATE * lr / _ADAM_RATE * self._loss_scale
        for mean, root, radius in self._gaussians:
            natural_step(mean, root, rate, radius)
        for parameter in self._already_natural:
            if parameter.grad is not None:
                parameter.sub_(parameter.grad, alpha=_UNGUARDED_SHARE * rate)
        self._adam.param_groups[0]["lr"] = lr
        self._coordinates.read_values()  # Bounds and callbacks may have moved them.
        with contextlib.nullcontext() if self._task_means is None else self._task_means.held():
            self._coordinates.read_gradients()
            self._adam.step()
            self._coordinates.write_values()


def _prior_spread(mll: MarginalLogLikelihood) -> Tensor:
    """Compute the standard deviation of each latent function, which is the scale of its mean."""
    strategy = inducing_strategy(mll)
    variance = None if strategy is None else prior_variance(strategy)
    return torch.ones(()) if variance is None else variance.sqrt()
