"""Files, datasets and lazy queries as chunks that a `Predictor` takes."""

import sys
from collections.abc import Iterator
from importlib.util import find_spec
from typing import Any

import numpy as np
from narwhals.dependencies import is_polars_lazyframe

from safefit._boosting.data import encoding
from safefit._boosting.data.named import columns_named
from safefit._boosting.data.scans import require_like
from safefit._boosting.predict.inputs import Chunked, Features
from safefit._boosting.predict.predictor import Predictor
from safefit._core.errors import FallbackWarning, MemoryBudgetError, warn
from safefit._core.memory.host import HOST
from safefit._tables.arrays import rows_of
from safefit._tables.frames import Frame, listed
from safefit._tables.pipelines import SAMPLE_ROWS, Transformers
from safefit._tables.scans import numbers
from safefit._tables.scans.base import Batch, Scan, regrouped
from safefit._tables.scans.opening import open_scan
from safefit._tables.scans.spill import overrun, within
from safefit._tables.slicing import Allowance


def from_scan(
    source: Any, predictor: Predictor, steps: Transformers | None, allowance: Allowance, base_margin: Any = None
) -> Chunked:
    """Read the columns that the model or its Pipeline names, and no others. `base_margin` may name more."""
    start, scan, margins = HOST.used(), open_scan(source), columns_named(base_margin)
    columns = (steps.columns_among(list(scan.types)) if steps else predictor.names) or scan.columns_without(margins)
    if not steps and len(columns) != predictor.columns:
        raise ValueError(
            f"The model takes {predictor.columns} columns and has no names for them, but {scan.name} has "
            f"{len(columns)}: {listed(columns)}. Pass a dataset or a LazyFrame with only its columns, in its order."
        )
    scan, budget = _within(scan, list(dict.fromkeys(columns + margins)), allowance)
    rows = scan.count_rows()
    if message := overrun(scan, allowance.budget):
        warn(message, FallbackWarning)
    # Loading the readers' code, and running a query, have taken some of the budget for good.
    held = scan.reading_bytes(columns, budget) + min(max(0, HOST.used() - start), allowance.budget // 4)
    allowance = allowance._replace(held=held)
    if steps:
        return Chunked(rows, _transformed(source, scan, columns, predictor, steps, allowance))

    def offered(column: str) -> list[Any]:
        return numbers.levels_in(scan, [column], budget)[column]

    known = encoding.known_to(predictor.booster, columns, offered)
    unnamed = {at for at, kind in enumerate(predictor.booster.feature_types or ()) if kind == "c"} - known.keys()
    for at, column in enumerate([*columns, *margins]):
        if at in unnamed and numbers.is_category(scan.types[column]):
            remedy = "but the model has no names for its categories. Give their codes, or fit it from a file."
            raise numbers.wrong_type(scan, column, remedy)
        require_like(scan, column, True, known.get(at))
    if base_margin is not None and not margins and len(base_margin) != rows:
        raise ValueError(f"{scan.name} has {rows:,} rows, but base_margin has {len(base_margin):,}.")
    cost = predictor.cost(np.empty((0, 0), np.float32))
    size = allowance.rows(cost._replace(row=cost.row + 8 * len(columns)), rows)

    def chunks() -> Iterator[tuple[np.ndarray, Any]]:
        categories = {columns[at]: levels for at, levels in known.items()}
        with encoding.as_xgboost_error():
            for index, values in enumerate(numbers.matrices(scan, columns + margins, categories, size, budget)):
                if margins:
                    yield values[:, : len(columns)], np.ascontiguousarray(values[:, len(columns) :])
                else:
                    yield (
                        values,
                        None if base_margin is None else rows_of(base_margin, index * size, (index + 1) * size),
                    )

    return Chunked(rows, chunks())


def _within(scan: Scan, columns: list[str], allowance: Allowance) -> tuple[Scan, int]:
    try:
        return within(scan, columns, allowance.budget, is_alone=True), allowance.budget
    except MemoryBudgetError as error:
        if allowance.strict:
            raise
        needed = error.needed
    return within(scan, columns, needed), needed


def _transformed(
    source: Any,
    scan: Scan,
    columns: list[str],
    predictor: Predictor,
    steps: Transformers,
    allowance: Allowance,
) -> Iterator[tuple[Any, None]]:
    def as_frame(batch: Batch) -> Frame:
        if is_polars_lazyframe(source):
            return sys.modules["polars"].from_arrow(batch)
        return batch.to_pandas(use_threads=False) if find_spec("pandas") else batch

    def frames(rows: int) -> Iterator[Frame]:
        batches = scan.batches(columns, min(rows, scan.batch_rows(columns, allowance.budget)))
        return map(as_frame, regrouped((batch for _, batch in batches), rows))

    if (sample := next(frames(SAMPLE_ROWS), None)) is None:
        return
    cost, features = steps.cost(sample, predictor.cost), Features(predictor, predictor.names)
    cost = cost._replace(row=cost.row + 3 * scan.row_bytes(columns))
    for frame in frames(allowance.rows(cost, scan.count_rows())):
        yield features(steps(frame)), None
