"""What a budget leaves for the parts of a fit that depend on how large its trees grow."""

import bisect

from safefit._boosting.planning.footprint import Footprint, Route
from safefit._boosting.planning.refusal import refusal
from safefit._boosting.planning.routes import Budget, routes_of
from safefit._boosting.planning.trees import Bytes
from safefit._core.checkpoint.file import Saved
from safefit._core.errors import MemoryBudgetError

GUARDED = "; the largest trees would not fit, so they grow under a guard"


class Room:
    """The arithmetic of the guard on a fit whose largest trees would not fit.

    Attributes:
        size: The bytes for histograms and trees.
        most_leaves: That the parameters and the rows allow a tree.
        levels: Of the categorical column that has the most.
    """

    def __init__(self, fit: Footprint, budget: Budget, route: Route) -> None:
        self.fit, self.budget, self.route = fit, budget, route
        self.size = budget.host - fit.growing(route)
        self.most_leaves = fit.trees.leaves(fit.train.rows)
        self.levels = max(fit.train.levels.values(), default=0)

    @staticmethod
    def if_short(fit: Footprint, budget: Budget, route: Route) -> "Room | None":
        return Room(fit, budget, route) if fit.peak(route, fit.largest_model()) > budget.host else None

    def taken_at_first(self, saved: Saved | None) -> Bytes:
        """Size the trees that an attempt starts with: those of a checkpoint, or else of the fit's `xgb_model`."""
        return self.fit.trees.measured(saved.payload, self.levels)[0] if saved else self.fit.trees.base

    def histograms(self, leaves: int) -> int:
        """Size those of a round that is allowed this many leaves."""
        return self.fit.histograms(self.route, leaves if leaves < self.most_leaves else None)

    def leaves_allowed(self, taken: Bytes, histograms: int) -> int:
        """Count the leaves that each tree of the next round may have, beside these trees and histograms."""
        trees = self.fit.trees

        def is_too_many(leaves: int) -> bool:
            grown = trees.round_of(leaves, self.levels)
            own = grown.total if trees.vector_leaves else grown.resident
            return max(histograms, self.histograms(leaves)) + taken.resident + own > self.size

        allowed = bisect.bisect(range(1, self.most_leaves + 1), False, key=is_too_many)
        return allowed if trees.has_histograms or allowed in (0, self.most_leaves) else 1 << allowed.bit_length() - 1

    def roomier(self, leaves: int, model: int) -> Route | None:
        """Find the leanest route, if that is another, and has room for trees of this many leaves and these bytes."""
        fit, host = self.fit, self.budget.host
        routes = [each for each in routes_of(fit, self.budget) if fit.building(each) <= host]
        leanest = min(routes, key=lambda each: fit.growing(each) + fit.histograms(each), default=self.route)
        other = Room(fit, self.budget, leanest)
        gain = other.size - other.histograms(leaves) - (self.size - self.histograms(leaves))
        return leanest if gain > 0 and other.histograms(leaves) + model <= other.size else None

    def refusal(self) -> MemoryBudgetError:
        return refusal(self.fit, self.budget)
