"""The lean dense engine: the exact likelihood and its gradient from one factorisation in place."""

import warnings

import torch
from linear_operator import settings
from linear_operator.utils.errors import NanError, NotPSDError
from linear_operator.utils.warnings import NumericalWarning
from torch import Tensor

from safefit._gp.exact.packed import LARGEST_SIZE, PackedTriangle
from safefit._gp.exact.system import Solution, System
from safefit._gp.exact.triangle import Triangle

_NARROW = 128


@torch.no_grad()
def solve_by_cholesky(system: System, scale: float) -> Solution:
    """Also sends the covariance's gradient, times `scale`, into the system's tiles."""
    matrix = factorised(system)
    log_determinant = 2 * matrix.diagonal().log().sum(-1)
    whitened = matrix.solve_lower_(system.residual.unsqueeze(-1).clone())
    quadratic = whitened.square().sum((1, 2))
    alpha = matrix.solve_upper_(whitened)
    matrix.invert()

    def weights_of(rows: slice, columns: slice) -> Tensor:
        return matrix.read(rows, columns).addcmul_(alpha[:, rows], alpha[:, columns].mT, value=-1)

    system.tiles.add_symmetric_gradient(weights_of, scale / 2)
    return Solution(quadratic + log_determinant, alpha.squeeze(-1), matrix.diagonal())


def factorised(system: System) -> Triangle | PackedTriangle:
    """The Cholesky factor. Jitter is added as GPyTorch adds it, with the same settings, warnings and errors."""
    tiles, noise = system.tiles, system.noise
    (count, size), width = noise.shape, tiles.tiling.width * tiles.outputs
    # LAPACK takes as much workspace as the widest panels do, so a plan with narrow ones has no room for it.
    packs = noise.device.type == "cpu" and count == 1 and size <= LARGEST_SIZE and width > _NARROW
    matrix = PackedTriangle(size, noise) if packs else Triangle(count, size, width, noise)
    jitter, level = torch.zeros_like(noise[:, :1]), 0.0
    for attempt in range(settings.cholesky_max_tries.value() + 1):
        for rows, columns in tiles.lower_triangle():
            matrix.write(tiles.lines(rows), tiles.lines(columns), tiles.block(rows, columns))
        matrix.add_to_diagonal(noise + jitter)
        if attempt == 1 and matrix.has_nan():
            raise NanError("The covariance matrix has NaN entries.")
        if attempt:
            warnings.warn(f"A not p.d., added jitter of {level:.1e} to the diagonal", NumericalWarning, stacklevel=1)
        failed = matrix.factorise()
        if not bool(failed.any()):
            return matrix
        last_tried, level = level, settings.cholesky_jitter.value(noise.dtype) * 10**attempt
        jitter.masked_fill_(failed.unsqueeze(-1), level)
    raise NotPSDError(f"Matrix not positive definite after repeatedly adding jitter up to {last_tried:.1e}.")
