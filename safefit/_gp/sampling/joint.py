"""A model's own posterior at any subset of the points. It knows nothing of the model, so it serves every GP."""

import dataclasses
import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from gpytorch.distributions import MultitaskMultivariateNormal, MultivariateNormal
from torch import Tensor

from safefit._gp.kernels.tiles import Points
from safefit._gp.upstream.interruptions import active_dims_kept
from safefit._gp.upstream.models import stored_noise
from safefit._gp.upstream.posteriors import gaussian_in
from safefit._gp.upstream.private import GaussianLikelihoodBase, is_interleaved

_TRIAL_POINTS = 6


class Layout(NamedTuple):
    """How a posterior falls into independent Gaussians, whose covariances have the axes (batch, `apart`, row, row).

    Attributes:
        batch: The number of members of the flattened batch.
        apart: The number of outputs, if they are independent, and else 1.
        rows: How many consecutive rows of a covariance matrix belong to each point.
    """

    batch: int
    apart: int
    rows: int

    @property
    def matrices(self) -> int:
        return self.batch * self.apart


class Piece:
    """The posterior at some points.

    Attributes:
        source: What the model returned.
        gaussian: What is drawn before the `transforms`, or None if only `source` knows how to draw.
    """

    def __init__(
        self, source: Any, gaussian: MultivariateNormal | None, transforms: list[Callable[[Tensor], Tensor]], count: int
    ) -> None:
        self.source, self.gaussian, self._transforms, self._count = source, gaussian, transforms, count

    @property
    def _normal(self) -> MultivariateNormal:
        assert self.gaussian is not None
        return self.gaussian

    @property
    def _outputs(self) -> int:
        return self._normal.num_tasks if isinstance(self._normal, MultitaskMultivariateNormal) else 1

    @property
    def mean(self) -> Tensor:
        return self._normal.mean

    @property
    def axis(self) -> int:
        """The axis of the points in finished samples."""
        return 1 + len(self._normal.batch_shape)

    @functools.cached_property
    def _dense(self) -> Tensor:
        """The covariance, with the axes (batch, point, output, point, output)."""
        dense = self._normal.lazy_covariance_matrix.to_dense()
        dense, outputs = dense.expand(*self._normal.batch_shape, -1, -1), self._outputs
        points = dense.size(-1) // outputs
        if is_interleaved(self._normal):
            return dense.reshape(-1, points, outputs, points, outputs)
        return dense.reshape(-1, outputs, points, outputs, points).permute(0, 2, 1, 4, 3)

    def layout(self) -> Layout:
        batch, points, outputs = self._dense.shape[:3]
        is_apart = outputs == 1 or bool(
            self._dense.count_nonzero() == self._dense.diagonal(dim1=2, dim2=4).count_nonzero()
        )
        # Some input transforms turn each point into several.
        return Layout(batch, outputs if is_apart else 1, points // self._count * (1 if is_apart else outputs))

    def covariance(self, layout: Layout) -> Tensor:
        if layout.apart > 1:
            return self._dense.diagonal(dim1=2, dim2=4).movedim(-1, 1)
        return self._dense.flatten(3).flatten(1, 2).unsqueeze(1)

    def variance(self, layout: Layout) -> Tensor:
        """Compute the diagonals of `covariance`. The distribution's own `variance` would clamp the small ones."""
        flat = self._normal.lazy_covariance_matrix.diagonal(dim1=-1, dim2=-2).expand(*self._normal.batch_shape, -1)
        flat = flat if is_interleaved(self._normal) else flat.unflatten(-1, (self._outputs, -1)).mT
        return flat.reshape(layout.batch, -1, layout.apart).mT

    def finish(self, centred: Tensor) -> Tensor:
        """Turn draws of mean zero, with the axes (sample, batch, row, `apart`), into what `rsample` would return."""
        samples = centred.reshape(len(centred), *self.mean.shape) + self.mean
        if self.source is not self.gaussian and not isinstance(self.gaussian, MultitaskMultivariateNormal):
            samples = samples.unsqueeze(-1)  # BoTorch has an axis for a single output too.
        return functools.reduce(lambda values, transform: transform(values), self._transforms, samples)


@dataclasses.dataclass(frozen=True)
class Joint:
    """The posterior of one model at `points`, which has a tensor for each of its inputs.

    Attributes:
        likelihood: For a model that has no `posterior` method.
        transform: BoTorch's `posterior_transform`.
        axis: The axis of `points` that runs over them.
    """

    model: Any
    likelihood: Any
    points: list[Tensor]
    noisy: bool
    transform: object = None
    axis: int = -2

    @property
    def count(self) -> int:
        return self.points[0].size(self.axis)

    @property
    def batch_shape(self) -> torch.Size:
        return self.points[0].shape[: self.axis]

    def inputs_at(self, index: Points) -> list[Tensor]:
        return [x[index] if self.axis == 0 else x[..., index, :] for x in self.points]

    def spread(self, count: int) -> Tensor:
        """Pick up to `count` points at even steps, since neighbouring rows are often alike."""
        count = min(count, self.count)
        return (torch.arange(count, device="cpu") * self.count // count).to(self.points[0].device)

    def at(self, index: Points = slice(None)) -> Piece:
        with active_dims_kept(self.model):
            return self._piece(self.inputs_at(index))

    def _piece(self, inputs: list[Tensor]) -> Piece:
        count = inputs[0].size(self.axis)
        if hasattr(self.model, "posterior"):
            posterior = self._posterior(inputs[0])
            return Piece(posterior, *gaussian_in(posterior), count)
        output = self.model(*inputs)
        if not isinstance(output, MultivariateNormal):
            return Piece(output, None, [], count)
        if self.noisy and not isinstance(self.likelihood, GaussianLikelihoodBase):
            return Piece(output, output, [lambda latent: self.likelihood.forward(latent).sample()], count)
        return Piece(output := self.likelihood(output) if self.noisy else output, output, [], count)

    def trial_layout(self) -> Layout | None:
        """Find the layout, or None unless the posterior at some points is part of that at more. A deep GP's is not."""
        if self.noisy and not hasattr(self.model, "posterior") and stored_noise(self.likelihood) is not None:
            return None  # GPyTorch adds that noise to any call that has as many rows.
        index = self.spread(_TRIAL_POINTS)
        if (whole := self.at(index)).gaussian is None:
            return None
        layout, part = whole.layout(), self.at(index[: (len(index) + 1) // 2])
        small = part.covariance(layout)
        means = part.mean, whole.mean.narrow(whole.axis - 1, 0, part.mean.size(whole.axis - 1))
        rows = slice(small.size(-1))
        return layout if agree(small, whole.covariance(layout)[..., rows, rows]) and agree(*means) else None

    def _posterior(self, X: Tensor) -> Any:
        keywords: dict[str, object] = {"observation_noise": True} if self.noisy else {}
        if self.transform is not None:
            return self.model.posterior(X, posterior_transform=self.transform, **keywords)
        models: Any = sys.modules.get("botorch.models")
        if models and inspect.unwrap(type(self.model).posterior) is models.KroneckerMultiTaskGP.posterior:
            # Its own gives the marginals only, and that of its base class the whole covariance.
            return models.gpytorch.GPyTorchModel.posterior(self.model, X, **keywords)
        return self.model.posterior(X, **keywords)


def agree(first: Tensor, second: Tensor) -> bool:
    """Compare two results of a posterior, whose covariance has lost digits to the subtraction from the prior's."""
    share = 1e-5 if first.dtype == torch.float64 else 2e-2
    return first.shape == second.shape and bool((first - second).abs().max() <= share * second.abs().max())
