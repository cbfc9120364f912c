"""Further starts, for likelihoods that may have several optima.

Most of those differ in how much of the targets is put down to noise, and in which columns matter.
"""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from safefit._gp.optimizers.newton.space import Chart
from safefit._gp.optimizers.newton.trust_region import TOLERANCE, Array, Surface, TrustRegion

# A prior with this curvature holds a lengthscale to within a factor of e, which leaves one optimum.
_FIRM = 1.0
# With this many rows for each coordinate, the data leave one too.
_AMPLE_ROWS = 30
_PLAIN = frozenset({"raw_lengthscale", "raw_outputscale", "raw_noise", "raw_constant", "weights", "bias"})
_RUGGED = ("period", "concentration", "mixture")
_SEASONAL = ("raw_period_length", "raw_mixture_means")
_RANDOM_STARTS = 3
_LESS_NOISE, _COLLAPSE = 0.3, 3.0  # Falls of the noise's logarithm.
_SIGNIFICANT_NATS = 2.0

CLEARLY_BETTER = 1e-5
_ROUGH_TOLERANCE, _SAME_OPTIMUM = 3e-4, 0.6


class Clues(NamedTuple):
    """What the data of one model say about the size of its values.

    Attributes:
        residual: The targets, minus the mean or not.
        lengthscales, periods: The coordinates of each such parameter, with the features that it applies to.
    """

    residual: Array
    lengthscales: list[tuple[slice, Array]]
    periods: list[tuple[slice, Array]]


class Challenger(TrustRegion):
    """A descent that is only rough until it beats the `leader`, and ends as soon as it is heading for that one."""

    def __init__(self, surface: Surface, start: Array, chart: Chart, leader: TrustRegion) -> None:
        super().__init__(surface, start, chart.lower, chart.upper, _ROUGH_TOLERANCE)
        self._rival_point, self._rival_loss = leader.point, leader.loss

    def steps(self) -> Iterator[None]:
        for _ in super().steps():
            yield
            if (gap := self.loss - self._rival_loss) < -CLEARLY_BETTER:
                self.tolerance = TOLERANCE
            elif np.abs(self.point - self._rival_point).max() < _SAME_OPTIMUM:
                return
            else:
                self.tolerance = max(_ROUGH_TOLERANCE, gap / 50)


