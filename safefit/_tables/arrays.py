"""Telling the kinds of table apart, and reading one a few rows at a time without keeping a memmap resident."""

import contextlib
import mmap
import os
import sys
from collections.abc import Iterable
from importlib.util import find_spec
from typing import Any, Protocol

import numpy as np
from narwhals.dependencies import is_polars_lazyframe

_DMATRIX_MAGIC = b"\x01\xab\xff\xff"


class Table(Protocol):
    """Anything with rows: an array, a tensor, a sparse matrix, or a frame of pandas, polars or Arrow."""

    @property
    def shape(self) -> tuple[int, ...]: ...


def is_dask(item: object) -> bool:
    return hasattr(type(item), "__dask_graph__")


def is_scan(item: object) -> bool:
    """Tell a path, a pyarrow dataset or a polars LazyFrame. XGBoost reads its own URIs and binary matrices itself."""
    if not isinstance(item, str | os.PathLike):
        return is_polars_lazyframe(item) or isinstance(item, getattr(sys.modules.get("pyarrow.dataset"), "Dataset", ()))
    with contextlib.suppress(OSError, ValueError), open(item, "rb") as file:
        return file.read(4) != _DMATRIX_MAGIC
    return "?format=" not in str(item)


def require_pyarrow() -> None:
    if find_spec("pyarrow") is None:
        raise ImportError("Files, datasets and lazy frames are read through pyarrow: pip install 'safefit[files]'.")


def is_batches(item: object) -> bool:
    """Tell batches from a table, and from one (X, y) pair."""
    if isinstance(item, tuple | list):
        first = item[0] if item else None
        # Either element may be the table, so that (y, X) gets the error that says so.
        return not item or (isinstance(first, tuple | list) and any(len(np.shape(part)) == 2 for part in first[:2]))
    return isinstance(item, Iterable) and not isinstance(item, str | dict) and not hasattr(item, "shape")


def is_on_device(item: object) -> bool:
    """Tell whether `item` is in a GPU's memory, as the arrays of CuPy, cuDF's frames and CUDA tensors are."""
    return _library_name(item) in ("cupy", "cudf") or (
        _library_name(item) == "torch" and getattr(item, "is_cuda", False)
    )


def on_host(item: Any) -> Any:
    """Copy a CuPy or cuDF object, or a CUDA tensor, to the host. Anything else is returned as it is."""
    if (library := _library_name(item)) == "torch" and is_on_device(item):
        return item.numpy(force=True)
    return item.get() if library == "cupy" else item.to_pandas() if library == "cudf" else item


def in_native_byte_order(table: object) -> Any:
    """Convert an array of the other byte order, as from a FITS file, whose bytes native code would misread."""
    if isinstance(table, np.ndarray) and not table.dtype.isnative:
        return table.astype(table.dtype.newbyteorder())
    return table


def rows_of(table: Any, start: int, stop: int) -> Any:
    """Slice any table by position."""
    return getattr(table, "iloc", table)[start:stop]


def mapping_of(table: object) -> mmap.mmap | None:
    """Find the file mapping behind a memmap or its view, unless it is copy-on-write and holds changes of its own."""
    while isinstance(table, np.ndarray):
        if isinstance(table.base, mmap.mmap):
            return table.base if getattr(table, "mode", "c") != "c" else None
        table = table.base
    return None


def forget_pages(table: object) -> None:
    """Drop what has been read of a memmap, which stays resident until the kernel is told that the file will do."""
    if (mapping := mapping_of(table)) is not None and hasattr(mmap, "MADV_DONTNEED"):
        with contextlib.suppress(OSError):
            mapping.madvise(mmap.MADV_DONTNEED)


def _library_name(item: object) -> str:
    return type(item).__module__.partition(".")[0]
