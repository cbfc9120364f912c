"""Choosing the cheapest route that fits, and the next one after memory has run out."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from safefit._boosting.planning.footprint import Route, Shape, TreeParams, working_bytes
from safefit._boosting.planning.gpu_footprint import gpu_bytes, gpu_caches
from safefit._boosting.upstream import IS_XGBOOST_3
from safefit._core.errors import MemoryBudgetError
from safefit._core.memory.sizes import KIB, MIB

# XGBoost holds this many histograms whatever the cap, so no lower one is set unless memory is short.
MIN_USEFUL_CACHE = 512
# A cached histogram saves a pass over a node's rows. That pays only while nodes have more values than bins.
_CACHED_PER_VALUE_PER_BIN = 4
_SMALL_TREE = 128
_MIN_CHUNK, _AMPLE_CHUNK = 256 * KIB, 64 * MIB


class Budget(NamedTuple):
    """The bytes that a fit may take on the host and, if it trains on one, on a GPU, where `card_free` are free."""

    host: int
    card: int | None = None
    card_free: int = 0


class Choice(NamedTuple):
    """A route, and its expected peak on the device that computes.

    Attributes:
        tree_room: What the host's budget leaves for the trees, if they could outgrow it.
    """

    route: Route
    estimate: int
    tree_room: int | None = None


def chunk_bytes_for(budget: int) -> int:
    return max(_MIN_CHUNK, min(_AMPLE_CHUNK, budget // 24))


def choose(shapes: Sequence[Shape], trees: TreeParams, budget: Budget, below: Route | None = None) -> Choice:
    """Take the fastest route that fits.

    How large trees grow is not known beforehand, so a fit is refused only if small ones would not fit either.

    Args:
        below: A route that ran out of memory. The next must take clearly less.
    """
    rows = shapes[0].rows
    most = 2 * trees.leaves(rows)
    largest = trees.model_bytes(most, trees.rounds)
    likely = trees.model_bytes(min(most, max(_SMALL_TREE, rows // 16)), trees.rounds)
    least = trees.model_bytes(min(most, _SMALL_TREE), 1 if trees.may_stop else trees.rounds)
    first_round = trees.model_bytes(most, 1)
    needs = []
    routes, on_card = list(_routes(shapes, trees, budget.host, budget.card is not None)), {}
    if budget.card is not None:
        on_card = {route: gpu_bytes(shapes, trees, route.cache, budget.card_free) for route in routes}
        allowed = (
            min(budget.card, 0.9 * gpu_bytes(shapes, trees, below.cache, budget.card_free)) if below else budget.card
        )
        if not (routes := [route for route in routes if on_card[route] <= allowed]):
            remedy = "The GPU's memory is meant. Lower max_depth or max_bin, or raise memory_limit."
            raise MemoryBudgetError(min(on_card.values()), budget.card, remedy)
    failed = below and not below.on_gpu and max(working_bytes(shapes, trees, below))
    for model in (max(likely, first_round), max(least, min(likely, first_round))):
        for route in routes:
            building, growing = working_bytes(shapes, trees, route)
            needs.append(estimate := max(building, growing + model))
            if estimate <= budget.host and (not failed or max(building, growing) <= 0.9 * failed):
                room = budget.host - growing if growing + largest > budget.host else None
                return Choice(route, on_card.get(route, estimate), room)
    raise MemoryBudgetError(min(needs), budget.host, _remedy(shapes, trees, budget.host, least))


def _routes(shapes: Sequence[Shape], trees: TreeParams, budget: int, on_gpu: bool) -> Iterator[Route]:
    """Yield the routes, from the fastest to the leanest. XGBoost cannot page a host's data for a GPU."""
    matrices = ["whole"] if all(shape.whole_bytes is not None for shape in shapes) else []
    chunkable = trees.method == "hist" and shapes[0].chunkable
    matrices += ["chunks"] * chunkable
    ample = chunk_bytes_for(budget)
    caches = list((gpu_caches if on_gpu else _caches)(shapes[0], trees))
    for cache in caches:
        yield from (Route(matrix, cache, ample, on_gpu) for matrix in matrices)
    if chunkable:
        small = max(_MIN_CHUNK, ample // 4)
        # On a GPU the cap saves none of the host's memory, so small chunks may do without one.
        yield from (Route("chunks", cache, small, on_gpu) for cache in (caches if on_gpu else caches[-1:]))
        # Each page has its own bookkeeping, so a few large ones may be leaner.
        sizes = (ample, small, 4 * ample) if IS_XGBOOST_3 and not on_gpu else ()
        yield from (Route("pages", cache, size) for size in sizes for cache in caches)


def _caches(train: Shape, trees: TreeParams) -> Iterator[int | None]:
    if trees.given_cache is not None or trees.method not in ("hist", "approx"):
        yield None
        return
    made = trees.histograms(train.rows)
    useful = max(MIN_USEFUL_CACHE, _CACHED_PER_VALUE_PER_BIN * train.values // max(1, train.bins))
    cache = min(made, 2**16, 1 << (useful - 1).bit_length())
    yield None if cache in (made, 2**16) else cache
    while cache > (floor := trees.histograms_at_once(train.rows)):
        yield (cache := max(floor, cache // 2))


def _remedy(shapes: Sequence[Shape], trees: TreeParams, budget: int, model: int) -> str:
    """Name the change that would save the most."""

    def need(changed: TreeParams = trees, train: Shape = shapes[0]) -> int:
        sets = [train, *shapes[1:]]
        each = (working_bytes(sets, changed, route) for route in _routes(sets, changed, budget, False))
        share = changed.rounds * changed.parallel / max(1, trees.rounds * trees.parallel)
        return min(max(building, growing + int(model * share)) for building, growing in each)

    train, fewer_bins = shapes[0], max(2, trees.max_bin // 2)
    depth = min(trees.max_depth or 10, 10) - 1
    needs = {
        f"Lower max_depth to {depth} or less": need(trees._replace(max_depth=max(1, depth))),
        f"Lower max_bin to {fewer_bins} or less": need(
            trees._replace(max_bin=fewer_bins), train._replace(bins=min(train.bins, fewer_bins * train.columns))
        ),
        "Lower n_estimators": need(trees._replace(rounds=trees.rounds // 2, parallel=max(1, trees.parallel // 2))),
        "Use smaller batches": need(train=train._replace(held_bytes=train.held_bytes // 4)),
        "Use fewer rows": need(train=train._replace(rows=train.rows * 3 // 4, counts=train.counts * 3 // 4)),
    }
    if trees.given_cache is not None:
        # This one is favoured, because it leaves the model as it is.
        needs["Lower max_cached_hist_node or leave it unset"] = need(trees._replace(given_cache=None)) // 2
    if trees.method in ("approx", "exact"):
        needs["Use tree_method='hist'"] = need(trees._replace(method="hist"))
    upgrade = "" if IS_XGBOOST_3 else " With XGBoost 3.0 or later, the data could be paged to disk."
    return f"{min(needs, key=needs.__getitem__)}, or raise memory_limit.{upgrade}"
