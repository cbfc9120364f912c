import re

import gpytorch
import pytest
import torch
from gpytorch import likelihoods, variational
from gpytorch.mlls import PredictiveLogLikelihood, VariationalELBO
from torch.utils.data import DataLoader, TensorDataset

import safefit
from safefit._gp.optimizers.plateau import Plateau
from tests.support import zoo
from tests.support.tools import assert_same_parameters

N = 600


class Poisson(likelihoods._OneDimensionalLikelihood):
    def forward(self, function_samples, **kwargs):
        return torch.distributions.Poisson(function_samples.exp())


class Deep(zoo.Variational):
    def __init__(self, inducing):
        super().__init__(inducing)
        self.network = torch.nn.Sequential(torch.nn.Linear(2, 16), torch.nn.Tanh(), torch.nn.Linear(16, 2))

    def forward(self, x):
        return super().forward(self.network(x))


def problem(name, device="cpu"):
    torch.manual_seed(0)
    X, Y = zoo.data(N, outputs=2, noise=0.1)
    y, likelihood, objective = Y[:, 0], likelihoods.GaussianLikelihood(), VariationalELBO
    model = zoo.Variational(X[:12])
    match name:
        case "bernoulli":
            y, likelihood = (y > 0.8).double(), likelihoods.BernoulliLikelihood()
        case "student":
            likelihood = likelihoods.StudentTLikelihood()
        case "poisson":
            y, likelihood = torch.poisson((1 + y).exp()), Poisson()
        case "predictive":
            objective = PredictiveLogLikelihood
        case "deep":
            model = Deep(X[:12])
        case "mean field":
            model = zoo.Variational(X[:12], variational.MeanFieldVariationalDistribution)
        case "natural":
            model = zoo.Variational(X[:12], variational.NaturalVariationalDistribution)
        case "unwhitened":
            model = zoo.Variational(X[:12], strategy=variational.UnwhitenedVariationalStrategy)
        case "tasks":
            y, likelihood = Y, likelihoods.MultitaskGaussianLikelihood(2)
            model, objective = zoo.Variational(X[:12], tasks=2), PredictiveLogLikelihood
        case "stored noise":
            likelihood = likelihoods.FixedNoiseGaussianLikelihood(0.1 + X[:, 0], learn_additional_noise=True)
        case "prior":
            likelihood = likelihoods.GaussianLikelihood(noise_prior=gpytorch.priors.GammaPrior(30.0, 2.0))
    return objective(likelihood, model, N).double().to(device), (X, y)


@pytest.mark.parametrize(
    "name", ["bernoulli", "student", "poisson", "predictive", "deep", "mean field", "natural", "unwhitened", "tasks"]
)
def test_the_default_beats_adam_with_as_many_steps(name):
    (mll, (X, y)), (by_adam, _) = problem(name), problem("cholesky" if name == "natural" else name)
    loader = DataLoader(TensorDataset(X, y), batch_size=200, shuffle=True)
    start = mll(mll.model(X), y).item()
    safefit.fit_gpytorch_mll(mll, data_loader=loader, optimizer_kwargs={"step_limit": 120})
    list(safefit.train_steps(by_adam, torch.optim.Adam(by_adam.parameters(), lr=0.01), 120, loader))
    assert mll.train()(mll.model(X), y).item() > max(start + 0.2, by_adam(by_adam.model(X), y).item())
    assert safefit.report(mll).steps == 120


def test_the_default_stops_by_itself_on_a_good_classifier():
    mll, (X, y) = problem("bernoulli")
    safefit.fit_gpytorch_mll(mll, data_loader=DataLoader(TensorDataset(X, y), batch_size=200, shuffle=True))
    assert safefit.report(mll).stop_reason == "the loss stopped falling"
    assert ((mll.model(X).mean > 0) == y.bool()).double().mean() > 0.9


@pytest.mark.parametrize("seed", range(5))
def test_noise_does_not_stop_a_loss_that_is_still_falling(seed):
    noise, rule = torch.randn(5000, generator=torch.Generator().manual_seed(seed)), Plateau(None, lambda: None)
    losses = 2 * torch.exp(-torch.arange(5000) / 300) + 0.05 * noise
    assert 600 < next(step for step, loss in enumerate(losses) if rule(loss)) < 3000


def two_steps(mll, batch, **options):
    optimizer = torch.optim.SGD(mll.parameters(), lr=0.1)
    torch.manual_seed(0)
    return [step.loss for step in safefit.train_steps(mll, optimizer, 2, [batch], **options)]


@pytest.mark.parametrize("name", ["prior", "bernoulli", "deep", "tasks", "stored noise"])
def test_a_split_batch_takes_the_same_step(name, device):
    (whole, batch), (split, _) = problem(name, device), problem(name, device)
    expected = two_steps(whole, batch)
    limit = safefit.report(whole).peak_bytes // 2

    assert two_steps(split, batch, memory_limit=limit) == pytest.approx(expected, abs=1e-10)

    assert_same_parameters(split, whole, 1e-10)
    assert "in parts" in safefit.report(split).strategy
    assert safefit.report(split).peak_bytes <= limit


def test_running_out_of_memory_splits_the_batch(simulated):
    (whole, batch), (split, _) = problem("prior", "simulated"), problem("prior", "simulated")
    expected = two_steps(whole, batch)
    simulated.limit = simulated.live + safefit.report(whole).peak_bytes // 3
    assert two_steps(split, batch) == pytest.approx(expected, abs=1e-10)
    assert_same_parameters(split, whole, 1e-10)
    assert "Ran out of memory" in safefit.report(split).fallbacks[0]


def test_splitting_warns_where_it_changes_the_step():
    mll, batch = problem("deep")
    mll.model.network.append(torch.nn.BatchNorm1d(2).double())
    with pytest.warns(safefit.FallbackWarning, match="split"):
        two_steps(mll, batch, memory_limit="3.5MiB")


def test_inducing_matrices_that_do_not_fit_are_refused_with_a_number_that_would():
    X, Y = zoo.data(2000)
    with pytest.raises(safefit.MemoryBudgetError, match="inducing points in place of 2,000") as caught:
        safefit.fit_gpytorch_mll(zoo.plain_variational(X, Y, 2000)[1], data_loader=[(X, Y)], memory_limit="50MiB")
    count = int(re.search(r"at most (\d+)", str(caught.value))[1])
    plan = safefit.plan(zoo.plain_variational(X, Y, count)[1], [(X, Y)], memory_limit="50MiB")
    assert 0.8 * plan.limit_bytes < plan.estimated_bytes <= plan.limit_bytes


def test_fixed_noise_for_other_rows_is_explained():
    mll, (X, y) = problem("stored noise")
    with pytest.raises(ValueError, match="third tensor"):
        safefit.fit_gpytorch_mll(mll, data_loader=[(X[:100], y[:100])])
