"""Reading a table a few rows at a time, whichever library it belongs to."""

import contextlib
import mmap
from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass(frozen=True)
class Prediction:
    """What `safefit.predict` returns. `variance` is None if it was not asked for, and for XGBoost."""

    mean: Any
    variance: Any


def as_table(X: Any) -> Any:
    """Anything with a shape stays as it is, so that a memmap is never read whole."""
    return X if hasattr(X, "shape") else np.asarray(X)


def rows_of(table: Any, start: int, stop: int) -> Any:
    return getattr(table, "iloc", table)[start:stop]


def mapping_of(table: Any) -> mmap.mmap | None:
    """The file mapping behind a memmap or a view of one, unless it is copy-on-write and so holds changes of its own."""
    while isinstance(table, np.ndarray):
        if isinstance(table.base, mmap.mmap):
            return table.base if getattr(table, "mode", "c") != "c" else None
        table = table.base
    return None


def forget_pages(table: Any) -> None:
    """What has been read of a memmap stays resident until the kernel is told that the file will do."""
    if (mapping := mapping_of(table)) is not None and hasattr(mmap, "MADV_DONTNEED"):
        with contextlib.suppress(OSError):
            mapping.madvise(mmap.MADV_DONTNEED)
