"""Draws in linear time by pathwise conditioning (Wilson et al. 2020), for RBF and Matérn kernels.

A draw from the prior is a sum of random Fourier features, and the exact kernel conditions it on the data. What the
data leaves of the prior lies in the tail of the spectrum, which plain sampling hardly reaches. So the frequencies'
lengths are fixed quantiles that crowd into the tail, each weighted by its stratum. Only their directions are random.
"""

import functools
from typing import cast

import numpy as np
import torch
from scipy import stats
from torch import Tensor

from safefit._gp.kernels.sizing import HOST_TILE_SLACK
from safefit._gp.kernels.stationary import RBF
from safefit._gp.kernels.tiles import spans
from safefit._gp.sampling.draws import Draws, Error, Group, singly
from safefit._gp.sampling.job import Job
from safefit._gp.sampling.latent import StationaryLatent

_MOST_FREQUENCIES, _FEWEST_FREQUENCIES, _BLOCK = 4096, 128, 256
_MOST_SAMPLES, _MOST_POINTS_ON_HOST, _MOST_POINTS_ON_ACCELERATOR, _PROBES = 256, 512, 16384, 256
_LAST_QUANTILE = 1e-9
# Among six times as many points, the largest error was up to 1.5 times that among the probes.
_UNSEEN = 2


class Pathwise:
    """Draws `samples` at a time, each lot with directions of its own, at `points` at a time."""

    is_latent = True

    def __init__(self, job: Job, frequencies: int, samples: int, points: int) -> None:
        self._job, self._frequencies, self._samples, self._points = job, frequencies, samples, points
        self.name = f"pathwise conditioning on {2 * frequencies:,} random features"
        self.error = Error(0.0, 0.0)

    @classmethod
    def planned(cls, job: Job, samples: int) -> "Pathwise | None":
        """Give half the room to a chunk of points, and the rest to the frequencies and their coefficients."""
        if job.latent_kind is not StationaryLatent or not job.has_latents:
            return None
        rows, columns = job.latent(0).train.shape
        points = _MOST_POINTS_ON_HOST if job.like.is_cpu else _MOST_POINTS_ON_ACCELERATOR
        while points > 16 and job.latent_bytes(points, _BLOCK) > job.room // 2:
            points //= 2
        numbers = (job.room - job.latent_bytes(points, _BLOCK)) // job.itemsize // HOST_TILE_SLACK
        frequencies = min(_MOST_FREQUENCIES, numbers // 2 // (columns + 8))
        if frequencies < _FEWEST_FREQUENCIES:
            return None
        samples = min(samples, _MOST_SAMPLES, max(1, numbers // 2 // (2 * frequencies + 3 * rows)))
        return cls(job, frequencies, samples, points)

    def measure(self, draws: Draws) -> None:
        """Set `error`, from the covariances that one lot of features implies at some of the points."""
        job = self._job
        index = job.joint.spread(min(_PROBES, self._points))
        for member in range(job.layout.matrices):
            latent = self._latent(member)
            weights = latent.weights(probes := latent.features(index))
            exact = latent.covariance(probes, probes, weights)
            off = weights.mT @ (latent.training_noise()[:, None] * weights) - exact
            waves = _Waves(latent, self._frequencies, draws)
            for block in spans(0, self._frequencies, _BLOCK // 2):
                left = waves.at(probes, block)
                for rows in spans(0, len(latent.train), self._points):
                    left.addmm_(weights[rows].mT, waves.at(latent.train[rows], block), alpha=-1)
                off.addmm_(left, left.mT)
            floor = torch.finfo(exact.dtype).eps * float(latent.variance)
            deviations = (exact.diagonal() + job.latent_noise[member][index]).clamp(min=floor).sqrt()
            off.div_(deviations.outer(deviations))
            found = float(off.square().mean().sqrt()), _UNSEEN * float(off.abs().max())
            self.error = Error(*map(max, self.error, found))

    def colour(self, draws: Draws) -> None:
        for member, group in enumerate(singly(self._job.layout)):
            latent = self._latent(member)
            for samples in spans(0, draws.samples, self._samples):
                self._colour(draws, group, samples, latent, self._job.latent_noise[member])

    def _latent(self, member: int) -> StationaryLatent:
        return cast(StationaryLatent, self._job.latent(member))

    def _colour(self, draws: Draws, group: Group, samples: slice, latent: StationaryLatent, noise: Tensor) -> None:
        count, waves = samples.stop - samples.start, _Waves(latent, self._frequencies, draws)
        blocks = list(spans(0, self._frequencies, _BLOCK // 2))
        coefficients = [draws.normal(2 * (block.stop - block.start), count) for block in blocks]

        def add_prior(values: Tensor, features: Tensor) -> Tensor:
            for block, each in zip(blocks, coefficients, strict=True):
                values.addmm_(waves.at(features, block), each)
            return values

        observed = draws.normal(len(latent.train), count).mul_(latent.training_noise().sqrt()[:, None])
        for rows in spans(0, len(latent.train), self._points):
            add_prior(observed[rows], latent.train[rows])
        update = latent.solve(observed)
        for rows in spans(0, self._job.joint.count, self._points):
            features = latent.features(rows)
            values = add_prior(draws.read(group, rows, samples)[0] * noise[rows, None].sqrt(), features)
            values.addmm_(latent.prior(features, latent.train), update, alpha=-1)
            draws.write(group, rows, samples, values.unsqueeze(0))


class _Waves:
    """Features whose products add up to nearly the kernel."""

    def __init__(self, latent: StationaryLatent, count: int, draws: Draws) -> None:
        directions = draws.normal(count, latent.train.size(-1))
        lengths, shares = (torch.tensor(each).to(directions) for each in _strata(latent.smoothness, *directions.shape))
        self._frequencies = directions.mul_(lengths[:, None] / directions.norm(dim=-1, keepdim=True))
        self._amplitudes = (shares * latent.variance).sqrt()

    def at(self, features: Tensor, block: slice) -> Tensor:
        phases, amplitudes = features @ self._frequencies[block].mT, self._amplitudes[block]
        return torch.cat([phases.cos().mul_(amplitudes), phases.sin_().mul_(amplitudes)], -1)


@functools.lru_cache(maxsize=4)
def _strata(smoothness: float, count: int, columns: int) -> tuple[np.ndarray, np.ndarray]:
    """Cut the spectrum by the length of the frequency, and give each stratum's median and its share of the variance."""
    even = np.linspace(1, 0, count // 2 + 1)[:-1]
    edges = np.sort([*even, *np.geomspace(_LAST_QUANTILE, 1, count - len(even) + 1)[:-1], 0])
    squares = stats.gamma(columns / 2, scale=4) if smoothness == RBF else stats.betaprime(columns / 2, smoothness)
    return np.sqrt(squares.isf((edges[1:] + edges[:-1]) / 2)), np.diff(edges)
