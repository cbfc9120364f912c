"""The default fit of a small exact GP: Newton steps in closed form, on the host, one model of a batch at a time."""

import functools
import math

import numpy as np
import torch

from safefit._core.memory.host import HOST, HOST_SLACK
from safefit._gp.kernels.stationary import recognise
from safefit._gp.optimizers.base import GiveWay, Optimizer, Outcome, Problem
from safefit._gp.optimizers.newton.arrays.reading import read
from safefit._gp.optimizers.newton.arrays.surface import ArraySurface
from safefit._gp.optimizers.newton.check import Check
from safefit._gp.optimizers.newton.priors import Priors
from safefit._gp.optimizers.newton.search import MOST_COORDINATES, NAME, SETTINGS, Search, is_left_to_safefit
from safefit._gp.optimizers.newton.space import Space
from safefit._gp.optimizers.newton.trust_region import Array, Breakdown, TrustRegion
from safefit._gp.upstream.settings import user_chose_iterative
from safefit._gp.upstream.threads import evaluation_lock
from safefit._torch.blas import scipy_threads

# Beyond these the solvers take over: sooner where they have tuned tiles for the kernel, or an accelerator.
_MOST_ROWS, _MOST_ROWS_WITHOUT_TILES = 1000, 2000


class ArrayNewton(Optimizer):
    name, accepts, loss, needs_restarts = NAME, SETTINGS, "closed form on arrays", False

    def applies(self, problem: Problem) -> bool:
        if not is_left_to_safefit(problem):
            return False
        rows = problem.view.model.train_targets.size(-1)
        return 0 < rows <= _MOST_ROWS_WITHOUT_TILES and not user_chose_iterative(rows, has_keops=False)

    def run(self, problem: Problem) -> Outcome:
        try:
            with evaluation_lock():
                fit = _Fit(problem)
        # A model that is at fault itself raises the same error on the general path.
        except (NotImplementedError, ValueError, IndexError, MemoryError, torch.OutOfMemoryError):
            raise GiveWay from None
        try:
            # SciPy and NumPy each have a pool of threads, and at these sizes they only get in each other's way.
            with scipy_threads(1), np.errstate(all="ignore"):
                fit.descend()
            return fit.checked()
        except Exception as error:
            fit.space.restore()
            if isinstance(error, Breakdown | MemoryError):
                raise GiveWay from None
            raise


class _Fit:
    def __init__(self, problem: Problem) -> None:
        view, budget = problem.view, problem.run.budget or 0
        self.space = space = Space(view.mll, problem.parameters, problem.settings.get("bounds"))
        reading, on_host = read(view.mll, space), view.device.type == "cpu"
        count, (columns, rows) = math.prod(reading.batch), reading.x.shape[-2:]
        has_tiles = rows > _MOST_ROWS and (not on_host or recognise(reading.kernel) is not None)
        if has_tiles or not 0 < len(space.start) <= count * MOST_COORDINATES:
            raise GiveWay
        self._surface_of = functools.partial(ArraySurface, reading, space, Priors(view.model, space))
        first = self._surface_of(0)
        if problem.ranks.sum(HOST_SLACK * first.bytes > (budget if on_host else HOST.free())):
            raise GiveWay
        self._check = Check(problem, count * rows**2, 2 * first.inputs.matrices + 3 * columns)
        self._surfaces, self._search, self._point = [first], Search(problem), space.start.copy()
        self._losses, self._rounding, self._has_converged = np.zeros(count), np.zeros(count), True
        self._epsilon = max(torch.finfo(block.parameter.dtype).eps for block in space.blocks.values())

    def descend(self) -> None:
        """Leave the model at the best point found, also after Ctrl-C."""
        members = range(len(self._losses))
        if len(members) > 1:  # The loss that is shown is that of the whole batch.
            self._losses[:] = [self._loss_at_start(member) for member in members]
        try:
            for member in members:
                if not self._search.stopped_by:
                    self._descend(member, self._take_surface(member))
        finally:
            self.space.write(self._point)

    def checked(self) -> Outcome:
        if not self._check.confirms(self._losses, self._rounding):
            raise GiveWay
        return self._search.outcome(float(self._losses.sum()), self._has_converged)

    def _take_surface(self, member: int) -> ArraySurface:
        """Only the caller holds it, so that its matrices are gone before the next are made."""
        return self._surfaces.pop() if self._surfaces else self._surface_of(member)

    def _loss_at_start(self, member: int) -> float:
        surface = self._take_surface(member)
        self._rounding[member] = math.inf  # Unknown, if the time is up before its turn.
        return surface.loss(self._point[surface.coordinates])

    def _descend(self, member: int, surface: ArraySurface) -> None:
        own, chart, others = surface.coordinates, surface.chart, self._losses.sum() - self._losses[member]

        def write(point: Array) -> None:
            self._point[own] = point
            self.space.write(self._point)

        descent = TrustRegion(surface, self._point[own], chart.lower, chart.upper)
        try:
            self._search.follow(descent, write, shown=lambda loss: float(others + loss))
        finally:
            self._point[own], self._losses[member] = descent.point, descent.loss
        self._rounding[member] = surface.rounding(self._epsilon)
        self._has_converged &= descent.has_converged
