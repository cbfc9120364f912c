"""A model's prior, taken apart into a mean and tiles of covariance."""

import copy
import enum
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import gpytorch
import torch
from gpytorch.distributions import MultitaskMultivariateNormal, MultivariateNormal
from gpytorch.kernels import Kernel
from gpytorch.lazy import LazyEvaluatedKernelTensor
from gpytorch.likelihoods import Likelihood
from gpytorch.models import ExactGP
from linear_operator.operators import BlockInterleavedLinearOperator, DiagLinearOperator
from torch import Tensor

from safefit._gp.kernels.kronecker import KroneckerTiles, as_multitask
from safefit._gp.kernels.low_rank import LowRankTiles, inducing_kernel, root_of
from safefit._gp.kernels.stationary import StationaryTiles, recognise
from safefit._gp.kernels.tiles import AutogradTiles, Points, Tiles, Tiling, spans
from safefit._gp.upstream.caches import drop_caches
from safefit._torch.distributed import SINGLE_RANK, Ranks


class Route(enum.Enum):
    """Where tiles come from."""

    STATIONARY = "tuned tiles"
    KERNEL = "tiles of the kernel"
    FORWARD = "tiles of the model's forward pass"
    KRONECKER = "tiles of the data kernel"
    LOW_RANK = "chunks of the root"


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


def route_by_type(kernel: Kernel, params: Mapping[str, object]) -> Route:
    """Find the route that a kernel's type proves, or else the one that serves any whose tiles pass a trial."""
    if params:
        return Route.KERNEL
    return Route.STATIONARY if recognise(kernel) else Route.LOW_RANK if inducing_kernel(kernel) else Route.KERNEL


class Covariance:
    """A kernel at some points, as a source of tiles.

    Attributes:
        x: The kernel's inputs, which are part of the model's graph.
        root: What gives the rows of its root, on the low-rank route.
    """

    def __init__(self, kernel: Kernel, x: Tensor, params: Mapping[str, object], route: Route) -> None:
        self.kernel, self.x, self.params, self.route = kernel, x, params, route
        self.root = root_of(kernel, params) if route is Route.LOW_RANK else None
        self.inducing = inducing_kernel(kernel) if route is Route.LOW_RANK else None

    @classmethod
    def of_data(cls, lazy: LazyEvaluatedKernelTensor) -> "Covariance":
        """Take the factor over the points out of a multi-task kernel."""
        multitask = as_multitask(lazy.kernel)
        assert multitask is not None
        return cls(multitask.data, lazy.x1, lazy.params, route_by_type(multitask.data, lazy.params))

    def between(self, left: Tensor, right: Tensor) -> LazyEvaluatedKernelTensor:
        return LazyEvaluatedKernelTensor(left, right, self.kernel, **self.params)

    def groups(
        self,
        batch_shape: torch.Size,
        dtype: torch.dtype,
        tiling: Tiling,
        ranks: Ranks = SINGLE_RANK,
        penalties: Tensor | None = None,
    ) -> Iterator[tuple[slice, Tiles]]:
        """Yield the tiles of the flattened batch, in groups that are solved one after another."""
        if self.root is not None:
            yield slice(None), LowRankTiles(self.root, self.x, penalties, batch_shape, tiling)
        elif self.route is not Route.STATIONARY:
            yield slice(None), self._autograd_tiles(batch_shape, tiling, ranks)
        else:
            kernel = recognise(self.kernel)
            assert kernel is not None
            scaled = kernel.scaled(self.x.to(dtype))
            members = scaled.expand(*batch_shape, -1, -1).reshape(-1, *scaled.shape[-2:]).unbind()
            variances = kernel.variance().to(dtype).expand(batch_shape).reshape(-1).unbind()
            for index, (z, variance) in enumerate(zip(members, variances, strict=True)):
                yield slice(index, index + 1), StationaryTiles(kernel.smoothness, z, variance, tiling, ranks)

    def _autograd_tiles(self, batch_shape: torch.Size, tiling: Tiling, ranks: Ranks) -> Tiles:
        leaf = self.x.detach().requires_grad_(self.x.requires_grad)

        def tile(rows: Points, columns: Points) -> Tensor:
            left = leaf[..., rows, :]
            return self.between(left, left if rows is columns else leaf[..., columns, :]).to_dense()

        outputs = self.kernel.num_outputs_per_input(leaf, leaf)
        return AutogradTiles(tile, [(self.x, leaf)], batch_shape, leaf.size(-2), outputs, tiling, ranks)


