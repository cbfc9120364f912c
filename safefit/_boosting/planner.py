"""The plan of one fit: it looks at the data no more closely than the budget calls for."""

from typing import Any

from safefit._boosting import survey
from safefit._boosting.boosters import names_accelerator
from safefit._boosting.data import Data
from safefit._boosting.footprint import Route, Shape, working_bytes
from safefit._boosting.parameters import trees_of
from safefit._boosting.planning import LEAST_USEFUL_CACHE, Choice, choose, chunk_bytes_for
from safefit._core.errors import MemoryBudgetError
from safefit._core.memory.host import HOST
from safefit._core.memory.siblings import fair_share
from safefit._core.memory.sizes import MIB, Limit
from safefit._core.reporting.plan import Plan

LEFT_THE_GPU = (
    "The fit did not have memory enough on the GPU, so it was done on the CPU. The trees may differ a little."
)
_SURVEY_CHUNK = 8 * MIB
_STRATEGIES = {"whole": "in memory", "chunks": "in memory, built from chunks", "pages": "paged to disk"}


class Planner:
    """Holds the current `choice`, and moves down the ladder. It makes no call to a device."""

    def __init__(self, estimator: Any, data: Data, limit: Limit, on_gpu: bool | None = None) -> None:
        self._data, self._missing, self._limit = data, estimator.missing, limit
        self._free = HOST.free()
        self.budget = limit.resolve(self._free if limit.given else fair_share(self._free))
        self.asked_for_gpu = names_accelerator(estimator.device)
        on_gpu = self.asked_for_gpu if on_gpu is None else on_gpu
        self.shapes: list[Shape] = []
        self.choice = Choice(Route("whole", None, chunk_bytes_for(self.budget), on_gpu), 0)
        if not data.sources:
            return
        try:
            self.trees = trees_of(estimator, data.sources[0].y, data.sources[0].targets, data.weighted)
        except (TypeError, ValueError):  # A parameter is malformed, and XGBoost's own error names it.
            if data.streamed:
                raise
            return
        if data.streamed and self.trees.method != "hist":
            raise ValueError("Batches can be trained on only with tree_method='hist' and a tree booster.")
        if not self._is_plainly_inside():
            self.choice = self._first_choice(on_gpu)

    @property
    def route(self) -> Route:
        return self.choice.route

    @property
    def left_the_gpu(self) -> bool:
        return self.asked_for_gpu and not self.route.on_gpu

    def plan(self) -> Plan:
        if self.shapes and not self.shapes[0].counted:
            self.choice = self._first_choice(self.route.on_gpu)
        details = "XGBoost reads this kind of data itself, so its memory is not known"
        if self.shapes:
            train = self.shapes[0]
            details = f"{train.rows:,} rows, {len(train.counts):,} columns, {train.bins:,} bins"
            details += f", at most {self.route.cache:,} cached histograms" if self.route.cache else ""
        fallbacks = (LEFT_THE_GPU,) * self.left_the_gpu
        return Plan(self.strategy, details, HOST.name, self.choice.estimate, self.budget, fallbacks)

    @property
    def strategy(self) -> str:
        capped = f", {self.route.cache:,} cached histograms" if self.route.cache else ""
        return f"XGBoost, {_STRATEGIES[self.route.matrix]}{capped}, on {'the GPU' if self.route.on_gpu else 'the CPU'}"

    def shrink(self) -> bool:
        """Move to a leaner route on the same device, and say whether there was one."""
        if not self.shapes:
            may_cap = self.route.on_gpu and self.route.cache is None
            self.choice = Choice(Route("whole", 1, self.route.chunk_bytes, True), 0) if may_cap else self.choice
            return may_cap
        if not self.shapes[0].counted:
            self.choice = self._first_choice(self.route.on_gpu)
        try:
            self.choice = choose(self.shapes, self.trees, self.budget, self.route.on_gpu, below=self.choice)
        except MemoryBudgetError:
            return False
        return True

    def _is_plainly_inside(self) -> bool:
        """Whether upstream's own way fits at the worst, and no cap would make it faster."""
        trees, rows = self.trees, self._data.sources[0].rows
        self.shapes = [survey.worst_case(source, trees.max_bin) for source in self._data.sources]
        route = Route("chunks" if self._data.streamed else "whole", None, self.route.chunk_bytes, self.route.on_gpu)
        building, growing = working_bytes(self.shapes, trees, route)
        self.choice = Choice(route, max(building, growing + trees.model_bytes(2 * trees.leaves(rows), trees.rounds)))
        return self.choice.estimate <= self.budget and trees.histograms(rows) <= LEAST_USEFUL_CACHE

    def _first_choice(self, on_gpu: bool) -> Choice:
        size = min(_SURVEY_CHUNK, chunk_bytes_for(self.budget))
        try:
            self.shapes = [survey.counted(each, self.trees.max_bin, self._missing, size) for each in self._data.sources]
        except (TypeError, ValueError) as error:
            if self._data.streamed:
                raise
            raise ValueError(
                f"X must hold only numbers, and categories with enable_categorical=True: {error}"
            ) from None
        HOST.trim()
        # The other workers may never need their shares, so those are no reason to refuse.
        budgets = dict.fromkeys([self.budget, self._limit.resolve(self._free)])
        options = [(budget, gpu) for gpu in dict.fromkeys([on_gpu, False]) for budget in budgets]
        for self.budget, gpu in options[:-1]:
            try:
                return choose(self.shapes, self.trees, self.budget, gpu)
            except MemoryBudgetError:
                continue
        self.budget = options[-1][0]
        return choose(self.shapes, self.trees, self.budget, False)
