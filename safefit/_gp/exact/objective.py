"""The objective of a GP that is fitted on the data that it holds."""

import contextlib
from collections.abc import Iterator, Mapping

from torch import Tensor

from safefit._core.reporting.plan import Plan
from safefit._core.run import Run
from safefit._gp.exact.loss import Factorize, backward_loss, prior_for
from safefit._gp.exact.planner import Planner
from safefit._gp.objective import UpstreamObjective
from safefit._gp.solvers.base import Solver
from safefit._gp.upstream.view import ModelView
from safefit._torch.distributed import Ranks


class SolvedObjective(UpstreamObjective):
    """The exact marginal likelihood, from a `solver`."""

    @property
    def solver(self) -> Solver:
        raise NotImplementedError

    @property
    def is_estimate(self) -> bool:
        return not self.solver.is_exact

    @contextlib.contextmanager
    def solving(self) -> Iterator[Solver]:
        """Give the solver, under its settings, for one evaluation."""
        with (solver := self.solver).context():
            yield solver

    def backward(self, weight: float, kwargs: Mapping[str, object], factorize: Factorize | None = None) -> Tensor:
        with self.solving() as solver:
            if solver.tiling is None or solver.model.route is None:
                return super().backward(weight, kwargs)
            prior = prior_for(self.mll.model, solver, self.ranks)
            return backward_loss(self.mll, prior, solver, self.run, weight, kwargs, factorize)


class ExactObjective(SolvedObjective):
    """Its solver is the best that fits the budget."""

    def __init__(self, view: ModelView, run: Run, ranks: Ranks) -> None:
        super().__init__(view, run, ranks)
        self._planner = Planner(view, self.budget)

    @property
    def strategy(self) -> str:
        solver = self._planner.solver
        return solver.name + ", repeated by each rank" * (self.ranks.size > 1 and not solver.is_distributed)

    @property
    def solver(self) -> Solver:
        return self._planner.solver

    def plan(self) -> Plan:
        return self._planner.plan()

    def refresh(self) -> None:
        self._planner.replan()

    def shrink(self) -> None:
        self._planner.back_off(self.run)
        plan = self.plan()
        self.run.note(f"Ran out of memory, and went on with {plan.strategy} ({plan.details}).")

    @contextlib.contextmanager
    def solving(self) -> Iterator[Solver]:
        for fallback in self._planner.fallbacks():
            self.run.fall_back(fallback)
        self.run.details = self.solver.details()
        with super().solving() as solver:
            yield solver
        self.run.details = solver.details()  # The ranks may have agreed on another product.
