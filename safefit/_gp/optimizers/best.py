"""Remembering the best point of a search. A line search is nearly always at a trial point, which may be a bad one."""

import math
from collections.abc import Callable
from typing import Generic, TypeVar

T = TypeVar("T")


class BestPoint(Generic[T]):
    """Keeps the point with the lowest loss so far.

    Args:
        read: Copies the current point.
        write: Makes such a copy the current point.
    """

    def __init__(self, read: Callable[[], T], write: Callable[[T], object]) -> None:
        self.loss, self._read, self._write = math.inf, read, write
        self.point: T | None = None

    def offer(self, loss: float) -> bool:
        """Keep the current point if its loss is the lowest yet, and say whether it was."""
        if is_best := loss < self.loss:
            self.loss, self.point = loss, self._read()
        return is_best

    def restore(self) -> None:
        """Go back to the best point, if there has been any."""
        if self.point is not None:
            self._write(self.point)
