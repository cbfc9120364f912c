"""Bayesian optimisation in a trust region, by Thompson sampling (Eriksson et al. 2019)."""

import gpytorch
import torch
from botorch.fit import fit_gpytorch_mll
from botorch.generation import MaxPosteriorSampling
from botorch.models import SingleTaskGP
from gpytorch.constraints import Interval
from gpytorch.kernels import MaternKernel, ScaleKernel
from gpytorch.likelihoods import GaussianLikelihood
from gpytorch.mlls import ExactMarginalLogLikelihood

COLUMNS = 6


def objective(X):
    return -(X - 0.3).square().sum(-1, keepdim=True)


def search():
    torch.manual_seed(0)
    X, length = torch.rand(20, COLUMNS, dtype=torch.float64), 0.8
    Y = objective(X)
    for _ in range(5):
        kernel = ScaleKernel(MaternKernel(ard_num_dims=COLUMNS, lengthscale_constraint=Interval(0.005, 4.0)))
        likelihood = GaussianLikelihood(noise_constraint=Interval(1e-8, 1e-3))
        model = SingleTaskGP(X, Y, covar_module=kernel, likelihood=likelihood)
        with gpytorch.settings.max_cholesky_size(float("inf")):
            fit_gpytorch_mll(ExactMarginalLogLikelihood(likelihood, model))
            lower, upper = (X[Y.argmax()] - length / 2).clamp(0, 1), (X[Y.argmax()] + length / 2).clamp(0, 1)
            candidates = lower + (upper - lower) * torch.rand(2500, COLUMNS, dtype=X.dtype)
            with torch.no_grad():
                batch = MaxPosteriorSampling(model=model, replacement=False)(candidates, num_samples=4)
        length *= 1 if objective(batch).max() > Y.max() else 0.5
        X, Y = torch.cat([X, batch]), torch.cat([Y, objective(batch)])
    return {"first": float(Y[:20].max()), "best": float(Y.max())}
