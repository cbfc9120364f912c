"""Default loader fits on raw data, beside Adam with a tuned step size on the same data standardised.

Each problem is generated from its number. The reference gets the best of three step sizes and of two starting
lengthscales, chosen on the held-out rows themselves. Losses are held-out NLL for each target, in standardised units.
"""

import itertools
import math
import random
import statistics
import warnings
from dataclasses import dataclass
from typing import Any

import gpytorch
import torch
from gpytorch import kernels, likelihoods, variational
from torch import Tensor
from torch.utils.data import DataLoader, TensorDataset

import safefit
from benchmarks.harness import Rows

PROBLEMS = 64
_ROWS, _HELD_OUT, _BATCH, _INDUCING, _TASKS = 2000, 2000, 500, 32, 3
_RATES, _TRIAL_STEPS, _STEPS = (0.01, 0.03, 0.1), 60, 400
_KINDS = ("Gaussian", "Bernoulli", "Gaussian", "Student-t", "Gaussian", "Poisson", "three outputs", "LMC")
_MARGIN = 0.05


class Poisson(likelihoods._OneDimensionalLikelihood):
    def forward(self, function_samples: Tensor, **kwargs: Any) -> Any:
        return torch.distributions.Poisson(function_samples.exp())


class Model(gpytorch.models.ApproximateGP):
    def __init__(self, points: Tensor, kind: str, kernel: str) -> None:
        batch = torch.Size([_TASKS] if kind in ("three outputs", "LMC") else [])
        q = variational.CholeskyVariationalDistribution(len(points), batch_shape=batch)
        strategy: Any = variational.VariationalStrategy(self, points.expand(*batch, -1, -1).clone(), q)
        if kind == "LMC":
            strategy = variational.LMCVariationalStrategy(strategy, _TASKS, _TASKS)
        elif batch:
            strategy = variational.IndependentMultitaskVariationalStrategy(strategy, _TASKS)
        super().__init__(strategy)
        base = getattr(kernels, f"{kernel}Kernel")(ard_num_dims=points.size(-1), batch_shape=batch)
        self.mean, self.kernel = (
            gpytorch.means.ConstantMean(batch_shape=batch),
            kernels.ScaleKernel(base, batch_shape=batch),
        )

    def forward(self, x: Tensor) -> Any:
        return gpytorch.distributions.MultivariateNormal(self.mean(x), self.kernel(x))


@dataclass
class Problem:
    """`X` and `y` are raw, and hold the training rows and then the held-out ones."""

    name: str
    kind: str
    kernel: str
    X: Tensor
    y: Tensor

    @property
    def has_units(self) -> bool:
        return self.kind not in ("Bernoulli", "Poisson")

    def mll(self, X: Tensor) -> Any:
        torch.manual_seed(0)
        likelihood = {
            "Gaussian": likelihoods.GaussianLikelihood,
            "Bernoulli": likelihoods.BernoulliLikelihood,
            "Student-t": likelihoods.StudentTLikelihood,
            "Poisson": Poisson,
        }.get(self.kind, lambda: likelihoods.MultitaskGaussianLikelihood(_TASKS))()
        return gpytorch.mlls.VariationalELBO(likelihood, Model(X[:_INDUCING], self.kind, self.kernel), _ROWS).to(X)


def generate(seed: int) -> Problem:
    choices, kind = random.Random(seed), _KINDS[seed % len(_KINDS)]
    torch.manual_seed(seed)
    columns, rough = choices.choice([1, 1, 2, 3, 5, 10, 20, 50, 100]), choices.random() < 0.4
    dtype, count = choices.choice([torch.float32, torch.float64]), _ROWS + _HELD_OUT
    Z = (
        torch.randn(count, columns).double()
        if choices.random() < 0.5
        else (torch.rand(count, columns).double() - 0.5) * 12**0.5
    )

    def function() -> Tensor:
        used = choices.sample(range(columns), min(columns, 1 if rough else choices.choice([2, 3, 5])))
        rate = choices.uniform(4, 9) if rough else choices.uniform(0.5, 1.5)
        values = sum(torch.sin(rate * Z[:, column] + choices.uniform(-1, 1)) for column in used)
        values = values + (not rough) * 0.3 * Z[:, used[0]] * Z[:, used[-1]]
        return (values - values.mean()) / values.std()

    noise, f = choices.choice([0.05, 0.1, 0.3]), function()
    if kind == "Bernoulli":
        y = torch.bernoulli(torch.special.ndtr(2 * f))
    elif kind == "Poisson":
        y = torch.poisson((0.7 * f + choices.choice([0, 2, 5])).exp())
    elif kind == "Student-t":
        y = f + noise * torch.distributions.StudentT(3.0).sample([count])
    elif kind == "Gaussian":
        y = f + noise * torch.randn(count)
    else:
        y = torch.stack([f, function(), function()], -1)
        y = (
            y @ (torch.eye(_TASKS) + 0.5 * torch.randn(_TASKS, _TASKS)).double() if kind == "LMC" else y
        ) + noise * torch.randn_like(y)

    def in_units(values: Tensor) -> Tensor:
        """Offsets go up to those of a day's timestamps in float64, and of a few years' in float32."""
        offsets = [0, 0, 3, 100, 1e5 if dtype == torch.float64 else 100]
        units = [10.0 ** choices.randint(-3, 9) for _ in range(values[0].numel())]
        shifts = values.new_tensor([choices.choice(offsets) for _ in units])
        return ((values.reshape(count, -1) + shifts) * values.new_tensor(units)).view_as(values)

    kernel = choices.choice(["RBF", "Matern"])
    name = f"{seed}: {kind}, {columns} columns, {'rough' if rough else 'smooth'}, {kernel}, {str(dtype)[6:]}"
    problem = Problem(name, kind, kernel, in_units(Z).to(dtype), y)
    problem.y = (in_units(y) if problem.has_units else y).to(dtype)
    return problem


