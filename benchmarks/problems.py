"""The data and models that the benchmarks share."""

import math
from typing import Any

import torch
from torch.utils.data import DataLoader, TensorDataset


def fitter(library: str) -> Any:
    """`fit_gpytorch_mll`, from "botorch" or from "safefit"."""
    return __import__(library).fit_gpytorch_mll


def loader_case(inducing: int) -> tuple[Any, Any, DataLoader[Any]]:
    """A variational GP built on 10 of 100,000 rows, with repeated inducing points and a column of targets."""
    from botorch.models import SingleTaskVariationalGP
    from gpytorch.mlls import VariationalELBO

    torch.manual_seed(0)
    X = torch.linspace(0, 1, 100_000).unsqueeze(-1)
    Y = _wave(X)
    model = SingleTaskVariationalGP(X[:10], Y[:10], inducing_points=X[torch.randint(len(X), (inducing,))])
    loader = DataLoader(TensorDataset(X, Y), batch_size=2048, shuffle=True)
    return model, VariationalELBO(model.likelihood, model.model, len(X)), loader


@torch.no_grad()
def loader_case_rmse(model: Any) -> float:
    X = torch.rand(2000, 1)
    return float((model.posterior(X).mean - _wave(X)).square().mean().sqrt())


def _wave(X: torch.Tensor) -> torch.Tensor:
    return torch.sin(4 * math.pi * X + 0.2 * torch.randn_like(X))
