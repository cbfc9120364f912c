"""The matrix-free engine beside GPyTorch with KeOps, on the million-point case's model: d = 10, float32."""

import math
from typing import Any

import torch

from benchmarks.harness import MIB, Cost, Rows, fresh, measured
from benchmarks.problems import one_step, plain_exact, real_table, synthetic


def rows() -> Rows:
    for part in (product, step, large, accuracy):
        yield from part()


def product() -> Rows:
    theirs, ours = (30_000**2 / fresh(_product, library, 30_000).seconds / 1e9 for library in ("keops", "safefit"))
    job = "RBF matrix × 11 vectors, n = 30,000"
    yield job, f"{theirs:.2f} G entries/s", f"{ours:.2f} G entries/s: {ours / theirs:.0f} times as fast"


def step() -> Rows:
    (theirs, their_loss), (ours, loss) = fresh(_step, "keops", 30_000, 0), fresh(_step, "safefit", 30_000, 400)
    job = "Training step, n = 30,000, inside 400 MiB"
    speed = f"{theirs.seconds / ours.seconds:.0f} times as fast"
    yield job, f"{theirs}, loss {their_loss:.4f}", f"{ours}, loss {loss:.4f}: {speed}"


def large() -> Rows:
    yield "Training step, n = 100,000, inside 1 GiB", "not run", str(fresh(_step, "safefit", 100_000, 1024)[0])
    yield "RBF matrix × 11 vectors, n = 1,000,000", "not run", str(fresh(_product, "safefit", 1_000_000))


def accuracy() -> Rows:
    (dense, exact_error), (free, error) = fresh(_fit, "wages", None), fresh(_fit, "wages", 64 * MIB)
    result = f"RMSE {error:.4f} ({free}); lean Cholesky: {exact_error:.4f} ({dense})"
    yield "`SingleTaskGP` fit on 4,000 wages, matrix-free inside 64 MiB", "not run", result


def _product(library: str, n: int) -> Cost:
    from gpytorch.kernels.keops import RBFKernel

    from safefit._gp.kernels.products.numba_kernels import fused_product

    X, vectors, kernel = synthetic(n, 10, torch.float32)[0], torch.randn(n, 11), RBFKernel()

    @torch.no_grad()
    def multiply(rows: int) -> Any:
        if library == "keops":
            return kernel(X[:rows]) @ vectors[:rows]
        return fused_product(X[:rows] / kernel.lengthscale / math.sqrt(2), vectors[:rows], math.inf)

    multiply(1000)
    costs = []
    for _ in range(3 if n < 100_000 else 1):
        with measured() as cost:
            multiply(n)
        costs.append(cost)
    return min(costs, key=lambda cost: cost.seconds)


def _step(library: str, n: int, limit: int) -> tuple[Cost, float]:
    from gpytorch.kernels import ScaleKernel, keops

    one_step(library, plain_exact(*synthetic(2500, 10, torch.float32), ScaleKernel(keops.RBFKernel())))
    mll = plain_exact(*synthetic(n, 10, torch.float32), ScaleKernel(keops.RBFKernel()))
    with measured() as cost:
        loss = one_step(library, mll, limit * MIB)
    return cost, loss


def _fit(table: str, limit: int | None) -> tuple[Cost, float]:
    from botorch.models import SingleTaskGP
    from gpytorch.kernels import keops
    from gpytorch.mlls import ExactMarginalLogLikelihood

    import safefit

    one_step("safefit", plain_exact(*synthetic(2500, 10, torch.float64), keops.RBFKernel()))
    X, y, test_X, test_y = real_table(table, 4000)
    model = SingleTaskGP(X, y[:, None])
    with measured() as cost:
        safefit.fit_gpytorch_mll(ExactMarginalLogLikelihood(model.likelihood, model), memory_limit=limit)
    with torch.no_grad():
        return cost, float((model.posterior(test_X).mean[:, 0] - test_y).square().mean().sqrt())
