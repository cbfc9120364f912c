"""A sparse inverse Cholesky factor of what a low-rank approximation leaves of a covariance.

Each row is regressed on a few earlier rows that are near it (Vecchia 1988). That captures the short range, which
landmarks miss (Gyger, Furrer and Sigrist 2025). The rows keep their order, so a small change of the hyperparameters
only exchanges the furthest neighbours, which count the least.
"""

import itertools

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from safefit._gp.kernels.stationary import StationaryTiles
from safefit._gp.kernels.tiles import Tiles, spans

NEIGHBOURS = 30


class Vecchia:
    """A lower triangular B for which (BᵀB)⁻¹ ≈ K − F Fᵀ + diag(`noise`). Every rank holds all of it.

    Args:
        features: F, of shape (group, rows, rank).

    Attributes:
        log_determinant: That of (BᵀB)⁻¹, row by row.
    """

    def __init__(self, tiles: Tiles, features: Tensor, noise: Tensor) -> None:
        (group, size), ranks = noise.shape, tiles.ranks
        columns = torch.zeros(size, NEIGHBOURS + 1, dtype=torch.int32, device=noise.device)
        weights = noise.new_zeros(group, *columns.shape)
        height, width = _search_tile(tiles)
        # Later rows have more candidates, so the ranks take turns.
        for points in itertools.islice(spans(0, tiles.points, height), ranks.rank, None, ranks.size):
            columns[tiles.lines(points)] = _neighbours(tiles, points, width)
        ranks.all_reduce_(columns)
        for rows in itertools.islice(spans(0, size, _rows_at_once(tiles, features)), ranks.rank, None, ranks.size):
            weights[:, rows] = _regression(tiles, features, noise, columns[rows].long())
        ranks.all_reduce_(weights)
        self.log_determinant = -2 * weights[..., -1].log()

        # The group is one block-diagonal matrix, and its transpose is stored too: a scatter would not be repeatable.
        shifts = size * torch.arange(group, dtype=torch.int32, device=noise.device).view(-1, 1, 1)
        self._columns, self._weights = columns + shifts, weights
        del columns
        ordered, order = self._columns.view(-1).sort(stable=True)
        starts = torch.searchsorted(ordered, torch.arange(group * size).to(ordered), out_int32=True)
        del ordered
        by_column = weights.view(-1)[order]
        self._transposed = order.floor_divide_(NEIGHBOURS + 1).int(), starts, by_column

    def multiply(self, vectors: Tensor, rows: slice = slice(None)) -> Tensor:
        """Compute these rows of B `vectors`."""
        columns, weights = (each[:, rows].flatten(0, 1) for each in (self._columns, self._weights))
        product = embedding_bag(columns, vectors.flatten(0, 1).contiguous(), mode="sum", per_sample_weights=weights)
        return product.view(len(vectors), -1, vectors.size(-1))

    def multiply_transposed(self, vectors: Tensor) -> Tensor:
        """Compute Bᵀ `vectors`."""
        (rows, starts, weights), flat = self._transposed, vectors.flatten(0, 1).contiguous()
        return embedding_bag(rows, flat, starts, mode="sum", per_sample_weights=weights).view(vectors.shape)


def stored_bytes(rows: int, itemsize: int) -> int:
    """Count what a factor keeps: an index and a weight for each entry, in both orders."""
    return 2 * rows * (NEIGHBOURS + 2) * (4 + itemsize)


def sorting_bytes(rows: int) -> int:
    """Count what transposing it takes besides."""
    return 16 * rows * (NEIGHBOURS + 1)


