"""Cholesky factors of posterior covariances, whole or in one triangle. Such a matrix is nearly always singular."""

from collections.abc import Callable, Iterator

import torch
from linear_operator.utils.errors import NanError, NotPSDError
from torch import Tensor

from safefit._core.memory.host import HOST
from safefit._gp.kernels.tiles import Tiling, add_product, spans
from safefit._gp.solvers.packed import LARGEST_SIZE, PackedTriangle
from safefit._gp.solvers.triangle import Triangle

# Given the columns of a panel, it gives the function from some rows at or below them to their tile.
Panels = Callable[[slice], Callable[[slice], Tensor]]

# Shares of the variance. The first is tried at once: a failure costs a whole factorisation.
_LEVELS = {
    torch.float64: (1e-8, 1e-6, 1e-5, 1e-4, 1e-3, 1e-2, 0.1, 1),
    torch.float32: (1e-4, 1e-3, 3e-3, 1e-2, 0.03, 0.1, 0.3, 1, 10),
}
_NARROW, _SOLVE_ROWS = 128, 2048


class Jitter:
    """Adds to diagonals in proportion, so that the draws do not depend on the targets' units.

    Attributes:
        level: The largest share of the variance that a factorisation has needed.
    """

    def __init__(self) -> None:
        self.level = 0.0

    def attempts(self, variances: Tensor, rows: int) -> Iterator[Tensor]:
        """Yield ever more of it, for matrices with these diagonals and `rows` rows to a point, and at last raise."""
        if not bool(variances.sum().isfinite()):
            raise NanError("The posterior covariance has NaN or infinite entries. Check the model's parameters.")
        by_output = variances.abs().unflatten(-1, (-1, rows))
        # Where the data has left no variance, the rounding error is still that of the other points.
        scale = ((by_output + by_output.mean(-2, keepdim=True)) / 2).flatten(-2)
        scale = scale.clamp(min=torch.finfo(scale.dtype).tiny ** 0.5)
        for level in _LEVELS[variances.dtype]:
            self.level = max(self.level, level)
            yield level * scale
        raise NotPSDError(
            "The posterior covariance is not positive definite, even with as much jitter as it has variance. Use a "
            "model in float64, or give its likelihood more noise."
        )

    def root_of(self, covariance: Tensor, rows: int, variances: Tensor | None = None, margin: float = 1.0) -> Tensor:
        """Factorise whole matrices, with `margin` times the jitter. It is a share of `variances`, if they are given."""
        diagonal = covariance.diagonal(dim1=-1, dim2=-2)
        for jitter in self.attempts(diagonal if variances is None else variances, rows):
            root, info = torch.linalg.cholesky_ex(_plus(covariance, jitter))
            if not bool(info.any()):
                break
        return root if margin == 1 else torch.linalg.cholesky(_plus(covariance, margin * jitter))


def _plus(covariance: Tensor, jitter: Tensor) -> Tensor:
    (made := covariance.clone()).diagonal(dim1=-1, dim2=-2).add_(jitter)
    return made


def triangle_bytes(count: int, size: int, width: int, itemsize: int) -> tuple[int, int]:
    """Estimate what `count` triangles of order `size` hold, and what more they take while they are factorised."""
    width = min(width, size)
    return count * size * (size + width) // 2 * itemsize, count * (size + 2 * min(size, _SOLVE_ROWS)) * width * itemsize


class TriangleRoot:
    """The factors of `count` matrices over `points` points of `rows` rows each, made in the space of one triangle."""

    def __init__(
        self, panels: Panels, count: int, points: int, rows: int, tiling: Tiling, like: Tensor, jitter: Jitter
    ) -> None:
        self._points, self._rows, self._tiling = points, rows, tiling
        size, width = points * rows, tiling.width * rows
        # LAPACK takes as much workspace as the widest panels do, so a plan with narrow ones has no room for it.
        packs = like.is_cpu and count == 1 and size <= LARGEST_SIZE and width > _NARROW
        self._matrix = matrix = PackedTriangle(size, like) if packs else Triangle(count, size, width, like)
        self._fill(panels)
        for attempt, added in enumerate(jitter.attempts(matrix.diagonal(), rows)):
            if attempt:
                self._fill(panels)
            matrix.add_to_diagonal(added)
            if not bool(matrix.factorise().any()):
                break

    def times(self, vectors: Tensor) -> Tensor:
        product = torch.zeros_like(vectors, memory_format=torch.contiguous_format)
        for columns, below in self._tiles():
            for rows in below:
                tile = self._matrix.read(self._lines(rows), self._lines(columns))
                tile = tile.tril_() if rows is columns else tile
                add_product(product[:, self._lines(rows)], tile, vectors[:, self._lines(columns)])
        return product

    def _fill(self, panels: Panels) -> None:
        for columns, below in self._tiles():
            tile_at = panels(columns)
            for rows in below:
                self._matrix.write(self._lines(rows), self._lines(columns), tile_at(rows))
        HOST.trim()  # LAPACK's workspace does not reuse the holes that the tiles have left.

    def _tiles(self) -> Iterator[tuple[slice, list[slice]]]:
        for columns in spans(0, self._points, self._tiling.width):
            yield columns, [columns, *spans(columns.stop, self._points, self._tiling.height)]

    def _lines(self, points: slice) -> slice:
        return slice(points.start * self._rows, points.stop * self._rows)
