import itertools
from unittest.mock import Mock

import gpytorch
import pytest
import torch
from gpytorch import kernels, likelihoods, variational
from gpytorch.mlls import PredictiveLogLikelihood, VariationalELBO
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

import safefit
from safefit._gp.loaders.batches import Batch
from safefit._gp.optimizers import closed_form, schedule
from safefit._gp.variational.collapsed import Data, backward_bound
from safefit._gp.variational.sampling import fair_sample
from safefit._gp.variational.sparse import as_sparse_gp
from safefit._torch.distributed import SINGLE_RANK
from tests.support import zoo

N = 120


def with_kernel(kernel):
    def build(X, Y):
        model, mll = zoo.plain_variational(X, Y)
        model.covar_module, model.mean_module = kernel().double(), gpytorch.means.LinearMean(2).double()
        return model, mll

    return build


def reweighted(X, Y):
    model, mll = zoo.botorch_variational(X, Y)
    return model, VariationalELBO(mll.likelihood, mll.model, num_data=5 * len(X), beta=0.3)


NOISE = torch.linspace(0.01, 0.1, N, dtype=torch.float64)
MODELS = {
    "botorch": (1, zoo.botorch_variational),
    "plain": (1, zoo.plain_variational),
    "matern": (1, with_kernel(lambda: kernels.ScaleKernel(kernels.MaternKernel(1.5, active_dims=[1])))),
    "sum": (1, with_kernel(lambda: kernels.RQKernel() + kernels.LinearKernel())),
    "num_data and beta": (1, reweighted),
    "two outputs": (2, zoo.botorch_variational),
    "fixed noise": (
        1,
        lambda X, Y: zoo.plain_variational(X, Y, likelihood=likelihoods.FixedNoiseGaussianLikelihood(NOISE, True)),
    ),
}


def built(name, device="cpu"):
    outputs, build = MODELS[name]
    X, Y = (tensor.to(device) for tensor in zoo.data(N, outputs=outputs))
    return build(X, Y)[1], X, Y.squeeze(-1), ({"noise": NOISE} if name == "fixed noise" else {})


def elbo_gradients(mll, X, y):
    mll.train().zero_grad()
    (loss := -mll(mll.model(X), y).sum()).backward()
    return loss.item(), {name: p.grad.clone() for name, p in mll.named_parameters() if p.grad is not None}


def assert_q_is_optimal(gradients, tolerance=1e-7):
    assert (
        max(value.abs().max().item() for name, value in gradients.items() if "_variational_distr" in name) < tolerance
    )


@pytest.mark.parametrize("name", MODELS)
def test_the_bound_is_the_elbo_at_its_best_q(name, monkeypatch):
    monkeypatch.setattr(schedule.Schedule, "begin", lambda *_: False)
    mll, X, y, keywords = built(name)
    loader = DataLoader(TensorDataset(X, y, *keywords.values()), batch_size=50, shuffle=True)
    safefit.fit_gpytorch_mll(mll, data_loader=loader)
    loss, gradients = elbo_gradients(mll, X, y)
    assert_q_is_optimal(gradients)
    assert safefit.report(mll).loss == pytest.approx(loss, abs=1e-9)

    mll.zero_grad()
    gp, whole = as_sparse_gp(mll), Batch((X,), y, (), keywords)
    data = Data(lambda: [whole.take(slice(0, 49)), whole.take(slice(49, N))], mll.num_data, SINGLE_RANK)
    assert backward_bound(gp, lambda: gp.strategy.inducing_points, data)[0].item() == pytest.approx(loss, abs=1e-9)
    for label, parameter in mll.named_parameters():
        if "_variational_distr" not in label:
            torch.testing.assert_close(parameter.grad, gradients[label], rtol=1e-6, atol=1e-8, msg=label)


@pytest.mark.parametrize("name", ["botorch", "sum", "two outputs"])
def test_it_beats_hundreds_of_adam_steps(name):
    (mll, X, y, _), (by_adam, *_) = built(name), built(name)
    safefit.fit_gpytorch_mll(mll, data_loader=[(X, y)])
    *_, last = safefit.train_steps(by_adam, torch.optim.Adam(by_adam.parameters(), lr=0.03), 200, [(X, y)])
    assert "collapsed bound" in safefit.report(mll).strategy
    assert elbo_gradients(mll, X, y)[0] < last.loss


def test_on_a_device_inside_a_budget(device, monkeypatch):
    monkeypatch.setattr(schedule, "_ALLOWANCE", 12)
    X, Y = zoo.data(3000)
    _, mll = zoo.plain_variational(X.to(device), Y, inducing=32)
    fitted = safefit.fit_gpytorch_mll(mll, data_loader=DataLoader(TensorDataset(X, Y), 500), memory_limit="1MiB")
    assert safefit.report(fitted).peak_bytes <= 2**20
    assert_q_is_optimal(elbo_gradients(fitted, X, Y[:, 0])[1], 1e-6)


