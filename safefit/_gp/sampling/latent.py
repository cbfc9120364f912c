"""The fast path: the posterior covariance of an exact GP with an RBF or Matérn kernel, straight from its factors."""

import numpy as np
import torch
from torch import Tensor

from safefit._core.run import Run
from safefit._gp.exact.loss import noise_and_residual
from safefit._gp.kernels.prior import Prior, Route, forward, lazy_kernel
from safefit._gp.kernels.stationary import StationaryTiles, recognise
from safefit._gp.kernels.tiles import Points, Tiling
from safefit._gp.posterior.factors import Factors
from safefit._gp.posterior.tiled import TiledFactors
from safefit._gp.sampling.joint import Joint, Layout
from safefit._gp.upstream.models import mll_for


def has_latents(joint: Joint, layout: Layout, factors: Factors | None) -> bool:
    """Tell whether each matrix of the layout may be one member of the batch of a GP with tuned tiles."""
    if not isinstance(factors, TiledFactors) or factors.planner.solver.model.route is not Route.STATIONARY:
        return False
    return layout.rows == 1 and len(factors.groups) == layout.matrices and not joint.batch_shape


class Latent:
    """One member of a GP's batch, before its outcome transform and its noise.

    Attributes:
        train: Its training inputs, in the units of `features`.
    """

    def __init__(self, joint: Joint, factors: TiledFactors, member: int, run: Run) -> None:
        self._joint, self._factors, self._member, self._run = joint, factors, member, run
        lazy = lazy_kernel(forward(joint.model, joint.model.train_inputs))
        kernel = recognise(lazy.kernel)
        assert kernel is not None
        self.smoothness, self._dtype = kernel.smoothness, factors.groups[0][2].dtype
        self._origin = self._of_member(lazy.x1).mean(0, keepdim=True)
        # The kernel scales each column by a constant, and shifts it by one that depends on the points.
        ends = torch.cat([torch.zeros_like(self._origin), torch.ones_like(self._origin)])
        ends = self._of_member(kernel.scaled(ends))
        self._scale = ends[1] - ends[0]
        self.train = (self._of_member(lazy.x1) - self._origin) * self._scale
        self.variance = self._of_member(kernel.variance()[..., None, None]).view(())

    def features(self, index: Points) -> Tensor:
        """Give the kernel's inputs at some points, in the units of `Stationary.scaled`."""
        model, inputs = self._joint.model, self._joint.inputs_at(index)
        inputs = [model.transform_inputs(x) for x in inputs] if hasattr(model, "transform_inputs") else inputs
        return (self._of_member(lazy_kernel(forward(model, inputs)).x1) - self._origin).mul_(self._scale)

    def prior(self, left: Tensor, right: Tensor) -> Tensor:
        both, split = torch.cat([left, right]), len(left)
        tiles = StationaryTiles(self.smoothness, both, self.variance, Tiling(len(left), len(right)))
        return tiles.block(slice(0, split), slice(split, len(both)))[0]

    def solve(self, rhs: Tensor) -> Tensor:
        return self._factors.groups[self._member][1].solve(rhs.unsqueeze(0), self._run)[0]

    def weights(self, features: Tensor) -> Tensor:
        """Compute A⁻¹k for the covariances k of each point with the training points."""
        return self.solve(self.prior(self.train, features))

    def covariance(self, left: Tensor, right: Tensor, weights: Tensor) -> Tensor:
        """Compute a tile of the posterior covariance, given the `weights` of `right`."""
        return self.prior(left, right).addmm_(self.prior(left, self.train), weights, alpha=-1)

    def training_noise(self) -> Tensor:
        model = self._joint.model
        prior = Prior(model, model.train_inputs, Route.STATIONARY, Tiling(1, 1))
        noise, _ = noise_and_residual(mll_for(model), prior, (list(model.train_inputs),), {})
        return noise.reshape(-1, noise.size(-1))[self._member]

    def _of_member(self, matrices: Tensor) -> Tensor:
        batch = self._factors.batch_shape
        return matrices.expand(*batch, -1, -1)[tuple(map(int, np.unravel_index(self._member, batch)))].to(self._dtype)
