"""A start for a large fit, from fits on ever larger samples of its rows. Each has a third of the next one's."""

import contextlib
import dataclasses
import math
from collections.abc import Iterator

import numpy as np
import torch

from safefit._core.run import Run
from safefit._gp.exact.loss import noise_and_residual, prior_for
from safefit._gp.exact.objective import SolvedObjective
from safefit._gp.kernels.sizing import Survey
from safefit._gp.optimizers.base import Problem
from safefit._gp.optimizers.large.replica import Replica
from safefit._gp.optimizers.large.surface import SolverSurface
from safefit._gp.optimizers.newton.arrays.reading import read
from safefit._gp.optimizers.newton.arrays.surface import ArraySurface
from safefit._gp.optimizers.newton.space import as_array
from safefit._gp.optimizers.newton.starts import Clues, Starts
from safefit._gp.optimizers.newton.trust_region import Array
from safefit._gp.solvers.base import Solver
from safefit._gp.solvers.select import ranked_solvers
from safefit._gp.upstream.models import likelihood_arguments
from safefit._gp.upstream.private import with_priors
from safefit._gp.upstream.settings import preconditioner_rank
from safefit._gp.upstream.threads import evaluation_lock
from safefit._gp.upstream.view import ModelView
from safefit._torch.distributed import SINGLE_RANK

_GROWTH = 3
# Fewer rows say too little, and take no less time. Each parameter needs a few.
_FEWEST_ROWS, _FEWEST_POINTS, _ROWS_PER_DIRECTION = 300, 100, 10
_EXACT_UP_TO = 3000  # Rows of a sample, in a fit that iterates.
_EVIDENCE = 2.0  # In nats for each parameter, which is four times what chance gives.


def samples_of(problem: Problem, whole: SolverSurface) -> Iterator[SolverSurface]:
    """Yield the loss on each sample, the smallest first. The model must not have moved since `whole` was made."""
    model, budget = whole.objective.solver.model, whole.objective.budget
    rows = max(_FEWEST_ROWS, _ROWS_PER_DIRECTION * len(whole.information.directions))
    sizes = [model.points]
    while (points := sizes[-1] // _GROWTH) >= max(_FEWEST_POINTS, rows / model.outputs):
        sizes.append(points)
    for points in sizes[:0:-1]:
        smaller = _thinned(model, points, iterates=whole.is_estimate and points * model.outputs > _EXACT_UP_TO)
        fitting = (each for each in ranked_solvers(smaller, budget) if each.tiling is not None and each.bytes <= budget)
        if (solver := next(fitting, None)) is None:
            continue
        with evaluation_lock(problem.ranks.size):
            if (replicas := _replicas(problem, solver)) is None:
                return
        yield SolverSurface(_SampleObjective(problem, replicas[0], solver), replicas[0].space, replicas[1])


def starts_on(sample: SolverSurface) -> Starts | None:
    """List where else one model's search may begin, as a small fit does. The sample must not have moved yet."""
    mll, space = sample.objective.mll, sample.space
    if sample.objective.solver.model.matrices > 1:
        return None
    clues = Clues(as_array(mll.model.train_targets).ravel(), [], [])
    with evaluation_lock(sample.objective.ranks.size), contextlib.suppress(NotImplementedError):
        clues = ArraySurface(read(mll, space), space, sample.priors).clues
    names = np.array([block.name for block in space.blocks.values() for _ in range(block.parameter.numel())])
    kernels = sum(block.name == "raw_lengthscale" for block in space.blocks.values())
    return Starts(space, names, kernels, sample.priors.derivatives(space.start)[1], clues, space.start)


@torch.no_grad()
def shows_a_signal(surface: SolverSurface, point: Array, loss: float) -> bool:
    """Tell whether a fit explains its targets clearly better than independent noise does."""
    mll, axis = surface.objective.mll, -surface.objective.solver.model.event_dimensions
    targets = mll.model.train_targets
    surface.space.write(point)
    log_priors = with_priors(mll, targets.new_zeros(targets.shape[:axis]), likelihood_arguments(mll.model))
    as_noise = targets.size(axis) * (2 * math.pi * math.e * targets.var(axis)).log().sum() / 2
    gain = float(as_noise - log_priors.sum()) - loss * surface.rows
    return surface.objective.ranks.broadcast(gain > _EVIDENCE * len(point))


def _thinned(model: Survey, points: int, iterates: bool) -> Survey:
    rank, data = preconditioner_rank(points * model.outputs), model.data and _thinned(model.data, points, iterates)
    return dataclasses.replace(model, points=points, rank=rank, chose_iterative=iterates, data=data)


@torch.no_grad()
def _replicas(problem: Problem, solver: Solver) -> list[Replica] | None:
    """Make one copy to fit and one for its differences; or None, if the model keeps more for each row than is known."""
    try:
        replicas = [Replica(problem, solver.model.points, solver.model.event_dimensions) for _ in range(2)]
        mll = replicas[0].mll
        with solver.context():
            noise_and_residual(mll, prior_for(mll.model, solver, SINGLE_RANK), likelihood_arguments(mll.model), {})
    except Exception:  # Shapes that do not match raise whatever the model's own code makes of them.
        return None
    return replicas


class _Unreported(Run):
    """The same call, for work whose difficulties say nothing about the result."""

    def __init__(self, run: Run) -> None:
        vars(self).update(vars(run))

    def note(self, message: str) -> None:
        pass

    def fall_back(self, message: str) -> None:
        pass


class _SampleObjective(SolvedObjective):
    """Its solver is sized from the survey of the whole model."""

    def __init__(self, problem: Problem, sample: Replica, solver: Solver) -> None:
        super().__init__(ModelView(sample.mll), _Unreported(problem.run), problem.ranks)
        self._solver = solver

    @property
    def solver(self) -> Solver:
        return self._solver
