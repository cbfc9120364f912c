"""What a fit did, and where that is kept."""

import math
from dataclasses import dataclass, fields
from typing import Any

from safefit._core.memory.sizes import format_bytes
from safefit._core.memory.trace import unpacked
from safefit._core.reporting.display import Rows, Tabular
from safefit._core.reporting.plotting import plot_report
from safefit._core.serving import CURRENT

# Stored on the model as a dict of plain values, so that a pickled GP opens without safefit.
_ATTRIBUTE = "_safefit_report"


@dataclass(frozen=True, repr=False)
class Report(Tabular):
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
        resumed_at: The step at which it went on from a checkpoint. `steps` includes those before.
        fallback_seconds: When each of `fallbacks` came.
        details: The sizes and the kernel product of the plan that ran last, in words.

    Example:
        with open("fit.json", "w") as file:
            json.dump(safefit.report(model).to_dict(), file)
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
    resumed_at: int | None = None
    fallback_seconds: tuple[float, ...] = ()
    details: str = ""
    _loss_trace: bytes = b""
    _memory_trace: bytes = b""

    @property
    def released_bytes(self) -> int:
        """How much of the peak was given back."""
        return self.peak_bytes - self.kept_bytes

    def to_dict(self) -> dict[str, Any]:
        """Return plain values, ready for JSON.

        `loss_history` and `memory_history` hold up to 256 pairs [seconds, value].
        """
        public = {field.name: getattr(self, field.name) for field in fields(self) if not field.name.startswith("_")}
        return {name: list(value) if isinstance(value, tuple) else value for name, value in public.items()} | {
            "loss": self.loss if self.loss is None or math.isfinite(self.loss) else None,
            "released_bytes": self.released_bytes,
            "loss_history": [list(point) for point in unpacked(self._loss_trace)],
            "memory_history": [[seconds, int(size)] for seconds, size in unpacked(self._memory_trace)],
        }

    def plot(self) -> Any:
        """Draw loss and memory over time, with the fallbacks marked, and return the matplotlib Figure.

        It needs the `plot` extra.
        """
        return plot_report(self.to_dict())

    def _rows(self) -> Rows:
        allowed = "" if self.limit_bytes is None else f" of {format_bytes(self.limit_bytes)} allowed"
        rows = [("strategy", self.strategy)]
        if self.details:
            rows.append(("details", self.details))
        rows.append(("stopped", f"{self.stop_reason} ({self.status})"))
        if self.steps:
            rows.append(
                ("steps", f"{self.steps:,}" + ("" if self.resumed_at is None else f", resumed at {self.resumed_at:,}"))
            )
        if self.loss is not None:
            rows.append(("loss", f"{self.loss:.6g}"))
        return [
            *rows,
            ("time", f"{self.seconds:.2f} s"),
            ("peak", f"{format_bytes(self.peak_bytes)}{allowed}, on {self.device}"),
            ("released", format_bytes(self.released_bytes)),
            ("kept", format_bytes(self.kept_bytes)),
            *(("fallback", text) for text in self.fallbacks),
            *(("held", text) for text in self.holders),
        ]


Report.__module__ = "safefit"


def attach(made: Report, *models: object) -> None:
    """Leave a report on the models, for `report` to find, and with the call in progress."""
    if call := CURRENT.get():
        call.report = made
    for model in models:
        vars(model)[_ATTRIBUTE] = dict(vars(made))


def report(model: object) -> Report:
    """Tell what the last safefit fit of `model` did: strategy, steps, memory, fallbacks and why it stopped.

    Args:
        model: A GP, its MLL, an XGBoost estimator, or a Pipeline or fitted search that ends in one.

    Returns:
        A `Report`, which prints as a table.

    Raises:
        ValueError: If safefit has not fitted it.

    Example:
        safefit.fit_gpytorch_mll(mll)
        print(safefit.report(mll).peak_bytes)
    """
    current = model
    while hasattr(current, "__dict__"):
        if _ATTRIBUTE in vars(current):
            return Report(**vars(current)[_ATTRIBUTE])
        current = _wrapped_by(current)
    raise ValueError(
        f"This {type(model).__name__} has no report, because safefit has not fitted it. Fit it with "
        "safefit.fit_gpytorch_mll, safefit.train_steps or a safefit estimator first."
    )


def _wrapped_by(wrapper: object) -> object:
    if isinstance(steps := vars(wrapper).get("steps"), list | tuple) and steps:
        return steps[-1][1]
    return getattr(wrapper, "best_estimator_", getattr(wrapper, "model", None))
