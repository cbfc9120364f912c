"""Keeping exceptions from pinning memory.

A traceback holds every local of every frame that it passed, for as long as the exception lives: in a notebook,
until the next error.
"""

import functools
import sys
from collections.abc import Callable, Iterator
from types import BuiltinFunctionType, FrameType, FunctionType, ModuleType, TracebackType
from typing import ParamSpec, TypeVar

from safefit._core.serving import serving

P = ParamSpec("P")
R = TypeVar("R")

_WEIGHTLESS = (type, str, int, float, type(None), FunctionType, BuiltinFunctionType, ModuleType)


def unpinning(function: Callable[P, R]) -> Callable[P, R]:
    """Decorate an entry point, so that its exceptions hold neither its working memory nor its arguments.

    It also marks the call as safefit's, so that the names that `install` has taken lead to upstream inside it.
    """

    @functools.wraps(function)
    def entry_point(*args: P.args, **kwargs: P.kwargs) -> R:
        already_handling = sys.exception()
        try:
            with serving():
                return function(*args, **kwargs)
        except BaseException as error:
            del args, kwargs
            unpin(error, already_handling)
            raise

    return entry_point


def unpin(error: BaseException, already_handling: BaseException | None = None) -> None:
    """Empty the finished frames of `error` and of the errors behind it. Files, lines and names stay."""
    pending: list[BaseException | None] = [error]
    seen = {id(None), id(already_handling)}
    while pending:
        current = pending.pop()
        if current is None or id(current) in seen:
            continue
        seen.add(id(current))
        pending += [current.__cause__, current.__context__]
        if isinstance(current, BaseExceptionGroup):
            pending += current.exceptions
        _empty_frames(current)


def _empty_frames(error: BaseException) -> None:
    previous, entry, replacing = None, error.__traceback__, False
    while entry is not None:
        frame = entry.tb_frame
        captures_data = _captures_data(frame)
        try:
            frame.clear()
        except RuntimeError:  # Still running, so its locals are in use.
            pass
        else:
            _ = frame.f_locals  # Before Python 3.13 this is a snapshot, and reading it again empties it.
            # A cleared frame still holds its function, and so whatever a closure or a comprehension captured.
            # Each frame also holds its caller, so everything from there down has to be replaced.
            replacing = replacing or captures_data
            if replacing:
                entry = TracebackType(entry.tb_next, _empty_frame_like(frame, entry.tb_lineno), -1, entry.tb_lineno)
                if previous is None:
                    error.__traceback__ = entry
                else:
                    previous.tb_next = entry
        previous, entry = entry, entry.tb_next


def _captures_data(frame: FrameType) -> bool:
    return any(not isinstance(frame.f_locals.get(name), _WEIGHTLESS) for name in frame.f_code.co_freevars)


def _empty_frame_like(frame: FrameType, line: int | None) -> FrameType:
    original = frame.f_code
    code = _never_run.__code__.replace(
        co_filename=original.co_filename,
        co_name=original.co_name,
        co_qualname=original.co_qualname,
        co_firstlineno=line or original.co_firstlineno,
    )
    # A generator that has not started is the one kind of frame with no caller.
    return FunctionType(code, frame.f_globals)().gi_frame


def _never_run() -> Iterator[None]:
    yield
