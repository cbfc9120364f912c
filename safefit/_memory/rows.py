"""Reading a table a few rows at a time, whichever library it belongs to."""

from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass(frozen=True)
class Prediction:
    """What `safefit.predict` returns. `variance` is None if it was not asked for, and for XGBoost."""

    mean: Any
    variance: Any


def as_table(X: Any) -> Any:
    """Anything with a shape stays as it is, so that a memmap is never read whole."""
    return X if hasattr(X, "shape") else np.asarray(X)


def rows_of(table: Any, start: int, stop: int) -> Any:
    return getattr(table, "iloc", table)[start:stop]
