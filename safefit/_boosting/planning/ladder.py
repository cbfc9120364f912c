"""The plan of a fit in this process: it looks at the data no more closely than the budget calls for."""

import contextlib
from collections.abc import Sequence

from safefit._boosting.cards import find_card
from safefit._boosting.data.datasets import Datasets, moved_to_host
from safefit._boosting.planning import survey
from safefit._boosting.planning.footprint import Footprint, Route, Shape
from safefit._boosting.planning.gpu_footprint import gpu_bytes
from safefit._boosting.planning.refusal import refusal
from safefit._boosting.planning.room import GUARDED, Room
from safefit._boosting.planning.routes import MIN_USEFUL_CACHE, Budget, choose, chunk_bytes_for
from safefit._boosting.planning.trees import TreeParams
from safefit._boosting.upstream import IS_XGBOOST_3, Keywords, XGBModel, device_parameter
from safefit._core.errors import MemoryBudgetError
from safefit._core.memory.host import HOST
from safefit._core.memory.reclaim import reclaim_everything
from safefit._core.memory.siblings import fair_share
from safefit._core.memory.sizes import MIB, Limit
from safefit._core.reporting.plan import Plan
from safefit._tables.arrays import on_host

_QUANTISED_ON_THE_HOST = (
    "The GPU did not have memory enough to quantise the data, so that was done on the host. The trees may differ a "
    "little."
)
_LEFT_THE_GPU = (
    "The fit did not have memory enough on the GPU, so it was done on the CPU. The trees may differ a little."
)
_SURVEY_CHUNK = 8 * MIB
_STRATEGIES = {"whole": "in memory", "chunks": "in memory, built from chunks", "pages": "paged to disk"}


