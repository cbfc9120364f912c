"""The lean Cholesky engine beside BoTorch's closure."""

from typing import Any

import torch
from botorch.models import SingleTaskGP
from gpytorch.mlls import ExactMarginalLogLikelihood

from benchmarks.harness import Cost, Rows, compared, fresh, measured
from benchmarks.problems import fitter, one_step, real_table, synthetic


def rows() -> Rows:
    yield from step()
    yield from sizes()
    yield from whole_fit()


def step() -> Rows:
    theirs, ours = fresh(step_cost, "botorch", 4000), fresh(step_cost, "safefit", 4000)
    copies = [f" ({cost.peak / 8 / 4000**2:.2f} n² numbers)" for cost in (theirs, ours)]
    yield "Loss and gradient, n = 4,000, d = 10", f"{theirs}{copies[0]}", compared(ours, theirs) + copies[1]


def sizes() -> Rows:
    for n in (200, 500, 1000):
        theirs, ours = fresh(_fit, "botorch", n)[0], fresh(_fit, "safefit", n)[0]
        yield f"`SingleTaskGP` fit on {n:,} wages", f"{theirs.seconds:.3g} s", f"{ours.seconds:.3g} s"


def whole_fit() -> Rows:
    (theirs, their_loss), (ours, our_loss) = fresh(_fit, "botorch", 3000), fresh(_fit, "safefit", 3000)
    job = "`SingleTaskGP` fit on 3,000 wages"
    yield job, f"{theirs}, loss {their_loss:.5f}", f"{compared(ours, theirs)}, loss {our_loss:.5f}"


def _mll(X: torch.Tensor, y: torch.Tensor) -> Any:
    model = SingleTaskGP(X, y[:, None])
    return ExactMarginalLogLikelihood(model.likelihood, model)


def step_cost(library: str, n: int, repeats: int = 5) -> Cost:
    """The fastest of some steps after a first, with the highest peak of all."""
    mll, costs = _mll(*synthetic(n, 10, torch.float64)), []
    one_step(library, _mll(*synthetic(20, 10, torch.float64)))
    for _ in range(1 + repeats):
        with measured() as cost:
            one_step(library, mll, lr=0)
        costs.append(cost)
    return Cost(min(cost.seconds for cost in costs[1:]), max(cost.peak for cost in costs))


def _fit(library: str, n: int) -> tuple[Cost, float]:
    X, y, *_ = real_table("wages", n)
    fitter(library)(_mll(X[:20], y[:20]))
    mll = _mll(X, y)
    with measured() as cost:
        fitter(library)(mll)
    return cost, one_step(library, mll.train(), lr=0)
