"""A quantity over time, kept in a bounded number of points."""

import struct
from collections.abc import Callable

_MOST_POINTS = 256
_POINT = struct.Struct("<ff")
_LARGEST = 3e38


class Trace:
    """A time series whose neighbouring points are merged ever further as more arrive.

    `merge` picks the value that stands for two.
    """

    def __init__(self, merge: Callable[[float, float], float]) -> None:
        self._merge = merge
        self._points: list[tuple[float, float]] = []
        self._stride = self._in_last = 1

    def add(self, seconds: float, value: float) -> None:
        points = self._points
        if self._in_last < self._stride:
            points[-1] = seconds, self._merge(points[-1][1], value)
            self._in_last += 1
            return
        if len(points) == _MOST_POINTS:
            points[:] = [(b[0], self._merge(a[1], b[1])) for a, b in zip(points[::2], points[1::2], strict=True)]
            self._stride *= 2
        points.append((seconds, value))
        self._in_last = 1

    def packed(self) -> bytes:
        """Pack the finite points into bytes. Every fitted model keeps its traces, so they are small."""
        return b"".join(_POINT.pack(*point) for point in self._points if abs(point[1]) < _LARGEST)


def unpacked(trace: bytes) -> list[tuple[float, float]]:
    return list(_POINT.iter_unpack(trace))
