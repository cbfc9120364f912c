"""`make gpu-check`: the GPU tests and the GP benchmarks on CUDA, as a table for a bug report. It needs no network."""

import argparse
import functools
import re
import subprocess
import sys
import time
from collections.abc import Callable
from importlib.util import find_spec
from typing import Any

import safefit
from safefit._cli.doctor import installed_versions

_TOTAL_SECONDS, _TEST_SECONDS, _JOB_SECONDS = 450, 200, 45


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda", help="'cpu' tries the command itself where there is no GPU")
    parser.add_argument("--scale", type=float, default=1.0, help="shrinks the benchmarks' data")
    options, deadline = parser.parse_args(), time.monotonic() + _TOTAL_SECONDS
    if (hardware := _hardware(options.device)) is None:
        print("Skipped: there is no CUDA device that torch can use. See: python -m safefit doctor")
        return
    print(hardware, *(f"{name} {version}" for name, version in installed_versions().items() if version), sep=", ")
    print(f"\n| Check | Upstream | safefit |\n|---|---|---|\n| `pytest -m gpu` | | {(tests := _tests())} |", flush=True)
    has_failed = "failed" in tests
    for name, (job, rows, needs) in _JOBS.items():
        count, cells = max(200, int(rows * options.scale)), []
        for library in ("upstream", "safefit"):
            seconds = min(_JOB_SECONDS, deadline - time.monotonic())
            skipped = f"{needs} is not installed" if find_spec(needs) is None else "out of time" if seconds < 10 else ""
            cells.append(f"skipped: {skipped}" if skipped else _attempt(job, library, count, options.device, seconds))
        has_failed |= cells[-1].startswith("failed")
        print(f"| {name.format(f'{count:,}')} | {' | '.join(cells)} |", flush=True)
    sys.exit(has_failed)


def _hardware(device: str) -> str | None:
    import torch

    if device == "cpu":
        return "CPU only"
    return f"{torch.cuda.get_device_name()}, CUDA {torch.version.cuda}" if torch.cuda.is_available() else None


def _tests() -> str:
    if missing := [name for name in ("pytest", "hypothesis") if find_spec(name) is None]:
        return f"skipped: {' and '.join(missing)} not installed"
    options = ["-m", "gpu", "-q", "-rfE", "--tb=no", "-o", "addopts=", "--continue-on-collection-errors"]
    try:
        done = subprocess.run(
            [sys.executable, "-m", "pytest", *options], capture_output=True, text=True, timeout=_TEST_SECONDS
        )
    except subprocess.TimeoutExpired:
        return f"failed to end in {_TEST_SECONDS} s"
    counts = re.findall(r"\d+ (?:passed|failed|skipped)", done.stdout) or ["failed to start"]
    names = [f"`{name}`" for name in re.findall(r"^FAILED (\S+)", done.stdout, re.MULTILINE)]
    unloaded = [f"{name} did not load" for name in re.findall(r"^ERROR (\S+)", done.stdout, re.MULTILINE)]
    return ", ".join(counts + names + unloaded)


def _attempt(job: Callable[..., Any], library: str, rows: int, device: str, seconds: float) -> str:
    try:
        return safefit.isolated(_measured, job, library, rows, device, timeout=seconds)
    except TimeoutError:
        return f"over {seconds:.0f} s"
    except Exception as error:
        return f"failed: {type(error).__name__}: {str(error).partition(chr(10))[0][:120].replace('|', '/')}"


def _measured(job: Callable[..., Any], library: str, rows: int, device: str) -> str:
    import os
    import warnings

    import torch

    warnings.simplefilter("ignore")
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    job(library, min(rows, 1000), device)()
    work = job(library, rows, device)
    if device != "cpu":
        torch.cuda.reset_peak_memory_stats()
    with safefit.scope() if device == "cpu" else _OnCuda() as meter:
        result = work()
    return f"{meter.report.seconds:.2f} s, {meter.report.peak_bytes / 2**20:,.0f} MiB, result {result:.4f}"


class _OnCuda:
    """Not a scope, which would chunk upstream's solves for it."""

    def __enter__(self) -> Any:
        import torch

        torch.cuda.synchronize()
        self._start, self._started, self.report = torch.cuda.memory_allocated(), time.perf_counter(), self
        return self

    def __exit__(self, *_: object) -> None:
        import torch

        torch.cuda.synchronize()
        self.seconds = time.perf_counter() - self._started
        self.peak_bytes = torch.cuda.max_memory_allocated() - self._start


def _single_task(rows: int, device: str) -> Any:
    import torch
    from botorch.models import SingleTaskGP

    from benchmarks.problems import synthetic

    X, y = (tensor.to(device) for tensor in synthetic(rows, 10, torch.float64))
    return SingleTaskGP(X, y[:, None])


def _exact_step(library: str, rows: int, device: str) -> Callable[[], float]:
    from gpytorch.mlls import ExactMarginalLogLikelihood

    from benchmarks.problems import one_step

    model = _single_task(rows, device)
    return functools.partial(one_step, library, ExactMarginalLogLikelihood(model.likelihood, model))


def _keops_step(library: str, rows: int, device: str) -> Callable[[], float]:
    import torch
    from gpytorch.kernels import ScaleKernel, keops

    from benchmarks.problems import one_step, plain_exact, synthetic

    X, y = (tensor.to(device) for tensor in synthetic(rows, 10, torch.float32))
    return functools.partial(one_step, library, plain_exact(X, y, ScaleKernel(keops.RBFKernel())))


def _loader_fit(library: str, rows: int, device: str) -> Callable[[], float]:
    import torch
    from botorch.models import SingleTaskVariationalGP
    from gpytorch.mlls import VariationalELBO
    from torch.utils.data import DataLoader, TensorDataset

    from benchmarks.problems import fitter, synthetic

    X, y = (tensor.to(device) for tensor in synthetic(rows, 4, torch.float32))
    model = SingleTaskVariationalGP(X[:128], inducing_points=X[: min(128, rows // 10)])
    mll, loader = VariationalELBO(model.likelihood, model.model, rows), DataLoader(TensorDataset(X, y), 1024, True)

    def work() -> float:
        settings = None if library == "safefit" else {"step_limit": max(2, rows // 500)}
        fitter("botorch" if settings else library)(mll, data_loader=loader, optimizer_kwargs=settings)
        return float((model.posterior(X[:1000]).mean.detach()[:, 0] - y[:1000]).square().mean().sqrt())

    return work


def _prediction(library: str, rows: int, device: str) -> Callable[[], float]:
    model, points = _single_task(500, device), _single_task(rows, device).train_inputs[0] * 0.9
    predict = (
        functools.partial(safefit.predict, model) if library == "safefit" else model.requires_grad_(False).posterior
    )
    return lambda: float(predict(points).variance.mean())


_JOBS: dict[str, tuple[Callable[..., Any], int, str]] = {
    "Exact loss and gradient, n = {}": (_exact_step, 8000, "botorch"),
    "Loader fit of {} rows (result: RMSE)": (_loader_fit, 100_000, "botorch"),
    "Mean variance at {} points": (_prediction, 20_000, "botorch"),
    "KeOps step past cuBLAS's limit, n = {}": (_keops_step, 540_000, "pykeops"),
}

if __name__ == "__main__":
    main()
