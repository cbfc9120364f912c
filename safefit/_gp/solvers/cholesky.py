"""The lean direct solver: a Cholesky factorisation and an inverse in place, in the space of one triangle."""

import warnings
from collections.abc import Iterator

import torch
from linear_operator import settings
from linear_operator.utils.errors import NanError, NotPSDError
from linear_operator.utils.warnings import NumericalWarning
from torch import Tensor

from safefit._core.run import Run
from safefit._gp.kernels import sizing
from safefit._gp.kernels.sizing import Survey
from safefit._gp.kernels.tiles import Tiling
from safefit._gp.solvers.base import Factorization, Solution, Solver, System
from safefit._gp.solvers.packed import LARGEST_SIZE, PackedTriangle
from safefit._gp.solvers.triangle import Triangle
from safefit._gp.upstream.settings import CHOLESKY_IS_AS_FAST
from safefit._torch.precision import full_precision

_NARROW = 128


class Cholesky(Solver):
    name = "lean Cholesky"
    back_off = 0.98  # Narrower panels are worth trying before the exact answer is given up.

    def __init__(self, model: Survey, tiling: Tiling) -> None:
        self.model, self.tiling = model, tiling
        width = tiling.width * model.outputs
        workspace = (model.size + 2 * min(model.size, 2048)) * width
        self.transient_bytes = model.group * workspace * model.itemsize + sizing.prior_bytes(model, tiling)
        self.bytes = model.kept * (model.size * (model.size + width) // 2) * model.itemsize + self.transient_bytes

    @classmethod
    def candidates(cls, model: Survey, budget: int) -> Iterator[Solver]:
        is_wanted = not model.chose_iterative or (model.predicting and model.size <= CHOLESKY_IS_AS_FAST)
        if model.route is not None and is_wanted:
            yield from (cls(model, tiling) for tiling in sizing.tilings(model))

    def factorize(self, system: System) -> Factorization:
        return CholeskyFactor(system)


class CholeskyFactor(Factorization):
    """L with L Lᵀ = A. Jitter is added as GPyTorch adds it, with the same settings, warnings and errors."""

    @full_precision()
    def __init__(self, system: System) -> None:
        tiles, noise, self._residual = system.tiles, system.noise, system.residual
        (count, size), width = noise.shape, tiles.tiling.width * tiles.outputs
        # LAPACK takes as much workspace as the widest panels do, so a plan with narrow ones has no room for it.
        packs = noise.device.type == "cpu" and count == 1 and size <= LARGEST_SIZE and width > _NARROW
        matrix = PackedTriangle(size, noise) if packs else Triangle(count, size, width, noise)
        self._tiles, self._matrix = tiles, matrix
        jitter, level = torch.zeros_like(noise[:, :1]), 0.0
        for attempt in range(settings.cholesky_max_tries.value() + 1):
            for rows, columns in tiles.lower_triangle():
                matrix.write(tiles.lines(rows), tiles.lines(columns), tiles.block(rows, columns))
            matrix.add_to_diagonal(noise + jitter)
            if attempt == 1 and matrix.has_nan():
                raise NanError("The covariance matrix has NaN entries.")
            if attempt:
                message = f"A not p.d., added jitter of {level:.1e} to the diagonal"
                warnings.warn(message, NumericalWarning, stacklevel=1)
            if not bool((failed := matrix.factorise()).any()):
                return
            last_tried, level = level, settings.cholesky_jitter.value(noise.dtype) * 10**attempt
            jitter.masked_fill_(failed.unsqueeze(-1), level)
        raise NotPSDError(f"Matrix not positive definite after repeatedly adding jitter up to {last_tried:.1e}.")

    @full_precision()
    def solve(self, rhs: Tensor, run: Run) -> Tensor:
        return self._matrix.solve_upper_(self._whitened(rhs))

    @full_precision()
    def inv_quad(self, rhs: Tensor, run: Run) -> Tensor:
        return self._whitened(rhs).square_().sum(1)

    def logdet(self, run: Run) -> Tensor:
        return 2 * self._matrix.diagonal().log().sum(-1)

    @full_precision()
    def backward(self, scale: float, run: Run) -> Solution:
        matrix, whitened = self._matrix, self._whitened(self._residual.unsqueeze(-1))
        inv_quad = whitened.square().sum((1, 2))
        alpha = matrix.solve_upper_(whitened)
        matrix.invert()

        def weights_of(rows: slice, columns: slice) -> Tensor:
            return matrix.read(rows, columns).addcmul_(alpha[:, rows], alpha[:, columns].mT, value=-1)

        self._tiles.add_symmetric_gradient(weights_of, scale / 2)
        return Solution(inv_quad, alpha.squeeze(-1), matrix.diagonal())

    def _whitened(self, rhs: Tensor) -> Tensor:
        return self._matrix.solve_lower_(rhs.clone(memory_format=torch.contiguous_format))
