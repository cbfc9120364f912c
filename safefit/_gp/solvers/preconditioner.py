"""A Nyström preconditioner (Cutajar et al. 2016).

Its landmarks are fixed, where a pivoted Cholesky factorisation would choose new ones at every step. So the estimated
loss is a smooth function of the hyperparameters, and a line search can work on it.
"""

import torch
from linear_operator.utils.errors import NanError
from torch import Tensor

from safefit._gp.kernels.tiles import Tiling, spans
from safefit._gp.solvers.base import System
from safefit._torch.accelerator import widest_dtype

# Directions in which the covariance is less than this share of the noise are not worth correcting.
_NEGLIGIBLE = 1e-3


class Preconditioner:
    """P = R Rᵀ ≈ A, with R = √D (I + U Λ Uᵀ)^½, where D is the noise and U has orthonormal columns.

    Each rank holds its own share of the rows of U.
    """

    def __init__(self, system: System, rank: int) -> None:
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

        values, vectors = _eigenpairs(among_landmarks, precise)
        whitening = vectors * (values.clamp_min(0) + 10 * rounding * values[:, -1:] + 1e-30).rsqrt().unsqueeze(1)
        own = tiles.ranks.shard_of(tiles.points)
        self._ranks, self._own = tiles.ranks, tiles.lines(own)
        self._basis = system.noise.new_empty(*system.noise[:, self._own].shape, whitening.size(-1))
        gram = torch.zeros_like(whitening)
        chunk = chunk_points(tiles.tiling, len(landmarks))
        parts = self._basis.split(chunk * tiles.outputs, dim=1)
        for rows, part in zip(spans(own.start, own.stop, chunk), parts, strict=False):
            part.copy_(tiles.block(rows, landmarks).to(precise) @ whitening)
            stored = part.div_(self._root_noise[:, tiles.lines(rows)]).to(precise)
            gram.baddbmm_(stored.mT, stored)
            del stored
        tiles.ranks.all_reduce_(gram)

        values, vectors = _eigenpairs(gram, precise)
        kept = values > _NEGLIGIBLE + 100 * torch.finfo(precise).eps * values[:, -1:]
        values = torch.where(kept, values, 0)
        rotation = vectors * torch.where(kept, values.rsqrt(), 0).unsqueeze(1)
        for part in parts:
            part.copy_(part.to(precise) @ rotation)
        self._shrinkage = ((1 + values).rsqrt() - 1).to(dtype).unsqueeze(1)
        self.log_determinant = values.log1p().sum(-1) + 2 * self._root_noise.to(precise).log().sum((1, 2))

    def whiten(self, vectors: Tensor) -> Tensor:
        """R⁻¹ `vectors`."""
        return self._shrink(vectors / self._root_noise)

    def whiten_transposed(self, vectors: Tensor) -> Tensor:
        """R⁻ᵀ `vectors`."""
        return self._shrink(vectors).div_(self._root_noise)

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


def _eigenpairs(matrix: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """In float64 on the host: the matrix is small, and not every device has that type."""
    values, vectors = torch.linalg.eigh(matrix.cpu().double())
    return values.to(dtype).to(matrix.device), vectors.to(dtype).to(matrix.device)
