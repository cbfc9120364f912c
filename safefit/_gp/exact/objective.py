"""The objective of a GP that is fitted on the data that it holds."""

import functools
from typing import Any

from gpytorch.settings import use_keops
from torch import Tensor

from safefit._gp.exact.choice import Choice
from safefit._gp.exact.cholesky import solve_by_cholesky
from safefit._gp.exact.iterative import solve_iteratively
from safefit._gp.exact.loss import Solver, backward_loss
from safefit._gp.exact.planning import Method
from safefit._gp.exact.priors import Prior, Route
from safefit._gp.models import device_of
from safefit._gp.objectives import UpstreamObjective
from safefit._gp.team import Team
from safefit._memory.host import HOST
from safefit._memory.plan import Plan
from safefit._memory.run import Run
from safefit._tensors.accelerator import preserved_random_state


class ExactObjective(UpstreamObjective):
    def __init__(self, mll: Any, run: Run, team: Team) -> None:
        super().__init__(mll, run, team)
        assert run.budget is not None
        self._choice = Choice(mll, run.budget)

    @property
    def strategy(self) -> str:
        method = self._choice.engine.method
        repeated = self.team.size > 1 and method is not Method.ITERATIVE
        return f"{method.value}, repeated by each rank" if repeated else method.value

    @property
    def noisy(self) -> bool:
        return not self._choice.engine.exact

    def plan(self) -> Plan:
        return self._choice.plan()

    def follow_model(self) -> None:
        self._choice.replan()

    def shrink(self) -> None:
        self._choice.step_down(self.run)
        plan = self.plan()
        self.run.note(f"Ran out of memory, and went on with {plan.strategy} ({plan.details}).")

    def backward(self, weight: float, kwargs: dict[str, Any]) -> Tensor:
        engine = self._choice.engine
        if (fallback := self._choice.fallback) is not None:
            self.run.fall_back(fallback)
        if engine.method is Method.UPSTREAM:
            return super().backward(weight, kwargs)
        if self.run.pool is HOST:
            HOST.trim()  # The last evaluation's matrix may have left a hole that this one's does not fit into.
        if engine.method is Method.STRUCTURE:
            # GPyTorch draws its probe vectors from the global generator. Fixing them makes the loss a function.
            with self._choice.structure_kept(), preserved_random_state(device_of(self.mll), seed=0):
                return super().backward(weight, kwargs)
        # Inside a tile, a KeOps kernel would compile a formula for every new shape.
        with use_keops(False):
            return self._backward_in_tiles(weight, kwargs)

    def _backward_in_tiles(self, weight: float, kwargs: dict[str, Any]) -> Tensor:
        engine, route, model = self._choice.engine, self._choice.model.route, self.mll.model
        assert route is not None
        whole = None if route is Route.FORWARD else model(*model.train_inputs)
        prior = Prior(model, model.train_inputs, route, engine.tiling, whole)
        solve: Solver = solve_by_cholesky
        if engine.method is Method.ITERATIVE:
            solve = functools.partial(solve_iteratively, rank=engine.rank, run=self.run, team=self.team)
        return backward_loss(self.mll, prior, solve, self._choice.product(), weight, kwargs)
