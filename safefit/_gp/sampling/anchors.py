"""Draws in linear time from a root that is never formed, for any GP.

The function is drawn at anchors that are spread among the points. Given those, each block of nearby points is drawn
exactly, and independently of the other blocks: the partially independent conditional of Snelson and Ghahramani (2007),
applied to the posterior. Variances and covariances within a block are exact. Between blocks, what the anchors do not
explain is lost.
"""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from safefit._gp.sampling.draws import ALL, Draws, Error
from safefit._gp.sampling.job import Job

_MOST_ROWS_ON_HOST, _MOST_ROWS_ON_ACCELERATOR, _FEWEST_POINTS = 1024, 4096, 8
_SPREAD_ROWS = 64
# Each block rounds the anchors' covariance differently, and a barely positive factor would magnify that.
_JITTER_MARGIN = 10


class Anchors:
    """Takes as many anchors, and blocks as large, as the model's posterior has room for.

    Raises:
        MemoryBudgetError: If that is not even a few points.
    """

    is_latent = False

    def __init__(self, job: Job, samples: int) -> None:
        self._job, rows = job, job.layout.rows

        def trial(index: Tensor) -> object:
            covariance = job.covariance_at(index)
            at_anchors = covariance.new_empty(*covariance.shape[:2], covariance.size(-1) // 2, samples)
            return at_anchors, job.covariance_at(index).clone()  # The first stands for the factors of a block.

        most = (_MOST_ROWS_ON_HOST if job.like.is_cpu else _MOST_ROWS_ON_ACCELERATOR) // rows
        half = max(1, job.most_points(trial, max(most, _FEWEST_POINTS), _FEWEST_POINTS) // 2)
        self._blocks = list(_blocks_of(job, half))
        order = torch.cat(self._blocks)
        steps = torch.arange(half, device="cpu") * len(order)
        self._anchors, self._probes = order[steps // half], order[(steps + len(order) // 2) // half]
        self.name = f"blocks of {half:,} points that are independent given {half:,} others"
        self.error = Error(0.0, 0.0)

    def measure(self, draws: Draws) -> None:
        """Set `error`, from what the anchors leave unexplained at as many points half-way between them."""
        job, rows, index = self._job, self._job.layout.rows, self._anchors.to(self._job.like.device)
        self._root = job.jitter.root_of(job.covariance_at(index).flatten(0, 1), rows, margin=_JITTER_MARGIN)
        _, rest, variances = self._given_anchors(self._probes)
        largest, deviations = self._bound(self._probes, rest, variances), variances.sqrt()
        lost = rest.div_(deviations.unsqueeze(-1)).div_(deviations.unsqueeze(-2))
        lost.unflatten(2, (-1, rows)).unflatten(1, (-1, rows)).diagonal(dim1=1, dim2=3).zero_()  # Within one point.
        self.error = Error(float(lost.square_().mean((1, 2)).max().sqrt()), largest)

    def colour(self, draws: Draws) -> None:
        job, rows = self._job, self._job.layout.rows
        at_anchors = draws.normal(*self._root.shape[:2], draws.samples)
        for block in self._blocks:
            loadings, rest, variances = self._given_anchors(block)
            largest = self._bound(block, rest, variances)
            self.error = Error(self.error.typical, max(self.error.largest, largest))
            root = job.jitter.root_of(rest, rows, variances)
            lines = (block[:, None] * rows + torch.arange(rows, device="cpu")).flatten()
            for samples in draws.chunks(job.layout.matrices * len(lines)):
                values = (root @ draws.read(ALL, lines, samples)).baddbmm_(loadings, at_anchors[..., samples])
                draws.write(ALL, lines, samples, values)
            del loadings, rest, root

    def _bound(self, block: Tensor, rest: Tensor, variances: Tensor) -> float:
        """By Cauchy and Schwarz, no covariance that is lost exceeds the largest share of a variance that is left."""
        left = rest.diagonal(dim1=1, dim2=2) - self._job.noise_at(block.to(rest.device))
        return float((left / variances).max().clamp(0, 1))

    def _given_anchors(self, block: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Compute a block's loadings on the whitened anchors, the covariance that is left, and its whole variances."""
        job, split = self._job, self._root.size(-1)
        joint = job.covariance_at(torch.cat([self._anchors, block]).to(job.like.device)).flatten(0, 1)
        loadings = torch.linalg.solve_triangular(self._root, joint[:, :split, split:], upper=False).mT
        own = joint[:, split:, split:]
        variances = own.diagonal(dim1=1, dim2=2).abs().clamp(min=torch.finfo(own.dtype).tiny ** 0.5)
        return loadings, torch.baddbmm(own, loadings, loadings.mT, alpha=-1), variances


def _blocks_of(job: Job, size: int) -> Iterator[Tensor]:
    """Cut the points into compact blocks, each time across the column that has the most of its spread left."""
    X = job.joint.points[0]
    X = X.flatten(1) if job.joint.axis == 0 else X[(0,) * (X.dim() - 2)]

    def spread(index: Tensor) -> Tensor:
        return X[index[:: math.ceil(len(index) / _SPREAD_ROWS)].to(X.device)].cpu().double().std(0, correction=0)

    pending = [torch.arange(len(X), device="cpu")]
    whole = spread(pending[0]).clamp(min=1e-300)
    while pending:
        if (blocks := math.ceil(len(index := pending.pop()) / size)) == 1:
            yield index
            continue
        index = index[X[index.to(X.device), int((spread(index) / whole).argmax())].cpu().argsort(stable=True)]
        pending += index.tensor_split([len(index) * (blocks // 2) // blocks])
