"""A prior at new points, and its covariance with the training points, without ever joining the two sets whole."""

import functools
from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol

import gpytorch
import torch
from gpytorch.distributions import MultivariateNormal
from gpytorch.models import ExactGP
from torch import Tensor

from safefit._gp.kernels.prior import Covariance, Prior, Route, forward, lazy_kernel
from safefit._gp.kernels.stationary import recognise
from safefit._gp.kernels.tiles import spans

# A kernel copies its inputs several times, so a tile takes no more training points than have this many numbers.
# It may always take as many as there are new points, whose copies are made again for each tile.
_TILE_INPUTS, _FEWEST_COLUMNS, _MOST_COLUMNS = 2**16, 16, 4096
_SHORTEST_SIDE = 96
_DIAGONAL_ROWS = 128  # Not every kernel can give its diagonal alone.


class Own(Protocol):
    def __call__(self, joint: bool) -> Tensor:
        """Compute the new points' covariance, or its diagonal, as far as a root's rows do not account for it."""


class Extension(NamedTuple):
    """The prior at some new points.

    Attributes:
        kind: The class of the model's distributions.
        mean: In the shape of their targets.
        cross: Their covariance with the training points, or their rows of a low-rank root. For a Kronecker product,
            this and `own` are of its data kernel.
    """

    kind: type[MultivariateNormal]
    mean: Tensor
    cross: Tensor
    own: Own


