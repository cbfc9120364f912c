"""Minimising in a box, by steps on a quadratic model that is trusted within a radius (Nocedal and Wright, ch. 4)."""

import math
from collections.abc import Iterator
from typing import Protocol

import numpy as np
from numpy.typing import NDArray
from scipy.linalg import lapack

Array = NDArray[np.float64]

TOLERANCE = 1e-6
_FIRST_RADIUS, _LARGEST_RADIUS, _SMALLEST_RADIUS = 1.0, 8.0, 1e-7
_MOST_STEPS = 500
# A step may end as high as the worst of this many losses, but lose at most this many times what it was to gain.
_MEMORY, _OVERSHOOT = 5, 5.0
# It also ends when this many steps have each gained about the tolerance.
_WINDOW = 10
_SHORT_STEP, _LAST_GAIN = 0.2, 30
# Added to the curvature of a coordinate that is moving away from the start, so that it does not drift far along a slope
# that is too slight to matter. The way back is left free: a variance that has all but vanished may be needed again.
_RIDGE = TOLERANCE / 2
# The curvature is corrected to agree with this many of the last steps, as long as they were this short.
_SECANTS, _SECANT_WITHIN = 3, 1.0


class Surface(Protocol):
    """A loss over coordinates in which a step of 1 is a large one."""

    def loss(self, point: Array) -> float:
        """Compute the loss. Where there is none, as for a matrix that cannot be factorised, return infinity."""

    def derivatives(self) -> tuple[Array, Array | None]:
        """Compute the gradient and an approximate Hessian, at the point of the last `loss`. It is called at most once.

        Without the matrix, the last one is updated by BFGS.
        """


class Breakdown(ArithmeticError):
    """The loss at the start, or a derivative, is not finite."""


class TrustRegion:
    """One descent from `start`. `point` and `loss` are always the best so far.

    A step has only to beat the worst of the last few losses (Grippo, Lampariello and Lucidi 1986). In a curved valley
    it may then overshoot, and the next returns to the floor.

    Args:
        tolerance: It ends when the next step is expected to gain less than this.
        slack: How far an estimated loss may be off. A step that seems to lose less is taken on the model's word.

    Attributes:
        has_converged: False if it ran out of steps, or if no step lowered the loss although the gradient promised it.
    """

    def __init__(
        self,
        surface: Surface,
        start: Array,
        lower: Array,
        upper: Array,
        tolerance: float = TOLERANCE,
        slack: float = 0.0,
        radius: float = _FIRST_RADIUS,
        most_steps: int = _MOST_STEPS,
    ) -> None:
        self._surface, self._lower, self._upper, self._most_steps = surface, lower, upper, most_steps
        self.tolerance, self.slack, self.radius, self.taken = tolerance, slack, radius, 0
        self.point, self.loss, self.has_converged = np.minimum(np.maximum(start, lower), upper), math.inf, False
        self._unsettled: Array | None = None

    def steps(self) -> Iterator[None]:
        """Yield after each step that is taken.

        Raises:
            Breakdown: If the loss at the start, or a derivative, is not finite.
        """
        self.loss = self._surface.loss(self.point)
        if not math.isfinite(self.loss):
            raise Breakdown("the loss is not finite at the starting point")
        self._here, self._losses, lowest = self.point, [self.loss], [self.loss]
        self._start = self.point
        self._model = model = _Model(*self._derivatives())
        while not self.has_converged and self.taken < self._most_steps and (step := self._advance(model)) is not None:
            if self._losses[-1] < self.loss + self.slack:
                self.point, self.loss = self._here, self._losses[-1]
            lowest.append(self.loss)
            has_stalled = len(lowest) > _WINDOW and lowest[-_WINDOW - 1] - self.loss < 2 * _WINDOW * self.tolerance
            tolerance, self._unsettled = self.tolerance, step
            is_last = has_stalled or self._was_last(step, model)
            self.taken += 1
            yield
            self.has_converged = is_last and self.tolerance >= tolerance
            if not self.has_converged:
                self.settle()

    def settle(self) -> None:
        """Take the derivatives after a step now. The surface's model may then be moved or used until the next."""
        if (step := self._unsettled) is not None:
            self._unsettled = None
            self._model.update(step, *self._derivatives())

    def _was_last(self, step: Array, model: "_Model") -> bool:
        """Tell a short Newton step that gained little, and just what it was to. The next would gain far less still."""
        expected, gain = model.gain(step), self._losses[-2] - self._losses[-1]
        is_short = step @ step < min(_SHORT_STEP, self.radius / 2) ** 2
        return bool(is_short and expected < _LAST_GAIN * self.tolerance and abs(gain - expected) < 0.3 * expected)

    def _derivatives(self) -> tuple[Array, Array | None]:
        gradient, curvature = self._surface.derivatives()
        if not math.isfinite(gradient.sum() + (0 if curvature is None else curvature.sum())):
            raise Breakdown("a derivative is not finite")
        if curvature is not None:
            curvature = curvature.copy()
            curvature.ravel()[:: len(gradient) + 1] += _RIDGE * (gradient * (self._here - self._start) <= 0)
        return gradient, curvature

    def _advance(self, model: "_Model") -> Array | None:
        """Move on and return the step, or return None if there is no more to gain."""
        below, above = self._lower - self._here, self._upper - self._here
        while self.radius > _SMALLEST_RADIUS:
            step = bounded_step(model.gradient, model.hessian, below, above, self.radius)
            expected, length = model.gain(step), math.sqrt(step @ step)
            if expected < self.tolerance * min(1.0, self.radius):
                self.has_converged = True
                return None
            trial = np.minimum(np.maximum(self._here + step, self._lower), self._upper)
            loss = self._surface.loss(trial)
            gain = self._losses[-1] - loss if math.isfinite(loss) else -math.inf
            slack = self.slack + min(max(self._losses[-_MEMORY:]) - self._losses[-1], _OVERSHOOT * expected)
            if gain + slack < 0.25 * expected:
                self.radius = length * (0.5 if gain > 0 else 0.25)
            elif gain > 0.6 * expected:
                self.radius = min(max(self.radius, 2 * length), _LARGEST_RADIUS)
            if gain + slack > 0:
                self._here = trial
                self._losses.append(loss)
                return step
        return None


