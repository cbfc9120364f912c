"""Telling what structure GPyTorch gives a covariance, and whether tiles would have the same entries."""

import math
from collections.abc import Iterable
from types import UnionType
from typing import NamedTuple

import torch
from gpytorch import kernels
from gpytorch.distributions import MultivariateNormal
from gpytorch.lazy import LazyEvaluatedKernelTensor
from gpytorch.likelihoods import GaussianLikelihood
from gpytorch.mlls import ExactMarginalLogLikelihood
from gpytorch.models import ExactGP
from linear_operator import operators
from torch import Tensor

from safefit._gp.kernels.prior import forward, lazy_kernel
from safefit._gp.kernels.sizing import Structure, Survey
from safefit._gp.kernels.tiles import Tiles
from safefit._torch.precision import full_precision


class Grid(NamedTuple):
    """A grid kernel on all its rows. It is a product over the axes there, which not every base kernel is elsewhere."""

    structure: Structure
    factors: tuple[int, ...]
    is_like_its_tiles: bool


def structure_of(model: ExactGP, few: MultivariateNormal, points: int) -> tuple[Structure, tuple[int, ...]]:
    """Find the structure from the prior at a few rows, and the orders that Kronecker factors have at all `points`."""
    lazy = lazy_kernel(few)
    covariance = (few.lazy_covariance_matrix if lazy is None else lazy).evaluate_kernel()
    if isinstance(covariance, operators.LowRankRootLinearOperator):
        return Structure.LOW_RANK, ()
    if isinstance(covariance, operators.KroneckerProductLinearOperator) and not _has(model, kernels.GridKernel):
        factors = (points, *(factor.size(-1) for factor in covariance.linear_ops[1:]))
        return Structure.LOW_RANK if _has(model, kernels.InducingPointKernel) else Structure.KRONECKER, factors
    if _has(model, kernels.GridKernel | kernels.InducingPointKernel):
        return Structure.INTERPOLATED, ()
    return Structure.NONE, ()


def interpolation_points(model: ExactGP) -> int:
    grids = [module.grid for module in model.modules() if isinstance(module, kernels.GridInterpolationKernel)]
    return sum(math.prod(len(axis) for axis in grid) for grid in grids)


def grid_of(mll: ExactMarginalLogLikelihood, shapes: Survey) -> Grid | None:
    """Look at a grid kernel that does not interpolate. Its structure shows only on all the rows, and is small there."""
    model = mll.model
    grids = [module for module in model.modules() if isinstance(module, kernels.GridKernel)]
    if not grids or any(grid.interpolation_mode for grid in grids) or _has(model, kernels.InducingPointKernel):
        return None
    if all(len(grid.full_grid) != model.train_inputs[0].size(-2) for grid in grids):
        return Grid(Structure.NONE, (), True)
    lazy = lazy_kernel(forward(model, model.train_inputs))
    whole, x = lazy.evaluate_kernel(), lazy.x1
    of_first = LazyEvaluatedKernelTensor(x, x[..., :1, :], lazy.kernel, **lazy.params).to_dense()
    is_like_its_tiles = agree(of_first, whole @ torch.eye(*of_first.shape[-2:], dtype=x.dtype, device=x.device))
    # Where GPyTorch is set to iterate, its products with the grid's factors are far faster than any with tiles.
    is_like_its_tiles = is_like_its_tiles and not shapes.upstream_iterates
    is_product = isinstance(whole, operators.KroneckerProductLinearOperator)
    if is_product and type(mll.likelihood) is GaussianLikelihood and not shapes.predicting:  # Its variances iterate.
        return Grid(Structure.GRID, tuple(factor.size(-1) for factor in whole.linear_ops), is_like_its_tiles)
    return Grid(Structure.INTERPOLATED, (), is_like_its_tiles)


@full_precision()
def is_same_in_tiles(groups: Iterable[tuple[slice, Tiles]], expected: Tensor) -> bool:
    """Tell whether the tiles of a single group make up `expected`."""
    ((_, tiles),) = groups
    expected = expected.reshape(-1, *expected.shape[-2:])
    pairs = ((tiles.block(r, c), expected[:, tiles.lines(r), tiles.lines(c)]) for r, c in tiles.lower_triangle())
    return all(agree(ours, theirs, expected) for ours, theirs in pairs)


def agree(ours: Tensor, theirs: Tensor, whole: Tensor | None = None) -> bool:
    """Compare to half the digits of the largest entry. NaN is the fit's to report, so it counts as agreement."""
    largest = (theirs if whole is None else whole).abs().max()
    return not (ours - theirs).abs().max() > 20 * torch.finfo(theirs.dtype).eps ** 0.5 * largest


def _has(model: ExactGP, kind: type | UnionType) -> bool:
    return any(isinstance(module, kind) for module in model.modules())
