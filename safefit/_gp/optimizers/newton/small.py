"""The course of a small fit: each model of the batch in turn, from one start or several, and then one check."""

import contextlib
import math
from collections.abc import Callable
from typing import NamedTuple, Protocol

import numpy as np
import torch

from safefit._core.backoff import is_out_of_memory
from safefit._core.memory.host import HOST
from safefit._core.memory.sizes import MIB
from safefit._gp.optimizers.base import GiveWay, Optimizer, Outcome, Problem
from safefit._gp.optimizers.newton.check import Check
from safefit._gp.optimizers.newton.priors import MemberPriors
from safefit._gp.optimizers.newton.search import NAME, SETTINGS, Search
from safefit._gp.optimizers.newton.space import Chart, Space
from safefit._gp.optimizers.newton.starts import Challenger, Clues, Starts
from safefit._gp.optimizers.newton.trust_region import Array, Breakdown, Surface, TrustRegion
from safefit._gp.upstream.threads import evaluation_lock
from safefit._torch.blas import scipy_threads

_WORTH_WATCHING = 2 * MIB
# Where steps are dear, further starts get more of them the more the first took, as L-BFGS-B would have taken more too.
_EASY_STEPS, _SPARE_FOR_EACH = 4, 2
# Once they have gained nothing for this many members in a row, as for similar folds, the rest of a batch goes without.
_MOST_FRUITLESS = 6


class MemberSurface(Surface, Protocol):
    """The loss of one model of a batch, over its `coordinates` of the space."""

    coordinates: np.ndarray
    chart: Chart
    priors: MemberPriors
    clues: Clues

    def rounding(self, epsilon: float) -> float:
        """Bound how far GPyTorch's loss may be off near the last `derivatives`, in a precision with this epsilon."""


class Batch(NamedTuple):
    """How to compute the models of a batch.

    Attributes:
        surface_of: Makes the surface of a member, by its flat index.
        bytes: The peak of one of those, on the host.
        spare_steps: No further start is begun once the earlier further ones have taken this many steps.
        has_dear_steps: Whether one costs about as much as an evaluation by GPyTorch.
    """

    members: int
    surface_of: Callable[[int], MemberSurface]
    bytes: float
    spare_steps: float
    has_dear_steps: bool
    check: Check


class SmallNewton(Optimizer):
    """It works on the host in float64, whatever the model's device and dtype. If it gives way, nothing has changed."""

    name, accepts, needs_restarts = NAME, SETTINGS, False

    def batch_of(self, problem: Problem, space: Space) -> Batch:
        """Prepare the surfaces, or raise NotImplementedError or GiveWay."""
        raise NotImplementedError

    def run(self, problem: Problem) -> Outcome:
        try:
            with evaluation_lock():
                space = Space(problem.view.mll, problem.parameters, problem.settings.get("bounds"))
                batch = self.batch_of(problem, space)
        except Exception as error:  # If the fault is the model's own, the general path meets it again and raises it.
            raise GiveWay from error
        room = (problem.run.budget or 0) if problem.view.device.type == "cpu" else HOST.free()
        if problem.ranks.sum(batch.bytes > room):
            raise GiveWay
        if batch.bytes > _WORTH_WATCHING:
            problem.run.watch()
        try:
            return _Fit(problem, space, batch).run()
        except Exception as error:
            space.restore()
            if isinstance(error, Breakdown) or is_out_of_memory(error):
                raise GiveWay from error
            raise


class _Fit:
    def __init__(self, problem: Problem, space: Space, batch: Batch) -> None:
        self._space, self._batch, self._search, self._point = space, batch, Search(problem), space.start.copy()
        self._losses, self._rounding = np.zeros(batch.members), np.full(batch.members, math.inf)
        blocks = list(space.blocks.values())
        self._epsilon = max(torch.finfo(block.parameter.dtype).eps for block in blocks)
        self._names = np.repeat([block.name for block in blocks], [block.parameter.numel() for block in blocks])
        self._kernels = sum(block.name == "raw_lengthscale" for block in blocks)
        self._has_converged, self._fruitless = True, 0

    def run(self) -> Outcome:
        members, surface_of = range(self._batch.members), self._batch.surface_of
        try:
            # SciPy and NumPy each have a pool of threads, and at these sizes they only get in each other's way.
            with scipy_threads(1), np.errstate(all="ignore"):
                if len(members) > 1:  # The loss that is shown is that of the whole batch.
                    self._losses[:] = [self._loss_at_start(surface_of(member)) for member in members]
                for member in members:
                    if not self._search.stopped_by:
                        self._descend(member, surface_of(member))
        finally:  # Ctrl-C keeps the progress.
            self._space.write(self._point)
        if not self._batch.check.confirms(self._losses, self._rounding):
            raise GiveWay
        return self._search.outcome(float(self._losses.sum()), self._has_converged)

    def _loss_at_start(self, surface: MemberSurface) -> float:
        return surface.loss(self._point[surface.coordinates])

    def _descend(self, member: int, surface: MemberSurface) -> None:
        own, chart, search = surface.coordinates, surface.chart, self._search
        others = float(np.delete(self._losses, member).sum()) if len(self._losses) > 1 else 0.0

        def write(point: Array) -> None:
            self._point[own] = point
            self._space.write(self._point)

        def keep(descent: TrustRegion) -> None:
            if math.isfinite(descent.loss):
                self._point[own], self._losses[member] = descent.point, descent.loss
                self._rounding[member] = surface.rounding(self._epsilon)

        firmness = surface.priors.curvature(given := self._point[own], chart)
        starts = Starts(chart, self._names[own], self._kernels, firmness, surface.clues, given)
        first = leader = TrustRegion(surface, starts.first(surface.loss), chart.lower, chart.upper)
        try:
            search.follow(first, write, shown=lambda loss: others + loss)
        finally:
            keep(first)
        spare_steps = self._spare_steps(first.taken)
        for point in starts.further(first.point) if spare_steps > 0 else ():
            if search.stopped_by or spare_steps <= 0:
                break
            challenger = Challenger(surface, point, chart, leader)
            with contextlib.suppress(Breakdown):
                search.follow(challenger, write, to_beat=-math.inf)
            spare_steps -= challenger.taken
            if starts.is_preferred(challenger, leader):
                keep(leader := challenger)
                search.adopt(leader.point, others + leader.loss, write)
        self._fruitless = self._fruitless + 1 if leader is first else 0
        self._has_converged &= leader.has_converged

    def _spare_steps(self, taken: int) -> float:
        spare = self._batch.spare_steps * (self._fruitless < _MOST_FRUITLESS)
        return min(spare, _SPARE_FOR_EACH * (taken - _EASY_STEPS)) if self._batch.has_dear_steps else spare
