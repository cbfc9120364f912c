"""The public exception and warning, and the one way safefit warns."""

import os
import sys
import warnings

from safefit._core.memory.sizes import format_bytes

_PACKAGE_FOLDER = os.path.dirname(os.path.dirname(__file__)) + os.sep


class MemoryBudgetError(MemoryError):
    """Raised when no way of doing the work fits in the memory allowed. It is a MemoryError.

    Attributes:
        needed: Bytes that the leanest way would take.
        allowed: Bytes that it may take.
        remedy: What to change.

    Example:
        try:
            safefit.fit_gpytorch_mll(mll, memory_limit="64M")
        except safefit.MemoryBudgetError as error:
            print(error.needed, error.remedy)
    """

    __module__ = "safefit"

    def __init__(self, needed: int, allowed: int, remedy: str) -> None:
        super().__init__(needed, allowed, remedy)
        self.needed = needed
        self.allowed = allowed
        self.remedy = remedy

    def __str__(self) -> str:
        if self.needed <= self.allowed:
            return f"Memory ran out at about {format_bytes(self.allowed)}, even in the leanest way. {self.remedy}"
        return (
            f"This needs about {format_bytes(self.needed)}, and {format_bytes(self.allowed)} is allowed. {self.remedy}"
        )


class FallbackWarning(UserWarning):
    """Warns that the result is no longer the computation that was asked for, such as an estimate for an exact loss.

    Each is given once a call, and stands in the report's `fallbacks`.

    Example:
        warnings.simplefilter("error", safefit.FallbackWarning)  # Stop, rather than fall back.
    """

    __module__ = "safefit"


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    """Warn at the line that called into safefit."""
    frame, level, outermost = sys._getframe(), 1, 1
    while frame.f_back is not None:
        if frame.f_code.co_filename.startswith(_PACKAGE_FOLDER):
            outermost = level
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=outermost + 1)
