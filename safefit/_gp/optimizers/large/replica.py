"""Scratch copies of a model that is being fitted, to be moved or thinned out while the model itself stays as it is."""

import torch
from gpytorch.mlls import ExactMarginalLogLikelihood

from safefit._gp.optimizers.base import Problem
from safefit._gp.optimizers.newton.space import Space
from safefit._gp.upstream.caches import scratch_copy
from safefit._gp.upstream.models import stored_noise


class Replica:
    """A copy of the MLL, and its `space`. Those made before the model moves have the same coordinates as it has.

    Args:
        points: How many of the training points it keeps, if not all. Smaller samples lie inside larger ones.
        event_dimensions: Of the targets, counting back to that of the points.
    """

    def __init__(self, problem: Problem, points: int | None = None, event_dimensions: int = 1) -> None:
        original = problem.view.mll
        self.mll: ExactMarginalLogLikelihood = scratch_copy(original)
        copies = dict(zip(map(id, original.parameters()), self.mll.parameters(), strict=True))
        parameters = {name: copies[id(parameter)] for name, parameter in problem.parameters.items()}
        self.space = Space(self.mll, parameters, problem.settings.get("bounds"))
        if points is not None:
            self._thin_out(points, event_dimensions)

    @torch.no_grad()
    def _thin_out(self, points: int, event_dimensions: int) -> None:
        model, generator = self.mll.model, torch.Generator().manual_seed(0)
        inputs, targets = model.train_inputs, model.train_targets
        # Lengthscales would mean something else, were the inputs normalised by the statistics of a sample.
        for module in model.modules():
            if getattr(module, "learn_coefficients", False):
                model.transform_inputs(inputs[0])
                module.learn_coefficients = False
        order = torch.randperm(inputs[0].size(-2), generator=generator, device="cpu")
        kept = order[:points].sort().values.to(targets.device)
        model.train_inputs = tuple(x.index_select(-2, kept) for x in inputs)
        model.train_targets = targets.index_select(-event_dimensions, kept)
        if (noise := stored_noise(self.mll.likelihood)) is not None:
            self.mll.likelihood.noise_covar.noise = noise.index_select(-1, kept)
