"""The fast path: tiles of an exact GP's posterior covariance, straight from its kernel and its factors."""

import numpy as np
import torch
from gpytorch.lazy import LazyEvaluatedKernelTensor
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


class Latent:
    """A single GP with any kernel, before its outcome transform and its noise.

    Attributes:
        train: Its training inputs, as `features` gives points.
    """

    def __init__(self, joint: Joint, factors: TiledFactors, member: int, run: Run) -> None:
        self._joint, self._factors, self._member, self._run = joint, factors, member, run
        self._lazy = lazy_kernel(forward(joint.model, joint.model.train_inputs))
        self.train: Tensor = self._of_member(self._lazy.x1)

    def features(self, index: Points) -> Tensor:
        """Give the kernel's inputs at some points."""
        model, inputs = self._joint.model, self._joint.inputs_at(index)
        inputs = [model.transform_inputs(x) for x in inputs] if hasattr(model, "transform_inputs") else inputs
        return self._of_member(lazy_kernel(forward(model, inputs)).x1)

    def prior(self, left: Tensor, right: Tensor) -> Tensor:
        tile = LazyEvaluatedKernelTensor(left, right, self._lazy.kernel, **self._lazy.params).to_dense()
        return self._of_member(tile)

    def solve(self, rhs: Tensor) -> Tensor:
        return self._factors.groups[self._member][1].solve(rhs.unsqueeze(0), self._run)[0]

    def weights(self, features: Tensor) -> Tensor:
        """Compute A⁻¹k for the covariances k of each point with the training points."""
        return self.solve(self.prior(self.train, features))

    def covariance(self, left: Tensor, right: Tensor, weights: Tensor) -> Tensor:
        """Compute a tile of the posterior covariance, given the `weights` of `right`."""
        return torch.addmm(self.prior(left, right), self.prior(left, self.train), weights, alpha=-1)

    def _of_member(self, matrices: Tensor) -> Tensor:
        batch = self._factors.batch_shape
        member = matrices.expand(*batch, -1, -1)[tuple(map(int, np.unravel_index(self._member, batch)))]
        return member.to(self._factors.groups[0][2].dtype)


class StationaryLatent(Latent):
    """One member of the batch of a GP with an RBF or Matérn kernel. Features are in the units of its tuned tiles."""

    def __init__(self, joint: Joint, factors: TiledFactors, member: int, run: Run) -> None:
        super().__init__(joint, factors, member, run)
        kernel = recognise(self._lazy.kernel)
        assert kernel is not None
        self.smoothness, self.variance = kernel.smoothness, self._of_member(kernel.variance()[..., None, None]).view(())
        self._origin = self.train.mean(0, keepdim=True)
        # `scaled` multiplies each column by a constant, after a shift that depends on the points.
        ends = torch.cat([torch.zeros_like(self._origin), torch.ones_like(self._origin)])
        self._scale = self._of_member(kernel.scaled(ends)).diff(dim=0)
        self.train = (self.train - self._origin).mul_(self._scale)

    def features(self, index: Points) -> Tensor:
        return (super().features(index) - self._origin).mul_(self._scale)

    def prior(self, left: Tensor, right: Tensor) -> Tensor:
        both, split = torch.cat([left, right]), len(left)
        tiles = StationaryTiles(self.smoothness, both, self.variance, Tiling(len(left), len(right)))
        return tiles.block(slice(0, split), slice(split, len(both)))[0]

    def training_noise(self) -> Tensor:
        model = self._joint.model
        prior = Prior(model, model.train_inputs, Route.STATIONARY, Tiling(1, 1))
        noise, _ = noise_and_residual(mll_for(model), prior, (list(model.train_inputs),), {})
        return noise.reshape(-1, noise.size(-1))[self._member]


def kind_of_latent(joint: Joint, layout: Layout, factors: Factors | None) -> type[Latent] | None:
    """Choose the class, if each matrix of the layout may be one member of the GP's batch."""
    if not isinstance(factors, TiledFactors) or joint.batch_shape or layout.rows > 1:
        return None
    model = factors.planner.solver.model
    if not (len(factors.groups) == layout.matrices == model.matrices and model.outputs == 1):
        return None
    return StationaryLatent if model.route is Route.STATIONARY else Latent if model.route is Route.KERNEL else None
