"""Choosing the cheapest route that fits, and the next one after memory has run out."""

import dataclasses
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from safefit._boosting.boosters import IS_XGBOOST_3
from safefit._boosting.footprint import Route, Shape, Trees, working_bytes
from safefit._core.errors import MemoryBudgetError
from safefit._core.memory.sizes import KIB, MIB

# XGBoost holds this many histograms whatever the cap, so no lower one is set unless memory is short.
LEAST_USEFUL_CACHE = 512
# A cached histogram saves a pass over a node's rows. That pays only while nodes have more values than bins.
_CACHED_FOR_A_VALUE_A_BIN = 4
_SMALL_TREE = 128
_LEAST_CHUNK, _AMPLE_CHUNK = 256 * KIB, 64 * MIB


@dataclass(frozen=True)
class Choice:
    """A route, and its expected peak.

    Attributes:
        tree_room: What the budget leaves for the trees, if they could outgrow it.
    """

    route: Route
    estimate: int
    tree_room: int | None = None


def chunk_bytes_for(budget: int) -> int:
    return max(_LEAST_CHUNK, min(_AMPLE_CHUNK, budget // 24))


def choose(shapes: Sequence[Shape], trees: Trees, budget: int, on_gpu: bool, below: Choice | None = None) -> Choice:
    """How large trees grow is not known beforehand, so a fit is refused only if small ones would not fit either.

    Args:
        below: A choice that ran out of memory. The next must take clearly less.
    """
    rows = shapes[0].rows
    most = 2 * trees.leaves(rows)
    largest = trees.model_bytes(most, trees.rounds)
    likely = trees.model_bytes(min(most, max(_SMALL_TREE, rows // 16)), trees.rounds)
    least = trees.model_bytes(min(most, _SMALL_TREE), 1 if trees.may_stop else trees.rounds)
    first_round = trees.model_bytes(most, 1)
    needs = []
    failed = below and max(working_bytes(shapes, trees, below.route))
    for model in (max(likely, first_round), max(least, min(likely, first_round))):
        for route in _routes(shapes, trees, budget, on_gpu):
            building, growing = working_bytes(shapes, trees, route)
            needs.append(estimate := max(building, growing + model))
            if estimate <= budget and (not failed or max(building, growing) <= 0.9 * failed):
                return Choice(route, estimate, budget - growing if growing + largest > budget else None)
    raise MemoryBudgetError(min(needs), budget, _remedy(shapes, trees, budget, least))


def _routes(shapes: Sequence[Shape], trees: Trees, budget: int, on_gpu: bool) -> Iterator[Route]:
    """From the fastest to the leanest. XGBoost cannot page a host's data for a GPU."""
    matrices = ["whole"] if all(shape.whole_bytes is not None for shape in shapes) else []
    chunkable = trees.method == "hist" and shapes[0].chunkable
    matrices += ["chunks"] * chunkable
    ample = chunk_bytes_for(budget)
    caches = list(_caches(shapes[0], trees, on_gpu))
    for cache in caches:
        yield from (Route(matrix, cache, ample, on_gpu) for matrix in matrices)  # type: ignore[arg-type]
    if chunkable:
        small = max(_LEAST_CHUNK, ample // 4)
        yield Route("chunks", caches[-1], small, on_gpu)
        # Each page has its own bookkeeping, so a few large ones may be leaner.
        sizes = (ample, small, 4 * ample) if IS_XGBOOST_3 and not on_gpu else ()
        yield from (Route("pages", cache, size) for size in sizes for cache in caches)


def _caches(train: Shape, trees: Trees, on_gpu: bool) -> Iterator[int | None]:
    if trees.given_cache is not None or trees.method not in ("hist", "approx"):
        yield None
        return
    made = trees.histograms(train.rows)
    useful = max(LEAST_USEFUL_CACHE, _CACHED_FOR_A_VALUE_A_BIN * train.values // max(1, train.bins))
    cache = min(made, 2**12 if on_gpu else min(2**16, 1 << (useful - 1).bit_length()))
    yield None if on_gpu or cache in (made, 2**16) else cache
    while cache > (floor := trees.histograms_at_once(train.rows, on_gpu)):
        yield (cache := max(floor, cache // 2))


def _remedy(shapes: Sequence[Shape], trees: Trees, budget: int, model: int) -> str:
    """Name the change that would save the most."""

    def need(shapes: Sequence[Shape] = shapes, **changes: object) -> int:
        changed = dataclasses.replace(trees, **changes)  # type: ignore[arg-type]
        each = (working_bytes(shapes, changed, route) for route in _routes(shapes, changed, budget, False))
        share = changed.rounds * changed.parallel / max(1, trees.rounds * trees.parallel)
        return min(max(building, growing + int(model * share)) for building, growing in each)

    def replaced(**changes: object) -> list[Shape]:
        return [dataclasses.replace(shapes[0], **changes), *shapes[1:]]  # type: ignore[arg-type]

    train, fewer_bins = shapes[0], max(2, trees.max_bin // 2)
    depth = min(trees.max_depth or 10, 10) - 1
    needs = {
        f"Lower max_depth to {depth} or less": need(max_depth=max(1, depth)),
        f"Lower max_bin to {fewer_bins} or less": need(
            replaced(bins=min(train.bins, fewer_bins * len(train.counts))), max_bin=fewer_bins
        ),
        "Lower n_estimators": need(rounds=trees.rounds // 2, parallel=max(1, trees.parallel // 2)),
        "Use smaller batches": need(replaced(held_bytes=train.held_bytes // 4)),
        "Use fewer rows": need(replaced(rows=train.rows * 3 // 4, counts=train.counts * 3 // 4)),
    }
    if trees.given_cache is not None:
        needs["Lower max_cached_hist_node or leave it unset"] = need(given_cache=None) // 2  # It keeps the model.
    if trees.method in ("approx", "exact"):
        needs["Use tree_method='hist'"] = need(method="hist")
    upgrade = "" if IS_XGBOOST_3 else " With XGBoost 3.0 or later, the data could be paged to disk."
    return f"{min(needs, key=needs.__getitem__)}, or raise memory_limit.{upgrade}"
