"""Choosing the cheapest route that fits, and the next one after memory has run out."""

import sys
from collections.abc import Iterator
from typing import NamedTuple

from safefit._boosting.planning.footprint import DEFAULT_CACHE, Footprint, Route, Shape
from safefit._boosting.planning.gpu_footprint import gpu_bytes, gpu_caches
from safefit._boosting.planning.trees import TreeParams
from safefit._boosting.upstream import IS_XGBOOST_3
from safefit._core.errors import MemoryBudgetError
from safefit._core.memory.sizes import KIB, MIB

# XGBoost holds this many histograms whatever the cap, so no lower one is set unless memory is short.
MIN_USEFUL_CACHE = 512
# A cached histogram saves a pass over a node's rows. That pays only while nodes have more values than bins.
_CACHED_PER_VALUE_PER_BIN = 4
_LIKELY_LEAVES, _LIKELY_LEAF_ROWS = 64, 32
# Paging is slow, so the data stays in memory if it leaves this share of the budget for trees of unknown size.
_SHARE_FOR_TREES = 1 / 3
_MIN_CHUNK, _AMPLE_CHUNK = 256 * KIB, 64 * MIB


class Budget(NamedTuple):
    """The bytes that a fit may take on the host and, if it trains on one, on a GPU, and what is free on each.

    Attributes:
        host_free: 0 where `memory_limit` is for the GPU, and cannot raise the host's budget.
    """

    host: int
    card: int | None = None
    card_free: int = 0
    host_free: int = sys.maxsize


class Choice(NamedTuple):
    """A route, and its expected peak on the device that computes."""

    route: Route
    estimate: int


def chunk_bytes_for(budget: int) -> int:
    return max(_MIN_CHUNK, min(_AMPLE_CHUNK, budget // 24))


def choose(fit: Footprint, budget: Budget, below: Route | None = None, retries: bool = True) -> Choice | None:
    """Take the fastest route that fits, or none if even the smallest trees would not fit on the host.

    How large trees grow is not known beforehand. A route that has no room for the largest is taken under a guard.

    Args:
        below: A route that ran out of memory. The next must take clearly less.
        retries: Whether the fit could start again on a leaner route.

    Raises:
        MemoryBudgetError: If no route fits on the GPU.
    """
    routes, on_card = _on_card(fit, budget, below)
    most = 0.9 * fit.peak(below) if below and not below.on_gpu else sys.maxsize
    routes = [each for each in routes if fit.building(each) <= budget.host and fit.peak(each) <= most]
    trees, leaves = fit.trees, fit.trees.leaves(fit.train.rows)
    usual = trees.round_of(min(leaves, max(_LIKELY_LEAVES, fit.train.rows // _LIKELY_LEAF_ROWS)))
    likely = trees.base.total + max(trees.rounds * usual.total, trees.round_of(leaves).total)

    def holds(route: Route, model: int = likely) -> bool:
        return fit.peak(route, model) <= budget.host

    def leaves_room(route: Route) -> bool:
        spare = budget.host - fit.growing(route)
        is_lean = route.cache == routes[-1].cache or 2 * fit.histograms(route) <= spare
        return is_lean and spare >= _SHARE_FOR_TREES * budget.host and least_bytes(fit, route) <= budget.host

    in_memory = [each for each in routes if each.matrix != "pages"]
    leanest = sorted(routes, key=lambda each: fit.growing(each) + fit.histograms(each))[:1]
    candidates = [
        *(each for each in in_memory if not retries and holds(each, fit.largest_model())),
        *filter(holds, in_memory),
        *filter(leaves_room, in_memory if retries else ()),
        *filter(holds, routes),
        *(each for each in leanest if least_bytes(fit, each) <= budget.host),
        *(each for each in sorted(routes, key=fit.growing) if least_bytes(fit, each) <= budget.host),
    ]
    if not candidates:
        return None
    return Choice(candidates[0], on_card.get(candidates[0], min(budget.host, fit.peak(candidates[0], likely))))


def least_bytes(fit: Footprint, route: Route) -> int:
    """Estimate the peak with the smallest trees that a guard could hold the fit to."""
    trees = fit.trees
    leaves = min(4, trees.leaves(fit.train.rows))
    stumps = trees.round_of(2).total * (1 if trees.may_stop else trees.rounds)
    model = trees.base.total + max(stumps, trees.round_of(leaves).resident)
    return max(fit.building(route), fit.growing(route) + fit.histograms(route, leaves) + model)


def routes_of(fit: Footprint, budget: Budget) -> list[Route]:
    """List the routes, from the fastest to the leanest, that fit on the GPU if there is one."""
    return _on_card(fit, budget, None)[0]


def _on_card(fit: Footprint, budget: Budget, below: Route | None) -> tuple[list[Route], dict[Route, int]]:
    routes = list(_routes(fit, budget.host, budget.card is not None))
    if budget.card is None:
        return routes, {}
    on_card = {route: gpu_bytes(fit.shapes, fit.trees, route.cache, budget.card_free) for route in routes}
    failed = gpu_bytes(fit.shapes, fit.trees, below.cache, budget.card_free) if below else sys.maxsize
    if not (routes := [route for route in routes if on_card[route] <= min(budget.card, 0.9 * failed)]):
        remedy = "The GPU's memory is meant. Lower max_depth or max_bin, or raise memory_limit."
        raise MemoryBudgetError(min(on_card.values()), budget.card, remedy)
    return routes, on_card


def _routes(fit: Footprint, budget: int, on_gpu: bool) -> Iterator[Route]:
    """Yield the routes, from the fastest to the leanest. XGBoost cannot page a host's data for a GPU."""
    matrices = ["whole"] if all(shape.whole_bytes is not None for shape in fit.shapes) else []
    chunkable = fit.trees.method == "hist" and fit.train.chunkable
    matrices += ["chunks"] * chunkable
    ample = chunk_bytes_for(budget)
    small = max(_MIN_CHUNK, ample // 4)
    caches = list((gpu_caches if on_gpu else _caches)(fit.train, fit.trees))
    for cache in caches:
        yield from (Route(matrix, cache, ample, on_gpu) for matrix in matrices)
        yield from [Route("chunks", cache, small, on_gpu)] * chunkable
    # Each page has its own bookkeeping, so a few large ones may be leaner.
    sizes = (ample, small, 4 * ample) if chunkable and IS_XGBOOST_3 and not on_gpu else ()
    yield from (Route("pages", cache, size) for size in sizes for cache in caches)


def _caches(train: Shape, trees: TreeParams) -> Iterator[int | None]:
    if trees.given_cache is not None or not trees.has_histograms:
        yield None
        return
    made = trees.histograms(train.rows)
    useful = max(MIN_USEFUL_CACHE, _CACHED_PER_VALUE_PER_BIN * train.values // max(1, train.bins))
    cache = min(made, DEFAULT_CACHE, 1 << (useful - 1).bit_length())
    yield None if cache in (made, DEFAULT_CACHE) else cache
    while cache > (floor := trees.histograms_at_once(train.rows)):
        yield (cache := max(floor, cache // 2))
