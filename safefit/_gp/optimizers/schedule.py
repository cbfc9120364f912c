"""How long each stage of a collapsed fit is worth running. Work is counted, not timed, so that fits repeat exactly."""

import math
from dataclasses import dataclass

# All the stages together may cost as much as this many minibatch steps of upstream's, on 1,024 rows each.
_ALLOWANCE = 140
# The fall in the loss, in nats a row, that is worth the work of one such step.
_WORTHWHILE = 1e-5
_WINDOW = 6
_FEWEST_EVALUATIONS = 4
_GROWTH = 4


@dataclass(frozen=True)
class Work:
    """The cost of evaluations. The constants are nanoseconds on a small CPU, and only their ratios matter."""

    inducing: int
    functions: int
    itemsize: int

    def evaluation(self, rows: int, inducing: int) -> float:
        """Estimate the cost of one evaluation of the bound, in minibatch steps."""
        m = self.inducing
        step = 1e7 + self.functions * (1024 * m * (m * self.itemsize / 56 + 40) + m**3 / 8)
        m = inducing
        return (4e6 * (1 + math.ceil(rows / 4096)) + self.functions * (rows * m * (m / 14 + 15) + m**3 / 4)) / step


def stage_sizes(inducing: int, sample: int, total: int) -> list[int]:
    """List the rows of each stage: ever more, up to the whole sample and then all the data."""
    sizes, size = [], min(8192, max(2048, 12 * inducing))
    while 2 * size <= sample:
        sizes.append(size)
        size *= _GROWTH
    return sorted({*sizes, sample, total})


class Schedule:
    """Shares the allowance among the stages, and ends each one when it stops paying."""

    def __init__(self) -> None:
        self.left: float = _ALLOWANCE
        self._cost = self._floor = 0.0
        self._losses: list[float] = []

    def begin(self, cost: float, stages_left: int, likely_gain: float) -> bool:
        """Start a stage whose evaluations each have this `cost`, or say that it is not worth starting."""
        self._cost, self._losses = cost, []
        least = _FEWEST_EVALUATIONS * cost
        self._floor = self.left - max(least, self.left / stages_left)
        return likely_gain > _WORTHWHILE * least and least <= max(self.left, _ALLOWANCE / 2)

    def record(self, loss: float) -> None:
        self.left -= self._cost
        self._losses.append(min([loss, *self._losses[-1:]]))

    def is_over(self) -> bool:
        recent = self._losses[-_WINDOW - 1 :]
        stalled = len(recent) > _WINDOW and recent[0] - recent[-1] < _WORTHWHILE * _WINDOW * self._cost
        return stalled or self.left <= self._floor
