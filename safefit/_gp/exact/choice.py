"""The engine in force for one exact GP: the best that fits the budget, and a leaner one after running out of memory."""

import dataclasses
import sys
from contextlib import AbstractContextManager
from typing import Any

from safefit._gp.exact.keops import keops_failure, keops_product
from safefit._gp.exact.planning import SMALL, Engine, Method, Structure, Survey, ladder
from safefit._gp.exact.priors import Route
from safefit._gp.exact.solver_settings import structure_kept
from safefit._gp.exact.stationary import Product
from safefit._gp.exact.survey import outline, survey
from safefit._gp.models import device_of
from safefit._memory.errors import MemoryBudgetError
from safefit._memory.plan import Plan
from safefit._memory.run import Run
from safefit._memory.sizes import MIB

# Importing Numba and compiling, once a process.
_NUMBA_BYTES = 192 * MIB
# With more features the distances are most of the work, and BLAS is the faster at those.
_MOST_FUSED_FEATURES = 64


class Choice:
    """Raises MemoryBudgetError if no engine fits."""

    def __init__(self, mll: Any, budget: int, predicting: bool = False) -> None:
        self._mll, self._budget, self._predicting = mll, budget, predicting
        self.model: Survey = outline(mll)
        self._surveyed = False
        self.engine: Engine = next(ladder(self.model, budget))
        # A survey takes milliseconds, which a small fit would notice.
        if predicting or self.model.size >= SMALL or self.model.upstream_iterates or 10 * self.engine.bytes > budget:
            self.replan()

    def replan(self) -> None:
        self._survey()
        engines = list(ladder(self.model, self._budget))
        fitting = next((engine for engine in engines if engine.bytes <= self._budget), None)
        if fitting is None:
            raise MemoryBudgetError(min(engine.bytes for engine in engines), self._budget, self._remedy())
        self.engine = fitting

    def step_down(self, run: Run) -> None:
        failed = self.engine
        if not self._surveyed:
            self._survey()
        # Narrower panels are worth trying before the exact answer is given up.
        target = int(failed.bytes * (0.98 if failed.method is Method.CHOLESKY else 0.6))
        leaner = [engine for engine in ladder(self.model, target) if engine.bytes < failed.bytes]
        if not leaner:
            raise run.ran_out(self._remedy())
        self.engine = next((engine for engine in leaner if engine.bytes <= target), leaner[-1])

    @property
    def fallback(self) -> str | None:
        """The warning that is due, if the engine's answer is not the one that was asked for."""
        asked_for = self.model.chose_iterative if self.model.route else self.model.upstream_iterates
        if self.engine.exact or asked_for:
            return None
        result = "predictions are solved to a tolerance" if self._predicting else "the likelihood is estimated"
        return (
            f"A Cholesky factorisation of {self.model.size:,} rows does not fit in memory, so {result} by "
            "conjugate gradients. Allow more memory for the exact result."
        )

    def structure_kept(self) -> AbstractContextManager[None]:
        return structure_kept(interpolated=self.model.structure is Structure.ITERATIVE)

    def product(self) -> Product | None:
        """The fastest product that works here and fits. None stands for tiles."""
        if self.engine.method is not Method.ITERATIVE or self.model.route is not Route.STATIONARY:
            return None
        if (device := device_of(self._mll)).type == "cuda":
            return keops_product if keops_failure(device) is None else None
        if not self._can_fuse():
            return None
        from safefit._gp.exact.fused import fused_product

        return fused_product

    def plan(self) -> Plan:
        engine, route = self.engine, self.model.route
        details = f"{self.model.size:,} rows"
        if route is not None and engine.method in (Method.CHOLESKY, Method.ITERATIVE):
            details += f", {route.value} of {engine.tiling.height:,} × {engine.tiling.width:,}"
        if engine.rank:
            details += f", preconditioner of rank {engine.rank}"
        fallbacks = () if self.fallback is None else (self.fallback,)
        return Plan(engine.method.value, details, str(device_of(self._mll)), engine.bytes, self._budget, fallbacks)

    def _survey(self) -> None:
        self.model, self._surveyed = dataclasses.replace(survey(self._mll), predicting=self._predicting), True

    def _can_fuse(self) -> bool:
        has_room = "safefit._gp.exact.fused" in sys.modules or self.engine.bytes + _NUMBA_BYTES <= self._budget
        return self.model.on_host and self.model.features <= _MOST_FUSED_FEATURES and has_room

    def _remedy(self) -> str:
        obstacle = f" This model cannot be computed in tiles: {self.model.obstacle}." if self.model.obstacle else ""
        return f"Raise memory_limit, free some memory, or fit fewer rows or a variational GP.{obstacle}"