class Starts:
    """Where the descents for one model begin.

    Args:
        names: Of the parameter behind each coordinate.
        kernels: How many kernels have a lengthscale.
        firmness: The curvature of the priors at the point that was `given`.
    """

    def __init__(
        self, chart: Chart, names: np.ndarray, kernels: int, firmness: Array, clues: Clues, given: Array
    ) -> None:
        self._chart, self._names, self._clues, self._given = chart, names, clues, given
        self._is_length = (names == "raw_lengthscale") & chart.is_log
        self._is_noise = ((names == "raw_noise") | (names == "raw_task_noises")) & chart.is_log
        self._kinds, self._variance = set(names.tolist()), float(clues.residual.var()) or 1.0
        self._is_plain = kernels <= 1 and self._kinds <= _PLAIN
        self._is_informed = False  # Whether the latest start came from the data.
        self._has_one_optimum = self._is_plain and min(firmness[self._is_length].tolist(), default=0) >= _FIRM

    def first(self, loss: Callable[[Array], float] | None = None) -> Array:
        """Return the given point, with its noise at a good part of the variance if that lowers the loss.

        From too little noise, a descent ends in an optimum that bends to fit the noise, and that predicts badly.
        """
        noisy = self._varied(self._given, 1, self._noise(0.3))
        noisy = np.minimum(np.maximum(noisy, self._chart.lower), self._chart.upper)
        if self._has_one_optimum:
            return noisy if (self._given[self._is_noise] > self._noise(1)).any() else self._given
        return self._given if loss is None or not self._is_noise.any() else min(self._given, noisy, key=loss)

    def is_preferred(self, challenger: TrustRegion, leader: TrustRegion) -> bool:
        """Tell a lower loss that is worth having. An optimum with less noise mostly predicts worse.

        So it has to be significantly lower. If nearly all the noise has gone, as for rows that are repeated with their
        targets, it is taken only from a start that the data suggested, or where a period may explain the noise away.
        """
        fall = (leader.point - challenger.point)[self._is_noise].max(initial=0)
        if fall > _COLLAPSE and self._kinds.isdisjoint(_SEASONAL) and not self._is_informed:
            return False
        margin = _SIGNIFICANT_NATS / len(self._clues.residual) if fall > _LESS_NOISE else CLEARLY_BETTER
        return challenger.loss < leader.loss - margin

    def further(self, optimum: Array) -> Iterator[Array]:
        """Yield the starts that are worth a descent after the first, the most promising first."""
        if self._has_one_optimum:
            return
        chart, given, is_plain = self._chart, self._given, self._is_plain
        typical = chart.point_at(_typical_values(chart.values_at(given), self._names, self._variance, self._clues))
        if is_off_scale := np.abs(typical - given)[~self._is_noise].max(initial=0) > (2.0 if is_plain else 0.5):
            self._is_informed = True
            yield typical
            self._is_informed = False
        if is_plain and len(self._clues.residual) > _AMPLE_ROWS * len(given):
            return
        halfway = (optimum + (typical if is_off_scale and is_plain else given)) / 2
        yield self._varied(np.where(self._is_length, halfway, optimum), 2, self._noise(0.3))
        yield self._varied(optimum, 1 / 2, optimum - 3)
        if not is_plain:
            for stretch, share in ((4, 0.3), (1 / 3, 0.1), (4, 0.002)):
                yield self._varied(given, stretch, self._noise(share))
        if any(sign in kind for kind in self._kinds for sign in _RUGGED):
            yield self._varied(given, 1, self._noise(0.3))
            for draw in np.random.default_rng(0).normal(size=(_RANDOM_STARTS, len(given))):
                yield self._varied(given, 1, self._noise(0.1)) + draw * chart.is_log

    def _varied(self, point: Array, stretch: float, noise: Array | float) -> Array:
        return np.where(self._is_noise, noise, point + self._is_length * math.log(stretch))

    def _noise(self, share: float) -> float:
        return math.log(share * self._variance)


def _typical_values(values: Array, names: np.ndarray, variance: float, clues: Clues) -> Array:
    """Replace the values of which the data tell the size."""
    values = np.where(names == "raw_outputscale", variance, np.where(names == "raw_noise", variance / 10, values))
    for slot, x in clues.lengthscales:
        if slot.start < len(values):  # Frozen values come after the others.
            spread = x.std(1) if slot.stop - slot.start > 1 else np.sqrt(x.var(1).mean(keepdims=True))
            values[slot] = np.where(spread > 0, 1.5 * math.sqrt(len(x)) * spread, values[slot])
    for slot, x in clues.periods:
        if slot.start < len(values):
            periods = [_strongest_period(column, clues.residual) for column in x[: slot.stop - slot.start]]
            values[slot] = np.where(np.isfinite(periods), periods, values[slot])
    return values


def _strongest_period(x: Array, y: Array) -> float:
    """Find the peak of the periodogram, after taking out a quadratic trend."""
    if not (span := float(np.ptp(x))) > 0 or len(x) < 8:
        return math.nan
    place = (x - x.min()) / span
    trend = np.vander(place, 3)
    rest = y - trend @ np.linalg.lstsq(trend, y, rcond=None)[0]
    # On a fine grid, one transform gives every frequency that the rows can show, in steps of an eighth of a cycle.
    cells = 8 * len(x)
    power = np.abs(np.fft.rfft(np.bincount(np.rint(place * cells).astype(int), rest), 8 * cells))
    lowest, highest = 12, max(13, 4 * len(np.unique(x)))
    return 8 * span / (lowest + int(power[lowest:highest].argmax()))