class _Model:
    """The quadratic model: the surface's curvature, corrected by what the changes of the gradient show."""

    def __init__(self, gradient: Array, curvature: Array | None) -> None:
        self.gradient, self._curvature = gradient, curvature
        self._secants: list[tuple[Array, Array]] = []
        self.hessian = np.eye(len(gradient)) * math.sqrt(gradient @ gradient) if curvature is None else curvature

    def gain(self, step: Array) -> float:
        return -float(step @ (self.gradient + 0.5 * (self.hessian @ step)))

    def update(self, step: Array, gradient: Array, curvature: Array | None) -> None:
        change, self.gradient = gradient - self.gradient, gradient
        if curvature is None:
            self.hessian = _bfgs(self.hessian, step, change)
        else:
            if self._curvature is not None:  # The change shows the curvature halfway along the step, not at its end.
                change = change + (curvature - self._curvature) @ step / 2
            self._secants = [*self._secants, (step, change)][-_SECANTS:] if step @ step < _SECANT_WITHIN**2 else []
            self.hessian = curvature
            for secant in self._secants:
                self.hessian = _bfgs(self.hessian, *secant)
        self._curvature = curvature


def _bfgs(hessian: Array, step: Array, change: Array) -> Array:
    """Update a matrix to map `step` to `change`, damped as by Powell so that it stays positive definite."""
    image = hessian @ step
    modelled, seen = float(step @ image), float(step @ change)
    if modelled <= 0:
        return hessian
    if seen < 0.2 * modelled:
        share = 0.8 * modelled / (modelled - seen)
        change, seen = share * change + (1 - share) * image, 0.2 * modelled
    return hessian + change[:, None] * (change / seen) - image[:, None] * (image / modelled)


def bounded_step(gradient: Array, hessian: Array, below: Array, above: Array, radius: float) -> Array:
    """Lower the quadratic model within the radius, and between `below` ≤ 0 and `above` ≥ 0.

    A coordinate that the gradient presses against its bound is held. The step goes toward the minimum over the others
    until one meets its bound, which is then held too. So the model falls all the way.
    """
    held = np.where(gradient > 0, below, above) == 0
    if not np.count_nonzero(held):
        target = _ball_step(gradient, hessian, radius)
        if not np.count_nonzero((target < below) | (target > above)):
            return target
    step = np.zeros(len(gradient))
    while len(free := (~held).nonzero()[0]):
        fixed, rows = step * held, hessian[free]
        if (room := radius**2 - fixed @ fixed) <= 0:
            break
        target = _ball_step(gradient[free] + rows @ fixed, rows[:, free], math.sqrt(room))
        allowed = np.minimum(np.maximum(target, below[free]), above[free])
        if not len(crossing := (allowed != target).nonzero()[0]):
            step[free] = target
            break
        here = step[free]
        shares = (allowed - here)[crossing] / (target - here)[crossing]
        first = crossing[shares.argmin()]
        step[free] = np.minimum(np.maximum(here + shares.min() * (target - here), below[free]), above[free])
        step[free[first]], held[free[first]] = allowed[first], True
    return step


def _ball_step(gradient: Array, hessian: Array, radius: float) -> Array:
    """Minimise the quadratic model within the radius (Moré and Sorensen 1983). Flat directions are not moved along."""
    _, newton, failed = lapack.dposv(hessian, gradient)
    if not failed and newton @ newton <= radius**2:
        return -newton
    values, vectors, _ = lapack.dsyev(hessian)
    slopes = gradient @ vectors
    if not slopes.any():
        return slopes
    # No single direction may pass the radius, which gives a shift that is too low. Newton steps raise it.
    shift = max(0.0, float((np.abs(slopes) / radius - values).max()))
    values = np.maximum(values + shift, 1e-14 * (values[-1] + shift) + 1e-150)
    for _ in range(20):
        step = slopes / values
        if (length := math.sqrt(step @ step)) <= 1.05 * radius:
            break
        values = values + (length / radius - 1) * length**2 / (step @ (step / values))
    return vectors @ step * -min(1.0, radius / length)
