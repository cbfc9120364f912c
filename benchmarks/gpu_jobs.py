"""The jobs of `make gpu-check`, each for a process of its own: python -m benchmarks.gpu_jobs JOB SIDE ROWS DEVICE"""

import functools
import os
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

RESULT = "result: "
_MIB = 2**20
_BOTH = ("safefit", "upstream")
_NEED_BOTORCH = dict.fromkeys(_BOTH, ("botorch",))

Work = Callable[[], str]


class Job(NamedTuple):
    """`prepare(side, rows, device)` returns the work to measure. `seconds` is for one side, imports included."""

    title: str
    prepare: Callable[[str, int, str], Work]
    rows: int
    seconds: int
    sides: tuple[str, ...] = _BOTH
    needs: Mapping[str, tuple[str, ...]] = _NEED_BOTORCH
    warms_up: bool = True


class Skipped(Exception):
    pass


def _data(rows: int, dtype: str, device: str, columns: int = 10) -> list[Any]:
    import torch

    from benchmarks.problems import synthetic

    return [tensor.to(device) for tensor in synthetic(rows, columns, getattr(torch, dtype))]


def _single_task(rows: int, device: str) -> Any:
    from botorch.models import SingleTaskGP
    from gpytorch.mlls import ExactMarginalLogLikelihood

    X, y = _data(rows, "float64", device)
    model = SingleTaskGP(X, y[:, None])
    return ExactMarginalLogLikelihood(model.likelihood, model)


def _product(side: str, rows: int, device: str) -> Work:
    import torch

    from safefit._gp.kernels.products.select import PRODUCTS
    from safefit._gp.kernels.stationary import RBF, StationaryTiles
    from safefit._gp.kernels.tiles import Tiling

    if device == "cpu" and side != "torch tiles":
        raise Skipped("it is checked on CUDA only")
    product, z = next(each for each in PRODUCTS if each.name == side), _data(rows, "float32", device)[0]
    if (failure := product.failure(z.device)) is not None:
        raise RuntimeError(failure)
    tiles, vectors = StationaryTiles(RBF, z, z.new_ones(()), Tiling(16384, 4096)), torch.ones_like(z[None, :, :1])
    return lambda: f"mean entry {float(product.matmul(tiles, vectors.repeat(1, 1, 11)).mean()) / rows:.5f}"


def _matrix_free_step(side: str, rows: int, device: str) -> Work:
    from gpytorch.kernels import ScaleKernel, keops

    import safefit
    from benchmarks.problems import one_step, plain_exact

    mll = plain_exact(*_data(rows, "float32", device), ScaleKernel(keops.RBFKernel()))

    def work() -> str:
        loss = one_step(side, mll, 4 * 2**30)
        return f"loss {loss:.4f}" + (f"; {safefit.report(mll).details}" if side == "safefit" else "")

    return work


