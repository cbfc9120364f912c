"""The result of `predict`. Pickles name this module, so the class must stay importable from it."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Prediction:
    """What `safefit.predict` returns. `variance` is None if it was not asked for, and for XGBoost."""

    mean: Any
    variance: Any
