"""The temporary folder for a matrix that is paged to disk."""

import contextlib
import errno
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import psutil

from safefit._core.memory.sizes import MIB, format_bytes

_PREFIX = "safefit-pages-"
_MARGIN = MIB


@contextlib.contextmanager
def page_folder(needed: int) -> Iterator[Path]:
    parent = _parent()
    for stale in parent.glob(f"{_PREFIX}*"):
        # An empty one may belong to a fit that has not locked it yet.
        with contextlib.suppress(OSError), _locked(stale) as was_free:
            if was_free and any(stale.iterdir()):
                shutil.rmtree(stale)
    require_space(parent, needed)
    with tempfile.TemporaryDirectory(prefix=_PREFIX, dir=parent) as folder, _locked(Path(folder), wait=True):
        yield Path(folder)


def require_space(folder: Path, needed: int) -> None:
    """XGBoost aborts the process when it cannot write a page, so the room is checked before each."""
    if (free := shutil.disk_usage(folder).free) < needed + _MARGIN:
        raise OSError(
            errno.ENOSPC,
            f"Paging the data needs {format_bytes(needed + _MARGIN)} more of disk, and {folder} has "
            f"{format_bytes(free)}. Free some space, set TMPDIR to a larger disk, or raise memory_limit",
        )


def _parent() -> Path:
    """Where /tmp is itself in memory, paging to it would save nothing."""
    default, fallback = Path(tempfile.gettempdir()), Path("/var/tmp")
    in_memory = any(
        disk.fstype == "tmpfs" and Path(disk.mountpoint) == default for disk in psutil.disk_partitions(True)
    )
    return fallback if in_memory and "TMPDIR" not in os.environ and os.access(fallback, os.W_OK) else default


@contextlib.contextmanager
def _locked(folder: Path, wait: bool = False) -> Iterator[bool]:
    """The lock ends with its process, so that a later fit can tell the pages of one that was killed."""
    if sys.platform == "win32":
        yield False
        return
    import fcntl

    handle = os.open(folder, os.O_RDONLY)
    try:
        try:
            fcntl.flock(handle, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
            taken = True
        except OSError:  # Its fit is running, or the file system has no locks.
            taken = False
        yield taken
    finally:
        os.close(handle)