def _loader_case(side: str, rows: int, device: str) -> Work:
    import safefit
    from benchmarks.problems import fitter, loader_case, loader_case_rmse

    model, mll, loader = loader_case(max(8, 4096 * rows // 100_000), rows)
    model.to(device)

    def work() -> str:
        if side == "safefit":
            safefit.fit_gpytorch_mll(mll, data_loader=loader)
        else:  # Its default would not end in time, and it does not move the batches.
            batches = [[tensor.to(device) for tensor in batch] for batch in loader]
            fitter("botorch")(mll, data_loader=batches, optimizer_kwargs={"step_limit": len(batches)})
        return f"RMSE {loader_case_rmse(safefit.to_cpu(model)):.3f} (noise: 0.14)" + ", one epoch" * (side != "safefit")

    return work


def _exact_step(side: str, rows: int, device: str) -> Work:
    from benchmarks.problems import one_step

    mll = _single_task(rows, device)
    return lambda: f"loss {one_step(side, mll):.4f}"


def _small_fits(side: str, rows: int, device: str) -> Work:
    import gc

    from benchmarks.problems import fitter

    fit = functools.partial(fitter(side), to_cpu=False) if side == "safefit" else fitter("botorch")
    mlls, collecting = [_single_task(rows, device) for _ in range(3)], []

    def time_collections(phase: str, info: dict[str, int]) -> None:
        collecting.append(time.perf_counter() * (-1 if phase == "start" else 1) * (info["generation"] == 2))

    def work() -> str:
        gc.callbacks.append(time_collections)
        for mll in mlls:
            fit(mll)
        gc.callbacks.remove(time_collections)
        return f"of which {sum(collecting):.2f} s in full collections"

    return work


def _prediction(side: str, rows: int, device: str) -> Work:
    import safefit

    model, points = _single_task(500, device).model.requires_grad_(False), 0.9 * _data(rows, "float64", device)[0]
    predict = functools.partial(safefit.predict, model) if side == "safefit" else model.posterior
    return lambda: f"mean variance {float(predict(points).variance.mean()):.5f}"


def _boosting(side: str, rows: int, device: str) -> Work:
    import numpy as np
    import xgboost

    import safefit

    X, limit = np.random.default_rng(0).normal(size=(rows, 50)).astype("float32"), 1024 * _MIB
    settings = {"n_estimators": 3, "max_depth": 12, "device": device}
    model = (
        safefit.XGBRegressor(memory_limit=limit, **settings) if side == "safefit" else xgboost.XGBRegressor(**settings)
    )

    def work() -> str:
        text = f"R² {model.fit(X, X[:, 0] * X[:, 1]).score(X[:1000], X[:1000, 0] * X[:1000, 1]):.4f}"
        if side != "safefit":
            return text
        if (made := safefit.report(model)).peak_bytes > limit:
            raise RuntimeError(f"It took {made.peak_bytes / _MIB:,.0f} MiB on {made.device}, which is past its limit.")
        return f"{text}; its own report has {made.peak_bytes / _MIB:,.0f} MiB on {made.device}"

    return work


def _two_ranks(side: str, rows: int, device: str) -> Work:
    import torch

    if device != "cpu" and torch.cuda.device_count() < 2:
        raise Skipped("NCCL needs a card for each rank, and there is one")

    def work() -> str:
        with tempfile.TemporaryDirectory() as folder:
            torch.multiprocessing.spawn(_one_rank, (folder, rows, device), nprocs=2)
        return "both ranks have one process's loss"

    return work


def _one_rank(rank: int, folder: str, rows: int, device: str) -> None:
    import torch
    from gpytorch.kernels import ScaleKernel, keops

    import safefit
    from benchmarks.problems import plain_exact

    if device != "cpu":
        torch.cuda.set_device(device := f"cuda:{rank}")
    for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        os.environ.setdefault(name, "lo")
    backend = "gloo" if device == "cpu" else "nccl"
    torch.distributed.init_process_group(backend, f"file://{folder}/store", world_size=2, rank=rank)
    losses = []
    for group in (None, torch.distributed.group.WORLD):
        mll = plain_exact(*_data(rows, "float64", device), ScaleKernel(keops.RBFKernel()))
        steps = safefit.train_steps(mll, torch.optim.Adam(mll.parameters(), lr=0.1), 2, process_group=group)
        losses.append([step.loss for step in steps])
    torch.distributed.destroy_process_group()
    torch.testing.assert_close(*losses, rtol=1e-3, atol=1e-3)


# The founding cases come first, so that they have the time.
JOBS = {
    "million": Job("Matrix-free step, n = {}", _matrix_free_step, 1_000_000, 90, needs={"upstream": ("pykeops",)}),
    "loader": Job("Loader case, {} rows", _loader_case, 100_000, 60),
    "product": Job(
        "RBF matrix × 11 vectors, n = {}",
        _product,
        200_000,
        40,
        ("Triton", "KeOps", "torch tiles"),
        {"Triton": ("triton",), "KeOps": ("pykeops",)},
    ),
    "exact": Job("Exact loss and gradient, n = {}", _exact_step, 8000, 30),
    "small": Job("Three fits of {} rows", _small_fits, 200, 40),
    "predict": Job("Variances at {} points", _prediction, 20_000, 30),
    "boosting": Job(
        "XGBoost inside 1 GiB, {} rows", _boosting, 1_000_000, 40, needs=dict.fromkeys(_BOTH, ("xgboost",))
    ),
    "ranks": Job("Two ranks, n = {}", _two_ranks, 20_000, 60, ("safefit",), {}, warms_up=False),
}


def measure(job: Job, side: str, rows: int, device: str) -> str:
    """Time the work after a small warm-up. On CUDA, add the peak of torch's own memory."""
    import torch

    if job.warms_up:
        job.prepare(side, min(rows, 1000), device)()
    work, on_cuda = job.prepare(side, rows, device), device != "cpu"
    if on_cuda:
        torch.cuda.synchronize()
        torch.cuda.reset_peak_memory_stats()
    held, started = torch.cuda.memory_allocated() if on_cuda else 0, time.perf_counter()
    text = work()
    if not on_cuda:
        return f"{time.perf_counter() - started:.2f} s, {text}"
    torch.cuda.synchronize()
    return (
        f"{time.perf_counter() - started:.2f} s, {(torch.cuda.max_memory_allocated() - held) / _MIB:,.0f} MiB, {text}"
    )


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    name, side, rows, device = sys.argv[1:]
    try:
        print(f"\n{RESULT}{measure(JOBS[name], side, int(rows), device)}")
    except Skipped as reason:
        print(f"\n{RESULT}skipped: {reason}")
