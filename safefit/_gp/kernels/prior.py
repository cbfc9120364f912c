"""A model's prior, taken apart into a mean and tiles of covariance."""

import copy
import enum
from collections.abc import Iterator, Sequence
from typing import Any

import gpytorch
import torch
from gpytorch.distributions import MultitaskMultivariateNormal, MultivariateNormal
from gpytorch.lazy import LazyEvaluatedKernelTensor
from gpytorch.models import ExactGP
from linear_operator.operators import BlockInterleavedLinearOperator, DiagLinearOperator
from torch import Tensor

from safefit._gp.kernels.stationary import StationaryTiles, recognise
from safefit._gp.kernels.tiles import AutogradTiles, Points, Tiles, Tiling, spans
from safefit._torch.distributed import SINGLE_RANK, Ranks


class Route(enum.Enum):
    """Where tiles come from."""

    STATIONARY = "tuned tiles"
    KERNEL = "tiles of the kernel"
    FORWARD = "tiles of the model's forward pass"


def forward(model: ExactGP, inputs: Sequence[Tensor]) -> MultivariateNormal:
    """Compute the prior at any inputs. `ExactGP.__call__` insists on the training inputs."""
    return gpytorch.Module.__call__(model, *inputs)


def lazy_kernel(distribution: MultivariateNormal) -> LazyEvaluatedKernelTensor:
    """Find the unevaluated kernel that is the covariance, or that of each of several independent tasks; or None."""
    covariance = distribution.lazy_covariance_matrix
    if type(covariance) is BlockInterleavedLinearOperator:
        covariance = covariance.base_linear_op
    if type(covariance) is not LazyEvaluatedKernelTensor or covariance.last_dim_is_batch:
        return None
    return covariance if covariance.x1 is covariance.x2 or torch.equal(covariance.x1, covariance.x2) else None


class Prior:
    """The prior of `model` at `inputs`, with the graph of its mean and features and none over pairs of points.

    Attributes:
        mean: In the shape of the targets.
        outputs: Rows of the covariance matrix for each point.
    """

    def __init__(
        self,
        model: ExactGP,
        inputs: Sequence[Tensor],
        route: Route,
        tiling: Tiling,
        whole: MultivariateNormal | None = None,
        ranks: Ranks = SINGLE_RANK,
    ) -> None:
        self._model, self._inputs, self._route, self._tiling, self._ranks = model, inputs, route, tiling, ranks
        self.points = inputs[0].size(-2)
        if route is Route.FORWARD:
            means = []
            for rows in spans(0, self.points, tiling.width):
                distribution = forward(model, [x[..., rows, :] for x in inputs])
                means.append(distribution.mean)
            self.mean = torch.cat(means, -len(distribution.event_shape))
            self._lazy: Any = None
        else:
            distribution = forward(model, inputs) if whole is None else whole
            self.mean, self._lazy = distribution.mean, lazy_kernel(distribution)
            if self._lazy is None:
                raise RuntimeError("The model's covariance was a lazy kernel on a few rows, but is not on all of them.")
        self._kind = type(distribution)
        self._multitask = isinstance(distribution, MultitaskMultivariateNormal)
        self.tasks_apart = self._lazy is not None and self._lazy is not distribution.lazy_covariance_matrix
        self.outputs = self.mean.size(-1) if self._multitask and not self.tasks_apart else 1
        self._batch_shape = distribution.batch_shape

    @property
    def event_shape(self) -> torch.Size:
        return self.mean.shape[-2 if self._multitask else -1 :]

    def stretched_to(self, points: int) -> "Prior":
        """Make a prior with the shapes that this one would have at more points, for trying out a likelihood."""
        shape = list(self.mean.shape)
        shape[-len(self.event_shape)] = points
        stretched = copy.copy(self)
        stretched.mean = self.mean.new_zeros(shape)
        return stretched

    def without_covariance(self) -> MultivariateNormal:
        """Make a stand-in whose marginal under a Gaussian likelihood has only the noise as its covariance."""
        zeros = torch.zeros_like(self.mean.flatten(-2) if self._multitask else self.mean)
        return self._kind(self.mean, DiagLinearOperator(zeros))

    def by_matrix(self, *tensors: Tensor) -> list[Tensor]:
        """Broadcast tensors in the shape of the targets, with the rows of one covariance matrix as their last axis."""
        event = self.event_shape
        shape = torch.broadcast_shapes((*self._batch_shape, *event), *(tensor.shape for tensor in tensors))
        expanded = [tensor.expand(shape) for tensor in tensors]
        if self.tasks_apart:
            return [tensor.mT for tensor in expanded]
        return [tensor.flatten(-len(event)) for tensor in expanded]

    def as_targets(self, flat: Tensor) -> Tensor:
        return flat.unflatten(-1, self.mean.shape[-2:]) if self._multitask else flat

    def by_model(self, values: Tensor) -> Tensor:
        """Add up values for each covariance matrix to one for each model of the batch."""
        return values.sum(-1) if self.tasks_apart else values

    def groups(self, batch_shape: torch.Size, dtype: torch.dtype) -> Iterator[tuple[slice, Tiles]]:
        """Yield the tiles of the flattened batch, in groups that are solved one after another."""
        if self._route is not Route.STATIONARY:
            yield slice(None), self._autograd_tiles(batch_shape)
            return
        kernel = recognise(self._lazy.kernel)
        assert kernel is not None
        scaled = kernel.scaled(self._lazy.x1.to(dtype))
        members = scaled.expand(*batch_shape, -1, -1).reshape(-1, *scaled.shape[-2:]).unbind()
        variances = kernel.variance().to(dtype).expand(batch_shape).reshape(-1).unbind()
        for index, (z, variance) in enumerate(zip(members, variances, strict=True)):
            yield slice(index, index + 1), StationaryTiles(kernel.smoothness, z, variance, self._tiling, self._ranks)

    def _autograd_tiles(self, batch_shape: torch.Size) -> Tiles:
        originals = self._inputs if self._lazy is None else [self._lazy.x1]
        leaves = [x.detach().requires_grad_(x.requires_grad) for x in originals]

        def of_kernel(rows: Points, columns: Points) -> Tensor:
            left = leaves[0][..., rows, :]
            right = left if rows is columns else leaves[0][..., columns, :]
            return LazyEvaluatedKernelTensor(left, right, self._lazy.kernel, **self._lazy.params).to_dense()

        def of_forward(rows: Points, columns: Points) -> Tensor:
            parts = [[x[..., points, :] for points in ([rows] if rows is columns else [rows, columns])] for x in leaves]
            joint = forward(self._model, [torch.cat(pair, -2) for pair in parts]).lazy_covariance_matrix.to_dense()
            height = parts[0][0].size(-2) * self.outputs
            return joint if rows is columns else joint[..., :height, height:]

        covariance = of_forward if self._lazy is None else of_kernel
        features = list(zip(originals, leaves, strict=True))
        return AutogradTiles(covariance, features, batch_shape, self.points, self.outputs, self._tiling, self._ranks)
