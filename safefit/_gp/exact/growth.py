"""How the memory of a piece of work grows with its rows, from three runs on very few."""

from collections.abc import Callable, Sequence
from typing import Any

from torch._ops import OpOverload

from safefit._torch.peaks import Tracker
from safefit._torch.probing import Growth

Work = Callable[[int], object]


class GrowthTracker(Tracker):
    """Runs work on one, two and three steps of rows. It must be on while it does."""

    def __init__(self, step: int, ceiling: float) -> None:
        super().__init__(ceiling)
        self._step = step
        self._trace: list[int] | None = None

    def intercept(self, func: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> object:
        if self._trace is None:
            return super().intercept(func, args, kwargs)
        self.peak = 0
        result = super().intercept(func, args, kwargs)
        self._trace.append(self.peak)
        return result

    def in_all(self, work: Work) -> Growth:
        """Add up all the tensors that it makes."""
        return self._parabola([self._run(work, times)[0] for times in (1, 2, 3)])

    def at_once(self, work: Work) -> Growth:
        """Bound the tensors that it holds at once.

        The peak at a few rows may be at another operation than that at many. So each operation gets a parabola of
        its own, and the bound has the largest coefficients of any. It is `in_all` if the runs differ in their steps.
        """
        totals, traces = zip(*(self._run(work, times) for times in (1, 2, 3)), strict=True)
        in_all = self._parabola(totals)
        if len({len(trace) for trace in traces}) > 1:
            return in_all
        each = [self._parabola(held) for held in zip(*traces, strict=True)]
        return Growth(*(max(coefficients) for coefficients in zip(*each, strict=True))) if each else in_all

    def _run(self, work: Work, times: int) -> tuple[int, list[int]]:
        trace: list[int] = []
        self.total, self._trace, before = 0, trace, self.live
        try:
            work(times * self._step)
        finally:
            self._trace = None
        return self.total, [held - before for held in trace]

    def _parabola(self, values: Sequence[int]) -> Growth:
        (first, second, third), step = values, self._step
        quadratic = max(0.0, (third - 2 * second + first) / (2 * step**2))
        linear = max(0.0, (second - first) / step - 3 * step * quadratic)
        return Growth(max(0.0, first - step * linear - step**2 * quadratic), linear, quadratic)
