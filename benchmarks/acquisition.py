"""Searches of acquisition functions under a budget, beside BoTorch's with the same seed. The data have 6 columns."""

from collections.abc import Callable
from typing import Any

import botorch.optim
import torch
from botorch import acquisition
from botorch.acquisition.multi_objective.logei import qLogNoisyExpectedHypervolumeImprovement
from botorch.models import SingleTaskGP

import safefit
from benchmarks.harness import MIB, Cost, Rows, fresh_process, measured
from benchmarks.problems import synthetic

# From a scale of 1, or less for warming up, to the name of the optimiser and its arguments.
Job = Callable[[float], tuple[str, tuple[Any, ...]]]


def rows() -> Rows:
    yield from searches()
    yield from choices()


def searches() -> Rows:
    jobs = (
        ("qLogNEI, 125 rows, 10 restarts, 512 raw samples", _everyday, None),
        ("qLogEI, 2,000 rows, inside 64 MiB", _many_rows, "64MiB"),
        ("qLogNEI, 500 rows, 6,000 choices, inside 96 MiB", _discrete, "96MiB"),
        ("qLogNEI, 500 rows, 3 settings of a fixed feature, inside 64 MiB", _mixed, "64MiB"),
        ("qLogEI, 1,000 columns, q = 8, 512 raw samples, inside 64 MiB", _many_columns, "64MiB"),
    )
    with fresh_process() as theirs, fresh_process() as ours:
        for title, job, limit in jobs:
            yield title, theirs(_described, job, "botorch", None), ours(_described, job, "safefit", limit)
        yield "Joint qLogNEHVI, q = 12, inside 64 MiB", "not run", ours(_described, _hypervolume, "safefit", "64MiB")


def choices() -> Rows:
    with fresh_process() as call:
        yield "qLogEI, q = 2, growth from 20,000 to 200,000 choices", call(_growth, "botorch"), call(_growth, "safefit")


def _described(job: Job, library: str, limit: str | None) -> str:
    _search(job, library, None, 0.05)
    cost, outcome = _search(job, library, limit, 1)
    return f"{cost}, {outcome}"


def _growth(library: str) -> str:
    _, fewer, more = (_search(_table, library, None, scale)[0] for scale in (0.01, 0.1, 1))
    return f"{fewer.peak / MIB:.0f} to {more.peak / MIB:.0f} MiB; {more.seconds:.3g} s"


def _search(job: Job, library: str, limit: str | None, scale: float) -> tuple[Cost, str]:
    torch.manual_seed(0)
    name, arguments = job(scale)
    optimize = getattr(safefit if library == "safefit" else botorch.optim, name)
    with measured() as cost:
        try:
            outcome = f"value {float(optimize(*arguments, **{'memory_limit': limit} if limit else {})[1].max()):.4f}"
        except safefit.MemoryBudgetError as error:
            outcome = f"refused: needs {error.needed / MIB:,.0f} MiB"
    return cost, outcome


def _problem(rows: float, columns: int = 6) -> tuple[SingleTaskGP, torch.Tensor, torch.Tensor]:
    X, y = synthetic(max(10, int(rows)), columns, torch.float64)
    return SingleTaskGP(X, y[:, None]), X, y


def _unit_cube(columns: int = 6) -> torch.Tensor:
    return torch.tensor([[0.0] * columns, [1.0] * columns], dtype=torch.float64)


def _everyday(scale: float) -> tuple[str, tuple[Any, ...]]:
    model, X, _ = _problem(125 * scale)
    return "optimize_acqf", (acquisition.qLogNoisyExpectedImprovement(model, X), _unit_cube(), 1, 10, 512)


def _many_rows(scale: float) -> tuple[str, tuple[Any, ...]]:
    model, _, y = _problem(2000 * scale)
    return "optimize_acqf", (acquisition.qLogExpectedImprovement(model, y.max()), _unit_cube(), 1, 10, 512)


def _discrete(scale: float) -> tuple[str, tuple[Any, ...]]:
    model, X, _ = _problem(500 * scale)
    table = torch.rand(int(6000 * scale), 6, dtype=X.dtype)
    return "optimize_acqf_discrete", (acquisition.qLogNoisyExpectedImprovement(model, X), 1, table)


def _mixed(scale: float) -> tuple[str, tuple[Any, ...]]:
    model, X, _ = _problem(500 * scale)
    function, settings = acquisition.qLogNoisyExpectedImprovement(model, X), [{0: level / 2} for level in range(3)]
    return "optimize_acqf_mixed", (function, _unit_cube(), 1, 10, settings, int(512 * scale))


def _many_columns(scale: float) -> tuple[str, tuple[Any, ...]]:
    model, _, y = _problem(30, columns := int(1000 * scale))
    function = acquisition.qLogExpectedImprovement(model, y.max())
    return "optimize_acqf", (function, _unit_cube(columns), 8, 4, int(512 * scale), {"maxiter": 5})


def _hypervolume(scale: float) -> tuple[str, tuple[Any, ...]]:
    _, X, y = _problem(50)
    model = SingleTaskGP(X, torch.stack([y, X[:, 0] - y], -1))
    function = qLogNoisyExpectedHypervolumeImprovement(model, [-2.0, -2.0], X, prune_baseline=True)
    return "optimize_acqf", (function, _unit_cube(), max(1, int(12 * scale)), 2, 4, {"maxiter": 1})


def _table(scale: float) -> tuple[str, tuple[Any, ...]]:
    model, X, y = _problem(30, 20)
    sampler = botorch.sampling.SobolQMCNormalSampler(torch.Size([64]))
    table = torch.rand(int(200_000 * scale), 20, dtype=X.dtype)
    return "optimize_acqf_discrete", (acquisition.qLogExpectedImprovement(model, y.max(), sampler), 2, table)
