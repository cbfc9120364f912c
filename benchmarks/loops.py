"""A Bayesian optimisation from 600 rows that keeps every model. The optimisers' steps are few, to save time."""

import botorch
import numpy as np
import torch
from botorch import acquisition
from botorch.models import SingleTaskGP
from gpytorch.mlls import ExactMarginalLogLikelihood

import safefit
from benchmarks.harness import MIB, Rows, fresh, settled
from benchmarks.problems import synthetic


def rows() -> Rows:
    for name in ("qLogNEI", "qNIPV"):
        job = f"Growth of a {name} loop (upstream: 30 rounds, safefit: 200)"
        yield job, fresh(_growth, "botorch", name, 30), fresh(_growth, "safefit", name, 200)


def _growth(library: str, name: str, rounds: int) -> str:
    """The slope of a reading a round, after the first ten."""
    safe = library == "safefit"
    fit, optimize = (safefit if safe else botorch).fit_gpytorch_mll, (safefit if safe else botorch.optim).optimize_acqf
    X, y = synthetic(600, 4, torch.float64)
    bounds, models, readings = torch.tensor([[0.0] * 4, [1.0] * 4], dtype=X.dtype), [], []
    for _ in range(rounds):
        models.append(model := SingleTaskGP(X, y[:, None]))
        fit(ExactMarginalLogLikelihood(model.likelihood, model), optimizer_kwargs={"options": {"maxiter": 1}})
        if name == "qNIPV":
            function = acquisition.qNegIntegratedPosteriorVariance(model, torch.rand(16, 4, dtype=X.dtype))
        else:
            function = acquisition.qLogNoisyExpectedImprovement(model, X[y.topk(20).indices])
        candidate, _ = optimize(function, bounds, 1, 1, 4, {"maxiter": 2}, retry_on_optimization_warning=False)
        X, y = torch.cat([X, candidate]), torch.cat([y, torch.sin(3 * candidate).sum(-1) / 2])
        if safe:
            safefit.release(model)
        readings.append(settled())
    return f"{np.polyfit(range(10, rounds), readings[10:], 1)[0] / MIB:.2f} MiB a round"
