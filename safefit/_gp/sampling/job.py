"""One posterior that is too large to draw from whole: what every route needs to know of it, and the last pass."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from safefit._core.memory.host import HOST, HOST_MARGIN
from safefit._core.run import Run
from safefit._gp.kernels.sizing import HOST_TILE_SLACK
from safefit._gp.kernels.tiles import Points, spans
from safefit._gp.posterior.factors import Moments
from safefit._gp.posterior.lending import Loan
from safefit._gp.posterior.tiled import TiledFactors
from safefit._gp.sampling.draws import CHUNK, Draws
from safefit._gp.sampling.joint import Joint, Layout, agree
from safefit._gp.sampling.latent import Latent, kind_of_latent
from safefit._gp.sampling.roots import Jitter
from safefit._torch.accelerator import preserved_random_state
from safefit._torch.probing import Probe

REMEDY = "Raise memory_limit, free some memory, or draw at fewer points."
_TRIAL_POINTS, _PASS_POINTS = 8, 512
# Counts of live arrays.
_TILE_COPIES, _FEATURE_COPIES, _CHUNK_COPIES, _VECTOR_COPIES = 4, 6, 3, 8


class Job:
    """Holds the `joint` posterior with its `layout`.

    Args:
        budget: The bytes that the call may take, of which `held` are taken.

    Attributes:
        room: The bytes that a route may take.
        like: A tensor of the posterior's dtype, on its device.
    """

    def __init__(
        self, joint: Joint, layout: Layout, loan: Loan, run: Run, budget: int, held: int, jitter: Jitter
    ) -> None:
        self.joint, self.layout, self.jitter = joint, layout, jitter
        self._loan, self._run, self._budget = loan, run, budget
        self._quiet = dataclasses.replace(joint, noisy=False)
        self._factors = next((each for each in loan.factors if each.model is joint.model), None)
        self.latent_kind = kind_of_latent(joint, layout, self._factors)
        with self._means_only():
            self.like = joint.at(slice(1)).mean.new_empty(0)
        self.itemsize, size = self.like.element_size(), joint.count * layout.rows
        chunk = min(CHUNK, layout.matrices * size * 64)
        self._held = held + (_CHUNK_COPIES * chunk + _VECTOR_COPIES * layout.matrices * size) * self.itemsize
        self.room = budget - self._held - HOST_MARGIN * (run.pool is HOST)

    def covariance_at(self, index: Points) -> Tensor:
        return self.joint.at(index).covariance(self.layout)

    def noise_at(self, index: Points) -> Tensor | float:
        """Find the part of the variances that is observation noise."""
        return self._gains_at(self.joint, index) - self._gains_at(self._quiet, index) if self.joint.noisy else 0.0

    def most_points(self, work: Callable[[Tensor], object], wanted: int, fewest: int, held: int = 0) -> int:
        """Count the points that `work` can take at once beside `held` bytes, or raise MemoryBudgetError."""
        probe, count = Probe(self._run.pool, self._budget, self._held + held, REMEDY), self.joint.count
        with preserved_random_state(self.like.device):
            return probe.most(lambda size: work(self.joint.spread(size)), min(wanted, count), min(fewest, count)).size

    @functools.cached_property
    def has_latents(self) -> bool:
        """Tell whether each matrix is that of a `Latent`, scaled, plus independent noise. A few points are tried."""
        if self.latent_kind is None or self.latent_bytes(32, 16) > self.room:
            return False
        index = self.joint.spread(_TRIAL_POINTS)
        scales, noises = self._gains_at(self._quiet, index).sqrt(), self._latent_noise_at(index)
        for member, expected in enumerate(self.covariance_at(index).flatten(0, 1)):
            features = (latent := self.latent(member)).features(index)
            found = latent.covariance(features, features, latent.weights(features)) + noises[member].diag()
            if not agree(found * scales[member].outer(scales[member]), expected):
                return False
        return True

    def latent(self, member: int) -> Latent:
        assert isinstance(self._factors, TiledFactors)
        assert self.latent_kind is not None
        return self.latent_kind(self.joint, self._factors, member, self._run)

    def latent_bytes(self, height: int, width: int) -> int:
        """Estimate what a `Latent` takes for one tile, with the weights of its columns."""
        assert self._factors is not None
        model = self._factors.planner.solver.model
        largest = max(height * width, max(height, width) * model.points)
        tile = _TILE_COPIES * largest + (height + model.points) * width
        features = _FEATURE_COPIES * (height + width + model.points) * model.features * model.matrices
        numbers = (tile + features) * self.itemsize + model.bytes_per_point * max(height, model.points)
        if self.latent_kind is Latent and model.covariance is not None:
            growth = model.covariance
            numbers += growth.constant + growth.linear * max(height, model.points) + growth.quadratic * largest
        return int(numbers * (HOST_TILE_SLACK if model.on_host else 1))

    @functools.cached_property
    def latent_noise(self) -> Tensor:
        """The variance of the observation noise in the units of the `Latent` GPs, by matrix and point."""
        if not self.joint.noisy:
            return self.like.new_zeros(()).expand(self.layout.matrices, self.joint.count)
        return torch.cat([self._latent_noise_at(points) for points in self._pass], -1)

    def finish(self, draws: Draws, are_latent: bool) -> Tensor:
        """Add the means and apply the transforms, in place if those keep the shape."""
        result, rows = None, self.layout.rows
        for points in self._pass:
            with self._means_only():
                piece = (self._quiet if are_latent else self.joint).at(points)
            scales = piece.variance(self.layout).sqrt().mT if are_latent else 1
            count = points.stop - points.start
            for samples in draws.chunks(self.layout.matrices * count * rows):
                centred = draws.values[samples, :, points.start * rows : points.stop * rows]
                done = piece.finish(centred.to(self.like.device) * scales).cpu()
                shape, stretch = [draws.samples, *done.shape[1:]], done.size(piece.axis) // count
                shape[piece.axis] = stretch * self.joint.count
                result = draws.space_for(shape, done.dtype) if result is None else result
                result[samples].narrow(piece.axis, stretch * points.start, stretch * count).copy_(done)
        assert result is not None
        return result

    @functools.cached_property
    def _pass(self) -> list[slice]:
        """The chunks of a pass over the points that needs no solves."""
        with self._means_only():
            size = self.most_points(lambda index: self.joint.at(index).variance(self.layout), _PASS_POINTS, 1)
        return list(spans(0, self.joint.count, size))

    def _gains_at(self, joint: Joint, index: Points) -> Tensor:
        """Read the variances while each exact GP inside gives 1. That shows what the transforms and the noise do."""
        with self._means_only():
            return joint.at(index).variance(self.layout).flatten(0, 1)

    def _latent_noise_at(self, index: Points) -> Tensor:
        return (self._gains_at(self.joint, index) / self._gains_at(self._quiet, index)).sub_(1).clamp_(min=0)

    @contextlib.contextmanager
    def _means_only(self) -> Iterator[None]:
        self._loan.compute(Moments.MEAN)
        try:
            yield
        finally:
            self._loan.compute(Moments.JOINT)