class Extender:
    """Extends a prior in evaluation mode to new points."""

    def __init__(self, model: ExactGP, prior: Prior) -> None:
        self._prior, self._point_axis = prior, -len(prior.event_shape)
        self._is_rowwise = prior.covariance is None or self._treats_rows_apart(model, prior.covariance)

    def at(self, model: ExactGP, inputs: Sequence[Tensor], kwargs: Mapping[str, object]) -> Extension:
        """`model` is the prior's, or a scratch copy of it."""
        train = self._prior.inputs
        batch = torch.broadcast_shapes(*(x.shape[:-2] for x in (*train, *inputs)))
        inputs, run = [x.expand(*batch, -1, -1) for x in inputs], functools.partial(_forward, model, kwargs)
        if self._prior.covariance is None:
            return self._of_forward(run, inputs)
        start = 0 if self._is_rowwise else self._prior.points
        whole = run(inputs if self._is_rowwise else _joined(train, inputs))
        lazy, mean = lazy_kernel(whole), whole.mean.narrow(self._point_axis, start, inputs[0].size(-2))
        if lazy is None:
            raise RuntimeError("The model's covariance is a lazy kernel on its training inputs, but not on others.")
        x, fitted = lazy.x1[..., start:, :], self._prior.covariance
        if fitted.root is not None:
            root, diagonal, _ = fitted.root.at(x)
            return Extension(type(whole), mean, root, lambda joint: diagonal.diag_embed() if joint else diagonal)
        if self._prior.route is Route.KRONECKER:
            kernel = Covariance.of_data(lazy)
        else:
            kernel = Covariance(lazy.kernel, x, lazy.params, fitted.route)
        cross = self._cross(kernel, x, fitted.x if self._is_rowwise else lazy.x1[..., :start, :])
        return Extension(type(whole), mean, cross, functools.partial(_own, kernel, x))

    def _cross(self, kernel: Covariance, x: Tensor, train: Tensor) -> Tensor:
        batch = torch.broadcast_shapes(x.shape[:-2], train.shape[:-2])
        # Where all batches meet one kernel and one set of points, they are further rows, and that set is not repeated.
        as_rows = train.dim() == 2 and not kernel.kernel.batch_shape and not kernel.params
        dtype = torch.promote_types(x.dtype, train.dtype)
        left = (x.flatten(0, -2) if as_rows else x.expand(*batch, -1, -1)).to(dtype)
        train = train.expand(*left.shape[:-2], -1, -1)
        outputs = kernel.kernel.num_outputs_per_input(x, x)
        span = max(left.size(-2), _FEWEST_COLUMNS, min(_MOST_COLUMNS, _TILE_INPUTS // x.size(-1)) // outputs)
        tiles = [kernel.between(left, part.to(dtype)).to_dense() for part in train.split(span, -2)]
        cross = tiles[0] if len(tiles) == 1 else torch.cat(tiles, -1)
        return cross.unflatten(-2, (*batch, x.size(-2) * outputs)) if as_rows and batch else cross

    def _of_forward(self, run: "functools.partial[MultivariateNormal]", inputs: Sequence[Tensor]) -> Extension:
        """Put a tile of training points before a tile of new ones, as the fit does with two of its own."""
        # Each tile also computes the covariance within its two sides, which is least where they are alike.
        prior = self._prior
        width = min(prior.tiling.width, max(_SHORTEST_SIDE, inputs[0].size(-2)))
        strips, means, diagonals = [], [], []
        for rows in list(spans(0, inputs[0].size(-2), width)) or [slice(0, 0)]:
            tiles, points = [], [x[..., rows, :] for x in inputs]
            for columns in spans(0, prior.points, width):
                whole = run(_joined([x[..., columns, :] for x in prior.inputs], points))
                joint, start = whole.lazy_covariance_matrix.to_dense(), columns.stop - columns.start
                tiles.append(joint[..., start * prior.outputs :, : start * prior.outputs].clone())
                diagonal = joint.diagonal(dim1=-1, dim2=-2)[..., start * prior.outputs :].clone()
                kind, mean = type(whole), whole.mean.narrow(self._point_axis, start, rows.stop - rows.start)
                del whole, joint  # Before the next is made.
            strips.append(torch.cat(tiles, -1))
            means.append(mean)
            diagonals.append(diagonal)

        def own(joint: bool) -> Tensor:
            return run(inputs).lazy_covariance_matrix.to_dense() if joint else torch.cat(diagonals, -1)

        cross = strips[0] if len(strips) == 1 else torch.cat(strips, -2)
        return Extension(kind, torch.cat(means, self._point_axis), cross, own)

    def _treats_rows_apart(self, model: ExactGP, covariance: Covariance) -> bool:
        """Tell whether a point has the same mean and features alone, unlike after scaling by the inputs' range."""
        prior, middle = self._prior, self._prior.points // 2
        if prior.points < 3:
            return False
        try:
            alone = forward(model, [x[..., middle : middle + 1, :] for x in prior.inputs])
            pairs = [
                (alone.mean, prior.mean.narrow(self._point_axis, middle, 1)),
                (lazy_kernel(alone).x1, covariance.x[..., middle : middle + 1, :]),
            ]
        except (RuntimeError, ValueError, IndexError, AttributeError):
            return False
        return all(ours.shape == theirs.shape and _agree(ours, theirs) for ours, theirs in pairs)


def _agree(ours: Tensor, theirs: Tensor) -> bool:
    if not theirs.is_floating_point():
        return torch.equal(ours, theirs)
    return bool((ours - theirs).abs().max() <= 1000 * torch.finfo(theirs.dtype).eps * theirs.abs().max())


def _forward(model: ExactGP, kwargs: Mapping[str, object], inputs: Sequence[Tensor]) -> MultivariateNormal:
    return gpytorch.Module.__call__(model, *inputs, **kwargs)


def _joined(train: Sequence[Tensor], inputs: Sequence[Tensor]) -> list[Tensor]:
    return [torch.cat([old.expand(*new.shape[:-2], -1, -1), new], -2) for old, new in zip(train, inputs, strict=True)]


def _own(kernel: Covariance, x: Tensor, joint: bool) -> Tensor:
    if joint:
        return kernel.between(x, x).to_dense()
    if kernel.route is Route.STATIONARY and (stationary := recognise(kernel.kernel)) is not None:
        variance = stationary.variance()
        return variance.unsqueeze(-1).expand(*variance.shape, x.size(-2))
    blocks = (kernel.between(part, part).evaluate_kernel() for part in x.split(_DIAGONAL_ROWS, -2))
    return torch.cat([block.diagonal(dim1=-1, dim2=-2).clone() for block in blocks], -1)
