"""What lets a drop-in call upstream while `install` has put safefit behind upstream's names.

A stand-in goes straight to what it replaced during any call of safefit's. That mark is a context variable, so work that
is handed to another thread needs `contextvars.copy_context().run`.
"""

import contextlib
import importlib.util
import inspect
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar
from weakref import WeakKeyDictionary

if TYPE_CHECKING:
    from safefit._core.reporting.report import Report

Function = TypeVar("Function", bound=Callable[..., Any])

# From each stand-in to what it replaced. An attribute would be copied to other wrappers by `functools.wraps`.
REPLACED: WeakKeyDictionary[Callable[..., Any], Callable[..., Any]] = WeakKeyDictionary()


@dataclass
class Call:
    """The outermost call of safefit's that is in progress.

    Attributes:
        report: The last that was made during it.
        unserved: Why it was left to upstream, outside any budget, if it was.
    """

    report: "Report | None" = None
    unserved: str | None = None


CURRENT: ContextVar[Call | None] = ContextVar("safefit_call", default=None)


@contextlib.contextmanager
def serving() -> Iterator[Call]:
    """Mark the code inside as part of a call of safefit's. Every entry point with `unpinning` has this mark."""
    token = CURRENT.set(call := CURRENT.get() or Call())
    try:
        yield call
    finally:
        CURRENT.reset(token)


def left_to_upstream(reason: str) -> None:
    """Record that the current call runs as upstream would run it, outside any budget."""
    if call := CURRENT.get():
        call.unserved = reason


def original(function: Function) -> Function:
    """Return what a stand-in replaced, and anything else as it is."""
    return REPLACED.get(function, function) if inspect.isfunction(function) else function  # type: ignore[return-value]


def upstream_function(module: str, name: str) -> Callable[..., Any]:
    """Find the function that a module defines, even if a user has given its name to one that leads back to safefit."""
    home: Any = importlib.import_module(module)
    found = original(getattr(home, name))
    is_own = getattr(inspect.unwrap(found), "__globals__", None) is vars(home)
    # Upstream's own decorators are part of the function, and a user's are not.
    if is_own and getattr(found, "__globals__", {}).get("__name__", "").partition(".")[0] == module.partition(".")[0]:
        return found
    spec = home.__spec__
    spec.loader.exec_module(fresh := importlib.util.module_from_spec(spec))
    return getattr(fresh, name)
