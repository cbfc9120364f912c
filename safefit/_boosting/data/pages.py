"""The temporary folder for a matrix that is paged to disk."""

import contextlib
import errno
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from safefit._core.memory.sizes import MIB, format_bytes
from safefit._tables.disk import temporary_parent

_PREFIX = "safefit-pages-"
_MARGIN = MIB


@contextlib.contextmanager
def page_folder(needed: int) -> Iterator[Path]:
    """Make a folder with room for `needed` bytes, and remove those that killed fits have left."""
    parent = temporary_parent()
    for stale in parent.glob(f"{_PREFIX}*"):
        # An empty one may belong to a fit that has not locked it yet.
        with contextlib.suppress(OSError), _locked(stale, wait=False):
            if any(stale.iterdir()):
                shutil.rmtree(stale)
    require_space(parent, needed)
    with tempfile.TemporaryDirectory(prefix=_PREFIX, dir=parent) as folder, contextlib.ExitStack() as lock:
        with contextlib.suppress(OSError):  # Where there are no locks, no other fit can take one to remove it.
            lock.enter_context(_locked(Path(folder), wait=True))
        yield Path(folder)


def require_space(folder: Path, needed: int) -> None:
    """Raise OSError unless a page fits on the disk. XGBoost aborts the process when it cannot write one."""
    if (free := shutil.disk_usage(folder).free) < needed + _MARGIN:
        raise OSError(
            errno.ENOSPC,
            f"Paging the data needs {format_bytes(needed + _MARGIN)} more of disk, and {folder} has "
            f"{format_bytes(free)}. Free some space, set TMPDIR to a larger disk, or raise memory_limit",
        )


@contextlib.contextmanager
def _locked(folder: Path, wait: bool) -> Iterator[None]:
    """Lock a folder, or raise OSError. A lock ends with its process, which tells the pages of a fit that was killed."""
    handle = os.open(folder, os.O_RDONLY)  # This fails on Windows, which has no fcntl either.
    try:
        import fcntl

        fcntl.flock(handle, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        yield
    finally:
        os.close(handle)
