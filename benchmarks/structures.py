"""Kronecker, sparse, several-input and wide models inside small budgets, beside upstream where it can run."""

from typing import Any, NamedTuple

import torch

from benchmarks.harness import MIB, Cost, Rows, fresh, measured


class Case(NamedTuple):
    """`size` is the number of tasks, inducing points or columns. With no test `points`, the job is a training step."""

    kind: str
    rows: int
    size: int
    points: int
    limit: int
    upstream_can: bool = True


CASES = (
    Case("KroneckerMultiTaskGP", 700, 4, 20, 64),
    Case("KroneckerMultiTaskGP", 300, 20, 20, 100),
    Case("KroneckerMultiTaskGP", 700, 4, 0, 64),
    Case("MultitaskKernel", 150, 24, 2, 48),
    Case("Hadamard", 3000, 2, 100, 128),
    Case("SingleTaskGP", 1000, 2000, 0, 400),
    Case("SGPR", 8000, 300, 0, 96),
    Case("SGPR", 8000, 300, 2000, 96),
    Case("SGPR", 1_000_000, 500, 0, 256, upstream_can=False),
    Case("SGPR", 1_000_000, 500, 10_000, 256, upstream_can=False),
)
_SIZES = {"SGPR": "inducing points", "SingleTaskGP": "columns"}


def rows() -> Rows:
    # GPyTorch's own models get a process in which BoTorch has not changed the settings.
    groups = [[case for case in CASES if case.kind.endswith("GP") is is_botorch] for is_botorch in (True, False)]
    for cases in groups:
        for case, ours, theirs in zip(cases, fresh(_costs, cases, True), fresh(_costs, cases, False), strict=True):
            work = f"Predicting {case.points:,} points" if case.points else "A step"
            shape = f"{case.rows:,} rows, {case.size:,} {_SIZES.get(case.kind, 'tasks')}"
            matrix = f"not run: rows × inducing points alone are {case.rows * case.size * 8 / 2**30:.1f} GiB"
            yield f"{work} in {case.limit} MiB: {case.kind}, {shape}", str(theirs or matrix), str(ours)


def _costs(cases: list[Case], ours: bool) -> list[Cost | None]:
    """Each case is run once at a small size first, so that one-off costs are left out."""
    costs: list[Cost | None] = []
    for case in cases:
        if not (ours or case.upstream_can):
            costs.append(None)
            continue
        _cost(case._replace(rows=min(case.rows, 500), size=min(case.size, 2 if case.size < 100 else 50)), ours)
        costs.append(_cost(case, ours))
    return costs


def _cost(case: Case, ours: bool) -> Cost:
    from gpytorch.mlls import ExactMarginalLogLikelihood

    import safefit

    torch.manual_seed(0)
    model, inputs = _model(case)
    mll = ExactMarginalLogLikelihood(model.likelihood, model).train(not case.points)
    optimizer, limit = torch.optim.SGD(mll.parameters(), lr=1e-4), case.limit * MIB
    with measured() as cost, torch.set_grad_enabled(not case.points):
        if ours and case.points:
            safefit.predict(model, inputs if len(inputs) > 1 else inputs[0], memory_limit=limit)
        elif ours:
            list(safefit.train_steps(mll, optimizer, 1, memory_limit=limit))
        elif case.points:
            posterior = getattr(model, "posterior", model)(*inputs)
            _ = posterior.mean, posterior.variance
        else:
            (-mll(model(*model.train_inputs), model.train_targets)).backward()
            optimizer.step()
    return cost


def _model(case: Case) -> tuple[Any, tuple[torch.Tensor, ...]]:
    """Build the model, and its test inputs."""
    import gpytorch
    from gpytorch import distributions, kernels, likelihoods, means

    class Plain(gpytorch.models.ExactGP):
        def __init__(self, inputs: Any, y: torch.Tensor, likelihood: Any, mean: Any, *parts: Any) -> None:
            super().__init__(inputs, y, likelihood)
            self.mean, self.parts = mean, torch.nn.ModuleList(parts)

        def forward(self, x: torch.Tensor, task: torch.Tensor | None = None) -> Any:
            covariance = self.parts[0](x) if task is None else self.parts[0](x).mul(self.parts[1](task))
            if isinstance(self.mean, means.MultitaskMean):
                return distributions.MultitaskMultivariateNormal(self.mean(x), covariance)
            return distributions.MultivariateNormal(self.mean(x), covariance)

    columns, outputs = case.size if case.kind == "SingleTaskGP" else 5, case.size if "ulti" in case.kind else 1
    X, points = (torch.rand(count, columns, dtype=torch.float64) for count in (case.rows, case.points))
    Y = (X[:, :1] * torch.linspace(3, 6, outputs) + X[:, 1:2]).sin() + 0.1 * torch.randn(case.rows, outputs)
    if case.kind.endswith("GP"):
        from botorch import models

        return getattr(models, case.kind)(X, Y), (points,)
    base, likelihood, mean = kernels.RBFKernel(), likelihoods.GaussianLikelihood(), means.ConstantMean()
    if case.kind == "MultitaskKernel":
        parts = likelihoods.MultitaskGaussianLikelihood(outputs), means.MultitaskMean(mean, outputs)
        return Plain(X, Y, *parts, kernels.MultitaskKernel(base, outputs)).double(), (points,)
    if case.kind == "SGPR":
        kernel = kernels.InducingPointKernel(base, torch.rand(case.size, columns), likelihood)
        return Plain(X, Y[:, 0], likelihood, mean, kernel).double(), (points,)
    trained, tested = (torch.randint(case.size, (count, 1)) for count in (case.rows, case.points))
    return Plain((X, trained), Y[:, 0], likelihood, mean, base, kernels.IndexKernel(case.size)).double(), (
        points,
        tested,
    )
