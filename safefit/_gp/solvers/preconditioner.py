"""A Nyström preconditioner (Cutajar et al. 2016), with a Vecchia approximation of what its landmarks leave.

Its landmarks are fixed, where a pivoted Cholesky factorisation would choose new ones at every step. So the estimated
loss is a smooth function of the hyperparameters, and a line search can work on it.
"""

import math

import torch
from linear_operator.utils.errors import NanError
from torch import Tensor

from safefit._gp.kernels.tiles import Tiles, Tiling, spans
from safefit._gp.solvers.base import System
from safefit._gp.solvers.vecchia import NEIGHBOURS, Vecchia
from safefit._torch.accelerator import widest_dtype

# Directions in which the covariance is less than this share of the noise are not worth correcting.
_NEGLIGIBLE = 1e-3
# The trial of a correction looks at so many points' covariances, with so many others for each landmark.
_SAMPLED_POINTS, _OTHERS_PER_LANDMARK = 32, NEIGHBOURS // 2


class Preconditioner:
    """P = R Rᵀ ≈ A, with R = B⁻¹ (I + U Λ Uᵀ)^½, where U has orthonormal columns.

    B is one over the root of the noise, or a Vecchia factor. Each rank works on its own share of the rows of U.

    Args:
        correct_from: A Vecchia factor is made where it helps, and what the landmarks leave has eigenvalues of
            typically more than this many times the noise. Without one, iterations grow with the root of that number.
    """

    def __init__(self, system: System, rank: int, correct_from: float = math.inf) -> None:
        tiles, dtype = system.tiles, system.noise.dtype
        precise = widest_dtype(system.noise.device)
        order = torch.randperm(tiles.points, generator=torch.Generator().manual_seed(0), device="cpu")
        landmarks = order[: max(1, rank // tiles.outputs)].to(system.noise.device)
        among_landmarks = tiles.block(landmarks, landmarks)
        if not bool(among_landmarks.isfinite().all() & system.noise.isfinite().all()):
            raise NanError("The covariance matrix has NaN entries.")
        rounding = torch.finfo(dtype).eps
        # Any positive D gives a valid preconditioner, so a model with no noise may borrow some.
        least = 100 * rounding * among_landmarks.diagonal(dim1=1, dim2=2).amax(-1, keepdim=True)
        self._root_noise = torch.maximum(system.noise, least.to(dtype) + torch.finfo(dtype).tiny).sqrt().unsqueeze(-1)

        values, vectors = eigenpairs(among_landmarks, precise)
        whitening = vectors * (values.clamp_min(0) + 10 * rounding * values[:, -1:] + 1e-30).rsqrt().unsqueeze(1)
        del among_landmarks, vectors

        is_corrected = correct_from < math.inf and len(landmarks) < tiles.points
        if is_corrected:
            eigenvalue, local_share = _leftover(
                tiles, order.to(landmarks.device), landmarks, whitening, self._root_noise
            )
            # In many smooth dimensions the leftover is spread over far rows, and neighbours would add iterations.
            is_corrected = tiles.ranks.broadcast(eigenvalue > correct_from and local_share > 0.5)

        chunk = chunk_points(tiles.tiling, len(landmarks))
        own = tiles.ranks.shard_of(tiles.points)
        self._ranks, self._own = tiles.ranks, tiles.lines(own)
        # A row's neighbours may be any rank's.
        held = system.noise if is_corrected else system.noise[:, self._own]
        features = system.noise.new_zeros(*held.shape, whitening.size(-1))
        self._basis = features[:, self._own] if is_corrected else features
        parts = self._basis.split(chunk * tiles.outputs, dim=1)
        chunks = list(zip(spans(own.start, own.stop, chunk), parts, strict=False))
        for points, part in chunks:
            part.copy_(tiles.block(points, landmarks).to(precise) @ whitening)
        self._vecchia = None
        if is_corrected:
            for part in features.split(chunk * tiles.outputs, dim=1):  # A collective may copy what it is given.
                tiles.ranks.all_reduce_(part)
            self._vecchia = Vecchia(tiles, features, self._root_noise.squeeze(-1).square())

        gram = torch.zeros_like(whitening)
        for points, part in reversed(chunks):  # A row of B reads only earlier rows, so they can be overwritten.
            if self._vecchia is None:
                part.div_(self._root_noise[:, tiles.lines(points)])
            else:
                part.copy_(self._vecchia.multiply(features, tiles.lines(points)))
            stored = part.to(precise)
            gram.baddbmm_(stored.mT, stored)
            del stored
        tiles.ranks.all_reduce_(gram)

        values, vectors = eigenpairs(gram, precise)
        kept = values > _NEGLIGIBLE + 100 * torch.finfo(precise).eps * values[:, -1:]
        values = torch.where(kept, values, 0)
        rotation = vectors * torch.where(kept, values.rsqrt(), 0).unsqueeze(1)
        for part in parts:
            part.copy_(part.to(precise) @ rotation)
        self._shrinkage = ((1 + values).rsqrt() - 1).to(dtype).unsqueeze(1)
        by_row = 2 * self._root_noise.squeeze(-1).log() if self._vecchia is None else self._vecchia.log_determinant
        self.log_determinant = values.log1p().sum(-1) + by_row.to(precise).sum(-1)

    def whiten(self, vectors: Tensor) -> Tensor:
        """R⁻¹ `vectors`."""
        return self._shrink(vectors / self._root_noise if self._vecchia is None else self._vecchia.multiply(vectors))

    def whiten_transposed(self, vectors: Tensor) -> Tensor:
        """R⁻ᵀ `vectors`."""
        shrunk = self._shrink(vectors)
        return shrunk.div_(self._root_noise) if self._vecchia is None else self._vecchia.multiply_transposed(shrunk)

    def _shrink(self, vectors: Tensor) -> Tensor:
        # With the few vectors as rows, BLAS is up to four times as fast as with them as columns.
        self._ranks.all_reduce_(weights := vectors[:, self._own].mT @ self._basis)
        shrunk = torch.zeros_like(vectors)
        shrunk[:, self._own] = (weights.mul_(self._shrinkage) @ self._basis.mT).mT
        self._ranks.all_reduce_(shrunk)
        return shrunk.add_(vectors)


def chunk_points(tiling: Tiling, landmarks: int) -> int:
    """Find how many points to take at once. A chunk has two copies in float64, and a tile at least three in float32."""
    return max(1, min(tiling.height, 3 * tiling.height * tiling.width // (4 * landmarks)))


def trial_points(points: int, landmarks: int, tiling: Tiling) -> tuple[int, int]:
    """Find how many points the trial of a correction looks at, and with how many others it compares them."""
    sampled = min(_SAMPLED_POINTS, tiling.width, points - landmarks)
    return sampled, min(points - sampled, _OTHERS_PER_LANDMARK * landmarks)


def _leftover(
    tiles: Tiles, order: Tensor, landmarks: Tensor, whitening: Tensor, root_noise: Tensor
) -> tuple[float, float]:
    """Describe E = K − Nyström's approximation, in units of the noise, from a few of its rows.

    Returns:
        ‖E‖² / tr E, which is a typical eigenvalue; and the share of ‖E‖² that lies in the largest entries of each row,
        as many as there are rows for two landmarks. Both are of the member of the group with the largest eigenvalue.
    """
    sampled, compared = trial_points(tiles.points, len(landmarks), tiles.tiling)
    sample, others = order[-sampled:], order[:-sampled][-compared:]
    weights = tiles.block(sample, landmarks).to(whitening.dtype) @ whitening @ whitening.mT
    by_point = root_noise.view(len(root_noise), tiles.points, -1)

    def rows_at(points: Tensor) -> Tensor:
        left = tiles.block(sample, points) - weights @ tiles.block(landmarks, points).to(weights.dtype)
        return left / by_point[:, sample].flatten(1).unsqueeze(2) / by_point[:, points].flatten(1).unsqueeze(1)

    diagonal = rows_at(sample).diagonal(dim1=1, dim2=2).abs()
    squares = torch.cat(
        [rows_at(part).square_() for part in others.split(chunk_points(tiles.tiling, len(landmarks)))], -1
    )
    own, rest = diagonal.square().sum(1), squares.sum((1, 2))
    largest = squares.topk(min(NEIGHBOURS, squares.size(2))).values.sum((1, 2))
    eigenvalues = ((own + rest * tiles.points / len(others)) / diagonal.sum(1)).nan_to_num(0)
    return float(eigenvalues.max()), float(((own + largest) / (own + rest))[eigenvalues.argmax()])


def eigenpairs(matrix: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Decompose a small symmetric matrix. This is in float64 on the host, as not every device has that type."""
    values, vectors = torch.linalg.eigh(matrix.cpu().double())
    return values.to(dtype).to(matrix.device), vectors.to(dtype).to(matrix.device)
