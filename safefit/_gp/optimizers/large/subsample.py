"""A start for a large fit, from fits on ever larger samples of its rows. Each has a third of the next one's."""

import dataclasses
import math
from collections.abc import Iterator

import torch

from safefit._core.run import Run
from safefit._gp.exact.loss import noise_and_residual, prior_for
from safefit._gp.exact.objective import SolvedObjective
from safefit._gp.optimizers.base import Problem
from safefit._gp.optimizers.large.replica import Replica
from safefit._gp.optimizers.large.surface import SolverSurface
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
        size = points * model.outputs
        iterates = whole.is_estimate and size > _EXACT_UP_TO
        smaller = dataclasses.replace(model, points=points, rank=preconditioner_rank(size), chose_iterative=iterates)
        fitting = (each for each in ranked_solvers(smaller, budget) if each.tiling is not None and each.bytes <= budget)
        if (solver := next(fitting, None)) is None:
            continue
        with evaluation_lock(problem.ranks.size):
            if (replicas := _replicas(problem, solver)) is None:
                return
        yield SolverSurface(_SampleObjective(problem, replicas[0], solver), replicas[0].space, replicas[1])


@torch.no_grad()
def shows_a_signal(sample: SolverSurface, point: Array, loss: float) -> bool:
    """Tell whether a fit explains its targets clearly better than independent noise does."""
    mll, axis = sample.objective.mll, -sample.objective.solver.model.event_dimensions
    targets = mll.model.train_targets
    sample.space.write(point)
    log_priors = with_priors(mll, targets.new_zeros(targets.shape[:axis]), likelihood_arguments(mll.model))
    as_noise = targets.size(axis) * (2 * math.pi * math.e * targets.var(axis)).log().sum() / 2
    gain = float(as_noise - log_priors.sum()) - loss * sample.rows
    return sample.objective.ranks.broadcast(gain > _EVIDENCE * len(point))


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
