import copy
import warnings

import gpytorch
import pytest
import torch
from botorch.models import ModelListGP, SingleTaskGP
from botorch.sampling import SobolQMCNormalSampler

import safefit
from safefit._core.memory.sizes import GIB
from safefit._core.run import Run
from safefit._gp.posterior.lending import lent_factors
from safefit._gp.solvers import cholesky
from safefit._gp.upstream.caches import scratch_copy
from safefit._gp.upstream.models import device_of
from safefit._torch.accelerator import pool_of
from tests.gp.posterior.test_predict import MODELS, assert_predicts, points, upstream
from tests.support import exact, zoo


def running(model, budget=GIB):
    return Run(pool_of(device_of(model)), budget, is_fit=False)


def joint(model, X):
    X = X.clone().requires_grad_()
    output = model.posterior(X).distribution if hasattr(model, "posterior") else model.eval()(X)
    mean, covariance = output.mean, output.covariance_matrix
    weights = torch.randn(covariance.shape, generator=torch.Generator().manual_seed(0), dtype=X.dtype)
    return mean, covariance, *torch.autograd.grad(mean.square().sum() + (weights * covariance).sum(), X)


@pytest.fixture
def made(monkeypatch):
    count, factorised = [], cholesky.CholeskyFactor.__init__
    monkeypatch.setattr(cholesky.CholeskyFactor, "__init__", lambda *args: count.append(1) or factorised(*args))
    return count


@pytest.mark.parametrize(
    "name", ["normalized", "two outputs", "list", "plain", "sum", "plain multi-task", "independent tasks"]
)
def test_joint_covariances_and_their_gradients_are_upstreams(name):
    model = MODELS[name](*zoo.data(30))[0]
    X = points(4) if name == "independent tasks" else points(5, 4)
    expected = joint(copy.deepcopy(model), X)
    with running(model) as run, lent_factors(model, run) as loan:
        torch.testing.assert_close(joint(model, X), expected, rtol=1e-7, atol=1e-8)
        with loan.lent_to(twin := scratch_copy(model)):
            torch.testing.assert_close(joint(twin, X), expected, rtol=1e-7, atol=1e-8)


def test_fantasies_are_upstreams():
    def fantasised(model):
        fantasy = model.fantasize(points(2, 1), SobolQMCNormalSampler(torch.Size([3]), seed=0))
        return fantasy.posterior(points(4)).mean

    model = zoo.build("normalized")[0]
    expected = fantasised(copy.deepcopy(model))
    with running(model) as run, lent_factors(model, run):
        torch.testing.assert_close(fantasised(model), expected)


def test_a_kept_factor_is_shared_and_costs_nothing(made):
    model = zoo.build("normalized")[0]
    with running(model) as run, lent_factors(torch.nn.ModuleList([model]), run) as loan:
        assert loan.held_bytes > 0
    safefit.predict(model, points(3))
    with running(model) as run, lent_factors(model, run) as loan:
        assert (loan.held_bytes, len(made)) == (0, 1)


def test_a_raised_limit_leads_back_to_the_direct_method_and_a_lowered_one_keeps_it(made):
    model, X = exact.build("single task", 1400).model, points(2)
    with pytest.warns(safefit.FallbackWarning):
        safefit.predict(model, X, variance=False, memory_limit="9MiB")
    with warnings.catch_warnings(action="error", category=safefit.FallbackWarning):
        results = [safefit.predict(model, X, memory_limit=limit) for limit in ("2GiB", "9MiB")]
    assert len(made) == 1
    assert_predicts(results[1], upstream(model, X))


@pytest.mark.parametrize("as_list", [False, True])
def test_factors_that_do_not_fit_together_take_turns(as_list, simulated):
    X, Y = (tensor.to("simulated") for tensor in zoo.data(400, outputs=8))
    model = ModelListGP(*(SingleTaskGP(X, y) for y in Y.split(1, -1))) if as_list else SingleTaskGP(X, Y)
    limit = 7 * 400**2 // 2 * 8  # Seven of the eight triangles.
    with warnings.catch_warnings(action="error", category=safefit.FallbackWarning), safefit.scope() as scope:
        result = safefit.predict(model, points(3), memory_limit=limit)
    assert scope.report.peak_bytes <= limit
    assert_predicts(result, upstream(model, points(3).to("simulated")))


def test_a_repeated_small_prediction_calls_the_model_once():
    model, calls = zoo.build("plain variational")[0].eval(), []
    expected = safefit.predict(model, points(5))
    zoo.sabotage(model, 0, lambda mean: calls.append(1) or mean)
    assert_predicts(safefit.predict(model, points(5)), (expected.mean, expected.variance))
    assert len(calls) == 1
    assert safefit.predict(model, points(2, 5)).mean.shape == (2, 5)


class Spread(gpytorch.kernels.RBFKernel):
    """Takes 200 times the memory of its matrix."""

    def forward(self, x1, x2, **params):
        return super().forward(x1, x2, **params).unsqueeze(-1).repeat_interleave(200, -1).mean(-1)


def test_a_prediction_that_is_stopped_leaves_the_kernel_whole_and_its_refusal_suffices(simulated):
    X, Y = (tensor.to("simulated") for tensor in zoo.data(40))
    model = zoo.plain_variational(X, Y, 40)[0]
    model.covar_module = Spread(active_dims=[0]).to(X)
    start = simulated.live
    with pytest.raises(safefit.MemoryBudgetError) as refusal:
        safefit.predict(model, points(20), memory_limit="1MiB")
    assert simulated.peak - start <= 2**20
    assert model.covar_module.active_dims.tolist() == [0]
    result = safefit.predict(model, points(20), memory_limit=refusal.value.needed)
    assert_predicts(result, upstream(model, points(20).to("simulated")))
