"""The matrix-free solver: preconditioned conjugate gradients and a stochastic log-determinant (Gardner et al. 2018)."""

import functools
from collections.abc import Iterator

import torch
from linear_operator import settings
from torch import Tensor

from safefit._core.memory.host import HOST
from safefit._core.memory.sizes import MIB
from safefit._core.run import Run
from safefit._gp.kernels import sizing
from safefit._gp.kernels.products.select import Choice, agreed, select_product, workspace_bytes
from safefit._gp.kernels.sizing import Survey
from safefit._gp.kernels.tiles import Tiling
from safefit._gp.solvers.base import Factorization, Solution, Solver, System
from safefit._gp.solvers.krylov import Iterates, conjugate_gradients
from safefit._gp.solvers.preconditioner import Preconditioner
from safefit._gp.upstream.settings import prediction_tolerance, training_tolerance
from safefit._torch.precision import full_precision

_BLOCK_COPIES = 13  # Live blocks of right-hand sides besides the product's, measured.
_LOWEST_RANK = 8
# The error of a variance is the square of that of its solve, so that solve needs fewer digits.
_MEAN_TOLERANCE = {torch.float32: 1e-4, torch.float64: 1e-9}
_VARIANCE_TOLERANCE = {torch.float32: 1e-4, torch.float64: 1e-6}


