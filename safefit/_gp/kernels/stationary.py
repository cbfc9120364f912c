"""Tuned tiles for the RBF and Matérn kernels, with gradients worked by hand."""

import functools
import math
from typing import NamedTuple

import torch
from gpytorch import kernels
from gpytorch.kernels import keops
from torch import Tensor

from safefit._gp.kernels.tiles import Points, Tiles, Tiling
from safefit._torch.distributed import SINGLE_RANK, Ranks

RBF = math.inf  # The limit of the Matérn family's smoothness.
# Smaller correlations change no sum, and would become denormal numbers, which some processors are very slow at.
LOWEST_EXPONENT = {torch.float32: -30.0, torch.float64: -100.0}


class Stationary(NamedTuple):
    """A kernel that is proven to be RBF or Matérn under any number of ScaleKernels."""

    smoothness: float
    base: kernels.Kernel
    scales: list[kernels.ScaleKernel]

    def variance(self) -> Tensor:
        return math.prod((scale.outputscale for scale in self.scales), start=self.base.raw_lengthscale.new_ones(()))

    def scaled(self, x: Tensor) -> Tensor:
        """Scale inputs to units in which the correlation is exp(−r²), or exp(−r) times a polynomial."""
        factor = math.sqrt(0.5 if self.smoothness == RBF else 2 * self.smoothness)
        return (x - x.detach().mean(-2, keepdim=True)) * (factor / self.base.lengthscale.to(x.dtype))


def recognise(kernel: kernels.Kernel) -> Stationary | None:
    """Take a kernel apart, if it is exactly one of the tuned ones."""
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
    """One GP's covariance. Its arguments are part of the model's graph, and its `z` and `variance` are not."""

    def __init__(
        self, smoothness: float, scaled: Tensor, variance: Tensor, tiling: Tiling, ranks: Ranks = SINGLE_RANK
    ) -> None:
        super().__init__(len(scaled), 1, tiling, ranks)
        self.smoothness = smoothness
        self._in_graph = scaled, variance
        self.z, self.variance = scaled.detach(), variance.detach().to(scaled.dtype)
        norms = self.z.square().sum(-1, keepdim=True)
        self._padded = torch.cat([self.z, torch.ones_like(norms), norms], -1)
        # |a|² + |b|² − 2ab is one fast product, but cancels where points are many lengthscales from their mean. The
        # cusp of Matérn ½ would show even its smallest rounding error.
        self._by_differences = smoothness == 0.5 or float(norms.max()) * torch.finfo(norms.dtype).eps > 1e-4
        self._variance_gradient = torch.zeros_like(self.variance)

    def block(self, rows: Points, columns: Points) -> Tensor:
        correlation, _ = self._profile(self.squared_distances(rows, columns), with_slope=False)
        return correlation.mul_(self.variance).unsqueeze(0)

    def squared_distances(self, rows: Points, columns: Points) -> Tensor:
        """Compute a tile of the squared distances between rows of `z`."""
        left, right = self._padded[rows], self._padded[columns]
        if self._by_differences:
            squares, difference = left.new_zeros(len(left), len(right)), left.new_empty(len(left), len(right))
            for first, second in zip(left.mT[:-2], right.mT[:-2].contiguous(), strict=True):
                torch.sub(first[:, None], second, out=difference)
                squares.addcmul_(difference, difference)
            return squares
        squares = left @ torch.cat([-2 * right[:, :-2], right[:, -1:], right[:, -2:-1]], -1).mT
        if rows is columns:
            squares.diagonal().zero_()
        return squares

    def among(self, sets: Tensor) -> Tensor:
        """Compute the covariance matrix of each row of `sets`, which lists points that are near one another."""
        offsets = self.z[sets].sub_(self.z[sets[:, -1:]])  # From one of their own, nothing cancels.
        products = offsets @ offsets.mT
        norms = products.diagonal(dim1=1, dim2=2).clone()
        squares = products.mul_(-2).add_(norms.unsqueeze(1)).add_(norms.unsqueeze(2))
        return self._profile(squares, with_slope=False)[0].mul_(self.variance)

    def stretch_derivatives(self, vector: Tensor) -> Tensor:
        """Differentiate K `vector` by the logarithm of a factor on each column of `z`, over this rank's tiles."""
        # Σⱼ slopeᵢⱼ (zᵢ − zⱼ)² vⱼ, with the square multiplied out.
        powers = torch.cat([torch.ones_like(self.z[:, :1]), self.z, self.z.square()], -1).mul_(vector.unsqueeze(-1))
        sums = torch.zeros_like(powers)
        for rows, columns in self.lower_triangle():
            slope = self._profile(self.squared_distances(rows, columns), with_slope=True)[1]
            if rows is columns:
                slope.diagonal().zero_()
            else:
                sums[columns].addmm_(slope.mT, powers[rows])
            sums[rows].addmm_(slope, powers[columns])
            del slope
        del powers
        zeroth, first, second = sums.split([1, self.z.size(1), self.z.size(1)], -1)
        return (zeroth * self.z).sub_(first, alpha=2).mul_(self.z).add_(second).mul_(-2 * self.variance)

    def add_gradient(self, rows: slice, columns: slice, weights: Tensor) -> None:
        correlation, slope = self._profile(self.squared_distances(rows, columns), with_slope=True)
        self._variance_gradient += torch.dot(correlation.view(-1), weights.view(-1))
        slope.mul_(weights[0])
        if rows is columns:
            slope.diagonal().zero_()
        self._moments[rows].addmm_(slope, self._padded[columns])
        self._moments[columns].addmm_(slope.mT, self._padded[rows])

    def add_pull(self, pull: Tensor, variance_gradient: Tensor) -> None:
        """Add a gradient that was computed without tiles. `pull` is Σⱼ (Wᵢⱼ + Wⱼᵢ) slopeᵢⱼ (zⱼ − zᵢ)."""
        self._moments[:, :-2].add_(pull)
        self._variance_gradient += variance_gradient

    def pending_gradients(self) -> list[tuple[Tensor, Tensor]]:
        pull = torch.addcmul(self._moments[:, :-2], self._moments[:, -2:-1], self.z, value=-1)
        return list(zip(self._in_graph, (pull.mul_(2 * self.variance), self._variance_gradient), strict=True))

    @functools.cached_property
    def _moments(self) -> Tensor:
        """The weighted slopes times `_padded`. A prediction never needs them."""
        return torch.zeros_like(self._padded)

    def _profile(self, squares: Tensor, with_slope: bool) -> tuple[Tensor, Tensor]:
        """Compute the correlation and, if asked, minus its derivative by the squared distance. They may be one."""
        furthest = -LOWEST_EXPONENT[squares.dtype]
        if self.smoothness == RBF:
            correlation = squares.clamp_(0, furthest).neg_().exp_()
            return correlation, correlation
        distance = squares.clamp_(0, furthest**2).sqrt_()
        decay = distance.neg().exp_()
        if self.smoothness == 0.5:
            # Like GPyTorch, this gives coincident points no gradient.
            return decay, distance.reciprocal_().nan_to_num_(posinf=0).mul_(decay).mul_(0.5) if with_slope else decay
        once_differentiable = torch.addcmul(decay, decay, distance)
        if self.smoothness == 1.5:
            return once_differentiable, decay.mul_(0.5) if with_slope else decay
        correlation = torch.addcmul(once_differentiable, decay.mul_(distance), distance, value=1 / 3, out=decay)
        return correlation, once_differentiable.div_(6) if with_slope else correlation