def _search_tile(tiles: Tiles) -> tuple[int, int]:
    """Choose how many points look at how many others at once. `topk` is several times as fast on long rows."""
    long, short = tiles.tiling
    if not isinstance(tiles, StationaryTiles):
        return short, long
    longer = max(long, min(tiles.points, long * short // 32, long * short // (tiles.z.size(1) + 2)))
    return long * short // longer, longer


def _neighbours(tiles: Tiles, points: slice, width: int) -> Tensor:
    """List for each row of these points its nearest earlier rows, and then itself. It also fills any empty places."""
    lines, nearness = tiles.lines(points), _nearness(tiles, points, points)
    own = torch.arange(lines.start, lines.stop, device=nearness.device).unsqueeze(-1)
    nearness.masked_fill_(own.mT >= own, -torch.inf)
    found = own.expand(-1, NEIGHBOURS)
    best, found = _merged(nearness.new_full(found.shape, -torch.inf), found, nearness, lines.start)
    for others in spans(0, points.start, width):
        del nearness
        nearness = _nearness(tiles, points, others)
        best, found = _merged(best, found, nearness, tiles.lines(others).start)
    return torch.cat([torch.where(best > -torch.inf, found, own), own], -1)


def _nearness(tiles: Tiles, rows: slice, columns: slice) -> Tensor:
    if isinstance(tiles, StationaryTiles):
        return tiles.squared_distances(rows, columns).neg_()
    return tiles.block(rows, columns).abs().sum(0)


def _merged(best: Tensor, found: Tensor, nearness: Tensor, first: int) -> tuple[Tensor, Tensor]:
    values, places = nearness.topk(min(NEIGHBOURS, nearness.size(1)), sorted=False)
    best, kept = torch.cat([best, values], -1).topk(NEIGHBOURS, sorted=False)
    return best, torch.cat([found, places.add_(first)], -1).gather(-1, kept)


def _rows_at_once(tiles: Tiles, features: Tensor) -> int:
    """Find how many rows' neighbourhoods take the memory of one tile."""
    (height, width), count = tiles.tiling, NEIGHBOURS + 1
    if isinstance(tiles, StationaryTiles):
        return max(1, 2 * height * width // (count * (max(features.size(-1), tiles.z.size(1)) + 4 * count)))
    most = 2 * height * width * tiles.outputs**2 // (count * (features.size(-1) + 4 * count))
    return max(1, min(most, width // count))


def _regression(tiles: Tiles, features: Tensor, noise: Tensor, sets: Tensor) -> Tensor:
    """Compute the row of B for the last member of each set, which is the last row of an inverse Cholesky factor."""
    covariance = _among(tiles, sets).to(noise.dtype)
    nearby = features.index_select(1, sets.view(-1)).view(-1, sets.size(1), features.size(-1))
    covariance.flatten(0, 1).baddbmm_(nearby, nearby.mT, alpha=-1)
    del nearby
    is_used = sets < sets[:, -1:]
    is_used[:, -1] = True
    covariance.mul_(is_used.unsqueeze(-1) & is_used.unsqueeze(-2))
    variances = covariance.diagonal(dim1=-2, dim2=-1).clamp_min_(0).add_(noise[:, sets])
    factor, info = torch.linalg.cholesky_ex(covariance)
    last = torch.zeros_like(variances)
    last[..., -1] = 1
    weights = torch.linalg.solve_triangular(factor.mT, last.unsqueeze(-1), upper=True).squeeze(-1)
    # Where rounding has left a neighbourhood indefinite, the row does without it. Any B is a valid preconditioner.
    return torch.where((info == 0).unsqueeze(-1), weights, last * variances.rsqrt())


def _among(tiles: Tiles, sets: Tensor) -> Tensor:
    """Compute the covariance matrix of each set of rows, in the shape (group, sets, members, members)."""
    if isinstance(tiles, StationaryTiles):
        return tiles.among(sets).unsqueeze(0)
    # Not every kernel takes a batch of inputs, so the matrices are cut from that of all their points.
    points, places = (sets // tiles.outputs).unique(return_inverse=True)
    places = places * tiles.outputs + sets % tiles.outputs
    return tiles.block(points, points)[:, places.unsqueeze(-1), places.unsqueeze(-2)].contiguous()