class ConjugateGradients(Solver):
    name = "matrix-free CG"
    is_exact = False
    is_distributed = True

    def __init__(self, model: Survey, tiling: Tiling, rank: int, budget: int) -> None:
        self.model, self.tiling, self.rank, self._budget = model, tiling, rank, budget
        bases = model.kept * model.size * rank * model.itemsize
        vectors = _BLOCK_COPIES * model.block_bytes + workspace_bytes(model)
        among_landmarks = sizing.tile_bytes(model, Tiling(rank // model.outputs, rank // model.outputs))
        landmarks = model.group * 8 * rank**2 * 8 + max(0, among_landmarks - sizing.tile_bytes(model, tiling))
        prior = sizing.prior_bytes(model, tiling)
        # The preconditioner is finished before the vectors are made.
        self.bytes = bases + max(vectors, landmarks) + prior
        in_products = prior // 2 if model.on_host else max(prior // 2, sizing.tile_bytes(model, tiling))
        self.transient_bytes = self.bytes - bases - vectors - in_products

    @classmethod
    def candidates(cls, model: Survey, budget: int) -> Iterator[Solver]:
        if model.route is None:
            return
        # No matrix product here is large, so on the host a tile is best kept to what the processor's cache holds.
        largest, tilings = min(budget / 3, 24 * MIB) if model.on_host else budget / 3, sizing.tilings(model)
        tilings = [tiling for tiling in tilings if sizing.tile_bytes(model, tiling) <= largest] or tilings[-1:]
        rank = model.rank
        # These only save launches, so no rank of the preconditioner is given up for them.
        larger = [tiling for tiling in sizing.larger_tilings(model) if sizing.tile_bytes(model, tiling) <= largest]
        yield from (cls(model, tiling, rank, budget) for tiling in larger)
        while rank > _LOWEST_RANK:
            yield cls(model, tilings[0], rank, budget)
            rank = max(_LOWEST_RANK, rank * 3 // 4)
        yield from (cls(model, tiling, rank, budget) for tiling in tilings)

    @functools.cached_property
    def _choice(self) -> Choice:
        return select_product(self.model, max(0, self._budget - self.bytes))

    def details(self) -> str:
        return f"{super().details()}, preconditioner of rank {self.rank}, products by {self._choice.product.name}"

    def expected_bytes(self) -> int:
        if self._choice.product.needs_tiles:
            return self.bytes
        return min(self.bytes, ConjugateGradients(self.model, sizing.tilings(self.model)[0], self.rank, 0).bytes)

    def factorize(self, system: System) -> Factorization:
        self._choice = agreed(self._choice, system.tiles.ranks)
        return PreconditionedSystem(system, self.rank, self._choice, self.model.vectors)


class PreconditionedSystem(Factorization):
    """Solves with R⁻¹ A R⁻ᵀ, where R is the root of the preconditioner, on `width` columns at a time."""

    @full_precision()
    def __init__(self, system: System, rank: int, choice: Choice, width: int) -> None:
        self._system, (self._product, self._notes), self._width = system, choice, width
        self._preconditioner = Preconditioner(system, rank)
        self._probed: tuple[Tensor, Iterates] | None = None

    @full_precision()
    def solve(self, rhs: Tensor, run: Run) -> Tensor:
        iterates = self._iterate(
            self._preconditioner.whiten(rhs), prediction_tolerance(_MEAN_TOLERANCE[rhs.dtype]), run
        )
        return self._preconditioner.whiten_transposed(iterates.solution)

    @full_precision()
    def inv_quad(self, rhs: Tensor, run: Run) -> Tensor:
        tolerance = prediction_tolerance(_VARIANCE_TOLERANCE[rhs.dtype])
        parts = map(self._preconditioner.whiten, rhs.split(self._width, dim=-1))
        return torch.cat([(part * self._iterate(part, tolerance, run).solution).sum(1) for part in parts], -1)

    @full_precision()
    def logdet(self, run: Run) -> Tensor:
        (rhs, iterates), known = self._probe(run), self._preconditioner.log_determinant
        rest = rhs.size(1) * iterates.mean_logarithms()[:, 1:].mean(-1)
        return (known + rest.to(known.dtype).to(known.device)).to(rhs.dtype)

    @full_precision()
    def backward(self, scale: float, run: Run) -> Solution:
        (right, iterates), self._probed, tiles = self._probe(run), None, self._system.tiles
        inv_quad = (right[..., 0] * iterates.solution[..., 0]).sum(-1)
        # On average, left @ right.mT is now A⁻¹ − ααᵀ.
        left = self._preconditioner.whiten_transposed(iterates.solution)
        right = self._preconditioner.whiten_transposed(right).div_(right.size(-1) - 1)
        del iterates, self._preconditioner
        alpha = left[..., 0].clone()
        right[..., 0] = -alpha
        self._product.gradient(tiles, left, right, tiles.ranks.size * scale / 2)  # The ranks' gradients are averaged.
        return Solution(inv_quad, alpha, (left[..., 1:] * right[..., 1:]).sum(-1))

    def _probe(self, run: Run) -> tuple[Tensor, Iterates]:
        """Solve, once, for the residual and for Rademacher probes. Those are the same at every step."""
        if self._probed is None:
            _, noise, residual = self._system
            shape, generator = (noise.size(1), settings.num_trace_samples.value()), torch.Generator().manual_seed(1)
            probes = torch.randint(2, shape, generator=generator, dtype=torch.int8, device="cpu")
            probes = probes.to(noise).mul_(2).sub_(1).expand(len(noise), -1, -1)
            rhs = torch.cat([self._preconditioner.whiten(residual.unsqueeze(-1)), probes], -1)
            del probes
            self._probed = rhs, self._iterate(rhs, training_tolerance(), run)
        return self._probed

    def _iterate(self, rhs: Tensor, tolerance: float, run: Run) -> Iterates:
        for note in self._notes:
            if note not in run.fallbacks:
                run.note(note)
        iterates = conjugate_gradients(self._matmul, rhs, tolerance, settings.max_cg_iterations.value())
        if iterates.error > tolerance:
            run.fall_back(
                f"Conjugate gradients did not converge to {tolerance:g} in {len(iterates.squares)} iterations, so the "
                "result is rough. Raise gpytorch.settings.max_cg_iterations or memory_limit, allow more noise, or use "
                "float64."
            )
        run.show_progress()
        return iterates

    def _matmul(self, vectors: Tensor) -> Tensor:
        if vectors.is_cpu and vectors.nbytes > MIB:
            HOST.trim()  # glibc seldom reuses the holes that aligned arrays of one size leave.
        (tiles, noise, _), spread = self._system, self._preconditioner.whiten_transposed(vectors)
        tiles.ranks.all_reduce_(product := self._product.matmul(tiles, spread))
        product.addcmul_(noise.unsqueeze(-1), spread)
        del spread
        return self._preconditioner.whiten(product)
