"""The kinds of table that the boosting jobs draw from. Each is made from the same float32 values."""

import os
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import scipy.sparse

VALUES_A_SPARSE_ROW = 12
CATEGORICAL = ("categories", "arrow categories")
SPARSE = ("csr", "csc")


def _frame(X: np.ndarray) -> pd.DataFrame:
    return pd.DataFrame(X).add_prefix("c")


def _with_gaps(X: np.ndarray, random: np.random.Generator, *_: object) -> np.ndarray:
    return np.where(random.random(X.shape, np.float32) < random.random(X.shape[1]), np.nan, X)


def _one_hot(X: np.ndarray, *_: object) -> np.ndarray:
    width = min(20, X.shape[1])
    winners = (1000 * np.abs(X[:, ::width])).astype(int) % width
    return (np.repeat(winners, width, 1)[:, : X.shape[1]] == np.arange(X.shape[1]) % width).astype(np.float32)


def _mixed(X: np.ndarray, *_: object) -> pd.DataFrame:
    frame = _frame(20 * X)
    return frame.astype({name: ("float64", "int64", "int16")[at % 3] for at, name in enumerate(frame)})


def _categories(X: np.ndarray, random: np.random.Generator, levels: int, *_: object) -> pd.DataFrame:
    frame, names = _frame(X), [f"v{level}" for level in range(levels)]
    for name in frame.columns[:10:2]:
        codes = (frame[name].rank(method="first").to_numpy() - 1) * levels // len(X)
        frame[name] = pd.Categorical.from_codes(random.permutation(levels)[codes.astype(int)], names)
    return frame


def _memmap(X: np.ndarray, _: object, __: object, folder: str) -> np.ndarray:
    np.save(path := os.path.join(folder, f"{len(X)}.npy"), X)
    return np.load(path, "r")


def _parquet(X: np.ndarray, _: object, __: object, folder: str) -> str:
    pq.write_table(pa.Table.from_pandas(_frame(X)), path := os.path.join(folder, f"{len(X)}.parquet"))
    return path


# From the values, a generator, a number of levels and a temporary folder.
KINDS: dict[str, Callable[..., Any]] = {
    "float32": lambda X, *_: X,
    "float64 by columns": lambda X, *_: np.asfortranarray(X, np.float64),
    "float16": lambda X, *_: X.astype(np.float16),
    "uint8": lambda X, *_: (8 + 3 * X).clip(0).astype(np.uint8),
    "missing": _with_gaps,
    "one-hot": _one_hot,
    "memmap": _memmap,
    "batches": lambda X, *_: X,
    "pandas": _mixed,
    "categories": _categories,
    "arrow categories": lambda *args: pa.Table.from_pandas(_categories(*args)),
    "arrow": lambda X, *_: pa.Table.from_pandas(_frame(X)),
    "polars": lambda X, *_: pl.from_numpy(X),
    "lazy": lambda X, *_: pl.from_numpy(X).lazy().select(pl.all() * 2),
    "parquet": _parquet,
}


def table(kind: str, rows: int, columns: int, levels: int, folder: str) -> tuple[Any, np.ndarray]:
    """Make a table, and the few values of each row that its targets may depend on."""
    random = np.random.default_rng(0)
    X = random.standard_normal((rows, min(columns, VALUES_A_SPARSE_ROW) if kind in SPARSE else columns), np.float32)
    signal = X[:, np.arange(3) % X.shape[1]].astype(np.float64)
    if kind not in SPARSE:
        return KINDS[kind](X, random, levels, folder), signal
    stride = columns // X.shape[1]  # Each value has a band of columns, whose first are the fullest.
    places = stride * np.arange(X.shape[1]) + (stride * random.random(X.shape) ** 3).astype(np.int32)
    starts = np.arange(0, X.size + 1, X.shape[1])
    return scipy.sparse.csr_matrix((X.ravel(), places.ravel(), starts), (rows, columns)).asformat(kind), signal
