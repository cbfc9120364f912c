"""Trying work at small sizes, to learn what it would allocate at large ones."""

import bisect
import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from safefit._core.backoff import is_out_of_memory
from safefit._core.errors import MemoryBudgetError
from safefit._core.memory.host import HOST, HOST_MARGIN, HOST_SLACK
from safefit._core.memory.pool import Pool
from safefit._core.memory.sizes import MIB
from safefit._torch.peaks import CeilingReached, Tracker

Work = Callable[[int], object]

_STEP, _STEEP_STEP = 4, 1.3
_LEAST_GAIN = 1.2  # A smaller step is not worth its trial.
# Faster growth than this power of the size is taken to be exponential.
_STEEPEST_POWER = 2.2
# Work that was stopped half-way has shown only part of its need: it may make several more arrays like its last.
_UNSEEN_SHARE, _UNSEEN_ARRAYS = 2, 10
_LEAST_GUESS = 32 * MIB  # Under a tiny limit it is stopped before it has shown anything.
_EXTRAPOLATION_MARGIN = 1.25
_FAR = 2


class Sized(NamedTuple):
    """A size, and the bytes of the budget that work of that size takes."""

    size: int
    bytes: int


class Probe:
    """Measures work by running it, without ever passing `limit`.

    Sizes start small and grow by steps, and a step is taken only if its extrapolated peak fits. Should the
    extrapolation be wrong, the work is stopped before the operation that would pass the limit. Tensors are counted
    exactly, backward passes included, and those that one trial leaves behind (caches) count in the later ones. Every
    figure that goes in or out is in bytes of the budget: on the host, it has room for the allocator's slack.

    A size may stand for anything: rows, columns, outputs, q or samples. Take several one after another, those that
    cannot be split first (`require`), and then the one that can (`most`).

    Args:
        pool: Where the work's tensors are.
        limit: The bytes that the trials, and the work afterwards, may take.
        held: The bytes of the budget that are taken already. They are included in all figures.
        remedy: What a refusal advises.
    """

    def __init__(self, pool: Pool, limit: int, held: int = 0, remedy: str = "Raise memory_limit.") -> None:
        self._pool, self._limit, self._remedy = pool, limit, remedy
        self._slack = HOST_SLACK if pool is HOST else 1.0
        self._base = held + HOST_MARGIN * (pool is HOST)
        self._tracker = Tracker(limit - self._base, self._slack)

    @property
    def kept(self) -> int:
        """The bytes of the tensors that the trials have left alive, with no slack."""
        return int(self._tracker.live / self._slack)

    def times_that_fit(self, peak: int) -> float:
        """Say how many times the tensors of work with this peak would fit."""
        return (self._limit - self._base) / max(1, peak - self._base)

    def peak(self, work: Callable[[], object]) -> int:
        """Run `work` once, and return its peak. If it has to be stopped, raise MemoryBudgetError."""
        peak, finished = self._run(work)
        if not finished:
            raise self._refusal(peak)
        return self._in_budget(peak)

    def most(self, work: Work, wanted: int, start: int = 1, *, steep: bool = False, ample: int | None = None) -> Sized:
        """Find the largest size up to `wanted` that fits. If `start` does not, raise MemoryBudgetError.

        Args:
            work: Does the work at a size.
            wanted: The largest size that is of use.
            start: The smallest.
            steep: Whether the peak may grow exponentially. Then steps are short, and none is skipped.
            ample: Bytes of tensors beyond which a larger size is of no use, though it would fit.
        """
        ceiling = min(self._tracker.ceiling, math.inf if ample is None else self._slack * ample)
        curve = self._climb(work, wanted, start, steep, ceiling)
        if not curve.sizes:
            raise self._refusal(curve.at(start))
        size = wanted if curve.is_settled else curve.sizes[-1]
        return Sized(size, self._in_budget(curve.at(size)))

    def need(self, work: Work, size: int, start: int = 1, *, steep: bool = False) -> int:
        """Find the peak at `size`. If that is over the limit, it is extrapolated, with a margin."""
        curve = self._climb(work, size, start, steep, self._tracker.ceiling)
        peak = curve.at(size)
        if peak <= self._tracker.ceiling:
            return self._in_budget(peak)
        return self._in_budget(_EXTRAPOLATION_MARGIN * peak)

    def require(self, work: Work, size: int, start: int = 1, *, steep: bool = False) -> int:
        """Find the peak at `size`, and raise MemoryBudgetError if that is over the limit."""
        if (needed := self.need(work, size, start, steep=steep)) > self._limit:
            raise MemoryBudgetError(needed, self._limit, self._remedy)
        return needed

    def _climb(self, work: Work, wanted: int, start: int, steep: bool, ceiling: float) -> "_Curve":
        curve, size = _Curve(), min(start, wanted)
        while True:
            self._tracker.total = 0
            peak, finished = self._run(lambda: work(size), bool(curve.sizes))  # noqa: B023
            curve.add(size, peak, self._tracker.total) if finished else curve.stop_at(size, peak)
            if not curve.sizes:
                return curve
            last = curve.sizes[-1]
            # Not even the sum of all its tensors would come near the ceiling, so no later phase can hide a higher peak.
            curve.is_settled = last >= wanted or (not steep and _FAR * curve.bound_at(wanted) <= ceiling)
            if curve.is_settled:
                return curve
            reach = min(wanted, math.ceil(last * (_STEEP_STEP if steep else _STEP)))
            if len(curve.sizes) == 1 and finished and peak <= ceiling:
                size = max(last + 1, min(reach, 2 * last))  # One point has no slope, so the tracker guards this step.
                continue
            size = curve.largest_under(ceiling, reach)
            if size == last or (size < _LEAST_GAIN * last and size < wanted and not steep):
                return curve

    def _run(self, work: Callable[[], object], can_fall_back: bool = False) -> tuple[float, bool]:
        """Return the peak and True, or a generous guess at it and False."""
        self._tracker.peak = self._tracker.live
        try:
            with self._tracker:
                work()
        except CeilingReached as stop:
            return max(_LEAST_GUESS, _UNSEEN_SHARE * stop.reached + _UNSEEN_ARRAYS * stop.pending), False
        except Exception as error:
            # Less is free than the budget said. If a smaller size has run, the climb can end there.
            if not (can_fall_back and is_out_of_memory(error) and self._pool.is_healthy()):
                raise
            return _UNSEEN_SHARE * self._tracker.ceiling, False
        finally:
            if self._pool is HOST and self._tracker.peak > self._tracker.ceiling / 8:
                HOST.trim()  # The holes that one size leaves do not fit the next.
        return self._tracker.peak, True

    def _in_budget(self, tensors: float) -> int:
        return math.ceil(self._base + tensors)

    def _refusal(self, tensors: float) -> MemoryBudgetError:
        return MemoryBudgetError(self._in_budget(tensors), self._limit, self._remedy)


