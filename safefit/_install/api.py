"""`install` and `uninstall`."""

import functools
import os
import sys
import threading
import time
from typing import Any, Self

from safefit._core.memory.sizes import MemoryLimit, parse_limit
from safefit._core.serving import CURRENT, serving
from safefit._core.tracebacks import unpin
from safefit._install.calls import answer, described
from safefit._install.ledger import Tally, summary_of
from safefit._install.patching import Patcher
from safefit._install.table import Function, Name


class Installation:
    """One call of `install`. It prints as a summary of the calls that were made while it was in force.

    Attributes:
        calls: For each name that was called, how many calls were `served`, `unserved` and `failed`, with their
            `seconds`, their `peaks` by device, and the `reasons` for any fallback.
    """

    def __init__(self, memory_limit: MemoryLimit) -> None:
        self.memory_limit = memory_limit
        self.calls: dict[str, Tally] = {}
        self._thread: int | None = None

    def __enter__(self) -> Self:
        self._thread = threading.get_ident()
        _keep_in_force(add=self)
        return self

    def __exit__(self, *exception: object) -> None:
        _keep_in_force(remove=self)

    def __repr__(self) -> str:
        with _lock:
            return summary_of(self.calls)

    def _ipython_display_(self) -> None:
        """Show nothing for a cell that ends in `safefit.install()`."""
        if self.calls:
            print(self)


def install(memory_limit: MemoryLimit = None) -> Installation:
    """Send the calls that any code makes to BoTorch and XGBoost through safefit, until `uninstall`.

    It serves each BoTorch name that safefit has a drop-in for, `xgboost.train`, `xgboost.cv` and the `fit` of XGBoost's
    estimators. That holds in every thread, in modules that have imported those names already, and for a library that is
    imported later. It imports none itself. Callers get upstream's classes back, on their own devices. A call that
    safefit cannot serve goes to upstream, and one that does not fit raises `MemoryBudgetError`.

    Args:
        memory_limit: Extra working memory that each call may take. That of the latest `install` holds.

    Returns:
        An object that prints as a summary of the calls. As a context manager, it undoes this `install` on exit.

    Raises:
        ValueError: If `memory_limit` is malformed. Nothing is installed then.

    Example:
        with safefit.install(memory_limit="2G") as installed:
            xgboost.XGBClassifier().fit(X, y)
        print(installed)
    """
    parse_limit(memory_limit)
    _keep_in_force(add=(installation := Installation(memory_limit)))
    return installation


def uninstall() -> None:
    """Give upstream all its names back, however often `install` was called. Calls in progress finish as they began.

    Example:
        safefit.install()
        safefit.uninstall()
    """
    global _in_force
    with _lock:
        _in_force = ()
        _patcher.undo()


def _keep_in_force(add: Installation | None = None, remove: Installation | None = None) -> None:
    global _in_force
    with _lock:
        is_new = add is not None and add not in _in_force
        _in_force = (*(each for each in _in_force if each not in (add, remove)), *filter(None, [add]))
        if is_new:
            _patcher.apply()
        elif not _in_force:
            _patcher.undo()


def _stand_in_for(name: Name, upstream: Function) -> Function:
    """Make the function that takes upstream's place. One that somebody keeps past `uninstall` just calls upstream."""

    @functools.wraps(upstream)
    def stand_in(*args: Any, **kwargs: Any) -> Any:
        installations, caller = _in_force, sys._getframe().f_back
        if not installations or CURRENT.get() or (caller and caller.f_globals.get("__name__") in name.not_from):
            return upstream(*args, **kwargs)
        # Blocks in several threads may overlap, and each keeps its own limit.
        own = [each for each in installations if each._thread in (None, threading.get_ident())]
        started, failure, already_handling = time.perf_counter(), None, sys.exception()
        with serving() as call:
            try:
                return answer(call, name, upstream, args, kwargs, (own or installations)[-1].memory_limit)
            except BaseException as error:
                failure = described(error)
                del args, kwargs
                unpin(error, already_handling)
                raise
            finally:
                with _lock:
                    for each in installations:
                        each.calls.setdefault(name.attribute, Tally()).add(call, time.perf_counter() - started, failure)

    return stand_in


_in_force: tuple[Installation, ...] = ()
_lock, _patcher = threading.RLock(), Patcher(_stand_in_for)
if hasattr(os, "register_at_fork"):  # Another thread may hold the lock at that moment.
    os.register_at_fork(after_in_child=lambda: globals().update(_lock=threading.RLock()))
