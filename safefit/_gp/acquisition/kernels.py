"""Covariances between test points and a fixed set of points, for which all that can be is worked out once."""

import math
from typing import Any, Protocol

import torch
from gpytorch.kernels import Kernel
from torch import Tensor

from safefit._gp.kernels.stationary import LOWEST_EXPONENT, RBF, Stationary


class Covariance(Protocol):
    """A kernel with a batch of t outputs. Every result has that as its first axis."""

    def features(self, x: Tensor) -> Tensor:
        """Turn `p × d` transformed inputs into what the other methods take: `t × p × d`, or `1 × p × d`."""

    def fixed(self, features: Tensor) -> Any:
        """Prepare the features of n points as columns for `cross`."""

    def cross(self, features: Tensor, columns: Any) -> Tensor:
        """Compute the `t × p × n` covariances."""

    def own(self, features: Tensor, q: int) -> Tensor:
        """Compute the covariance within each run of q points, as a tensor that broadcasts to `t × p/q × q × q`."""


class StationaryCovariance(Covariance):
    """RBF, Matérn 3/2 or Matérn 5/2, in a handful of operations."""

    def __init__(self, kernel: Stationary, train_x: Tensor, outputs: int) -> None:
        self._smoothness, self.active_dims = kernel.smoothness, (kernel.scales or [kernel.base])[0].active_dims
        train_x = self._active(train_x)
        factor = math.sqrt(0.5 if self._smoothness == RBF else 2 * self._smoothness)
        self._scale = (factor / kernel.base.lengthscale).to(train_x).expand(outputs, 1, -1)
        self._centre = train_x.mean(0)
        self.variance = kernel.variance().to(train_x).expand(outputs).reshape(outputs, 1, 1)
        self._is_scaled, self._furthest = bool(kernel.scales), -LOWEST_EXPONENT[train_x.dtype]

    def features(self, x: Tensor) -> Tensor:
        return (self._active(x) - self._centre) * self._scale

    def fixed(self, features: Tensor) -> tuple[Tensor, Tensor]:
        return features.mT, features.square().sum(-1).unsqueeze(1)

    def cross(self, features: Tensor, columns: tuple[Tensor, Tensor]) -> Tensor:
        return self._profile(_negated_squares(features, *columns))

    def cross_and_slope(self, features: Tensor, columns: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        """Compute `cross` with no graph, and its derivative by minus the squared distance. They may be one tensor."""
        negated = _negated_squares(features, *columns)
        if self._smoothness == RBF:
            cross = negated.clamp_(-self._furthest, 0).exp_().mul_(self.variance)
            return cross, cross
        distance = negated.neg_().clamp_(0, self._furthest**2).sqrt_()
        decay = distance.neg().exp_().mul_(self.variance)
        once_differentiable = torch.addcmul(decay, decay, distance)
        if self._smoothness == 1.5:
            return once_differentiable, decay.div_(2)
        cross = torch.addcmul(once_differentiable, decay.mul_(distance), distance, value=1 / 3)
        return cross, once_differentiable.div_(6)

    def pull(self, weights: Tensor, features: Tensor, columns: tuple[Tensor, Tensor]) -> Tensor:
        """Differentiate the weighted sum of minus the squared distances, by the active inputs."""
        towards = torch.bmm(weights, columns[0].mT).addcmul_(weights.sum(-1, keepdim=True), features, value=-1)
        return towards.mul_(self._scale).mul_(2)

    def own(self, features: Tensor, q: int) -> Tensor:
        if q == 1:
            return self.variance.unsqueeze(1)
        runs = features.unflatten(1, (-1, q))
        runs = runs - runs.detach().mean(-2, keepdim=True)
        products = runs @ runs.mT
        norms = products.diagonal(dim1=-2, dim2=-1)  # So the diagonal cancels exactly.
        negated = (products - norms.unsqueeze(-1)) + (products - norms.unsqueeze(-2))
        return self._profile(negated.flatten(1, 2)).view(negated.shape)

    def _active(self, x: Tensor) -> Tensor:
        return x if self.active_dims is None else x.index_select(-1, self.active_dims)

    def _profile(self, negated_squares: Tensor) -> Tensor:
        if self._smoothness == RBF:
            correlation = negated_squares.clamp(-self._furthest, 0).exp()
        else:
            distance = negated_squares.neg().clamp(1e-30, self._furthest**2).sqrt()
            polynomial = distance + 1
            if self._smoothness == 2.5:
                polynomial = torch.addcmul(polynomial, distance, distance, value=1 / 3)
            correlation = polynomial * distance.neg().exp()
        return correlation * self.variance if self._is_scaled else correlation


def _negated_squares(features: Tensor, transposed: Tensor, norms: Tensor) -> Tensor:
    return torch.baddbmm(norms, features, transposed, beta=-1, alpha=2).sub_(
        (features * features).sum(-1, keepdim=True)
    )


class KernelCovariance(Covariance):
    """Any kernel whose value for two rows has been seen not to depend on the other rows."""

    def __init__(self, kernel: Kernel, outputs: int) -> None:
        self._kernel, self._outputs = kernel, outputs

    def features(self, x: Tensor) -> Tensor:
        return x.unsqueeze(0)

    def fixed(self, features: Tensor) -> Tensor:
        return features

    def cross(self, features: Tensor, columns: Tensor) -> Tensor:
        if self._outputs == 1:
            return self._kernel(features[0], columns[0]).to_dense().unsqueeze(0)
        return self._kernel(*(x.expand(self._outputs, -1, -1) for x in (features, columns))).to_dense()

    def own(self, features: Tensor, q: int) -> Tensor:
        runs = features[0].unflatten(0, (-1, q))
        if self._outputs == 1:
            return self._kernel(runs).to_dense().unsqueeze(0)
        return self._kernel(runs.unsqueeze(1).expand(-1, self._outputs, -1, -1)).to_dense().transpose(0, 1)
