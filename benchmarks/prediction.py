"""`predict` and `optimize_acqf`, on a SingleTaskGP with 500 rows and 6 columns."""

from typing import Any

import torch
from botorch import acquisition, optim
from botorch.acquisition.multi_objective.logei import qLogNoisyExpectedHypervolumeImprovement
from botorch.models import SingleTaskGP

import safefit
from benchmarks.harness import Cost, Rows, compared, fresh, measured
from benchmarks.problems import synthetic


def rows() -> Rows:
    yield from points()
    yield from acquisitions()


def points() -> Rows:
    theirs, ours = fresh(_predict, "botorch", 20_000), fresh(_predict, "safefit", 20_000)
    yield "Mean and variance at 20,000 points", str(theirs), compared(ours, theirs)
    yield "Mean and variance at 2,000,000 points", "not run", str(fresh(_predict, "safefit", 2_000_000))


def acquisitions() -> Rows:
    cases = ("qLogNEI", 500, 1024, 3), ("qLogNEHVI", 100, 256, 1), ("qKG", 200, 64, 1), ("qNIPV", 200, 256, 1)
    for name, n, raw, repeats in cases:
        runs = [[fresh(_optimise, library, name, n, raw) for library in ("botorch", "safefit")] for _ in range(repeats)]
        (theirs, their_value), (ours, value) = (
            min(side, key=lambda run: run[0].seconds) for side in zip(*runs, strict=True)
        )
        job = f"{name}, n = {n}, q = 2, {raw:,} raw samples, inside 128 MiB"
        yield job, f"{theirs}, value {their_value:.4f}", f"{ours}, value {value:.4f}"


def _predict(library: str, count: int) -> Cost:
    """The results are not counted in the peak."""

    @torch.no_grad()
    def predict(n: int, X: torch.Tensor) -> tuple[Any, Any]:
        train_X, y = synthetic(n, 6, torch.float64)
        model = SingleTaskGP(train_X, y[:, None])
        result = model.posterior(X) if library == "botorch" else safefit.predict(model, X)
        return result.mean, result.variance

    X = torch.rand(count, 6, dtype=torch.float64)
    predict(50, X[:50])
    with measured() as cost:
        results = predict(500, X)
    return Cost(cost.seconds, cost.peak - sum(result.nbytes for result in results))


def _optimise(library: str, name: str, n: int, raw_samples: int) -> tuple[Cost, float]:
    def prepared(n: int) -> Any:
        X, y = synthetic(n, 6, torch.float64)
        model = SingleTaskGP(X, torch.stack([y, X[:, 0] - y], -1) if name == "qLogNEHVI" else y[:, None])
        if name == "qLogNEHVI":
            return qLogNoisyExpectedHypervolumeImprovement(model, [1.0, -1.5], X, prune_baseline=True)
        if name == "qLogNEI":
            return acquisition.qLogNoisyExpectedImprovement(model, X)
        if name == "qKG":
            return acquisition.qKnowledgeGradient(model, num_fantasies=16)
        return acquisition.qNegIntegratedPosteriorVariance(model, torch.rand(128, 6, dtype=X.dtype))

    def optimise(function: Any, samples: int, steps: int) -> float:
        bounds = torch.tensor([[0.0] * 6, [1.0] * 6], dtype=torch.float64)
        arguments = function, bounds, 2, 10, samples, {"maxiter": steps}
        if library == "botorch":
            return float(optim.optimize_acqf(*arguments)[1])
        return float(safefit.optimize_acqf(*arguments, memory_limit="128MiB")[1])

    torch.manual_seed(0)
    optimise(prepared(20), 16, 2)
    function = prepared(n)
    with measured() as cost:
        value = optimise(function, raw_samples, 200 if name == "qLogNEI" else 30)
    return cost, value
