"""`isolated`: the parent's side."""

import contextlib
import numbers
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from safefit._api.frameworks import TABLE
from safefit._core.errors import MemoryBudgetError
from safefit._core.memory.host import HOST
from safefit._core.memory.sizes import MemoryLimit, parse_limit
from safefit._core.reporting.progress import somebody_is_watching
from safefit._core.tracebacks import unpinning
from safefit._isolation import messages
from safefit._isolation.process import Child

T = TypeVar("T")

_FRAMEWORKS = (*(row.library for row in TABLE), "botorch")
_POLL_SECONDS = 0.005


class ChildTraceback(Exception):
    """The cause of an exception that came from a child process."""


@unpinning
def isolated(
    function: Callable[..., T], *args: object, memory_limit: MemoryLimit = None, timeout: float | None = None
) -> T:
    """Call `function(*args)` in a fresh process, so that no crash of it can harm this one.

    The function may be a lambda or come from a notebook. It works on copies of its arguments, so return the model.
    Its output and warnings are passed on, and its exceptions are raised here with their tracebacks.

    Args:
        function: Any callable that cloudpickle can send.
        args: Its arguments. A `numpy.memmap` is mapped again by the child, and not copied.
        memory_limit: The host memory that the function may add to the child's, in any form that a fit takes. Fits
            inside it plan to stay below that. With None, only their own limits apply.
        timeout: Seconds for the whole call, the child's start included.

    Returns:
        The function's result, with every model and tensor in it converted as by `to_cpu`.

    Raises:
        MemoryBudgetError: If the child passes `memory_limit`.
        TimeoutError: If it passes `timeout`.
        ChildProcessError: If it is killed, crashes or exits.
        TypeError: If the function or an argument cannot be sent.

    Example:
        mll = safefit.isolated(safefit.fit_gpytorch_mll, mll, memory_limit="4G", timeout=600)
    """
    if not callable(function):
        raise TypeError(f"isolated takes a function and its arguments, and a {type(function).__name__} is not one.")
    if timeout is not None and (not isinstance(timeout, numbers.Real) or isinstance(timeout, bool) or not timeout > 0):
        raise ValueError(f"timeout={timeout!r} is not a time. Pass a positive number of seconds, or None.")
    limit = None if memory_limit is None else parse_limit(memory_limit).resolve(HOST.free())
    started = time.monotonic()
    # Importing a framework takes hundreds of MiB, which are not the function's working memory.
    preloaded = [name for name in _FRAMEWORKS if name in sys.modules and limit is not None]
    with tempfile.TemporaryDirectory(prefix="safefit-isolated-") as name:
        folder = Path(name)
        classes = messages.write_request(
            folder, messages.Request(function, args, limit, preloaded, somebody_is_watching())
        )
        try:
            with Child(folder) as child:
                _watch(child, limit, timeout, started)
            if (outcome := messages.read_outcome(folder, classes)) is None:
                raise ChildProcessError(child.cause_of_death())
            if outcome.error is not None:
                raise outcome.error from ChildTraceback(f"\n{outcome.traceback.rstrip()}")
        except BaseException:
            with contextlib.suppress(Warning):  # A filter may make errors of them, and those would hide the real one.
                _pass_on_warnings(folder, classes)
            raise
        _pass_on_warnings(folder, classes)
    return outcome.result


def _pass_on_warnings(folder: Path, classes: list[type]) -> None:
    for message, filename, line, module in messages.read_warnings(folder, classes):
        warnings.warn_explicit(message, type(message), filename, line, module or filename)


def _watch(child: Child, limit: int | None, timeout: float | None, started: float) -> None:
    while child.is_running():
        if limit is not None and (taken := child.memory_taken()) > limit:
            raise MemoryBudgetError(taken, limit, "The child process was stopped there. Raise memory_limit.")
        if timeout is not None and time.monotonic() - started > timeout:
            raise TimeoutError(
                f"The child process passed its timeout of {timeout:g} seconds, and was stopped. Raise timeout, or "
                "give the fit a checkpoint and call again."
            )
        child.relay_output()
        time.sleep(_POLL_SECONDS)