class Prior:
    """The prior of `model` at `inputs`, with the graph of its mean and features and none over pairs of points.

    Attributes:
        mean: In the shape of the targets.
        outputs: Rows of the covariance matrix for each point.
        covariance: Its kernel, or the data kernel of a Kronecker product. The forward route has none.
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
        self._model, self.inputs, self.route, self.tiling, self._ranks = model, inputs, route, tiling, ranks
        self.covariance: Covariance | None = None
        self._penalties: Tensor | None = None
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
            self.covariance = (
                Covariance.of_data(self._lazy)
                if route is Route.KRONECKER
                else Covariance(self._lazy.kernel, self._lazy.x1, self._lazy.params, route)
            )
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
        stretched.mean = self.mean.new_zeros(()).expand(shape)
        return stretched

    def without_covariance(self) -> MultivariateNormal:
        """Make a stand-in whose marginal under a Gaussian likelihood has only the noise as its covariance."""
        zeros = self.mean.new_zeros(()).expand_as(self.mean)
        zeros = zeros.flatten(-2) if self._multitask else zeros
        return self._kind(self.mean, DiagLinearOperator(zeros))

    def observed(
        self, likelihood: Likelihood, arguments: Sequence[object], kwargs: Mapping[str, object]
    ) -> tuple[Tensor, Tensor]:
        """Compute the mean of the observations and the variance of their noise, which broadcast with the targets.

        What else the likelihood contributes goes into the tiles of `groups`, so this comes first.
        """
        inducing = self.covariance.inducing if self.covariance and self.covariance.kernel.training else None
        if inducing is not None:
            drop_caches(inducing)  # The tiles add the trace term, so one from an earlier forward pass must go.
        mean, noise, self._correlated_noise = self._observed(likelihood, arguments, kwargs)
        if inducing is not None:
            is_same = inducing.likelihood is likelihood and not kwargs  # A deep copy of it keeps the original's.
            penalties = (noise if is_same else self._observed(inducing.likelihood, arguments, {})[1]).reciprocal()
            # Each task goes through the data's tiles once, and takes an equal share of the term.
            self._penalties = penalties.mean(-1) if self.route is Route.KRONECKER else penalties
        return mean, noise

    def _observed(
        self, likelihood: Likelihood, arguments: Sequence[object], kwargs: Mapping[str, object]
    ) -> tuple[Tensor, Tensor, Any]:
        if self.route is Route.KRONECKER:  # Every point has the same noise, which may be correlated among its tasks.
            one_point = likelihood(self.stretched_to(1).without_covariance(), *arguments, **kwargs)
            noise = one_point.lazy_covariance_matrix.to_dense()
            variances = noise.diagonal(dim1=-1, dim2=-2)
            return self.mean, variances.unsqueeze(-2), noise - variances.diag_embed()
        marginal = likelihood(self.without_covariance(), *arguments, **kwargs)
        if not isinstance(marginal.lazy_covariance_matrix, DiagLinearOperator):
            raise NotImplementedError("the likelihood's noise is correlated")
        return marginal.mean, self.as_targets(marginal.lazy_covariance_matrix.diagonal()), None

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
        if self.covariance is None:
            yield slice(None), self._tiles_of_forward(batch_shape)
            return
        groups = self.covariance.groups(batch_shape, dtype, self.tiling, self._ranks, self._penalties)
        if self.route is not Route.KRONECKER:
            yield from groups
            return
        multitask = as_multitask(self._lazy.kernel)
        assert multitask is not None
        tasks, noise = (
            matrix.to(dtype).expand(*batch_shape, -1, -1).reshape(-1, self.outputs, self.outputs)
            for matrix in (multitask.task_covariance(), self._correlated_noise)
        )
        for group, data in groups:
            yield group, KroneckerTiles(data, tasks[group], noise[group])

    def _tiles_of_forward(self, batch_shape: torch.Size) -> Tiles:
        leaves = [x.detach().requires_grad_(x.requires_grad) for x in self.inputs]

        def tile(rows: Points, columns: Points) -> Tensor:
            parts = [[x[..., points, :] for points in ([rows] if rows is columns else [rows, columns])] for x in leaves]
            joint = forward(self._model, [torch.cat(pair, -2) for pair in parts]).lazy_covariance_matrix.to_dense()
            height = parts[0][0].size(-2) * self.outputs
            return joint if rows is columns else joint[..., :height, height:]

        features = list(zip(self.inputs, leaves, strict=True))
        return AutogradTiles(tile, features, batch_shape, self.points, self.outputs, self.tiling, self._ranks)
