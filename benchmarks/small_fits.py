"""What safefit's checks and release cost where there is nothing to win."""

import time
from collections.abc import Callable
from typing import Any

from benchmarks.harness import Rows, fresh


def rows() -> Rows:
    for job, function, upstream in (
        ("SingleTaskGP on 30 rows, in a loop", _gp, "botorch"),
        ("20 trees on 5,000 rows, in a loop", _trees, "xgboost"),
    ):
        pairs = [(fresh(function, upstream), fresh(function, "safefit")) for _ in range(4)]
        theirs, ours = map(min, zip(*pairs, strict=True))
        yield job, f"{theirs * 1000:.1f} ms", f"{ours * 1000:.1f} ms ({ours / theirs:.2f} times)"


def _mean_seconds(fit: Callable[[int], Any], repeats: int = 100) -> float:
    fit(0)
    started = time.perf_counter()
    for seed in range(repeats):
        fit(seed)
    return (time.perf_counter() - started) / repeats


def _gp(library: str) -> float:
    import torch
    from botorch.models import SingleTaskGP
    from gpytorch.mlls import ExactMarginalLogLikelihood

    from benchmarks.problems import fitter

    def fit(seed: int) -> None:
        torch.manual_seed(seed)
        X = torch.rand(30, 3, dtype=torch.float64)
        model = SingleTaskGP(X, torch.sin(4 * X).sum(-1, keepdim=True) + 0.1 * torch.randn(30, 1))
        fitter(library)(ExactMarginalLogLikelihood(model.likelihood, model))

    return _mean_seconds(fit)


def _trees(library: str) -> float:
    from sklearn.datasets import make_classification

    X, y = make_classification(5000, 20, random_state=0)
    return _mean_seconds(lambda seed: __import__(library).XGBClassifier(n_estimators=20, random_state=seed).fit(X, y))
