"""Reading a table a few rows at a time, without keeping a memmap resident."""

import contextlib
import mmap
from typing import Any

import numpy as np


def rows_of(table: Any, start: int, stop: int) -> Any:
    """Slice any table by position."""
    return getattr(table, "iloc", table)[start:stop]


def mapping_of(table: Any) -> mmap.mmap | None:
    """The file mapping behind a memmap or a view of one, unless it is copy-on-write and so holds changes of its own."""
    while isinstance(table, np.ndarray):
        if isinstance(table.base, mmap.mmap):
            return table.base if getattr(table, "mode", "c") != "c" else None
        table = table.base
    return None


def forget_pages(table: Any) -> None:
    """Drop what has been read of a memmap, which stays resident until the kernel is told that the file will do."""
    if (mapping := mapping_of(table)) is not None and hasattr(mmap, "MADV_DONTNEED"):
        with contextlib.suppress(OSError):
            mapping.madvise(mmap.MADV_DONTNEED)
