"""Exact draws: the covariance is written a tile at a time into one triangle, and factorised there."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from safefit._core.errors import MemoryBudgetError
from safefit._gp.kernels.tiles import Tiling, spans
from safefit._gp.sampling.draws import ALL, CHUNK, Draws, Group, singly
from safefit._gp.sampling.job import Job
from safefit._gp.sampling.latent import Latent
from safefit._gp.sampling.roots import Panels, TriangleRoot, triangle_bytes

_WIDEST_ON_HOST, _WIDEST_ON_ACCELERATOR, _NARROWEST = 256, 2048, 16


class Exact:
    """A plan of tiles for which the triangle fits.

    Attributes:
        is_latent: Whether its draws are those of the `Latent` GPs, still to be scaled.
    """

    def __init__(self, job: Job, tiling: Tiling, count: int) -> None:
        self._job, self._tiling, self._count, self.is_latent = job, tiling, count, job.has_latents

    @classmethod
    def planned(cls, job: Job) -> "Exact | None":
        """Find the widest tiles that fit. The model's own posterior gives all the matrices of a batch at once."""
        if job.has_latents:
            tilings = (Tiling(2 * width, width) for width in _widths(job))
            fitting = (each for each in tilings if _bytes(job, each.width, 1, job.latent_bytes(*each)) <= job.room)
            return next((cls(job, tiling, 1) for tiling in fitting), None)
        rows = job.layout.rows
        for count in dict.fromkeys([job.layout.matrices, 1]):
            for width in (width for width in _widths(job) if _bytes(job, width, count, 0) <= job.room):
                held, _ = triangle_bytes(count, job.joint.count * rows, width * rows, job.itemsize)
                try:
                    most = job.most_points(job.covariance_at, 2 * width, 2 * min(width, _NARROWEST // rows + 1), held)
                except MemoryBudgetError:
                    continue
                width = width if most == job.joint.count else most // 2
                return cls(job, Tiling(width, width), count)
        return None

    @staticmethod
    def least_bytes(job: Job) -> int:
        return _bytes(job, _widths(job)[-1], 1, 0)

    def colour(self, draws: Draws) -> None:
        job = self._job
        groups = [ALL] if self._count == job.layout.matrices else singly(job.layout)
        for member, group in enumerate(groups):
            if self.is_latent:
                panels = functools.partial(_latent_panel, job.latent(member), job.latent_noise[member])
            else:
                panels = functools.partial(_own_panel, job, group)
            self._colour(draws, group, panels)

    def _colour(self, draws: Draws, group: Group, panels: Panels) -> None:
        job, rows = self._job, self._job.layout.rows
        root = TriangleRoot(panels, self._count, job.joint.count, rows, self._tiling, job.like, job.jitter)
        # Each product reads the whole triangle. The factorisation's workspace is free again by now.
        most = max(1, CHUNK // (self._count * job.joint.count * rows), self._tiling.width // 4)
        for samples in spans(0, draws.samples, most):
            draws.write(group, slice(None), samples, root.times(draws.read(group, slice(None), samples)))


def _widths(job: Job) -> list[int]:
    widest = _WIDEST_ON_HOST if job.like.is_cpu else _WIDEST_ON_ACCELERATOR
    halved = (widest >> times for times in range((widest // _NARROWEST).bit_length()))
    return list(dict.fromkeys(min(job.joint.count, max(1, width // job.layout.rows)) for width in halved))


def _bytes(job: Job, width: int, count: int, tile: int) -> int:
    rows = job.layout.rows
    held, workspace = triangle_bytes(count, job.joint.count * rows, width * rows, job.itemsize)
    return held + max(tile, workspace)


def _latent_panel(latent: Latent, noise: Tensor, columns: slice) -> Callable[[slice], Tensor]:
    weights = latent.weights(right := latent.features(columns))

    def tile_at(rows: slice) -> Tensor:
        tile = latent.covariance(right if rows is columns else latent.features(rows), right, weights)
        if rows is columns:
            tile.diagonal().add_(noise[rows])
        return tile.unsqueeze(0)

    return tile_at


def _own_panel(job: Job, group: Group, columns: slice) -> Callable[[slice], Tensor]:
    def tile_at(rows: slice) -> Tensor:
        if rows is columns:
            return job.covariance_at(columns)[group].flatten(0, 1)
        both = torch.cat([torch.arange(each.start, each.stop, device=job.like.device) for each in (columns, rows)])
        split = (columns.stop - columns.start) * job.layout.rows
        return job.covariance_at(both)[group].flatten(0, 1)[:, split:, :split]

    return tile_at
