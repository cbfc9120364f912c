"""What a fit did, and where that is kept."""

import dataclasses
from dataclasses import dataclass
from typing import Any

from safefit._memory.plan import in_columns
from safefit._memory.sizes import format_bytes

# Stored on the model as a dict of plain values, so that a pickled GP opens without safefit.
_ATTRIBUTE = "_safefit_report"


@dataclass(frozen=True, repr=False)
class Report:
    """What a fit or a scope did. Memory is in bytes, above what the process held on entry.

    Attributes:
        strategy: How the work was done.
        device: Whose memory was measured.
        status: "finished", "stopped" (by a limit or by the caller), "interrupted" or "failed".
        stop_reason: Why it ended, in words.
        steps: Optimiser steps or boosting rounds.
        loss: The last loss, where there is one.
        seconds: Wall time, release included.
        peak_bytes: The most that was held at once.
        kept_bytes: What was still held after the release.
        limit_bytes: The budget in force, where there is one.
        fallbacks: Each change of plan on the way.
        holders: For a scope, what keeps the autograd graphs that were made inside it alive.
    """

    strategy: str
    device: str
    status: str
    stop_reason: str
    steps: int
    loss: float | None
    seconds: float
    peak_bytes: int
    kept_bytes: int
    limit_bytes: int | None
    fallbacks: tuple[str, ...]
    holders: tuple[str, ...] = ()

    @property
    def released_bytes(self) -> int:
        """How much of the peak was given back."""
        return self.peak_bytes - self.kept_bytes

    def __repr__(self) -> str:
        allowed = "" if self.limit_bytes is None else f" of {format_bytes(self.limit_bytes)} allowed"
        rows = [("strategy", self.strategy), ("stopped", f"{self.stop_reason} ({self.status})")]
        if self.steps:
            rows.append(("steps", f"{self.steps:,}"))
        if self.loss is not None:
            rows.append(("loss", f"{self.loss:.6g}"))
        rows += [
            ("time", f"{self.seconds:.2f} s"),
            ("peak", f"{format_bytes(self.peak_bytes)}{allowed}, on {self.device}"),
            ("released", format_bytes(self.released_bytes)),
            ("kept", format_bytes(self.kept_bytes)),
            *(("fallback", text) for text in self.fallbacks),
            *(("held", text) for text in self.holders),
        ]
        return in_columns("safefit report", rows)


def attach(made: Report, *models: object) -> None:
    for model in models:
        vars(model)[_ATTRIBUTE] = dataclasses.asdict(made)


def report(model: object) -> Report:
    """What the last safefit fit of `model` did: strategy, steps, memory, fallbacks and why it stopped.

    Args:
        model: A GP, its MLL, an XGBoost estimator, or a Pipeline or fitted search that ends in one.

    Raises:
        ValueError: If safefit has not fitted it.
    """
    current: Any = model
    while hasattr(current, "__dict__"):
        if _ATTRIBUTE in vars(current):
            return Report(**vars(current)[_ATTRIBUTE])
        current = _wrapped_by(current)
    raise ValueError(
        f"This {type(model).__name__} has no report, because safefit has not fitted it. Fit it with "
        "safefit.fit_gpytorch_mll, safefit.train_steps or a safefit estimator first."
    )


def _wrapped_by(wrapper: Any) -> object:
    if isinstance(steps := vars(wrapper).get("steps"), list | tuple) and steps:
        return steps[-1][1]
    return getattr(wrapper, "best_estimator_", getattr(wrapper, "model", None))
