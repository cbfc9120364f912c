"""BoTorch's result type, without importing BoTorch, which would change GPyTorch's solvers for the whole process."""

import enum
import importlib
import sys
from dataclasses import dataclass
from typing import Any


class OptimizationStatus(int, enum.Enum):
    """How an optimiser ended. It equals BoTorch's enumeration, member for member."""

    RUNNING = 1
    SUCCESS = 2
    FAILURE = 3
    STOPPED = 4


@dataclass(slots=True)
class OptimizationResult:
    """Stands in for BoTorch's class in a process that has not imported BoTorch."""

    step: int
    fval: float
    status: OptimizationStatus
    runtime: float | None = None
    message: str | None = None


def make_result(
    step: int, fval: float, status: OptimizationStatus, runtime: float, message: str | None = None
) -> OptimizationResult:
    """Make BoTorch's result if BoTorch is loaded, and else the stand-in."""
    home: Any = importlib.import_module("botorch.optim.core") if "botorch" in sys.modules else sys.modules[__name__]
    return home.OptimizationResult(step, fval, home.OptimizationStatus[status.name], runtime, message)
