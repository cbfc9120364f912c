"""XGBoost from a Parquet file to predictions, beside reading the table whole."""

import tempfile
import zlib
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.boosting import synthetic
from benchmarks.harness import MIB, Cost, Rows, fresh, fresh_process, measured

_FOUNDING_ROWS, _COLUMNS, _ROUNDS = 11_664_400, 36, 20
_PREDICTED_ROWS, _PREDICTION_LIMIT, _REPEATS = 1_000_000, "64MiB", 2
_PREDICTIONS = {
    "array": "`predict_proba` of an array",
    "file": "`predict_proba` of a Parquet file (upstream reads it whole)",
    "Pipeline": "`predict_proba` of a frame, through a Pipeline",
    "apply": "`apply` of an array",
    "contributions": "Contributions of 2% of its rows",
}


def rows() -> Rows:
    yield from training()
    yield from predictions()


def training(count: int = _FOUNDING_ROWS) -> Rows:
    with tempfile.TemporaryDirectory(dir="/var/tmp") as folder:
        fresh(_write, path := Path(folder, "table.parquet"), count)
        theirs, ours = (fresh(_train, path, is_ours) for is_ours in (False, True))
    yield f"{_ROUNDS} rounds from {count:,} × {_COLUMNS} in Parquet (safefit: inside 1 GiB)", *_cells(theirs, ours)


def predictions(count: int = _PREDICTED_ROWS) -> Rows:
    with tempfile.TemporaryDirectory(dir="/var/tmp") as folder:
        fresh(_write, path := Path(folder, "table.parquet"), count)
        for job, title in _PREDICTIONS.items():
            with fresh_process() as first, fresh_process() as second:
                runs = [(first(_predict, path, job, False), second(_predict, path, job, True)) for _ in range(_REPEATS)]
            theirs, ours = (_quickest_and_largest(side) for side in zip(*runs, strict=True))
            result = f"a result of {ours[2] / MIB:.0f} MiB"
            yield f"{title}, {count:,} × {_COLUMNS} (safefit: {_PREDICTION_LIMIT} and {result})", *_cells(theirs, ours)


def _quickest_and_largest(runs: tuple[tuple[Cost, int, int], ...]) -> tuple[Cost, int, int]:
    return Cost(min(run[0].seconds for run in runs), max(run[0].peak for run in runs)), *runs[0][1:]


def _cells(theirs: tuple[Any, ...], ours: tuple[Any, ...]) -> tuple[str, str]:
    same = "same predictions" if ours[1] == theirs[1] else "OTHER PREDICTIONS"
    return str(theirs[0]), f"{ours[0]}: {ours[0].seconds / theirs[0].seconds:.2f} times the time, {same}"


def _frame(count: int, seed: int) -> Any:
    import pandas as pd

    X, y = synthetic(count, _COLUMNS, seed)
    return pd.DataFrame(X).add_prefix("x").assign(label=y)


def _write(path: Path, count: int) -> None:
    """Write row groups of pyarrow's default size."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    with pq.ParquetWriter(path, pa.Schema.from_pandas(_frame(1, 0), preserve_index=False)) as writer:
        for start in range(0, count, 2**20):
            writer.write_table(pa.Table.from_pandas(_frame(min(2**20, count - start), start), preserve_index=False))


def _train(path: Path, is_ours: bool) -> tuple[Cost, int]:
    import pandas as pd
    import xgboost

    import safefit

    settings, kind = {"max_depth": 5, "n_estimators": _ROUNDS}, safefit.XGBRegressor
    with measured() as cost:
        if is_ours:
            model = kind(**settings, memory_limit="1GiB").fit(path, "label")
        else:
            X = pd.read_parquet(path)
            y = X.pop("label")
            model = xgboost.XGBRegressor(**settings).fit(X, y)
    return cost, zlib.crc32(model.predict(_frame(100_000, 1).drop(columns="label")))


def _predict(path: Path, job: str, is_ours: bool) -> tuple[Cost, int, int]:
    import pandas as pd
    import pyarrow as pa
    import xgboost
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    import safefit

    sample, trees = _frame(5000, 1), xgboost.XGBClassifier()
    labels, names = sample.pop("label") > 0, list(sample)
    model = make_pipeline(StandardScaler(), trees) if job == "Pipeline" else trees
    model.fit(sample if job in ("file", "Pipeline") else sample.to_numpy(), labels)
    safefit.predict(model, sample)
    X = path if job == "file" else pd.read_parquet(path, columns=names)
    if job not in ("file", "Pipeline"):
        X = np.ascontiguousarray(X[: len(X) // 50] if job == "contributions" else X)
    method = job if job in ("apply", "contributions") else "predict_proba"
    pa.default_memory_pool().release_unused()
    with measured() as cost:
        if is_ours:
            result = safefit.predict(model, X, method=method, memory_limit=_PREDICTION_LIMIT).mean
        elif job == "contributions":
            result = model.get_booster().predict(xgboost.DMatrix(X), pred_contribs=True)
        else:
            result = getattr(model, method)(pd.read_parquet(X, columns=names) if job == "file" else X)
    return cost, zlib.crc32(np.ascontiguousarray(result)), result.nbytes
