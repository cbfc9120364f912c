"""The matrix-free solver: preconditioned conjugate gradients and a stochastic log-determinant (Gardner et al. 2018)."""

import functools
import math
from collections.abc import Iterator

import torch
from linear_operator import settings
from torch import Tensor
from torch.nn.functional import pad

from safefit._core.memory.host import HOST
from safefit._core.memory.sizes import MIB
from safefit._core.run import Run
from safefit._gp.kernels import sizing
from safefit._gp.kernels.products.base import KernelProduct
from safefit._gp.kernels.products.select import Choice, agreed, select_product, workspace_bytes
from safefit._gp.kernels.sizing import Survey
from safefit._gp.kernels.tiles import Tiling
from safefit._gp.solvers import vecchia
from safefit._gp.solvers.base import Factorization, Solution, Solver, System
from safefit._gp.solvers.krylov import Iterates, conjugate_gradients
from safefit._gp.solvers.preconditioner import Preconditioner
from safefit._gp.solvers.warm_start import WarmStart
from safefit._gp.upstream.settings import prediction_tolerance, training_tolerance
from safefit._torch.precision import full_precision

_BLOCK_COPIES = 13  # Live blocks of right-hand sides besides the product's, measured.
_VARIANCE_COPIES = 10  # Of a block of variances, the product's included.
_WIDEST = 256  # With so many columns, computing the kernel is the lesser part of a product.
_LOWEST_RANK = 8
_LOWEST_CORRECTED_RANK = 32  # Below it, the Vecchia factor would take three times the memory of the landmarks.
# From which eigenvalue a Vecchia factor saves the three or four passes over the tiles that it costs. A prediction has
# many more iterations to save.
_CORRECT_FROM, _CORRECT_PREDICTIONS_FROM = 4.0, 0.4
# The error of a variance is the square of that of its solve, so that solve needs fewer digits.
_MEAN_TOLERANCE = {torch.float32: 1e-4, torch.float64: 1e-9}
_VARIANCE_TOLERANCE = {torch.float32: 1e-4, torch.float64: 1e-6}


