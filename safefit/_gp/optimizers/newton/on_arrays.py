"""The default fit of a small exact GP whose parts all have a closed form."""

import math

from safefit._core.memory.host import HOST_SLACK
from safefit._gp.kernels.stationary import recognise
from safefit._gp.optimizers.base import GiveWay, Problem
from safefit._gp.optimizers.newton.arrays.reading import read
from safefit._gp.optimizers.newton.arrays.surface import ArraySurface
from safefit._gp.optimizers.newton.check import Check
from safefit._gp.optimizers.newton.priors import Priors
from safefit._gp.optimizers.newton.search import MOST_COORDINATES, is_left_to_safefit
from safefit._gp.optimizers.newton.small import Batch, SmallNewton
from safefit._gp.optimizers.newton.space import Space
from safefit._gp.upstream.settings import user_chose_iterative

# Beyond these the solvers take over: sooner where they have tuned tiles for the kernel, or an accelerator.
_MOST_ROWS, _MOST_ROWS_WITHOUT_TILES = 1000, 2000
_MOST_KRONECKER_ROWS = 400  # Counting each task's.
# Autograd takes as long over one member's priors as over those of the whole batch.
_MOST_MEMBERS_WITH_OTHER_PRIORS = 4
# For further starts. Beside an evaluation by GPyTorch, a step costs the less the fewer the rows.
_FEWEST_SPARE_STEPS, _MOST_SPARE_STEPS, _SPARE_ROW_STEPS = 30, 120, 12_000


class ArrayNewton(SmallNewton):
    loss, needs_autograd = "closed form on arrays", False

    def applies(self, problem: Problem) -> bool:
        if not is_left_to_safefit(problem):
            return False
        rows = problem.view.model.train_inputs[0].size(-2)
        return 0 < rows <= _MOST_ROWS_WITHOUT_TILES and not user_chose_iterative(rows, has_keops=False)

    def batch_of(self, problem: Problem, space: Space) -> Batch:
        view, reading = problem.view, read(problem.view.mll, space)
        members, (columns, rows) = math.prod(reading.batch), reading.x.shape[-2:]
        has_tiles = rows > _MOST_ROWS and (view.device.type != "cpu" or recognise(reading.kernel) is not None)
        has_structure = reading.tasks and rows > _MOST_KRONECKER_ROWS
        if has_tiles or has_structure or not 0 < len(space.start) <= members * MOST_COORDINATES:
            raise GiveWay
        priors = Priors(view.model, space)
        if priors.others and members > _MOST_MEMBERS_WITH_OTHER_PRIORS:
            raise GiveWay
        made = {0: (first := ArraySurface(reading, space, priors))}

        def surface_of(member: int) -> ArraySurface:
            """Only the caller holds it, so that its matrices are gone before the next are made."""
            return made.pop(member, None) or ArraySurface(reading, space, priors, member)

        spare_steps = min(max(_SPARE_ROW_STEPS / rows, _FEWEST_SPARE_STEPS), _MOST_SPARE_STEPS)
        check = Check(problem, members * rows**2, 2 * first.inputs.matrices + 3 * columns)
        return Batch(members, surface_of, HOST_SLACK * first.bytes, spare_steps, bool(priors.others), check)
