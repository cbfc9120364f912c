"""Covariance matrices that are computed a tile at a time, and never held whole."""

import itertools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from gpytorch.kernels import Kernel, ScaleKernel
from torch import Tensor

from safefit._torch.distributed import SINGLE_RANK, Ranks

Points = slice | Tensor


class Tiling(NamedTuple):
    """The size of a tile, in input points."""

    height: int
    width: int


def spans(start: int, stop: int, length: int) -> Iterator[slice]:
    return (slice(first, min(first + length, stop)) for first in range(start, stop, length))


def unscaled(kernel: Kernel) -> tuple[Kernel, list[ScaleKernel]]:
    """Find the kernel under any number of GPyTorch's own ScaleKernels, and those."""
    scales = []
    while type(kernel) is ScaleKernel and "forward" not in vars(kernel):
        scales.append(kernel)
        kernel = kernel.base_kernel
    return kernel, scales


class Tiles:
    """The prior covariances of a group of GPs over the same number of points. Tensors have the group as first axis.

    Attributes:
        points: How many input points there are.
        outputs: How many consecutive rows of the matrix belong to each point.
        ranks: The ranks that share the tiles. Products and gradients cover only this rank's.
    """

    def __init__(self, points: int, outputs: int, tiling: Tiling, ranks: Ranks = SINGLE_RANK) -> None:
        self.points, self.outputs, self.tiling, self.ranks = points, outputs, tiling, ranks

    def block(self, rows: Points, columns: Points) -> Tensor:
        """Compute the covariance of two sets of points, with no graph. On the diagonal they are the same object."""
        raise NotImplementedError

    def add_gradient(self, rows: slice, columns: slice, weights: Tensor) -> None:
        """Differentiate `(weights * block).sum()`, into `.grad` or into what `pending_gradients` returns."""
        raise NotImplementedError

    def pending_gradients(self) -> list[tuple[Tensor, Tensor]]:
        """List tensors of the model's graph, each with the gradient that has yet to be sent back through it."""
        return []

    def lines(self, points: slice) -> slice:
        """Find the rows of the matrix that belong to `points`."""
        return slice(points.start * self.outputs, points.stop * self.outputs)

    def lower_triangle(self) -> Iterator[tuple[slice, slice]]:
        return itertools.islice(self._whole_lower_triangle(), self.ranks.rank, None, self.ranks.size)

    def _whole_lower_triangle(self) -> Iterator[tuple[slice, slice]]:
        for columns in spans(0, self.points, self.tiling.width):
            # Kernels treat x1 == x2 specially, so a tile on the diagonal is square.
            yield columns, columns
            for rows in spans(columns.stop, self.points, self.tiling.height):
                yield rows, columns

    def add_symmetric_gradient(self, weights_of: Callable[[slice, slice], Tensor], scale: float) -> None:
        """Differentiate `scale * (W * K).sum()`. `weights_of` makes a new tile of the symmetric W from matrix rows."""
        for rows, columns in self.lower_triangle():
            weights = weights_of(self.lines(rows), self.lines(columns))
            self.add_gradient(rows, columns, weights.mul_(scale if rows is columns else 2 * scale))


class AutogradTiles(Tiles):
    """Tiles of any differentiable function of two sets of points.

    Args:
        covariance: Gives a tile with the model's batch shape, or one that broadcasts to it.
        features: Pairs of a tensor in the model's graph and the detached leaf that `covariance` reads in its place.
    """

    def __init__(
        self,
        covariance: Callable[[Points, Points], Tensor],
        features: list[tuple[Tensor, Tensor]],
        batch_shape: torch.Size,
        points: int,
        outputs: int,
        tiling: Tiling,
        ranks: Ranks,
    ) -> None:
        super().__init__(points, outputs, tiling, ranks)
        self._covariance, self._features, self._batch_shape = covariance, features, batch_shape

    @torch.no_grad()
    def block(self, rows: Points, columns: Points) -> Tensor:
        return self._flattened(rows, columns)

    @torch.enable_grad()
    def add_gradient(self, rows: slice, columns: slice, weights: Tensor) -> None:
        block = self._flattened(rows, columns)
        if block.requires_grad:
            # A kernel may read a tensor that the model's forward pass made, and every tile goes back through that.
            block.backward(weights.to(block.dtype), retain_graph=True)

    def pending_gradients(self) -> list[tuple[Tensor, Tensor]]:
        return [(original, leaf.grad) for original, leaf in self._features if leaf.grad is not None]

    def _flattened(self, rows: Points, columns: Points) -> Tensor:
        block = self._covariance(rows, columns)
        return block.expand(*self._batch_shape, -1, -1).reshape(-1, *block.shape[-2:])


def add_product(target: Tensor, left: Tensor, right: Tensor, weight: float = 1.0) -> None:
    """`target += weight * left @ right`, in place. BLAS's batched product is the slower one for a single matrix."""
    if len(target) == 1:
        target[0].addmm_(left[0], right[0], alpha=weight)
    else:
        target.baddbmm_(left, right, alpha=weight)
