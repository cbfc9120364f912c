"""Whether budgets hold, and how good the plan's estimate is, over a grid. Each case is logged to stderr."""

import sys
from typing import Any

import torch

from benchmarks.harness import MIB, Rows, fresh, measured
from benchmarks.problems import one_step, plain_exact, synthetic

# Kernel, n, d, bytes a number, and budgets in MiB.
GRID = (
    ("rbf", 400, 5, 8, (8, 200)),
    ("rbf", 2000, 2, 8, (12, 24, 64)),
    ("rbf", 7500, 10, 8, (32, 250, 400)),
    ("rbf", 11_000, 30, 4, (64, 300)),
    ("rbf", 36_000, 5, 8, (100, 600)),
    ("matern", 3000, 100, 8, (40, 80)),
    ("matern", 11_000, 3, 4, (24,)),
    ("sum", 1000, 4, 8, (16, 300)),
    ("sum", 7500, 4, 8, (64, 600)),
    ("spectral", 1500, 3, 4, (16, 200)),
    ("sgpr", 60_000, 5, 8, (4000,)),
    ("kiss", 100_000, 2, 4, (4000,)),
)


def rows() -> Rows:
    shares, errors = [], []
    for *case, limits in GRID:
        for limit in limits:
            strategy, estimate, peak, seconds = fresh(_case, *case, limit * MIB)
            figures = f"estimate {estimate / MIB:.0f}, peak {peak / MIB:.0f} of {limit} MiB, {seconds:.1f} s"
            print(*case, strategy, figures, file=sys.stderr, flush=True)
            shares.append(peak / MIB / limit)
            errors += [estimate / peak - 1] if peak > 200 * MIB else []
    yield f"Highest peak over {len(shares)} exact cases", "no budget", f"{max(shares):.0%} of `memory_limit`"
    job = f"Estimate against peak, in the {len(errors)} cases over 200 MiB"
    yield job, "no plan", f"from {min(errors):+.0%} to {max(errors):+.0%}"


def _mll(name: str, n: int, d: int, itemsize: int) -> Any:
    from gpytorch import kernels

    X, y = synthetic(n, d, torch.float64 if itemsize == 8 else torch.float32)
    rbf = kernels.ScaleKernel(kernels.RBFKernel(ard_num_dims=d))
    makers = {
        "matern": lambda: kernels.ScaleKernel(kernels.MaternKernel(ard_num_dims=d)),
        "sum": lambda: rbf + kernels.RQKernel() * kernels.MaternKernel(1.5, active_dims=[0]),
        "spectral": lambda: kernels.SpectralMixtureKernel(4, ard_num_dims=d),
        "kiss": lambda: kernels.GridInterpolationKernel(rbf, 40, grid_bounds=[(-0.2, 1.2)] * d),
    }
    mll = plain_exact(X, y, makers.get(name, lambda: rbf)())
    if name == "sgpr":
        mll.model.kernel = kernels.InducingPointKernel(rbf, X[:200].clone(), mll.likelihood)
    return mll


def _case(name: str, n: int, d: int, itemsize: int, limit: int) -> tuple[str, int, int, float]:
    import botorch  # noqa: F401  # Cholesky is then the default at every size.
    import gpytorch

    import safefit

    one_step("safefit", _mll(name, 500, d, itemsize))
    with gpytorch.settings.fast_computations(log_prob=True), gpytorch.settings.max_cholesky_size(1):
        one_step("safefit", _mll(name, 500, d, itemsize))
    mll = _mll(name, n, d, itemsize)
    plan = safefit.plan(mll, memory_limit=limit)
    with measured() as cost:
        for _ in range(3 if n < 7000 else 1):
            one_step("safefit", mll, limit)
    return plan.strategy, plan.estimated_bytes, cost.peak, cost.seconds
