"""Choosing the solver of one exact GP: the best that fits the budget, and a leaner one after running out of memory."""

from gpytorch import kernels
from torch.nn import Module

from safefit._core.errors import MemoryBudgetError
from safefit._core.reporting.plan import Plan
from safefit._core.run import Run
from safefit._gp.exact.survey import outline, survey
from safefit._gp.exact.trials import measured_bytes
from safefit._gp.kernels.sizing import Survey
from safefit._gp.solvers.base import Solver
from safefit._gp.solvers.dense import LEAN_FROM, Dense, UpstreamAlgebra
from safefit._gp.solvers.select import ranked_solvers
from safefit._gp.upstream.view import ModelView

_SURVEYED_LATE_UP_TO = 1000  # Rows. Default fits of this size may never ask for a solver.
_AMPLE = 10  # With so many times a rough estimate, nothing needs measuring.
_HOPELESS = 4  # With less than this part of it, a trial would only delay the next solver.
_PLAIN_KERNELS = (kernels.ScaleKernel, kernels.RBFKernel, kernels.MaternKernel)


class Planner:
    """Holds the `solver` in force.

    Raises:
        MemoryBudgetError: If none fits.
    """

    def __init__(self, view: ModelView, budget: int, predicting: bool = False) -> None:
        self._view, self._budget, self._predicting = view, budget, predicting
        self._solver: Solver | None = None
        self._survey: Survey | None = None
        # A survey takes milliseconds, which a small fit would notice.
        shapes = outline(view)
        if predicting or shapes.size > _SURVEYED_LATE_UP_TO or _rough_bound(view.model, shapes) > budget:
            self.replan()
        elif shapes.size < min(LEAN_FROM.values()) and not shapes.upstream_iterates:
            self._solver = Dense(shapes)

    @property
    def solver(self) -> Solver:
        return self.replan() if self._solver is None else self._solver

    def replan(self) -> Solver:
        """Survey the model anew, and take the best solver that fits."""
        self._survey = model = survey(self._view, self._budget, self._predicting)
        self._solver = self._first_that_fits(model, ranked_solvers(model, self._budget))
        return self._solver

    def back_off(self, run: Run) -> None:
        """Take a leaner solver than the one that ran out of memory, or raise MemoryBudgetError."""
        failed, target = self.solver, int(self.solver.bytes * self.solver.back_off)
        self._survey = model = self._survey or survey(self._view, self._budget)
        if isinstance(failed, UpstreamAlgebra) and failed.was_stopped:
            others = [solver for solver in ranked_solvers(model, self._budget) if type(solver) is not type(failed)]
            failed.bytes = max(measured_bytes(self._view, failed, self._budget), self._budget + 1)
            self._solver = self._first_that_fits(model, others, failed.bytes)
            return
        if not (leaner := [solver for solver in ranked_solvers(model, target) if solver.bytes < failed.bytes]):
            raise run.ran_out(_remedy(model.obstacle))
        self._solver = next((solver for solver in leaner if solver.bytes <= target), leaner[-1])

    def fallbacks(self) -> tuple[str, ...]:
        """Word the warning that is due, if the solver's answer is not the one that was asked for."""
        model = self.solver.model.data or self.solver.model
        if self.solver.is_exact or (model.chose_iterative if self.solver.tiling else model.upstream_iterates):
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

    def _first_that_fits(self, model: Survey, solvers: list[Solver], *others: int) -> Solver:
        """`others` are the bytes of solvers that are known not to fit."""
        is_left_to_upstream = model.route is None and not model.has_own_solver
        for solver in solvers:
            if solver is not solvers[-1] and solver.bytes > _HOPELESS * self._budget:
                continue
            if is_left_to_upstream and isinstance(solver, UpstreamAlgebra) and not self._predicting:
                if solver.bytes > self._budget or model.trial_bytes:
                    solver.bytes = measured_bytes(self._view, solver, self._budget)
                elif _AMPLE * solver.bytes > self._budget or model.covariance is None:
                    solver.limit = self._budget
            if solver.bytes <= self._budget:
                return solver
        if is_left_to_upstream and self._predicting and not model.trial_bytes:
            return min(solvers, key=lambda solver: solver.bytes)  # The prediction measures it, and may still refuse.
        needed = max(min([*others, *(solver.bytes for solver in solvers)]), model.trial_bytes)
        raise MemoryBudgetError(needed, self._budget, _remedy(model.obstacle))


def _rough_bound(model: Module, shapes: Survey) -> float:
    """Bound what upstream takes for a model of plain kernels and few parameters. Any other has to be surveyed."""
    parameters = 0
    for module in model.modules():
        if isinstance(module, kernels.Kernel) and type(module) not in _PLAIN_KERNELS:
            return float("inf")
        parameters += sum(parameter.numel() for parameter in module.parameters(recurse=False))
    # A network may make an activation for each of its parameters and rows.
    return _AMPLE * Dense(shapes).bytes + 4 * parameters * shapes.points * shapes.itemsize


def _remedy(obstacle: str) -> str:
    cause = f" This model cannot be computed in tiles: {obstacle}." if obstacle else ""
    return f"Raise memory_limit, free some memory, or fit fewer rows or a variational GP.{cause}"
