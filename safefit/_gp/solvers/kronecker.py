"""K ⊗ B + I ⊗ Σ, solved in a basis of the tasks in which they are independent (Rakitsch et al. 2013).

With TᵀBT = I and TᵀΣT = diag(σ), the system falls apart into K + σⱼI for each task j. One eigendecomposition of K
serves them all. Where that is slower or does not fit, each goes to a solver for a single output.
"""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple, Protocol

import torch
from linear_operator.utils.cholesky import psd_safe_cholesky
from linear_operator.utils.errors import NanError
from torch import Tensor

from safefit._core.memory.host import HOST_MARGIN
from safefit._core.run import Run
from safefit._gp.kernels import sizing
from safefit._gp.kernels.kronecker import KroneckerTiles
from safefit._gp.kernels.prior import Route
from safefit._gp.kernels.sizing import Survey
from safefit._gp.kernels.tiles import Tiles, Tiling
from safefit._gp.solvers.base import Factorization, Solution, Solver, System
from safefit._gp.solvers.cg import ConjugateGradients
from safefit._gp.solvers.cholesky import Cholesky
from safefit._gp.solvers.low_rank import LowRank
from safefit._torch.accelerator import widest_dtype
from safefit._torch.precision import full_precision

# Counts of live arrays: the matrix, its eigenvectors and LAPACK's workspace of two; and those of the targets' size.
_EIGENPROBLEM_COPIES, _VECTOR_COPIES, _TASK_COPIES = 4, 12, 12
_TEST_NUMBERS = 600  # For each training point: room for about 64 test points.
# From this many tasks, one eigendecomposition is faster than a Cholesky factorisation for each.
_EIGEN_FROM, _ALWAYS_EIGEN_BELOW = 5, 400


