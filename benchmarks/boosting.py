"""The XGBoost estimators: deep trees, ordinary fits, folds, streaming and a search."""

import importlib
import tempfile
import time
import zlib
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.harness import MIB, Cost, Rows, compared, fresh, fresh_process, measured, settled

LIBRARIES = "xgboost", "safefit"
_FOLD_ROWS, _FOLD_COLUMNS = 11_664_400, 36


def rows() -> Rows:
    yield from deep()
    yield from ordinary()
    yield from search()
    yield from folds()


def deep() -> Rows:
    for rounds in (2, 10):
        (theirs, expected), (ours, predicted) = (fresh(_deep, library, rounds) for library in LIBRARIES)
        job = f"30,000 × 150 at depth 13, {rounds} rounds"
        yield job, str(theirs), f"{compared(ours, theirs)}, {_same(predicted, expected)}"


def ordinary() -> Rows:
    with fresh_process() as first, fresh_process() as second:
        runs = [(first(_ordinary, "xgboost"), second(_ordinary, "safefit")) for _ in range(6)]
    (theirs, expected), (ours, predicted) = (min(side) for side in zip(*runs, strict=True))
    result = f"{ours:.3f} s ({ours / theirs:.2f} times), {_same(predicted, expected)}"
    yield "100 rounds at depth 6 on 100,000 flights", f"{theirs:.3f} s", result


def search() -> Rows:
    (theirs, expected), (ours, predicted) = (fresh(_search, library) for library in LIBRARIES)
    yield "200 kept classifiers, each having predicted 100,000 rows", theirs, f"{ours}, {_same(predicted, expected)}"


def folds() -> Rows:
    with tempfile.TemporaryDirectory(dir="/var/tmp") as folder:
        fresh(_write_table, Path(folder))
        (theirs, expected), (ours, predicted) = (fresh(_folds, library, Path(folder)) for library in LIBRARIES)
        yield "Five kept folds of 11,664,400 × 36", theirs, f"{ours}, {_same(predicted, expected)}"
        (theirs, expected), (ours, predicted) = (fresh(_from_disk, library, Path(folder)) for library in LIBRARIES)
        yield "The whole table as a memmap (safefit: inside 1 GiB)", theirs, f"{ours}, {_same(predicted, expected)}"


def synthetic(count: int, columns: int, seed: int = 0) -> tuple[np.ndarray, np.ndarray]:
    random = np.random.default_rng(seed)
    X = random.normal(size=(count, columns))
    return X, X[:, 0] * X[:, 1] + np.sin(X[:, 2]) + random.normal(size=count)


def _estimator(library: str, kind: str = "XGBRegressor", **parameters: Any) -> Any:
    made = getattr(importlib.import_module(library), kind)
    X, y = synthetic(2000, 3)
    made(n_estimators=2).fit(X, y > 0).predict(X)
    return made(**parameters)


def _same(predicted: Any, expected: Any) -> str:
    return "same predictions" if predicted == expected else "OTHER PREDICTIONS"


def _deep(library: str, rounds: int) -> tuple[Cost, int]:
    model, random = _estimator(library, max_depth=13, n_estimators=rounds), np.random.default_rng(0)
    X = random.normal(size=(30_000, 150))
    y = X @ random.normal(size=150)
    with measured() as cost:
        model.fit(X, y)
    return cost, zlib.crc32(model.predict(synthetic(10_000, 150, 1)[0]))


def _ordinary(library: str) -> tuple[float, int]:
    from benchmarks.problems import real_table

    X, y = (tensor.numpy() for tensor in real_table("flights", 100_000)[:2])
    model, times = _estimator(library), []
    for _ in range(4):
        started = time.perf_counter()
        model.fit(X, y)
        times.append(time.perf_counter() - started)
    return min(times), zlib.crc32(model.predict(X))


def _search(library: str) -> tuple[str, int]:
    X, y = synthetic(100_000, 20)
    kind, kept, mark = type(_estimator(library, "XGBClassifier")), [], 0
    start = settled()
    for trial in range(200):
        kept.append(kind(n_estimators=20, max_depth=3 + trial % 4).fit(X[:5000], y[:5000] > trial / 200))
        mark = zlib.crc32(np.ascontiguousarray(kept[-1].predict_proba(X)), mark)
    grown = settled()
    copies = [model.get_booster().copy() for model in kept]
    return f"{(grown - start) / MIB:.0f} MiB held; {len(copies)} copies take {(settled() - grown) / MIB:.0f} MiB", mark


def _write_table(folder: Path) -> None:
    X = np.lib.format.open_memmap(folder / "X.npy", "w+", np.float64, (_FOLD_ROWS, _FOLD_COLUMNS))
    y, part = np.empty(_FOLD_ROWS), _FOLD_ROWS // 100
    for index in range(100):
        span = slice(index * part, (index + 1) * part)
        X[span], y[span] = synthetic(part, _FOLD_COLUMNS, index)
    X.flush()
    np.save(folder / "y.npy", y)


def _folds(library: str, folder: Path) -> tuple[str, int]:
    X, y, kept, mark = np.load(folder / "X.npy"), np.load(folder / "y.npy"), [], 0
    kind, fold = type(_estimator(library)), _FOLD_ROWS // 6
    start = settled()
    with measured() as cost:
        for end in range(fold, 6 * fold, fold):
            kept.append(kind(max_depth=5, n_estimators=100).fit(X[:end], y[:end]))
            mark = zlib.crc32(kept[-1].predict(X[end : end + fold]), mark)
    return f"{cost}, {(settled() - start) / MIB:.1f} MiB held afterwards", mark


def _from_disk(library: str, folder: Path) -> tuple[str, int]:
    X, y = np.load(folder / "X.npy", "r"), np.load(folder / "y.npy", "r")
    model = _estimator(
        library, max_depth=5, n_estimators=100, **{"memory_limit": "1GiB"} if library == "safefit" else {}
    )
    with measured() as cost:
        model.fit(X, y)
    return str(cost), zlib.crc32(model.predict(X[::100]))
