"""The Woodbury identity for F Fᵀ + D, summed over chunks of rows, so that F is never held whole."""

from collections.abc import Iterator
from dataclasses import replace

import torch
from linear_operator.utils.cholesky import psd_safe_cholesky
from torch import Tensor

from safefit._core.memory.host import HOST_MARGIN
from safefit._core.memory.sizes import GIB, MIB
from safefit._core.run import Run
from safefit._gp.kernels import sizing
from safefit._gp.kernels.low_rank import LowRankTiles
from safefit._gp.kernels.prior import Route
from safefit._gp.kernels.sizing import Survey
from safefit._gp.kernels.tiles import Tiling
from safefit._gp.solvers.base import Factorization, Solution, Solver, System
from safefit._torch.accelerator import widest_dtype
from safefit._torch.precision import full_precision

# Counts of live arrays, measured: of a chunk's size besides the kernel's, and of the inner matrix's size.
_CHUNK_COPIES, _INNER_COPIES = 5, 4
# Larger chunks of the root are no faster.
_AMPLE_ON_HOST, _AMPLE_ON_ACCELERATOR = 2 * MIB, GIB // 4
_MOST_ROWS, _EFFICIENT_ROWS, _FEWEST_ROWS = 2**17, 1024, 16


class LowRank(Solver):
    name = "low-rank Woodbury"
    back_off = 0.8

    def __init__(self, model: Survey, rows: int) -> None:
        self.model, self.tiling = replace(model, route=Route.LOW_RANK), Tiling(rows, rows)
        inner, columns = model.matrices * model.root_columns**2, model.root_columns
        assert model.root_row is not None
        chunk = model.root_row.at(rows) + rows * model.matrices * columns * (_CHUNK_COPIES * model.itemsize + 8)
        whitening = inner * model.itemsize * bool(model.inducing_points)
        # In a fit, the graph of the whitening stays, and its gradient goes back through a Cholesky factorisation.
        among_inducing = model.root_row.at(model.inducing_points) + (2 if model.predicting else 6) * whitening
        arrays = chunk + among_inducing + (2 if model.predicting else _INNER_COPIES) * inner * 8
        self.bytes = sizing.with_holes(model, int(arrays)) + sizing.row_bytes(model) + HOST_MARGIN * model.on_host
        held = inner * 8 + whitening + 3 * model.matrices * model.size * model.itemsize
        self.transient_bytes = self.bytes - held

    @classmethod
    def candidates(cls, model: Survey, budget: int) -> Iterator[Solver]:
        if not (model.root_columns and model.has_own_solver):
            return
        ample = _AMPLE_ON_HOST if model.on_host else _AMPLE_ON_ACCELERATOR
        rows = max(_EFFICIENT_ROWS, ample // (model.matrices * model.root_columns * model.itemsize))
        yield cls(model, rows := min(rows, _MOST_ROWS, model.points))
        while (rows := rows // 2) >= _FEWEST_ROWS:
            yield cls(model, rows)

    def details(self) -> str:
        assert self.tiling is not None
        return f"{self.model.size:,} rows of rank {self.model.root_columns:,}, {self.tiling.height:,} at a time"

    def factorize(self, system: System) -> Factorization:
        return WoodburyFactor(system)

    @full_precision()
    def matmul(self, system: System, vectors: Tensor) -> Tensor:
        tiles, product = system.tiles, system.noise.unsqueeze(-1) * vectors
        assert isinstance(tiles, LowRankTiles)
        weights = sum(tiles.rows(rows).root.to(vectors.dtype).mT @ vectors[:, rows] for rows in tiles.chunks())
        for rows in tiles.chunks():
            root, diagonal, _ = tiles.rows(rows)
            product[:, rows] += root.to(vectors.dtype) @ weights + diagonal.unsqueeze(-1) * vectors[:, rows]
        return product


class WoodburyFactor(Factorization):
    """A⁻¹ = D⁻¹ − D⁻¹ F M⁻¹ Fᵀ D⁻¹, with M = I + Fᵀ D⁻¹ F. Sums over the rows are kept in float64.

    Attributes:
        inner: The lower Cholesky factor of M, which is the posterior precision of the weights of F's columns.
        weights: Their posterior mean, M⁻¹ Fᵀ D⁻¹ r, as a column.
    """

    @full_precision()
    def __init__(self, system: System) -> None:
        assert isinstance(system.tiles, LowRankTiles)
        self._tiles, self._residual = system.tiles, system.residual
        self._diagonal, precise = system.noise.clone(), widest_dtype(system.noise.device)
        self._logdet = system.noise.new_zeros(len(system.noise), dtype=precise)
        gram = projection = None
        for rows in self._tiles.chunks():
            root, extra, deficit = self._tiles.rows(rows)
            diagonal = self._diagonal[:, rows].add_(extra).to(precise)
            self._logdet += diagonal.log().sum(-1) + self._tiles.penalty(rows, deficit)
            whitening = diagonal.rsqrt().unsqueeze(-1)
            root = root * whitening
            if gram is None or projection is None:
                gram = root.new_ones(len(root), root.size(-1)).diag_embed()
                projection = root.new_zeros(len(root), root.size(-1), 1)
            gram.baddbmm_(root.mT, root)
            projection.baddbmm_(root.mT, whitening * self._residual[:, rows, None])
        assert projection is not None
        self.inner = psd_safe_cholesky(gram)
        self.weights = torch.cholesky_solve(projection, self.inner)

    def solve(self, rhs: Tensor, run: Run) -> Tensor:
        return self._unexplained(rhs, torch.cholesky_solve(self._projected(rhs), self.inner), run)

    def alpha(self, residual: Tensor, run: Run) -> Tensor:
        return self._unexplained(residual.unsqueeze(-1), self.weights, run).squeeze(-1)

    def inv_quad(self, rhs: Tensor, run: Run) -> Tensor:
        return self.solve(rhs, run).mul_(rhs).sum(1)

    def logdet(self, run: Run) -> Tensor:
        """For a fit of SGPR, this includes the trace term of the collapsed bound, as does `backward`."""
        return (self._logdet + 2 * self.inner.diagonal(dim1=1, dim2=2).log().sum(-1)).to(self._residual.dtype)

    @full_precision()
    def backward(self, scale: float, run: Run) -> Solution:
        dtype = self._residual.dtype
        inverse, weights = torch.cholesky_inverse(self.inner).to(dtype), self.weights.to(dtype)
        # As ‖w‖² + αᵀDα, nothing cancels, and an error in the weights counts only with its square.
        inv_quad = self.weights.square().sum((1, 2))
        del self.inner
        alpha, precision = torch.empty_like(self._diagonal), torch.empty_like(self._diagonal)
        for rows in self._tiles.chunks():
            diagonal = self._diagonal[:, rows]

            def weights_of(root: Tensor, rows: slice = rows, diagonal: Tensor = diagonal) -> Tensor:
                """Compute these rows of (A⁻¹ − ααᵀ) F, where A⁻¹F = D⁻¹ F M⁻¹ and Fᵀα are the weights."""
                root = root.to(dtype)
                alpha[:, rows] = (self._residual[:, rows] - (root @ weights).squeeze(-1)) / diagonal
                solved = (root @ inverse).div_(diagonal.unsqueeze(-1))
                precision[:, rows] = (1 - torch.linalg.vecdot(solved, root)) / diagonal
                return solved.addcmul_(alpha[:, rows, None], weights.mT, value=-1)

            self._tiles.add_root_gradient(rows, weights_of, scale / 2)
            inv_quad += (alpha[:, rows].square() * diagonal).sum(-1, dtype=inv_quad.dtype)
            run.show_progress()
        return Solution(inv_quad.to(dtype), alpha, precision)

    @full_precision()
    def _projected(self, rhs: Tensor) -> Tensor:
        """Compute Fᵀ D⁻¹ `rhs`."""
        total = self.inner.new_zeros(*self.inner.shape[:2], rhs.size(-1))
        for rows in self._tiles.chunks():
            scaled = rhs[:, rows].to(total.dtype) / self._diagonal[:, rows, None]
            total.baddbmm_(self._tiles.rows(rows).root.to(total.dtype).mT, scaled)
        return total

    @full_precision()
    def _unexplained(self, rhs: Tensor, weights: Tensor, run: Run) -> Tensor:
        """Compute D⁻¹ (`rhs` − F `weights`)."""
        solved = rhs.clone(memory_format=torch.contiguous_format)
        for rows in self._tiles.chunks():
            solved[:, rows] -= self._tiles.rows(rows).root.to(weights.dtype) @ weights
            run.show_progress()
        return solved.div_(self._diagonal.unsqueeze(-1))