class _Curve:
    """The peaks of trials at growing sizes, and what they suggest for larger ones."""

    def __init__(self) -> None:
        self.sizes: list[int] = []
        self.is_settled = False
        self._peaks: list[float] = []
        self._totals: list[float] = []
        self._stopped_at, self._guess = math.inf, 0.0

    def add(self, size: int, peak: float, total: float) -> None:
        if self.sizes and (peak < self._peaks[-1] or total < self._totals[-1]):  # The earlier trial filled caches.
            self.sizes, self._peaks, self._totals = [], [], []
        self.sizes.append(size)
        self._peaks.append(peak)
        self._totals.append(total)

    def stop_at(self, size: int, guess: float) -> None:
        self._stopped_at, self._guess = size, guess

    def at(self, size: int) -> float:
        peak = _extrapolated(self.sizes, self._peaks, size) if self.sizes else 0.0
        return max(peak, self._guess * (size / self._stopped_at) ** 2) if size >= self._stopped_at else peak

    def bound_at(self, size: int) -> float:
        if self._stopped_at <= size:
            return math.inf
        if len(self.sizes) < 3:
            return (self._peaks[-1] + self._totals[-1]) * (size / self.sizes[-1]) ** 2
        return self._peaks[-1] + _extrapolated(self.sizes, self._totals, size) - self._totals[-1]

    def largest_under(self, ceiling: float, most: int) -> int:
        """Find the largest size whose peak is under `ceiling`, no more than half-way to one that was stopped."""
        last = self.sizes[-1]
        most = int(min(most, _STEP * last, math.sqrt(last * self._stopped_at)))
        return last + bisect.bisect_right(range(last + 1, most + 1), ceiling, key=self.at)


def _extrapolated(sizes: list[int], values: list[float], size: int) -> float:
    """Continue the last three points as a parabola that does not bend down, or exponentially if they are steeper."""
    if size <= sizes[-1]:
        return values[bisect.bisect_left(sizes, size)]
    if len(sizes) == 1:
        return values[0] * size / sizes[0]
    (before, last), (lower, upper) = sizes[-2:], values[-2:]
    if lower and upper / lower > (last / before) ** _STEEPEST_POWER:
        return upper * math.exp(min(50, math.log(upper / lower) * (size - last) / (last - before)))
    slope, bend = (upper - lower) / (last - before), 0.0
    if len(sizes) > 2:
        bend = max(0.0, (slope - (lower - values[-3]) / (before - sizes[-3])) / (last - sizes[-3]))
    return upper + (size - last) * (slope + bend * (size - before))


class Growth(NamedTuple):
    """Bytes allocated, as a polynomial in the number of rows."""

    constant: float
    linear: float
    quadratic: float

    def at(self, rows: int) -> float:
        return self.constant + rows * (self.linear + rows * self.quadratic)


def growth_of(work: Callable[[int], object], step: int) -> Growth:
    """Run `work` on `step` rows, and on two and three times as many, and add up the tensors that it makes."""
    totals = []
    for rows in (step, 2 * step, 3 * step):
        with _Counter() as counter:
            work(rows)
        totals.append(counter.total)
    first, second, third = totals
    quadratic = max(0.0, (third - 2 * second + first) / (2 * step**2))
    linear = max(0.0, (second - first) / step - 3 * step * quadratic)
    return Growth(max(0.0, first - step * linear - step**2 * quadratic), linear, quadratic)


class _Counter(TorchFunctionMode):
    total = 0

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: tuple[object, ...] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        result = func(*args, **(kwargs or {}))
        if getattr(func, "__name__", "") not in ("__get__", "detach"):
            for made in result if isinstance(result, tuple) else (result,):
                is_new = isinstance(made, Tensor) and made._base is None and not any(made is given for given in args)
                if is_new and made.layout == torch.strided:
                    self.total += made.numel() * made.element_size()
        return result
