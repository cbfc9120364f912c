"""What `predict` returns, and what `train_steps` yields."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Prediction:
    """The result of `safefit.predict`.

    Attributes:
        mean: A CPU tensor for a GP, and an array for XGBoost.
        variance: The marginal variances. None if they were not asked for, and for XGBoost.

    Example:
        result = safefit.predict(model, X)
        upper = result.mean + 2 * result.variance.sqrt()
    """

    mean: Any
    variance: Any


@dataclass(frozen=True)
class Step:
    """One finished step of `safefit.train_steps`.

    Attributes:
        index: Its number, from 0.
        loss: The loss before its update.

    Example:
        losses = [step.loss for step in safefit.train_steps(mll, optimizer, 100)]
    """

    index: int
    loss: float


Prediction.__module__ = Step.__module__ = "safefit"
