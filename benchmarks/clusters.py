"""Two single-threaded ranks against one, and searches as Dask and joblib jobs."""

import contextlib
import functools
import os
import tempfile
import time
from typing import Any

import numpy as np

import safefit
from benchmarks.boosting import synthetic
from benchmarks.harness import MIB, Rows, fresh, settled


def rows() -> Rows:
    yield from ranks()
    yield from searches()


def ranks() -> Rows:
    from tests.support.ranks import Ranks

    jobs = {
        "Matrix-free step, n = 30,000": _matrix_free_step,
        "Variational pass, 1,000,000 rows": functools.partial(_variational_fit, only_q=True),
        "Whole variational fit": _variational_fit,
    }
    for job, work in jobs.items():
        times = []
        for size in (1, 2):
            with tempfile.TemporaryDirectory() as folder, contextlib.closing(Ranks(folder, size, 1200)) as started:
                times.append(started.run(work, size)[0])
        (alone, expected), (shared, loss) = times
        yield (
            job,
            f"1 rank: {alone:.1f} s, loss {expected:.5f}",
            f"2 ranks: {shared:.1f} s, loss {loss:.5f}: {alone / shared:.2f} times as fast",
        )


def searches() -> Rows:
    for engine in ("Dask", "joblib"):
        theirs, ours = (fresh(_search, engine, library) for library in ("xgboost", "safefit"))
        yield f"Most growth of a {engine} worker over 200 fits", f"{theirs / MIB:.1f} MiB", f"{ours / MIB:.1f} MiB"


def _matrix_free_step(rank: int, group: Any, size: int) -> tuple[float, float]:
    import gpytorch
    import torch

    from tests.support import zoo

    def step(count: int) -> tuple[float, float]:
        _, mll = zoo.plain(*zoo.data(count, 10, dtype=torch.float32))
        with gpytorch.settings.max_cholesky_size(100), gpytorch.settings.fast_computations(log_prob=True):
            list(safefit.train_steps(mll, torch.optim.Adam(mll.parameters()), 1, process_group=group))
        return safefit.report(mll).seconds, safefit.report(mll).loss or 0

    step(1000)
    return min(step(30_000) for _ in range(2))


def _variational_fit(rank: int, group: Any, size: int, only_q: bool = False) -> tuple[float, float]:
    import torch
    from torch.utils.data import DataLoader, TensorDataset

    from tests.support import zoo

    def fit(count: int, inducing: int) -> tuple[float, float]:
        X, Y = zoo.data(count, 8, dtype=torch.float32)
        _, mll = zoo.plain_variational(X, Y, inducing)
        for name, parameter in mll.named_parameters():
            parameter.requires_grad_(not only_q or "distribution" in name)
        started = time.perf_counter()
        loader = DataLoader(TensorDataset(X[rank::size], Y[rank::size]), 4096)
        safefit.fit_gpytorch_mll(mll, data_loader=loader, process_group=group)
        return time.perf_counter() - started, safefit.report(mll).loss or 0

    fit(200, 4)
    return min(fit(1_000_000, 256) for _ in range(2))


def _trial(library: str, trial: int) -> tuple[Any, int, int]:
    X, y = synthetic(20_000, 20)
    model = __import__(library).XGBClassifier(n_estimators=20, max_depth=3 + trial % 4, n_jobs=1)
    model.fit(X[:5000], y[:5000] > trial / 200).predict_proba(X)
    return model, os.getpid(), settled()


def _search(engine: str, library: str) -> float:
    """From each worker's tenth fit to its last. The caller keeps every model."""
    if engine == "Dask":
        from distributed import Client

        with Client(n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None) as client:
            batches = (client.map(_trial, [library] * 10, range(start, start + 10)) for start in range(0, 200, 10))
            results = [result for futures in batches for result in client.gather(futures)]
    else:
        from joblib import Parallel, delayed
        from joblib.externals.loky import get_reusable_executor

        results = Parallel(2)(delayed(_trial)(library, trial) for trial in range(200))
        get_reusable_executor().shutdown()
    sizes = [np.array([size for _, pid, size in results if pid == worker]) for worker in {pid for _, pid, _ in results}]
    return max(each[-1] - each[10] for each in sizes)
