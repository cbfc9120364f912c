"""Lazy predictions for Dask's arrays and DataFrames."""

from collections.abc import Callable, Iterator

import dask
import dask.array as da
import numpy as np

from safefit._boosting.dask.collections import lined_up
from safefit._boosting.upstream import RECODES_CATEGORIES
from safefit._tables.arrays import Table
from safefit._tables.frames import Frame


def mapped(model: object, predict: Callable[..., np.ndarray], X: Frame, margin: Frame, empty: np.ndarray) -> da.Array:
    """Make a lazy array of `predict(model, part)` for each part of X. `empty` is the result for no rows."""
    rows = lined_up({"data": X, "base_margin": margin}, categories=not RECODES_CATEGORIES)
    X, margin = rows["data"], rows.get("base_margin")
    shared, parts = dask.delayed(model, traverse=False), np.ravel(X.to_delayed())
    margins = [None] * len(parts) if margin is None else np.ravel(margin.to_delayed())
    lengths = X.chunks[0] if isinstance(X, da.Array) else [np.nan] * len(parts)
    task = dask.delayed(_predict_part)
    blocks = [
        da.from_delayed(task(shared, predict, part, own, empty), (length, *empty.shape[1:]), empty.dtype)
        for part, own, length in zip(parts, margins, lengths, strict=True)
    ]
    return da.concatenate(blocks)


def fetched(X: Frame, lazy: da.Array) -> tuple[int, Iterator[np.ndarray]]:
    """Count the rows of X, and bring the parts of its predictions here one at a time."""
    rows = (
        sum(dask.compute(*map(dask.delayed(len), np.ravel(X.to_delayed())))) if np.isnan(lazy.shape[0]) else len(lazy)
    )
    return rows, (part.compute() for part in np.ravel(lazy.to_delayed()))


def _predict_part(
    model: object, predict: Callable[..., np.ndarray], part: Table, margin: Table | None, empty: np.ndarray
) -> np.ndarray:
    if not part.shape[0]:
        return empty
    given = {} if margin is None else {"base_margin": margin}
    return predict(model, part, **given).reshape(part.shape[0], *empty.shape[1:])
