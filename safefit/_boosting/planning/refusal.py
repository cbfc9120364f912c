"""The error for a fit that does not fit. Each of its remedies is checked against the largest trees that could grow."""

import bisect
import math
from collections.abc import Callable, Iterator, Sequence

from safefit._boosting.planning.footprint import Footprint, Shape
from safefit._boosting.planning.routes import Budget, least_bytes, routes_of
from safefit._core.errors import MemoryBudgetError
from safefit._core.memory.sizes import GIB, MIB, Limit, format_bytes

_DEEPEST = 24
_KEPT_VARIES_BY = 4 * MIB


def refusal(fit: Footprint, budget: Budget) -> MemoryBudgetError:
    """Make the error. Its `needed` is a limit inside which the fit is sure to finish."""
    needed = _rounded_up(1.06 * budget.host)  # So that the two figures read differently.
    while (need := _most_bytes(_read_in(fit, needed), budget._replace(host=needed))) > needed:  # Chunks grow with it.
        needed = _rounded_up(need)
    more = f"raise memory_limit to {format_bytes(needed).replace('.0 ', ' ')}"
    if needed > budget.host_free:
        more = f"run it where {format_bytes(_rounded_up(needed / Limit().share))} is free"
    remedy = ", or ".join([*_changes(_read_in(fit, budget.host), budget), more])
    least = min(least_bytes(fit, route) for route in routes_of(fit, budget))
    doubt = (
        f" That is for the largest trees, and the smallest take {format_bytes(least)}." if needed > 2 * least else ""
    )
    return MemoryBudgetError(needed, budget.host, f"{remedy[0].upper()}{remedy[1:]}.{doubt}")


def _rounded_up(size: float) -> int:
    """Round up to what is printed, so that the printed figure does as well."""
    step = MIB if size <= GIB else GIB / 10 if size <= 2**10 * GIB else 2**10 * GIB / 10
    return int(math.ceil(size / step) * step)


def _read_in(fit: Footprint, budget: int) -> Footprint:
    """Bound the fit for a second try, in which its files are read anew. What a reader keeps varies a little."""

    def bounded(shape: Shape) -> Shape:
        if shape.most_held is None:
            return shape
        more = max(0, shape.most_held(budget) - shape.held_bytes)
        return shape._replace(
            held_bytes=shape.held_bytes + more,
            whole_bytes=shape.whole_bytes and shape.whole_bytes + more,
            kept_bytes=shape.kept_bytes + _KEPT_VARIES_BY,
        )

    return Footprint([*map(bounded, fit.shapes)], fit.trees)


def _most_bytes(fit: Footprint, budget: Budget) -> int:
    return min(fit.peak(route, fit.largest_model()) for route in routes_of(fit, budget))


def _changes(fit: Footprint, budget: Budget) -> Iterator[str]:
    """Yield the changes that would each be enough. Those that leave the model as it is come first, and alone."""
    trees, train = fit.trees, fit.train

    def is_enough(shapes: Sequence[Shape] = fit.shapes, **changed: object) -> bool:
        other = Footprint(shapes, trees._replace(**changed))  # type: ignore[arg-type]
        return _most_bytes(other, budget) <= budget.host

    def highest(least: int, most: int, works: Callable[[int], bool]) -> int | None:
        count = bisect.bisect(range(least, most), False, key=lambda value: not works(value))
        return least + count - 1 if count else None

    if trees.given_cache is not None and is_enough(given_cache=None):
        yield "leave max_cached_hist_node unset"
        return
    if train.in_batches and is_enough([each._replace(held_bytes=each.held_bytes // 8) for each in fit.shapes]):
        yield "pass batches of an eighth of the size"
        return
    lowered = {}
    if trees.per_round:
        depth = trees.max_depth or _DEEPEST
        lowered["max_depth"] = highest(1, min(depth, _DEEPEST), lambda value: is_enough(max_depth=value))
        field = "parallel" if trees.rounds == 1 else "rounds"
        lowered[trees.count_name] = highest(1, getattr(trees, field), lambda value: is_enough(**{field: value}))  # type: ignore[arg-type]
    if trees.has_histograms and train.form != "quantised":
        power = highest(
            3,
            (trees.max_bin - 1).bit_length(),
            lambda power: is_enough([each.with_max_bin(2**power) for each in fit.shapes], max_bin=2**power),
        )
        lowered["max_bin"] = power and 2**power
    changes = [f"lower {name} to {value}" for name, value in lowered.items() if value]
    if trees.method in ("approx", "exact") and is_enough(method="hist"):
        changes.append("set tree_method to 'hist'")
    if trees.boosters > 1 and is_enough(boosters=1):
        changes.append("do without early stopping, callbacks and sampling, so that one fold is held at a time")
    if not changes and (tenths := highest(1, 10, lambda n: is_enough([each.share(n / 10) for each in fit.shapes]))):
        changes.append(f"use {10 * tenths}% of the rows")
    yield from changes
