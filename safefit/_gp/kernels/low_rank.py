"""Covariances F Fᵀ whose root F has few columns, and is computed a chunk of rows at a time.

That covers SGPR (Titsias 2009), random Fourier features and linear kernels.
"""

import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from gpytorch import kernels, settings
from gpytorch.lazy import LazyEvaluatedKernelTensor
from linear_operator import to_dense
from linear_operator.operators import RootLinearOperator
from linear_operator.utils.cholesky import psd_safe_cholesky
from torch import Tensor
from torch.autograd.function import once_differentiable

from safefit._gp.kernels.stationary import StationaryTiles, recognise
from safefit._gp.kernels.tiles import Points, Tiles, Tiling, spans, unscaled


class Rows(NamedTuple):
    """Some points of a low-rank prior, whose covariance is `root` `root`ᵀ + diag(`diagonal`).

    Attributes:
        deficit: The variance that inducing points leave unexplained, which the collapsed bound penalises.
    """

    root: Tensor
    diagonal: Tensor
    deficit: Tensor


class Root:
    """The root that a kernel gives of its own accord, under any number of ScaleKernels."""

    def __init__(self, kernel: kernels.Kernel, params: Mapping[str, object]) -> None:
        (self._kernel, self._scales), self._params = unscaled(kernel), params

    def at(self, x: Tensor) -> Rows:
        root, diagonal, deficit = self._unscaled_at(x)
        for scale in self._scales:
            variance = scale.outputscale.unsqueeze(-1)
            root, diagonal = root * variance.sqrt().unsqueeze(-1), diagonal * variance
        return Rows(root, diagonal, deficit)

    def _unscaled_at(self, x: Tensor) -> Rows:
        covariance = LazyEvaluatedKernelTensor(x, x, self._kernel, **self._params).evaluate_kernel()
        if not isinstance(covariance, RootLinearOperator):
            raise NotImplementedError("its covariance is not always of low rank")
        root = covariance.root.to_dense()
        zeros = root.new_zeros(()).expand(root.shape[:-1])
        return Rows(root, zeros, zeros)

    def pending_gradients(self) -> list[tuple[Tensor, Tensor]]:
        return []


class NystromRoot(Root):
    """K(x, Z) U⁻¹ for inducing points Z, where UᵀU = K(Z, Z) with GPyTorch's jitter."""

    def __init__(self, kernel: kernels.Kernel) -> None:
        super().__init__(kernel, {})
        self._is_training, self._corrects = self._kernel.training, settings.sgpr_diagonal_correction.on()
        points = self._kernel.inducing_points
        self._in_graph = to_dense(self._kernel.base_kernel(points, points))
        self._factor = psd_safe_cholesky(self._in_graph.detach(), upper=True)
        self._moments: Tensor | None = None

    def _unscaled_at(self, x: Tensor) -> Rows:
        base = self._kernel.base_kernel
        root = _whitened(_between(base, x, self._kernel.inducing_points), self._factor)
        if root.requires_grad and self._in_graph.requires_grad:
            root.register_hook(functools.partial(self._add_moments, root.detach()))
        deficit = to_dense(base(x, diag=True)) - torch.linalg.vecdot(root, root)
        diagonal = zeros = deficit.new_zeros(()).expand(deficit.shape)
        if not self._is_training:
            diagonal, deficit = deficit.clamp_min(0) if self._corrects else zeros, zeros
        return Rows(root, diagonal, deficit)

    def pending_gradients(self) -> list[tuple[Tensor, Tensor]]:
        """The loss depends on the root F only through F Fᵀ, so its gradient by K(Z, Z) is −½ U⁻¹ Fᵀ (∂F) U⁻ᵀ."""
        if self._moments is None:
            return []
        half = torch.linalg.solve_triangular(self._factor, self._moments + self._moments.mT, upper=True)
        return [(self._in_graph, torch.linalg.solve_triangular(self._factor, half.mT, upper=True).div_(-4))]

    def _add_moments(self, root: Tensor, gradient: Tensor) -> None:
        moments = (root.mT @ gradient).sum_to_size(self._factor.shape)
        self._moments = moments if self._moments is None else self._moments.add_(moments)


def _whitened(cross: Tensor, factor: Tensor) -> Tensor:
    """Solve from the right. A batch that shares one factor is further rows, or the factor would be copied for each."""
    rows = cross.flatten(0, -2) if factor.dim() == 2 else cross
    solved = torch.linalg.solve_triangular(factor, rows, upper=True, left=False)
    return solved.unflatten(0, cross.shape[:-1]) if factor.dim() == 2 else solved


def _between(kernel: kernels.Kernel, x: Tensor, points: Tensor) -> Tensor:
    lazy, tuned = kernel(x, points), recognise(kernel)
    # Tuned tiles of Matérn ½ go column by column, and serve one GP at a time.
    if tuned is None or tuned.smoothness == 0.5 or lazy.dim() > 2 or not isinstance(lazy, LazyEvaluatedKernelTensor):
        return to_dense(lazy)
    scaled = tuned.scaled(torch.cat([lazy.x1, lazy.x2]))
    return _TunedBlock.apply(scaled, tuned.variance().to(scaled.dtype), tuned.smoothness, len(x))


