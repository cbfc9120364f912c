"""One large matrix on the host, in LAPACK's rectangular full packed format.

It does the job of `Triangle` in less memory, and SciPy's OpenBLAS is faster at it than torch's MKL on AMD processors.
"""

from collections.abc import Iterator
from typing import Any

import torch
from scipy.linalg import get_lapack_funcs
from torch import Tensor

from safefit._torch.blas import scipy_threads

LARGEST_SIZE = 65_000  # SciPy's LAPACK indexes with 32 bits.


class PackedTriangle:
    def __init__(self, size: int, like: Tensor) -> None:
        self._size, self._half = size, (size + 1) // 2
        self._storage = like.new_empty(size * (size + 1) // 2)
        # The left half of the triangle stands as it is. The rest lies transposed in the corner that this leaves free.
        rectangle, odd = self._storage.view(-1, self._half), size % 2
        self._halves = [(0, rectangle[1 - odd :]), (self._half, rectangle[: size - self._half, odd:].mT)]

    def write(self, rows: slice, columns: slice, tile: Tensor) -> None:
        for stored, where in self._pieces(rows, columns):
            values = tile[0][where]
            if rows == columns:  # What is above the diagonal belongs to the other half.
                values = torch.where(torch.ones_like(stored, dtype=torch.bool).tril_(), values, stored)
            stored.copy_(values)

    def read(self, rows: slice, columns: slice) -> Tensor:
        tile = self._storage.new_empty(rows.stop - rows.start, columns.stop - columns.start)
        for stored, where in self._pieces(rows, columns):
            tile[where] = stored
        return (tile.tril_() + tile.tril(-1).mT if rows == columns else tile).contiguous().unsqueeze(0)

    def diagonal(self) -> Tensor:
        return torch.cat([half.diagonal() for _, half in self._halves]).unsqueeze(0)

    def add_to_diagonal(self, values: Tensor) -> None:
        for start, half in self._halves:
            half.diagonal().add_(values[0, start : start + half.size(1)])

    def has_nan(self) -> bool:
        return bool(self._storage.amax().isnan())

    def factorise(self) -> Tensor:
        _, info = self._lapack("pftrf", self._size, self._storage.numpy(), overwrite_a=True)
        # OpenBLAS does not count NaN as a failure.
        return (info != 0) | self.diagonal().isnan().any(-1)

    def solve_lower_(self, vectors: Tensor) -> Tensor:
        return self._solve(vectors, "T")

    def solve_upper_(self, vectors: Tensor) -> Tensor:
        return self._solve(vectors, "N")

    def invert(self) -> None:
        self._lapack("pftri", self._size, self._storage.numpy(), overwrite_a=True)

    def _solve(self, vectors: Tensor, transpose: str) -> Tensor:
        """LAPACK sees torch's rows as columns, so the solve is from the right."""
        options = {"side": "R", "trans": transpose, "overwrite_b": True}
        solved = self._lapack("tfsm", 1.0, self._storage.numpy(), vectors[0].numpy().T, **options)
        return vectors.copy_(torch.from_numpy(solved).mT)

    def _lapack(self, name: str, *args: object, **kwargs: object) -> Any:
        # An optimiser around this call has usually limited SciPy to one thread.
        with scipy_threads(torch.get_num_threads()):
            return get_lapack_funcs(name, [self._storage.numpy()])(*args, transr="T", uplo="L", **kwargs)

    def _pieces(self, rows: slice, columns: slice) -> Iterator[tuple[Tensor, tuple[slice, slice]]]:
        """Where each half stores its part of a tile, and where in the tile that part is."""
        for start, half in self._halves:
            left, right = max(columns.start, start), min(columns.stop, start + half.size(1))
            top = max(rows.start, left)
            if left < right:
                where = slice(top - rows.start, None), slice(left - columns.start, right - columns.start)
                yield half[top - start : rows.stop - start, left - start : right - start], where
