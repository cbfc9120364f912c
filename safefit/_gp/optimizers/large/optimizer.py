"""Trust-region Newton steps on a solver's factorisations, from a start that was fitted on a sample of the rows."""

import contextlib
import math

from safefit._core.errors import MemoryBudgetError
from safefit._gp.exact.objective import ExactObjective
from safefit._gp.optimizers.base import GiveWay, Optimizer, Outcome, Problem
from safefit._gp.optimizers.large.replica import Replica
from safefit._gp.optimizers.large.subsample import samples_of, shows_a_signal, starts_on
from safefit._gp.optimizers.large.surface import LossChanged, SolverSurface
from safefit._gp.optimizers.newton.search import MOST_COORDINATES, NAME, SETTINGS, Search, is_left_to_safefit
from safefit._gp.optimizers.newton.space import Space
from safefit._gp.optimizers.newton.trust_region import Array, Breakdown, TrustRegion
from safefit._gp.upstream.threads import evaluation_lock

# With more, as for a deep kernel, the curvature costs more evaluations than it saves.
_MOST_PRODUCTS = 64
_FEWEST_ROWS = 300  # Up to here, the passes through a copy of the model cost more than L-BFGS-B's further steps.
# What a step must be expected to gain, in nats a row, by the size of a number.
_TOLERANCE = {8: 2e-6, 4: 1e-5}
_ROUNDING = {8: 0.0, 4: 1e-5}  # Of the loss, by the size of a number.
# In nats. Ten probes cost the optimum 0.05 for each parameter, and a sample's optimum is further off still.
_PROBE_TOLERANCE, _PROBE_SLACK, _SAMPLE_TOLERANCE = 0.01, 1.0, 0.05
_MOST_STEPS = 100
# On a first sample of up to so many rows, further starts are begun for so many steps, and must win by so many nats.
_MOST_ROWS_FOR_STARTS, _SPARE_STEPS, _CLEAR_WIN = 1000, 50, 2.0


class LargeNewton(Optimizer):
    name, accepts, needs_restarts = NAME, SETTINGS, False

    def applies(self, problem: Problem) -> bool:
        if not (is_left_to_safefit(problem) and isinstance(objective := problem.objective, ExactObjective)):
            return False
        solver, values = objective.solver, sum(parameter.numel() for parameter in problem.parameters.values())
        if solver.tiling is None or solver.model.size <= _FEWEST_ROWS:
            return False
        # Inducing points are placed by the collapsed bound's trace term, of which the information knows nothing.
        has_points = any(name.endswith("inducing_points") for name in problem.parameters)
        return not has_points and 0 < values <= MOST_COORDINATES * solver.model.matrices

    def run(self, problem: Problem) -> Outcome:
        assert isinstance(problem.objective, ExactObjective)
        try:
            with evaluation_lock(problem.ranks.size):
                space = Space(problem.view.mll, problem.parameters, problem.settings.get("bounds"))
                replica = Replica(problem)
            whole = SolverSurface(problem.objective, space, replica)
        except NotImplementedError as error:
            raise GiveWay from error
        if whole.products > _MOST_PRODUCTS:
            raise GiveWay
        self._search, self._best = Search(problem), space.start
        try:
            if problem.run.resumed_at is None:
                self._start_from_samples(problem, whole)
            descent = self._descend(whole)
        except Breakdown as error:
            space.restore()
            raise GiveWay from error
        except KeyboardInterrupt:
            space.write(self._best)
            raise
        except Exception:
            space.restore()
            raise
        space.write(descent.point)
        if not self._search.stopped_by:
            if not descent.has_converged:
                raise GiveWay  # The next goes on from here, and has the retries and the upcast behind it.
            if not (whole.is_estimate or shows_a_signal(whole, descent.point, descent.loss)):
                # Where all looks like noise there are many shallow optima, and upstream's path may lead past them.
                space.restore()
                raise GiveWay
        return self._search.outcome(descent.loss)

    def _start_from_samples(self, problem: Problem, whole: SolverSurface) -> None:
        point = self._best
        try:
            for sample in samples_of(problem, whole):
                sample.curvature = whole.curvature
                descent = self._fit_sample(sample, point, is_first=point is self._best)
                # Fitted to what looks like noise, the parameters go anywhere, and more rows may not bring them back.
                if shows_a_signal(sample, descent.point, descent.loss):
                    point, whole.curvature = descent.point, sample.curvature
                if self._search.stopped_by:
                    break
                del sample, descent
        except (Breakdown, MemoryBudgetError):
            pass  # A sample is only a short cut. The whole has its own ways out of both.
        if point is not self._best:
            # The model may have been fitted before, or set to what a sample is too sparse to show.
            with contextlib.suppress(LossChanged):
                self._best = whole.better_of(self._best, point)

    def _fit_sample(self, sample: SolverSurface, point: Array, is_first: bool) -> TrustRegion:
        def descend_from(start: Array) -> TrustRegion:
            descent = _trust_region(sample, sample.objective.ranks.broadcast(start), _SAMPLE_TOLERANCE)
            self._search.follow(descent, sample.space.write, to_beat=-math.inf)
            return descent

        starts = starts_on(sample) if is_first and sample.rows <= _MOST_ROWS_FOR_STARTS else None
        leader, spare_steps = descend_from(point), _SPARE_STEPS
        for start in starts.further(leader.point) if starts else ():
            if self._search.stopped_by or spare_steps <= 0:
                break
            with contextlib.suppress(Breakdown):
                other = descend_from(start)
                leader = other if other.loss < leader.loss - _CLEAR_WIN / sample.rows else leader
                spare_steps -= other.taken
        return leader

    def _descend(self, whole: SolverSurface) -> TrustRegion:
        while True:
            descent = _trust_region(whole, self._best)
            try:
                self._search.follow(descent, whole.space.write)
                return descent
            except LossChanged:
                continue
            finally:
                self._best = descent.point


def _trust_region(surface: SolverSurface, start: Array, least_gain: float = 0.0) -> TrustRegion:
    """Set up a descent. `least_gain` is in nats, for each parameter."""
    space, itemsize = surface.space, surface.objective.solver.model.itemsize
    least_gain = max(least_gain, _PROBE_TOLERANCE * surface.is_estimate) * len(start)
    tolerance = max(_TOLERANCE[itemsize], least_gain / surface.rows)
    slack = _ROUNDING[itemsize] + surface.is_estimate * (_PROBE_SLACK / surface.rows + 1e-4)
    return TrustRegion(surface, start, space.lower, space.upper, tolerance, slack, most_steps=_MOST_STEPS)
