"""Choosing the solver of one exact GP: the best that fits the budget, and a leaner one after running out of memory."""

import dataclasses

from safefit._core.errors import MemoryBudgetError
from safefit._core.reporting.plan import Plan
from safefit._core.run import Run
from safefit._gp.exact.survey import outline, survey
from safefit._gp.solvers.base import Solver
from safefit._gp.solvers.dense import LEAN_FROM, Dense
from safefit._gp.solvers.select import ranked_solvers
from safefit._gp.upstream.view import ModelView

_SURVEYED_LATE_UP_TO = 1000  # Rows. Default fits of this size may never ask for a solver.


class Planner:
    """Holds the `solver` in force.

    Raises:
        MemoryBudgetError: If none fits.
    """

    def __init__(self, view: ModelView, budget: int, predicting: bool = False) -> None:
        self._view, self._budget, self._predicting = view, budget, predicting
        shapes, self._is_surveyed = outline(view), False
        self._solver: Solver | None = None
        # A survey takes milliseconds, which a small fit would notice.
        has_room = shapes.size <= _SURVEYED_LATE_UP_TO and 10 * (dense := Dense(shapes)).bytes <= budget
        if predicting or not has_room:
            self.replan()
        elif shapes.size < min(LEAN_FROM.values()) and not shapes.upstream_iterates:
            self._solver = dense

    @property
    def solver(self) -> Solver:
        return self.replan() if self._solver is None else self._solver

    def replan(self) -> Solver:
        """Survey the model anew, and take the best solver that fits."""
        model, self._is_surveyed = dataclasses.replace(survey(self._view), predicting=self._predicting), True
        solvers = ranked_solvers(model, self._budget)
        if (fitting := next((solver for solver in solvers if solver.bytes <= self._budget), None)) is None:
            raise MemoryBudgetError(min(solver.bytes for solver in solvers), self._budget, _remedy(model.obstacle))
        self._solver = fitting
        return fitting

    def back_off(self, run: Run) -> None:
        """Take a leaner solver than the one that ran out of memory, or raise MemoryBudgetError."""
        failed, target = self.solver, int(self.solver.bytes * self.solver.back_off)
        model, self._is_surveyed = failed.model if self._is_surveyed else survey(self._view), True
        if not (leaner := [solver for solver in ranked_solvers(model, target) if solver.bytes < failed.bytes]):
            raise run.ran_out(_remedy(model.obstacle))
        self._solver = next((solver for solver in leaner if solver.bytes <= target), leaner[-1])

    def fallbacks(self) -> tuple[str, ...]:
        """Word the warning that is due, if the solver's answer is not the one that was asked for."""
        model = self.solver.model
        if self.solver.is_exact or (model.chose_iterative if model.route else model.upstream_iterates):
            return ()
        result = "predictions are solved to a tolerance" if self._predicting else "the likelihood is estimated"
        return (
            f"A Cholesky factorisation of {model.size:,} rows does not fit in memory, so {result} by "
            "conjugate gradients. Allow more memory for the exact result.",
        )

    def plan(self) -> Plan:
        solver = self.solver
        device, expected = str(self._view.device), solver.expected_bytes()
        return Plan(solver.name, solver.details(), device, expected, self._budget, self.fallbacks())


def _remedy(obstacle: str) -> str:
    cause = f" This model cannot be computed in tiles: {obstacle}." if obstacle else ""
    return f"Raise memory_limit, free some memory, or fit fewer rows or a variational GP.{cause}"
