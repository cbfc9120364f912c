"""GP work in several threads at once.

GPyTorch's settings, Python's warning filters and BLAS's thread count belong to the whole process. Blocks that change
one and put it back leave it wrong for good when two threads interleave them.
"""

import contextlib
import os
import threading
import warnings
from collections.abc import Iterator

from safefit._torch.blas import scipy_threads

_WARNING_STATE = ("filters", "showwarning", "_showwarnmsg_impl")


class _Shared:
    def __init__(self) -> None:
        self.turn, self.lock = threading.RLock(), threading.Lock()
        self.threads: list[int] = []
        self.have_overlapped = False
        self.undo = contextlib.ExitStack()


_shared = _Shared()
if hasattr(os, "register_at_fork"):  # Another thread may hold a lock at that moment.
    os.register_at_fork(after_in_child=lambda: vars(_shared).update(vars(_Shared())))


@contextlib.contextmanager
def evaluation_lock(ranks: int = 1) -> Iterator[None]:
    """Around every evaluation of a model, for GPyTorch changes its settings inside those. Callbacks run outside.

    Work that several `ranks` share takes no turn: two such fits could take theirs in opposite orders on two ranks.
    """
    with _shared.turn if ranks == 1 else contextlib.nullcontext():
        yield


@contextlib.contextmanager
def process_settings_kept() -> Iterator[None]:
    """Around a whole call. If calls in several threads overlap, the last to end puts back what the first found."""
    with _shared.lock:
        if not _shared.threads:
            _shared.have_overlapped, _shared.undo = False, contextlib.ExitStack()
            _shared.undo.enter_context(scipy_threads(None))
            _shared.undo.callback(vars(warnings).update, {name: vars(warnings)[name] for name in _WARNING_STATE})
        threads = _shared.threads
        threads.append(thread := threading.get_ident())
        _shared.have_overlapped |= len(set(threads)) > 1
    try:
        yield
    finally:
        with _shared.lock:
            threads.remove(thread)
            if not _shared.threads and _shared.have_overlapped:
                _shared.undo.close()