class _TunedBlock(torch.autograd.Function):
    """The covariance of the first rows of `scaled` with the rest, which keeps no array of its size for the gradient."""

    @staticmethod
    def forward(ctx: Any, scaled: Tensor, variance: Tensor, smoothness: float, rows: int) -> Tensor:
        ctx.save_for_backward(scaled, variance)
        ctx.smoothness, ctx.spans = smoothness, (slice(0, rows), slice(rows, len(scaled)))
        return StationaryTiles(smoothness, scaled, variance, Tiling(rows, len(scaled))).block(*ctx.spans)[0]

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *weights: Tensor) -> tuple[Tensor | None, ...]:
        (scaled, variance), (rows, columns) = ctx.saved_tensors, ctx.spans
        tiles = StationaryTiles(ctx.smoothness, scaled, variance, Tiling(rows.stop, len(scaled)))
        tiles.add_gradient(rows, columns, weights[0].contiguous().unsqueeze(0))
        return *(gradient for _, gradient in tiles.pending_gradients()), None, None


def inducing_kernel(kernel: kernels.Kernel) -> kernels.InducingPointKernel | None:
    """Find the kernel of SGPR, if that is exactly what stands under any number of ScaleKernels."""
    inner, _ = unscaled(kernel)
    return inner if type(inner) is kernels.InducingPointKernel and "forward" not in vars(inner) else None


def root_of(kernel: kernels.Kernel, params: Mapping[str, object]) -> Root:
    return Root(kernel, params) if inducing_kernel(kernel) is None else NystromRoot(kernel)


class LowRankTiles(Tiles):
    """The rows of a root, `tiling.height` at a time.

    Args:
        penalties: What the bound charges for each point's deficit, as part of the model's graph. None is nothing.
    """

    def __init__(
        self, root: Root, x: Tensor, penalties: Tensor | None, batch_shape: torch.Size, tiling: Tiling
    ) -> None:
        super().__init__(x.size(-2), 1, tiling)
        self._root, self._x, self._batch_shape = root, x, batch_shape
        self._penalties = penalties
        if penalties is not None:
            self._penalties = penalties.expand(*batch_shape, self.points).reshape(-1, self.points)

    def chunks(self) -> Iterator[slice]:
        return spans(0, self.points, self.tiling.height)

    @torch.no_grad()
    def rows(self, points: Points) -> Rows:
        return self._flattened(self._x[..., points, :])

    def block(self, rows: Points, columns: Points) -> Tensor:
        left = self.rows(rows)
        if rows is columns:
            return torch.baddbmm(left.diagonal.diag_embed(), left.root, left.root.mT)
        return left.root @ self.rows(columns).root.mT

    def penalty(self, points: slice, deficit: Tensor) -> Tensor | float:
        """Compute these points' part of the trace term of the collapsed bound."""
        return 0.0 if self._penalties is None else (self._penalties[:, points].detach() * deficit).sum(-1)

    def add_root_gradient(self, points: slice, weights_of: Callable[[Tensor], Tensor], scale: float) -> None:
        """Differentiate `scale` times (the penalty + 2 `(weights_of(root) * root).sum()`), with the weights fixed."""
        x = self._x[..., points, :].detach().requires_grad_(self._x.requires_grad)
        with torch.enable_grad():
            root, _, deficit = self._flattened(x)
        pairs = [(root, weights_of(root.detach()).mul_(2 * scale).to(root.dtype))]
        if self._penalties is not None:
            pairs.append((deficit, (scale * self._penalties[:, points].detach()).to(deficit.dtype)))
            self._deficits[:, points].add_(deficit.detach(), alpha=scale)
        if wanted := [pair for pair in pairs if pair[0].requires_grad]:
            # A kernel may read a tensor that the model's forward pass made, and every chunk goes back through that.
            tensors, gradients = zip(*wanted, strict=True)
            torch.autograd.backward(tensors, gradients, retain_graph=True)
        if x.grad is not None:
            self._x_gradient[..., points, :].add_(x.grad)

    def pending_gradients(self) -> list[tuple[Tensor, Tensor]]:
        pending = [(self._x, self._x_gradient)] if self._x.requires_grad else []
        pending += [] if self._penalties is None else [(self._penalties, self._deficits)]
        return pending + self._root.pending_gradients()

    @functools.cached_property
    def _x_gradient(self) -> Tensor:
        return self._x.new_zeros(self._x.shape)

    @functools.cached_property
    def _deficits(self) -> Tensor:
        return self._x.new_zeros(self._batch_shape.numel(), self.points)

    def _flattened(self, x: Tensor) -> Rows:
        root, *vectors = self._root.at(x)
        root = root.expand(*self._batch_shape, -1, -1).reshape(-1, *root.shape[-2:])
        return Rows(root, *(vector.expand(*self._batch_shape, -1).reshape(len(root), -1) for vector in vectors))