def test_frozen_parameters_and_constraints_are_honoured():
    X, Y = zoo.data(N)
    bound = gpytorch.constraints.GreaterThan(0.5, transform=None, initial_value=1.0)
    model, mll = zoo.plain_variational(X, Y, likelihood=likelihoods.GaussianLikelihood(noise_constraint=bound))
    model.variational_strategy.inducing_points.requires_grad_(False)
    model.covar_module.raw_outputscale.requires_grad_(False)
    safefit.fit_gpytorch_mll(mll, data_loader=[(X, Y)])
    assert torch.equal(model.variational_strategy.inducing_points, X[:8])
    assert model.covar_module.raw_outputscale.item() == 0
    assert mll.likelihood.noise.item() == pytest.approx(0.5)


@pytest.mark.filterwarnings("error::safefit.FallbackWarning", "ignore:The model inputs")
@pytest.mark.parametrize("build", [zoo.plain_variational, zoo.botorch_variational])
def test_sorted_float32_data_with_repeated_inducing_points(build, monkeypatch):
    monkeypatch.setattr(closed_form, "_LARGEST_SAMPLE", 2000)
    X = torch.linspace(0, 1, 12_000).unsqueeze(-1)
    truth = torch.sin(12 * X) + 3 * X
    Y = truth + 0.1 * torch.randn_like(X)
    _, mll = build(X[:8].repeat(4, 1), Y[:32], inducing=32)
    mll.num_data = len(X)
    safefit.fit_gpytorch_mll(mll, data_loader=DataLoader(TensorDataset(X, Y), batch_size=512))
    assert (mll.model(X).mean - truth[:, 0]).square().mean().sqrt() < 0.01
    assert mll.likelihood.noise.item() == pytest.approx(0.01, rel=0.15)


def test_targets_far_from_the_unit_scale():
    X, Y = zoo.data(600)
    model, mll = zoo.plain_variational(X, Y, inducing=16)
    safefit.fit_gpytorch_mll(mll, data_loader=[(X, 5000 + 300 * Y)])
    assert (model(X).mean - 5000 - 300 * Y[:, 0]).square().mean().sqrt() < 300 * 0.06


def test_the_sample_is_uniform_over_a_sorted_loader():
    rows = torch.arange(50_000.0)

    def sample_of(rows):
        return fair_sample(
            lambda: (Batch((part[:, None],), part, (), {}) for part in rows.split(300)), lambda _: 2000, SINGLE_RANK
        )

    sample, total = sample_of(rows)
    assert torch.equal(sample.targets, sample_of(rows.flip(0))[0].targets)
    for repeated in (rows.clamp_min(15_000) - 15_000, (rows % 5000 - 1500).clamp_min(0), (rows % 2500).relu()):
        drawn = sample_of(repeated)[0].targets
        assert abs((drawn == 0).float().mean() - (repeated == 0).float().mean()) < 0.04
        assert len(drawn.unique()) > 1000
    assert (total, len(sample.targets.unique())) == (50_000, 2000)
    assert torch.equal(sample.inputs[0][:, 0], sample.targets)
    assert (sample.targets[:1000].histc(5, 0, 50_000) - 200).abs().max() < 50


def test_a_stream_that_never_ends(monkeypatch):
    class Endless(IterableDataset):
        def __iter__(self):
            return (zoo.data(100, seed=seed) for seed in itertools.count())

    monkeypatch.setattr(closed_form, "_LARGEST_SAMPLE", 500)
    _, mll = zoo.plain_variational(*zoo.data(300), inducing=16)
    safefit.fit_gpytorch_mll(mll, data_loader=DataLoader(Endless(), batch_size=None))
    assert mll.likelihood.noise.item() < 0.01


def test_ctrl_c_leaves_a_model_that_predicts():
    mll, X, y, _ = built("botorch")
    calls, interrupt = itertools.count(), Mock(side_effect=KeyboardInterrupt)
    zoo.sabotage(mll.model, 60, lambda mean: mean if next(calls) else interrupt())
    with pytest.raises(KeyboardInterrupt):
        safefit.fit_gpytorch_mll(mll, data_loader=[(X, y)])
    assert (mll.model(X).mean - y).square().mean().sqrt() < 0.15


def test_other_models_do_not_qualify():
    X, Y = zoo.data()
    (model, mll), (deep, with_network), (frozen, with_frozen_q) = (zoo.plain_variational(X, Y) for _ in range(3))
    deep.network = torch.nn.Linear(2, 2)
    frozen.variational_strategy._variational_distribution.variational_mean.requires_grad_(False)
    others = [
        with_network,
        with_frozen_q,
        PredictiveLogLikelihood(mll.likelihood, model, 20),
        zoo.plain_variational(X, Y, likelihood=likelihoods.StudentTLikelihood())[1],
        zoo.plain_variational(X, Y, strategy=variational.UnwhitenedVariationalStrategy)[1],
        zoo.plain_variational(X, Y, distribution=variational.MeanFieldVariationalDistribution)[1],
    ]
    assert as_sparse_gp(mll) is not None
    assert [as_sparse_gp(other) for other in others] == [None] * 6
