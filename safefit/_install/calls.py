"""One call that came through upstream's name: serve it, or else leave it to upstream."""

import traceback
from typing import Any

from safefit._core.errors import FallbackWarning, warn
from safefit._core.memory.host import HOST
from safefit._core.memory.sizes import MemoryLimit
from safefit._core.run import Run
from safefit._core.serving import Call
from safefit._install.table import Function, Keywords, Name


def answer(
    call: Call, name: Name, upstream: Function, args: tuple[Any, ...], kwargs: Keywords, limit: MemoryLimit
) -> Any:
    try:
        return name.serve(upstream, args, kwargs, limit)
    except Exception as error:
        if not _is_refusal(error, call):
            raise
        call.unserved = described(error)
    # Outside the `except` block: if the call itself is at fault, the caller gets upstream's error and no other.
    with Run(HOST, models=_fitted_by(name, args, kwargs), is_fit=False) as run:
        run.strategy = "as upstream does it, unplanned"
        run.note(message := f"{name.attribute} went to upstream, and was not held to a memory budget. {call.unserved}")
        result = upstream(*args, **kwargs)
    if limit is not None:
        warn(message, FallbackWarning)
    return result


def described(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}".partition("\n")[0]


def _is_refusal(error: Exception, call: Call) -> bool:
    """Tell whether safefit turned the call down before its first step, and not for want of memory."""
    if isinstance(error, MemoryError | Warning):
        return False
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    is_safefits = frame.f_globals.get("__name__", "").partition(".")[0] == "safefit"
    return call.report is None or (is_safefits and call.report.steps == 0)


def _fitted_by(name: Name, args: tuple[Any, ...], kwargs: Keywords) -> list[object]:
    """List what would otherwise keep the report of an earlier fit: an estimator, or an MLL and its model."""
    if name.fits is None:
        return []
    first = args[0] if args else kwargs.get(name.fits)
    return [each for each in (first, getattr(first, "model", None)) if hasattr(each, "__dict__")]