def by_default(problem: Problem) -> float:
    X, y = problem.X, problem.y
    mll = problem.mll(X)
    safefit.fit_gpytorch_mll(mll, data_loader=DataLoader(TensorDataset(X[:_ROWS], y[:_ROWS]), _BATCH, shuffle=True))
    return _held_out_nll(mll, X, y) - (float(y.double().std(0).log().mean()) if problem.has_units else 0)


def by_tuned_adam(problem: Problem) -> float:
    """All settings take a few steps. The best goes on, and ends with a tenth of its step size."""
    X, y = _standardised(problem.X), _standardised(problem.y) if problem.has_units else problem.y

    def train(mll: Any, optimizer: torch.optim.Adam, steps: int) -> float:
        mll.train()
        for _ in range(steps):
            chosen = torch.randint(_ROWS, (_BATCH // 2,))
            optimizer.zero_grad()
            (-mll(mll.model(X[chosen]), y[chosen])).backward()
            optimizer.step()
        return _held_out_nll(mll, X, y)

    trials = []
    for rate, lengthscale in itertools.product(_RATES, (math.log(2), math.sqrt(X.size(-1)))):
        mll = problem.mll(X)
        mll.model.kernel.base_kernel.lengthscale = lengthscale
        optimizer = torch.optim.Adam(mll.parameters(), rate)
        trials.append((train(mll, optimizer, _TRIAL_STEPS), mll, optimizer))
    _, mll, optimizer = min(trials, key=lambda trial: trial[0])
    train(mll, optimizer, _STEPS)
    optimizer.param_groups[0]["lr"] /= 10
    return train(mll, optimizer, _STEPS // 4)


def _standardised(values: Tensor) -> Tensor:
    precise = values.double()
    return ((precise - precise.mean(0)) / precise.std(0)).to(values.dtype)


@torch.no_grad()
def _held_out_nll(mll: Any, X: Tensor, y: Tensor) -> float:
    mll.eval()
    parts = zip(X[_ROWS:].split(_BATCH), y[_ROWS:].split(_BATCH), strict=True)
    return -sum(float(_log_density(mll.likelihood, mll.model(x), y).sum()) for x, y in parts) / y[_ROWS:].numel()


def _log_density(likelihood: Any, latent: Any, y: Tensor) -> Tensor:
    if not isinstance(likelihood, likelihoods._GaussianLikelihoodBase):
        return likelihood.log_marginal(y, latent)
    predicted = likelihood(latent)  # Its `log_marginal` would round variances up to 1e-8.
    return torch.distributions.Normal(predicted.mean, predicted.stddev).log_prob(y)


def rows() -> Rows:
    results: dict[str, list[tuple[float, float]]] = {}
    with warnings.catch_warnings(action="ignore"):
        for problem in map(generate, range(PROBLEMS)):
            results.setdefault(problem.kind, []).append((by_tuned_adam(problem), by_default(problem)))
    for kind, pairs in results.items():
        yield _row(kind, pairs)


def _row(kind: str, pairs: list[tuple[float, float]]) -> tuple[str, str, str]:
    theirs, ours = (statistics.fmean(column) for column in zip(*pairs, strict=True))
    excess = [own - reference for reference, own in pairs]
    return (
        f"Raw data, {kind}: {len(pairs)} problems",
        f"mean NLL {theirs:.3f} (tuned Adam, standardised)",
        f"mean NLL {ours:.3f}; at worst {max(excess):+.3f}; {sum(each > _MARGIN for each in excess)} above +{_MARGIN}",
    )
