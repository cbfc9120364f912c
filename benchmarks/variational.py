"""DataLoader fits with default arguments, beside upstream with Adam at 0.01 for 2,000 steps."""

import functools
from collections.abc import Iterator
from typing import Any

import torch
from botorch.models import SingleTaskVariationalGP
from gpytorch import likelihoods
from gpytorch.mlls import VariationalELBO
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

from benchmarks.harness import MIB, Cost, Rows, fresh, measured
from benchmarks.problems import fitter, loader_case, loader_case_rmse, real_table

_LIKELIHOODS = {
    "Gaussian": lambda: None,
    "Bernoulli": likelihoods.BernoulliLikelihood,
    "Student-t": likelihoods.StudentTLikelihood,
}
CASES = (
    ("diamonds", "Gaussian"),
    ("flights", "Gaussian"),
    ("wages", "Gaussian"),
    ("late flights", "Bernoulli"),
    ("diamonds", "Student-t"),
)


def rows() -> Rows:
    for part in (tables, stream, budgets, full_size):
        yield from part()


def tables() -> Rows:
    for case in CASES:
        (theirs, their_nll), (ours, nll) = fresh(_table, "botorch", *case), fresh(_table, "safefit", *case)
        share = f"1/{theirs.seconds / ours.seconds:.1f} of the time"
        yield ", ".join(case), f"NLL {their_nll:.3f}, {theirs}", f"NLL {nll:.3f}, {ours}: {share}"


def stream() -> Rows:
    for count in (1_000_000, 10_000_000):
        yield f"An IterableDataset of {count:,} rows, 128 inducing points", "not run", fresh(_stream, count)


def budgets() -> Rows:
    grid = [(128, 20_000, 24), (512, 20_000, 100), (1024, 8000, 220)]
    shares = [fresh(_budget, *case, steps) for case in grid for steps in (None, 3)]
    yield f"Highest peak over {len(shares)} variational cases", "no budget", f"{max(shares):.0%} of `memory_limit`"


def full_size() -> Rows:
    yield "Loader case, 4,096 inducing points (upstream: 5 steps)", fresh(_full, "botorch"), fresh(_full, "safefit")


def _model(X: torch.Tensor, inducing: int, count: int, likelihood: str = "Gaussian") -> tuple[Any, Any]:
    torch.manual_seed(0)
    model = SingleTaskVariationalGP(X[:inducing], likelihood=_LIKELIHOODS[likelihood](), inducing_points=X[:inducing])
    return model, VariationalELBO(model.likelihood, model.model, count)


def _warm_up(library: str, X: torch.Tensor, y: torch.Tensor) -> None:
    for settings in ({"step_limit": 2}, None)[: 1 + (library == "safefit")]:
        fitter(library)(_model(X, 8, 64)[1], data_loader=[(X[:64], y[:64])], optimizer_kwargs=settings)


def _table(library: str, table: str, likelihood: str) -> tuple[Cost, float]:
    X, y, test_X, test_y = real_table(table, 100_000)
    _warm_up(library, X, y)
    model, mll = _model(X, 256, len(X), likelihood)
    loader = DataLoader(TensorDataset(X, y), batch_size=1024, shuffle=True)
    adam = {"optimizer": functools.partial(torch.optim.Adam, lr=0.01), "step_limit": 2000, "stopping_criterion": None}
    with measured() as cost:
        fitter(library)(mll, data_loader=loader, optimizer_kwargs=adam if library == "botorch" else None)
    with torch.no_grad():
        return cost, -float(model.likelihood.log_marginal(test_y, model.model.eval()(test_X)).mean())


class _Stream(IterableDataset[Any]):
    def __init__(self, count: int) -> None:
        self.count = count

    def __iter__(self) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        generator = torch.Generator().manual_seed(0)
        for _ in range(self.count // 2000):
            X = torch.rand(2000, 3, generator=generator)
            yield X, torch.sin(5 * X).prod(-1) + 0.1 * torch.randn(2000, generator=generator)


def _stream(count: int) -> str:
    X, y = next(iter(_Stream(count)))
    _warm_up("safefit", X, y)
    model, mll = _model(X, 128, count)
    with measured() as cost:
        fitter("safefit")(mll, data_loader=DataLoader(_Stream(count), batch_size=None))
    return f"RMSE {(model.posterior(X).mean[:, 0] - y).square().mean().sqrt():.3f} (noise: 0.1), {cost}"


def _budget(inducing: int, count: int, limit: int, steps: int | None) -> float:
    X, y, *_ = real_table("diamonds", count)
    _warm_up("safefit", X, y)
    mll, settings = _model(X, inducing, count)[1], steps and {"step_limit": steps}
    with measured() as cost:
        fitter("safefit")(mll, data_loader=[(X, y)], memory_limit=limit * MIB, optimizer_kwargs=settings)
    return cost.peak / MIB / limit


def _full(library: str) -> str:
    model, mll, loader = loader_case(4096)
    fit, settings = fitter(library), {"step_limit": 5, "stopping_criterion": None}
    with measured() as cost:
        fit(mll, data_loader=loader, optimizer_kwargs=settings if library == "botorch" else None)
    return f"RMSE {loader_case_rmse(model):.3f}, {cost}"
