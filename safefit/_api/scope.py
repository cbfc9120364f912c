"""`scope`: a fit's safety, for code that users write themselves."""

import contextlib
import dataclasses
from collections.abc import Callable
from types import TracebackType
from typing import Self

from safefit._api.frameworks import loaded_frameworks, started_accelerators
from safefit._core.memory.host import HOST
from safefit._core.reporting.report import Report
from safefit._core.run import Run


class Scope(contextlib.ContextDecorator):
    """What `safefit.scope()` returns."""

    def __init__(self) -> None:
        self._run: Run | None = None
        self._stack: contextlib.ExitStack | None = None
        self._searches: list[Callable[[], tuple[str, ...]]] = []

    @property
    def report(self) -> Report:
        """Peak, released and kept memory, and what holds graphs from the scope, once it has ended."""
        if self._run is None or self._stack is not None:
            raise RuntimeError("A scope has no report until it has ended. Read it after the `with` block.")
        while self._searches:  # They go through every object, so they wait until somebody asks.
            holders = self._run.report.holders + self._searches.pop()()
            self._run.report = dataclasses.replace(self._run.report, holders=holders)
        return self._run.report

    def __enter__(self) -> Self:
        if self._stack is not None:
            raise RuntimeError("This scope is already open. Call safefit.scope() again to nest another.")
        accelerators = started_accelerators()
        # A scope may close thousands of times a second, so it collects only when that pays.
        self._run = Run(accelerators[0] if accelerators else HOST, accelerators=started_accelerators, is_fit=False)
        self._run.strategy = "scope"
        with contextlib.ExitStack() as stack:
            stack.enter_context(self._run)
            self._searches = [stack.enter_context(framework.scope()) for framework in loaded_frameworks()]
            self._stack = stack.pop_all()
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        stack, self._stack = self._stack, None
        if stack is not None:
            stack.__exit__(kind, error, traceback)

    def _recreate_cm(self) -> "Scope":
        return Scope()  # Each call of a decorated function gets its own, so that it may recurse or run in threads.


def scope() -> Scope:
    """Guard code of your own: wide solves are chunked inside, and memory is released at the end.

    Import torch before entering it: safefit does not import torch on anyone's behalf.

    Returns:
        A context manager, which is a decorator too. Once it has ended, its `report` says what holds memory.

    Example:
        with safefit.scope() as s:
            ...
        print(s.report)
    """
    return Scope()