class Kronecker(Solver):
    """It takes one eigendecomposition, or else the solver `each` for each task."""

    name = "Kronecker"
    back_off = 0.8

    def __init__(self, model: Survey, tiling: Tiling, each: Solver | None = None, keeps: bool = True) -> None:
        data = model.data
        assert data is not None
        self.model, self.tiling, self._each, self.keeps = replace(model, route=Route.KRONECKER), tiling, each, keeps
        vectors = model.matrices * model.size * model.itemsize
        small = _VECTOR_COPIES * vectors + _TASK_COPIES * model.matrices * model.outputs**2 * 8
        if each is None:
            held = data.kept * data.size**2 * model.itemsize
            eigenproblem = data.group * data.size**2 * (_EIGENPROBLEM_COPIES * 8 - model.itemsize)
            peak = held + sizing.with_holes(data, eigenproblem, data.size**2 * 8) + sizing.prior_bytes(data, tiling)
        else:
            held = (each.bytes - each.transient_bytes) * (model.outputs if keeps else 1)
            peak = held + each.transient_bytes
            if model.predicting and not keeps:  # With few test points in a chunk, the factors would be made too often.
                held, peak = (
                    peak - HOST_MARGIN * model.on_host,
                    peak + _TEST_NUMBERS * data.matrices * data.size * model.itemsize,
                )
            self.is_exact, self.is_distributed = each.is_exact, each.is_distributed
        self.bytes = peak + small
        self.transient_bytes = self.bytes - held - 3 * vectors

    @classmethod
    def candidates(cls, model: Survey, budget: int) -> Iterator[Solver]:
        if model.data is None:
            return
        data = replace(model.data, chose_iterative=False)  # GPyTorch is exact for this structure at any size.
        exact = [each for kind in (LowRank, Cholesky) for each in kind.candidates(data, budget)]

        def task_by_task(singles: Iterable[Solver], keeps: bool) -> list[Kronecker]:
            return [cls(model, each.tiling, each, keeps) for each in singles if each.tiling]

        kept, remade = task_by_task(exact, True), task_by_task(exact, False)
        eigen = [cls(model, tiling) for tiling in sizing.tilings(data)] if data.route is not None else []
        # The variances of all tasks also come from one product with the eigenvectors.
        prefers_eigen = model.predicting or model.outputs >= _EIGEN_FROM or model.points < _ALWAYS_EIGEN_BELOW
        yield from (eigen + kept + remade) if prefers_eigen else (kept + eigen + remade)
        yield from task_by_task(ConjugateGradients.candidates(data, budget // model.outputs), True)
        yield from task_by_task(ConjugateGradients.candidates(data, budget // 2), False)

    def details(self) -> str:
        how = "by one eigendecomposition" if self._each is None else f"task by task with {self._each.name}"
        return f"{self.model.points:,} rows × {self.model.outputs:,} tasks, {how}"

    def factorize(self, system: System) -> Factorization:
        return KroneckerFactor(system, self._each, self.keeps)

    @full_precision()
    def matmul(self, system: System, vectors: Tensor) -> Tensor:
        tiles = system.tiles
        assert isinstance(tiles, KroneckerTiles)
        by_point = vectors.unflatten(1, (tiles.points, tiles.outputs))
        data = System(tiles.data, *[vectors.new_zeros(len(vectors), tiles.points)] * 2)
        matmul = super().matmul if self._each is None else self._each.matmul
        spread = matmul(data, by_point.flatten(2)).view_as(by_point)
        product = tiles.tasks.unsqueeze(1) @ spread + tiles.correlated_noise.unsqueeze(1) @ by_point
        return product.flatten(1, 2).addcmul_(system.noise.unsqueeze(-1), vectors)


class _Terms(NamedTuple):
    """For each task: the `Solution` of its system Aⱼ, K times its alpha, and tr(K Aⱼ⁻¹)."""

    solution: Solution
    smoothed: Tensor
    traces: Tensor


class Shifted(Protocol):
    """The systems K + σⱼI. Tensors have the axes group, task, point."""

    def solve(self, rhs: Tensor, run: Run) -> Tensor: ...

    def logdet(self, run: Run) -> Tensor: ...

    def backward(self, scale: float, run: Run) -> _Terms: ...


class Eigen(Shifted):
    """K = Q diag(s) Qᵀ.

    Attributes:
        basis: Q.
        inverses: 1 / (s + σⱼ).
    """

    def __init__(self, tiles: Tiles, shifts: Tensor, residual: Tensor) -> None:
        self._tiles, self._residual = tiles, residual
        matrix = shifts.new_zeros(len(shifts), tiles.points, tiles.points)
        for rows, columns in tiles.lower_triangle():
            matrix[:, rows, columns] = tiles.block(rows, columns)
        values, basis = _eigenpairs(matrix)
        del matrix
        shifted = values.clamp_min_(0).unsqueeze(1) + shifts.unsqueeze(-1)
        self._logdet, self._values = shifted.log().sum((1, 2)), values.to(residual.dtype).unsqueeze(1)
        self.basis, self.inverses = basis.to(residual.dtype), shifted.reciprocal().to(residual.dtype)

    def solve(self, rhs: Tensor, run: Run) -> Tensor:
        rows = (rhs.mT.flatten(1, 2) @ self.basis).unflatten(1, (rhs.size(1), -1)).mul_(self.inverses.unsqueeze(2))
        return (rows.flatten(1, 2) @ self.basis.mT).view_as(rows).mT

    def logdet(self, run: Run) -> Tensor:
        return self._logdet

    def backward(self, scale: float, run: Run) -> _Terms:
        basis, rotated = self.basis, self._residual @ self.basis
        solved, total = rotated * self.inverses, self.inverses.sum(1, keepdim=True)
        alpha = solved @ basis.mT

        def weights_of(rows: slice, columns: slice) -> Tensor:
            weights = basis[:, rows] @ (basis[:, columns] * total).mT
            return weights.baddbmm_(alpha[..., rows].mT, alpha[..., columns], alpha=-1)

        self._tiles.add_symmetric_gradient(weights_of, scale / 2)
        smoothed, traces = (solved * self._values) @ basis.mT, (self.inverses * self._values).sum(-1)
        solution = Solution((rotated * solved).sum(-1), alpha, self.inverses @ basis.square_().mT)
        return _Terms(solution, smoothed, traces)


class TaskByTask(Shifted):
    """Each system has a factorisation of its own. Those that are not kept are made again for each use."""

    def __init__(self, tiles: Tiles, shifts: Tensor, residual: Tensor, solver: Solver, keeps: bool) -> None:
        self._solver, self._shifts, self._residual = solver, shifts.to(residual.dtype).unsqueeze(-1), residual
        pairs = zip(self._shifts.expand_as(residual).unbind(1), residual.unbind(1), strict=True)
        self.systems = [System(tiles, *pair) for pair in pairs]
        self._kept = [solver.factorize(system) for system in self.systems] if keeps else []

    def factor(self, task: int) -> Factorization:
        return self._kept[task] if self._kept else self._solver.factorize(self.systems[task])

    def solve(self, rhs: Tensor, run: Run) -> Tensor:
        return torch.stack([self.factor(task).solve(part, run) for task, part in enumerate(rhs.unbind(1))], 1)

    def logdet(self, run: Run) -> Tensor:
        return torch.stack([self.factor(task).logdet(run) for task in range(len(self.systems))]).sum(0)

    def backward(self, scale: float, run: Run) -> _Terms:
        solutions = [self.factor(task).backward(scale, run) for task in range(len(self.systems))]
        solution = Solution(*(torch.stack(parts, 1) for parts in zip(*solutions, strict=True)))
        # K = Aⱼ − σⱼI.
        traces = (1 - self._shifts * solution.precision).sum(-1)
        return _Terms(solution, self._residual - self._shifts * solution.alpha, traces)


class KroneckerFactor(Factorization):
    """A⁻¹ = (I ⊗ T) blockdiag((K + σⱼI)⁻¹) (I ⊗ Tᵀ).

    Attributes:
        mixing: T⁻ᵀ, which turns the independent tasks into the model's. It is a root of B.
        residual: That of each independent task.
    """

    @full_precision()
    def __init__(self, system: System, each: Solver | None, keeps: bool) -> None:
        tiles, dtype, precise = system.tiles, system.noise.dtype, widest_dtype(system.noise.device)
        assert isinstance(tiles, KroneckerTiles)
        noise = tiles.correlated_noise + system.noise[:, : tiles.outputs].diag_embed()
        root = psd_safe_cholesky(noise.to(precise))
        half = torch.linalg.solve_triangular(root, tiles.tasks.to(precise), upper=False)
        values, vectors = _eigenpairs(torch.linalg.solve_triangular(root, half.mT, upper=False))
        values = torch.maximum(values, torch.finfo(precise).eps * values[:, -1:]).clamp_min_(1e-30)
        rotation = torch.linalg.solve_triangular(root.mT, vectors, upper=True) * values.rsqrt().unsqueeze(1)
        self._tiles, self._rotation = tiles, rotation.to(dtype)
        self._logdet = tiles.points * (2 * root.diagonal(dim1=1, dim2=2).log() + values.log()).sum(-1)
        self.mixing = (root @ vectors * values.sqrt().unsqueeze(1)).to(dtype)
        self.residual = self._rotation.mT @ system.residual.unflatten(1, (-1, tiles.outputs)).mT
        parts = tiles.data, values.reciprocal(), self.residual
        self.shifted: Shifted = Eigen(*parts) if each is None else TaskByTask(*parts, each, keeps)

    @full_precision()
    def solve(self, rhs: Tensor, run: Run) -> Tensor:
        rotated = torch.einsum("gaj,giac->gjic", self._rotation, rhs.unflatten(1, (self._tiles.points, -1)))
        return torch.einsum("gaj,gjic->giac", self._rotation, self.shifted.solve(rotated, run)).flatten(1, 2)

    def inv_quad(self, rhs: Tensor, run: Run) -> Tensor:
        return self.solve(rhs, run).mul_(rhs).sum(1)

    def logdet(self, run: Run) -> Tensor:
        return (self._logdet + self.shifted.logdet(run)).to(self.mixing.dtype)

    @full_precision()
    def backward(self, scale: float, run: Run) -> Solution:
        (inv_quad, alpha, precision), smoothed, traces = self.shifted.backward(scale, run)
        rotation = self._rotation

        def gradient(diagonal: Tensor, products: Tensor) -> Tensor:
            return rotation @ (diagonal.diag_embed() - (products + products.mT) / 2) @ rotation.mT * (scale / 2)

        of_noise = gradient(precision.sum(-1), alpha @ alpha.mT)
        self._tiles.add_task_gradients(gradient(traces, alpha @ smoothed.mT), of_noise)
        return Solution(
            inv_quad.sum(-1), (alpha.mT @ rotation.mT).flatten(1), (precision.mT @ rotation.square().mT).flatten(1)
        )


def _eigenpairs(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """Read the lower triangle. LAPACK would answer NaN with an error about convergence."""
    if not bool(matrix.sum().isfinite()):
        raise NanError("The covariance matrix has NaN entries.")
    if matrix.device.type == "mps":  # It has no eigensolver.
        values, vectors = torch.linalg.eigh(matrix.cpu().double())
        return values.to(matrix), vectors.to(matrix)
    return torch.linalg.eigh(matrix)
