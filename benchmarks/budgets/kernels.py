"""The kernels that GPyTorch and BoTorch ship, each made for `d` columns in the unit cube."""

from collections.abc import Callable
from typing import Any

import torch
from botorch.models.kernels import categorical, downsampling, exponential_decay, infinite_width_bnn
from botorch.models.kernels.contextual_sac import SACKernel
from botorch.models.kernels.linear_truncated_fidelity import LinearTruncatedFidelityKernel
from botorch.models.kernels.orthogonal_additive_kernel import OrthogonalAdditiveKernel
from gpytorch import kernels


def _smooth(kind: Any, d: int, **options: Any) -> Any:
    kernel = kind(ard_num_dims=d, **options)
    kernel.lengthscale = 0.5 * d**0.5
    return kernel


def rbf(d: int) -> Any:
    return kernels.ScaleKernel(_smooth(kernels.RBFKernel, d))


class _InUnitBall(kernels.CylindricalKernel):
    def forward(self, x1: torch.Tensor, x2: torch.Tensor, **params: Any) -> Any:
        scale = 1.5 * x1.size(-1) ** 0.5
        return super().forward(x1 / scale, x2 / scale, **params)


# These serve any number of columns.
WIDE: dict[str, Callable[[int], Any]] = {
    "rbf": rbf,
    "matern 1/2": lambda d: kernels.ScaleKernel(_smooth(kernels.MaternKernel, d, nu=0.5)),
    "matern 5/2": lambda d: _smooth(kernels.MaternKernel, d),
    "rational quadratic": lambda d: kernels.ScaleKernel(_smooth(kernels.RQKernel, d)),
    "linear": lambda d: kernels.LinearKernel(),
    "polynomial": lambda d: kernels.PolynomialKernel(2, active_dims=range(min(d, 20))),
    "sum": lambda d: rbf(d) + kernels.LinearKernel() + kernels.ConstantKernel(),
    "product": lambda d: rbf(d) * kernels.MaternKernel(1.5, active_dims=[0]),
    "random features": lambda d: kernels.ScaleKernel(kernels.RFFKernel(128, num_dims=d)),
    "spectral delta": lambda d: kernels.SpectralDeltaKernel(d, num_deltas=64),
    "infinite network": lambda d: infinite_width_bnn.InfiniteWidthBNNKernel(2),
    "cosine": lambda d: rbf(d) + kernels.CosineKernel(active_dims=[0]),
    "decay": lambda d: rbf(d) * exponential_decay.ExponentialDecayKernel(active_dims=[0]),
    "downsampling": lambda d: rbf(d) * downsampling.DownsamplingKernel(active_dims=[0]),
    "cylindrical": lambda d: _InUnitBall(3, kernels.MaternKernel()),
}
# These make a matrix for each column, or are valid in a few only.
NARROW: dict[str, Callable[[int], Any]] = {
    "periodic": lambda d: kernels.ScaleKernel(kernels.PeriodicKernel(ard_num_dims=d)),
    "piecewise polynomial": lambda d: _smooth(kernels.PiecewisePolynomialKernel, d),
    "spectral mixture": lambda d: kernels.SpectralMixtureKernel(2, ard_num_dims=d),
    "arc": lambda d: kernels.ArcKernel(kernels.MaternKernel(), ard_num_dims=d),
    "additive structure": lambda d: kernels.AdditiveStructureKernel(kernels.RBFKernel(), d),
    "product structure": lambda d: kernels.ProductStructureKernel(kernels.RBFKernel(), d),
    "newton-girard": lambda d: kernels.NewtonGirardAdditiveKernel(kernels.RBFKernel(ard_num_dims=d), d, 2),
    "symmetrised KL": lambda d: rbf(d) + kernels.GaussianSymmetrizedKLKernel(active_dims=[0, 1]),
    "categorical": lambda d: rbf(d) + categorical.CategoricalKernel(),
    "truncated fidelity": lambda d: LinearTruncatedFidelityKernel([d - 1], dimension=d),
    "orthogonal additive": lambda d: OrthogonalAdditiveKernel(
        base_kernel=kernels.RBFKernel(), dim=d, dtype=torch.float64
    ),
    "contextual": lambda d: SACKernel({"first": [0], "last": [d - 1]}, torch.Size()),
}
EVERY = WIDE | NARROW
