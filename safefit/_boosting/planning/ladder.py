"""The plan of a fit in this process: it looks at the data no more closely than the budget calls for."""

import contextlib

from safefit._boosting.data.datasets import Datasets
from safefit._boosting.planning import survey
from safefit._boosting.planning.footprint import Route, Shape, working_bytes
from safefit._boosting.planning.routes import MIN_USEFUL_CACHE, Choice, choose, chunk_bytes_for
from safefit._boosting.upstream import XGBModel, names_accelerator
from safefit._core.errors import MemoryBudgetError
from safefit._core.memory.host import HOST
from safefit._core.memory.siblings import fair_share
from safefit._core.memory.sizes import MIB, Limit
from safefit._core.reporting.plan import Plan

_LEFT_THE_GPU = (
    "The fit did not have memory enough on the GPU, so it was done on the CPU. The trees may differ a little."
)
_SURVEY_CHUNK = 8 * MIB
_STRATEGIES = {"whole": "in memory", "chunks": "in memory, built from chunks", "pages": "paged to disk"}


class Ladder:
    """The routes of one fit, from the fastest to the leanest, and the one that it stands on.

    Attributes:
        route: The current one. `estimate` and `tree_room` are as in `Choice`.
        shapes: Of each of the data's sources. Empty if XGBoost has to read the data by itself.
    """

    def __init__(self, estimator: XGBModel, data: Datasets, limit: Limit, leave_gpu: bool = False) -> None:
        self.data, self._missing, self._asked_for_gpu = data, estimator.missing, names_accelerator(estimator.device)
        # The other workers may never need their shares, so those are no reason to refuse.
        self._ceiling = limit.resolve(free := HOST.free())
        self.budget = self._ceiling if limit.given else limit.resolve(fair_share(free))
        matrix, on_gpu = "chunks" if data.streamed else "whole", self._asked_for_gpu and not leave_gpu
        self.route, self.estimate, self.tree_room = Choice(Route(matrix, None, chunk_bytes_for(self.budget), on_gpu), 0)
        self.shapes: list[Shape] = []
        if not data.sources:
            return
        try:
            self._trees = survey.tree_params(estimator, data.sources[0].y, data.sources[0].targets, data.weighted)
        except (TypeError, ValueError):  # A parameter is malformed, and XGBoost's own error names it.
            if data.streamed:
                raise
            return
        if data.streamed and self._trees.method != "hist":
            raise ValueError("Batches can be trained on only with tree_method='hist' and a tree booster.")
        self.shapes = [survey.worst_case(source, self._trees.max_bin) for source in data.sources]
        if not self._is_plainly_inside():
            self._survey()

    @property
    def fallbacks(self) -> tuple[str, ...]:
        return (_LEFT_THE_GPU,) if self._asked_for_gpu and not self.route.on_gpu else ()

    @property
    def strategy(self) -> str:
        capped = f", {self.route.cache:,} cached histograms" if self.route.cache else ""
        return f"XGBoost, {_STRATEGIES[self.route.matrix]}{capped}, on {'the GPU' if self.route.on_gpu else 'the CPU'}"

    @property
    def disk_bytes(self) -> int:
        """The size of all pages, if the route has any."""
        route, train = self.route, self.shapes[0]
        return sum(route.page_count(shape, train) * route.page_bytes(shape, train) for shape in self.shapes)

    def plan(self) -> Plan:
        details = "XGBoost reads this kind of data itself, so its memory is not known"
        if self.shapes:
            self._survey()
            details = f"{self.shapes[0].rows:,} rows, {self.shapes[0].columns:,} columns, {self.shapes[0].bins:,} bins"
            details += f", at most {self.route.cache:,} cached histograms" if self.route.cache else ""
        return Plan(self.strategy, details, HOST.name, self.estimate, self.budget, self.fallbacks)

    def descend(self) -> bool:
        """Move to a leaner route on the same device, and say whether there was one."""
        failed = self.route
        if self.shapes:
            self._survey()
            with contextlib.suppress(MemoryBudgetError):
                self._choose(failed := self.route, failed.on_gpu)
        elif failed.on_gpu:
            self.route = failed._replace(cache=1)
        return self.route != failed

    def _is_plainly_inside(self) -> bool:
        """Tell whether upstream's own way fits at the worst, and no cap would make it faster."""
        trees, rows = self._trees, self.shapes[0].rows
        building, growing = working_bytes(self.shapes, trees, self.route)
        self.estimate = max(building, growing + trees.model_bytes(2 * trees.leaves(rows), trees.rounds))
        return self.estimate <= self.budget and trees.histograms(rows) <= MIN_USEFUL_CACHE

    def _survey(self) -> None:
        """Count the data's values and bins, unless that is done, and take the first route that fits them."""
        if self.shapes[0].counted:
            return
        size = min(_SURVEY_CHUNK, chunk_bytes_for(self.budget))
        self.shapes = [survey.counted(each, self._trees.max_bin, self._missing, size) for each in self.data.sources]
        HOST.trim()
        budgets, devices = dict.fromkeys([self.budget, self._ceiling]), dict.fromkeys([self.route.on_gpu, False])
        for on_gpu, self.budget in [(on_gpu, budget) for on_gpu in devices for budget in budgets][:-1]:
            with contextlib.suppress(MemoryBudgetError):
                return self._choose(None, on_gpu)
        self.budget = self._ceiling
        self._choose(None, False)

    def _choose(self, failed: Route | None, on_gpu: bool) -> None:
        self.route, self.estimate, self.tree_room = choose(self.shapes, self._trees, self.budget, on_gpu, failed)
