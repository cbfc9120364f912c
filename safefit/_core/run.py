"""The life of one call: meter it, release once at the end whatever happened, and report."""

import sys
from collections.abc import Callable, Sequence
from types import TracebackType
from typing import Self

from safefit._core.errors import FallbackWarning, MemoryBudgetError, warn
from safefit._core.memory.host import HOST
from safefit._core.memory.meter import Meter
from safefit._core.memory.pool import Pool, budget_in
from safefit._core.memory.reclaim import reclaim_everything, reclaim_if_it_pays
from safefit._core.memory.sizes import Limit
from safefit._core.memory.trace import Trace
from safefit._core.reporting.progress import Progress
from safefit._core.reporting.report import Report, attach
from safefit._core.tracebacks import unpin

_BRIEF_SECONDS = 0.05


class Run:
    """A context manager around one fit. The code inside fills in what the report will say.

    Args:
        pool: The memory of the device that computes.
        limit: The call's `memory_limit`, if it has one; or the bytes that several ranks have agreed on.
        models: The objects that `safefit.report` should find the report on.
        tidy: Drops the references that the work left behind. Called first in the release.
        accelerators: Called in the release, for the accelerators other than `pool` that the work may have used.
        progress: The call's `progress` argument.
        steady: Whether memory changes slowly, so that it may be sampled less often.
        is_fit: A fit on an accelerator always ends with a full collection. Other calls collect when it pays.
        watched: If False, memory is sampled only after `watch`, or once the steps have gone on for a while.
    """

    report: Report

    def __init__(
        self,
        pool: Pool,
        limit: Limit | int | None = None,
        *,
        models: Sequence[object] = (),
        tidy: Callable[[], None] | None = None,
        accelerators: Callable[[], Sequence[Pool]] = list,
        progress: bool | str = False,
        steady: bool = False,
        is_fit: bool = True,
        watched: bool = True,
    ) -> None:
        self._steady, self._is_fit, self._is_watched = steady, is_fit, watched
        self.pool = pool
        self.budget = budget_in(pool, limit) if isinstance(limit, Limit) else limit
        self.strategy = self.details = ""
        self.status, self.stop_reason = "finished", "done"
        self.steps = 0
        self.loss: float | None = None
        self.resumed_at: int | None = None
        self.fallbacks: list[str] = []
        self._fallback_seconds: list[float] = []
        self._losses = Trace(lambda _, later: later)
        self.used_other_accelerator = False  # One that has no pool to ask, such as XGBoost's.
        self._models = models
        self._tidy = tidy
        self._accelerators = accelerators
        self._progress = Progress(progress)

    def advance(self, loss: float | None) -> None:
        """Count one step or one evaluation of the loss."""
        self.steps += 1
        self.loss = loss
        if (seconds := self._meter.seconds()) > _BRIEF_SECONDS:
            self.watch()
        if loss is not None:
            self._losses.add(seconds, loss)
        self.show_progress()

    def watch(self) -> None:
        """Sample the memory from now on."""
        self._meter.watch()

    def count_rows(self, total: int) -> None:
        """Make `steps` stand for rows, of which there are `total`."""
        self._progress.rows = total

    def show_progress(self) -> None:
        self._progress.show(self.steps, self.loss, self._meter.held)

    def end(self, status: str, reason: str) -> None:
        self.status, self.stop_reason = status, reason

    def has_room_for(self, size: int) -> bool:
        return self.budget is None or self._meter.held() + size <= self.budget

    def ran_out(self, remedy: str) -> MemoryBudgetError:
        """Make the error for when less was free than the plan was told. How much more would do is not known."""
        reached = self._meter.peak()
        return MemoryBudgetError(reached, reached, remedy)

    def note(self, message: str) -> None:
        """Record a change of plan that leaves the result as it was."""
        self.fallbacks.append(message)
        self._fallback_seconds.append(self._meter.seconds())

    def fall_back(self, message: str) -> None:
        """Record, and warn once, that the result is no longer the computation that was asked for."""
        if message not in self.fallbacks:
            self.note(message)
            warn(message, FallbackWarning)

    def __enter__(self) -> Self:
        self._already_handling = sys.exception()
        self._meter = Meter(self.pool, self.budget if self.pool is HOST else None, self._steady, self._is_watched)
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        self._progress.close()
        peak = self._meter.stop()
        if error is not None:
            self.end(*_outcome_of(error))
            unpin(error, self._already_handling)
        try:
            self._release()
        except Exception as failure:
            if error is None:
                raise
            # After a device-side assert every CUDA call fails, and the first error is the one that explains it.
            error.add_note(f"safefit could not release memory afterwards: {failure}")
        self.report = Report(
            strategy=self.strategy,
            device=self.pool.name,
            status=self.status,
            stop_reason=self.stop_reason,
            steps=self.steps,
            loss=self.loss,
            seconds=self._meter.seconds(),
            peak_bytes=peak,
            kept_bytes=min(peak, max(0, self._meter.held())),
            limit_bytes=self.budget,
            fallbacks=tuple(self.fallbacks),
            resumed_at=self.resumed_at,
            fallback_seconds=tuple(self._fallback_seconds),
            details=self.details,
            _loss_trace=self._losses.packed(),
            _memory_trace=self._meter.trace.packed(),
        )
        attach(self.report, *self._models)
        self._models, self._tidy, self._already_handling = (), None, None

    def _release(self) -> None:
        if self._tidy is not None:
            self._tidy()
        accelerators = {pool.name: pool for pool in (self.pool, *self._accelerators()) if pool is not HOST}
        if self._is_fit and (accelerators or self.used_other_accelerator):
            reclaim_everything(accelerators.values())
        else:
            reclaim_if_it_pays({self.pool.name: self._meter.start}, list(accelerators.values()))


def _outcome_of(error: BaseException) -> tuple[str, str]:
    if isinstance(error, GeneratorExit):
        return "stopped", "the loop was left early"
    if isinstance(error, KeyboardInterrupt):
        return "interrupted", "Ctrl-C"
    return "failed", f"{type(error).__name__}: {error}".partition("\n")[0]