class Ladder:
    """The routes of one fit, from the fastest to the leanest, and the one that it stands on.

    Below those of a GPU come the same with the data quantised on the host, and then those of the CPU.

    Attributes:
        route: The current one. `estimate` is its expected peak on the device that computes.
        room: What it leaves for the trees, if the largest would not fit.
        card: The GPU that it is for, or None for the CPU.
        why_no_card: Why XGBoost will train on the CPU although a GPU was asked for.
        shapes: Of each of the data sets. Empty if XGBoost has to read them by itself, with memory that is not known.
        fallbacks: The warning that is due, if the route may change the trees.
    """

    route: Route
    budget: Budget
    room: Room | None

    def __init__(self, estimator: XGBModel, arguments: Keywords, limit: Limit) -> None:
        self._estimator, self._arguments, self._limit = estimator, arguments, limit
        self.card, self.why_no_card = find_card(device_parameter(estimator))
        self.fallbacks: tuple[str, ...] = ()
        self._start(self._read())

    @property
    def left_the_gpu(self) -> bool:
        return _LEFT_THE_GPU in self.fallbacks

    @property
    def strategy(self) -> str:
        capped = f", {self.route.cache:,} cached histograms" if self.route.cache else ""
        return f"XGBoost, {_STRATEGIES[self.route.matrix]}{capped}, on {'the GPU' if self.card else 'the CPU'}"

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
            details += GUARDED * bool(self.room)
        details += f"; on the CPU because {self.why_no_card}" if self.why_no_card else ""
        pool, limit = self.card or HOST, self.budget.host if self.budget.card is None else self.budget.card
        return Plan(self.strategy, details, pool.name, self.estimate, limit, self.fallbacks)

    def descend(self) -> bool:
        """Move on from a route that ran out of memory, and say whether there is anything left to try."""
        if self.card:
            before = self.budget.card_free
            self._measure()
            self.budget = self._ceiling  # The shares of other workers are no reason to leave the GPU.
            if self.budget.card_free > 1.1 * before:  # Idle caches have been given back, so it may do now.
                return True
        failed = self.route
        if self.shapes:
            self._survey()
            with contextlib.suppress(MemoryBudgetError):
                self._choose(failed := self.route)
        elif self.card and IS_XGBOOST_3:
            self.route = failed._replace(cache=1)
        return self.route != failed or self._retreat()

    def move_to(self, route: Route) -> None:
        """Take a route that has more room for the trees."""
        assert self.room is not None
        self.route, self.room = route, Room.if_short(self.room.fit, self.budget, route)

    def _start(self, data: Datasets) -> None:
        """Stand on the first route that fits, for this data and on the current device."""
        self.data, self._is_surveyed = data, False
        self.shapes: list[Shape] = []
        self._measure()
        route = Route("chunks" if data.streamed else "whole", None, chunk_bytes_for(self.budget.host), bool(self.card))
        self.route, self.estimate, self.room = route, 0, None
        # On a GPU the shape of a table says enough, whoever reads it.
        if not (data.sources or (self.card and all(len(getattr(X, "shape", ())) == 2 for X, _ in data.pairs))):
            return
        try:
            self._trees = self._tree_params()
        except (TypeError, ValueError, OSError):  # A parameter is malformed, and XGBoost's own error names it.
            if data.streamed:
                raise
            return
        if data.streamed and self._trees.method != "hist":
            raise ValueError("Batches can be trained on only with tree_method='hist' and a tree booster.")
        self.shapes = self._bounded_shapes()
        if self._is_plainly_inside():
            return
        if self.card:
            reclaim_everything([self.card])  # Memory that torch or CuPy holds idle is no reason to take a slower route.
            self._measure()
        self._survey()

    def _read(self) -> Datasets:
        return Datasets(self._estimator, self._arguments, None if self.card else self._limit)

    def _tree_params(self) -> TreeParams:
        data, base = self.data, self._arguments.get("xgb_model")
        return survey.tree_params(self._estimator, on_host(data.pairs[0][1]), data.targets, data.weighted, base)

    def _bounded_shapes(self) -> list[Shape]:
        shapes = [survey.worst_case(source, self._trees.max_bin) for source in self.data.sources]
        return shapes or [survey.unread(X, self._trees.max_bin) for X, _ in self.data.pairs]

    def _counted_shapes(self, chunk_bytes: int) -> list[Shape]:
        settings = self._trees.max_bin, self._estimator.missing, chunk_bytes, self._feature_types
        return [survey.counted(source, *settings) for source in self.data.sources] or self.shapes

    @property
    def _feature_types(self) -> list[str]:
        return list(types) if isinstance(types := self._estimator.feature_types, Sequence) else []

    def _measure(self) -> None:
        """Set the budget from what is free. `memory_limit` is for the device that computes."""
        host_limit, host_free = Limit(given=False) if self.card else self._limit, HOST.free()
        free = self.card.free() if self.card else 0
        on_card = self._limit.resolve(free) if self.card else None
        self._ceiling = Budget(host_limit.resolve(host_free), on_card, free, 0 if self.card else host_free)
        self.budget = self._ceiling
        if not host_limit.given:
            self.budget = self.budget._replace(host=host_limit.resolve(fair_share(host_free)))
        if self.card and not self._limit.given:
            self.budget = self.budget._replace(card=self._limit.resolve(self.card.fair_share(free)))

    def _is_plainly_inside(self) -> bool:
        """Tell whether upstream's own way fits at the worst, and no cap would make it faster."""
        trees, rows, budget = self._trees, self.shapes[0].rows, self.budget
        if "c" in self._feature_types:  # Only the codes tell how many categories there are.
            return False
        fit = Footprint(self.shapes, trees)
        self.estimate = host = fit.peak(self.route, fit.largest_model())
        if budget.card is None:
            return host <= budget.host and trees.histograms(rows) <= MIN_USEFUL_CACHE
        self.estimate = gpu_bytes(self.shapes, trees, None, budget.card_free)
        return host <= budget.host and self.estimate <= budget.card

    def _survey(self) -> None:
        """Count the data's values and bins, unless that is done, and take the first route that fits them."""
        if self._is_surveyed:
            return
        self._is_surveyed = True
        # Where even that would pass the limit, the bounds have to do.
        survey_bytes = max(shape.held_bytes + survey.bytes_by_columns(shape) for shape in self.shapes)
        try:
            if survey_bytes < self._ceiling.host:
                self.shapes = self._counted_shapes(min(_SURVEY_CHUNK, chunk_bytes_for(self.budget.host)))
        except (TypeError, ValueError) as error:
            if self.data.streamed:
                raise
            raise ValueError(
                f"X must hold only numbers, and categories with enable_categorical=True: {error}"
            ) from None
        HOST.trim()
        # The other workers may never need their shares, so those are no reason to refuse.
        for budget in dict.fromkeys([self.budget, self._ceiling]):
            self.budget = budget
            try:
                return self._choose(None)
            except MemoryBudgetError:
                if budget == self._ceiling and not self.card:
                    raise
        self._retreat()

    def _choose(self, failed: Route | None) -> None:
        fit = Footprint(self.shapes, self._trees)
        if (choice := choose(fit, self.budget, failed)) is None:
            raise refusal(fit, self.budget)
        self.route, self.estimate = choice
        if Room.if_short(fit, self.budget, self.route):  # The shares of other workers are no reason to stop early.
            self.budget = self.budget._replace(host=self._ceiling.host)
        self.room = Room.if_short(fit, self.budget, self.route)

    def _retreat(self) -> bool:
        """Take the data off the GPU, or else the training, and say whether either was there."""
        if not self.card:
            return False
        if self.data.device_bytes and not self.fallbacks:
            if self.data.device_bytes > (allowed := self._ceiling.host):
                remedy = (
                    "The GPU is too small for this fit, and the host for its data. Use fewer rows, or pass batches."
                )
                raise MemoryBudgetError(self.data.device_bytes, allowed, remedy)
            self.fallbacks, data = (_QUANTISED_ON_THE_HOST,), Datasets(self._estimator, moved_to_host(self._arguments))
        else:
            self.fallbacks, self.card, data = (_LEFT_THE_GPU,), None, self.data
        self._start(data)
        return True