class ConjugateGradients(Solver):
    name = "matrix-free CG"
    is_exact = False
    is_distributed = True

    def __init__(self, model: Survey, tiling: Tiling, rank: int, budget: int, may_correct: bool = False) -> None:
        self.model, self.tiling, self.rank, self._budget = model, tiling, rank, budget
        self.may_correct = may_correct
        bases = model.kept * model.size * rank * model.itemsize
        bases += may_correct * vecchia.stored_bytes(model.kept * model.size, model.itemsize)
        vectors = _BLOCK_COPIES * model.block_bytes + workspace_bytes(model)
        among_landmarks = sizing.tile_bytes(model, Tiling(rank // model.outputs, rank // model.outputs))
        landmarks = model.group * 8 * rank**2 * 8 + max(0, among_landmarks - sizing.tile_bytes(model, tiling))
        prior = sizing.prior_bytes(model, tiling)
        set_up = landmarks + may_correct * vecchia.sorting_bytes(model.group * model.size)
        self.width = model.vectors
        if model.predicting:  # Half of what is left goes to the solves, and half to the test points.
            column = _VARIANCE_COPIES * model.block_bytes // model.vectors
            self.width = max(self.width, min(_WIDEST, (budget - bases - prior) // 2 // column))
            vectors = max(vectors, self.width * column)
        # The preconditioner is finished before the vectors are made.
        self.bytes = bases + max(vectors, set_up) + prior
        in_products = prior // 2 if model.on_host else max(prior // 2, sizing.tile_bytes(model, tiling))
        self.transient_bytes = self.bytes - bases - vectors - in_products

    @classmethod
    def candidates(cls, model: Survey, budget: int) -> Iterator[Solver]:
        if model.route is None:
            return
        # No matrix product here is large, so on the host a tile is best kept to what the processor's cache holds.
        largest, tilings = min(budget / 3, 24 * MIB) if model.on_host else budget / 3, sizing.tilings(model)
        tilings = [tiling for tiling in tilings if sizing.tile_bytes(model, tiling) <= largest] or tilings[-1:]
        ranks = [model.rank]
        while ranks[-1] > _LOWEST_RANK:
            ranks.append(max(_LOWEST_RANK, ranks[-1] * 3 // 4))
        # These only save launches, so no rank of the preconditioner is given up for them.
        larger = [tiling for tiling in sizing.larger_tilings(model) if sizing.tile_bytes(model, tiling) <= largest]
        yield from (cls(model, tiling, model.rank, budget, True) for tiling in larger)
        # An accelerator's products are so fast that few problems gain from a correction, so rank comes first there.
        least = min(model.rank, _LOWEST_CORRECTED_RANK) if model.on_host else model.rank
        yield from (cls(model, tilings[0], rank, budget, True) for rank in ranks if rank >= least)
        yield from (cls(model, tilings[0], rank, budget) for rank in ranks[:-1])
        yield from (cls(model, tiling, ranks[-1], budget) for tiling in tilings)

    @functools.cached_property
    def _choice(self) -> Choice:
        return select_product(self.model, max(0, self._budget - self.bytes))

    def details(self) -> str:
        return f"{super().details()}, preconditioner of rank {self.rank}, products by {self._choice.product.name}"

    def expected_bytes(self) -> int:
        if self._choice.product.needs_tiles:
            return self.bytes
        usual = ConjugateGradients(self.model, sizing.tilings(self.model)[0], self.rank, self._budget)
        return min(self.bytes, usual.bytes)  # Such a product seldom needs a correction, or its tiles.

    def factorize(self, system: System) -> Factorization:
        self._choice = agreed(self._choice, system.tiles.ranks)
        threshold = _CORRECT_PREDICTIONS_FROM if self.model.predicting else _CORRECT_FROM
        correct_from = threshold * self._choice.product.speedup if self.may_correct else math.inf
        return PreconditionedSystem(system, self.rank, self._choice, self.width, correct_from)

    @full_precision()
    def matmul(self, system: System, vectors: Tensor) -> Tensor:
        self._choice = agreed(self._choice, system.tiles.ranks)
        return _times(system, self._choice.product, vectors)


class PreconditionedSystem(Factorization):
    """Solves with R⁻¹ A R⁻ᵀ, where R is the root of the preconditioner, on `width` columns at a time."""

    @full_precision()
    def __init__(self, system: System, rank: int, choice: Choice, width: int, correct_from: float) -> None:
        self._system, (self._product, self._notes), self._width = system, choice, width
        self._preconditioner = Preconditioner(system, rank, correct_from)
        guesses = system.noise.new_empty(*system.noise.shape, 0) if system.guesses is None else system.guesses
        images = [_times(system, self._product, part) if part.numel() else part for part in self._blocks(guesses)]
        self._start = WarmStart(guesses, torch.cat(images, -1))
        self._probed: tuple[Tensor, Tensor, Iterates] | None = None

    def solve(self, rhs: Tensor, run: Run) -> Tensor:
        return self._solve(rhs, prediction_tolerance(_MEAN_TOLERANCE[rhs.dtype]), run)

    def rough_solve(self, rhs: Tensor, run: Run) -> Tensor:
        return self._solve(rhs, training_tolerance(), run)

    @full_precision()
    def alpha(self, residual: Tensor, run: Run) -> Tensor:
        return self._probe(run)[0].squeeze(-1)

    @full_precision()
    def inv_quad(self, rhs: Tensor, run: Run) -> Tensor:
        tolerance, whiten = prediction_tolerance(_VARIANCE_TOLERANCE[rhs.dtype]), self._preconditioner.whiten
        return torch.cat([self._iterate(whiten(part), tolerance, run).inv_quad for part in self._blocks(rhs)], -1)

    @full_precision()
    def logdet(self, run: Run) -> Tensor:
        (_, rhs, iterates), known = self._probe(run), self._preconditioner.log_determinant
        rest = rhs.size(1) * iterates.mean_logarithms()[:, 1:].mean(-1)
        return (known + rest.to(known.dtype).to(known.device)).to(rhs.dtype)

    @full_precision()
    def backward(self, scale: float, run: Run) -> Solution:
        (alpha, right, iterates), self._probed, tiles = self._probe(run), None, self._system.tiles
        alpha, inv_quad = alpha.squeeze(-1), iterates.inv_quad[:, 0]
        # On average, left @ right.mT is now A⁻¹ − ααᵀ.
        left = self._preconditioner.whiten_transposed(iterates.solution)
        right = self._preconditioner.whiten_transposed(right).div_(right.size(-1) - 1)
        del iterates, self._preconditioner, self._start
        left[..., 0], right[..., 0] = alpha, -alpha
        self._product.gradient(tiles, left, right, tiles.ranks.size * scale / 2)  # The ranks' gradients are averaged.
        return Solution(inv_quad, alpha, (left[..., 1:] * right[..., 1:]).sum(-1))

    def _blocks(self, columns: Tensor) -> tuple[Tensor, ...]:
        """Split columns evenly, as a narrow last block would cost nearly as much as a full one."""
        return columns.tensor_split(max(1, math.ceil(columns.size(-1) / self._width)), dim=-1)

    @full_precision()
    def _solve(self, rhs: Tensor, tolerance: float, run: Run) -> Tensor:
        solution = torch.empty_like(rhs)
        for part, target in zip(self._blocks(rhs), self._blocks(solution), strict=True):
            rest, known = self._start.remainder(part)
            rest = self._preconditioner.whiten(rest)
            rest = self._iterate(rest, tolerance, run, known).solution
            target.copy_(self._preconditioner.whiten_transposed(rest)).add_(self._start.solution(part))
        return solution

    def _probe(self, run: Run) -> tuple[Tensor, Tensor, Iterates]:
        """Solve, once, for the residual and for Rademacher probes. Those are the same at every step.

        Only the residual has a warm start, since the quadrature reads a probe's iterations from zero.

        Returns:
            α as a column, the whitened right-hand sides, and their solve.
        """
        if self._probed is None:
            noise, residual = self._system.noise, self._system.residual.unsqueeze(-1)
            shape, generator = (noise.size(1), settings.num_trace_samples.value()), torch.Generator().manual_seed(1)
            probes = torch.randint(2, shape, generator=generator, dtype=torch.int8, device="cpu")
            probes = probes.to(noise).mul_(2).sub_(1).expand(len(noise), -1, -1)
            rest, known = self._start.remainder(residual)
            rhs = torch.cat([self._preconditioner.whiten(rest), probes], -1)
            del probes
            iterates = self._iterate(rhs, training_tolerance(), run, pad(known, (0, shape[1])))
            alpha = self._preconditioner.whiten_transposed(iterates.solution[..., :1])
            self._probed = alpha.add_(self._start.solution(residual)), rhs, iterates
        return self._probed

    def _iterate(self, rhs: Tensor, tolerance: float, run: Run, known: Tensor | float = 0.0) -> Iterates:
        for note in self._notes:
            if note not in run.fallbacks:
                run.note(note)
        iterates = conjugate_gradients(self._matmul, rhs, tolerance, settings.max_cg_iterations.value(), known)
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
        product = _times(self._system, self._product, self._preconditioner.whiten_transposed(vectors))
        return self._preconditioner.whiten(product)


def _times(system: System, product: KernelProduct, vectors: Tensor) -> Tensor:
    """Compute A `vectors`, on every rank."""
    system.tiles.ranks.all_reduce_(result := product.matmul(system.tiles, vectors))
    return result.addcmul_(system.noise.unsqueeze(-1), vectors)
