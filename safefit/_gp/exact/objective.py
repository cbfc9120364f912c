"""The objective of a GP that is fitted on the data that it holds."""

from collections.abc import Mapping

from torch import Tensor

from safefit._core.reporting.plan import Plan
from safefit._core.run import Run
from safefit._gp.exact.loss import backward_loss
from safefit._gp.exact.planner import Planner
from safefit._gp.kernels.prior import Prior, Route
from safefit._gp.objective import UpstreamObjective
from safefit._gp.upstream.view import ModelView
from safefit._torch.distributed import SINGLE_RANK, Ranks


class ExactObjective(UpstreamObjective):
    def __init__(self, view: ModelView, run: Run, ranks: Ranks) -> None:
        super().__init__(view, run, ranks)
        self._planner = Planner(view, self.budget)

    @property
    def strategy(self) -> str:
        solver = self._planner.solver
        return solver.name + ", repeated by each rank" * (self.ranks.size > 1 and not solver.is_distributed)

    @property
    def is_estimate(self) -> bool:
        return not self._planner.solver.is_exact

    def plan(self) -> Plan:
        return self._planner.plan()

    def refresh(self) -> None:
        self._planner.replan()

    def shrink(self) -> None:
        self._planner.back_off(self.run)
        plan = self.plan()
        self.run.note(f"Ran out of memory, and went on with {plan.strategy} ({plan.details}).")

    def backward(self, weight: float, kwargs: Mapping[str, object]) -> Tensor:
        solver, route, model = self._planner.solver, self._planner.solver.model.route, self.mll.model
        for fallback in self._planner.fallbacks():
            self.run.fall_back(fallback)
        self.run.details = solver.details()
        with solver.context():
            if solver.tiling is None or route is None:
                return super().backward(weight, kwargs)
            whole = None if route is Route.FORWARD else model(*model.train_inputs)
            ranks = self.ranks if solver.is_distributed else SINGLE_RANK
            prior = Prior(model, model.train_inputs, route, solver.tiling, whole, ranks)
            loss = backward_loss(self.mll, prior, solver, self.run, weight, kwargs)
        self.run.details = solver.details()  # The ranks may have agreed on another product.
        return loss
