"""Variational models whose memory no formula for one layer gives, on the simulated device, which counts bytes."""

import gpytorch
import pytest
import torch

import safefit
from benchmarks.budgets.variational_models import Deep
from tests.gp.variational.test_minibatches import problem, two_steps
from tests.support import zoo
from tests.support.tools import assert_same_parameters


def deep(device):
    torch.manual_seed(0)
    X, Y = zoo.data(16)
    model = Deep([2, 2], 48).double()
    with torch.no_grad():
        model(X)  # This draws q(u).
    safefit.release(model)
    elbo = gpytorch.mlls.VariationalELBO(model.likelihood, model, 16)
    return gpytorch.mlls.DeepApproximateMLL(elbo).to(device), (X, Y[:, 0])


def test_a_deep_gp_sends_its_samples_through_in_parts(simulated, monkeypatch):
    # Without the noise between the layers, every sample is the same, however they are drawn.
    monkeypatch.setattr(torch.distributions.Normal, "rsample", lambda self: self.loc)
    monkeypatch.setattr(gpytorch.settings.num_likelihood_samples, "_global_value", 8)
    (whole, batch), (split, _) = deep("simulated"), deep("simulated")
    planned = safefit.plan(whole, [batch]).estimated_bytes
    expected = two_steps(whole, batch)
    limit = safefit.report(whole).peak_bytes * 9 // 10

    assert two_steps(split, batch, memory_limit=limit) == pytest.approx(expected, abs=1e-9)

    assert_same_parameters(split, whole, 1e-9)
    assert safefit.report(split).peak_bytes <= limit < planned
    assert gpytorch.settings.num_likelihood_samples.value() == 8


def test_a_deep_gp_predicts_a_sample_at_a_time_where_all_do_not_fit(monkeypatch):
    monkeypatch.setattr(torch.distributions.Normal, "rsample", lambda self: self.loc)
    model, X = Deep([2, 4, 4], 128).double().eval(), zoo.data(9)[0]
    with torch.no_grad():
        expected = model(X)
    result = safefit.predict(model, X, memory_limit="24MiB")
    torch.testing.assert_close((result.mean, result.variance), (expected.mean, expected.variance))


class Wasteful(gpytorch.likelihoods.GaussianLikelihood):
    def expected_log_prob(self, target, input, *args, **kwargs):
        return super().expected_log_prob(target, input).unsqueeze(-1).repeat(1, 2000).exp().log().mean(-1)


def test_a_step_that_outgrows_the_formula_is_stopped_in_time_and_split(simulated):
    (whole, batch), (split, _) = problem("cholesky", "simulated"), problem("cholesky", "simulated")
    for mll in (whole, split):
        mll.likelihood = Wasteful().double().to("simulated")
    expected = two_steps(whole, batch)
    limit = safefit.report(whole).peak_bytes // 4

    assert two_steps(split, batch, memory_limit=limit) == pytest.approx(expected, abs=1e-10)

    assert_same_parameters(split, whole, 1e-10)
    assert safefit.report(split).peak_bytes <= limit
