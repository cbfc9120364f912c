"""What safefit's checks and release cost where there is nothing to win."""

import statistics
import time
from collections.abc import Callable
from typing import Any

from benchmarks.harness import Rows, fresh_process


def rows() -> Rows:
    for job, function, upstream in (
        ("SingleTaskGP on 30 rows, in a loop", _gp, "botorch"),
        ("20 trees on 5,000 rows, in a loop", _trees, "xgboost"),
    ):
        # The two processes take turns, so that a change in the machine's speed falls on both.
        with fresh_process() as first, fresh_process() as second:
            turns = [range(start, start + 5) for start in range(0, 105, 5)]
            pairs = [(first(function, upstream, seeds), second(function, "safefit", seeds)) for seeds in turns]
        theirs, ours = map(statistics.fmean, zip(*pairs[1:], strict=True))
        yield job, f"{theirs * 1000:.1f} ms", f"{ours * 1000:.1f} ms ({ours / theirs:.2f} times)"


def _mean_seconds(fit: Callable[[int], Any], seeds: range) -> float:
    started = time.perf_counter()
    for seed in seeds:
        fit(seed)
    return (time.perf_counter() - started) / len(seeds)


def _gp(library: str, seeds: range) -> float:
    import torch
    from botorch.models import SingleTaskGP
    from gpytorch.mlls import ExactMarginalLogLikelihood

    from benchmarks.problems import fitter

    def fit(seed: int) -> None:
        torch.manual_seed(seed)
        X = torch.rand(30, 3, dtype=torch.float64)
        model = SingleTaskGP(X, torch.sin(4 * X).sum(-1, keepdim=True) + 0.1 * torch.randn(30, 1))
        fitter(library)(ExactMarginalLogLikelihood(model.likelihood, model))

    return _mean_seconds(fit, seeds)


def _trees(library: str, seeds: range) -> float:
    from sklearn.datasets import make_classification

    X, y = make_classification(5000, 20, random_state=0)
    return _mean_seconds(
        lambda seed: __import__(library).XGBClassifier(n_estimators=20, random_state=seed).fit(X, y), seeds
    )
