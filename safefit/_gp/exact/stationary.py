"""Tuned tiles for the RBF and Matérn kernels, with gradients worked by hand."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from gpytorch import kernels
from gpytorch.kernels import keops
from torch import Tensor

from safefit._gp.exact.tiles import Points, Tiles, Tiling
from safefit._gp.team import Team

RBF = math.inf  # The limit of the Matérn family's smoothness.
# Smaller correlations change no sum, and would become denormal numbers, which some processors are very slow at.
LOWEST_EXPONENT = {torch.float32: -30.0, torch.float64: -100.0}

# Multiplies the correlation matrix of (points, features) by (points, vectors), given the smoothness. The ranks'
# results add up to the product.
Product = Callable[[Tensor, Tensor, float, Team], Tensor]


class Stationary(NamedTuple):
    """A kernel that is proven to be RBF or Matérn under any number of ScaleKernels."""

    smoothness: float
    base: Any
    scales: list[Any]

    def variance(self) -> Tensor:
        return math.prod((scale.outputscale for scale in self.scales), start=self.base.raw_lengthscale.new_ones(()))

    def scaled(self, x: Tensor) -> Tensor:
        """Inputs in units in which the correlation is exp(−r²), or exp(−r) times a polynomial."""
        factor = math.sqrt(0.5 if self.smoothness == RBF else 2 * self.smoothness)
        return (x - x.detach().mean(-2, keepdim=True)) * (factor / self.base.lengthscale.to(x.dtype))


def recognise(kernel: Any) -> Stationary | None:
    scales = []
    while type(kernel) is kernels.ScaleKernel:
        scales.append(kernel)
        kernel = kernel.base_kernel
    if any("forward" in vars(part) or "covar_dist" in vars(part) for part in (kernel, *scales)):
        return None
    if type(kernel) in (kernels.RBFKernel, keops.RBFKernel):
        return Stationary(RBF, kernel, scales)
    if type(kernel) in (kernels.MaternKernel, keops.MaternKernel):
        return Stationary(kernel.nu, kernel, scales)
    return None


class StationaryTiles(Tiles):
    """One GP's covariance. `scaled` and `variance` are part of the model's graph."""

    def __init__(
        self, smoothness: float, scaled: Tensor, variance: Tensor, tiling: Tiling, product: Product | None = None
    ) -> None:
        super().__init__(len(scaled), 1, tiling)
        self._smoothness, self._product = smoothness, product
        self._in_graph = scaled, variance
        self._z, self._variance = scaled.detach(), variance.detach().to(scaled.dtype)
        norms = self._z.square().sum(-1, keepdim=True)
        self._padded = torch.cat([self._z, torch.ones_like(norms), norms], -1)
        # |a|² + |b|² − 2ab is one fast product, but cancels where points are many lengthscales from their mean. The
        # cusp of Matérn ½ would show even its smallest rounding error.
        self._by_differences = smoothness == 0.5 or float(norms.max()) * torch.finfo(norms.dtype).eps > 1e-4
        self._moments: Tensor | None = None
        self._variance_gradient = torch.zeros_like(self._variance)

    def block(self, rows: Points, columns: Points) -> Tensor:
        correlation, _ = self._profile(self._squared_distances(rows, columns), with_slope=False)
        return correlation.mul_(self._variance).unsqueeze(0)

    def add_gradient(self, rows: slice, columns: slice, weights: Tensor) -> None:
        correlation, slope = self._profile(self._squared_distances(rows, columns), with_slope=True)
        self._variance_gradient += torch.dot(correlation.view(-1), weights.view(-1))
        slope.mul_(weights[0])
        if rows is columns:
            slope.diagonal().zero_()
        if self._moments is None:
            self._moments = torch.zeros_like(self._padded)
        self._moments[rows].addmm_(slope, self._padded[columns])
        self._moments[columns].addmm_(slope.mT, self._padded[rows])

    def pending_gradients(self) -> list[tuple[Tensor, Tensor]]:
        if self._moments is None:  # There were fewer tiles than ranks.
            return []
        pull = torch.addcmul(self._moments[:, :-2], self._moments[:, -2:-1], self._z, value=-1)
        return list(zip(self._in_graph, (pull.mul_(2 * self._variance), self._variance_gradient), strict=True))

    def multiply(self, vectors: Tensor) -> Tensor:
        if self._product is None:
            return super().multiply(vectors)
        return self._product(self._z, vectors[0], self._smoothness, self.team).mul_(self._variance).unsqueeze(0)

    def _squared_distances(self, rows: Points, columns: Points) -> Tensor:
        left, right = self._padded[rows], self._padded[columns]
        if self._by_differences:
            squares = left.new_zeros(len(left), len(right))
            for first, second in zip(left.mT[:-2], right.mT[:-2].contiguous(), strict=True):
                difference = first[:, None] - second
                squares.addcmul_(difference, difference)
            return squares
        squares = left @ torch.cat([-2 * right[:, :-2], right[:, -1:], right[:, -2:-1]], -1).mT
        if rows is columns:
            squares.diagonal().zero_()
        return squares

    def _profile(self, squares: Tensor, with_slope: bool) -> tuple[Tensor, Tensor]:
        """The correlation and, if asked for, minus its derivative by the squared distance. They may be one tensor."""
        furthest = -LOWEST_EXPONENT[squares.dtype]
        if self._smoothness == RBF:
            correlation = squares.clamp_(0, furthest).neg_().exp_()
            return correlation, correlation
        distance = squares.clamp_(0, furthest**2).sqrt_()
        decay = distance.neg().exp_()
        if self._smoothness == 0.5:
            # Like GPyTorch, this gives coincident points no gradient.
            return decay, distance.reciprocal_().nan_to_num_(posinf=0).mul_(decay).mul_(0.5) if with_slope else decay
        once_differentiable = torch.addcmul(decay, decay, distance)
        if self._smoothness == 1.5:
            return once_differentiable, decay.mul_(0.5) if with_slope else decay
        correlation = torch.addcmul(once_differentiable, decay.mul_(distance), distance, value=1 / 3, out=decay)
        return correlation, once_differentiable.div_(6) if with_slope else correlation
