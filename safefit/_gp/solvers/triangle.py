"""A symmetric matrix that is stored, factorised and inverted in the space of one triangle.

LAPACK's packed formats do this on the host only. Here the triangle is a row of ever shorter panels, and nearly all
the work is matrix products, on any device.
"""

import torch
from torch import Tensor

from safefit._gp.kernels.tiles import add_product, spans

_SOLVE_ROWS = 2048  # A triangular solve copies its right-hand side.


class Triangle:
    """A group of `count` matrices of order `size`. Each panel runs from its square on the diagonal to the bottom."""

    def __init__(self, count: int, size: int, width: int, like: Tensor) -> None:
        self._width = width
        self._columns = list(spans(0, size, width))
        shapes = [torch.Size((count, size - span.start, span.stop - span.start)) for span in self._columns]
        storage = like.new_empty(sum(shape.numel() for shape in shapes))
        pieces = storage.split([shape.numel() for shape in shapes])
        self._panels = [piece.view(shape) for piece, shape in zip(pieces, shapes, strict=True)]

    def write(self, rows: slice, columns: slice, tile: Tensor) -> None:
        """Store some rows of one panel."""
        self._view(rows, columns).copy_(tile)

    def read(self, rows: slice, columns: slice) -> Tensor:
        return self._view(rows, columns).clone(memory_format=torch.contiguous_format)

    def diagonal(self) -> Tensor:
        return torch.cat([panel.diagonal(dim1=1, dim2=2) for panel in self._panels], -1)

    def add_to_diagonal(self, values: Tensor) -> None:
        for panel, columns in zip(self._panels, self._columns, strict=True):
            panel.diagonal(dim1=1, dim2=2).add_(values[:, columns])

    def has_nan(self) -> bool:
        return any(bool(panel.amax().isnan()) for panel in self._panels)

    def factorise(self) -> Tensor:
        """Overwrite the matrices with their Cholesky factors, and say for each whether that failed."""
        failures = []
        for index, panel in enumerate(self._panels):
            square, below = _split(panel)
            factor, info = torch.linalg.cholesky_ex(square)
            failures.append(info != 0)
            square.copy_(factor)
            for rows in below.split(_SOLVE_ROWS, dim=1):
                rows.copy_(torch.linalg.solve_triangular(factor.mT, rows, upper=True, left=False))
            for later in self._panels[index + 1 :]:
                beside = panel[:, -later.size(1) :]
                add_product(later, beside, beside[:, : later.size(2)].mT, -1)
        return torch.stack(failures).any(0)

    def solve_lower_(self, vectors: Tensor) -> Tensor:
        """After `factorise`, overwrite `vectors` with L⁻¹ `vectors`."""
        for panel, columns in zip(self._panels, self._columns, strict=True):
            square, below = _split(panel)
            vectors[:, columns] = torch.linalg.solve_triangular(square, vectors[:, columns], upper=False)
            add_product(vectors[:, columns.stop :], below, vectors[:, columns], -1)
        return vectors

    def solve_upper_(self, vectors: Tensor) -> Tensor:
        """After `factorise`, overwrite `vectors` with L⁻ᵀ `vectors`."""
        for panel, columns in zip(self._panels[::-1], self._columns[::-1], strict=True):
            square, below = _split(panel)
            add_product(vectors[:, columns], below.mT, vectors[:, columns.stop :], -1)
            vectors[:, columns] = torch.linalg.solve_triangular(square.mT, vectors[:, columns], upper=True)
        return vectors

    def invert(self) -> None:
        """After `factorise`, overwrite the factors with the inverses of the matrices, from the last panel back.

        With T = L₂₁ L₁₁⁻¹ and S₂₂ the part of the inverse that is done, S₂₁ = −S₂₂ T and S₁₁ = (L₁₁ L₁₁ᵀ)⁻¹ − Tᵀ S₂₁.
        """
        workspace = torch.empty_like(_split(self._panels[0])[1])
        for index in reversed(range(len(self._panels))):
            square, below = _split(self._panels[index])
            ratio = workspace[:, : below.size(1), : below.size(2)]
            for rows in spans(0, below.size(1), _SOLVE_ROWS):
                ratio[:, rows] = torch.linalg.solve_triangular(square, below[:, rows], upper=False, left=False)
            below.zero_()
            for later in self._panels[index + 1 :]:
                start = below.size(1) - later.size(1)
                stop = start + later.size(2)
                add_product(below[:, start:], later, ratio[:, start:stop], -1)
                add_product(below[:, start:stop], _split(later)[1].mT, ratio[:, stop:], -1)
            inverse = torch.cholesky_inverse(square).contiguous()
            if below.size(1):
                add_product(inverse, ratio.mT, below, -1)
            torch.add(inverse, inverse.mT, out=square).mul_(0.5)

    def _view(self, rows: slice, columns: slice) -> Tensor:
        return self._panels[columns.start // self._width][:, rows.start - columns.start : rows.stop - columns.start]


def _split(panel: Tensor) -> tuple[Tensor, Tensor]:
    return panel[:, : panel.size(2)], panel[:, panel.size(2) :]
