"""`scope`: a fit's safety, for code that users write themselves."""

import contextlib
import dataclasses
import sys
from types import TracebackType
from typing import Self

from safefit._memory.host import HOST
from safefit._memory.report import Report
from safefit._memory.run import Run
from safefit._models import started_accelerators


class Scope(contextlib.ContextDecorator):
    """What `safefit.scope()` returns."""

    def __init__(self) -> None:
        self._run: Run | None = None
        self._stack: contextlib.ExitStack | None = None
        self._clock: list[int] = []

    @property
    def report(self) -> Report:
        """Peak, released and kept memory, and what holds graphs from the scope, once it has ended."""
        if self._run is None or self._stack is not None:
            raise RuntimeError("A scope has no report until it has ended. Read it after the `with` block.")
        if self._clock:  # The search goes through every object, so it waits until somebody asks.
            from safefit._tensors.holders import graph_holders

            self._run.report = dataclasses.replace(self._run.report, holders=graph_holders(*self._clock))
            self._clock = []
        return self._run.report

    def __enter__(self) -> Self:
        if self._stack is not None:
            raise RuntimeError("This scope is already open. Call safefit.scope() again to nest another.")
        accelerators = started_accelerators()
        # On the CPU a scope may close thousands of times a second, so it collects only when that pays.
        self._run = Run(accelerators[0] if accelerators else HOST, accelerators=started_accelerators)
        self._run.strategy = "scope"
        with contextlib.ExitStack() as stack:
            stack.enter_context(self._run)
            if "torch" in sys.modules:
                from safefit._tensors.accelerator import has_accelerator
                from safefit._tensors.holders import graph_clock
                from safefit._tensors.solves import chunked_solves

                self._clock = [graph_clock()]
                stack.callback(lambda: self._clock.append(graph_clock()))
                stack.enter_context(chunked_solves(has_accelerator()))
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
    """A context manager or decorator: wide solves are chunked inside it, and memory is released when it ends.

    Import torch before entering it: safefit does not import torch on anyone's behalf.

    Example:
        with safefit.scope() as s:
            ...
        print(s.report)
    """
    return Scope()
